"""The layer check: own error at every site, drift, an untraced run, and a repeat of that run."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from harness.backends import BadWrite, ForwardOutput, joined
from harness.checks.base import CheckContext, CheckResult, ForwardCall, chunks, windows
from harness.checks.layers.findings import makes_logits_wrong, site_findings
from harness.checks.layers.replay import SiteError
from harness.checks.layers.tracing import TraceJudge, window_size
from harness.checks.layers.window import gather
from harness.checks.logits.judge import LogitVerdict, distances
from harness.core import EngineFailure, Finding, errors_first, status_of
from harness.numerics import OutOfTolerance

_FIRST, _UNTRACED, _REPEAT, _BETWEEN = "First run", "Untraced run", "Repeated run", "Between the two"
_RACE = "Two runs on the same tokens differ by more than rounding. Look for a race or stale memory."
_HIDDEN = "The error disappears when the steps are recorded. Look for a bug in fusion, views or timing."


def check_layers(context: CheckContext) -> CheckResult:
    return _LayerCheck(context).run()


class _LayerCheck:
    def __init__(self, context: CheckContext) -> None:
        self.context = context
        self.positions = len(context.prompt) + context.tokens
        self.window_size = window_size(context.model)
        self.trace = TraceJudge(context.model, context.arithmetic, self.positions, _FIRST)
        self.logits = self.trace.logits
        self.bad_writes: dict[tuple[str, str], tuple[BadWrite, int, int]] = {}
        """The first of each kind at each site, with its call and position."""
        self.first_difference: int | None = None
        self.calls_checked = self.work_done = 0
        self.failure: EngineFailure | None = None

    def run(self) -> CheckResult:
        for calls in windows(self._traced_calls(), self.window_size):
            self._check_window(calls)
        findings = site_findings(self._site_errors(), self.trace.replay, len(self.context.prompt))
        if self.failure:
            return CheckResult(status_of(findings, decided=False), tuple(findings), self.failure)

        if not self.trace.has_sites and (first := self.logits.judge(_FIRST)).correct is False:
            findings += [first.finding] if first.finding else []
        traced_correct = not any(map(makes_logits_wrong, findings))
        untraced = self.logits.judge(_UNTRACED, thorough=traced_correct)
        if traced_correct:
            findings = list(errors_first(self._untraced_findings(untraced) + findings))
        # Own error can be enough for a pass even if the logits cannot be checked. A warning then says so.
        status = status_of(findings, decided=self.trace.decides() or untraced.correct is not None)
        report = self.trace.report(untraced, self.first_difference is None)
        return CheckResult(status, tuple(findings), layers=report, coverage=self.trace.coverage())

    def _forward(self, run: str, tokens: Sequence[int], position: int) -> ForwardOutput | None:
        """Returns None once the engine has failed. The calls before that are still checked."""
        if self.failure:
            return None
        part = "prefill" if position < len(self.context.prompt) else "decode"
        self.context.progress(f"{run} {part} at token {position}", self.work_done / (4 * self.positions))
        self.work_done += len(tokens)
        try:
            return self.context.engine.forward(run, tokens, run == "traced")
        except EngineFailure as failure:
            self.failure = failure
            return None

    def _traced_calls(self) -> Iterator[ForwardCall]:
        """The prompt is split into at least two calls, so that prefill is also tested from a saved state."""
        context = self.context
        prefill = chunks(context.prompt, min(self.window_size, -(-2 * len(context.prompt) // 3)))
        rng = np.random.default_rng([context.seed, 1])
        position, logits = 0, np.zeros(1, np.float32)
        for number in range(len(prefill) + context.tokens):
            if number < len(prefill):
                tokens = prefill[number]
            else:
                # Sampled on the host, so that a broken sampler cannot affect this check.
                tokens = [int((np.nan_to_num(logits) + rng.gumbel(size=len(logits))).argmax())]
            if (output := self._forward("traced", tokens, position)) is None:
                return
            for write in output.bad_writes:
                self.bad_writes.setdefault((write.site, write.how), (write, number, position + write.row))
            logits = output.logits[-1]
            position += len(tokens)
            yield ForwardCall(tokens, output)

    def _check_window(self, calls: list[ForwardCall]) -> None:
        start, window = self.trace.drift.positions, gather(calls, self.calls_checked)
        self.trace.judge_steps(window)
        self.calls_checked += len(calls)
        self.work_done += len(window.tokens)

        runs = [list(self._untraced_calls(run, calls, start)) for run in ("untraced", "repeated")]
        if self.failure:
            return
        untraced, repeated = map(joined, runs)
        exact = self.trace.advance(window, untraced.shortcuts | repeated.shortcuts)
        first, second = untraced.logits, repeated.logits
        self.logits.record(_UNTRACED, distances(first, exact, untraced.hidden))
        self.logits.record(_REPEAT, distances(second, exact, repeated.hidden))
        differs = ~((first == second) | (np.isnan(first) & np.isnan(second))).all(-1)
        self.logits.record(_BETWEEN, np.where(differs[:, None], distances(first, second), 0.0))
        if self.first_difference is None and differs.any():
            self.first_difference = start + int(differs.argmax())

    def _untraced_calls(self, run: str, calls: list[ForwardCall], position: int) -> Iterator[ForwardOutput]:
        for call in calls:
            if output := self._forward(run, call.tokens, position):
                yield output
            position += len(call.tokens)

    def _site_errors(self) -> list[SiteError]:
        """A bad write explains any other error at its site in that call: unwritten memory holds NaN, and a
        write past the end of one position's row changes the next row."""
        sites, errors = list(self.trace.replay.own_error), self.trace.replay.errors.values()
        writes = [
            SiteError(bad.site, sites.index(bad.site), call, position, OutOfTolerance("mismatch"), None, bad)
            for bad, call, position in self.bad_writes.values()
        ]
        explained = {(error.site, error.call) for error in writes}
        return writes + [error for error in errors if (error.site, error.call) not in explained]

    def _untraced_findings(self, untraced: LogitVerdict) -> list[Finding]:
        for verdict in (untraced, self.logits.judge(_REPEAT)):
            if verdict.correct is False and (finding := verdict.finding):
                if self.logits.judge(_BETWEEN).correct is False:
                    return [replace(finding, kind="nondeterministic", message=f"{finding.message} {_RACE}")]
                return [replace(finding, message=f"{finding.message} {_HIDDEN}")]

        findings = [untraced.finding] if untraced.finding else []
        if (position := self.first_difference) is not None:
            message = f"Two runs on the same tokens differ from token {position}, but only by rounding error."
            findings.append(Finding("nondeterministic", "warning", message, position=position))
        return findings
