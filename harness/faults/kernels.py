"""Faults in OpenCL kernels. Each is an edit to the source, made on its way to the driver's compiler."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import pyopencl as cl

from reference import Model


def _editing(
    *edits: tuple[str, str],
) -> Callable[[Model | None, str | None], contextlib.AbstractContextManager[Any]]:
    """The edits are alternatives, one for each kernel shape."""
    create = cl.Program

    def edited(context: cl.Context, source: str) -> cl.Program:
        if "void product(" not in source:
            return create(context, source)
        for old, new in edits:
            if old in source:
                return create(context, source.replace(old, new))
        raise KeyError(f"The kernels hold none of {[old for old, _ in edits]}")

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
half_read_as_bfloat = _editing(
    (
        "__kernel void product(",
        f"#ifndef FLOAT\n#undef load16\n#define load16(p) {_AS_BFLOAT}\n#endif\n__kernel void product(",
    )
)


@contextlib.contextmanager
def no_half_extension(model: Model | None, site: str | None) -> Iterator[None]:
    """A device that does have the extension is made to refuse half as the others do."""
    refusal = "#if defined(HALF_NATIVE) && defined(cl_khr_fp16)\n#error half is not allowed\n#endif\n"
    with (
        _editing(("\n#define loadf", f"\n{refusal}#define loadf"))(model, site),
        mock.patch.object(cl.Device, "extensions", ""),
    ):
        yield
