"""Faults in OpenCL kernels. Each one edits the source, by exact text, just before the driver compiles it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import pyopencl as cl

from reference import Model


def _editing(*edits: tuple[str, str]) -> Callable[..., contextlib.AbstractContextManager[Any]]:
    """Applies the first edit that matches. The CPU and GPU kernels may need different edits."""
    create = cl.Program

    def edited(context: cl.Context, source: str) -> cl.Program:
        if "void product(" not in source:
            return create(context, source)
        for old, new in edits:
            if old in source:
                return create(context, source.replace(old, new))
        raise KeyError(f"The kernel source contains none of {[old for old, _ in edits]}")

    return lambda model, site: mock.patch.object(cl, "Program", edited)


no_tail_guard = _editing(("    if (i >= n) return;\n", "\n"))
dropped_tail = _editing(
    ("for (; j < n; j++)", "for (; j < 0; j++)"),
    ("j < n; j += LANES) sum", "j < n / LANES * LANES; j += LANES) sum"),
)
no_row_guard = _editing(("if (row + q * quarter < rows) store", "store"))
unwritten_tail = _editing(("    if (i >= n) return;\n", "    if (i >= n / 64 * 64) return;\n"))
state_ignores_head = _editing(("*row = state + c * size;", "*row = state + c % size * size;"))
missing_barrier = _editing(("shared[0]; \\\n        barrier(CLK_LOCAL_MEM_FENCE);", "shared[0];"))
skipped_reduction_level = _editing(("apart > 0; apart /= 2", "apart > 1; apart /= 2"))
_AS_BFLOAT = "as_float16(convert_uint16(vload16(0, (IN ushort *)(p))) << 16)"
_WRONG_LOAD = f"#ifndef FLOAT\n#undef load16\n#define load16(p) {_AS_BFLOAT}\n#endif\n"
half_read_as_bfloat = _editing(("__kernel void product(", f"{_WRONG_LOAD}__kernel void product("))


@contextlib.contextmanager
def no_half_extension(model: Model | None, site: str | None) -> Iterator[None]:
    """Makes a device that has cl_khr_fp16 behave like one without it."""
    refusal = "#if defined(HALF_NATIVE) && defined(cl_khr_fp16)\n#error half is not allowed\n#endif\n"
    refuse_half = _editing(("\n#define loadf", f"\n{refusal}#define loadf"))
    with refuse_half(model, site), mock.patch.object(cl.Device, "extensions", ""):
        yield
