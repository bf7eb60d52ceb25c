"""Gives one result of a call to the judge, and describes a mismatch in a way that a script can check."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from harness import numerics
from harness.core import Format, describe_wrong_values
from harness.numerics import Cause, OutOfTolerance, Rounding, Shortcut
from harness.ops.calls import non_finite, tiles
from harness.ops.calls.tiles import Part
from harness.ops.recorded import HostTensor, Key, RecordedCall, Values
from harness.ops.references import Tile, errors, operand_format
from harness.ops.verdicts import OpError, ScriptCheck
from reference import ops

NO_TOLERANCE = 1e-300
_WORTH_SELECTING = 1 << 14
_CAUSES: dict[Cause, str] = {
    "fp16 flushing": "That is what flushing fp16 subnormals to zero gives. Some hardware does so.",
    "serial sums": "Its algorithm is the cause: it adds many terms one at a time, and each sum is rounded.",
}


def sentence(call: RecordedCall, key: Key, text: str) -> str:
    """Says which result the text is about, if the call has several."""
    if isinstance(key, str):
        return f"In its argument {key}, {text}"
    return f"In its result {key}, {text}" if len(call.results) > 1 else text[0].upper() + text[1:]


def check_shape(call: RecordedCall, key: Key, part: Part, exact: Values) -> OpError | None:
    """Backends differ in the shapes of saved statistics, and in how they leave a result out."""
    got = part.got
    if got is None:
        return OpError("wrong_shape", sentence(call, key, "there is no tensor.")) if exact.size else None
    if got.shape == exact.shape or (key != 0 and exact.size in (0, got.size)):
        return None
    if part.start:
        return OpError("wrong_shape", sentence(call, key, "the shape is wrong."))
    check = ScriptCheck(f"np.array({got.source}.shape == {exact.shape})", (1,))
    if key != 0:
        check = ScriptCheck(f"np.array({got.source}.numel())", (exact.size,))
    return OpError(
        "wrong_shape", sentence(call, key, f"the shape is {got.shape} (expected {exact.shape})."), check
    )


def rounding_of(call: RecordedCall, out: Format) -> Rounding:
    return Rounding(out, operand_format(call) or out)


def tolerance(r: Rounding, tile: Tile, key: Key) -> Values:
    y = tile.y(key)
    if tile.reference.exact:
        allowed = _exact_tolerance(r, tile, key)
    else:
        error = (tile.reference.error or errors.measured)(replace(r, flushes_inputs=False), tile, key)
        allowed = numerics.stored(r, np.abs(y), np.abs(error))
    return allowed + _distance(tile.evaluate(_flushed)[key], y) if r.flushes_inputs else allowed


def _exact_tolerance(r: Rounding, tile: Tile, key: Key) -> Values:
    """A value that the dtype cannot hold may be rounded either way."""
    y = tile.y(key)
    real = np.atleast_1d(y.real).astype(np.float64)
    rounded = (numerics.round_to(r.out, real) != real).reshape(y.shape) | (y.imag != 0)
    allowed = np.where(rounded & (r.out.name != "fp64"), r.u * np.abs(y) / 2 + r.floor, NO_TOLERANCE)
    if r.serial and _rounds_constants(tile):
        allowed += _distance(tile.with_rounded_inputs()[key], y)
    return allowed + r.floor * (r.flushes_outputs and np.abs(y) < r.out.smallest_normal)


def _distance(other: Values | None, y: Values) -> Values:
    return np.nan_to_num(np.abs(np.asarray(other) * 1.0 - y))


def _rounds_constants(tile: Tile) -> bool:
    """Comparisons, clamps and searches round their constants first. Casts and fills must not."""
    compares = tile.reference.elementwise and len(tile.whole.args) > 1
    return compares or tile.whole.op in ("searchsorted", "bucketize", "isin")


def _flushed(name: str, x: Values, dtype: Format | None) -> Values:
    return np.where(np.abs(x) < dtype.smallest_normal, 0, x) if dtype else x


def _lower_bounds(r: Rounding, tile: Tile, key: Key) -> Iterator[Values]:
    reference = tile.reference
    if reference.lower_bound or not (reference.error or reference.exact):
        bound = np.abs(tile.y(key)) * r.u
        if reference.lower_bound is not errors.nothing:
            bound = np.fmax(bound, (reference.lower_bound or errors.measured_lower_bound)(r, tile, key))
        bound += r.floor
        yield bound
    yield _or_unknown(tolerance(r, tile, key))


def _or_unknown(allowed: Values) -> Values:
    """NaN comes from a neighbour that is not finite, and then nothing is known."""
    return np.where(np.isnan(allowed), np.inf, allowed)


def _tolerance_at(r: Rounding, tile: Tile, key: Key, elements: Values) -> Values | None:
    y, select = tile.y(key), tile.reference.elements
    # Otherwise the tolerance is measured, and then depends on an element's neighbours.
    if not select or key != 0 or y.dtype.kind != "f" or r.dtype.digits < r.out.digits:
        return None
    if len(tile.pieces) > 1 or sum(x.size for x in tile.operands()) < _WORTH_SELECTING:
        return None
    if not (selection := select(tile.pieces[0], y.shape, np.unravel_index(elements, y.shape))):
        return None
    return tolerance(r, Tile(tile.whole, tile.reference, [selection.args]), key)[selection.index].reshape(-1)


def as_row(values: Values, shape: tuple[int, ...], is_complex: bool, same_parts: bool = False) -> Values:
    values = values if np.shape(values) == shape else np.broadcast_to(values, shape)
    if is_complex:
        values = np.stack([values.real, values.real if same_parts else values.imag], -1)
    return values.reshape(1, -1)


def _is_plainly_right(tile: Tile, got: HostTensor, exact: Values, r: Rounding) -> bool:
    """For a large result that could not be split: a lower bound of the tolerance, a chunk at a time."""
    terms = errors.fan_in(tile)
    for start in range(0, exact.size, step := tiles.TILE_ELEMENTS // 4):
        y, chunk = exact.flat[start : start + step], got.holding(got.raw.flat[start : start + step]).wide()
        error = 0.0 if tile.reference.error else numerics.default_error(r, terms, y, None)
        if not (np.abs(chunk - y) <= numerics.OWN_ERROR_LIMIT * numerics.stored(r, np.abs(y), error)).all():
            return False
    return True


def check_values(tile: Tile, key: Key, part: Part) -> OpError | None:
    assert part.got
    call, dtype, exact = tile.whole, part.got.format, tile.y(key)
    if tile.reference.exact and np.array_equal(part.got.values().reshape(exact.shape), exact):
        call.measured.own_error = call.measured.own_error or 0.0
        return None
    if dtype is None or (tile.reference.exact and not tile.widens):
        return _check_equal(tile, key, part)
    r = rounding_of(call, dtype)
    if exact.size > tiles.TILE_ELEMENTS and _is_plainly_right(tile, part.got, exact, r):
        return None
    got = part.got.wide().reshape(exact.shape)
    is_complex = got.dtype.kind == "c"
    got, exact = (
        as_row(x, got.shape, is_complex)
        for x in (
            got,
            exact.astype(got.dtype, copy=False) if is_complex else exact.real.astype(np.float64, copy=False),
        )
    )

    def row(allowed: Values) -> Values:
        return as_row(allowed, tile.y(key).shape, is_complex, True)

    def whole_tolerance(rounding: Rounding) -> Values:
        return row(_or_unknown(tolerance(rounding, tile, key)))

    if not math.isfinite(np.einsum("ij,ij", got, exact)):  # One pass finds a NaN or an infinity in either.
        accepted = non_finite.accepted(tile, got, exact, r, lambda: whole_tolerance(r))
        got, exact = np.where(accepted, 0, got), np.where(accepted, 0, exact)
    shortcuts: list[Shortcut] = ["serial sums"] if tile.reference.serial else []
    if tile.reference.products:
        shortcuts += numerics.shortcuts_in(r, ops.linear)

    def observe(ratios: Values) -> None:
        assert part.whole
        ratios = ratios if is_complex else ratios.reshape(tile.y(key).shape)
        call.measured.add_errors(ratios, () if is_complex else part.whole.shape, part.start)

    step = numerics.Comparison(
        exact,
        got,
        r,
        whole_tolerance,
        map(row, _lower_bounds(r, tile, key)),
        shortcuts,
        quick_limit=numerics.OWN_ERROR_LIMIT / 2,
        observe=observe,
        tolerance_at=lambda elements: None if is_complex else _tolerance_at(r, tile, key, elements),
    )
    _, failures = numerics.judge(step, [call.allowed | {"serial sums"}])
    return _described(tile, key, part, failures[0], is_complex) if failures else None


def _described(tile: Tile, key: Key, part: Part, failure: OutOfTolerance, is_complex: bool) -> OpError:
    assert part.got
    element, imaginary = divmod(failure.element, 2) if is_complex else (failure.element, 0)
    index, expected = part.flat_index(element), failure.exact
    if part.got.format and abs(expected) > part.got.format.largest:  # A correct backend overflows.
        expected *= math.inf
    detail = sentence(
        tile.whole,
        key,
        _how_many(part, failure.elements_out, failure.elements, expected, failure.got, failure.gain),
    )
    detail += f" The worst is at flat index {index}."
    if failure.allowed:
        cause = (
            _CAUSES.get(failure.cause) or f"That is normal for {failure.cause}, which torch's flags allowed."
        )
        return OpError("cheaper_arithmetic", f"{detail} {cause}")
    if excuse := non_finite.beyond_range(tile, failure, detail):
        return excuse
    axis = (".real", ".imag")[imaginary] if is_complex else ""
    limit = failure.limit if 1e-290 < failure.limit < math.inf else 0.0
    check = (
        ScriptCheck(f"host({part.got.source}).ravel()[[{index}]]{axis}", (expected,), limit)
        if part.got.source
        else None
    )
    if not math.isfinite(failure.got):
        return OpError("not_finite", detail, check)
    own_error = failure.own_error if limit and failure.own_error < math.inf else None
    if math.isnan(failure.exact):
        return OpError("wrong_values", f"{detail} It lost a NaN.", check)
    if failure.cause in ("mismatch", "overflow", "non_finite", "checkpoint_dtype"):
        return OpError("wrong_values", detail, check, own_error)
    detail += f" {numerics.looks_like(failure.cause, tile.whole.has_tf32)}"
    return OpError("wrong_values", detail, check, own_error, cause=failure.cause)


def _how_many(part: Part, wrong: int, total: int, expected: float, got: float, gain: float | None) -> str:
    text = describe_wrong_values(wrong, total, expected, got, gain)
    return f"in the first part that is wrong, {text}" if part.start else text


def _check_equal(tile: Tile, key: Key, part: Part) -> OpError | None:
    """For integers, and for copies that are too large to widen."""
    assert part.got
    exact = tile.y(key)
    got = part.got.values().reshape(exact.shape)

    def differs(expected: Values) -> Values:
        if part.got and part.got.format:
            return (got != expected) & ((got == got) | (expected == expected))
        return got != (expected != 0 if got.dtype == bool else expected.real).astype(got.dtype)

    wrong = differs(exact)
    if wrong.any() and exact.dtype.kind in "fc" and got.dtype.kind in "iu":
        # The result of casting a value that does not fit is undefined.
        wrong &= (exact.real > np.iinfo(got.dtype).min - 1) & (exact.real < np.iinfo(got.dtype).max)
    if wrong.any() and (_rounds_constants(tile) or not tile.reference.exact):
        wrong &= differs(np.asarray(tile.with_rounded_inputs()[key]))
    if wrong.any() and not tile.reference.exact and (dtype := operand_format(tile.whole)):
        r = Rounding(dtype, dtype, serial=1)
        wrong &= errors.rounding_noise(r, tile, key, errors.fan_in(tile)) == 0
    if not wrong.any():
        return None
    element = int(np.ravel(wrong).argmax())
    index, expected = part.flat_index(element), np.ravel(exact)[element].astype(got.dtype).item()
    detail = sentence(
        tile.whole,
        key,
        _how_many(part, int(wrong.sum()), wrong.size, expected, np.ravel(got)[element].item(), None),
    )
    detail += f" The first is at flat index {index}."
    check = ScriptCheck(f"host({part.got.source}).ravel()[[{index}]]", (expected,))
    if got.dtype == np.int64 and (got == exact.astype(np.float32).astype(np.int64)).all():
        return OpError("rounded_through_fp32", f"{detail} It looks like rounding through fp32.", check)
    return OpError("wrong_values", detail, check)
