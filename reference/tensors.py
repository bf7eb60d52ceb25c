"""Weights that are read a few rows at a time, so that a large model is never in memory in fp64."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Floats = NDArray[np.float32]

TILE_ELEMENTS = 1 << 20
"""8 MB in fp64. That fits in the last-level cache, and is still enough for an efficient matmul."""
_FP16_INFINITY, _FP16_SIGN = 0x7C00, 0x8000
_FEWEST_TO_SHIFT = 1 << 11


def as_fp32(array: NDArray[Any]) -> Floats:
    """NumPy has no bf16, so uint16 stands for that. Its cast of fp16 takes five times as long as this."""
    if array.dtype == np.uint16:
        return np.asarray(np.left_shift(array, 16, dtype=np.uint32)).view(np.float32)
    if array.dtype != np.float16 or array.size < _FEWEST_TO_SHIFT or not _can_shift(array):
        return np.asarray(array, np.float32)
    bits = np.left_shift(array.view(np.int16), 13, dtype=np.int32).view(np.uint32)
    bits &= 0x8FFFFFFF  # The sign was copied into the exponent's top bits.
    values = bits.view(np.float32)
    values *= np.float32(2.0 ** (127 - 15))  # The two formats' exponents have these offsets.
    return values


def _can_shift(fp16: NDArray[Any]) -> bool:
    """Not with a NaN or an infinity, or if the processor has been told to read subnormals as zero."""
    return (
        sys.float_info.min / 2 != 0
        and fp16.view(np.int16).max() < _FP16_INFINITY
        and fp16.view(np.uint16).max() < _FP16_INFINITY | _FP16_SIGN
    )


class Tensor(ABC):
    """A checkpoint tensor. Values come as fp32, which holds fp16 and bf16 exactly."""

    shape: tuple[int, ...]

    @abstractmethod
    def rows(self, start: int, stop: int) -> Floats:
        """A range of the first axis. The caller must not write to it."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def read(self) -> Floats:
        return self.rows(0, self.shape[0])

    def tiles(self) -> Iterator[Floats]:
        count = self.shape[0]
        step = max(1, TILE_ELEMENTS * count // self.size)
        for start in range(0, count, step):
            yield self.rows(start, min(start + step, count))


class Stored(Tensor):
    """An array in memory or mapped from a file. NumPy has no bf16, so bf16 is stored as uint16."""

    def __init__(self, array: NDArray[Any]) -> None:
        self.array = array
        self.shape = array.shape

    def rows(self, start: int, stop: int) -> Floats:
        return as_fp32(self.array[start:stop])


class Scaled(Tensor):
    """Another tensor, multiplied by `factor` as it is read."""

    def __init__(self, tensor: Tensor, factor: float) -> None:
        self.shape, self._tensor, self._factor = tensor.shape, tensor, np.float32(factor)

    def rows(self, start: int, stop: int) -> Floats:
        return self._tensor.rows(start, stop) * self._factor


class Transposed(Tensor):
    """A small matrix that can be read only along its other axis."""

    def __init__(self, matrix: Tensor) -> None:
        self.shape, self.matrix = matrix.shape[::-1], matrix

    def rows(self, start: int, stop: int) -> Floats:
        return self.matrix.read().T[start:stop]
