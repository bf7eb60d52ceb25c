"""Judges a saved trace, and looks for a known variant that explains a failure."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from harness.backends import TRACE_BACKEND
from harness.checks import Progress, TraceJudge, Window, site_findings, window_size
from harness.core import Finding, LayerReport, ModelInfo, Run, Status, errors_first, status_of, with_verdict
from harness.numerics import Shortcut, port_arithmetic
from harness.runner.traces.files import Trace
from harness.runner.traces.variants import Reading, coarser, honest_readings, variants
from reference import InputError, Model

_NAME = "The trace"


@dataclass(frozen=True)
class _Judged:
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


def compare(
    trace: Trace, model: Model, info: ModelInfo, dtype: str, allow_tf32: bool, progress: Progress
) -> Run:
    start = time.monotonic()
    shortcuts: frozenset[Shortcut] = frozenset(["TF32"] if allow_tf32 else [])
    arithmetic = port_arithmetic(model.version, dtype, 0)
    # A value that was rounded on its way into the file cannot be held to what the port computed.
    blurred = [
        name for name, saved in trace.formats.items() if saved.digits < arithmetic.site_format(name).digits
    ]
    if "head" in blurred:
        raise InputError(
            f"The logits are saved in {trace.formats['head'].name}, which is too coarse to judge as {dtype}. "
            "Save them in fp32, or give the right --dtype."
        )
    sites = {name: rows for name, rows in trace.sites.items() if name not in blurred}
    plain = Reading(model, arithmetic, tuple(trace.tokens), sites, np.ones(len(trace.tokens), bool))
    progress("judging the trace", 0.0)
    judged = _best(honest_readings(plain), shortcuts)
    findings = judged.findings
    if judged.status == "fail":
        progress("trying known variants", 0.5)
        findings = _explained(plain, judged, shortcuts)
    notes = [
        f"{len(blurred)} sites, such as {first}, are saved too coarsely to judge, and were left out."
        for first in blurred[:1]
    ]
    undecided = judged.status == "unchecked"
    run = Run(
        engine=TRACE_BACKEND.name,
        device=TRACE_BACKEND.name,
        dtype=dtype,
        mode="eager",
        verdict="unsupported",
        findings=tuple(replace(each, check="layers", phase=None) for each in findings),
        model=info,
        reason="Rounding alone moves the logits too far to tell. Add sites." if undecided else None,
        checks={"layers": judged.status},
        settings={"rescale_every": judged.rescale_every or None, "allow_tf32": allow_tf32},
        prompt_tokens=len(trace.tokens),
        tokens=0,
        layers=replace(judged.layers, untraced_drift_ratio=None),
        seconds=round(time.monotonic() - start, 2),
        coverage=judged.coverage,
        notes=tuple(notes),
    )
    return with_verdict(run)


def _explained(plain: Reading, judged: _Judged, shortcuts: frozenset[Shortcut]) -> tuple[Finding, ...]:
    root, *others = judged.findings
    for explanation, readings in variants(plain, root.position or 0):
        if _best(readings, shortcuts).status == "pass":
            return (
                replace(root, message=f"{root.message} A known variant explains all of it. {explanation}"),
            )
    # Coarser arithmetic would show at once, so a site that passed before the root cause rules it out.
    computed = [site.name for site in judged.layers.sites if site.name != "emb"]
    for hint, readings in coarser(plain) if root.site in (None, *computed[:1]) else ():
        if _best(readings, shortcuts).status == "pass":
            return (replace(root, message=f"{root.message} {hint}"), *others)
    return judged.findings


def _best(readings: list[Reading], shortcuts: frozenset[Shortcut]) -> _Judged:
    failed = []
    for reading in readings:
        if (judged := _judge(reading, shortcuts)).status != "fail":
            return judged
        failed.append(judged)
    return min(failed, key=lambda each: each.distance)


def _judge(reading: Reading, shortcuts: frozenset[Shortcut]) -> _Judged:
    judge = TraceJudge(reading.model, reading.arithmetic, len(reading.tokens), _NAME)
    judge.shows_sites = len(reading.sites) > 1
    for window in _windows(reading, shortcuts):
        judge.judge_steps(window)
        judge.advance(window, shortcuts)
    findings = site_findings(judge.replay.faults.values(), reading.arithmetic, len(reading.tokens))
    wrong = status_of(findings, decided=True) == "fail"
    logits = judge.logits.judge(_NAME, thorough=not wrong)
    findings += [logits.finding] if logits.finding and not wrong else []
    return _Judged(
        status_of(findings, decided=judge.decides() or logits.right is not None),
        errors_first(findings),
        judge.report(logits, repeat_identical=True),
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
