"""The tolerance for each element of an op's result.

It never depends on the backend's result. It comes from fp64 replays on squared, absolute or perturbed inputs.
"""

import math

import torch
from torch import Tensor

from harness.numerics import EXP_ULPS, TRUNCATING_ADDS, A
from harness.ops.aten.replay import OpReplay

_DRAWS = 4
_ROUNDED_ONCE = ("mul", "div", "neg", "abs", "relu", "maximum", "minimum", "clamp", "clamp_min", "clamp_max")
NEAR_ZERO_IS_ABSOLUTE = frozenset(
    """gelu silu mish softplus elu sigmoid tanh erf erfc hardswish hardsigmoid
    sin cos log log2 log1p expm1""".split()  # noqa: SIM905
)
"""A kernel may compute these with a sum or a difference that cancels."""


def roundoff(dtype: torch.dtype) -> float:
    """fp64 gets fp32's roundoff, because the replay is only fp64 itself."""
    return max(A, torch.finfo(dtype).eps / 2)


def stored(exact: Tensor, dtype: torch.dtype) -> Tensor:
    """The error of storing a result in the dtype. Subnormal results may be flushed to zero."""
    return exact.abs().mul_(roundoff(dtype)).add_(torch.finfo(dtype).tiny / 4)


def row_rms(values: Tensor) -> Tensor:
    squares = values.nan_to_num(0.0, 0.0, 0.0).square()
    return (squares.mean(-1, keepdim=True) if values.dim() else squares).sqrt()


def terms(replay: OpReplay, exact: Tensor) -> int:
    """How many numbers go into one element of the result."""
    first, last = replay.args[0], replay.args[-1]
    if "convolution" in replay.name:
        weight = replay.args[1]
        return weight.numel() // weight.shape[int(replay.named["transposed"])]
    if replay.kind == "matmul":
        has_bias = replay.name.startswith(("add", "badd")) and last.dim()
        return int((replay.args[-2] if has_bias else first).shape[-1])
    if replay.name == "cumsum":
        return int(first.shape[replay.args[1]]) if first.dim() else 1
    return max(4, first.numel() // max(1, exact.numel()))


def quick_tolerance(replay: OpReplay, exact: Tensor, dtype: torch.dtype) -> Tensor:
    """Needs no further replay. A result within it is correct. Any other is checked against `tolerance`."""
    allowed = stored(exact, dtype)
    if replay.kind == "matmul":
        allowed += A * math.sqrt(terms(replay, exact)) * row_rms(exact) / 2
    elif replay.kind == "composite":
        allowed += roundoff(dtype) * row_rms(exact) / 2
    return allowed


def tolerance(replay: OpReplay, exact: Tensor, dtype: torch.dtype, operand_error: float = 0.0) -> Tensor:
    """`operand_error` is the relative error allowed in a matmul's operands, such as that of TF32."""
    kind = replay.kind
    u = max(map(roundoff, [dtype, *(operand.dtype for operand in replay.read if operand.dim())]))
    allowed = quick_tolerance(replay, exact, dtype)
    if kind == "matmul":
        allowed += _matmul(replay, exact, u, operand_error)
    elif kind == "sum" or (kind == "moves" and any(map(replay.named.get, ("accumulate", "reduce")))):
        # Only a plain reduction is sure to accumulate in fp32.
        per_add = A if replay.name in ("sum", "mean") else u
        allowed += per_add * math.sqrt(terms(replay, exact)) * replay.exact(torch.abs, abs, floats=True)[0]
    elif kind == "pointwise":
        allowed += _pointwise(replay, exact, u)
    elif kind == "composite":
        allowed += _composite(replay, exact, max(u, operand_error))
    if "upsample" in replay.name and kind != "moves":  # Its coordinates are rounded too.
        allowed += u * max(*exact.shape[2:], *replay.args[0].shape[2:]) * replay.args[0].abs().max()
    if dtype == torch.float16 and kind != "moves" and any(map(_has_subnormals, replay.read)):
        allowed += (replay.exact(_flushed, floats=True)[0] - exact).abs()
    return allowed


def _has_subnormals(x: Tensor) -> bool:
    return x.dtype == torch.float16 and bool(((x != 0) & (x.abs() < 2**-14)).any())


def _flushed(x: Tensor) -> Tensor:
    return x.masked_fill(x.abs() < 2**-14, 0)


def _matmul(replay: OpReplay, exact: Tensor, u: float, operand_error: float) -> Tensor:
    n = terms(replay, exact)
    spread = replay.exact(torch.square, lambda scalar: scalar**2)[0].abs().sqrt()
    relative = operand_error + A * (math.sqrt(n) + (n / TRUNCATING_ADDS if u > A or operand_error else 0))
    error = relative * (spread + exact.abs())
    if len(replay.read) > 2:  # The matmul may be rounded before the bias is added.
        error += u * spread
    if "convolution" in replay.name:  # Winograd and FFT kernels spread their error over a tile.
        error += (2 * relative + u) * spread.amax(tuple(range(2, spread.dim())), keepdim=True)
    return error


def _pointwise(replay: OpReplay, exact: Tensor, u: float) -> Tensor:
    """Each operand and constant may be off by one rounding, up or down. That also covers discontinuities."""
    error = exact.abs() * (u + EXP_ULPS * A)
    if replay.name in _ROUNDED_ONCE and not replay.kwargs.get("rounding_mode"):
        return error
    several_operands = replay.name in ("add", "sub", "rsub", "exp") and len(replay.read) > 1
    step = 2 * A if several_operands and "alpha" not in replay.kwargs else u + A

    def perturbed(which: int, factor: float) -> Tensor:
        numbers = iter(range(len(replay.operands)))
        changed = replay.exact(
            lambda x: x * factor if next(numbers) == which else x,
            lambda x: x * factor if which < 0 else x,
            floats=True,
        )
        return (changed[0] - exact).abs()

    for which in range(-1, len(replay.read)):
        error += torch.fmax(perturbed(which, 1 + step), perturbed(which, 1 - step))
    if replay.name in NEAR_ZERO_IS_ABSOLUTE:
        gated = replay.name in ("gelu", "silu", "mish", "hardswish")
        error += (u if replay.name == "gelu" else A) * (replay.args[0].abs().double() if gated else 1.0)
    return error


def _composite(replay: OpReplay, exact: Tensor, u: float) -> Tensor:
    """Norms, softmax and attention may round every intermediate. Perturbed operands imitate that."""
    longest = max((x.shape[-1] for x in replay.read if x.dim()), default=1)
    if replay.read:
        outputs = len(exact) if "group" in replay.name else exact.numel()
        longest = max(longest, replay.read[0].numel() // max(1, outputs))
    step = u + A * math.sqrt(longest)
    generator = torch.Generator().manual_seed(0)

    def perturb(x: Tensor) -> Tensor:
        return x * torch.empty(x.shape, dtype=x.dtype).uniform_(1 - step, 1 + step, generator=generator)

    draws = [(replay.exact(perturb, floats=True)[0] - exact).abs() for _ in range(_DRAWS)]
    error = torch.stack(draws).amax(0)
    if "softmax" not in replay.name:
        error = torch.fmax(error, row_rms(error))
    if not replay.read:  # arange and linspace may compute their values by adding up steps.
        return error + step * exact.abs().max()
    return error + step * (exact.abs() + (1 if "log" in replay.name else 0))
