"""Estimates the memory that a run needs, so that one which cannot fit is refused before it starts."""

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path

import psutil

from harness.backends.base import Candidate, require_free_bytes
from harness.backends.registry import backend_named
from harness.core import FORMATS, EngineFailure
from harness.numerics import stored_format
from harness.torch_runtime import SIM_DEVICE
from reference import InputError, Model
from reference.loading import MlxQuantised

SHARING_MEMORY = ("cpu", "mps", SIM_DEVICE)
_WORKER_BYTES = 3 << 27
"""Python with torch, before any model."""
_MOST_REFERENCE_BYTES = 3 << 29
"""The reference holds only a window of the trace and a few tiles, even for the largest model."""
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def shares_host_memory(device: str, device_type: str | None = None) -> bool:
    """`device_type` is `Device.type`, which is known only after the device has started."""
    is_apple_gpu = device == "gpu" and sys.platform == "darwin"  # MLX's name. Elsewhere it means CUDA.
    return device.partition(":")[0] in SHARING_MEMORY or device_type == "CPU" or is_apple_gpu


def free_host_bytes() -> int:
    """The free bytes. macOS and Windows compress and swap on demand, so there all memory counts as free."""
    memory = psutil.virtual_memory()
    room = memory.available + psutil.swap_memory().free if sys.platform == "linux" else memory.total
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            room = min(room, int(Path(path).read_text()))
    return room


def host_bytes(model: Model, candidate: Candidate, shares_memory: bool) -> int:
    """A lower bound on the host memory that a run needs."""
    dtypes = f"{candidate.dtype} {candidate.strategy}"
    weight_size = 0
    if shares_memory and not backend_named(candidate.engine).runs_gguf:  # llama.cpp maps its file.
        weight_size = 1 if "i8" in dtypes else min(FORMATS[name].size for name in FORMATS if name in dtypes)
    if backend_named(candidate.engine).reads_whole_checkpoint:
        weight_size = max(weight_size, stored_format(model.tensors["emb.weight"]).size)
    stays_packed = shares_memory and "mlx" in backend_named(candidate.engine).model_kinds
    weights = sum(
        x.nbytes if stays_packed and isinstance(x, MlxQuantised) else x.size * weight_size
        for x in model.tensors.values()
    )
    return weights + _WORKER_BYTES + min(2 * model.parameters, _MOST_REFERENCE_BYTES)


def refuse_if_none_fits(candidates: Sequence[Candidate], model: Model) -> None:
    """Raises `InputError` if no run can fit, before minutes are spent on reading a large model."""
    needs = [host_bytes(model, candidate, shares_host_memory(candidate.device)) for candidate in candidates]
    try:
        require_free_bytes(min(needs, default=0), free_host_bytes(), "memory")
    except EngineFailure as failure:
        raise InputError(f"Checking {model.name} {failure.detail}") from None
