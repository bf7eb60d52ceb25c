"""Hands out fresh workers. Importing torch takes as long as a small run, so several start side by side."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Generic

from harness.core import EngineFailure
from harness.process.worker import HostT, Worker

MOST_AT_ONCE = 4
"""The default matrix for one device. Each idle worker holds a few hundred MB."""


class Pool(Generic[HostT]):
    """Waits until its workers have started, so that none disturbs another's timing.

    The pool must be closed.
    """

    host_type: Callable[[str], HostT]

    def __init__(self, timeout: float, reuse: bool = False, runs: int = MOST_AT_ONCE) -> None:
        """Without `reuse`, no worker serves two runs, so that each run has a true first call.

        `runs` is how many are expected of each engine, at least.
        """
        self.timeout, self._reuse, self.runs = timeout, reuse, runs
        self._idle: dict[str, list[Worker[HostT]]] = defaultdict(list)
        self._early: dict[str, Worker[HostT]] = {}
        self._imports: dict[str, Sequence[str]] = {}

    def head_start(self, engine: str, imports: Sequence[str] = ()) -> None:
        """Lets the first worker import its engine and these modules while the models are being read."""
        self._imports[engine] = imports
        self._early[engine] = self._new_worker(engine)

    def _new_worker(self, engine: str) -> Worker[HostT]:
        return Worker(self.host_type, engine, self.timeout, self._imports.get(engine, ()))

    @contextlib.contextmanager
    def worker(self, engine: str, used_up: bool = True) -> Iterator[Worker[HostT]]:
        """Pass `used_up=False` if nothing will run on a device. The worker then serves again."""
        idle = self._idle[engine]
        if not idle:
            self._start_several(engine)
        with contextlib.ExitStack() as stack:
            worker = stack.enter_context(contextlib.closing(idle.pop()))
            worker.timeout = self.timeout
            yield worker
            if (self._reuse or not used_up) and not worker.failed:
                idle.append(worker)
                stack.pop_all()

    def _start_several(self, engine: str) -> None:
        idle = self._idle[engine]
        if engine in self._early:
            idle.append(self._early.pop(engine))
        while len(idle) < (1 if self._reuse else min(self.runs, MOST_AT_ONCE, os.cpu_count() or 1)):
            idle.append(self._new_worker(engine))
        for worker in idle:
            # A failure to start is raised again in that worker's own run.
            with contextlib.suppress(EngineFailure):
                worker.host()

    def close(self) -> None:
        for idle in (*self._idle.values(), list(self._early.values())):
            while idle:
                idle.pop().close()
