"""Records the input and output of each module of an unmodified MLX model."""

import contextlib
import copy
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from harness.backends.mlx.arrays import is_float, read_back
from reference import Floats

INPUT = ".input"


class Seen(NamedTuple):
    module: str
    suffix: str
    """`INPUT`, or empty for the output."""
    array: Any
    """The model's own object, which `x += y` may later point at other values."""
    values: Any


@contextlib.contextmanager
def recording(model: Any) -> Iterator[list[Seen]]:
    """MLX has no hooks, so each class's `__call__` is wrapped. Nothing is evaluated, and no op is added."""
    modules = [(path, module) for path, module in model.named_modules() if path and callable(module)]
    paths = {id(module): path for path, module in modules}
    seen: list[Seen] = []

    def note(path: str, suffix: str, value: Any) -> None:
        array = next(_floats_in(value), None)
        seen.append(Seen(path, suffix, array, copy.copy(array)))

    def wrapped(kind: type, call: Callable[..., Any]) -> Callable[..., Any]:
        def recorded_call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            # A subclass that calls its parent's method is still one call.
            if type(module) is not kind or (path := paths.get(id(module))) is None:
                return call(module, *args, **kwargs)
            note(path, INPUT, args)
            note(path, "", result := call(module, *args, **kwargs))
            return result

        return recorded_call

    calls = {type(module): type(module).__call__ for _, module in modules}
    with contextlib.ExitStack() as stack:
        for kind, call in calls.items():
            stack.enter_context(mock.patch.object(kind, "__call__", wrapped(kind, call)))
        yield seen


def _floats_in(value: Any) -> Iterator[Any]:
    if is_float(value):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _floats_in(item)


def module_rows(seen: list[Seen], tokens: int) -> dict[str, Floats]:
    """A row for each token, in the order of computation. An input that is already there is left out."""
    calls = Counter(x.module for x in seen if x.suffix == INPUT)
    rows: dict[str, Floats] = {}
    latest: dict[int, Floats] = {}
    for module, suffix, array, values in seen:
        if calls[module] > 1 or array is None or (axis := _token_axis(values.shape, tokens)) is None:
            continue
        try:
            part = np.moveaxis(read_back(values), axis, 0).reshape(tokens, -1)
        except (ValueError, RuntimeError) as error:
            if "[eval]" not in str(error):
                raise
            continue  # The module ran inside `mx.compile`, where an array has no values.
        earlier = latest.get(id(array))
        if not suffix or earlier is None or not np.array_equal(earlier, part, equal_nan=True):
            rows[module + suffix] = latest[id(array)] = part
    return rows


def _token_axis(shape: tuple[int, ...], tokens: int) -> int | None:
    """Experts get their tokens sorted, as (rows, 1, width). That is not taken for a token axis."""
    if len(shape) == 2:
        return 0 if shape[0] == tokens else None
    axes = [axis for axis, size in enumerate(shape[:3]) if axis and size == tokens]
    return axes[0] if axes and shape[0] == 1 and (tokens == 1 or shape.count(tokens) == 1) else None
