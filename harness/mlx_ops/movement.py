"""MLX's ops that only make, copy, select or rearrange values. NumPy has the same ones."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from harness.mlx_ops.calls import Named, Part, mapped, tensors_in
from harness.ops import HostTensor, NotChecked, Values
from harness.ops.references import Reference, each_axis

_COPY = Reference(lambda x: x, cuts=each_axis, exact=True, elementwise=True)

VIEWS = frozenset(f"mx.{name}" for name in ("transpose", "swapaxes", "moveaxis", "view"))
"""They compute nothing, and are applied to whole weights. So they are not checked on their own."""


def _selecting(formula: Callable[..., Any]) -> Callable[..., Iterator[Part]]:
    """For an op whose values all come from its first argument, which may be too large to convert."""

    def parts(a: HostTensor, *args: Any, **kwargs: Any) -> Iterator[Part]:
        args, kwargs = mapped(lambda x: x.raw if isinstance(x, HostTensor) else x, (args, kwargs))
        try:
            y = formula(a.raw, *args, **kwargs)
        except IndexError as error:  # MLX does not check an array's indices, and promises nothing then.
            raise NotChecked("invalid_call") from error
        for number, values in enumerate(y if isinstance(y, list) else [y]):
            yield Part(_COPY, {"x": a.holding(np.asarray(values))}, result=number)

    return parts


def _making(formula: Callable[..., Any]) -> Callable[..., Part]:
    """For an op that takes values from several arguments. A dtype is left out: the result shows it."""

    def part(*args: Any, dtype: Any = None, **kwargs: Any) -> Part:
        has_floats = any(x.format for x in tensors_in((args, kwargs)))
        given = [x for x in args if not isinstance(x, Named)]
        given, kwargs = mapped(lambda x: x.wide() if isinstance(x, HostTensor) else x, (given, kwargs))
        y = np.asarray(formula(*given, **kwargs))
        return Part(
            _COPY, {"x": HostTensor(y, "fp32" if has_floats or y.dtype.kind == "f" else str(y.dtype))}
        )

    return part


def _joined(numbers: tuple[Any, ...]) -> Any:
    """A method takes a shape either as one argument or as several."""
    return numbers[0] if len(numbers) == 1 else numbers


def _flatten(a: Values, start_axis: int = 0, end_axis: int = -1) -> Values:
    return a.reshape(*a.shape[:start_axis], -1, *a.shape[end_axis:][1:])


def _unflatten(a: Values, axis: int, shape: tuple[int, ...]) -> Values:
    return a.reshape(*a.shape[:axis], *shape, *a.shape[axis:][1:])


def _take_along_axis(a: Values, indices: Values, axis: int | None = -1) -> Values:
    return np.take_along_axis(a, indices, axis)


def _set_item(a: Values, index: Any, value: Any) -> Values:
    y = a.copy()
    y[index] = value
    return y


def _put_along_axis(a: Values, indices: Values, values: Values, axis: int | None = None) -> Values:
    np.put_along_axis(y := a.copy(), indices, values, axis)
    return y


def _arange(*args: Any, **kwargs: Any) -> Values:
    if (y := np.arange(*args, **kwargs)).size and (y != np.round(y)).any():
        raise NotChecked("unspecified")  # MLX's kernels round fractional steps in different ways.
    return y


_SAME_IN_NUMPY = "swapaxes moveaxis squeeze expand_dims broadcast_to repeat tile roll take split tril triu"

OPS: dict[str, Callable[..., Any]] = {
    **{name: _selecting(getattr(np, name)) for name in _SAME_IN_NUMPY.split()},
    **dict.fromkeys(("astype", "contiguous", "stop_gradient"), _selecting(lambda a, *args, **kwargs: a)),
    "array.__getitem__": _selecting(lambda a, index: a[index]),
    "reshape": _selecting(lambda a, *sizes, shape=None: a.reshape(_joined(sizes) if sizes else shape)),
    "transpose": _selecting(lambda a, *order, axes=None: a.transpose(_joined(order) if order else axes)),
    "flatten": _selecting(_flatten),
    "unflatten": _selecting(_unflatten),
    "take_along_axis": _selecting(_take_along_axis),
    **{
        name: _making(getattr(np, name))
        for name in ["concatenate", "stack", "pad", "zeros_like", "ones_like"]
    },
    "zeros": _making(lambda shape: np.zeros(shape)),
    "ones": _making(lambda shape: np.ones(shape)),
    "full": _making(lambda shape, vals: np.broadcast_to(vals, shape)),
    "arange": _making(_arange),
    "array.__setitem__": _making(_set_item),
    "put_along_axis": _making(_put_along_axis),
}
