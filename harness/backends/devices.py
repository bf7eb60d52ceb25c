"""Asks workers which devices exist, and which of them work."""

from collections.abc import Iterable, Sequence
from contextlib import closing

from harness.backends.base import Backend, Candidate, Survey
from harness.backends.host import EnginePool
from harness.backends.registry import BUILT_IN
from harness.core import Device, EngineFailure, Environment, describe_environment
from harness.process import START_SECONDS


def survey_devices(pool: EnginePool, backend: Backend, named: Sequence[str] = ()) -> Survey:
    try:
        with pool.worker(backend.name, used_up=False) as worker:
            return worker.host().survey(named)
    except EngineFailure as failure:
        if failure.verdict == "unavailable":
            absent = (Device(name, False, reason=failure.detail) for name in named or backend.devices)
            return Survey({}, (), tuple(absent))
        # One driver's crash must not hide the other devices, so each is tried in a worker of its own.
        return Survey({}, backend.devices)


def versions_in(surveys: Iterable[Survey]) -> dict[str, str]:
    return {name: version for survey in surveys for name, version in survey.versions.items()}


def list_devices() -> tuple[Environment, list[Device]]:
    """Tries every device of the built-in backends."""
    with closing(EnginePool(START_SECONDS)) as pool:
        surveys = {backend.name: survey_devices(pool, backend) for backend in BUILT_IN}
        tried = [_try_device(pool, name, device) for name in surveys for device in surveys[name].devices]
    absent = [device for survey in surveys.values() for device in survey.absent]
    return describe_environment(versions_in(surveys.values()), None), tried + absent


def _try_device(pool: EnginePool, engine: str, device: str) -> Device:
    try:
        with pool.worker(engine) as worker:
            return worker.host().start(Candidate(device, "fp32", engine=engine))
    except EngineFailure as failure:
        return Device(device, False, reason=f"In a trial op, the worker {failure.detail}")
