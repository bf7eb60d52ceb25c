"""The worker's side: runs the functions that the parent sends, until the parent goes away."""

import contextlib
import faulthandler
import gc
import importlib
import os
import pickle
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import psutil

import reference
from harness.core import EngineFailure
from harness.process.guard import kill_descendants
from reference import InputError

_OUR_FOLDERS = (Path(__file__).parent.parent, Path(reference.__file__).parent)
_PROGRAMMING_ERRORS = (AttributeError, ImportError, KeyError, NameError, ZeroDivisionError)
"""No backend raises these from inside an op."""


READY = b"crosscheck worker ready\n"
"""Ends whatever Python's start-up printed to the pipe."""


class WorkerBug(Exception):
    """Crosscheck's own code failed in the worker. The argument is the traceback."""


class Served(Protocol):
    """The object that a worker holds. It is the first argument of every function that the worker runs."""

    def explain(self, error: Exception) -> Exception:
        """What the parent should raise for an exception that came from the device."""


def make_host(host_type: Callable[[str], Served], name: str, imports: Sequence[str]) -> Served:
    host = host_type(name)
    with contextlib.suppress(Exception):  # The call that needs the module explains what is wrong.
        for module in imports:
            importlib.import_module(module)
    return host


def _answer(host: Served | None, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """The result, or the exception for the parent to raise."""
    try:
        return function(*args) if host is None else function(host, *args)
    except (EngineFailure, InputError) as error:
        return error
    except Exception as error:
        traceback.print_exc()
        raised_in = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
        in_our_code = any(raised_in.is_relative_to(folder) for folder in _OUR_FOLDERS)
        if host is None or (in_our_code and isinstance(error, _PROGRAMMING_ERRORS)):
            return WorkerBug(traceback.format_exc())
        return host.explain(error)


def serve() -> None:
    """The first call makes the host, and is answered with None."""
    # Whatever an engine or a driver prints goes to the log, and never into the pipes.
    calls, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    faulthandler.enable()
    if sys.platform != "win32":
        faulthandler.register(signal.SIGUSR1, all_threads=True)

    pending: queue.SimpleQueue[tuple[Callable[..., Any], tuple[Any, ...]]] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(calls, pending), daemon=True).start()
    answers.write(READY)
    answers.flush()
    gc.disable()  # Imports make many objects and no garbage. Collecting would take a sixth of their time.
    host = _answer(None, *pending.get())
    gc.freeze()
    gc.enable()
    answer = host if isinstance(host, Exception) else None
    while True:
        pickle.dump(answer, answers, pickle.HIGHEST_PROTOCOL)
        answers.flush()
        answer = _answer(host, *pending.get())


def _listen(calls: BinaryIO, pending: queue.SimpleQueue[Any]) -> None:
    """Ends the worker and its children when the pipe closes, even if the parent was killed outright."""
    try:
        with contextlib.suppress(EOFError):
            while True:
                pending.put(pickle.load(calls))
    finally:
        if sys.platform == "win32":
            kill_descendants(psutil.Process())
        else:
            os.killpg(os.getpid(), signal.SIGKILL)
        os._exit(1)
