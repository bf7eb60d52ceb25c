"""The parent's side: starts a worker, makes calls on it, and turns a crash or a hang into a verdict."""

import contextlib
import functools
import os
import pickle
import queue
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, cast

import psutil

from harness.core import EngineFailure, last_line
from harness.process.boot import boot_command
from harness.process.guard import kill_descendants
from harness.process.process_log import own_variables
from harness.process.server import READY, Served, make_host, serve
from harness.process.status import crash_of

START_SECONDS = 120.0
"""Importing torch from a cold disk is slow, and says nothing about the device. `--timeout` may raise it."""

HostT = TypeVar("HostT", bound=Served)
_Args = ParamSpec("_Args")
_Result = TypeVar("_Result")
_GONE = object()
_MOST_OUTPUT = 1 << 22
_CRASH_REPORT = re.compile("Fatal Python error|Windows fatal exception")


class Worker(Generic[HostT]):
    """Starts making `host_type(name)` in a new process. `close` ends it, and any process that it started."""

    def __init__(
        self, host_type: Callable[[str], HostT], name: str, timeout: float, imports: Sequence[str] = ()
    ) -> None:
        """`imports` are modules that it will probably need."""
        self._host_type = host_type
        self.timeout = timeout
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._opened = self._is_lost = False
        self._output_taken = 0
        self._failure: EngineFailure | None = None
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - It lasts until `close`.
        self._process = subprocess.Popen(
            [sys.executable, "-u", *boot_command(serve)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=own_variables(),
            start_new_session=True,
        )
        threading.Thread(target=self._listen, daemon=True).start()
        self._send(make_host, host_type, name, imports)

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError, psutil.Error):
            if sys.platform != "win32":
                os.killpg(self._process.pid, signal.SIGKILL)
            elif self._process.poll() is None:
                kill_descendants(psutil.Process(self._process.pid))
            self._process.kill()
        # A process stuck in a driver may outlast even a kill, and must not hold up the rest of the matrix.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        with contextlib.suppress(OSError):
            assert self._process.stdin
            self._process.stdin.close()
        self._log.close()

    def host(self) -> HostT:
        """Waits until the host is made, and returns a stand-in whose methods run in the worker."""
        if self._failure:
            raise self._failure
        if not self._opened:
            self._receive(max(self.timeout, START_SECONDS))
            self._opened = True
        return cast(HostT, _StandIn(self, self._host_type))

    def call(
        self, function: Callable[Concatenate[HostT, _Args], _Result], *args: _Args.args, **named: _Args.kwargs
    ) -> _Result:
        """Runs `function(host, *args, **named)` in the worker."""
        if self._is_lost and self._failure:
            raise self._failure
        self._send(functools.partial(function, **named) if named else function, *args)
        return self._receive(self.timeout)

    @property
    def failed(self) -> bool:
        """A worker that only refused an unsupported op can still be used."""
        return self._failure is not None

    def take_output(self) -> bytes:
        """What the worker has printed since this was last called."""
        output = self._output()
        self._output_taken = self._log.tell()
        return output

    def _output(self) -> bytes:
        """Only the end, if there is a lot."""
        self._log.seek(max(self._output_taken, self._log.seek(0, os.SEEK_END) - _MOST_OUTPUT))
        return self._log.read()

    def _send(self, function: Callable[..., Any], *args: Any) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):  # A dead worker shows as a missing answer.
            pickle.dump((function, args), self._process.stdin)
            self._process.stdin.flush()

    def _receive(self, timeout: float) -> Any:
        try:
            answer = self._answers.get(timeout=timeout)
        except queue.Empty:
            answer, self._is_lost = self._timed_out(timeout), True
        if answer is _GONE:
            answer, self._is_lost = self._died(), True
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
            "timeout", "timeout", f"did not answer in {timeout:g} s. If it is only slow, raise --timeout."
        )

    def _died(self) -> EngineFailure:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        code = self._process.returncode
        if code is not None and (crash := crash_of(code)):
            detail = f"was ended by {crash.name}."
            if crash.out_of_memory:
                detail += " The system does that when memory runs out: try fp16 or a smaller model."
        else:
            detail = f"exited with status {code}."
        # Python's own crash report follows the driver's message.
        output = _CRASH_REPORT.split(self._output().decode(errors="replace"))[0].strip()
        if output:
            detail += f" Its last output was: {last_line(output)}"
        return EngineFailure("crash", "crash", detail)


class _StandIn:
    def __init__(self, worker: Worker[Any], host_type: object) -> None:
        self._worker, self._host_type = worker, host_type

    def __getattr__(self, method: str) -> Any:
        return functools.partial(self._worker.call, getattr(self._host_type, method))
