"""Keeps the worst value in each bucket of positions, so that results stay small however long a run is."""

import numpy as np

from harness.core import Series
from reference import Array

MOST_BUCKETS = 128


def bucket_size(positions: int) -> int:
    return -(-positions // MOST_BUCKETS)


def figure(value: float) -> float | None:
    """The value as it is stored in the results."""
    return float(f"{value:.4g}") if np.isfinite(value) else None


class Worst:
    def __init__(self, positions: int) -> None:
        self._size = bucket_size(positions)
        self._values = np.full(-(-positions // self._size), np.nan)

    def add(self, start: int, values: Array) -> None:
        """NaN stands for a position that was not checked."""
        if len(values) == 1:  # This is called for every op, and `np.fmax.at` has a high cost per call.
            if values[0] > (worst := self._values[start // self._size]) or worst != worst:
                self._values[start // self._size] = values[0]
            return
        np.fmax.at(self._values, (start + np.arange(len(values))) // self._size, values)

    def series(self) -> Series:
        return tuple(figure(value) for value in self._values)
