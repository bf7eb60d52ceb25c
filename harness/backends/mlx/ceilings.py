"""Measures how fast an MLX device can read memory and multiply. Only runs with correct results count.

Operands are -1, 0 and 1, so the results are small integers, which every dtype holds exactly. One slow kernel
must not set the ceiling, so fp32 is tried as well as the run's dtype.
"""

import contextlib
import time
from typing import Any

import mlx.core as mx
import numpy as np

from harness.backends.base import CEILING_BYTES, CEILING_SECONDS, Ceilings
from harness.backends.mlx.arrays import read_back

_WIDTH = 1024
_PATTERN_ROWS = 64
_MATMUL_ROWS = (16, 256, 2048, 16384)
_REPEATS = 3


def measure(dtype: Any, working_set: int) -> Ceilings:
    reads, operations = [0.0], [0.0]
    for measured in {mx.float32, dtype}:
        copies = max(1, min(working_set, CEILING_BYTES) // (_PATTERN_ROWS * _WIDTH * measured.size))
        reads.append(copies * _PATTERN_ROWS * _WIDTH * measured.size / _best_seconds(measured, 1, copies))
        for rows in _MATMUL_ROWS:
            seconds = _best_seconds(measured, rows, _WIDTH // _PATTERN_ROWS)
            operations.append(2 * rows * _WIDTH * _WIDTH / seconds)
            if seconds > CEILING_SECONDS:
                break
    return Ceilings(max(reads), max(operations))


def _best_seconds(dtype: Any, rows: int, copies: int) -> float:
    """Multiplies rows by copies of a pattern. Infinite if a result is wrong, or if memory runs out."""
    rng, best = np.random.default_rng(), np.inf
    pattern = rng.integers(-1, 2, (_PATTERN_ROWS, _WIDTH)).astype(np.float32)
    with contextlib.suppress(RuntimeError, MemoryError):
        matrix = mx.contiguous(mx.tile(mx.array(pattern).astype(dtype), (copies, 1)))
        for _ in range(_REPEATS):
            values = rng.integers(-1, 2, (rows, _WIDTH)).astype(np.float32)
            mx.eval(matrix, x := mx.array(values).astype(dtype))
            start = time.perf_counter()
            mx.eval(y := x @ matrix.T)
            best = min(best, time.perf_counter() - start)
            if not (read_back(y).reshape(rows, copies, -1) == (values @ pattern.T)[:, None]).all():
                return np.inf
        return best
    return np.inf
