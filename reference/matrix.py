"""A matrix that is widened a tile at a time, with the tiles shared out among the cores.

Widening costs as much as a short product and BLAS does not parallelise it, so each thread does both for its
own tiles, and BLAS is held to one thread meanwhile. That also leaves no thread spinning afterwards.
"""

import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from threadpoolctl import ThreadpoolController

from reference.tensors import TILE_ELEMENTS, Array

_FEWEST_ROWS = 96
"""With fewer in a tile, BLAS spends too long repacking the other operand."""
_WORTH_THREADS = 1 << 18
_MOST_THREADS = 16

_one_at_a_time = threading.Lock()


@dataclass(frozen=True)
class Matrix:
    outputs: int
    inputs: int
    rows: Callable[[int, int], Array]
    """A range of the outputs' rows. It may be called from several threads at once."""

    @classmethod
    def of(cls, values: Array) -> "Matrix":
        return cls(values.shape[0], values.shape[1], lambda start, stop: values[start:stop])

    def for_each_tile(self, work: Callable[[slice, Array], object]) -> None:
        """Calls `work` with the outputs that each tile holds, and its rows."""
        blas, threads, pool = _threads(os.getpid())
        size = self.outputs * self.inputs
        threads = threads if size >= _WORTH_THREADS else 1
        tiles = min(-(-size // TILE_ELEMENTS), -(-self.outputs // _FEWEST_ROWS))
        step = -(-self.outputs // (-(-tiles // threads) * threads))
        starts = iter(range(0, self.outputs, step))

        def take_tiles() -> None:
            with np.errstate(all="ignore"):
                for start in starts:
                    stop = min(start + step, self.outputs)
                    work(slice(start, stop), self.rows(start, stop))

        with _one_at_a_time, blas.limit(limits=1):
            helpers = [pool.submit(take_tiles) for _ in range(threads - 1)]
            take_tiles()
            for helper in helpers:
                helper.result()


@functools.cache
def _threads(process: int) -> tuple[ThreadpoolController, int, ThreadPoolExecutor]:
    """As many as BLAS itself was given. A forked child inherits no threads, and needs a pool of its own."""
    blas = ThreadpoolController().select(user_api="blas")
    given = max((each["num_threads"] for each in blas.info()), default=os.cpu_count() or 1)
    threads = min(given, _MOST_THREADS)
    return blas, threads, ThreadPoolExecutor(threads)
