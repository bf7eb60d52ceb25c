"""The list of backends. `base.py` says how to add one."""

from dataclasses import replace

from harness.backends.base import Backend
from harness.backends.custom import custom_backend
from harness.backends.hugging_face import TRANSFORMERS_BACKEND
from harness.backends.llama_cpp import LLAMA_CPP_BACKEND
from harness.backends.mlx import MLX_BACKEND
from harness.backends.opencl import OPENCL_BACKEND
from harness.backends.pytorch import TORCH_BACKEND
from harness.backends.rwkv_package import RWKV_BACKEND

BACKENDS = {
    backend.name: backend
    for backend in (
        TORCH_BACKEND,
        OPENCL_BACKEND,
        RWKV_BACKEND,
        TRANSFORMERS_BACKEND,
        LLAMA_CPP_BACKEND,
        MLX_BACKEND,
    )
}
BUILT_IN = tuple(backend for backend in BACKENDS.values() if backend.built_in)


def backend_for(device: str) -> Backend:
    """The backend that a device's name implies."""
    device_type = device.partition(":")[0]
    return next(
        (backend for backend in BACKENDS.values() if backend.device_type == device_type), TORCH_BACKEND
    )


TRACE_BACKEND = replace(custom_backend("trace", backend_for), runs_model=False)
"""Stands for the port whose saved trace `crosscheck compare` reads."""


def backend_named(name: str) -> Backend:
    """An unregistered name is taken as a user's `module:Class`."""
    return (BACKENDS | {TRACE_BACKEND.name: TRACE_BACKEND}).get(name) or custom_backend(name, backend_for)
