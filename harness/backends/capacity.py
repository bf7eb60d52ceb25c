"""Estimates the memory that a run needs, so that one which cannot fit is refused before it starts."""

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path

import psutil

from harness.backends.base import Candidate
from harness.core.dtypes import FORMATS
from harness.core.failures import EngineFailure
from harness.numerics.casting import stored_format
from reference.errors import InputError
from reference.model import Model

SHARING_MEMORY = ("cpu", "mps", "sim")

_WORKER_BYTES = 3 << 27
"""Python with torch, before any model."""
_MOST_REFERENCE_BYTES = 3 << 29
"""The reference holds a window of the trace and a few tiles, however large the model."""

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def host_room() -> int:
    """Elsewhere than on Linux, the system makes room by compressing and swapping, so all memory counts."""
    memory = psutil.virtual_memory()
    room = memory.available + psutil.swap_memory().free if sys.platform == "linux" else memory.total
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            room = min(room, int(Path(path).read_text()))
    return room


def weights_in(model: Model) -> int:
    return sum(tensor.size for tensor in model.tensors.values())


def host_bytes(model: Model, candidate: Candidate, shares_memory: bool) -> int:
    """A lower bound. `shares_memory` says that the device has none of its own."""
    weights = weights_in(model)
    named = f"{candidate.dtype} {candidate.strategy}"
    sizes = [each.size for name, each in FORMATS.items() if name in named] + [1] * ("i8" in named)
    each = min(sizes) if shares_memory else 0
    if candidate.engine == "rwkv":  # It reads the whole checkpoint first.
        each = max(each, stored_format(model.tensors["emb.weight"]).size)
    return weights * each + _WORKER_BYTES + min(2 * weights, _MOST_REFERENCE_BYTES)


def refuse_if_hopeless(candidates: Sequence[Candidate], model: Model) -> None:
    """Reading a large model takes minutes, which are wasted if none of its runs can fit."""
    needed = min((host_bytes(model, each, each.device in SHARING_MEMORY) for each in candidates), default=0)
    try:
        require_room(needed, host_room(), "memory")
    except EngineFailure as failure:
        raise InputError(f"Checking {model.name} {failure.detail}") from None


def require_room(needed: int, room: int, where: str) -> None:
    if needed > room:
        raise EngineFailure.unsupported(
            f"needs about {needed / 1e9:,.1f} GB of {where}, and there is {room / 1e9:,.1f} GB. "
            "Free some, or try a smaller model or dtype.",
        )
