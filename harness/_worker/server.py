"""The worker's side: answers calls on one engine until the parent goes away."""

import contextlib
import faulthandler
import os
import pickle
import pkgutil
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import reference
from harness import _simulated
from harness._engines import ENGINES
from harness._engines.base import Arithmetic, Candidate, Engine, EngineFailure, Survey
from harness._faults.catalogue import Plant
from harness._results import Device
from harness._subjects import Source, load_model
from harness._worker import READY, WorkerBug
from reference import InputError
from reference._model import Model

_OUR_FOLDERS = (Path(__file__).parent.parent, Path(reference.__file__).parent)
_PYTHON_SLIPS = (AttributeError, ImportError, KeyError, NameError, ZeroDivisionError)
"""No backend raises these from inside an op."""


class _Host:
    """Adds to an engine what it must not know of, and the calls whose arguments cannot cross a pipe."""

    engine: Engine | None = None

    def open(self, engine: str) -> None:
        try:
            self._new_engine = pkgutil.resolve_name(ENGINES[engine])
        except InputError as error:
            raise EngineFailure("unavailable", "crash", str(error)) from error
        self.engine = self._new_engine()
        self._planted = contextlib.ExitStack()

    def survey(self, named: Sequence[str]) -> Survey:
        assert self.engine
        return self.engine.survey([name for name in named if name != _simulated.NAME])

    def start(self, candidate: Candidate) -> Device:
        self._planted.close()
        self.engine = engine = self._new_engine()
        if candidate.device != _simulated.NAME:
            return engine.start(candidate)
        from harness._simulated import device

        if reason := device.why_impossible(candidate.mode):
            return Device(candidate.device, False, reason=reason, simulated=True)
        device.install()
        return replace(engine.start(candidate), simulated=True)

    def plant(self, plant: Plant | None, model: Model | None) -> None:
        if plant:
            self._planted.enter_context(pkgutil.resolve_name(plant.location)(model, plant.site))

    def load_from(self, source: Source, seed: int, plant: Plant | None) -> Arithmetic:
        assert self.engine
        model = load_model(source, seed)
        self.plant(plant, model)
        return self.engine.load(model)

    def answer(self, method: str, args: tuple[Any, ...]) -> Any:
        """The result, or the exception for the parent to raise."""
        try:
            return getattr(self if hasattr(self, method) else self.engine, method)(*args)
        except (EngineFailure, InputError) as error:
            return error
        except Exception as error:
            traceback.print_exc()
            raised_in = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
            ours = any(raised_in.is_relative_to(folder) for folder in _OUR_FOLDERS)
            if self.engine is None or (ours and isinstance(error, _PYTHON_SLIPS)):
                return WorkerBug(traceback.format_exc())
            return self.engine.explain(error)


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
    host = _Host()
    while True:
        answers.flush()
        pickle.dump(host.answer(*pending.get()), answers, pickle.HIGHEST_PROTOCOL)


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
