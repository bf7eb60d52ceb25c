"""Compares a result with its exact value, and says what is wrong in a way that a script can check."""

import math

import torch
from torch import Tensor

from harness.numerics import OWN_ERROR_LIMIT
from harness.ops.verdicts import OpError, ScriptCheck

_SHOWN = 4
DTYPE_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16", torch.float64: "fp64"}


def dtype_name(dtype: torch.dtype) -> str:
    return DTYPE_NAMES.get(dtype) or str(dtype).removeprefix("torch.")


def own_errors(got: Tensor, exact: Tensor, allowed: Tensor | float, strict: bool = True) -> Tensor:
    """Unless `strict`, where NaN and infinity spread to is left open, as it depends on the order of sums."""
    if not got.is_floating_point():
        return torch.where(got == exact, 0.0, torch.inf)
    wide, exact = got.double(), exact.double()
    ratios = (wide - exact).abs_().div_(allowed)
    if not ratios.numel() or ratios.max() <= OWN_ERROR_LIMIT:
        return ratios
    same = (wide == exact) | (wide.isnan() & exact.isnan())
    room = OWN_ERROR_LIMIT * torch.as_tensor(allowed).nan_to_num(0.0, 0.0)
    overflowed = (wide == exact.sign() * torch.inf) & (exact.abs() + room > torch.finfo(got.dtype).max)
    open_ended = exact.isfinite() & wide.isfinite() & ~torch.as_tensor(allowed).isfinite()
    excused = same | overflowed | open_ended
    if not strict:
        excused |= exact.isnan() | (
            exact.isinf() & wide.isnan() & bool(exact.isnan().any() | (exact == torch.inf).any())
        )
    return ratios.nan_to_num_(torch.inf, torch.inf).masked_fill_(excused, 0)


def is_right(ratios: Tensor) -> bool:
    return not ratios.numel() or bool(ratios.max() <= OWN_ERROR_LIMIT)


def wrong_values(got: Tensor, exact: Tensor, allowed: Tensor | float, ratios: Tensor, source: str) -> OpError:
    """`source` is the expression for `got` in a script."""
    flat = ratios.reshape(-1)
    count = int((flat > OWN_ERROR_LIMIT).sum())
    worst = flat.topk(min(_SHOWN, count)).indices
    observed, expected = got.reshape(-1)[worst].tolist(), exact.reshape(-1)[worst].tolist()
    if got.is_floating_point():  # A right backend overflows where the exact value does not fit.
        expected = [
            math.copysign(math.inf, x) if abs(x) > torch.finfo(got.dtype).max else x for x in expected
        ]
    room = torch.as_tensor(allowed).expand(ratios.shape).reshape(-1)[worst].nan_to_num(0.0, 0.0)
    # One tolerance serves the script, so elements that would slip under it are left out.
    tolerance = OWN_ERROR_LIMIT * float(room[0])
    kept = [n for n in range(len(worst)) if room[n] <= room[0]]
    indices = [int(worst[n]) for n in kept]
    evidence = ScriptCheck(f"host({source}).ravel()[{indices}]", tuple(expected[n] for n in kept), tolerance)

    own = float(flat[worst[0]])
    shown = [f"{each[0]:.9g}" if got.is_floating_point() else str(each[0]) for each in (observed, expected)]
    detail = f"{count:,} of {flat.numel():,} elements are off; "
    detail += f"element {indices[0]} is {shown[0]} and should be {shown[1]}."
    if got.is_floating_point() and not got.reshape(-1)[flat > OWN_ERROR_LIMIT].isfinite().any():
        return OpError("not_finite", f"gave NaN or infinity where it should not. {detail}", None, evidence)
    if own == torch.inf:
        return OpError("wrong_values", f"gave wrong values. {detail}", None, evidence)
    text = f"is off by {own:,.0f} × what {dtype_name(got.dtype)} rounding allows. {detail}"
    return OpError("wrong_values", text, own, evidence)
