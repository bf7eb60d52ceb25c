"""The layer check: own error at every site, drift, an untraced run, and a repeat of that."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from harness.backends import ForwardOutput, joined
from harness.checks.base import CheckContext, CheckResult, chunks, windows
from harness.checks.layers.bad_writes import BadWrites
from harness.checks.layers.findings import site_findings, spoils_logits
from harness.checks.layers.tracing import TraceJudge, window_size
from harness.checks.layers.window import TracedCall, gather
from harness.checks.logits.judge import LogitVerdict, distances
from harness.core import EngineFailure, Finding, errors_first, status_of

_FIRST, _UNTRACED, _REPEAT, _BETWEEN = "First run", "Untraced run", "Repeated run", "Between the two"
_RACE = "Two runs on the same tokens differ by more than rounding: suspect a race or stale memory."
_HIDDEN = "The traced run was right, so watching hides the fault: suspect fusion, views or timing."


def check_layers(context: CheckContext) -> CheckResult:
    return _LayerCheck(context).run()


class _LayerCheck:
    def __init__(self, context: CheckContext) -> None:
        self.context = context
        self.positions = len(context.prompt) + context.tokens
        self.window_size = window_size(context.model)
        self.trace = TraceJudge(context.model, context.arithmetic, self.positions, _FIRST)
        self.judge = self.trace.logits
        self.bad_writes = BadWrites()
        self.first_difference: int | None = None
        self.done = 0
        self.failure: EngineFailure | None = None

    def run(self) -> CheckResult:
        for calls in windows(self._traced_calls(), self.window_size):
            self._judge(calls)
        replay = self.trace.replay
        faults = self.bad_writes.among(replay.faults.values(), list(replay.own_error))
        findings = site_findings(faults, self.context.arithmetic, len(self.context.prompt))
        if self.failure:
            return CheckResult(status_of(findings, decided=False), tuple(findings), self.failure)

        if not self.trace.shows_sites and (first := self.judge.judge(_FIRST)).right is False:
            findings += [first.finding] if first.finding else []
        traced_right = not any(map(spoils_logits, findings))
        untraced = self.judge.judge(_UNTRACED, thorough=traced_right)
        if traced_right:
            findings = list(errors_first(self._untraced_findings(untraced) + findings))
        # Own error can decide every step where logits alone cannot be judged; a warning then says so.
        decided = self.trace.decides() or untraced.right is not None
        report = self.trace.report(untraced, self.first_difference is None)
        return CheckResult(
            status_of(findings, decided), tuple(findings), layers=report, coverage=self.trace.coverage()
        )

    def _forward(self, run: str, tokens: Sequence[int], position: int) -> ForwardOutput | None:
        """None once the engine has failed. What it did before that is still judged."""
        if self.failure:
            return None
        part = "prefill" if position < len(self.context.prompt) else "decode"
        self.context.progress(f"{run} {part} at token {position}", self.done / (4 * self.positions))
        self.done += len(tokens)
        try:
            return self.context.engine.forward(run, tokens, run == "traced")
        except EngineFailure as failure:
            self.failure = failure
            return None

    def _traced_calls(self) -> Iterator[TracedCall]:
        """The prompt goes in at least two calls, so that prefill also starts from a state."""
        context = self.context
        prefill = chunks(context.prompt, min(self.window_size, -(-2 * len(context.prompt) // 3)))
        rng = np.random.default_rng([context.seed, 1])
        position, logits = 0, np.zeros(1, np.float32)
        for number in range(len(prefill) + context.tokens):
            if number < len(prefill):
                tokens = prefill[number]
            else:
                # Drawn on the host, so that a broken sampler cannot disturb this check.
                tokens = [int((np.nan_to_num(logits) + rng.gumbel(size=len(logits))).argmax())]
            if (output := self._forward("traced", tokens, position)) is None:
                return
            self.bad_writes.add(output.bad_writes, number, position)
            logits = output.logits[-1]
            position += len(tokens)
            yield TracedCall(number, tokens, output)

    def _judge(self, calls: list[TracedCall]) -> None:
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

    def _untraced_calls(self, run: str, calls: list[TracedCall], position: int) -> Iterator[ForwardOutput]:
        for call in calls:
            if output := self._forward(run, call.tokens, position):
                yield output
            position += len(call.tokens)

    def _untraced_findings(self, untraced: LogitVerdict) -> list[Finding]:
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
