"""Finds out, through workers, which devices there are and which of them work."""

from collections.abc import Sequence

from harness.backends.base import Candidate, Survey
from harness.backends.registry import ON_TORCH, OURS
from harness.core.failures import EngineFailure
from harness.core.results import Device
from harness.process.pool import Pool

_USUAL = {**dict.fromkeys(ON_TORCH, ("cpu", "cuda", "mps")), "opencl": ("opencl",)}


def survey_devices(pool: Pool, engine: str, named: Sequence[str] = ()) -> Survey:
    usual = _USUAL.get(engine, ("cpu",))
    try:
        with pool.worker(engine, used_up=False) as worker:
            return worker.engine().survey(named)
    except EngineFailure as failure:
        if failure.verdict == "unavailable":
            absent = tuple(Device(each, False, reason=failure.detail) for each in named or usual)
            return Survey(None, (), absent)
        # One driver's crash must not hide the other devices, so each is left to speak for itself.
        return Survey(None, usual, ())


def list_devices(pool: Pool) -> tuple[dict[str, str | None], list[Device]]:
    """Each engine's version, and every device, each tried in a worker of its own."""
    surveys = {engine: survey_devices(pool, engine) for engine in OURS}
    tried = [_try_out(pool, engine, device) for engine, found in surveys.items() for device in found.devices]
    absent = [device for found in surveys.values() for device in found.absent]
    return {engine: found.version for engine, found in surveys.items()}, tried + absent


def _try_out(pool: Pool, engine: str, device: str) -> Device:
    try:
        with pool.worker(engine) as worker:
            return worker.engine().start(Candidate(device, "fp32", engine=engine))
    except EngineFailure as failure:
        return Device(device, False, reason=f"In a trial op, the worker {failure.detail}")
