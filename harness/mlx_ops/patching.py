"""Replaces MLX's Python functions, methods and operators, since MLX has no hook for its primitives."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple
from unittest import mock

from harness.mlx_ops.calls import FUSED

_BINARY = {
    **{"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "matmul": "matmul"},
    **{"floordiv": "floor_divide", "mod": "remainder", "pow": "power"},
    **{"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor"},
    **{"lshift": "left_shift", "rshift": "right_shift"},
}
_OPERATORS = {
    **{f"__{form}{name}__": op for name, op in _BINARY.items() for form in ("", "r", "i")},
    **{"__eq__": "equal", "__ne__": "not_equal", "__lt__": "less", "__le__": "less_equal"},
    **{"__gt__": "greater", "__ge__": "greater_equal", "__neg__": "negative", "__abs__": "abs"},
    **{"__invert__": "bitwise_invert", "__getitem__": "array.__getitem__"},
    "__setitem__": "array.__setitem__",
}
_REFLECTED = {f"__r{name}__" for name in _BINARY}


class Invocation(NamedTuple):
    """What a handler gets before the arguments."""

    op: str
    run: Callable[..., Any]
    """Takes the arguments, and calls what was replaced."""
    is_method: bool = False


@contextlib.contextmanager
def intercepting(handler: Callable[..., Any], ops: Collection[str] | None = None) -> Iterator[None]:
    """Calls `handler(invocation, *args, **kwargs)` in place of these ops, or of all.

    An operator's arguments come in its function's order. Those of `FUSED` start with the compiled function.
    """
    import mlx.core as mx

    def replacement(op: str, name: str, original: Any, is_method: bool) -> Any:
        if isinstance(original, property):
            return property(replacement(op, name, original.fget, False))
        if name in _REFLECTED:
            return lambda b, a: handler(Invocation(op, lambda a, b: original(b, a)), a, b)
        return lambda *args, **kwargs: handler(Invocation(op, original, is_method), *args, **kwargs)

    places: list[tuple[Any, str, str]] = [
        (owner, name, f"{prefix}.{name}")
        for owner, prefix in (
            (mx, "mx"),
            (mx.fast, "mx.fast"),
            (mx.linalg, "mx.linalg"),
            (mx.random, "mx.random"),
        )
        for name, value in vars(owner).items()
        if callable(value) and not isinstance(value, type) and not name.startswith("_") and name != "compile"
    ]
    methods = {name: name for name in vars(mx.array) if name[0] != "_" and callable(getattr(mx, name, None))}
    methods = {name: op for name, op in methods.items() if callable(vars(mx.array)[name])}
    places += [
        (mx.array, name, f"mx.{op}") for name, op in (methods | _OPERATORS | {"T": "transpose"}).items()
    ]
    places.append((type(mx.compile(lambda: None)), "__call__", FUSED))
    with contextlib.ExitStack() as stack:
        for owner, name, op in places:
            if name in vars(owner) and (ops is None or op in ops):
                new = replacement(op, name, vars(owner)[name], owner is mx.array and name in methods)
                stack.enter_context(mock.patch.object(owner, name, new))
        yield
