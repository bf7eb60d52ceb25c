"""Hands out fresh workers. Importing torch takes as long as a small run, so several start side by side."""

import contextlib
import os
from collections.abc import Iterator

from harness._engines.base import EngineFailure
from harness._worker.client import Worker

MOST_AT_ONCE = 4
"""The default matrix for one device. Each idle worker holds a few hundred MB."""


class Pool:
    """No worker serves two runs, and none is still starting while another works. The pool must be closed."""

    def __init__(self, engine: str, timeout: float, fault: str | None = None) -> None:
        self._settings = (engine, timeout, fault)
        self._idle: list[Worker] = []

    @contextlib.contextmanager
    def worker(self, used_up: bool = True) -> Iterator[Worker]:
        """A worker that ran nothing on a device need not be `used_up`, unless it failed."""
        if not self._idle:
            self._start_several()
        with contextlib.ExitStack() as stack:
            worker = stack.enter_context(contextlib.closing(self._idle.pop()))
            yield worker
            if not used_up:
                self._idle.append(worker)
                stack.pop_all()

    def _start_several(self) -> None:
        for _ in range(min(MOST_AT_ONCE, os.cpu_count() or 1)):
            self._idle.append(Worker(*self._settings))
        for worker in self._idle:
            # A failure to start is raised again in that worker's own run.
            with contextlib.suppress(EngineFailure):
                worker.engine()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()
