"""Divides work among the cores.

NumPy uses one core for all but matmuls. So each thread does every step for its own share of the work, while
BLAS is limited to one thread. That also leaves no BLAS thread spinning afterwards.
"""

import contextlib
import functools
import os
import queue
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from reference.tensors import Array

_MOST_THREADS = 16
"""With more, they would mostly wait for Python's lock."""
_ELEMENTS_AT_ONCE = 1 << 17
_IDLE_SECONDS = 0.25
"""A new thread's first matmul takes a millisecond longer, so a thread waits this long for more work."""

Item = TypeVar("Item")
Result = TypeVar("Result")

_start = threading.Thread.start
"""`watch` patches it, to check the ops of the program's own threads."""


class _Helpers:
    """Unlike those of a `ThreadPoolExecutor`, these threads end by themselves, and work while Python exits.

    A watched program may wait for all threads to end, or run ops in an `atexit` handler.
    """

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Future[None], Callable[[], None]]] = queue.SimpleQueue()
        self._lock, self._running = threading.Lock(), 0

    def submit(self, job: Callable[[], None], times: int) -> list[Future[None]]:
        """Fewer times, if the system has no more threads."""
        with self._lock:
            with contextlib.suppress(RuntimeError):
                while self._running < times:
                    _start(threading.Thread(target=self._serve, name="crosscheck", daemon=True))
                    self._running += 1
            futures: list[Future[None]] = [Future() for _ in range(min(times, self._running))]
            for future in futures:
                self._jobs.put((future, job))
        return futures

    def _serve(self) -> None:
        while True:
            try:
                self._run(*self._jobs.get(timeout=_IDLE_SECONDS))
            except queue.Empty:
                with self._lock:
                    if self._jobs.empty():
                        self._running -= 1
                        return

    @staticmethod
    def _run(future: Future[None], job: Callable[[], None]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                job()
            finally:
                future.set_result(None)


@functools.cache
def _helpers(process: int, flushes: bool) -> _Helpers:
    """A forked child inherits no threads. A thread keeps its creator's choice of flushing subnormals."""
    return _Helpers()


class _Sharing(threading.local):
    active = False
    """Whether this thread is doing its share of some work, so that the other cores are busy."""


_sharing = _Sharing()


def thread_count() -> int:
    """As many as BLAS was given."""
    return 1 if _sharing.active or _has_memory_limit() else _blas()[1]


def _has_memory_limit() -> bool:
    """Whether a limit such as `ulimit -v` is set. A thread reserves over 100 MB, or BLAS ends the process."""
    if sys.platform == "win32":
        return False
    import resource

    limits = (resource.RLIMIT_AS, resource.RLIMIT_DATA)
    return any(resource.getrlimit(limit)[0] != resource.RLIM_INFINITY for limit in limits)


def in_threads(
    work: Callable[[Item], Result],
    items: Sequence[Item],
    threads: int = _MOST_THREADS,
    is_last: Callable[[Result], bool] = lambda result: False,
) -> list[Result]:
    """Returns and raises what a loop would that ends after the first result that `is_last`."""
    threads = min(threads, len(items), thread_count())
    waiting, ends = iter(range(len(items))), [len(items) - 1]
    results: dict[int, Result] = {}
    errors: dict[int, Exception] = {}

    def take_items() -> None:
        before, _sharing.active = _sharing.active, _sharing.active or threads > 1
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

    with one_blas_thread() if threads > 1 else contextlib.nullcontext():
        futures = (
            _helpers(os.getpid(), sys.float_info.min / 2 == 0).submit(take_items, threads - 1)
            if threads > 1
            else []
        )
        try:
            take_items()
        except BaseException:  # On Ctrl-C, the others finish only the item that they have.
            ends.append(-1)
            raise
        finally:
            for future in futures:
                if not future.cancel():
                    future.result()
    if min(ends) in errors:
        raise errors[min(ends)]
    return [results[number] for number in range(min(ends) + 1)]


def by_rows(function: Callable[..., Array], *arrays: NDArray[Any]) -> Array:
    """For a function that treats each row by itself. It gets as many at a time as stay in the cache."""
    step = max(1, _ELEMENTS_AT_ONCE * len(arrays[0]) // max(1, arrays[0].size))
    starts = range(0, len(arrays[0]), step)
    return np.concatenate(
        in_threads(lambda start: function(*[x[start : start + step] for x in arrays]), starts)
    )


class _BlasLimit:
    """The limit is the whole process's. So the first thread that needs it sets it, and the last lifts it."""

    def __init__(self) -> None:
        self._lock, self._users, self._limit = threading.Lock(), 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._limit.enter_context(_blas()[0].limit(limits=1))
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._limit.close()


_blas_limits: dict[int, _BlasLimit] = {}
"""By process, since a fork may inherit a lock that is held."""


def one_blas_thread() -> contextlib.AbstractContextManager[None]:
    return _blas_limits.get(os.getpid()) or _blas_limits.setdefault(os.getpid(), _BlasLimit())


@functools.cache
def _blas() -> tuple[ThreadpoolController, int]:
    blas = ThreadpoolController().select(user_api="blas")
    given = max((library["num_threads"] for library in blas.info()), default=os.cpu_count() or 1)
    return blas, min(given, _MOST_THREADS)
