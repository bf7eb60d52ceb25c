"""Facts that follow from a run's results. The history and every report read them here."""

import re

from harness.core.results import Environment, Finding, Run, Series

NOT_FINITE = ("non_finite", "overflow")


def is_virtual(run: Run, environment: Environment) -> bool:
    return environment.virtual_gpu and (run.device.startswith("mps") or run.device_type == "GPU")


def has_non_finite(run: Run) -> bool:
    """Whether a None in its series may be NaN or infinity, and not just a value that was not recorded."""
    if any(finding.kind in NOT_FINITE for finding in run.findings):
        return True
    # A NaN that an earlier error caused has no finding of its own.
    drift = run.layers.logit_drift if run.layers else ()
    if not run.errors or None not in drift:
        return False
    if not run.coverage or set(drift) == {None}:
        return True
    return drift[-1] is None and not (run.layers and run.layers.logits_omitted)


def peak(run: Run, series: Series) -> float | None:
    """The largest recorded value. None if there is none, or one was not finite."""
    shown = series if has_non_finite(run) else tuple(value for value in series if value is not None)
    values = [value for value in shown if value is not None and value < float("inf")]
    return max(values) if values and len(values) == len(shown) else None


def machine_name(environment: Environment) -> str:
    """An unnamed machine is known by its processor and OS, which an upgrade does not change."""
    system = re.split("[- ]", environment.os or "unknown OS")[0]
    return environment.machine or f"{environment.chip or 'unknown chip'} ({system})"


def unconfirmed_fix(findings: tuple[Finding, ...]) -> Finding | None:
    """The nightly's warning that an earlier failure was not checked again."""
    return next((finding for finding in findings if finding.code == "fix_not_confirmed"), None)
