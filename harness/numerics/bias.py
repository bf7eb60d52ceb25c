"""The test of the mean error. In 16 bits, every value can be 1% too large and still within its tolerance."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.numerics.rounding import Rounding
from harness.numerics.thresholds import (
    BIAS_BLOCK_SIDE,
    BIAS_BLOCKS,
    BIAS_DEVIATIONS,
    BIAS_LIMIT,
    FEWEST_FOR_BIAS,
    WELL_CONDITIONED,
)
from reference import Array

Nudge = Callable[[Array], Array]
"""Moves each value by one roundoff, and equal values in the same direction, as rounding does."""

_SAMPLE, _BLOCK_SAMPLE = 128, 16
"""About how many values a quick look reads: of each part of a result, and of each small block of a matmul."""
SIGN_SEEDS = (0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0xD6E8FEB86659FD93)
"""Odd multipliers that hash a value's bits to a direction."""


class Bias(NamedTuple):
    mean: float
    """The mean relative error."""
    limit: float
    is_gain: bool
    """If not, the errors have one sign, whatever the signs of the values."""
    elements: NDArray[np.intp]
    """The flat indices of those that the mean is over."""


def may_be_biased(r: Rounding, exact: Array, got: Array) -> bool:
    """A quick look at a sample of flat arrays. Only if it says yes is the tolerance needed."""
    if r.out.size > 2 or exact.size < FEWEST_FOR_BIAS:
        return False
    blocks = min(BIAS_BLOCKS, exact.size // FEWEST_FOR_BIAS)
    step = exact.size // (blocks * _SAMPLE) | 1
    exact, got = (x[: x.size // blocks * blocks].reshape(blocks, -1)[:, ::step] for x in (exact, got))
    return bool(_is_off_on_average(r, exact, got).any())


def blocks_that_may_be_biased(
    r: Rounding, exact: Array, got: Array, columns: int
) -> Iterator[NDArray[np.intp]]:
    """The quick look at a matmul's squares, and at its short runs of neighbours. Yields their flat indices.

    There are thousands, so small values count for little here. Their errors would make some look biased.
    """
    squares = _blocks(exact.size // columns, columns, BIAS_BLOCK_SIDE)
    for blocks in (squares, _blocks(1, exact.size, FEWEST_FOR_BIAS)):
        if blocks.shape[1] < FEWEST_FOR_BIAS:
            continue
        sample = blocks[:, :: blocks.shape[1] // _BLOCK_SAMPLE | 1]
        error = got[sample] - (y := exact[sample])
        totals = np.fmax(*(np.abs(np.einsum("ij,ij->i", error, weights)) for weights in (y, np.abs(y))))
        yield from blocks[totals > BIAS_LIMIT * r.u * np.einsum("ij,ij->i", y, y)]


@functools.lru_cache(16)
def _blocks(rows: int, columns: int, side: int) -> NDArray[np.intp]:
    """The last block along an axis overlaps the one before it, so that all have the same size."""

    def spans(length: int) -> NDArray[np.intp]:
        size = min(length, side)
        return np.minimum(np.arange(0, length, size), length - size)[:, None] + np.arange(size)

    down, across = spans(rows), spans(columns)
    return (down[:, None, :, None] * columns + across[:, None]).reshape(len(down) * len(across), -1)


def rows_that_may_be_biased(r: Rounding, exact: Array, got: Array, is_fine: bool) -> NDArray[np.bool_]:
    """The quick look for many calls at once, each with one row or more. `is_fine` uses small blocks."""
    rows, width = exact.shape
    if width < FEWEST_FOR_BIAS:
        return np.full(rows, may_be_biased(r, exact.ravel(), got.ravel()))
    most = width // FEWEST_FOR_BIAS
    blocks = most if is_fine else max(min(BIAS_BLOCKS, most), width // _SAMPLE)
    exact, got = (x[:, : width // blocks * blocks].reshape(rows, blocks, -1) for x in (exact, got))
    return np.asarray(_is_off_on_average(r, exact, got).any(1))


def _is_off_on_average(r: Rounding, exact: Array, got: Array) -> NDArray[np.bool_]:
    """Whether the mean relative error along the last axis is over one roundoff."""
    kept, largest = np.abs(exact) > r.out.smallest_normal, WELL_CONDITIONED * r.u
    relative = np.divide(got - exact, exact, out=np.zeros(exact.shape), where=kept).clip(-largest, largest)
    totals = np.fmax(np.abs(relative.sum(-1)), np.abs((relative * np.sign(exact)).sum(-1)))
    return totals > r.u * kept.sum(-1)


def find_bias(
    r: Rounding,
    exact: Array,
    got: Array,
    tolerance: Array,
    recompute: Callable[[Nudge], Array],
    allowed: float,
    blocks: Iterable[NDArray[np.intp]],
) -> Bias | None:
    """Takes flat arrays. `allowed` is the relative bias that the sums within the step may have. The mean is
    taken over all values, over each of a few parts, and over each of the `blocks`.

    A rounded constant, or an operand with few different values, biases a correct result. `recompute` runs the
    step on nudged inputs, which shows by how much.
    """
    usable = np.flatnonzero(is_usable := tolerance < WELL_CONDITIONED * r.u * np.abs(exact))
    nudged = functools.cache(lambda seed: recompute(_nudge(r.u, seed)).reshape(-1))
    parts = np.split(usable, np.searchsorted(usable, np.arange(1, BIAS_BLOCKS) * exact.size // BIAS_BLOCKS))
    for elements in (usable, *parts, *(block[is_usable[block]] for block in blocks)):
        y = exact[elements]
        if (different := len(np.unique(y))) < FEWEST_FOR_BIAS:
            continue
        weights = np.square(y / tolerance[elements])
        weights /= weights.sum()
        for is_gain, signs in ((True, 1.0), (False, np.sign(y))):
            relative = (got[elements] / y - 1) * signs
            mean = float(weights @ relative)
            deviation = np.linalg.norm(weights * (relative - mean)) * np.sqrt(len(y) / different)
            limit = float(BIAS_LIMIT * r.u + allowed + BIAS_DEVIATIONS * deviation)
            if abs(mean) > limit:
                changes = (np.nan_to_num(nudged(seed)[elements] / y - 1) * signs for seed in SIGN_SEEDS)
                limit += max(abs(float(weights @ change)) for change in changes)
            if abs(mean) > limit:
                return Bias(mean, limit, is_gain, elements)
    return None


def sign_by_value(x: Array, seed: int) -> Array:
    """1 or -1 at random, and the same for equal values. `seed` is one of `SIGN_SEEDS`."""
    bits = np.array(x, np.float64, ndmin=1).view(np.uint64)
    hashed = (bits ^ (bits >> np.uint64(32))) * np.uint64(seed)
    is_up = (hashed ^ (hashed >> np.uint64(29))) * np.uint64(seed) >> np.uint64(63)
    return np.where(is_up, 1.0, -1.0).reshape(np.shape(x))


def _nudge(size: float, seed: int) -> Nudge:
    return lambda x: x * (1 + size * sign_by_value(x, seed))
