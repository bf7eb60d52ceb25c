"""Applies the tolerances of `harness.numerics` to a tile of a call."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from harness import numerics
from harness.core import FP32, Format
from harness.numerics import A, Rounding, Sum, thresholds
from harness.ops.recorded import Key, Values, host_tensors
from harness.ops.references.base import Error, Exemption, Tile
from harness.ops.verdicts import NotChecked

_FACTORS = ("alpha", "beta", "factor")
_MOST_SAMPLED = 1 << 16
_MOST_MASKED_BLOCKS = 32
"""The most blocks in `partial_sums_over`, where each block costs a whole evaluation."""
_BY_CHANCE = 25
"""The square of a sum of n random signs is beyond this many times n once in a million."""


def fan_in(tile: Tile) -> int:
    """Estimates from the shapes how many numbers go into one element of a result."""
    return cached(tile, "fan_in", lambda: _fan_in(tile))  # A call may have thousands of results.


def _fan_in(tile: Tile) -> int:
    call = tile.whole
    if call.pointwise or tile.reference.elementwise:
        return 1
    operands = [x for x in host_tensors(call.args) if x.size and x.dtype != "uint8"]  # Not workspaces.
    results = [
        y.size
        for key, y in call.results.items()
        if y and y.size and y.format and key not in tile.reference.ignored
    ]
    longest = max((max(x.shape, default=1) for x in operands), default=1)
    read = [
        x.size
        for name, value in call.args.items()
        if name not in tile.reference.lookups
        for x in host_tensors(value)
        if x.dtype != "uint8"
    ]
    return max(longest, max(read, default=1) // min(results, default=1))


def noise(
    tile: Tile,
    key: Key,
    size: Callable[[str, Any, Format | None], float],
    draws: int,
    label: Any,
    correlated: float = 0.0,
    rounds_inputs: bool = True,
) -> Values:
    """The largest change in a result when each input changes at random, by a relative `size`.

    `label` identifies `size`, so that draws are shared between results and between calls of this function.
    In the later draws, the first part of each input also grows by `correlated`, which shows how large the
    partial sums are. With `rounds_inputs`, one draw converts the constants and operands to one dtype.
    """
    if label not in tile.cache:
        tile.cache[label] = (np.random.default_rng(0), 0, {})
    rng, done, largest = tile.cache[label]
    # Of many elements near a discontinuity, random changes would never move them all across it.
    first, is_elementwise = thresholds.ROUNDING_DRAWS[0], tile.whole.pointwise or tile.reference.elementwise
    extremes = {first + 1: -128, first + 2: 127} if is_elementwise else {}

    def perturbed(name: str, x: Any, dtype: Format | None) -> Any:
        if not (relative := size(name, x, dtype)):
            return x
        if not isinstance(x, np.ndarray):
            return x * (1 + relative * (2 * int(rng.integers(2)) - 1))
        low, high = (extremes[draw],) * 2 if draw in extremes else (-128, 127)
        steps = rng.integers(low, high + 1, x.shape, np.int8) + 0.5
        steps *= relative / 96
        if correlated and draw > first and x.size > 1:
            steps += correlated * _random_prefix(x.shape, rng)
        y = x + x * (steps if x.dtype.kind == "f" else steps * np.exp(6j * rng.random(x.shape)))
        if dtype and dtype.name == "fp16":  # Its subnormals are far apart.
            y += (x != 0) * steps * (dtype.underflow / relative)
        return np.where(np.isinf(x), x, y)

    for draw in range(done, draws):
        try:
            results = (
                tile.with_rounded_inputs() if draw == first and rounds_inputs else tile.evaluate(perturbed)
            )
        except NotChecked:  # The changed inputs are not valid, as with a probability above 1.
            continue
        for name, y in results.items():
            if y is not None and (exact := tile.exact.get(name)) is not None and y.shape == exact.shape:
                change = np.abs(y - exact) if y.dtype.kind in "fc" else (y != exact) * 1.0
                largest[name] = np.fmax(largest.get(name, 0.0), change)
    tile.cache[label] = (rng, max(done, draws), largest)
    return np.asarray(largest.get(key, np.zeros(tile.y(key).shape)))


def _random_prefix(shape: Sequence[int], rng: np.random.Generator) -> Values:
    """A mask of the elements up to a random place on a random axis. A long axis is picked more often."""
    weights = np.log(shape)
    axis = rng.choice(len(shape), p=weights / weights.sum())
    places = np.arange(shape[axis]).reshape(-1, *[1] * (len(shape) - axis - 1))
    return places < rng.uniform(0.2, 0.8) * shape[axis]


def is_inexact(x: Any, dtype: Format) -> bool:
    """Whether converting this constant to the dtype changes it."""
    return isinstance(x, complex) or bool(
        np.isfinite(x) and numerics.round_to(dtype, np.array([x], np.float64))[0] != x
    )


def _input_error(r: Rounding, tile: Tile, terms: int) -> float:
    """The relative error to give the inputs. It imitates steps in 16 bits, where a kernel may have any."""
    reference = tile.reference
    in_fp32 = reference.elementwise and tile.whole.kernels == "cpu" and not reference.narrow
    if r.dtype.digits >= r.out.digits and (reference.reads_exactly or in_fp32):
        r = replace(r, out=FP32, dtype=FP32)
    return numerics.input_error(r, terms)


def rounding_noise(r: Rounding, tile: Tile, key: Key, terms: int) -> Values:
    relative = _input_error(r, tile, terms)

    def size(name: str, x: Any, dtype: Format | None) -> float:
        if isinstance(x, np.ndarray):
            return relative
        return max(r.u, r.dtype.roundoff) * is_inexact(x, r.dtype)

    summing = A * math.sqrt(terms) if terms > 1 else 0.0
    return noise(tile, key, size, thresholds.ROUNDING_DRAWS[r.thorough], relative, summing)


def measured(r: Rounding, tile: Tile, key: Key) -> Values:
    """The default error: mostly how far the result moves when the inputs get random rounding errors."""
    y, terms = tile.y(key), fan_in(tile)
    bias = numerics.serial_bias(r, terms, y, None, lambda: repeated(tile, terms)) if terms > 1 else 0
    return numerics.default_error(terms, y) + rounding_noise(r, tile, key, terms) + bias


def measured_lower_bound(r: Rounding, tile: Tile, key: Key) -> Values:
    return numerics.default_error(fan_in(tile), tile.y(key))


def of_a_layer(r: Rounding, tile: Tile, key: Key) -> Values:
    """The error of a fused layer. Its inner results are rounded too, and each affects a whole row."""
    y, change = tile.y(key), rounding_noise(r, tile, key, fan_in(tile))
    return measured(r, tile, key) + numerics.typical_size(change, y) + layer_lower_bound(r, tile, key)


def layer_lower_bound(r: Rounding, tile: Tile, key: Key) -> Values:
    y = tile.y(key)
    relative = numerics.input_error(r, fan_in(tile)) + thresholds.FUNCTION_ULPS * A
    return relative * numerics.typical_size(y, y)


def term_size(r: Rounding, tile: Tile, key: Key) -> Values:
    """Estimates the root sum of squares of an element's terms, from how far it moves with its inputs."""
    terms = fan_in(tile)
    return rounding_noise(r, tile, key, terms) / _input_error(r, tile, terms)


def repeated(tile: Tile, terms: Any) -> float:
    """Estimates the `numerics.repetition` of a sum's terms, when the axis of the sum is not known."""
    long_enough = [x for x in tile.operands() if x.size * len(tile.pieces) >= np.max(terms)]
    samples = [np.abs(x.holding(x.raw.flat[:: x.size // _MOST_SAMPLED | 1]).wide()) for x in long_enough]
    if all((x == np.round(x)).all() for x in samples):
        return 0.0  # Integers add up exactly.
    shares: list[Any] = [
        max(numerics.repetition(sample), *(_neighbours_equal(x.raw, axis) for axis in range(x.raw.ndim)), 0)
        for x, sample in zip(long_enough, samples, strict=True)
        if sample.any()
    ]
    return float(min(shares, default=0))


def _neighbours_equal(x: Values, axis: int) -> float:
    """The largest fraction of equal, nonzero neighbours in any line along `axis`, squared."""
    lines = np.moveaxis(x, axis, -1)
    if lines.shape[-1] < 16:
        return 0.0
    return float(((lines[..., 1:] == lines[..., :-1]) & (lines[..., 1:] != 0)).mean(-1).max() ** 2)


def spread(tile: Tile, key: Key) -> Values:
    """The root sum of squares of the terms, for an op that is linear in each operand."""

    def squared(name: str, x: Any, dtype: Format | None) -> Any:
        is_operand = isinstance(x, np.ndarray) or name in _FACTORS
        return np.square(x if np.isrealobj(x) else np.abs(x) + 0j) if is_operand else x

    return np.sqrt(np.abs(cached(tile, "spread", lambda: tile.evaluate(squared))[key]))


def across_pieces(tile: Tile, key: Key, of_piece: Callable[[Tile], Values]) -> Values:
    """The partial sums of a tile, from those of each of its pieces."""
    if len(tile.pieces) == 1:
        return of_piece(tile)
    parts = (Tile(tile.whole, tile.reference, [piece]) for piece in tile.pieces)
    return Sum.joined(
        Rounding(FP32, FP32, thorough=True),
        (Sum(0, x.y(key), np.zeros(()), functools.partial(of_piece, x)) for x in parts),
    ).partial()


def partial_sums_over(tile: Tile, key: Key, name: str, axes: Sequence[int]) -> Values:
    """The largest running sum of a result that is linear in the argument `name`, and sums it along `axes`."""

    def of_piece(piece: Tile) -> Values:
        x = piece.args[name]
        lengths = [x.shape[axis] for axis in axes]
        places = np.arange(math.prod(lengths)).reshape(*lengths, *[1] * (x.ndim - len(axes)))
        places = np.moveaxis(places, range(len(axes)), axes)

        def with_only(terms: slice) -> Values:
            kept = np.zeros(places.size, bool)
            kept[terms] = True
            return piece.y_with(key, name, np.where(kept[places], x, 0))

        rest = with_only(slice(0))
        return numerics.partial_sums(places.size, lambda terms: with_only(terms) - rest, _MOST_MASKED_BLOCKS)

    return cached(tile, ("partial", key, name, *axes), lambda: across_pieces(tile, key, of_piece))


def cached(tile: Tile, label: Any, compute: Callable[[], Any]) -> Any:
    """Calls `compute` once for each tile and label. The judge asks again for each shortcut that it tries."""
    if label not in tile.cache:
        tile.cache[label] = compute()
    return tile.cache[label]


def linear_sum(tile: Tile, key: Key, terms: Any, partial: Callable[[], Any]) -> Sum:
    """Describes a result as a `Sum`, for an op that is linear in each operand."""
    return Sum(terms, tile.y(key), spread(tile, key), partial, lambda: repeated(tile, terms))


def of_bias_gradient(r: Rounding, tile: Tile, axis: int) -> Values:
    """The error of a bias's gradient, which is the sum of `grad_output` along every axis but `axis`."""
    grads = (np.moveaxis(piece["grad_output"].wide(), axis, 0) for piece in tile.pieces)
    return of_sum(r, Sum.joined(r, (Sum.of(x.reshape(len(x), -1)) for x in grads)))


def of_sum(r: Rounding, total: Sum) -> Values:
    """The error of a sum in fp32, whose terms or partial sums may be rounded to the result's dtype.

    A kernel that keeps the whole running sum in 16 bits gets a warning.
    """
    error = numerics.sum_error(r.of_fp32(), total) + r.u * total.spread
    return error + numerics.rounded_sum_error(r.narrowest(), total) if r.sums_in_dtype else error


def _with_changed_inputs(tile: Tile, key: Key, label: str, change: Callable[[Any], Any]) -> Values:
    return np.abs(
        cached(tile, (label, key), lambda: np.asarray(tile.evaluate(lambda _, x, __: change(x))[key]))
    )


def term_counts(tile: Tile, key: Key) -> Values:
    """How many terms each element adds up, for an op that is linear in each operand."""

    def ones(x: Any) -> Any:
        return (x != 0) * 1.0 + 0 * x if isinstance(x, np.ndarray) else 1.0

    return np.fmax(1, _with_changed_inputs(tile, key, "counts", ones))


def _equal_pairs(tile: Tile, key: Key, terms: Values) -> Values:
    """The `numerics.repetition` of each element's own terms, which a whole tensor's may be far below.

    Each different value is replaced by a random sign. Different terms then cancel, and equal ones add up.
    """

    def sum_of_signs(seed: int) -> Values:
        def signs(x: Any) -> Any:
            return (
                (x != 0) * numerics.sign_by_value(x.real, seed) + 0 * x if isinstance(x, np.ndarray) else 1.0
            )

        return _with_changed_inputs(tile, key, f"signs {seed}", signs)

    largest = functools.reduce(np.fmax, map(sum_of_signs, numerics.SIGN_SEEDS))
    return np.fmax(repeated(tile, terms), (np.square(largest) - _BY_CHANCE * terms) / np.square(terms))


def accumulation(r: Rounding, tile: Tile, key: Key, equal_terms: bool = False) -> Values:
    """The error of adding terms into the result one at a time, in any order, and rounding each sum."""
    terms = term_counts(tile, key)

    def sizes() -> Values:
        return _with_changed_inputs(tile, key, "sizes", lambda x: np.abs(x) + 0 * x)

    def below(size: Values) -> Values:
        """The sum of all but the few large terms, if they are below `size` on average, and otherwise 0."""
        rest = np.fmax(sizes() - spread(tile, key), 0)
        return np.where(rest < terms * size * (spread(tile, key) > sizes() / 8), rest, 0)

    # At worst, all terms of one sign come first.
    total = linear_sum(tile, key, terms, lambda: sizes() / 2)._replace(below=below)
    total = total._replace(repeated=lambda: 1.0 if equal_terms else _equal_pairs(tile, key, terms))
    if r.out.size > 2 or r.sums_in_dtype:
        return numerics.rounded_sum_error(r, total)
    short = total._replace(
        terms=np.minimum(terms, thresholds.SHORT_SUM), partial=lambda: 0.0, below=lambda size: 0.0
    )
    return numerics.rounded_sum_error(r, short) + numerics.sum_error(
        r.of_fp32(), total._replace(terms=terms.max())
    )


def summed_in_dtype(r: Rounding, tile: Tile, key: Key) -> Values:
    """The default error, plus that of keeping the running sum in 16 bits, which gets a warning."""
    error, terms = measured(r, tile, key), fan_in(tile)
    if not r.sums_in_dtype:
        return error
    total = Sum(terms, tile.y(key), term_size(r, tile, key), lambda: 0.0, lambda: repeated(tile, terms))
    return error + numerics.rounded_sum_error(r, total)


def loses_precision(error: Error, reason: str) -> Exemption:
    """Exempts the elements within the wider `error`, with a warning. A constant factor is never exempt."""

    def elements(r: Rounding, tile: Tile, key: Key, got: Values) -> Values:
        y = tile.y(key)
        allowed = numerics.stored(r, np.abs(y), error(replace(r, thorough=True), tile, key)) * r.shrink
        return (np.abs(got - y) <= numerics.OWN_ERROR_LIMIT * allowed) & (numerics.common_factor(got, y) == 1)

    return Exemption(elements, "cheaper_arithmetic", reason)


def nothing(r: Rounding, tile: Tile, key: Key) -> float:
    return 0.0
