"""A matrix that is widened to fp64 one tile of rows at a time, with the tiles divided among threads.

Widening costs as much as a short matmul, and BLAS does not parallelise it. So each thread does both for its
own tiles, while BLAS is limited to one thread. That also leaves no BLAS thread spinning afterwards.
"""

import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np
from threadpoolctl import ThreadpoolController

from reference.tensors import TILE_ELEMENTS, Array

_FEWEST_ROWS = 96
"""With fewer rows in a tile, BLAS spends too long repacking the other operand."""
_SMALLEST_THREADED = 1 << 18
_MOST_THREADS = 16

_one_at_a_time = threading.Lock()


@dataclass(frozen=True)
class Matrix:
    outputs: int
    inputs: int
    rows: Callable[[int, int], Array]
    """Returns the rows from `start` to `stop`. It may be called from several threads at once."""

    @classmethod
    def of(cls, values: Array) -> "Matrix":
        return cls(values.shape[0], values.shape[1], lambda start, stop: values[start:stop])

    def for_each_tile(self, work: Callable[[slice, Array], object]) -> None:
        """Calls `work` with each tile's range of outputs and its rows."""
        _, threads, pool = _threads(os.getpid())
        size = self.outputs * self.inputs
        threads = threads if size >= _SMALLEST_THREADED else 1
        tiles = min(-(-size // TILE_ELEMENTS), -(-self.outputs // _FEWEST_ROWS))
        step = -(-self.outputs // (-(-tiles // threads) * threads))
        starts = iter(range(0, self.outputs, step))

        def take_tiles() -> None:
            with np.errstate(all="ignore"):
                for start in starts:
                    stop = min(start + step, self.outputs)
                    work(slice(start, stop), self.rows(start, stop))

        with _one_at_a_time, one_blas_thread():
            futures = [pool.submit(take_tiles) for _ in range(threads - 1)]
            take_tiles()
            for future in futures:
                future.result()


def one_blas_thread() -> AbstractContextManager[object]:
    return _threads(os.getpid())[0].limit(limits=1)


@functools.cache
def _threads(process: int) -> tuple[ThreadpoolController, int, ThreadPoolExecutor]:
    """As many threads as BLAS was given. Cached by process, since a forked child inherits no threads."""
    blas = ThreadpoolController().select(user_api="blas")
    given = max((library["num_threads"] for library in blas.info()), default=os.cpu_count() or 1)
    threads = min(given, _MOST_THREADS)
    return blas, threads, ThreadPoolExecutor(threads)
