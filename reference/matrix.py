"""A matrix that is widened to fp64 one tile of rows at a time, with the tiles divided among threads."""

from collections.abc import Callable
from dataclasses import dataclass

from reference.tensors import TILE_ELEMENTS, Array
from reference.threads import in_threads, one_blas_thread, thread_count

_FEWEST_ROWS = 96
"""With fewer rows in a tile, BLAS spends too long repacking the other operand."""
_SMALLEST_THREADED = 1 << 18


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
        size = self.outputs * self.inputs
        threads = thread_count() if size >= _SMALLEST_THREADED else 1
        tiles = min(-(-size // TILE_ELEMENTS), -(-self.outputs // _FEWEST_ROWS))
        step = -(-self.outputs // (-(-tiles // threads) * threads))

        def take_tile(start: int) -> None:
            stop = min(start + step, self.outputs)
            work(slice(start, stop), self.rows(start, stop))

        with one_blas_thread():
            in_threads(take_tile, range(0, self.outputs, step), threads)
