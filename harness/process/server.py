"""The worker's side: answers calls on one engine until the parent goes away."""

import contextlib
import faulthandler
import os
import pickle
import queue
import signal
import sys
import threading
import traceback
from pathlib import Path
from typing import Any, BinaryIO

import reference
from harness.backends.host import Host
from harness.core.failures import EngineFailure
from harness.process import READY, WorkerBug
from reference import InputError

_OUR_FOLDERS = (Path(__file__).parent.parent, Path(reference.__file__).parent)
_PYTHON_SLIPS = (AttributeError, ImportError, KeyError, NameError, ZeroDivisionError)
"""No backend raises these from inside an op."""


def _answer(host: Host, method: str, args: tuple[Any, ...]) -> Any:
    """The result, or the exception for the parent to raise."""
    try:
        return getattr(host if hasattr(host, method) else host.engine, method)(*args)
    except (EngineFailure, InputError) as error:
        return error
    except Exception as error:
        traceback.print_exc()
        raised_in = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
        ours = any(raised_in.is_relative_to(folder) for folder in _OUR_FOLDERS)
        if host.engine is None or (ours and isinstance(error, _PYTHON_SLIPS)):
            return WorkerBug(traceback.format_exc())
        return host.engine.explain(error)


def serve() -> None:
    # Whatever an engine or a driver prints goes to the log, and never into the pipes.
    calls, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    faulthandler.enable()
    if sys.platform != "win32":
        faulthandler.register(signal.SIGUSR1, all_threads=True)

    pending: queue.SimpleQueue[tuple[str, tuple[Any, ...]]] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(calls, pending), daemon=True).start()
    answers.write(READY)
    host = Host()
    while True:
        answers.flush()
        pickle.dump(_answer(host, *pending.get()), answers, pickle.HIGHEST_PROTOCOL)


def _listen(calls: BinaryIO, pending: queue.SimpleQueue[Any]) -> None:
    """Ends the worker and its children when the pipe closes, even if the parent was killed outright."""
    try:
        with contextlib.suppress(EOFError):
            while True:
                pending.put(pickle.load(calls))
    finally:
        if sys.platform != "win32":
            os.killpg(os.getpid(), signal.SIGKILL)
        os._exit(1)
