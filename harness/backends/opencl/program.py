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
"""The size of a work-group whose items are independent. It is fixed, since PoCL recompiles for a new size."""
_CPU_MATMUL_ROWS, _CPU_MATMUL_ITEMS = 4, 32
_SHARED_FILES = ("elementwise", "groups", "recurrence", "sampler", "ceilings")


def kernel_source(name: str) -> str:
    return (resources.files(__package__) / "kernels" / f"{name}.cl").read_text(encoding="utf-8")


def _source_of(program: cl.Program) -> str:
    """The source as the driver received it, with any planted fault."""
    return str(program.get_info(cl.program_info.SOURCE))


@dataclass(frozen=True)
class Launch:
    kernel: cl.Kernel
    grid: tuple[int, ...]
    group: tuple[int, ...]
    arguments: Sequence[Argument]

    @property
    def name(self) -> str:
        return self.kernel.function_name

    @property
    def buffers(self) -> list[Buffer]:
        """The output comes first."""
        return [value for value in self.arguments if isinstance(value, Buffer)]

    @cached_property
    def cl_arguments(self) -> tuple[Any, ...]:
        return tuple(value.inner if isinstance(value, Buffer) else value for value in self.arguments)


class Program:
    def __init__(self, queue: cl.CommandQueue, candidate: Candidate) -> None:
        self.queue = queue
        device = queue.device
        self._extensions = device.extensions.split()
        self.shape = candidate.kernels
        if self.shape == "auto":
            self.shape = "cpu" if device.type & cl.device_type.CPU else "gpu"
        self.half = candidate.half if candidate.dtype == "fp16" else None
        if self.half == "auto":
            self.half = "native" if errors.HALF_EXTENSION in self._extensions else "storage"
        self._largest_group = min(device.max_work_group_size, device.max_work_item_sizes[0])
        self.lanes = 1 if self.shape == "cpu" else 1 << min(_GPU_LANES, self._largest_group).bit_length() - 1
        self.flags: dict[str, Setting] = {"kernels": self.shape, "half": self.half}
        self.flags["fast_math"] = candidate.fast_math
        self._number_type = "BFLOAT" if candidate.dtype == "bf16" else "FLOAT"
        if self.half:
            self._number_type = f"HALF_{self.half.upper()}"
        self._options = ["-cl-std=CL1.2", "-w"]
        if candidate.fast_math:
            self._options.append("-cl-fast-relaxed-math")
        self._kernels: dict[str, cl.Kernel] = {}
        self._extra_programs: dict[str, cl.Program] = {}

    def build(self) -> None:
        """The macros are defined in the source, not by build options, so that a saved copy builds alone."""
        macros = f"#define LANES {self.lanes}\n#define {self._number_type}\n"
        files = map(kernel_source, ("common", f"product_{self.shape}", *_SHARED_FILES))
        self._text = "\n".join([f"// Options: {' '.join(self._options)}\n{macros}", *files])
        self._program = self._built(self._text)

    def extend(self, sources: Mapping[str, str]) -> None:
        """Builds more kernels, by name, which may call the main program's kernels."""
        if new := {name: source for name, source in sources.items() if name not in self._extra_programs}:
            self._extra_programs |= dict.fromkeys(new, self._built("\n".join([self._text, *new.values()])))

    def _built(self, text: str) -> cl.Program:
        program = cl.Program(self.queue.context, text)
        try:
            return program.build(self._options)
        except cl.Error as error:
            log, native_half = str(error), self.half == "native"
            raise errors.build_failure(log, _source_of(program), self._extensions, native_half) from error

    @property
    def source(self) -> str:
        return _source_of(self._program)

    def for_elements(self, name: str, width: int, positions: int, *arguments: Argument) -> Launch:
        """One work-item for each element."""
        return self._padded(name, width, positions, _ITEMS, arguments)

    def for_groups(self, name: str, groups: int, *arguments: Argument) -> Launch:
        """One work-group for each sum."""
        return Launch(self._kernel(name, arguments), (groups * self.lanes,), (self.lanes,), arguments)

    def for_matmul(self, rows: int, positions: int, *arguments: Argument) -> Launch:
        if self.shape == "gpu":
            return self.for_groups("product", rows * positions, *arguments)
        return self._padded("product", -(-rows // _CPU_MATMUL_ROWS), 1, _CPU_MATMUL_ITEMS, arguments)

    def for_chain(self, name: str, chain: Sequence[Launch]) -> Launch:
        """The kernel `name` takes the arguments of these launches, one after another."""
        if len(chain) == 1:
            return chain[0]
        arguments = [value for launch in chain for value in launch.arguments]
        width = max(launch.grid[0] for launch in chain)
        return self._padded(name, width, 1, chain[0].group[0], arguments)

    def run(self, *launches: Launch) -> None:
        queue = self.queue
        for launch in launches:
            launch.kernel(queue, launch.grid, launch.group, *launch.cl_arguments)

    def _padded(
        self, name: str, width: int, height: int, group: int, arguments: Sequence[Argument]
    ) -> Launch:
        kernel = self._kernel(name, arguments)
        most: Any = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self.queue.device)
        group = min(group, most, self._largest_group)
        return Launch(kernel, (-(-width // group) * group, height), (group, 1), arguments)

    def _kernel(self, name: str, arguments: Sequence[Argument]) -> cl.Kernel:
        if name not in self._kernels:
            self._kernels[name] = kernel = cl.Kernel(self._extra_programs.get(name, self._program), name)
            types = {Buffer: None, bool: np.int32, int: np.int32, float: np.float32}
            kernel.set_scalar_arg_dtypes([types[type(value)] for value in arguments])
        return self._kernels[name]
