"""How a torch device computes, given torch's release and its global flags at this moment."""

import math
from typing import Any

from harness.numerics import Shortcut

SIM_DEVICE = "sim"
"""The name of the simulated device."""


def read_flag(owner: Any, name: str) -> Any:
    """Reads a flag. None if this torch lacks it, or refuses to read it because `fp32_precision` was set."""
    try:
        return getattr(owner, name)
    except (AttributeError, AssertionError, RuntimeError):
        return None


def simulated_as(device_type: str) -> str | None:
    import torch

    return getattr(getattr(torch, SIM_DEVICE, None), "simulates", None) if device_type == SIM_DEVICE else None


def device_kind(device_type: str) -> str:
    return simulated_as(device_type) or device_type


def has_tf32(device: Any) -> bool:
    """Whether a `torch.device` has TF32, as NVIDIA's Ampere, AMD's MI300 and Intel's AMX-FP16 first did."""
    import torch

    if device.type == "cuda":
        capability = torch.cuda.get_device_capability(device)
        return (9, 4) <= capability < (10, 0) if torch.version.hip else capability >= (8, 0)
    if device.type == "cpu":
        return getattr(getattr(torch, "cpu", None), "_is_amx_fp16_supported", bool)()
    return device_kind(device.type) in ("cuda", "xpu")


def logsumexp_base(device: Any) -> float:
    """The base of the log-sum-exp that fused attention returns, and that its backward takes.

    Before torch 2.9, ROCm's AOTriton kernels used base 2. Its Composable Kernel backend never did.
    """
    import torch

    if device.type != "cuda" or not torch.version.hip or torch_release() >= (2, 9):
        return math.e
    preferred = read_flag(torch.backends.cuda, "preferred_rocm_fa_library")
    return math.e if preferred and preferred().name == "Ck" else 2


def torch_release() -> tuple[int, ...]:
    import torch

    return tuple(map(int, torch.__version__.split(".")[:2]))


def allowed_shortcuts(device: Any, dtype: str, op: str = "mm") -> frozenset[Shortcut]:
    kind, family = device_kind(device.type), "conv" if "conv" in op else "rnn" if "rnn" in op else "matmul"
    if kind == "mps":  # MPS reads none of the flags.
        return frozenset()
    if dtype != "fp32":
        return (
            _narrow_sums(dtype, family) if kind == "cuda" and "scaled_dot_product" not in op else frozenset()
        )
    precision = _fp32_precision(kind, family)
    if precision == "bf16" and kind != "cuda":
        return frozenset(["bf16 products"])
    return frozenset(["TF32"] if precision in ("tf32", "bf16") and has_tf32(device) else [])


def _narrow_sums(dtype: str, family: str) -> frozenset[Shortcut]:
    """The 16-bit sums allowed on CUDA. The flags are cuBLAS's: cuDNN may always use 16-bit partial sums."""
    import torch

    matmul, by_cudnn = torch.backends.cuda.matmul, family != "matmul" and torch.backends.cudnn.enabled
    allowed: dict[Shortcut, bool] = {
        "16-bit partial sums": by_cudnn or read_flag(matmul, f"allow_{dtype}_reduced_precision_reduction"),
        "16-bit sums": not by_cudnn and read_flag(matmul, f"allow_{dtype}_accumulation"),
    }
    return frozenset(name for name, is_allowed in allowed.items() if is_allowed)


def _fp32_precision(kind: str, family: str) -> str | None:
    import torch

    backends = torch.backends
    if kind == "xpu":  # XPU reads only this flag: for convolutions from torch 2.7, and matmuls from 2.8.
        is_read = family == "conv" or torch_release() >= (2, 8)
        return "tf32" if is_read and read_flag(backends.mkldnn, "allow_tf32") else None
    library = backends.mkldnn if kind != "cuda" else backends.cuda if family == "matmul" else backends.cudnn
    if precision := read_flag(read_flag(library, family), "fp32_precision"):
        return precision
    # Before torch 2.9 there were only these two flags.
    if family == "matmul":
        return {"high": "tf32", "medium": "bf16"}.get(torch.get_float32_matmul_precision())
    return "tf32" if kind == "cuda" and backends.cudnn.allow_tf32 else None
