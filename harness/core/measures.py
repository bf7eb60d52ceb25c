"""Reads a run's measurements, in one way for the history and for every report."""

import re

from harness.core.results import Environment, Finding, Run, Series

NOT_FINITE = ("non_finite", "overflow")


def is_virtual(run: Run, environment: Environment) -> bool:
    return environment.virtual_gpu and (run.device.startswith("mps") or run.device_type == "GPU")


def has_non_finite(run: Run) -> bool:
    """Whether a None in its series may be NaN or infinity, and not just a value that was not shown."""
    if any(each.kind in NOT_FINITE for each in run.findings):
        return True
    # What only follows from another error has no finding of its own.
    drift = run.layers.logit_drift if run.layers else ()
    if not run.errors or None not in drift:
        return False
    if not run.coverage or set(drift) == {None}:
        return True
    return drift[-1] is None and not (run.layers and run.layers.logits_omitted)


def peak(run: Run, series: Series) -> float | None:
    """The worst of the values shown. None if there is none, or one was not finite."""
    shown = series if has_non_finite(run) else tuple(each for each in series if each is not None)
    values = [each for each in shown if each is not None and each < float("inf")]
    return max(values) if values and len(values) == len(shown) else None


def machine_name(environment: Environment) -> str:
    """Without a name, a machine goes by what an upgrade does not change."""
    system = re.split("[- ]", environment.os or "unknown OS")[0]
    return environment.machine or f"{environment.chip or 'unknown chip'} ({system})"


def unsettled(findings: tuple[Finding, ...]) -> Finding | None:
    return next((each for each in findings if each.code == "fix_not_confirmed"), None)
