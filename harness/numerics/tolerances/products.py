"""The tolerance of a matmul with a weight matrix. The layer check spends nearly all of its time here."""

import numpy as np

from harness.core import FP32
from harness.numerics.rounding import Rounding
from reference import Array, Matrix

_SAFE_IN_FP32 = (1e-30, 1e38)
"""A sum of squares in this range is not affected by underflow or overflow."""


def product_error(r: Rounding, y: Array, x: Array, matrix: Matrix) -> Array:
    return product_with_error(r, x, matrix, y)[1]


def product_with_error(r: Rounding, x: Array, matrix: Matrix, y: Array | None = None) -> tuple[Array, Array]:
    """The exact result (`y`, if given) and its error before storing. Each tile is widened once for both."""
    relative = r.product(x.shape[-1])
    squares = np.square(relative * x) + np.square(r.unrounded(x))
    largest = squares.max(-1, keepdims=True)
    scaled = (squares / np.where(largest > 0, largest, 1)).astype(np.float32)
    exact = np.empty((len(x), matrix.outputs)) if y is None else y
    error = np.empty_like(exact)
    # Each product and partial sum that underflows in the accumulator may be lost.
    lost = np.sqrt(x.shape[-1]) * FP32.smallest_normal

    def work(outputs: slice, tile: Array) -> None:
        if y is None:
            np.matmul(x, tile.T, out=exact[:, outputs])
        # A tolerance needs only a few digits, so fp32 is enough if the sums are within its range.
        sums = scaled @ np.square(tile, dtype=np.float32, casting="same_kind").T
        safe = _SAFE_IN_FP32[0] < sums.min() and sums.max() < _SAFE_IN_FP32[1]
        part = np.sqrt(sums * largest if safe else squares @ np.square(tile).T)
        if r.flushes_inputs:
            lost_x, lost_w = r.subnormal(x), r.subnormal(tile).T
            part += np.abs(lost_x @ tile.T) + np.abs(x @ lost_w) + np.abs(lost_x @ lost_w)
        error[:, outputs] = part + relative * np.abs(exact[:, outputs]) + lost

    matrix.for_each_tile(work)
    if r.weight_error is not None:
        error += np.linalg.norm(x, axis=-1, keepdims=True) * r.weight_error
    return exact, error
