"""Judges one step at every position of a window, and names the cause where it is out of bounds."""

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
    allowed: Array
    """Under `rounding`."""
    finite: Mask
    """Whether each position's recorded values are finite, before any restating."""
    inherited: Array | None = None
    """For each position, what the unseen steps before this one may add to its error."""
    as_stored: Rounding | None = None

    def ratios(self, rounding: Rounding) -> Array:
        usual = rounding is self.rounding
        allowed = _rows(self.allowed if usual else tolerance(rounding, self.op, self.exact, *self.args))
        if self.inherited is not None:
            allowed = allowed + self.inherited[:, None]
        ratios = _rows(self.got - self.exact)
        np.divide(np.abs(ratios, out=ratios), allowed, out=ratios)
        ratios[np.isnan(ratios)] = np.inf
        return ratios


@dataclass(frozen=True)
class OutOfTolerance:
    """The positions of a step that are out of bounds for one cause, and the first one's worst element."""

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
    bridged: bool = False


def diagnose(
    step: StepValues, judged: Mask, flags: Sequence[frozenset[Shortcut]], overflowed: Mask
) -> tuple[Array, list[OutOfTolerance]]:
    """Returns each position's own error, NaN where not `judged`, and what is out of bounds.

    `overflowed` says where a weight, or an unseen step before this one, was beyond the dtype's range.
    """
    ratios = step.ratios(step.rounding)
    own = np.where(judged, ratios.max(-1), np.nan)
    left = own > OWN_ERROR_LIMIT
    if not left.any():
        return own, []
    excesses = []

    def settle(cause: Cause, rows: Mask, allowed: bool = False) -> None:
        rows = rows & left
        if rows.any():
            excesses.append(_excess(step, ratios, rows, cause, allowed))
            left[rows] = False

    brink = step.rounding.out.largest * (1 - OWN_ERROR_LIMIT * step.rounding.u)
    beyond = ~(np.abs(_rows(step.exact)) < brink)
    settle("overflow", (beyond & (ratios > OWN_ERROR_LIMIT)).any(-1) | (overflowed & ~step.finite))
    settle("non_finite", ~step.finite)

    if step.as_stored:
        # Whoever chose 16 bits has accepted errors of nearly this size.
        fits = step.ratios(step.as_stored).max(-1) <= OWN_ERROR_LIMIT
        settle("checkpoint_dtype", fits, allowed=step.rounding.dtype != FP32)

    flushing = _flushing(step)
    flushed = step.ratios(flushing).max(-1)
    if step.rounding.dtype == FP16:
        settle("fp16 flushing", flushed <= OWN_ERROR_LIMIT, allowed=True)
    else:
        own = np.where(left & (flushed <= OWN_ERROR_LIMIT), flushed, own)
        left &= flushed > OWN_ERROR_LIMIT

    for shortcut in shortcuts_in(step.rounding, step.op):
        allowed = np.array([shortcut in each for each in flags])
        # A function's estimate may well be off by a factor, and has no mark to know it by without the flag.
        estimate = shortcut == "fast-math"
        if not left.any() or (not allowed.any() if estimate else _gain(step, left) is not None):
            break
        fits = step.ratios(step.rounding.taking(shortcut)).max(-1) <= OWN_ERROR_LIMIT
        settle(shortcut, fits & allowed, allowed=True)
        # Where a coarser shortcut is allowed, that one is the explanation.
        coarser = np.array([shortcut == "TF32" and "bf16 products" in each for each in flags])
        settle(shortcut, fits & _noisy(ratios) & ~coarser)
    settle("mismatch", left.copy())
    return own, excesses


def _rows(values: Array) -> Array:
    return values.reshape(len(values), -1)


def _flushing(step: StepValues) -> Rounding:
    """A step that gave a subnormal result does not flush its results."""
    sizes = np.abs(step.got)
    gave_one = bool(((sizes > 0) & (sizes < step.rounding.out.smallest_normal)).any())
    return replace(step.rounding, flushes_inputs=True, flushes_outputs=not gave_one)


def _noisy(ratios: Array) -> Mask:
    return (ratios > 1).sum(-1) >= max(NOISE_ELEMENTS, NOISE_SHARE * ratios.shape[-1])


def _gain(step: StepValues, rows: Mask) -> float | None:
    """The factor between result and exact value, if that is all that is wrong."""
    exact = step.exact[rows].reshape(-1)
    error = step.got[rows].reshape(-1) - exact
    along = error @ exact
    if exact.size < NOISE_ELEMENTS or not along**2 > GAIN_SHARE * (error @ error) * (exact @ exact):
        return None
    gain = float(1 + along / (exact @ exact))
    # Truncation shrinks results too, but leaves noise that no factor removes.
    rest = replace(step, got=step.got / gain).ratios(step.rounding)[rows] if gain else 0.0
    return gain if np.max(rest) <= OWN_ERROR_LIMIT else None


def _excess(step: StepValues, ratios: Array, rows: Mask, cause: Cause, allowed: bool) -> OutOfTolerance:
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
        bridged=step.inherited is not None and bool(step.inherited[row] > 0),
    )
