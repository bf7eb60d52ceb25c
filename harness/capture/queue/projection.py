"""Finds a gross error in a product at once, without reading its weight.

For any vector r, (x @ w) @ r equals x @ (w @ r), and w @ r is computed only once for each weight. This test
decides nothing: a call that fails it gets the full check at once, and one that passes gets it later.
"""

import functools
import math

import numpy as np

from harness.capture.host import fp32_from_bytes
from harness.capture.queue.stacking import CallKind, QueuedCall
from harness.core import BF16, FORMATS
from harness.ops import HostTensor, Values
from harness.ops.calls import PRODUCTS
from reference import as_fp32, in_threads

_VECTORS = 4
"""An error is nearly orthogonal to one random vector in a few calls out of 100. Four take no longer."""
_ROUNDINGS = 4
"""The share of its own size by which a result may be off, in roundings of its dtype."""
_SMALLEST_ROUNDOFF = 2.0**-16
"""In fp32, the roundings of a long sum outweigh that of the result."""
_ELEMENTS_AT_ONCE = 1 << 18


@functools.lru_cache(64)
def _random_vectors(length: int) -> Values:
    return np.random.default_rng(0).standard_normal((_VECTORS, length), np.float32).T


class Projection:
    def __init__(self, weight: HostTensor, op: str) -> None:
        matrix = weight.holding(weight.raw.T) if op == "linear" else weight
        self._vectors = _random_vectors(matrix.shape[1])
        self._projected = _times(matrix, self._vectors)
        self._looseness = 1.0
        self.bytes = self._projected.nbytes

    @np.errstate(all="ignore")
    def accepts(self, kind: CallKind, call: QueuedCall) -> bool:
        args, (shape, dtype) = kind.call.args, kind.results[0]
        inputs = dict(zip(kind.inputs, call.before, strict=True))
        x, y = (
            fp32_from_bytes(inputs[args[PRODUCTS[kind.call.op][0]].number], dtype),
            fp32_from_bytes(call.results[0], dtype),
        )
        size = np.dot(y, y)
        bias, beta = args.get("self" if kind.call.op == "addmm" else "bias"), args.get("beta", 1)
        if bias and beta:
            added = fp32_from_bytes(inputs[bias.number], dtype).reshape(kind.inputs[bias.number][0])
            y = y.reshape(shape) - beta * added
        expected = np.dot(x.reshape(-1, len(self._projected)), self._projected)
        if (alpha := args.get("alpha", 1)) != 1:
            expected *= alpha
        error = np.dot(y.reshape(-1, len(self._vectors)), self._vectors) - expected
        roundoff = max((BF16 if call.allowed else FORMATS[kind.verdict.dtype]).roundoff, _SMALLEST_ROUNDOFF)
        return math.sqrt(np.vdot(error, error) / _VECTORS) <= (
            self._looseness * _ROUNDINGS * roundoff * math.sqrt(size)
        )

    def loosen(self) -> None:
        """Call it when a right call was not accepted, as where terms cancel. The full check is slow."""
        self._looseness *= 2


def _times(matrix: HostTensor, vectors: Values) -> Values:
    """Widens the matrix a part at a time, in the order of its memory."""
    by_rows = matrix.raw.strides[0] >= matrix.raw.strides[1]
    length, width = matrix.shape if by_rows else matrix.shape[::-1]
    step = max(1, _ELEMENTS_AT_ONCE // width)

    def product(part: slice) -> Values:
        if by_rows:
            return vectors.T @ as_fp32(matrix.raw[part]).T
        return vectors[part].T @ as_fp32(matrix.raw[:, part]).T

    parts = [slice(start, start + step) for start in range(0, length, step)]
    products = in_threads(product, parts)
    return np.asarray(np.concatenate(products, 1) if by_rows else sum(products), np.float32).T
