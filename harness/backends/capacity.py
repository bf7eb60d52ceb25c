"""Estimates the memory that a run needs, so that one which cannot fit is refused before it starts."""

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path

import psutil

from harness.backends.base import Candidate, require_room
from harness.backends.registry import backend_named
from harness.core import FORMATS, EngineFailure
from harness.numerics import stored_format
from reference import InputError, Model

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


def host_bytes(model: Model, candidate: Candidate, shares_memory: bool) -> int:
    """A lower bound. `shares_memory` says that the device has none of its own."""
    weights = model.parameters
    named = f"{candidate.dtype} {candidate.strategy}"
    sizes = [each.size for name, each in FORMATS.items() if name in named] + [1] * ("i8" in named)
    each = min(sizes) if shares_memory else 0
    if backend_named(candidate.engine).reads_whole_checkpoint:
        each = max(each, stored_format(model.tensors["emb.weight"]).size)
    return weights * each + _WORKER_BYTES + min(2 * weights, _MOST_REFERENCE_BYTES)


def refuse_if_hopeless(candidates: Sequence[Candidate], model: Model) -> None:
    """Reading a large model takes minutes, which are wasted if none of its runs can fit."""
    needed = min((host_bytes(model, each, each.device in SHARING_MEMORY) for each in candidates), default=0)
    try:
        require_room(needed, host_room(), "memory")
    except EngineFailure as failure:
        raise InputError(f"Checking {model.name} {failure.detail}") from None
