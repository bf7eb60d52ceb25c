"""Asks workers which devices exist, and which of them work."""

import importlib.util
import shutil
from collections.abc import Iterable, Sequence
from contextlib import closing

from harness.backends.base import Backend, Candidate, Survey
from harness.backends.host import EnginePool
from harness.backends.llama_cpp import LLAMA_CPP_BACKEND
from harness.backends.mlx import MLX_BACKEND
from harness.backends.registry import BUILT_IN, backend_named
from harness.core import Device, EngineFailure, Environment, describe_environment
from harness.process import START_SECONDS


def survey_devices(
    pool: EnginePool, backend: Backend, named: Sequence[str] = (), llama_cpp: str | None = None
) -> Survey:
    try:
        with pool.worker(backend.name, used_up=False) as worker:
            return worker.host().survey(named, llama_cpp)
    except EngineFailure as failure:
        if failure.verdict == "unavailable":
            engine = None if backend.built_in else backend.name
            absent = (
                Device(name, False, reason=failure.detail, engine=engine) for name in named or backend.devices
            )
            return Survey({}, (), tuple(absent))
        # One driver's crash must not hide the other devices, so each is tried in a worker of its own.
        return Survey({}, backend.devices)


def versions_in(surveys: Iterable[Survey]) -> dict[str, str]:
    return {name: version for survey in surveys for name, version in survey.versions.items()}


def list_devices(llama_cpp: str | None = None) -> tuple[Environment, list[Device]]:
    """Tries every device of the built-in backends, and of llama.cpp and MLX if they are installed."""
    has_build = llama_cpp is not None or shutil.which("llama-cli")
    backends = [*BUILT_IN, *[LLAMA_CPP_BACKEND] * bool(has_build)]
    backends += [MLX_BACKEND] if importlib.util.find_spec("mlx_lm") else []
    with closing(EnginePool(START_SECONDS)) as pool:
        surveys = {backend.name: survey_devices(pool, backend, (), llama_cpp) for backend in backends}
        tried = [
            _try_device(pool, Candidate(device, "fp32", engine=name, llama_cpp=llama_cpp))
            for name, survey in surveys.items()
            for device in survey.devices
        ]
    absent = [device for survey in surveys.values() for device in survey.absent]
    return describe_environment(versions_in(surveys.values()), None), tried + absent


def _try_device(pool: EnginePool, candidate: Candidate) -> Device:
    try:
        with pool.worker(candidate.engine) as worker:
            return worker.host().start(candidate)
    except EngineFailure as failure:
        engine = None if backend_named(candidate.engine).built_in else candidate.engine
        return Device(
            candidate.device, False, reason=f"In a trial op, the worker {failure.detail}", engine=engine
        )
