"""Elementwise ops. The ops that RWKV uses have the same tolerances as its steps."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from harness import numerics
from harness.core import Format
from harness.numerics import OWN_ERROR_LIMIT, A, Rounding, thresholds
from harness.ops.recorded import Arguments, HostTensor, Key, Values
from harness.ops.references import errors
from harness.ops.references.base import Error, Exemption, Reference, Sample, Tile, each, each_axis
from reference import Op, ops

_DIVISION_ULPS = 2.5
"""The error that OpenCL allows in a division, as does Metal under fast-math."""


def _real_only(formula: Callable[..., Any]) -> Callable[..., Any]:
    """Limits a formula to fp64 and int64. Torch replays other dtypes, for which NumPy has other rules."""

    def checked(*args: Any) -> Any:
        kinds = {np.asarray(x).dtype for x in args if isinstance(x, (np.ndarray, complex))}
        if not kinds <= {np.dtype(np.float64), np.dtype(np.int64)}:
            raise NotImplementedError
        return formula(*args)

    return checked


def _rounded(formula: Callable[..., Any], error: Error, sample: str, gain: float = 1e-6) -> Reference:
    """A reference for an op that may first round constants and wider operands to the result's dtype."""

    def whole_error(r: Rounding, tile: Tile, key: Key) -> Any:
        if tile.y(key).dtype.kind == "c":
            return errors.measured(r, tile, key)

        def size(name: str, x: Any, dtype: Format | None) -> float:
            if isinstance(x, np.ndarray):
                return r.u * (not dtype or dtype.digits > r.out.digits)
            return r.u * errors.is_inexact(x, r.out)

        if all(x.format and x.format.digits < r.out.digits for x in tile.operands()) and tile.operands():
            return errors.measured(r, tile, key)  # Torch computes in their dtype, and copies to `out`.
        draws = thresholds.ROUNDING_DRAWS[1]
        return error(r, tile, key) + (errors.noise(tile, key, size, draws, r.u) if r.thorough else 0)

    return replace(
        DEFAULT,
        formula=_real_only(formula),
        error=whole_error,
        lower_bound=errors.nothing,
        sample=Sample(sample, gain),
    )


def _select_elements(args: Arguments, shape: tuple[int, ...], index: tuple[Values, ...]) -> Arguments | None:
    if len(index[0]) * 4 > math.prod(shape):
        return None
    tensors = {name: x for name, x in args.items() if isinstance(x, HostTensor) and x.size > 1}
    return args | {name: x.holding(np.broadcast_to(x.raw, shape)[index]) for name, x in tensors.items()}


DEFAULT = Reference(cuts=each_axis, elementwise=True, elements=_select_elements)


def _rwkv_step(op: Op, sample: str) -> Reference:
    def error(r: Rounding, tile: Tile, key: Key) -> Values:
        return numerics.step_error(r, op, tile.y(key), *tile.args.values())

    return _rounded(op, error, sample, 1e-5)


def _add_error(roundings: float, is_reversed: bool = False) -> Error:
    """The error of `self + term`, where the term is rounded this many times before it is added."""

    def error(r: Rounding, tile: Tile, key: Key) -> Any:
        first, *others = tile.args.values()
        first = others[0] if is_reversed else first
        is_plain = roundings == 1 and list(others[1:]) in ([], [1])
        return 0.0 if is_plain else roundings * (r.u * np.abs(tile.y(key) - first) + r.floor)

    return error


def _division_error(r: Rounding, tile: Tile, key: Key) -> Values:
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
    """The error of `pow`. A kernel may multiply several times, or compute exp(exponent · log x)."""
    size = np.abs(tile.y(key))
    return size * (r.u + numerics.exp_error(np.log(np.maximum(size, r.floor))))


def _lerp_error(r: Rounding, tile: Tile, key: Key) -> Values:
    return numerics.step_error(r, ops.lerp, tile.y(key), *map(np.asarray, tile.args.values()))


def _cancelling(size: Callable[[Tile], Any], sample: str, *exemptions: Exemption) -> Reference:
    """A reference whose kernel may subtract numbers near 1, in fp32. That error is multiplied by `size`."""

    def error(usual: Error, r: Rounding, tile: Tile, key: Key) -> Values:
        return usual(r, tile, key) + thresholds.EXP_ULPS * A * np.abs(size(tile) * 1.0)

    whole, quick = (functools.partial(error, x) for x in (errors.measured, errors.measured_lower_bound))
    return replace(
        DEFAULT, error=whole, lower_bound=quick, sample=Sample(sample, 1e-5), exemptions=exemptions
    )


def _takes_either_branch(r: Rounding, tile: Tile, key: Key, got: Values) -> Values:
    def branch(value: float) -> Values:
        replaced = tile.with_inputs(
            lambda name, x: np.where(np.isnan(x), value, x) if "grad" not in name else x
        )
        return np.isclose(got, replaced.y(key), OWN_ERROR_LIMIT * r.u, r.floor)

    inputs = [x for name, x in tile.args.items() if isinstance(x, np.ndarray) and "grad" not in name]
    at_nan = functools.reduce(np.logical_or, map(np.isnan, inputs))
    grad = next(iter(tile.args.values()))  # Its name differs between ops.
    is_plain = np.isnan(got) | (got == 0) | (got == grad)
    return at_nan & (is_plain | branch(-1e9) | branch(1e-3) | branch(1e9))


GRADIENT_AT_NAN = Exemption(_takes_either_branch, "right")
"""Allows either slope at a NaN input. Comparisons with NaN are false, so the slope depends on the kernel."""


def _both_not_finite(r: Rounding, tile: Tile, key: Key, got: Values) -> Values:
    return ~np.isfinite(got) & ~(np.abs(tile.y(key)) <= r.out.largest) & ~(got * tile.y(key) < 0)


_INFINITE_STEP = Exemption(_both_not_finite, "right")
"""Allows infinity or NaN where a formula of several steps meets an infinity, since their order decides."""


def _integer_overflowed(r: Rounding, tile: Tile, key: Key, got: Values) -> Values:
    """Marks inf / inf and 0 * inf, where an integer operand became infinite when it was converted to fp16."""
    integers = [x for x in tile.pieces[0].values() if isinstance(x, HostTensor) and "int" in x.dtype]
    too_large = np.array(False)
    for x in integers:
        too_large = too_large | (np.abs(x.wide()) > r.out.largest)
    if not too_large.any():
        return too_large
    return too_large & np.isnan(got) & np.isnan(np.asarray(tile.with_rounded_inputs()[key]))


_LARGE_INTEGER = Exemption(_integer_overflowed, "overflow")


def _is_at_the_upper_bound(r: Rounding, tile: Tile, key: Key, got: Values) -> Values:
    eps, y = tile.args["eps"] or 0, tile.y(key)
    is_near = np.isinf(got) if eps <= r.u else np.abs(got - y) <= OWN_ERROR_LIMIT * r.u / eps
    return (eps > 0) & (1 - tile.args["self"] <= eps + r.u) & is_near


_ROUNDED_BOUND = Exemption(
    _is_at_the_upper_bound,
    "cheaper_arithmetic",
    "The dtype is the cause: it rounds 1 - eps. Use a larger eps.",
)


def _off_the_cpu(tile: Tile) -> bool:
    """Whether a function may have an absolute error, as CUDA's and Metal's fast ones do, or `1 - erf`."""
    return tile.whole.kernels != "cpu"


def _polynomial_growth(tile: Tile) -> Any:
    """The growth of errors in a polynomial of degree n. Each of n steps adds one, which grows later."""
    return np.square(tile.args["n"])


def _glu_error(r: Rounding, tile: Tile, key: Key) -> Values:
    """The default error, plus that of a gate that underflows before it is multiplied."""
    values = np.split(tile.args["self"], 2, tile.args["dim"])[0]
    return errors.measured(r, tile, key) + r.floor * np.abs(values)


def _glu_backward_error(r: Rounding, tile: Tile, key: Key) -> Values:
    """The default error, plus that of rounding the gate to the dtype before it is subtracted from 1."""
    values, grad = np.split(tile.args["self"], 2, tile.args["dim"])[0], np.abs(tile.args["grad_output"])
    gate_errors = np.concatenate([r.floor * grad, r.u * np.abs(values) * grad], tile.args["dim"])
    return errors.measured(r, tile, key) + gate_errors


def _exact(sample: str, formula: Callable[..., Any] | None = None) -> Reference:
    return Reference(
        formula,
        cuts=each_axis,
        sample=Sample(sample, 1e-6),
        exact=True,
        elementwise=True,
        rounds_constants=True,
    )


_POLYNOMIALS = [
    *(f"{shifted}chebyshev_polynomial_{kind}" for shifted in ("", "shifted_") for kind in "tuvw"),
    *["hermite_polynomial_h", "hermite_polynomial_he", "laguerre_polynomial_l", "legendre_polynomial_p"],
]

REFERENCES = {
    "add": replace(
        _rounded(
            lambda a, b, alpha=1: a + (b if alpha == 1 else alpha * b),
            _add_error(1),
            "randn(40) + randn(40)",
        ),
        adds_masks=True,
    ),
    "sub": _rounded(
        lambda a, b, alpha=1: a - (b if alpha == 1 else alpha * b), _add_error(1), "randn(40) - randn(40)"
    ),
    "rsub": _rounded(
        lambda a, b, alpha=1: b - (a if alpha == 1 else alpha * a),
        _add_error(1, is_reversed=True),
        "torch.rsub(randn(45), randn(45), alpha=-3.125)",
    ),
    "addcmul": _rounded(
        lambda x, a, b, value=1: x + value * a * b, _add_error(2), "torch.addcmul(*randn(3, 40))"
    ),
    "addcdiv": _rounded(
        lambda x, a, b, value=1: x + value * np.true_divide(a, b),
        _add_error(3),
        "torch.addcdiv(*randn(3, 40))",
    ),
    "mul": replace(
        _rounded(np.multiply, errors.nothing, "randn(40) * randn(40)"), exemptions=[_LARGE_INTEGER]
    ),
    "div": replace(_rounded(_divide, _division_error, "randn(40) / randn(40)"), exemptions=[_LARGE_INTEGER]),
    "sqrt": _rounded(np.sqrt, _division_error, "rand(40).sqrt()"),
    "pow": _rounded(_power, _power_error, "rand(40) ** 1.7", 1e-5),
    "lerp": replace(
        _rounded(ops.lerp, _lerp_error, "randn(40).lerp(randn(40), 0.25)"), exemptions=[_INFINITE_STEP]
    ),
    "abs": _rounded(np.abs, errors.nothing, "randn(40).abs()"),
    "exp": _rwkv_step(ops.exp, "randn(40).exp()"),
    "tanh": _rwkv_step(ops.tanh, "randn(40).tanh()"),
    "sigmoid": _rwkv_step(ops.sigmoid, "randn(40).sigmoid()"),
    "silu": _rwkv_step(ops.silu, "F.silu(randn(40))"),
    **each(
        "gelu mish hardswish",
        _cancelling(lambda tile: tile.args["self"], "F.gelu(randn(40))", _INFINITE_STEP),
    ),
    **each(
        "erf hardsigmoid igamma igammac special_airy_ai",
        _cancelling(lambda tile: 1.0, "torch.erf(randn(40))"),
    ),
    **each("softplus elu celu", _cancelling(_off_the_cpu, "F.softplus(randn(40))")),
    **each(
        "sin cos log log2 log10 erfc",
        replace(_cancelling(_off_the_cpu, "randn(40).sin()"), reads_exactly=True),
    ),
    **each(
        "tan log1p expm1 exp2 sinh cosh asin acos atan asinh acosh atanh erfinv lgamma rsqrt reciprocal fmod",
        replace(DEFAULT, sample=Sample("randn(40).expm1()", 1e-5), reads_exactly=True),
    ),
    # The CPU sums its series in the dtype.
    "polygamma": replace(DEFAULT, sample=Sample("rand(40).polygamma(2)", 1e-5), narrow="steps"),
    "logit": replace(
        DEFAULT, sample=Sample("rand(40).logit(1e-3)", 1e-5), exemptions=[_ROUNDED_BOUND], narrow="steps"
    ),
    **each(
        "silu_backward mish_backward softplus_backward elu_backward hardswish_backward",
        _cancelling(lambda tile: tile.args["grad_output"], "F.silu(randn(40))", GRADIENT_AT_NAN),
    ),
    **dict.fromkeys(
        (f"special_{name}" for name in _POLYNOMIALS),
        _cancelling(
            _polynomial_growth, "torch.special.legendre_polynomial_p(torch.randn(40), 3)", _INFINITE_STEP
        ),
    ),
    "gelu_backward": _cancelling(
        lambda tile: tile.args["grad_output"] * np.maximum(1, np.abs(tile.args["self"])), "F.gelu(randn(40))"
    ),
    "neg": _exact("-randn(40)", _real_only(np.negative)),
    "relu": _exact("randn(40).relu()", _real_only(lambda x: np.maximum(x, 0))),
    **each("maximum clamp_min", _exact("randn(40).maximum(randn(40))", _real_only(np.maximum))),
    **each("minimum clamp_max", _exact("randn(40).minimum(randn(40))", _real_only(np.minimum))),
    "gt": _exact("randn(40) > 0.1", _real_only(np.greater)),
    "ge": _exact("randn(40) >= 0.1", _real_only(np.greater_equal)),
    "where": _exact("torch.where(ids(2, 40) > 0, randn(40), randn(40))", np.where),
    "masked_fill": _exact(
        "randn(40).masked_fill(ids(2, 40) > 0, 0.1)", lambda x, mask, value: np.where(mask, value, x)
    ),
    **each(
        """lt le eq ne fmax fmin clamp hardtanh threshold floor
        ceil trunc sign signbit copysign isnan isinf isposinf isneginf logical_and logical_or
        logical_xor logical_not heaviside nan_to_num hardshrink conj_physical _conj_physical""",
        _exact("randn(40).clamp(-0.3, 0.7)"),
    ),
    **each(
        "hardtanh_backward threshold_backward hardshrink_backward softshrink_backward",
        replace(_exact("randn(40).relu()"), exemptions=[GRADIENT_AT_NAN]),
    ),
    **each("leaky_relu floor_divide", replace(DEFAULT, sample=Sample("F.leaky_relu(randn(40))", 1e-5))),
    **each(
        "leaky_relu_backward hardsigmoid_backward",
        replace(DEFAULT, sample=Sample("F.leaky_relu(randn(40))", 1e-5), exemptions=[GRADIENT_AT_NAN]),
    ),
    "logit_backward": replace(
        DEFAULT,
        sample=Sample("rand(40).logit()", 1e-5),
        exemptions=[GRADIENT_AT_NAN, _ROUNDED_BOUND],
        narrow="steps",
    ),
    "glu": Reference(error=_glu_error, sample=Sample("F.glu(randn(4, 10))", 1e-5)),
    "glu_backward": Reference(error=_glu_backward_error, sample=Sample("F.glu(randn(4, 10))", 1e-5)),
    "nextafter": Reference(
        error=lambda r, tile, key: r.u * np.abs(tile.y(key)),
        cuts=each_axis,
        sample=Sample("torch.randn(40).nextafter(torch.randn(40))", 1e-6),
    ),
    "log_sigmoid_forward": replace(
        DEFAULT,
        sample=Sample("F.logsigmoid(randn(40))", 1e-5),
        ignored={1: "It is the kernel's workspace. The reference of the gradient does not read it."},
    ),
    "log_sigmoid_backward": replace(
        _cancelling(lambda tile: tile.args["grad_output"], "F.logsigmoid(randn(40))"),
        formula=lambda grad, x: grad * ops.sigmoid(-x),
        prepare=lambda call: replace(call, args={name: call.args[name] for name in ("grad_output", "self")}),
    ),
}
