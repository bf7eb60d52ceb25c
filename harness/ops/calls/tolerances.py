"""The tolerance of each element of a call's result, and the parts of it that are quick to compute."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from harness import numerics
from harness.core import Format
from harness.numerics import Rounding, thresholds
from harness.ops.calls import tiles
from harness.ops.recorded import FP64, Key, RecordedCall, Values, host_tensors
from harness.ops.references import Reference, Tile, errors, operand_format

NO_TOLERANCE = 1e-300
_FEWEST_TO_SELECT = 1 << 12


def rounding_of(call: RecordedCall, reference: Reference, out: Format) -> Rounding:
    dtype = operand_format(call) or out
    in_fp64 = out == dtype == FP64 and not (reference.fp32_steps or reference.exact)
    return Rounding(out, dtype, shrink=thresholds.FP64_SHRINK if in_fp64 else 1.0)


def tolerance(r: Rounding, tile: Tile, key: Key) -> Values:
    y = tile.y(key)
    if tile.reference.exact:
        allowed = _exact_tolerance(r, tile, key)
    else:
        unflushed = replace(r, flushes_inputs=False)
        error = np.abs((tile.reference.error or errors.measured)(unflushed, tile, key))
        if not np.isfinite(error).all() and (unknown := np.isfinite(y) & ~np.isfinite(error)).any():
            # A formula for the error met an infinity that the result does not show.
            error = np.where(unknown, errors.measured(unflushed, tile, key), error)
        allowed = numerics.stored(r, np.abs(y), error)
    return allowed + distance(tile.evaluate(_flushed)[key], y) if r.flushes_inputs else allowed


def _exact_tolerance(r: Rounding, tile: Tile, key: Key) -> Values:
    """The tolerance of an exact op. Only a value that the dtype cannot hold may be rounded, either way."""
    y = tile.y(key)
    real = np.atleast_1d(y.real).astype(np.float64)
    rounded = (numerics.round_to(r.out, real) != real).reshape(y.shape) | (y.imag != 0)
    allowed = np.where(rounded & (r.out != FP64), r.u * np.abs(y) / 2 + r.floor, NO_TOLERANCE)
    if r.thorough and tile.reference.rounds_constants:
        allowed += distance(tile.with_rounded_inputs()[key], y)
    return allowed + r.floor * (r.flushes_outputs and np.abs(y) < r.out.smallest_normal)


def distance(other: Values | None, y: Values) -> Values:
    return np.nan_to_num(np.abs(np.asarray(other) * 1.0 - y))


def _flushed(name: str, x: Values, dtype: Format | None) -> Values:
    return np.where(np.abs(x) < dtype.smallest_normal, 0, x) if dtype else x


def lower_bounds(r: Rounding, tile: Tile, key: Key) -> Iterator[Values]:
    reference = tile.reference
    if reference.lower_bound or not (reference.error or reference.exact):
        bound = np.asarray(np.abs(tile.y(key)), np.float64)
        bound *= r.u
        if reference.lower_bound is not errors.nothing:
            error = (reference.lower_bound or errors.measured_lower_bound)(r, tile, key)
            # A formula for the error may meet an infinity that the result does not show.
            bound = np.fmax(bound, error if np.max(error) < np.inf else np.nan_to_num(error, posinf=0))
        bound += r.floor
        yield bound
    yield tolerance(r, tile, key)


def tolerance_at(r: Rounding, tile: Tile, key: Key, elements: Values) -> Values | None:
    """The tolerance of a few elements, given by flat index. None if computing all is no more costly."""
    y, select = tile.y(key), tile.reference.elements
    # A numbered result after the first may have another shape than the operands. A named one is an operand.
    if not select or (isinstance(key, int) and key) or y.dtype.kind != "f" or r.dtype.digits < r.out.digits:
        return None
    if not y.ndim or sum(x.size for x in tile.operands()) < _FEWEST_TO_SELECT:
        return None
    index, pieces, copied = np.unravel_index(elements, y.shape), [], 0
    for piece in tile.pieces:
        if copied > tiles.TILE_ELEMENTS or (selected := select(piece, y.shape, index)) is None:
            return None
        pieces.append(selected)
        copied += sum(x.size for x in host_tensors(selected))
    return tolerance(r, Tile(tile.whole, tile.reference, pieces), key).reshape(-1)
