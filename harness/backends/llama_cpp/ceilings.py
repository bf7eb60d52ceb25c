"""Measures how fast a ggml device reads weights and multiplies. Only runs with correct results count."""

import contextlib
import time

import numpy as np

from harness.backends.base import CEILING_BYTES, CEILING_SECONDS, Ceilings
from harness.backends.llama_cpp.ggml import Library, Operand, SingleNodes
from harness.backends.llama_cpp.llama import threads
from reference.loading import GgufTensor, block_of, dequantise

_PATTERN_ROWS = 64
_ROWS = 4096
_MOST_COPIES = 256
_TOKENS = (256, 2048)
_REPEATS = 3
_LOOSEST_ERROR = 0.1
"""As a share of the results' RMS. That is beyond any of ggml's arithmetic, and far below garbage."""


def measure(ggml: Library, device: str, matrix: GgufTensor, buffer: str, working_set: int) -> Ceilings:
    """`matrix` is one of the model's, and `buffer` is where llama.cpp keeps it.

    One slow kernel must not set the ceiling, so its own type is tried, and fp32 too.
    """
    width = matrix.shape[-1]
    values, size = block_of(matrix.type)
    own = matrix.data.reshape(-1, width // values * size)
    own = own[np.arange(_PATTERN_ROWS) % len(own)]
    reads, operations = [0.0], [0.0]
    for type_name, rows, place in (
        (matrix.type, own, buffer),
        ("F32", dequantise(own, matrix.type).view(np.uint8), ""),
    ):
        count = int(np.clip(working_set // rows.nbytes, 1, _ROWS // _PATTERN_ROWS)) * _PATTERN_ROWS
        product, size = _Product(ggml, device, type_name, rows, count, place), count * rows.shape[1]
        copies = int(np.clip(min(working_set, CEILING_BYTES) // size, 1, _MOST_COPIES))
        reads.append(size * copies / product.seconds(1, copies))
        for tokens in _TOKENS:
            seconds = product.seconds(tokens, 1)
            operations.append(2 * count * width * tokens / seconds)
            if seconds > CEILING_SECONDS:
                break
    return Ceilings(max(reads), max(operations))


class _Product:
    def __init__(
        self, ggml: Library, device: str, type_name: str, rows: np.ndarray, count: int, buffer: str
    ) -> None:
        self._ggml, self._device, self._pattern = ggml, device, dequantise(rows, type_name)
        data, width = np.tile(rows, (count // len(rows), 1)), self._pattern.shape[1]
        strides = (block_of(type_name)[1], rows.shape[1], data.size, data.size)
        self._weight = Operand(type_name, (width, count, 1, 1), strides, data.reshape(-1), buffer)

    def seconds(self, tokens: int, copies: int) -> float:
        """The best time. Infinite if the device lacks the op or the memory, or the result is wrong."""
        width, count = self._weight.ne[:2]
        x = np.random.default_rng(0).integers(-1, 2, (tokens, width)).astype(np.float32)
        sources, best = [self._weight, _floats(x)], np.inf
        with contextlib.suppress(LookupError, MemoryError, RuntimeError):
            result = _floats(np.zeros((tokens, count), np.float32))
            nodes = SingleNodes(self._ggml, self._device, "MUL_MAT", b"", sources, result, copies)
            with contextlib.closing(nodes):
                for _ in range(_REPEATS):
                    start = time.perf_counter()
                    nodes.compute(threads())
                    best = min(best, time.perf_counter() - start)
                got = nodes.result().view(np.float32).reshape(tokens, -1, _PATTERN_ROWS)
            expected = (x @ self._pattern.T)[:, None]
            if np.square(got - expected).mean() <= _LOOSEST_ERROR**2 * np.square(expected).mean():
                return best
        return np.inf


def _floats(x: np.ndarray) -> Operand:
    return Operand(
        "F32", (*x.shape[::-1], 1, 1), (4, x.strides[0], x.nbytes, x.nbytes), x.reshape(-1).view(np.uint8)
    )
