"""Measures how fast an OpenCL device can read memory and multiply. Only runs with correct results count."""

import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.backends.base import CEILING_BYTES, CEILING_SECONDS, Ceilings
from harness.backends.opencl.memory import Buffer, largest_buffer
from harness.backends.opencl.program import Launch, Program
from harness.core import FP32

_VECTORS = 512
_GROUP_WORDS = 4 * _VECTORS * 8
_PATTERN_GROUPS = 16
_REPEATS = 3
_ROUNDS = 1024
_ITEMS = (256, 4096, 1 << 16, 1 << 20)


def measure(program: Program, working_set: int) -> Ceilings:
    rng = np.random.default_rng()
    size = min(working_set, CEILING_BYTES, largest_buffer(program.queue.device))
    return Ceilings(_bytes_per_second(program, size, rng), _operations_per_second(program, rng))


def _timed(program: Program, launch: Launch, result: Buffer) -> tuple[float, NDArray[Any]]:
    result.poison()
    start = time.perf_counter()
    program.run(launch)
    program.queue.finish()
    return time.perf_counter() - start, result.read()


def _bytes_per_second(program: Program, size: int, rng: np.random.Generator) -> float:
    groups = max(1, size // (4 * _GROUP_WORDS))
    values = Buffer(program.queue, groups, _GROUP_WORDS, FP32)
    sums = Buffer(program.queue, groups, program.lanes, FP32)
    pattern = rng.integers(1 << 32, size=(_PATTERN_GROUPS, _GROUP_WORDS), dtype=np.uint32)
    for first in range(0, groups, _PATTERN_GROUPS):
        values.write(pattern[: groups - first], first)
    expected = np.resize(pattern.sum(1, dtype=np.uint32), groups)

    best = np.inf
    for _ in range(_REPEATS + 1):  # The first may include compiling.
        fresh = rng.integers(1 << 32, size=_GROUP_WORDS, dtype=np.uint32)
        values.write(fresh)
        expected[0] = fresh.sum(dtype=np.uint32)
        launch = program.for_groups("read_memory", groups, sums, values, _VECTORS)
        seconds, got = _timed(program, launch, sums)
        if (got.sum(1, dtype=np.uint32) != expected).any():
            return 0.0
        best = min(best, seconds)
    return 4 * groups * _GROUP_WORDS / best


def _operations_per_second(program: Program, rng: np.random.Generator) -> float:
    rate = 0.0
    for items in _ITEMS:
        sums = Buffer(program.queue, 1, items, FP32)
        best = np.inf
        for _ in range(_REPEATS):
            step = float(rng.integers(1, 64))
            launch = program.for_elements("multiply_add", items, 1, sums, 1.0, step, _ROUNDS)
            seconds, got = _timed(program, launch, sums)
            # Each of the 64 chains starts at its own number plus the item's, and stays an exact integer.
            if (got.view(np.float32) != 2016 + 64 * (np.arange(items) % 8 + step * _ROUNDS)).any():
                return 0.0
            best = min(best, seconds)
        rate = max(rate, 128 * _ROUNDS * items / best)
        if best > CEILING_SECONDS:
            break
    return rate
