"""MLX's elementwise functions and operators. Each has the tolerance of the same op in ATen."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from harness import numerics
from harness.mlx_ops.calls import Part
from harness.ops import HostTensor
from harness.ops.references import REFERENCES, Reference

_NAMES = ("self", "other", "third")


def _operands(*given: Any) -> dict[str, Any]:
    """As in MLX, a Python number takes the dtype of the float arrays beside it."""
    formats = [x.format for x in given if isinstance(x, HostTensor) and x.format]
    dtype = max(formats, key=lambda dtype: dtype.size, default=None)

    def converted(x: Any) -> Any:
        if isinstance(x, HostTensor):
            return x if x.format else HostTensor(x.raw.astype(np.int64), "int64")
        if dtype is None or dtype.size > 4 or x is None:
            return x
        rounded = float(numerics.round_to(dtype, np.array([x], np.float64))[0])
        return rounded if abs(rounded) <= dtype.largest else rounded * math.inf

    return dict(zip(_NAMES, map(converted, given), strict=False))


def _like(aten: str, formula: Callable[..., Any] | None = None) -> Callable[..., Part]:
    reference: Reference = replace(REFERENCES[aten], formula=formula or REFERENCES[aten].formula)
    return lambda *args, **kwargs: Part(reference, _operands(*args, *kwargs.values()))


def _clip(a: HostTensor, a_min: Any, a_max: Any) -> Part:
    bounds = (-math.inf if a_min is None else a_min, math.inf if a_max is None else a_max)
    return _like("clamp", np.clip)(a, *bounds)


def _invert(a: HostTensor) -> Part:
    return _like("logical_not", np.logical_not if a.dtype == "bool" else np.invert)(a)


_COMPARISONS = "equal not_equal less less_equal greater greater_equal logical_and logical_or logical_not"
_EXACT = (
    f"{_COMPARISONS} bitwise_and bitwise_or bitwise_xor left_shift right_shift floor ceil sign isnan isinf"
)

OPS: dict[str, Callable[..., Part]] = {
    **{
        name: _like(name)
        for name in ["add", "exp", "tanh", "sigmoid", "sqrt", "abs", "maximum", "minimum", "where"]
    },
    **{
        name: _like(name, getattr(np, name))
        for name in ["sin", "cos", "log", "log2", "log10", "log1p", "expm1", "tan"]
    },
    **{name: _like("eq", getattr(np, name)) for name in _EXACT.split()},
    "subtract": _like("sub"),
    "multiply": _like("mul"),
    "divide": _like("div"),
    "negative": _like("neg"),
    "square": _like("mul", np.square),
    "power": _like("pow", np.power),
    "rsqrt": _like("rsqrt", lambda x: 1 / np.sqrt(x)),
    "reciprocal": _like("reciprocal", lambda x: 1 / x),
    "erf": _like("erf", np.vectorize(math.erf, otypes=[float])),
    "logaddexp": _like("softplus", np.logaddexp),
    "floor_divide": _like("floor_divide", np.floor_divide),
    "remainder": _like("fmod", np.remainder),
    "clip": _clip,
    "bitwise_invert": _invert,
}
