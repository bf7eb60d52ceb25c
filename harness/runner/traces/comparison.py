"""Checks a saved trace of RWKV, and looks for a known variant that explains a failure."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from harness.checks import CheckResult, Progress, TraceJudge, Window, site_findings, window_size
from harness.core import (
    Finding,
    LayerReport,
    Setting,
    Status,
    errors_first,
    status_of,
)
from harness.numerics import Shortcut, port_arithmetic, thresholds
from harness.runner.traces.files import Trace
from harness.runner.traces.variants import Reading, correct_readings, lower_precision, variants
from harness.workloads import outline
from reference import Model

_NAME = "The trace"

_Report = Callable[[float], None]
"""Takes the share of the work that is done."""


@dataclass(frozen=True)
class _Checked:
    status: Status
    findings: tuple[Finding, ...]
    layers: LayerReport
    coverage: str | None
    rescale_every: int

    @property
    def distance(self) -> tuple[int, float]:
        """Of two readings that both fail, the nearer one names the better place."""
        worst = self.layers.untraced_drift_ratio
        # Cheaper arithmetic is one cause, however many sites it touches.
        others = sum(len(finding.other_sites) for finding in self.findings if finding.kind != "precision")
        return len(self.findings) + others, np.inf if worst is None else worst


def compare_rwkv(
    trace: Trace, model: Model, dtype: str, shortcuts: frozenset[Shortcut], progress: Progress
) -> tuple[CheckResult, dict[str, Setting]]:
    """Also returns the settings with which the trace was read."""
    arithmetic = replace(port_arithmetic(model.version, dtype, 0), has_tf32=True)
    trace, notes = trace.with_enough_digits(arithmetic.site_format)
    plain = Reading(model, arithmetic, tuple(trace.tokens), trace.sites, np.ones(len(trace.tokens), bool))
    checked = _best(correct_readings(plain), shortcuts, lambda share: progress("checking the trace", share))
    findings = checked.findings
    if checked.status == "fail":
        findings = _explained(plain, checked, shortcuts, progress)
    return CheckResult(
        checked.status, findings, layers=checked.layers, coverage=checked.coverage, notes=notes
    ), {"rescale_every": checked.rescale_every or None}


def _explained(
    plain: Reading, checked: _Checked, shortcuts: frozenset[Shortcut], progress: Progress
) -> tuple[Finding, ...]:
    root, *others = checked.findings
    known = list(variants(plain, root.position or 0))
    # Lower precision would show at once, so a site that passed before the root cause rules it out.
    computed = [site.name for site in checked.layers.sites if site.name != "emb"]
    tries = known + (list(lower_precision(plain)) if root.site in (None, *computed[:1]) else [])
    for number, (text, readings) in enumerate(tries):

        def report(share: float, done: int = number) -> None:
            phase = f"looking for the cause of a failure, {done + 1} of {len(tries)}"
            progress(phase, (done + share) / len(tries))

        # A hint proves nothing, so it is not worth the further simulations.
        is_known = number < len(known)
        if _best(readings, shortcuts, report, thorough=is_known).status == "pass":
            if is_known:
                text, others = f"A known difference between ports explains this. {text}", []
            return (replace(root, message=f"{root.message} {text}"), *others)
    return checked.findings


def _best(
    readings: list[Reading], shortcuts: frozenset[Shortcut], report: _Report, thorough: bool = True
) -> _Checked:
    failed = []
    for number, reading in enumerate(readings):

        def report_part(share: float, done: int = number) -> None:
            report((done + share) / len(readings))

        if (checked := _judge(reading, shortcuts, report_part, thorough)).status != "fail":
            return checked
        failed.append(checked)
    return min(failed, key=lambda result: result.distance)


def _expected_blocks(reading: Reading, judge: TraceJudge) -> int:
    """A window takes an exact and a simulated pass, and more with sites. A narrow failure adds others."""
    passes = 2
    if judge.has_sites:
        passes += (
            1 if set(outline(reading.model)) <= set(reading.sites) else 2 + thresholds.UNRECORDED_SIMULATIONS
        )
    return passes * reading.model.layers * -(-len(reading.tokens) // window_size(reading.model))


def _judge(reading: Reading, shortcuts: frozenset[Shortcut], report: _Report, thorough: bool) -> _Checked:
    report(0.0)
    judge = TraceJudge(reading.model, reading.arithmetic, len(reading.tokens), _NAME)
    judge.has_sites = len(reading.sites) > 1
    done, expected = itertools.count(1), _expected_blocks(reading, judge)
    with judge.replay.reporting_blocks(lambda: report(min(1.0, next(done) / expected))):
        for window in _windows(reading, shortcuts):
            judge.judge_steps(window)
            judge.advance(window, shortcuts)
        findings = site_findings(judge.replay.errors.values(), judge.replay, len(reading.tokens))
        wrong = status_of(findings, decided=True) == "fail"
        logits = judge.logits.judge(_NAME, thorough=thorough and not wrong)
    findings += [logits.finding] if logits.finding and not wrong else []
    return _Checked(
        status_of(findings, decided=judge.decides() or logits.correct is not None),
        errors_first(findings),
        judge.report(),
        judge.coverage(),
        reading.arithmetic.rescale_every,
    )


def _windows(reading: Reading, shortcuts: frozenset[Shortcut]) -> Iterator[Window]:
    size, listed = window_size(reading.model), np.flatnonzero(reading.listed)
    for start in range(0, len(reading.tokens), size):
        tokens = reading.tokens[start : start + size]
        sites, gaps = {}, {}
        for name, rows in reading.sites.items():
            places = listed[-len(rows) :] - start
            inside = (places >= 0) & (places < len(tokens))
            if inside.any():
                sites[name] = np.zeros((len(tokens), rows.shape[1]), np.float32)
                sites[name][places[inside]] = rows[inside]
                if inside.sum() < len(tokens):
                    gaps[name] = ~np.isin(np.arange(len(tokens)), places)
        yield Window(tokens, sites, [0] * len(tokens), [shortcuts] * len(tokens), gaps)
