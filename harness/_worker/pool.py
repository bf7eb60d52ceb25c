"""Hands out fresh workers, and keeps one more starting: importing torch takes as long as a small run."""

import contextlib
from collections.abc import Iterator

from harness._engines.base import EngineFailure
from harness._worker.client import Worker


class Pool:
    """No worker is used twice. The pool must be closed."""

    def __init__(self, engine: str, timeout: float, fault: str | None = None) -> None:
        self._settings = (engine, timeout, fault)
        self._spare = Worker(*self._settings)

    @contextlib.contextmanager
    def worker(self) -> Iterator[Worker]:
        with contextlib.closing(self._spare) as taken:
            self._spare = Worker(*self._settings)
            yield taken

    def settle(self) -> None:
        """Waits until the spare is idle. If it failed to start, that is its own run's verdict."""
        with contextlib.suppress(EngineFailure):
            self._spare.engine()

    def close(self) -> None:
        self._spare.close()
