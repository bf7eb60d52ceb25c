"""Torch's global switches for cheaper arithmetic."""

import torch

from harness.backends.base import Candidate
from harness.core import Setting
from harness.numerics import Shortcut

_MATMUL = torch.backends.cuda.matmul
_REDUCED_SUMS = {
    "allow_fp16_reduced_precision_reduction": "fp16",
    "allow_bf16_reduced_precision_reduction": "bf16",
    "allow_fp16_accumulation": "fp16",
}


def _matmul_flag(name: str) -> Setting:
    try:
        return getattr(_MATMUL, name)
    except (AttributeError, AssertionError):  # Old releases raise AssertionError for an unknown flag.
        return None


def apply(candidate: Candidate) -> None:
    torch.set_float32_matmul_precision("high" if candidate.allow_tf32 else "highest")
    torch.backends.cudnn.allow_tf32 = candidate.allow_tf32
    for name in _REDUCED_SUMS:
        if _matmul_flag(name) is not None:
            setattr(_MATMUL, name, candidate.allow_reduced_sums)


def current() -> dict[str, Setting]:
    return {
        "float32_matmul_precision": torch.get_float32_matmul_precision(),
        "allow_tf32": _MATMUL.allow_tf32,
        **{name: _matmul_flag(name) for name in _REDUCED_SUMS},
        "threads": torch.get_num_threads(),
    }


def shortcuts(device: torch.device, dtype: str) -> frozenset[Shortcut]:
    """What the flags allow now. Something other than `apply` may have changed them."""
    flags = current()
    allowed: set[Shortcut] = set()
    if flags["float32_matmul_precision"] != "highest" or (device.type == "cuda" and flags["allow_tf32"]):
        allowed.add("TF32")
    if flags["float32_matmul_precision"] == "medium":
        allowed.add("bf16 products")
    if device.type == "cuda" and any(flags[name] for name in _REDUCED_SUMS if _REDUCED_SUMS[name] == dtype):
        allowed.add("16-bit sums")
    return frozenset(allowed)
