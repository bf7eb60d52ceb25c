"""Compares a port's weight with the original's, and finds the layout in which the port stores it."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from harness.core import BF16, FP16, FP32, describe_wrong_values
from harness.numerics import thresholds
from harness.numerics.casting import round_to
from harness.numerics.rounding import A
from reference import Array, Floats, Stored, Tensor
from reference.loading import GgufTensor, MlxQuantised, block_of

TRANSPOSED = "transposed"

_Change = Callable[[Floats], Floats]
_VALUES_FOR_PAIRING = 256
_TINY = np.finfo(np.float32).tiny
_UNRELATED = 0.7
"""A layout with a larger relative error is no nearer than any other."""
_NVFP4_UNDERFLOW = 6 * 2.0**-10
"""Its largest level, times half the smallest step of its 8-bit scales."""


@dataclass(frozen=True)
class Precision:
    """Of a quantised weight."""

    name: str
    bits: int
    group: int
    """How many neighbours in a row share a scale. 0 if that is not known, so that all may."""
    underflow: float = 0.0
    """The error in a value that the rounding of a tiny scale can cause."""
    has_importance: bool = False
    """Whether a group's scale was fitted to the columns that matter, so that others may be far off."""


def precision_of(tensor: Tensor) -> Precision | None:
    if isinstance(tensor, MlxQuantised):
        # An 8-bit float has 4 significant bits and a sign.
        bits = 5 if tensor.mode == "mxfp8" else tensor.bits
        name = f"{tensor.bits} bits" if tensor.mode == "affine" else tensor.mode
        is_unscaled = tensor.mode == "nvfp4" and "global_scale" not in tensor.parts
        return Precision(name, bits, tensor.group_size, _NVFP4_UNDERFLOW * is_unscaled)
    if isinstance(tensor, GgufTensor) and (group := block_of(tensor.type)[0]) > 1:
        return Precision(
            tensor.type, int(re.findall(r"\d", tensor.type)[0]), group, 0.0, tensor.has_importance
        )
    return None


@dataclass(frozen=True)
class _Layout:
    """Converters change weights in these ways. Only the block's result shows whether that was right."""

    words: str
    to_port: _Change
    to_original: _Change


@dataclass(frozen=True)
class WeightMatch:
    layout: _Layout | None
    """None if the port stores it as the original does."""
    error: float
    """Relative."""
    wrong: str | None
    """How it differs, if rounding and quantising do not explain that."""

    def as_original(self, port: Tensor, shape: tuple[int, ...]) -> Tensor:
        """The port's values, in the original's layout."""
        return Stored(self.layout.to_original(port.read()).reshape(shape)) if self.layout else port


@np.errstate(all="ignore")
def match_weight(
    original: Tensor, port: Tensor, precision: Precision | None, heads: Sequence[int] | None = None
) -> WeightMatch | None:
    """The first layout that fits, or else the nearest. None if no layout has the port's shape.

    `heads` are the numbers of attention heads that its rows may hold. Without them, no layout is tried.
    """
    tried = []
    if original.shape[1:] == port.shape[1:] and (len(port.shape) > 1 or original.shape == port.shape):
        tried.append(_compare(original, port, precision, None))  # A vocabulary may be padded.
    if heads is not None and all(match.wrong for match in tried) and original.size == port.size:
        for layout in itertools.chain(_layouts(original.shape, port.shape, heads), _orders(original, port)):
            changed = Stored(layout.to_port(original.read()).reshape(port.shape))
            tried.append(_compare(changed, port, precision, layout))
            if not tried[-1].wrong:
                break
    return min(tried, key=lambda match: (bool(match.wrong), min(match.error, _UNRELATED)), default=None)


def _layouts(shape: tuple[int, ...], port: tuple[int, ...], heads: Sequence[int]) -> Iterator[_Layout]:
    def swapped(x: Floats) -> Floats:
        return x.swapaxes(-1, -2)

    same = [size for size in shape if size > 1] == [size for size in port if size > 1]
    if same and shape != port:
        yield _Layout("without its axes of size 1", np.asarray, np.asarray)
    if len(shape) > 1 and port == (*shape[:-2], shape[-1], shape[-2]):
        yield _Layout(TRANSPOSED, swapped, swapped)
    rows = np.arange(shape[0])
    for count in dict.fromkeys(heads) if shape == port and len(shape) < 3 else ():
        if len(rows) % (2 * count) == 0:
            order = rows.reshape(count, 2, -1).swapaxes(1, 2).ravel()
            yield _reordered("with each head's halves interleaved", order, 0)
    if same:
        yield _Layout("with 1 added", lambda x: x + np.float32(1), lambda x: x - np.float32(1))
        yield _Layout("as -exp of it", lambda x: -np.exp(x), lambda x: np.log(np.abs(x) + _TINY))


def _reordered(words: str, order: NDArray[np.intp], axis: int) -> _Layout:
    return _Layout(words, lambda x: x.take(order, axis), lambda x: x.take(order.argsort(), axis))


def _orders(original: Tensor, port: Tensor) -> Iterator[_Layout]:
    """Any other order of the rows or the columns. It is found by pairing each with its nearest."""
    shape = tuple(size for size in original.shape if size > 1)
    if (original.shape != port.shape and port.shape != shape) or not 0 < len(shape) < 3:
        return
    expected, actual = (x.read().reshape(shape) for x in (original, port))
    if len(shape) == 1:
        yield _reordered("in another order", expected.argsort()[actual.argsort().argsort()], 0)
        return
    for axis, words in enumerate(("with its rows in another order", "with its columns in another order")):
        if axis and original.shape != shape:
            return
        x, y = (values.swapaxes(0, axis)[:, :_VALUES_FOR_PAIRING] for values in (actual, expected))
        halves = np.square(y).sum(1) / 2
        order = np.concatenate(
            [(part @ y.T - halves).argmax(1) for part in np.array_split(x, len(x) // 512 + 1)]
        )
        if len(set(order.tolist())) == len(order):
            yield _reordered(words, order, axis)


@np.errstate(all="ignore")
def _compare(
    original: Tensor, port: Tensor, precision: Precision | None, layout: _Layout | None
) -> WeightMatch:
    sums, wrong, total, start = np.zeros(3), 0, 0, 0
    example: tuple[int, float, float] | None = None
    for actual in port.tiles():
        expected = original.rows(start, start + len(actual))
        actual = actual[: len(expected)]
        errors = actual - expected
        pairs = ((expected, expected), (errors, errors), (errors, expected))
        sums += [np.einsum("i,i", x.ravel(), y.ravel(), dtype=np.float64) for x, y in pairs]
        beyond = (
            _beyond_grid(errors, expected, precision) if precision else _beyond_rounding(actual, expected)
        )
        if example is None and beyond.any():
            worst = np.unravel_index(np.where(beyond, np.abs(errors), -1).argmax(), errors.shape)
            example = (start + int(worst[0]), float(expected[worst]), float(actual[worst]))
        wrong, total, start = wrong + int(beyond.sum()), total + errors.size, start + len(actual)
        if start >= original.shape[0]:
            break
    size, squares, along = sums.tolist()
    size = max(size, FP32.smallest_normal)
    error, gain = float(np.nan_to_num(np.sqrt(squares / size), nan=np.inf)), along / size
    rest = np.sqrt(max(squares / size - gain**2, 0.0))
    usual_gain = rest * (2 * rest + thresholds.WEIGHT_GAIN_SHARE + thresholds.BIAS_DEVIATIONS / total**0.5)
    if precision and rest < FP16.roundoff:  # All groups have one scale, and that is rounded.
        usual_gain += BF16.roundoff
    if precision:  # Values that underflow are lost. This is about their share of the sum of squares.
        usual_gain += precision.underflow**2 / 3 * total / size
    if abs(gain) > usual_gain and (example or precision) and gain > -1:
        how = f"{abs(gain):.2%} too {'large' if gain > 0 else 'small'}"
        return WeightMatch(
            layout, error, f"Its values are {how if abs(gain) < 0.2 else f'{1 + gain:.3g} times as large'}."
        )
    if example:
        row, expected_value, got = example
        where = f" The first is in row {row:,}." if wrong < total / 2 and len(port.shape) > 1 else ""
        return WeightMatch(layout, error, describe_wrong_values(wrong, total, expected_value, got) + where)
    return WeightMatch(layout, error, None)


def _beyond_rounding(actual: Floats, expected: Floats) -> Array:
    """A converter may go through any 16-bit format that holds all its results."""
    errors = np.abs(actual - expected)
    for dtype in (FP32, FP16, BF16):
        limit = (dtype.roundoff + thresholds.EXP_ULPS * A) * np.abs(expected)
        limit += dtype.smallest_normal if dtype == FP32 else FP16.underflow
        holds_all = dtype == FP32 or np.array_equal(round_to(dtype, actual), actual)
        if holds_all and not (beyond := ~(errors <= limit)).any():
            break
    return beyond


def _beyond_grid(errors: Floats, expected: Floats, precision: Precision) -> Array:
    length = precision.group or errors.shape[-1]
    groups = errors.reshape(-1, length)
    largest = np.abs(expected).reshape(-1, length).max(1 if precision.group else None)
    # A scale may be rounded to bf16, or be a subnormal of fp16. In large groups, 64 sub-scales multiply it.
    step = largest * (2.0 ** (1 - precision.bits) + BF16.roundoff)
    step += FP16.underflow * 2**precision.bits * (64 if precision.group >= 256 else 1)
    limit = thresholds.WEIGHT_STEPS * step + precision.underflow
    beyond = ~(np.sqrt(np.einsum("ij,ij->i", groups, groups) / length) <= limit)
    beyond = beyond.repeat(length).reshape(errors.shape)
    if precision.has_importance and beyond.mean() <= thresholds.GIVEN_UP_GROUPS:  # But never a whole row.
        row_errors, sizes = (np.linalg.norm(x, axis=-1, keepdims=True) for x in (errors, expected))
        beyond &= ~(row_errors <= _UNRELATED * sizes)
    return beyond
