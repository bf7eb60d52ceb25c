"""Divides work among the cores.

NumPy uses one core for all but matmuls. So each thread does every step for its own share of the work, while
BLAS is limited to one thread. That also leaves no BLAS thread spinning afterwards.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

_MOST_THREADS = 16
"""With more, they would mostly wait for Python's lock."""

Item = TypeVar("Item")
Result = TypeVar("Result")


class _Helper(threading.Thread):
    """It ends with its work, since a watched program may fork, or wait for all threads."""

    start = threading.Thread.start  # `watch` patches this, to check the ops of the program's own threads.


class _Sharing(threading.local):
    active = False
    """Whether this thread is doing its share of some work, so that the other cores are busy."""


_sharing = _Sharing()


def thread_count() -> int:
    """As many as BLAS was given."""
    return 1 if _sharing.active else _blas()[1]


def in_threads(
    work: Callable[[Item], Result],
    items: Sequence[Item],
    threads: int = _MOST_THREADS,
    is_last: Callable[[Result], bool] = lambda result: False,
) -> list[Result]:
    """Returns and raises what a loop would that ends after the first result that `is_last`."""
    if len(items) == 1:
        with np.errstate(all="ignore"):
            return [work(items[0])]
    waiting, ends = iter(range(len(items))), [len(items) - 1]
    results: dict[int, Result] = {}
    errors: dict[int, Exception] = {}

    def take_items(shared: bool = True) -> None:
        before, _sharing.active = _sharing.active, _sharing.active or shared
        try:
            with np.errstate(all="ignore"):
                for number in waiting:
                    if number > min(ends):
                        break
                    try:
                        results[number] = work(items[number])
                    except Exception as error:
                        errors[number] = error
                    if number in errors or is_last(results[number]):
                        ends.append(number)
        finally:
            _sharing.active = before

    helpers = [_Helper(target=take_items) for _ in range(min(threads, thread_count(), len(items)) - 1)]
    with one_blas_thread() if helpers else contextlib.nullcontext():
        try:
            with contextlib.suppress(RuntimeError):  # The system has no more threads.
                for helper in helpers:
                    helper.start()
            take_items(shared=bool(helpers))
        except BaseException:
            ends.append(-1)
            raise
        finally:
            for helper in filter(_Helper.is_alive, helpers):
                helper.join()
    if min(ends) in errors:
        raise errors[min(ends)]
    return [results[number] for number in range(min(ends) + 1)]


def one_blas_thread() -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if _sharing.active else _blas()[0].limit(limits=1)


@functools.cache
def _blas() -> tuple[ThreadpoolController, int]:
    blas = ThreadpoolController().select(user_api="blas")
    given = max((library["num_threads"] for library in blas.info()), default=os.cpu_count() or 1)
    return blas, min(given, _MOST_THREADS)
