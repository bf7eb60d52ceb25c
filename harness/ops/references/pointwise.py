"""Elementwise ops. Those that RWKV uses have the tolerances of its steps."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from harness import numerics
from harness.core import Format
from harness.numerics import A, Rounding, thresholds
from harness.ops.recorded import Arguments, HostTensor, Key, Values
from harness.ops.references import errors
from harness.ops.references.base import Error, Reference, Selection, Tile, each, each_axis
from reference import Op, ops

_DIVISION_ULPS = 2.5
"""OpenCL's limit, and Metal's under fast-math."""


def _of_reals(formula: Callable[..., Any]) -> Callable[..., Any]:
    """Torch replays the dtypes for which NumPy's rules differ from its own."""

    def checked(*args: Any) -> Any:
        kinds = {np.asarray(x).dtype for x in args if isinstance(x, (np.ndarray, complex))}
        if not kinds <= {np.dtype(np.float64), np.dtype(np.int64)}:
            raise NotImplementedError
        return formula(*args)

    return checked


def _rounded(formula: Callable[..., Any], error: Error) -> Reference:
    """Constants, and operands of a wider dtype, may be rounded to the result's dtype first."""

    def whole_error(r: Rounding, tile: Tile, key: Key) -> Any:
        if tile.y(key).dtype.kind == "c":
            return errors.measured(r, tile, key)

        def size(name: str, x: Any, dtype: Format | None) -> float:
            if isinstance(x, np.ndarray):
                return r.u * (not dtype or dtype.digits > r.out.digits)
            return r.u * errors.is_inexact(x, r.out)

        if all(x.format and x.format.digits < r.out.digits for x in tile.operands()) and tile.operands():
            return errors.measured(r, tile, key)  # It is computed in their dtype, and then copied to `out`.
        draws = thresholds.ROUNDING_DRAWS[1]
        return error(r, tile, key) + (errors.noise(tile, key, size, draws, r.u) if r.serial else 0)

    return Reference(
        _of_reals(formula), whole_error, errors.nothing, each_axis, elementwise=True, elements=_elements
    )


def _elements(args: Arguments, shape: tuple[int, ...], index: tuple[Values, ...]) -> Selection | None:
    if args.get("rounding_mode") or len(index[0]) * 4 > math.prod(shape):
        return None
    tensors = {name: x for name, x in args.items() if isinstance(x, HostTensor) and x.shape}
    return Selection(
        args | {name: x.holding(np.broadcast_to(x.raw, shape)[index]) for name, x in tensors.items()}
    )


def _as_step(op: Op) -> Reference:
    def error(r: Rounding, tile: Tile, key: Key) -> Values:
        return numerics.step_error(r, op, tile.y(key), *tile.args.values())

    return _rounded(op, error)


def _added_term(roundings: float) -> Error:
    """For `self + term`, where the term is rounded before it is added."""

    def error(r: Rounding, tile: Tile, key: Key) -> Any:
        first, *others = tile.args.values()
        is_plain = tile.whole.op in ("add", "sub") and list(others[1:]) in ([], [1])
        return 0.0 if is_plain else roundings * (r.u * np.abs(tile.y(key) - first) + r.floor)

    return error


def _division(r: Rounding, tile: Tile, key: Key) -> Values:
    if tile.whole.args.get("rounding_mode"):
        # The quotient may be rounded to the dtype first, and so reach the next integer.
        quotient = np.true_divide(tile.args["self"], tile.args["other"])
        return errors.measured(r, tile, key) + (
            np.abs(quotient - np.round(quotient)) < r.u * np.abs(quotient)
        )
    return _DIVISION_ULPS * A * np.abs(tile.y(key))


def _divide(a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode:
        raise NotImplementedError
    return np.true_divide(a, b)


def _power(x: Any, exponent: Any) -> Any:
    if isinstance(exponent, np.ndarray) or exponent != 2:
        raise NotImplementedError
    return x * x


def _power_error(r: Rounding, tile: Tile, key: Key) -> Values:
    """A kernel may multiply several times, or compute exp(exponent · log x)."""
    size = np.abs(tile.y(key))
    return size * (r.u + numerics.exp_error(np.log(np.maximum(size, r.floor))))


def _lerp_error(r: Rounding, tile: Tile, key: Key) -> Values:
    return numerics.step_error(r, ops.lerp, tile.y(key), *map(np.asarray, tile.args.values()))


def _cancelling(scale: str | None) -> Reference:
    """In a tail, a kernel may subtract numbers near 1. That error is relative to `scale`, or to 1."""

    def error(usual: Error, r: Rounding, tile: Tile, key: Key) -> Values:
        size = np.abs(tile.args[scale]) if scale else 1.0
        if tile.whole.op == "gelu_backward":  # It multiplies that difference by its input.
            size = size * np.maximum(1, np.abs(tile.args["self"]))
        return usual(r, tile, key) + thresholds.EXP_ULPS * A * size

    whole, quick = (functools.partial(error, x) for x in (errors.measured, errors.measured_lower_bound))
    return Reference(error=whole, lower_bound=quick, cuts=each_axis, elementwise=True)


def _glu_backward_error(r: Rounding, tile: Tile, key: Key) -> Values:
    """The gate is rounded to the dtype before it is subtracted from 1."""
    values = np.split(tile.args["self"], 2, tile.args["dim"])[0]
    gate_error = r.u * np.abs(values * tile.args["grad_output"])
    return errors.measured(r, tile, key) + np.concatenate([0 * gate_error, gate_error], tile.args["dim"])


def _exact(formula: Callable[..., Any] | None = None) -> Reference:
    return Reference(formula, cuts=each_axis, exact=True, elementwise=True)


REFERENCES = {
    "add": _rounded(lambda a, b, alpha=1: a + (b if alpha == 1 else alpha * b), _added_term(1)),
    "sub": _rounded(lambda a, b, alpha=1: a - (b if alpha == 1 else alpha * b), _added_term(1)),
    "addcmul": _rounded(lambda x, a, b, value=1: x + value * a * b, _added_term(2)),
    "addcdiv": _rounded(lambda x, a, b, value=1: x + value * np.true_divide(a, b), _added_term(3)),
    "mul": _rounded(np.multiply, errors.nothing),
    "div": _rounded(_divide, _division),
    "sqrt": _rounded(np.sqrt, _division),
    "pow": _rounded(_power, _power_error),
    "lerp": _rounded(ops.lerp, _lerp_error),
    "exp": _as_step(ops.exp),
    "tanh": _as_step(ops.tanh),
    "sigmoid": _as_step(ops.sigmoid),
    "silu": _as_step(ops.silu),
    **each("gelu mish hardswish", _cancelling("self")),
    **each("softplus elu celu erfc sin cos log log2 log10 log1p expm1 hardsigmoid", _cancelling(None)),
    **each(
        "gelu_backward silu_backward mish_backward softplus_backward elu_backward hardswish_backward",
        _cancelling("grad_output"),
    ),
    "neg": _exact(_of_reals(np.negative)),
    "abs": _rounded(np.abs, errors.nothing),
    "relu": _exact(_of_reals(lambda x: np.maximum(x, 0))),
    **each("maximum clamp_min", _exact(_of_reals(np.maximum))),
    **each("minimum clamp_max", _exact(_of_reals(np.minimum))),
    "gt": _exact(_of_reals(np.greater)),
    "ge": _exact(_of_reals(np.greater_equal)),
    "where": _exact(np.where),
    "masked_fill": _exact(lambda x, mask, value: np.where(mask, value, x)),
    **each(
        """lt le eq ne fmax fmin clamp hardtanh hardtanh_backward threshold threshold_backward floor
        ceil trunc sign signbit copysign isnan isinf isposinf isneginf logical_and logical_or
        logical_xor logical_not heaviside nan_to_num hardshrink hardshrink_backward softshrink_backward
        conj_physical _conj_physical""",
        _exact(),
    ),
    **each(
        "leaky_relu leaky_relu_backward floor_divide hardsigmoid_backward",
        Reference(cuts=each_axis, elementwise=True),
    ),
    **each("igamma igammac", _cancelling(None)),
    "glu_backward": Reference(error=_glu_backward_error),
    "nextafter": Reference(error=lambda r, tile, key: r.u * np.abs(tile.y(key)), cuts=each_axis),
    "log_sigmoid_forward": Reference(cuts=each_axis, elementwise=True, ignored=(1,)),
}
