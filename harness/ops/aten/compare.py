"""Compares a result with its exact value, and describes a mismatch in a way that a script can check."""

import math

import torch
from torch import Tensor

from harness.core import describe_wrong_values
from harness.numerics import OWN_ERROR_LIMIT
from harness.ops.verdicts import OpError, ScriptCheck, common_gain

_ELEMENTS_IN_SCRIPT = 4


def own_errors(got: Tensor, exact: Tensor, allowed: Tensor | float, strict: bool = True) -> Tensor:
    """If not `strict`, NaN and infinity may spread differently, since that depends on the order of sums."""
    if not got.is_floating_point():
        return torch.where(got == exact, 0.0, torch.inf)
    wide, exact = got.double(), exact.double()
    ratios = (wide - exact).abs_().div_(allowed)
    if is_correct(ratios):
        return ratios
    same = (wide == exact) | (wide.isnan() & exact.isnan())
    limit = OWN_ERROR_LIMIT * torch.as_tensor(allowed).nan_to_num(0.0, 0.0)
    overflowed = (wide == exact.sign() * torch.inf) & (exact.abs() + limit > torch.finfo(got.dtype).max)
    unbounded = exact.isfinite() & wide.isfinite() & ~torch.as_tensor(allowed).isfinite()
    accepted = same | overflowed | unbounded
    if not strict:
        nan_can_spread = bool(exact.isnan().any() | (exact == torch.inf).any())
        accepted |= exact.isnan() | (exact.isinf() & wide.isnan() & nan_can_spread)
    return ratios.nan_to_num_(torch.inf, torch.inf).masked_fill_(accepted, 0)


def is_correct(ratios: Tensor) -> bool:
    return not ratios.numel() or bool(ratios.max() <= OWN_ERROR_LIMIT)


def mismatch(
    got: Tensor, exact: Tensor, allowed: Tensor | float, ratios: Tensor, source: str
) -> OpError | None:
    """None if the own errors in `ratios` are small enough. `source` is a script's expression for `got`."""
    if is_correct(ratios):
        return None
    limits = OWN_ERROR_LIMIT * torch.as_tensor(allowed).nan_to_num(0.0, 0.0).expand(ratios.shape).reshape(-1)
    got, exact, ratios = got.reshape(-1), exact.reshape(-1), ratios.reshape(-1)
    wrong = ratios > OWN_ERROR_LIMIT
    count = int(wrong.sum())
    worst, *others = ratios.topk(min(_ELEMENTS_IN_SCRIPT, count)).indices.tolist()
    # The script uses one tolerance, so it leaves out elements that need a larger one.
    indices = [worst, *(index for index in others if limits[index] <= limits[worst])]
    expected, gain = exact[indices].tolist(), None
    if got.is_floating_point():
        largest = torch.finfo(got.dtype).max  # A correct backend overflows above this.
        expected = [math.copysign(math.inf, x) if abs(x) > largest else x for x in expected]
        gain = common_gain(got[wrong].double(), exact[wrong].double(), limits[wrong])
    check = ScriptCheck(f"host({source}).ravel()[{indices}]", tuple(expected), float(limits[worst]))

    values = describe_wrong_values(count, len(got), expected[0], got[worst].item(), gain)
    detail, own_error = f"{values} The worst is at flat index {worst}.", float(ratios[worst])
    if got.is_floating_point() and not got[wrong].isfinite().any():
        return OpError("not_finite", detail, check)
    return OpError("wrong_values", detail, check, own_error if own_error < math.inf else None)
