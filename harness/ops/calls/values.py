"""Gives one result of a call to the judge, and describes a mismatch in a way that a script can check."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from harness import numerics
from harness.core import Format, describe_wrong_values
from harness.numerics import Cause, Nudge, OutOfTolerance, Rounding, Shortcut
from harness.ops.calls import non_finite, tiles
from harness.ops.calls.tiles import Part
from harness.ops.calls.tolerances import lower_bounds, rounding_of, tolerance, tolerance_at
from harness.ops.recorded import HostTensor, Key, RecordedCall, Values
from harness.ops.references import Tile, errors, operand_format
from harness.ops.verdicts import OpError, ScriptCheck
from reference import ops

_CAUSES: dict[Cause, str] = {
    "fp16 flushing": "That is what flushing fp16 subnormals to zero gives. Some hardware does so.",
    "serial sums": "Its algorithm is the cause: it adds many terms one at a time, and each sum is rounded.",
}


def sentence(call: RecordedCall, key: Key, text: str) -> str:
    """Makes `text` a sentence that says which result it is about, if the call has several."""
    if isinstance(key, str):
        return f"In its argument {key}, {text}"
    return f"In its result {key}, {text}" if len(call.results) > 1 else text[0].upper() + text[1:]


def check_shape(call: RecordedCall, key: Key, part: Part, exact: Values) -> OpError | None:
    """Checks a result's shape. Backends differ in the shapes of saved statistics, and in omitting them."""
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


def as_row(values: Values, shape: tuple[int, ...], is_complex: bool, same_parts: bool = False) -> Values:
    values = values if np.shape(values) == shape else np.broadcast_to(values, shape)
    if is_complex:
        values = np.stack([values.real, values.real if same_parts else values.imag], -1)
    return values.reshape(1, -1)


def _passes_in_chunks(tile: Tile, got: HostTensor, exact: Values, r: Rounding) -> bool:
    """A fast path for a large result that could not be split: tests chunks against a smaller tolerance."""
    terms, limit = errors.fan_in(tile), numerics.OWN_ERROR_LIMIT * r.shrink
    for start in range(0, exact.size, step := tiles.TILE_ELEMENTS // 4):
        y, chunk = exact.flat[start : start + step], got.holding(got.raw.flat[start : start + step]).wide()
        error = 0.0 if tile.reference.error else numerics.default_error(terms, y)
        if not (np.abs(chunk - y) <= limit * numerics.stored(r, np.abs(y), error)).all():
            return False
        if numerics.may_be_biased(r, y.real, chunk.real):
            return False
    return True


def check_values(tile: Tile, key: Key, part: Part) -> OpError | None:
    assert part.got
    call, reference, dtype, exact = tile.whole, tile.reference, part.got.format, tile.y(key)
    if reference.exact and np.array_equal(part.got.values().reshape(exact.shape), exact):
        call.measured.own_error = call.measured.own_error or 0.0
        return None
    if dtype is None or (reference.exact and not tile.widens):
        return _check_equal(tile, key, part)
    r, shape = rounding_of(call, reference, dtype), exact.shape
    if exact.size > tiles.TILE_ELEMENTS and _passes_in_chunks(tile, part.got, exact, r):
        return None
    actual = part.got.wide().reshape(shape)
    is_complex = actual.dtype.kind == "c"
    exact = (
        exact.astype(actual.dtype, copy=False) if is_complex else exact.real.astype(np.float64, copy=False)
    )
    got, exact = as_row(actual, shape, is_complex), as_row(exact, shape, is_complex)
    accepted = None

    def row(values: Values) -> Values:
        return as_row(values, shape, is_complex, True)

    def scale(allowed: Values) -> Values:
        """The tolerance as one row, with 1 for an accepted NaN or infinity, which may have none."""
        return row(allowed) if accepted is None else np.where(accepted, 1.0, row(allowed))

    if not math.isfinite(np.einsum("ij,ij", got, exact)):  # One pass finds a NaN or an infinity in either.
        accepted = row(non_finite.accepted(r, tile, key, actual))
        got, exact = np.where(accepted, 0, got), np.where(accepted, 0, exact)
    shortcuts: list[Shortcut] = ["serial sums"] if reference.serial else []
    if reference.products:
        shortcuts += numerics.shortcuts_in(r, ops.linear)

    def observe(ratios: Values) -> None:
        assert part.whole
        if part.stored and (beyond := ratios > numerics.OWN_ERROR_LIMIT).any():
            half_step = np.abs(row(part.stored.wide()) - got)
            ratios = np.where(beyond, _in_steps(ratios, np.abs(got - exact), half_step), ratios)
        ratios = ratios if is_complex else ratios.reshape(shape)
        call.measured.add_errors(ratios, () if is_complex else part.whole.shape, part.start)

    def recompute(nudge: Nudge) -> Values:
        def changed(name: str, x: Any, own: Format | None) -> Any:
            if isinstance(x, np.ndarray):
                return nudge(x)
            return float(nudge(np.array(x))) if errors.is_inexact(x, dtype) else x

        return np.asarray(tile.evaluate(changed)[key])

    def allowed_bias() -> float:
        """The relative bias that rounding can explain. A 16-bit sum loses small terms in one direction."""
        in_dtype = r.u * np.nanmax(errors.term_counts(tile, key)) / 16 if reference.narrow == "sums" else 0
        return float(in_dtype + numerics.A * errors.fan_in(tile) / 4 + reference.bias)

    tests_mean = dtype.size == 2 and not (is_complex or reference.exact)
    if tests_mean and call.measured.axes:  # Stacked calls. One that may be biased is then checked alone.
        by_call = exact.reshape(shape[0], -1), got.reshape(shape[0], -1)
        rows = numerics.rows_that_may_be_biased(r, *by_call, is_fine=bool(reference.matmul))
        if rows.any():
            observe(np.where(rows, np.inf, 0).repeat(exact.size // len(rows)))
        tests_mean = False
    step = numerics.Comparison(
        exact,
        got,
        r,
        lambda rounding: scale(tolerance(rounding, tile, key)),
        map(scale, lower_bounds(r, tile, key)),
        shortcuts,
        quick_limit=numerics.OWN_ERROR_LIMIT / 2,
        observe=observe,
        tolerance_at=lambda rounding, elements: (
            None if is_complex else tolerance_at(rounding, tile, key, elements)
        ),
        recompute=recompute if tests_mean else None,
        allowed_bias=allowed_bias,
        matmul_columns=shape[-1] if reference.matmul and shape else None,
    )
    _, failures = numerics.judge(step, [call.allowed | {"serial sums"}])
    return _describe_failure(tile, key, part, failures[0], is_complex) if failures else None


def _in_steps(own_error: Any, error: Any, half_step: Any) -> Any:
    """Own error, if the rounding to a grid counts as a part of the limit."""
    return (error + half_step) / (error / own_error + half_step / numerics.OWN_ERROR_LIMIT)


def _describe_failure(tile: Tile, key: Key, part: Part, failure: OutOfTolerance, is_complex: bool) -> OpError:
    assert part.got
    element, imaginary = divmod(failure.element, 2) if is_complex else (failure.element, 0)
    index, expected = part.flat_index(element), failure.exact
    if part.stored:
        stored = float(part.stored.raw.flat[element])
        limit = failure.limit + (half_step := abs(stored - failure.got))
        error = np.abs(failure.got - failure.exact)
        failure = replace(failure, own_error=float(_in_steps(failure.own_error, error, half_step)))
        failure = replace(
            failure, got=stored, limit=limit, gain=failure.gain if limit < 2 * failure.limit else None
        )
    if part.got.format and abs(expected) > part.got.format.largest:  # A correct backend overflows.
        expected *= math.inf
    detail = sentence(
        tile.whole,
        key,
        _count_text(part, failure.elements_out, failure.elements, expected, failure.got, failure.gain),
    )
    detail += f" The worst is at flat index {index}."
    if tile.reference.explain and (explanation := tile.reference.explain(index)):
        return OpError("wrong_values", f"{detail} {explanation}", own_error=failure.own_error)
    if failure.allowed:
        cause = (
            _CAUSES.get(failure.cause) or f"That is normal for {failure.cause}, which torch's flags allowed."
        )
        return OpError("cheaper_arithmetic", f"{detail} {cause}")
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
    if failure.cause in ("mismatch", "overflow", "non_finite", "checkpoint_dtype") or part.stored:
        return OpError("wrong_values", detail, check, own_error)
    detail += f" {numerics.looks_like(failure.cause, tile.whole.has_tf32)}"
    return OpError("wrong_values", detail, check, own_error, cause=failure.cause)


def _count_text(part: Part, wrong: int, total: int, expected: float, got: float, gain: float | None) -> str:
    """A large result is checked in parts, and only up to the first that is wrong."""
    if part.whole and part.got and part.whole.size > part.got.size:
        total = total * part.whole.size // part.got.size
        return f"at least {describe_wrong_values(wrong, total, expected, got, gain)}"
    return describe_wrong_values(wrong, total, expected, got, gain)


def _check_equal(tile: Tile, key: Key, part: Part) -> OpError | None:
    """Compares values for equality: integers, and copies that are too large to convert to fp64."""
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
    if wrong.any() and (tile.reference.rounds_constants or not tile.reference.exact):
        wrong &= differs(np.asarray(tile.with_rounded_inputs()[key]))
    if wrong.any() and not tile.reference.exact and (dtype := operand_format(tile.whole)):
        r = Rounding(dtype, dtype, thorough=True)
        wrong &= errors.rounding_noise(r, tile, key, errors.fan_in(tile)) == 0
    if not wrong.any():
        return None
    element = int(np.ravel(wrong).argmax())
    index, expected = part.flat_index(element), np.ravel(exact)[element].astype(got.dtype).item()
    detail = sentence(
        tile.whole,
        key,
        _count_text(part, int(wrong.sum()), wrong.size, expected, np.ravel(got)[element].item(), None),
    )
    detail += f" The first is at flat index {index}."
    check = ScriptCheck(f"host({part.got.source}).ravel()[[{index}]]", (expected,))
    if got.dtype == np.int64 and (got == exact.astype(np.float32).astype(np.int64)).all():
        return OpError("rounded_through_fp32", f"{detail} It looks like rounding through fp32.", check)
    return OpError("wrong_values", detail, check)
