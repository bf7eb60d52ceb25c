"""The finding for a step in which a port differs from its original."""

from collections.abc import Sequence

import numpy as np

from harness.core import Finding, Format, Kind, counted, first_few
from harness.original.sites import AGAIN, INPUT, LOGITS
from harness.original.steps import Step


def step_finding(
    wrong: Sequence[Step], dtype: Format, port: str, original: str, cause: str, position: int | None = None
) -> Finding:
    """Of the first step. `port` and `original` are what the message calls them."""
    step = wrong[0]
    error, own_error = (float(x[step.first_wrong_row]) for x in (step.relative, step.own_errors))
    kind: Kind = "mismatch"
    if np.isfinite(error):
        how = f"is {100 * error:.2g}% off" if error < 0.995 else f"is {error:,.0%} off"
        how += f". That is {own_error:,.0f} times the normal rounding error"
    elif step.largest > dtype.largest:
        kind, how = "overflow", f"overflows {dtype.name}, since it should reach {step.largest:,.0f}"
        cause = "The dtype is the cause. Use bf16 or fp32."
    else:
        kind, how = "non_finite", "holds NaN or infinity"
    place = (step.module or "The model") + ("" if position is None else f", token {position}")
    after = (step.after or "").partition(AGAIN)[0]
    after = f"the input of {after.removesuffix(INPUT)}" if after.endswith(INPUT) else after
    since = f", which are right up to {after}" if after not in ("", step.module) else ""
    message = (
        f"{place}: in {port}, {_what(step)} {how}. It was compared with {original} in fp64, on the values of "
        f"{port}{since}. {cause}"
    ).rstrip()
    if others := tuple(dict.fromkeys(x.module for x in wrong if x.module not in (step.module, ""))):
        message += f" Also wrong in {counted(len(others), 'other module')}: {first_few(others)}."
    return Finding(
        kind,
        "error",
        message,
        site=step.module or None,
        position=position,
        own_error=float(f"{own_error:.4g}") if np.isfinite(own_error) else None,
        code="overflow" if kind == "overflow" else None,
        other_sites=others,
    )


def _what(step: Step) -> str:
    site = step.site.partition(AGAIN)[0]
    if site == LOGITS:
        return "the row of logits"
    if site == step.module + INPUT:
        return "its input"
    if site.endswith(INPUT) and site.startswith(f"{step.module}."):
        return f"the input of {site.removesuffix(INPUT).removeprefix(f'{step.module}.')}"
    return "its output"
