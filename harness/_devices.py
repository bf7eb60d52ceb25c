"""Finds out, through workers, which devices there are and which of them work."""

from collections.abc import Sequence

from harness._engines.base import Candidate, EngineFailure, Survey
from harness._results import Device
from harness._worker.pool import Pool

_USUAL = ("cpu", "cuda", "mps")


def survey(pool: Pool, named: Sequence[str] = ()) -> Survey:
    try:
        with pool.worker(used_up=False) as worker:
            return worker.engine().survey(named)
    except EngineFailure as failure:
        if failure.verdict == "unavailable":
            return Survey(
                None, (), tuple(Device(each, False, reason=failure.detail) for each in named or _USUAL)
            )
        # One driver's crash must not hide the other devices, so each is left to speak for itself.
        return Survey(None, _USUAL, ())


def list_devices(pool: Pool) -> tuple[str | None, list[Device]]:
    """The engine's version, and every device, each tried in a worker of its own."""
    found = survey(pool)
    return found.version, [*(_try_out(pool, device) for device in found.devices), *found.absent]


def _try_out(pool: Pool, device: str) -> Device:
    try:
        with pool.worker() as worker:
            return worker.engine().start(Candidate(device, "fp32"))
    except EngineFailure as failure:
        return Device(device, False, reason=f"In a trial op, the worker {failure.detail}")
