"""The layer check: own error at every site, drift, an untraced run, and a repeat of that."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from harness.backends.base import Output, joined
from harness.checks.base import Outcome, Trial, chunks, status_of, windows
from harness.checks.layers.bad_writes import Breaches
from harness.checks.layers.findings import site_findings, spoils_logits
from harness.checks.layers.tracing import TraceJudge, window_size
from harness.checks.layers.window import Traced, gather
from harness.checks.logits.judge import Judgement, distances
from harness.core.failures import EngineFailure
from harness.core.results import Finding

_FIRST, _UNTRACED, _REPEAT, _BETWEEN = "First run", "Untraced run", "Repeated run", "Between the two"
_RACE = "Two runs on the same tokens differ by more than rounding: suspect a race or stale memory."
_HIDDEN = "The traced run was right, so watching hides the fault: suspect fusion, views or timing."


def check_layers(trial: Trial) -> Outcome:
    return _LayerCheck(trial).run()


class _LayerCheck:
    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self.positions = len(trial.prompt) + trial.tokens
        self.window_size = window_size(trial.model)
        self.trace = TraceJudge(trial.model, trial.arithmetic, self.positions, _FIRST)
        self.judge = self.trace.logits
        self.breaches = Breaches()
        self.first_difference: int | None = None
        self.done = 0
        self.failure: EngineFailure | None = None

    def run(self) -> Outcome:
        for calls in windows(self._traced_calls(), self.window_size):
            self._judge(calls)
        replay = self.trace.replay
        faults = self.breaches.among(replay.faults.values(), list(replay.own_error))
        findings = site_findings(faults, self.trial.arithmetic, len(self.trial.prompt))
        if self.failure:
            return Outcome(status_of(findings, decided=False), tuple(findings), self.failure)

        if not self.trace.shows_sites and (first := self.judge.judge(_FIRST)).right is False:
            findings += [first.finding] if first.finding else []
        traced_right = not any(map(spoils_logits, findings))
        untraced = self.judge.judge(_UNTRACED, thorough=traced_right)
        if traced_right:
            findings = self._untraced_findings(untraced) + findings
            findings.sort(key=lambda finding: finding.severity != "error")
        # Own error can decide every step where logits alone cannot be judged; a warning then says so.
        decided = self.trace.decides() or untraced.right is not None
        report = self.trace.report(untraced, self.first_difference is None)
        return Outcome(
            status_of(findings, decided), tuple(findings), layers=report, coverage=self.trace.coverage()
        )

    def _forward(self, run: str, tokens: Sequence[int], position: int) -> Output | None:
        """None once the engine has failed. What it did before that is still judged."""
        if self.failure:
            return None
        part = "prefill" if position < len(self.trial.prompt) else "decode"
        self.trial.progress(f"{run} {part} at token {position}", self.done / (4 * self.positions))
        self.done += len(tokens)
        try:
            return self.trial.engine.forward(run, tokens, run == "traced")
        except EngineFailure as failure:
            self.failure = failure
            return None

    def _traced_calls(self) -> Iterator[Traced]:
        """The prompt goes in at least two calls, so that prefill also starts from a state."""
        trial = self.trial
        prefill = chunks(trial.prompt, min(self.window_size, -(-2 * len(trial.prompt) // 3)))
        rng = np.random.default_rng([trial.seed, 1])
        position, logits = 0, np.zeros(1, np.float32)
        for number in range(len(prefill) + trial.tokens):
            if number < len(prefill):
                tokens = prefill[number]
            else:
                # Drawn on the host, so that a broken sampler cannot disturb this check.
                tokens = [int((np.nan_to_num(logits) + rng.gumbel(size=len(logits))).argmax())]
            if (output := self._forward("traced", tokens, position)) is None:
                return
            self.breaches.add(output.breaches, number, position)
            logits = output.logits[-1]
            position += len(tokens)
            yield Traced(number, tokens, output)

    def _judge(self, calls: list[Traced]) -> None:
        start = self.trace.drift.positions
        window = gather(calls)
        self.trace.judge_steps(window)
        self.done += len(window.tokens)

        runs = [list(self._untraced_calls(run, calls, start)) for run in ("untraced", "repeated")]
        if self.failure:
            return
        untraced, repeated = map(joined, runs)
        exact = self.trace.advance(window, untraced.shortcuts | repeated.shortcuts)
        first, second = untraced.logits, repeated.logits
        self.judge.record(_UNTRACED, distances(first, exact, untraced.hidden))
        self.judge.record(_REPEAT, distances(second, exact, repeated.hidden))
        differs = ~((first == second) | (np.isnan(first) & np.isnan(second))).all(-1)
        self.judge.record(_BETWEEN, np.where(differs[:, None], distances(first, second), 0.0))
        if self.first_difference is None and differs.any():
            self.first_difference = start + int(differs.argmax())

    def _untraced_calls(self, run: str, calls: list[Traced], position: int) -> Iterator[Output]:
        for call in calls:
            if output := self._forward(run, call.tokens, position):
                yield output
            position += len(call.tokens)

    def _untraced_findings(self, untraced: Judgement) -> list[Finding]:
        repeat = self.judge.judge(_REPEAT)
        for judgement in (untraced, repeat):
            if judgement.right is False and judgement.finding:
                finding = judgement.finding
                if self.judge.judge(_BETWEEN).right is False:
                    return [replace(finding, kind="nondeterministic", message=f"{finding.message} {_RACE}")]
                return [replace(finding, message=f"{finding.message} {_HIDDEN}")]

        findings = [untraced.finding] if untraced.finding else []
        if self.first_difference is not None:
            message = (
                f"Two runs on the same tokens differ from token {self.first_difference}, within rounding."
            )
            findings.append(Finding("nondeterministic", "warning", message, position=self.first_difference))
        return findings
