"""Measures how fast a device can read memory and multiply. Only runs with correct results count.

Operands are -1, 0 and 1, so fp32 results are exact and 16-bit ones are rounded once. One slow kernel must not
set the ceiling, so several are tried, in fp32 as well as the run's dtype, and the best rate is kept.
"""

import contextlib
import time
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from harness.backends.base import CEILING_BYTES, CEILING_SECONDS, Ceilings
from harness.backends.pytorch.devices import read_back, wait_for

_WIDTH = 1024
_PATTERN_ROWS = 64
_MATMUL_ROWS = (256, 2048, 16384)
_REPEATS = 3


def measure(device: torch.device, dtype: torch.dtype, working_set: int) -> Ceilings:
    reads, operations = [0.0], [0.0]
    for measured_dtype in {torch.float32, dtype}:
        # A measurement is skipped if the device lacks the op or the memory for it.
        with contextlib.suppress(RuntimeError, TypeError):
            reads.append(_RateMeter(device, measured_dtype).bytes_per_second(min(working_set, CEILING_BYTES)))
        with contextlib.suppress(RuntimeError, TypeError):
            operations.append(_RateMeter(device, measured_dtype).operations_per_second())
    return Ceilings(max(reads), max(operations))


def _timed(op: Callable[[Tensor], Tensor], x: Tensor) -> tuple[float, np.ndarray]:
    wait_for(x)
    start = time.perf_counter()
    result = op(x)
    wait_for(result)
    return time.perf_counter() - start, read_back(result)


class _RateMeter:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype, self.rng = device, dtype, np.random.default_rng()
        self.pattern = self._random_rows(_PATTERN_ROWS)

    def _random_rows(self, rows: int) -> np.ndarray:
        return self.rng.integers(-1, 2, (rows, _WIDTH)).astype(np.float32)

    def _tiled(self, values: np.ndarray, rows: int) -> Tensor:
        return torch.from_numpy(values).to(self.dtype).to(self.device).repeat(rows // len(values), 1)

    def _best_seconds(self, matmul: Callable[[Tensor], Tensor], rows: int) -> float:
        """`matmul` multiplies rows by copies of the pattern. Returns infinity if any result was wrong."""
        best = np.inf
        for _ in range(_REPEATS):
            values = self._random_rows(min(rows, _PATTERN_ROWS))
            seconds, result = _timed(matmul, self._tiled(values, rows))
            best = min(best, seconds)
            got = result.reshape(rows // len(values), len(values), -1, _PATTERN_ROWS)
            # The values are integers of about ±20; bf16 holds integers exactly up to 256.
            if not (np.abs(got - (values @ self.pattern.T)[:, None]) < 0.5).all():
                return np.inf
        return best

    def bytes_per_second(self, working_set: int) -> float:
        row_bytes = _WIDTH * torch.finfo(self.dtype).bits // 8
        rows = max(1, working_set // (row_bytes * _PATTERN_ROWS)) * _PATTERN_ROWS
        matrix = self._tiled(self.pattern, rows)
        seconds = min(self._best_seconds(lambda x: F.linear(x, matrix), 1), self._summing_seconds(matrix))
        return rows * row_bytes / seconds

    def _summing_seconds(self, matrix: Tensor) -> float:
        """A plain sum reads as fast as memory allows, and still works where matmuls are broken."""
        best = np.inf
        for _ in range(_REPEATS):
            values = self._random_rows(_PATTERN_ROWS)
            matrix[:_PATTERN_ROWS] = self._tiled(values, _PATTERN_ROWS)
            seconds, result = _timed(lambda x: x.sum(1), matrix)
            best = min(best, seconds)
            got = result.reshape(-1, _PATTERN_ROWS)
            if not ((got[0] == values.sum(1)).all() and (got[1:] == self.pattern.sum(1)).all()):
                return np.inf
        return best

    def operations_per_second(self) -> float:
        matrix = self._tiled(self.pattern, _WIDTH)
        best = 0.0
        for rows in _MATMUL_ROWS:
            seconds = self._best_seconds(lambda x: F.linear(x, matrix), rows)
            if seconds == np.inf:
                seconds = self._best_seconds(lambda x: torch.bmm(x[None], matrix.t()[None])[0], rows)
            best = max(best, 2 * rows * _WIDTH * _WIDTH / seconds)
            if seconds > CEILING_SECONDS:
                break
        return best
