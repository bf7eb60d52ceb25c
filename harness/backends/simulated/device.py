"""Registers the simulated device with torch."""

import functools
from typing import Any

import torch
from torch.utils import backend_registration

from harness.backends.base import SIM_DEVICE
from harness.backends.simulated.clock import CLOCK

_FACTORIES = ("empty.memory_format", "empty_strided")


class SimModule:
    """What `torch.sim` is."""

    def synchronize(self, device: Any = None) -> None:
        CLOCK.wait()

    def get_device_name(self, device: Any = None) -> str:
        return "Simulated accelerator"

    def is_available(self) -> bool:
        return True

    def is_initialized(self) -> bool:
        return True

    def device_count(self) -> int:
        return 1

    def current_device(self) -> int:
        return 0

    def manual_seed_all(self, seed: int) -> None:
        """Its random ops draw from the CPU's generator."""

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]

    def _is_in_bad_fork(self) -> bool:
        return False


def why_impossible(mode: str) -> str | None:
    if mode == "compile":
        return f"torch.compile has no compiler for {SIM_DEVICE}. Use --mode eager or jit."
    if not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"):
        return f"torch {torch.__version__} cannot host a device written in Python. Install torch 2.13."
    if (taken := torch._C._get_privateuse1_backend_name()) not in ("privateuseone", SIM_DEVICE):
        return f"The {taken} backend has taken torch's one slot for an added device. Check {taken} itself."
    return None


@functools.cache
def install() -> "torch.library.Library":
    """Torch cannot undo this. The library is returned only to be kept alive."""
    from harness.backends.simulated.tensor import SimTensor, run

    backend_registration._setup_privateuseone_for_python_backend(SIM_DEVICE, SimModule())
    library = torch.library.Library("aten", "IMPL")
    for name in _FACTORIES:
        packet, _, overload = name.partition(".")
        func = getattr(getattr(torch.ops.aten, packet), overload or "default")
        library.impl(name, functools.partial(run, func), "PrivateUse1")

    def copy(source: torch.Tensor, target: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
        """`torch.tensor(..., device=)` copies with Python dispatch switched off."""
        assert isinstance(target, SimTensor)
        target.host.copy_(source)
        return target

    library.impl("_copy_from", copy, "PrivateUse1")
    return library
