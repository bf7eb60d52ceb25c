"""Lets `torch.jit.trace` record the program's ops as it does without watching, and none of the check's."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from harness.capture.host import switched_off

_C: Any = torch._C
_NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
_WRAPPER_MODULES = ("harness.", "torch._compile", "torch._dynamo.eval_frame", "torch._ops")
"""The modules whose frames lie between the program's call of an op and this file."""

tracing_state = _C._get_tracing_state
"""Returns the running trace. A dispatch mode sees one only in ops traced as inner ops, such as conv2d."""


@contextlib.contextmanager
def tracing(state: Any) -> Iterator[None]:
    """Inside `__torch_dispatch__`, records the block's ops in the trace `state`, or in no trace if None."""
    before, was_excluded = tracing_state(), _C._dispatch_tls_is_dispatch_key_excluded("Tracer")
    _C._dispatch_tls_set_dispatch_key_excluded("Tracer", False)
    _C._set_tracing_state(state)
    try:
        yield
    finally:
        _C._set_tracing_state(before)
        _C._dispatch_tls_set_dispatch_key_excluded("Tracer", was_excluded)


def as_if_from_program(func: Any) -> Callable[..., Any]:
    """Wraps `func` so that the tracer reads names, the file and the line from the program's frame."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_WRAPPER_MODULES):
        frame = frame.f_back
    code = compile("__call()", frame.f_code.co_filename, "eval")
    code = code.replace(co_name=frame.f_code.co_name, co_firstlineno=frame.f_lineno)

    def call(*args: Any, **kwargs: Any) -> Any:
        return eval(code, {"__call": functools.partial(func._op, *args, **kwargs)}, frame.f_locals)

    return call


def with_constants_as_tensors(positions: tuple[int, ...], args: Any) -> Any:
    """Turns numbers back into tensors. A mode gets the 2 of `x * 2` as a number, which most ops refuse."""
    for place in positions:
        if place < len(args) and (dtype := _NUMBER_DTYPES.get(type(args[place]))):
            with switched_off("TorchDispatch"):
                args = (
                    *args[:place],
                    torch.tensor(args[place], dtype=dtype, device="cpu"),
                    *args[place + 1 :],
                )
    return args
