"""Builds the kernels for one device and dtype, and launches them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib import resources
from typing import Any

import numpy as np
import pyopencl as cl

from harness.backends.base import Candidate
from harness.backends.opencl import errors
from harness.backends.opencl.memory import Buffer
from harness.core import Setting

Argument = Buffer | int | float

_GPU_LANES = 64
_ITEMS = 256
"""The size of a work-group whose items do not work together. PoCL compiles anew for each size."""
_CPU_PRODUCT_ROWS, _CPU_PRODUCT_ITEMS = 4, 32


def kernel_source(name: str) -> str:
    return (resources.files(__package__) / "kernels" / f"{name}.cl").read_text(encoding="utf-8")


@dataclass(frozen=True)
class Launch:
    kernel: cl.Kernel
    grid: tuple[int, ...]
    group: tuple[int, ...]
    given: Sequence[Argument]

    @cached_property
    def arguments(self) -> tuple[Any, ...]:
        return tuple(each.inner if isinstance(each, Buffer) else each for each in self.given)


class Program:
    def __init__(self, queue: cl.CommandQueue, candidate: Candidate) -> None:
        self.queue = queue
        device = queue.device
        extensions = device.extensions.split()
        self.shape = candidate.kernels
        if self.shape == "auto":
            self.shape = "cpu" if device.type & cl.device_type.CPU else "gpu"
        self.half = candidate.half if candidate.dtype == "fp16" else None
        if self.half == "auto":
            self.half = "native" if errors.HALF_EXTENSION in extensions else "storage"
        self._largest_group = min(device.max_work_group_size, device.max_work_item_sizes[0])
        self.lanes = 1 if self.shape == "cpu" else 1 << min(_GPU_LANES, self._largest_group).bit_length() - 1
        self.flags: dict[str, Setting] = {
            "kernels": self.shape,
            "half": self.half,
            "fast_math": candidate.fast_math,
        }
        self._bfloat = candidate.dtype == "bf16"
        self._options = ["-cl-std=CL1.2", "-w", *["-cl-fast-relaxed-math"] * candidate.fast_math]
        self._kernels: dict[str, cl.Kernel] = {}
        self._homes: dict[str, cl.Program] = {}

    def build(self) -> None:
        """The source holds its own definitions, so that a saved copy builds by itself."""
        number = f"HALF_{self.half.upper()}" if self.half else "BFLOAT" if self._bfloat else "FLOAT"
        head = f"// Options: {' '.join(self._options)}\n#define LANES {self.lanes}\n#define {number}\n"
        parts = (
            "common",
            f"product_{self.shape}",
            "elementwise",
            "groups",
            "recurrence",
            "sampler",
            "ceilings",
        )
        self._text = "\n".join([head, *map(kernel_source, parts)])
        self._program = self._built(self._text)

    def extend(self, sources: Mapping[str, str]) -> None:
        """Builds more kernels, by name, that may call ours."""
        if new := {name: source for name, source in sources.items() if name not in self._homes}:
            self._homes |= dict.fromkeys(new, self._built("\n".join([self._text, *new.values()])))

    def _built(self, text: str) -> cl.Program:
        program = cl.Program(self.queue.context, text)
        try:
            return program.build(self._options)
        except cl.Error as error:
            extensions = self.queue.device.extensions.split()
            raise errors.build_failure(
                str(error), self._source_of(program), extensions, self.half == "native"
            ) from error

    @property
    def source(self) -> str:
        return self._source_of(self._program)

    @staticmethod
    def _source_of(program: cl.Program) -> str:
        """As the driver got it."""
        return str(program.get_info(cl.program_info.SOURCE))

    def for_elements(self, name: str, width: int, positions: int, *arguments: Argument) -> Launch:
        """One work-item for each element."""
        return self._rounded_up(name, width, positions, _ITEMS, arguments)

    def for_groups(self, name: str, groups: int, *arguments: Argument) -> Launch:
        """One work-group for each sum."""
        return Launch(self._kernel(name, arguments), (groups * self.lanes,), (self.lanes,), arguments)

    def for_product(self, rows: int, positions: int, *arguments: Argument) -> Launch:
        if self.shape == "gpu":
            return self.for_groups("product", rows * positions, *arguments)
        return self._rounded_up("product", -(-rows // _CPU_PRODUCT_ROWS), 1, _CPU_PRODUCT_ITEMS, arguments)

    def all_of(self, name: str, chain: Sequence[Launch]) -> Launch:
        """For a kernel that takes the arguments of these launches, one after another."""
        if len(chain) == 1:
            return chain[0]
        arguments = [each for launch in chain for each in launch.given]
        return self._rounded_up(name, max(each.grid[0] for each in chain), 1, chain[0].group[0], arguments)

    def run(self, *launches: Launch) -> None:
        queue = self.queue
        for launch in launches:
            launch.kernel(queue, launch.grid, launch.group, *launch.arguments)

    def _rounded_up(
        self, name: str, width: int, height: int, group: int, arguments: Sequence[Argument]
    ) -> Launch:
        kernel = self._kernel(name, arguments)
        most: Any = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self.queue.device)
        group = min(group, most, self._largest_group)
        return Launch(kernel, (-(-width // group) * group, height), (group, 1), arguments)

    def _kernel(self, name: str, arguments: Sequence[Argument]) -> cl.Kernel:
        if name not in self._kernels:
            self._kernels[name] = kernel = cl.Kernel(self._homes.get(name, self._program), name)
            types = {Buffer: None, bool: np.int32, int: np.int32, float: np.float32}
            kernel.set_scalar_arg_dtypes([types[type(each)] for each in arguments])
        return self._kernels[name]
