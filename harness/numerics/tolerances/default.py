"""The tolerance of an op that has none of its own. It is measured, by running the op on rounded inputs."""

import math

import numpy as np

from harness.numerics.rounding import A, Rounding
from harness.numerics.thresholds import FUNCTION_ULPS
from reference import Array

SHORTEST_ROW = 32
"""A shorter last axis is joined with those before it, since a few values may all be small by chance."""


def row_rms(values: Array) -> Array:
    """The root mean square of the finite values in each row."""
    first = next((n for n in range(values.ndim)[::-1] if math.prod(values.shape[n:]) >= SHORTEST_ROW), 0)
    squares = np.square(np.abs(values) if values.dtype.kind == "c" else values)
    axes = tuple(range(first, values.ndim))
    mean = squares.mean(axes, keepdims=True) if values.size else squares
    if not np.isfinite(mean).all():
        mean = np.where(np.isfinite(squares), squares, 0).mean(axes, keepdims=True)
    return np.sqrt(mean)


def input_error(r: Rounding, terms: int) -> float:
    """The relative change of the inputs that imitates rounded intermediates, and sums in any order."""
    return max(r.u, r.dtype.roundoff, 2 * A) + A * math.sqrt(terms) + r.operands


def default_error(r: Rounding, terms: int, y: Array, noise: Array | None) -> Array:
    """`noise` is the largest change in y under random changes of the inputs, of size `input_error`."""
    relative = A * (FUNCTION_ULPS + math.sqrt(terms))
    error = relative * np.abs(y) + (relative + max(r.u, r.dtype.roundoff)) * row_rms(y)
    return error if noise is None else error + np.fmax(noise, row_rms(noise))
