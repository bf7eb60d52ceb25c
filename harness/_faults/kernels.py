"""Faults in OpenCL kernels. Each is an edit to the source, made on its way to the driver's compiler."""

import contextlib
from collections.abc import Callable
from typing import Any
from unittest import mock

import pyopencl as cl

from reference._model import Model


def _editing(
    *edits: tuple[str, str],
) -> Callable[[Model, str | None], contextlib.AbstractContextManager[Any]]:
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
