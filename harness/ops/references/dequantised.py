"""The steps in which a quantised op is checked: ordinary ops on its dequantised operands."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from harness.core import Format
from harness.numerics import A, Rounding
from harness.ops.recorded import Arguments, HostTensor, Key, RecordedCall, Values
from harness.ops.references import errors, sums
from harness.ops.references.base import Error, Reference, Sample, Step, Tile, each_axis
from harness.ops.verdicts import NotChecked

PRODUCT = replace(sums.REFERENCES["addmm"], prepare=None)
"""Takes `left`, `right` and `bias`."""
_KNOWN = Reference(
    lambda expected: expected, lambda r, tile, key: 2 * A * np.abs(tile.y(key)), errors.nothing, each_axis
)
_EQUAL = Reference(lambda expected: expected, cuts=each_axis, exact=True)


def in_steps(steps: Callable[[RecordedCall], Iterable[Step]], sample: str, gain: float = 1e-4) -> Reference:
    return Reference(steps=steps, sample=Sample(sample, gain, "quantised"))


def floats(values: Any, dtype: str = "fp32") -> HostTensor:
    return HostTensor(np.asarray(values), dtype)


def known(expected: Values, got: HostTensor | None, name: str = "") -> Step:
    """For a result that is a few fp32 roundings away from `expected`, or an integer that equals it."""
    if expected.dtype.kind != "f":
        return Step(_EQUAL, {"expected": HostTensor(expected, "int64")}, got, name)
    return Step(_KNOWN, {"expected": floats(expected)}, got, name)


def product(
    left: HostTensor,
    right: Values,
    bias: HostTensor | None,
    got: HostTensor | None,
    reference: Reference = PRODUCT,
) -> Step:
    """`right` has one column for each output."""
    return Step(reference, {"left": left, "right": floats(right), "bias": bias}, got)


def with_error(reference: Reference, more: Error) -> Reference:
    error = reference.error
    assert error
    return replace(reference, error=lambda r, tile, key: error(r, tile, key) + more(r, tile, key))


def rounded_to(dtype: Format | None, reference: Reference = PRODUCT) -> Reference:
    """For a product whose kernel may round the dequantised weights, or its own result, to a 16-bit dtype."""
    if not dtype or dtype.size > 2:
        return reference

    def error(r: Rounding, tile: Tile, key: Key) -> Values:
        stored = dtype.roundoff * np.abs(tile.y(key)) * (dtype.digits < r.out.digits)
        sizes = sum(np.linalg.norm(piece["left"].wide(), axis=-1, keepdims=True) for piece in tile.pieces)
        return dtype.roundoff * errors.spread(tile, key) + stored + dtype.underflow * (1 + sizes)

    return with_error(reference, error)


def followed_by(function: Callable[[Values], Values], reference: Reference) -> Reference:
    """For a kernel that ends with a function such as ReLU, which makes no error larger."""

    def before(tile: Tile) -> Tile:
        return errors.cached(tile, "before", lambda: Tile(tile.whole, reference, tile.pieces))

    def formula(args: Arguments) -> Values:
        assert reference.formula
        return function(reference.formula(**args))

    error = reference.error
    assert error
    cuts = reference.cuts
    assert cuts
    return replace(
        reference,
        formula=formula,
        error=lambda r, tile, key: error(r, before(tile), key) + 2 * A * np.abs(tile.y(key)),
        lower_bound=errors.nothing,
        cuts=lambda args: [cut for cut in cuts(args) if cut[0] is not None],
    )


def per_element(scales: Values, block: int, count: int, axis: int = -1) -> Values:
    """Repeats each block's scale. The last block may be shorter."""
    if scales.shape[axis] != -(-count // block):
        raise NotChecked("no_reference")
    return np.moveaxis(np.moveaxis(scales.repeat(block, axis), axis, 0)[:count], 0, axis)
