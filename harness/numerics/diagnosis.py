"""Checks one step at every position of a window, and finds the cause where it is out of tolerance."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from harness.core import FP16, FP32
from harness.numerics.declared import Shortcut
from harness.numerics.rounding import Rounding
from harness.numerics.thresholds import GAIN_SHARE, NOISE_ELEMENTS, NOISE_SHARE, OWN_ERROR_LIMIT
from harness.numerics.tolerances import shortcuts_in, tolerance
from reference import Array, Op

Cause = Shortcut | Literal["mismatch", "non_finite", "overflow", "checkpoint_dtype"]
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class StepValues:
    """The first axis of `exact` and `got` is the position."""

    rounding: Rounding
    op: Op
    args: tuple[Any, ...]
    exact: Array
    got: Array
    tolerance: Array
    """For `rounding`."""
    finite: Mask
    """Whether each position's recorded values are finite, before they are rescaled for comparison."""
    inherited: Array | None = None
    """For each position, the error that unrecorded steps before this one may add."""
    as_stored: Rounding | None = None

    def own_errors(self, rounding: Rounding) -> Array:
        """For each position and element, the error as a multiple of the tolerance."""
        usual = rounding is self.rounding
        scale = _rows(self.tolerance if usual else tolerance(rounding, self.op, self.exact, *self.args))
        if self.inherited is not None:
            scale = scale + self.inherited[:, None]
        ratios = _rows(self.got - self.exact)
        np.divide(np.abs(ratios, out=ratios), scale, out=ratios)
        ratios[np.isnan(ratios)] = np.inf
        return ratios


@dataclass(frozen=True)
class OutOfTolerance:
    """The positions where a step is out of tolerance for one cause, and the first one's worst element."""

    cause: Cause
    allowed: bool = False
    count: int = 1
    row: int = 0
    own_error: float = np.nan
    element: int = 0
    elements_out: int = 0
    elements: int = 0
    got: float = np.nan
    exact: float = np.nan
    gain: float | None = None
    after_unrecorded: bool = False


def diagnose(
    step: StepValues, checked: Mask, flags: Sequence[frozenset[Shortcut]], overflowed: Mask
) -> tuple[Array, list[OutOfTolerance]]:
    """Returns each position's own error, NaN where not `checked`, and what is out of tolerance.

    `overflowed` says where a weight, or an unrecorded step before this one, was beyond the dtype's range.
    """
    ratios = step.own_errors(step.rounding)
    own = np.where(checked, ratios.max(-1), np.nan)
    unexplained = own > OWN_ERROR_LIMIT
    if not unexplained.any():
        return own, []
    failures = []

    def attribute(cause: Cause, rows: Mask, allowed: bool = False) -> None:
        if (rows := rows & unexplained).any():
            failures.append(_summary(step, ratios, rows, cause, allowed))
            unexplained[rows] = False

    near_largest = step.rounding.out.largest * (1 - OWN_ERROR_LIMIT * step.rounding.u)
    beyond = ~(np.abs(_rows(step.exact)) < near_largest)
    attribute("overflow", (beyond & (ratios > OWN_ERROR_LIMIT)).any(-1) | (overflowed & ~step.finite))
    attribute("non_finite", ~step.finite)

    if step.as_stored:
        # A user who chose a 16-bit dtype has accepted errors of nearly this size.
        fits = step.own_errors(step.as_stored).max(-1) <= OWN_ERROR_LIMIT
        attribute("checkpoint_dtype", fits, allowed=step.rounding.dtype != FP32)

    flushing = _flushing(step)
    flushed = step.own_errors(flushing).max(-1)
    if step.rounding.dtype == FP16:
        attribute("fp16 flushing", flushed <= OWN_ERROR_LIMIT, allowed=True)
    else:
        own = np.where(unexplained & (flushed <= OWN_ERROR_LIMIT), flushed, own)
        unexplained &= flushed > OWN_ERROR_LIMIT

    for shortcut in shortcuts_in(step.rounding, step.op):
        allowed = np.array([shortcut in flagged for flagged in flags])
        # A fast-math error can look like a constant factor, and only the flag identifies it.
        estimate = shortcut == "fast-math"
        if not unexplained.any() or (not allowed.any() if estimate else _gain(step, unexplained) is not None):
            break
        fits = step.own_errors(step.rounding.taking(shortcut)).max(-1) <= OWN_ERROR_LIMIT
        attribute(shortcut, fits & allowed, allowed=True)
        # If the flags allow a less precise shortcut, that one is the cause.
        less_precise = np.array([shortcut == "TF32" and "bf16 products" in flagged for flagged in flags])
        attribute(shortcut, fits & _noisy(ratios) & ~less_precise)
    attribute("mismatch", unexplained.copy())
    return own, failures


def _rows(values: Array) -> Array:
    return values.reshape(len(values), -1)


def _flushing(step: StepValues) -> Rounding:
    """The rounding if subnormals are flushed. A step with a subnormal result does not flush its results."""
    sizes = np.abs(step.got)
    has_subnormal = bool(((sizes > 0) & (sizes < step.rounding.out.smallest_normal)).any())
    return replace(step.rounding, flushes_inputs=True, flushes_outputs=not has_subnormal)


def _noisy(ratios: Array) -> Mask:
    return (ratios > 1).sum(-1) >= max(NOISE_ELEMENTS, NOISE_SHARE * ratios.shape[-1])


def _gain(step: StepValues, rows: Mask) -> float | None:
    """The factor between the actual and the expected values, if it explains the whole error."""
    exact = step.exact[rows].reshape(-1)
    error = step.got[rows].reshape(-1) - exact
    along = error @ exact
    if exact.size < NOISE_ELEMENTS or not along**2 > GAIN_SHARE * (error @ error) * (exact @ exact):
        return None
    gain = float(1 + along / (exact @ exact))
    # Truncation shrinks results too, but leaves noise that no factor removes.
    rest = replace(step, got=step.got / gain).own_errors(step.rounding)[rows] if gain else 0.0
    return gain if np.max(rest) <= OWN_ERROR_LIMIT else None


def _summary(step: StepValues, ratios: Array, rows: Mask, cause: Cause, allowed: bool) -> OutOfTolerance:
    row = int(rows.argmax())
    element = int(ratios[row].argmax())
    elements_out = int((ratios[row] > OWN_ERROR_LIMIT).sum())
    return OutOfTolerance(
        cause=cause,
        allowed=allowed,
        count=int(rows.sum()),
        row=row,
        own_error=float(ratios[row, element]),
        element=element,
        elements_out=elements_out,
        elements=ratios.shape[-1],
        got=float(_rows(step.got)[row, element]),
        exact=float(_rows(step.exact)[row, element]),
        gain=_gain(step, rows) if elements_out > 1 else None,
        after_unrecorded=step.inherited is not None and bool(step.inherited[row] > 0),
    )
