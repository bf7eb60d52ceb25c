"""The judge: says whether computed values are right, and finds the cause where they are not.

The layer check, the probes, `watch`, compiled graphs and the shrinker all get their answer from `judge`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from harness.core import FP16, FP32
from harness.numerics.bias import Nudge, blocks_that_may_be_biased, find_bias, may_be_biased
from harness.numerics.declared import Shortcut
from harness.numerics.rounding import Rounding
from harness.numerics.thresholds import (
    GAIN_SHARE,
    NARROW_SUM_LIMIT,
    NOISE_ELEMENTS,
    NOISE_SHARE,
    OWN_ERROR_LIMIT,
)
from reference import Array

Cause = Shortcut | Literal["mismatch", "non_finite", "overflow", "checkpoint_dtype"]
Mask = NDArray[np.bool_]

_ONLY_IF_ALLOWED: tuple[Shortcut, ...] = ("16-bit partial sums", "fast-math", "serial sums")
"""The other shortcuts are also named as the likely cause of an error."""
_LARGEST_OVERSHOOT = 2
"""A running sum that rounds up after every term grows at most twice as fast as it should."""
_SHOWN_SHARE = 0.75
"""A repro shows a bias at its worst element, where a correct kernel has less than this share of the error."""


@dataclass(frozen=True)
class Comparison:
    """Each index of the first axis is a row, such as a model's position, and gets an answer of its own."""

    exact: Array
    got: Array
    rounding: Rounding
    tolerance: Callable[[Rounding], Array]
    """It must not depend on `got`."""
    lower_bounds: Iterable[Array] = ()
    """Parts of the tolerance that are quicker to compute. Values within one of them are right."""
    shortcuts: Sequence[Shortcut] = ()
    """The cheaper arithmetic that a backend could use here, the most precise first."""
    finite: Mask | None = None
    """Whether each row was finite, if `got` has been rescaled for comparison."""
    inherited: Array | None = None
    """For each row, the error that unrecorded steps before this one may add."""
    as_stored: Rounding | None = None
    quick_limit: float = OWN_ERROR_LIMIT
    """Own error that is measured against a lower bound is too large. Above this, it is measured again."""
    observe: Callable[[Array], None] = lambda ratios: None
    """Is given each element's own error."""
    tolerance_at: Callable[[Rounding, NDArray[np.intp]], Array | None] = lambda rounding, elements: None
    """For the elements that are beyond a lower bound, by flat index, if that is quicker than for all."""
    recompute: Callable[[Nudge], Array] | None = None
    """Gives `exact` for nudged inputs. Without it, the mean error is not tested."""
    allowed_bias: Callable[[], float] = lambda: 0.0
    """Gives the mean relative error that the step's sums may have."""
    matmul_columns: int | None = None
    """Kernels compute a matmul in blocks, and one block alone may be biased."""


@dataclass(frozen=True)
class OutOfTolerance:
    """The rows that are out of tolerance for one cause, and the first one's worst element."""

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
    limit: float = np.nan
    """The largest error that the element may have."""


def judge(
    step: Comparison,
    flags: Sequence[frozenset[Shortcut]],
    checked: Mask | bool = True,
    overflowed: Mask | bool = False,
) -> tuple[Array, list[OutOfTolerance]]:
    """Returns each row's own error, NaN where not `checked`, and what is out of tolerance.

    `flags` gives the shortcuts that were allowed in each row. `overflowed` says where a weight, or an
    unrecorded step before this one, was beyond the dtype's range.
    """
    error = _rows(step.got - step.exact)
    np.abs(error, out=error)
    for bound in step.lower_bounds:
        ratios = error / _scale(step, bound)
        if not (worst_of_row := ratios.max(-1)).max() <= step.quick_limit:
            _measure_again(step, error, ratios)
            worst_of_row = ratios.max(-1)
        own = np.where(checked, worst_of_row, np.nan)
        if not (own > step.quick_limit).any():
            step.observe(ratios)
            return own, _bias(step, own)

    rounding = replace(step.rounding, thorough=True)
    scale = _scale(step, step.tolerance(rounding))
    ratios = _ratios(error, scale)
    step.observe(ratios)
    own = np.where(checked, ratios.max(-1), np.nan)
    unexplained = own > OWN_ERROR_LIMIT
    failures = []

    def worst(other: Rounding) -> Array:
        return _ratios(error, _scale(step, step.tolerance(other))).max(-1)

    def attribute(cause: Cause, rows: Mask | np.bool_, allowed: bool = False) -> None:
        if (rows := rows & unexplained).any():
            failures.append(_summary(step, ratios, scale, rows, cause, allowed))
            unexplained[rows] = False

    finite = np.isfinite(_rows(step.got)).all(-1) if step.finite is None else step.finite
    beyond = np.abs(_rows(step.exact)) >= rounding.out.largest * (1 - OWN_ERROR_LIMIT * rounding.u)
    beyond |= np.isnan(_rows(step.exact))
    attribute("overflow", (beyond & (ratios > OWN_ERROR_LIMIT)).any(-1) | (overflowed & ~finite))
    attribute("non_finite", ~finite)
    if not unexplained.any():
        return own, failures or _bias(step, own) or _sums_in_16_bits(step, error, ratios, scale, own)

    if step.as_stored:
        # A user who chose a 16-bit dtype has accepted errors of nearly this size.
        attribute("checkpoint_dtype", worst(step.as_stored) <= OWN_ERROR_LIMIT, rounding.dtype != FP32)

    flushed = worst(_flushing(rounding, step.got))
    if FP16 in (rounding.dtype, rounding.out):
        attribute("fp16 flushing", flushed <= OWN_ERROR_LIMIT, allowed=True)
    else:
        own = np.where(unexplained & (flushed <= OWN_ERROR_LIMIT), flushed, own)
        unexplained &= flushed > OWN_ERROR_LIMIT

    for shortcut in step.shortcuts:
        allowed = np.array([shortcut in flagged for flagged in flags])
        if not unexplained.any() or (shortcut in _ONLY_IF_ALLOWED and not allowed.any()):
            continue
        if not _can_look_like_gain(shortcut, step.exact, ratios) and _is_gain(step, scale, unexplained):
            continue
        if shortcut == "serial sums" and not _can_be_running_sums(step):
            continue
        fits = worst(rounding.taking(shortcut)) <= OWN_ERROR_LIMIT
        attribute(shortcut, fits & allowed, allowed=True)
        # If the flags allow a less precise shortcut, that one is the cause.
        less_precise = np.array([shortcut == "TF32" and "bf16 products" in flagged for flagged in flags])
        # Any error in an unrecorded step looks like noise here, so it says nothing of the cause.
        inputs_known = np.True_ if step.inherited is None else step.inherited == 0
        attribute(shortcut, fits & _noisy(ratios) & ~less_precise & inputs_known)
    attribute("mismatch", unexplained.copy())
    return own, failures


def _measure_again(step: Comparison, error: Array, ratios: Array) -> None:
    """Corrects the ratios that are beyond a lower bound. Few of them need the tolerance's slow terms."""
    beyond = np.flatnonzero(~(ratios <= step.quick_limit))
    for rounding in (step.rounding, replace(step.rounding, thorough=True)):
        if not len(beyond) or (tolerances := step.tolerance_at(rounding, beyond)) is None:
            break
        ratios.flat[beyond] = measured = error.flat[beyond] / (tolerances * rounding.shrink)
        beyond = beyond[~(measured <= step.quick_limit)]
    ratios.flat[beyond[np.isnan(ratios.flat[beyond])]] = np.inf


def _sums_in_16_bits(
    step: Comparison, error: Array, ratios: Array, scale: Array, own: Array
) -> list[OutOfTolerance]:
    """Warns of such a kernel even in a call that it got just within the limit."""
    rows = own > NARROW_SUM_LIMIT
    if step.rounding.out.size > 2 or "serial sums" not in step.shortcuts or not rows.any():
        return []
    serial = replace(step.rounding, thorough=True).taking("serial sums")
    rows &= _ratios(error, _scale(step, step.tolerance(serial))).max(-1) < NARROW_SUM_LIMIT
    return [_summary(step, ratios, scale, rows, "serial sums", True, NARROW_SUM_LIMIT)] if rows.any() else []


def _bias(step: Comparison, own: Array) -> list[OutOfTolerance]:
    """For rows whose elements are all within their tolerance. If the mean is not, their own error rises."""
    exact, got = step.exact.reshape(-1), step.got.reshape(-1)
    if not step.recompute or step.inherited is not None:
        return []
    r, columns = step.rounding, step.matmul_columns
    blocks = list(blocks_that_may_be_biased(r, exact, got, columns)) if columns else []
    if not (blocks or may_be_biased(r, exact, got)):
        return []
    scale = _scale(step, step.tolerance(replace(r, thorough=True)))
    scale = np.where(np.isnan(own)[:, None], np.inf, scale).reshape(-1)
    if not (bias := find_bias(r, exact, got, scale, step.recompute, step.allowed_bias(), blocks)):
        return []
    rows, width = np.unique(bias.elements // (exact.size // len(own))), exact.size // len(own)
    own[rows] = OWN_ERROR_LIMIT * abs(bias.mean) / bias.limit
    in_first_row = bias.elements[bias.elements < (rows[0] + 1) * width]
    worst = in_first_row[(np.abs(got - exact)[in_first_row] / scale[in_first_row]).argmax()]
    failure = OutOfTolerance(
        "mismatch",
        count=len(rows),
        row=int(rows[0]),
        own_error=float(own[rows[0]]),
        element=int(worst % width),
        elements_out=len(in_first_row),
        elements=width,
        got=float(got[worst]),
        exact=float(exact[worst]),
        gain=1 + bias.mean if bias.is_gain else None,
        limit=float(_SHOWN_SHARE * abs(got[worst] - exact[worst])),
    )
    return [failure]


def _rows(values: Array) -> Array:
    return values.reshape(len(values), -1)


def _scale(step: Comparison, tolerance: Array) -> Array:
    scale = _rows(tolerance) if step.rounding.shrink == 1 else _rows(tolerance) * step.rounding.shrink
    return scale if step.inherited is None else scale + step.inherited[:, None]


def _ratios(error: Array, scale: Array) -> Array:
    """Each error as a multiple of its tolerance."""
    ratios = error / scale
    ratios[np.isnan(ratios)] = np.inf
    return ratios


def _flushing(rounding: Rounding, got: Array) -> Rounding:
    """The rounding if subnormals are flushed. A step with a subnormal result does not flush its results."""
    sizes = np.abs(got)
    has_subnormal = bool(((sizes > 0) & (sizes < rounding.out.smallest_normal)).any())
    return replace(rounding, flushes_inputs=True, flushes_outputs=not has_subnormal)


def _noisy(ratios: Array) -> Mask:
    return (ratios > 1).sum(-1) >= max(NOISE_ELEMENTS, NOISE_SHARE * ratios.shape[-1])


def _can_be_running_sums(step: Comparison) -> bool:
    """Their error may be larger than the result, but they do not erase, negate or multiply all of it."""
    is_erased = step.got.size > 1 and not step.got.any()
    return not is_erased and 0 < common_factor(step.got, step.exact) <= _LARGEST_OVERSHOOT


def _can_look_like_gain(shortcut: Shortcut, exact: Array, ratios: Array) -> bool:
    """Serial sums can, if all have one sign, or if only one of them is out of tolerance."""
    if shortcut != "serial sums":
        return shortcut == "fast-math"
    return abs(np.sign(exact).sum()) == np.count_nonzero(exact) or (ratios > OWN_ERROR_LIMIT).sum() == 1


def common_factor(got: Array, exact: Array) -> float:
    """The factor between actual and expected values that explains nearly all of the error, or else 1."""
    finite = np.isfinite(got) & np.isfinite(exact)
    exact, error = exact[finite], (got - exact)[finite]
    along, size = np.vdot(exact, error).real, np.vdot(exact, exact).real
    is_explained = exact.size >= NOISE_ELEMENTS and along**2 > GAIN_SHARE * np.vdot(error, error).real * size
    return float(1 + along / size) if is_explained else 1.0


def _is_gain(step: Comparison, scale: Array, rows: Mask) -> bool:
    """Whether one factor between the actual and the expected values explains the whole error."""
    exact, got = step.exact[rows].reshape(-1), step.got[rows].reshape(-1)
    # Truncation shrinks results too, but leaves noise that no factor removes.
    return common_factor(got, exact) != 1 and _common_gain(got, exact, scale[rows].reshape(-1)) is not None


def _common_gain(got: Array, exact: Array, scale: Array) -> float | None:
    gain = float(got @ exact / (exact @ exact))
    return gain if len(got) > 1 and (np.abs(got / gain - exact) <= OWN_ERROR_LIMIT * scale).all() else None


def _summary(
    step: Comparison,
    ratios: Array,
    scale: Array,
    rows: Mask,
    cause: Cause,
    allowed: bool,
    limit: float = OWN_ERROR_LIMIT,
) -> OutOfTolerance:
    row = int(rows.argmax())
    element, out = int(ratios[row].argmax()), ratios[row] > limit
    got, exact = _rows(step.got)[row], _rows(step.exact)[row]
    return OutOfTolerance(
        cause=cause,
        allowed=allowed,
        count=int(rows.sum()),
        row=row,
        own_error=float(ratios[row, element]),
        element=element,
        elements_out=int(out.sum()),
        elements=ratios.shape[-1],
        got=float(got[element]),
        exact=float(exact[element]),
        gain=_common_gain(got[out], exact[out], scale[row][out]),
        after_unrecorded=step.inherited is not None and bool(step.inherited[row] > 0),
        limit=float(OWN_ERROR_LIMIT * scale[row, element]),
    )
