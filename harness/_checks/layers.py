"""The layer check: own error at every site, drift, an untraced run, and a repeat of that."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from harness._checks.base import LONGEST_CALL, Outcome, Trial, chunks, joined, status_of, windows
from harness._checks.breaches import Breaches
from harness._checks.drift import Drift
from harness._checks.findings import site_findings
from harness._checks.logits import Judgement, LogitJudge, distances
from harness._checks.replay import Replay, Window
from harness._checks.series import bucket_size, figure
from harness._checks.thresholds import OWN_ERROR_LIMIT
from harness._engines.base import EngineFailure, Output
from harness._results import Finding, Layer, LayerReport, Site
from reference._forward import initial_state
from reference._model import Model

TRACE_BYTES = 1 << 28
"""About how much of a trace is held before it is judged."""

_UNTRACED, _REPEAT, _BETWEEN = "Untraced run", "Repeated run", "Between the two"
_RACE = "Two runs on the same tokens differ by more than rounding: suspect a race or stale memory."
_HIDDEN = "The traced run was right, so watching hides the fault: suspect fusion, views or timing."


@dataclass(frozen=True)
class _Traced:
    number: int
    tokens: Sequence[int]
    output: Output


def check_layers(trial: Trial) -> Outcome:
    return _LayerCheck(trial).run()


def _window_size(model: Model) -> int:
    per_layer = 32 * model.width + 2 * model._sizes["ffn"] + initial_state(model)[0].wkv.size
    return int(np.clip(TRACE_BYTES // (4 * (model.layers * per_layer + 4 * model.vocab)), 8, LONGEST_CALL))


class _LayerCheck:
    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self.positions = len(trial.prompt) + trial.tokens
        self.window_size = _window_size(trial.model)
        self.replay = Replay(trial.model, trial.arithmetic, self.positions)
        self.drift = Drift(trial.model, trial.arithmetic, self.positions)
        self.judge = LogitJudge(trial.model, trial.arithmetic, self.drift)
        self.breaches = Breaches()
        self.first_difference: int | None = None
        self.done = 0
        self.failure: EngineFailure | None = None

    def run(self) -> Outcome:
        for calls in windows(self._traced_calls(), self.window_size):
            self._judge(calls)
        faults = self.breaches.among(self.replay.faults.values(), list(self.replay.own_error))
        findings = site_findings(faults, self.trial.arithmetic.dtype, len(self.trial.prompt))
        if self.failure:
            return Outcome(status_of(findings, decided=False), tuple(findings), self.failure)

        traced_right = status_of(findings, decided=True) == "pass"
        untraced = self.judge.judge(_UNTRACED, thorough=traced_right)
        if traced_right:
            findings += self._untraced_findings(untraced)
        # Own error decides every step, even where logits alone cannot be judged; a warning then says so.
        return Outcome(status_of(findings, decided=True), tuple(findings), layers=self._report(untraced))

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

    def _traced_calls(self) -> Iterator[_Traced]:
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
            yield _Traced(number, tokens, output)

    def _judge(self, calls: list[_Traced]) -> None:
        start = self.drift.positions
        names = list(calls[0].output.sites)
        window = Window(
            tokens=[token for call in calls for token in call.tokens],
            sites={name: np.concatenate([call.output.sites.pop(name) for call in calls]) for name in names},
            calls=[call.number for call in calls for _ in call.tokens],
            flags=[call.output.shortcuts for call in calls for _ in call.tokens],
        )
        self.replay.judge(window)
        self.done += len(window.tokens)

        runs = [list(self._untraced_calls(run, calls, start)) for run in ("untraced", "repeated")]
        if self.failure:
            return
        untraced, repeated = map(joined, runs)
        self.drift.sites = window.sites
        exact, _ = self.judge.advance(window.tokens, untraced.shortcuts | repeated.shortcuts)
        self.drift.sites = {}
        first, second = untraced.logits, repeated.logits
        self.judge.record(_UNTRACED, distances(first, exact))
        self.judge.record(_REPEAT, distances(second, exact))
        differs = ~((first == second) | (np.isnan(first) & np.isnan(second))).all(-1)
        self.judge.record(_BETWEEN, np.where(differs[:, None], distances(first, second), 0.0))
        if self.first_difference is None and differs.any():
            self.first_difference = start + int(differs.argmax())

    def _untraced_calls(self, run: str, calls: list[_Traced], position: int) -> Iterator[Output]:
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

    def _report(self, untraced: Judgement) -> LayerReport:
        replay, drift = self.replay, self.drift
        judged = {site: error for site, error in replay.own_error.items() if not np.isnan(error)}
        worst = max(judged, key=judged.__getitem__)
        return LayerReport(
            positions=self.positions,
            positions_per_bucket=bucket_size(self.positions),
            steps_judged=replay.judged,
            steps_not_judged=replay.not_judged,
            own_error=figure(judged[worst]),
            own_error_site=worst,
            own_error_limit=OWN_ERROR_LIMIT,
            untraced_drift_ratio=figure(untraced.ratio),
            repeat_identical=self.first_difference is None,
            top_token_agreement=drift.top_tokens_agreeing / self.positions,
            logit_drift=drift.logits.series(),
            kl_divergence=drift.divergence.series(),
            layers=tuple(
                Layer(
                    replay.by_layer[layer, False].series(),
                    replay.by_layer[layer, True].series(),
                    drift.residual[layer].series(),
                    drift.state[layer].series(),
                )
                for layer in range(self.trial.model.layers)
            ),
            sites=tuple(
                Site(site, figure(error), figure(replay.largest[site]))
                for site, error in replay.own_error.items()
            ),
        )
