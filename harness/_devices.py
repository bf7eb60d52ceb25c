"""Finds out, through workers, which devices there are and which of them work."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from harness._engines.base import Candidate, Engine, EngineFailure, Survey
from harness._results import Device
from harness._worker.client import START_SECONDS, Worker

_USUAL = ("cpu", "cuda", "mps")


@contextlib.contextmanager
def _scratch_engine(name: str) -> Iterator[Engine]:
    with tempfile.TemporaryDirectory() as folder, Worker(Path(folder, "log"), START_SECONDS) as worker:
        yield worker.open(name)


def survey(engine: str, named: Sequence[str] = ()) -> Survey:
    try:
        with _scratch_engine(engine) as remote:
            return remote.survey(named)
    except EngineFailure as failure:
        if failure.verdict == "unavailable":
            return Survey(
                None, (), tuple(Device(each, False, reason=failure.detail) for each in named or _USUAL)
            )
        # One driver's crash must not hide the other devices, so each is left to speak for itself.
        return Survey(None, _USUAL, ())


def list_devices(engine: str) -> tuple[str | None, list[Device]]:
    """The engine's version, and every device, each tried in a worker of its own."""
    found = survey(engine)
    return found.version, [*(_try_out(engine, device) for device in found.devices), *found.absent]


def _try_out(engine: str, device: str) -> Device:
    try:
        with _scratch_engine(engine) as remote:
            return remote.start(Candidate(device, "fp32"))
    except EngineFailure as failure:
        return Device(device, False, reason=f"In a trial op, the worker {failure.detail}")
