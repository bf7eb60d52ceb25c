"""The parent's side: starts a worker, makes calls on it, and turns its death or silence into a verdict."""

import contextlib
import functools
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, cast

from harness.backends.base import Engine
from harness.core.failures import EngineFailure
from harness.process import READY

START_SECONDS = 120.0
"""Importing torch from a cold disk is slow, and says nothing about the device. `--timeout` may raise it."""

_BOOT = """
import sys
sys.path[:] = [entry for entry in sys.path if entry]
sys.path.insert(0, sys.argv[1])
import harness, reference
del sys.path[0]
from harness.process.server import serve
serve()
"""
"""Takes the current folder off the path, and pins our packages to the parent's copy."""

_GONE = object()
_MOST_OUTPUT = 1 << 22


class Worker:
    """Starts importing the engine at once. `close` ends the process, and any that it started."""

    def __init__(self, engine: str, timeout: float) -> None:
        self.timeout = timeout
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._opened = False
        self._output_taken = 0
        self._failure: EngineFailure | None = None
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - It lasts until `close`.
        self._process = subprocess.Popen(
            [sys.executable, "-u", "-c", _BOOT, str(Path(__file__).parents[2])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            start_new_session=True,
        )
        threading.Thread(target=self._listen, daemon=True).start()
        self._send("open", engine)

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if sys.platform != "win32":
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
        # A process stuck in a driver may outlast even a kill, and must not hold up the rest of the matrix.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        with contextlib.suppress(OSError):
            assert self._process.stdin
            self._process.stdin.close()
        self._log.close()

    def engine(self) -> Engine:
        """Waits for the import, and returns a stand-in whose methods run in the worker."""
        if self._failure:
            raise self._failure
        if not self._opened:
            self._receive(max(self.timeout, START_SECONDS))
            self._opened = True
        return cast(Engine, _Remote(self))

    def call(self, method: str, *args: Any) -> Any:
        self._send(method, *args)
        return self._receive(self.timeout)

    @property
    def failed(self) -> bool:
        """A refusal leaves a worker sound."""
        return self._failure is not None

    def take_output(self) -> bytes:
        """What the worker has printed since this was last called."""
        output = self._output()
        self._output_taken = self._log.tell()
        return output

    def _output(self) -> bytes:
        """Of a flood, the end."""
        self._log.seek(max(self._output_taken, self._log.seek(0, os.SEEK_END) - _MOST_OUTPUT))
        return self._log.read()

    def _send(self, method: str, *args: Any) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):  # A dead worker shows as a missing answer.
            pickle.dump((method, args), self._process.stdin)
            self._process.stdin.flush()

    def _receive(self, timeout: float) -> Any:
        try:
            answer = self._answers.get(timeout=timeout)
        except queue.Empty:
            answer = self._timed_out(timeout)
        if answer is _GONE:
            answer = self._died()
        if isinstance(answer, EngineFailure) and answer.verdict != "unsupported":
            self._failure = answer
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _listen(self) -> None:
        assert self._process.stdout
        try:
            with self._process.stdout as pipe, contextlib.suppress(EOFError, pickle.UnpicklingError):
                while (line := pipe.readline()) and not line.endswith(READY):
                    pass
                while True:
                    self._answers.put(pickle.load(pipe))
        finally:
            self._answers.put(_GONE)

    def _timed_out(self, timeout: float) -> EngineFailure:
        if sys.platform != "win32":
            self._process.send_signal(signal.SIGUSR1)  # Makes the worker log where it is stuck.
            time.sleep(0.3)
        return EngineFailure(
            "timeout", "timeout", f"gave no answer in {timeout:g} s. If it is only slow, raise --timeout."
        )

    def _died(self) -> EngineFailure:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        code = self._process.returncode
        names = {each.value: each.name for each in signal.Signals}
        if code is not None and -code in names:
            detail = f"was ended by {names[-code]}."
            if names[-code] == "SIGKILL":
                detail += " The system does that when memory runs out: try fp16 or a smaller model."
        else:
            detail = f"exited with status {code}."
        # The fault handler's own report follows what the driver said.
        said = self._output().decode(errors="replace").split("Fatal Python error")[0].strip()
        return EngineFailure(
            "crash", "crash", detail + (f" Last words: {said.splitlines()[-1][-300:]}" if said else "")
        )


class _Remote:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def __getattr__(self, method: str) -> Any:
        return functools.partial(self._worker.call, method)
