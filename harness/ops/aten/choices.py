"""Checks ops that have more than one correct result: those that may choose among ties, and random ops."""

import math

import torch
from torch import Tensor

from harness.core import counted
from harness.numerics import DRAW_ALARM_RATE
from harness.ops.aten.compare import is_correct, mismatch, own_errors
from harness.ops.aten.replay import OpReplay
from harness.ops.aten.tolerances import roundoff
from harness.ops.verdicts import NotChecked, OpError, ScriptCheck

_NO_TOLERANCE = 1e-300


def _differs(got: Tensor, exact: Tensor, source: str) -> OpError | None:
    ratios = own_errors(got, exact, _NO_TOLERANCE)
    if is_correct(ratios):
        return None
    return mismatch(got, exact, 0.0, ratios.masked_fill(ratios > 0, torch.inf), source)


def _impossible(bad: Tensor, action: str, source: str) -> OpError | None:
    """`bad` marks the impossible elements, and `source` is a script's expression for it."""
    if not (count := int(bad.sum())):
        return None
    detail = f"It {action} ({count:,} of {counted(bad.numel(), 'result')})."
    return OpError("impossible_result", detail, ScriptCheck(f"({source}).sum()", (0,)))


def _out_of_range(ids: Tensor, size: int, source: str) -> OpError | None:
    bad = (ids < 0) | (ids >= size)
    action = f"returned the index {int(ids[bad][0])} for an axis of size {size:,}" if bad.any() else ""
    return _impossible(bad, action, f"(host({source}) < 0) | (host({source}) >= {size})")


def judge_selection(replay: OpReplay, got: list[Tensor]) -> OpError | None:
    """Values must be exact. An index is correct if it points at the expected value."""
    x, named, exact = replay.args[0], replay.named, replay.exact()
    only_indices = replay.name.startswith("arg")
    if not only_indices:
        values, expected = got[0], exact[0]
        if named.get("sorted") is False:
            values, expected = values.sort(named["dim"]).values, expected.sort(named["dim"]).values
        if wrong := _differs(values, expected, "result[0]" if len(got) > 1 else "result"):
            return wrong
    if (len(got) == 1 and not only_indices) or not x.dim():
        return None
    if x.is_floating_point() and x.isnan().any():
        if only_indices:
            raise NotChecked("its input contains NaN")
        return None

    source, axis = "result" if only_indices else "result[1]", named.get("dim")
    if "pool" in replay.name:  # Its indices are flat indices into each plane.
        axes = int(replay.name.partition("pool")[2][0])
        x, got = x.flatten(-axes), [y.flatten(-axes) for y in got]
        axis = named["dim"] = -1
    if axis is None:
        x, axis = x.reshape(-1), 0
    if wrong := _out_of_range(got[-1], x.shape[axis], source):
        return wrong
    ids, exact_ids = (y if y.dim() == x.dim() else y.unsqueeze(axis) for y in (got[-1], exact[-1]))
    if named.get("dim") is None:
        ids, exact_ids = ids.reshape(1), exact_ids.reshape(1)
    expected = x.gather(axis, exact_ids) if only_indices else got[0].reshape(ids.shape)
    picked = f"x0.cpu().reshape{tuple(x.shape)}.gather({axis}, {source}.cpu().reshape{tuple(ids.shape)})"
    if replay.name in ("sort", "topk"):
        twice = f"np.diff(np.sort(host({source}), {axis}), axis={axis}) == 0"
        if wrong := _impossible(ids.sort(axis).values.diff(dim=axis) == 0, "returned an index twice", twice):
            return wrong
    return _differs(x.gather(axis, ids), expected, picked)


def judge_draw(replay: OpReplay, y: Tensor) -> OpError | None:
    """Checks range and support. The op is not run again, so the program's random stream does not change."""
    name, named = replay.name.removesuffix("_like"), replay.named
    if name == "multinomial":
        return _multinomial(replay, y)
    if name == "randperm":
        source = "np.sort(host(result)) != np.arange(len(result))"
        return _impossible(y.sort().values != torch.arange(len(y)), "did not return a permutation", source)
    if name == "bernoulli":
        p, p_source = named.get("p"), "host(x1)"
        if p is None:
            p, p_source = replay.args[0], "host(x0)"
        elif not isinstance(p, Tensor):
            p_source = str(p)
        possible = ((y == 0) & (p < 1)) | ((y == 1) & (p > 0))
        source = f"~(((host(result) == 0) & ({p_source} < 1)) | ((host(result) == 1) & ({p_source} > 0)))"
        return _impossible(~possible, "drew a value of probability zero", source)
    if name == "native_dropout":
        x = replay.args[0].double()
        kept = x / (1 - named["p"]) if named["train"] is not False and named["p"] < 1 else x
        bad = (y != 0) & ((y - kept).abs() > 4 * roundoff(y.dtype) * kept.abs() + torch.finfo(y.dtype).tiny)
        return OpError("impossible_result", "A value was neither dropped nor scaled.") if bad.any() else None
    if name == "randint" or (name == "random" and named.get("to") is not None):
        low, high = named.get("low", named.get("from", 0)), named.get("high", named.get("to", 0)) - 1
    elif name in ("rand", "uniform"):
        low, high = named.get("from", 0.0), named.get("to", 1.0)
    elif name in ("randn", "normal", "exponential") and all(x.isfinite().all() for x in replay.read[1:]):
        high = torch.finfo(y.dtype).max
        low = 0 if name == "exponential" else -high
    else:
        raise NotChecked("the range of its random values is not known")
    if y.is_floating_point():  # The bounds are rounded too.
        low, high = torch.tensor([low, high], dtype=torch.float64).to(y.dtype).tolist()
    source = f"~((host(result) >= {low}) & (host(result) <= {high}))"
    return _impossible(~((y >= low) & (y <= high)), f"drew a value outside {low:g} to {high:g}", source)


def _multinomial(replay: OpReplay, ids: Tensor) -> OpError | None:
    weights, replacement = replay.args[0], replay.named["replacement"]
    if wrong := _out_of_range(ids, weights.shape[-1], "result"):
        return wrong
    # After all tokens of positive weight are drawn, the remaining draws must have weight zero.
    if not replacement and ids.shape[-1] > 1 and ((weights > 0).sum(-1) < ids.shape[-1]).any():
        raise NotChecked("it draws more tokens than have a probability above zero")
    drawn, source = weights.gather(-1, ids), "host(x0.cpu().gather(-1, result.cpu()))"
    wrong = _impossible(drawn <= 0, "picked a token of probability zero", f"{source} <= 0")
    if wrong or (not replacement and (ids.shape[-1] > 1 or ids.numel() < 100)):
        return wrong

    # By Hoeffding's inequality, the mean probability of the drawn tokens is near its expectation.
    shares = weights.double() / weights.double().sum(-1, keepdim=True)
    mean, expected = float(shares.gather(-1, ids).mean()), float(shares.square().sum(-1).mean())
    sampling_error = math.sqrt(math.log(2 / DRAW_ALARM_RATE) / (2 * max(1, ids.numel())))
    limit = float(shares.max()) * (sampling_error + 8 * roundoff(weights.dtype))
    if not abs(mean - expected) > limit:
        return None
    detail = f"Its {ids.numel():,} draws have a mean probability of {mean:.4g} (expected {expected:.4g})."
    observed = f"({source} / host(x0).sum(-1, keepdims=True)).mean()"
    return OpError("biased_draws", detail, ScriptCheck(observed, (expected,), limit))
