"""Checks one result of a tile. After a mismatch, it sets aside the elements that have an exemption."""

from dataclasses import replace

import numpy as np

from harness.core import FP32
from harness.ops.calls.indices import check_indices
from harness.ops.calls.non_finite import INNER_OVERFLOW, new_non_finite
from harness.ops.calls.ranges import range_exemptions
from harness.ops.calls.tiles import Part
from harness.ops.calls.tolerances import rounding_of
from harness.ops.calls.values import check_shape, check_values, sentence
from harness.ops.grids import Rounded, overflows_float8
from harness.ops.measured import Measured
from harness.ops.recorded import HostTensor, Key, RecordedCall, Values, host_tensors
from harness.ops.references import Exemption, Tile
from harness.ops.verdicts import NotChecked, OpError, ScriptCheck


def is_backend_error(outcome: object) -> bool:
    return isinstance(outcome, OpError) and outcome.is_backend_error


def check_result(tile: Tile, key: Key, part: Part) -> OpError | NotChecked | None:
    call, reference = tile.whole, tile.reference
    if key not in tile.exact:
        return NotChecked("no_reference") if part.got and part.got.size else None
    if (exact := tile.exact[key]) is None:
        return None
    if error := check_shape(call, key, part, exact):
        return error
    if not part.got or not exact.size:
        return None
    if reference.selects_by_value and part.got.dtype != (dtype := _selected_dtype(call, exact)):
        return wrong_dtype(call, key, part.got, dtype)
    if isinstance(part.got, Rounded):
        return _check_rounded(tile, key, part, part.got)
    return _check_elements(tile, key, part)


def _check_elements(tile: Tile, key: Key, part: Part) -> OpError | NotChecked | None:
    assert part.got
    before = tile.whole.measured.copy() if tile.reference.exemptions else None
    error = _mismatch(tile, key, part)
    if error and error.is_backend_error:
        return _recheck_with_exemptions(tile, key, part, error, before)
    return error or new_non_finite(tile, key, part.got)


def _check_rounded(tile: Tile, key: Key, part: Part, y: Rounded) -> OpError | NotChecked | None:
    exact = tile.y(key).reshape(y.shape)
    nearest, overflowed = y.nearest(exact), overflows_float8(y, exact)
    nearest = nearest.holding(np.where(overflowed, exact, nearest.raw))
    outcome = _check_elements(tile, key, replace(part, got=nearest, stored=y))
    if outcome or not (overflowed := overflowed & np.isfinite(exact)).any():
        return outcome
    detail = (
        f"A result of {np.abs(exact[overflowed]).max():.4g} is too large for {y.dtype}. Scale it down first."
    )
    return OpError("beyond_range", detail)


def _mismatch(tile: Tile, key: Key, part: Part) -> OpError | None:
    if (picks := tile.reference.picks) and key == picks.key:
        return next(check_indices(tile, key, part), None)
    return check_values(tile, key, part)


def _recheck_with_exemptions(
    tile: Tile, key: Key, part: Part, first: OpError, before: Measured | None
) -> OpError | NotChecked | None:
    """Replaces each exempt element with its exact value, and checks the result again."""
    assert part.got
    exact, error, measured = tile.y(key), first, tile.whole.measured
    got = part.got.wide().reshape(exact.shape)
    r = rounding_of(tile.whole, tile.reference, part.got.format or FP32)
    in_range = range_exemptions(r, tile) if part.got.format else ()
    for exemption in (*tile.reference.exemptions, *in_range):
        try:
            exempt = exemption.elements(r, tile, key, got) & (got != exact)
        except NotChecked:  # Torch refuses the changed inputs that would show which elements are exempt.
            continue
        if not exempt.any():
            continue
        got = np.where(exempt, exact, got)
        if before and exemption.outcome == "right":
            measured.own_error, measured.by_token = before.own_error, before.copy().by_token
        remaining = _mismatch(tile, key, replace(part, got=part.got.holding(got.reshape(part.got.shape))))
        if not (remaining and remaining.is_backend_error):
            return _outcome(exemption, error) or remaining
        error = remaining
    return error


def _outcome(exemption: Exemption, mismatch: OpError) -> OpError | NotChecked | None:
    if exemption.outcome == "right":
        return None
    if exemption.outcome == "unspecified":
        return NotChecked("unspecified")
    if exemption.outcome == INNER_OVERFLOW.code:
        return INNER_OVERFLOW
    return OpError(exemption.outcome, f"{mismatch.detail} {exemption.reason}")


def wrong_dtype(call: RecordedCall, key: Key, y: HostTensor, dtype: str) -> OpError:
    name = dtype.replace("fp", "float").replace("bf", "bfloat")
    check = ScriptCheck(f"np.array({y.source}.dtype == torch.{name})", (1,))
    return OpError("wrong_shape", sentence(call, key, f"the dtype is {y.dtype} (expected {dtype})."), check)


def _selected_dtype(call: RecordedCall, exact: Values) -> str:
    floats = [x.dtype for x in host_tensors(call.args) if x.format]
    return floats[0] if floats and exact.dtype.kind in "fc" else str(exact.dtype)
