"""Registers the simulated device with torch."""

import functools
from types import ModuleType

import torch
from torch.utils import backend_registration

from harness.backends.base import SIM_DEVICE


def why_impossible(mode: str) -> str | None:
    if mode == "compile":
        return f"torch.compile has no compiler for {SIM_DEVICE}. Use --mode eager or jit."
    if not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"):
        return f"torch {torch.__version__} does not support devices written in Python. Install torch 2.13."
    if (taken := torch._C._get_privateuse1_backend_name()) not in ("privateuseone", SIM_DEVICE):
        return f"torch allows only one plug-in device, and {taken} is installed. Check {taken} instead."
    return None


@functools.cache
def install() -> "torch.library.Library":
    """This cannot be undone. The library is returned only so that the cache keeps it alive."""
    from harness.backends.simulated.tensor import CLOCK, SimTensor, run

    torch_sim = ModuleType(f"torch.{SIM_DEVICE}")
    vars(torch_sim).update(
        synchronize=lambda device=None: CLOCK.wait(),
        get_device_name=lambda device=None: "Simulated accelerator",
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        manual_seed_all=lambda seed: None,  # Its random ops use the CPU's generator.
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        _is_in_bad_fork=lambda: False,
    )
    backend_registration._setup_privateuseone_for_python_backend(SIM_DEVICE, torch_sim)
    library = torch.library.Library("aten", "IMPL")
    for factory in (torch.ops.aten.empty.memory_format, torch.ops.aten.empty_strided.default):
        library.impl(factory, functools.partial(run, factory), "PrivateUse1")

    def copy(source: torch.Tensor, target: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
        """`torch.tensor(..., device=)` copies with Python dispatch switched off."""
        assert isinstance(target, SimTensor)
        target.host.copy_(source)
        return target

    library.impl("_copy_from", copy, "PrivateUse1")
    return library
