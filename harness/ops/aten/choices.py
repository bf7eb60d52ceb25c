"""Judges ops that have more than one right answer: those that select among ties, and those that draw."""

import math

import torch
from torch import Tensor

from harness.numerics import DRAW_ALARM_RATE
from harness.ops.aten.compare import is_right, own_errors, wrong_values
from harness.ops.aten.replay import OpReplay
from harness.ops.aten.tolerances import roundoff
from harness.ops.verdicts import NotChecked, OpError, ScriptCheck

_EXACT = 1e-300


def _differs(got: Tensor, exact: Tensor, source: str) -> OpError | None:
    ratios = own_errors(got, exact, _EXACT)
    if is_right(ratios):
        return None
    return wrong_values(got, exact, 0.0, ratios.masked_fill(ratios > 0, torch.inf), source)


def _impossible(bad: Tensor, text: str, source: str) -> OpError | None:
    """`source` is the expression for `bad` in a script, which expects none."""
    if not (count := int(bad.sum())):
        return None
    return OpError(
        "impossible_result",
        f"{text} ({count:,} of {bad.numel():,}).",
        None,
        ScriptCheck(f"({source}).sum()", (0,)),
    )


def _outside(ids: Tensor, size: int, source: str) -> OpError | None:
    bad = (ids < 0) | (ids >= size)
    text = f"gave the index {int(ids[bad][0])}, for a size of {size:,}" if bad.any() else ""
    return _impossible(bad, text, f"(host({source}) < 0) | (host({source}) >= {size})")


def judge_selection(replay: OpReplay, got: list[Tensor]) -> OpError | None:
    """Values must be exact. An index is right if it points at the right value."""
    x, named, exact = replay.args[0], replay.named, replay.exact()
    only_indices = replay.name.startswith("arg")
    if not only_indices:
        unordered = named.get("sorted") is False
        values, expected = (
            each[0].sort(named["dim"]).values if unordered else each[0] for each in (got, exact)
        )
        if wrong := _differs(values, expected, "result[0]" if len(got) > 1 else "result"):
            return wrong
    if (len(got) == 1 and not only_indices) or not x.dim():
        return None
    if x.is_floating_point() and x.isnan().any():
        if only_indices:
            raise NotChecked("its input holds NaN")
        return None

    source, axis = "result" if only_indices else "result[1]", named.get("dim")
    if "pool" in replay.name:  # Its indices count through each plane.
        axes = int(replay.name.partition("pool")[2][0])
        x, got = x.flatten(-axes), [each.flatten(-axes) for each in got]
        axis = named["dim"] = -1
    if axis is None:
        x, axis = x.reshape(-1), 0
    if wrong := _outside(got[-1], x.shape[axis], source):
        return wrong
    ids, best = (each if each.dim() == x.dim() else each.unsqueeze(axis) for each in (got[-1], exact[-1]))
    if named.get("dim") is None:
        ids, best = ids.reshape(1), best.reshape(1)
    pointed, expected = (
        x.gather(axis, ids),
        x.gather(axis, best) if only_indices else got[0].reshape(ids.shape),
    )
    picked = f"x0.cpu().reshape{tuple(x.shape)}.gather({axis}, {source}.cpu().reshape{tuple(ids.shape)})"
    if replay.name in ("sort", "topk"):
        twice = f"np.diff(np.sort(host({source}), {axis}), axis={axis}) == 0"
        if wrong := _impossible(ids.sort(axis).values.diff(dim=axis) == 0, "gave an index twice", twice):
            return wrong
    return _differs(pointed, expected, picked)


def judge_draw(replay: OpReplay, got: list[Tensor]) -> OpError | None:
    """By range and support. The replay draws nothing, so the program's random stream is left alone."""
    name, named, y = replay.name.removesuffix("_like"), replay.named, got[0]
    if name == "multinomial":
        return _multinomial(replay, y)
    if name == "randperm":
        source = "np.sort(host(result)) != np.arange(len(result))"
        return _impossible(y.sort().values != torch.arange(len(y)), "is no permutation", source)
    if name == "bernoulli":
        by_tensor = isinstance(named.get("p"), Tensor)
        chance = named["p"] if named.get("p") is not None else replay.args[0]
        written = "host(x1)" if by_tensor else "host(x0)" if isinstance(chance, Tensor) else chance
        source = f"~(((host(result) == 0) & ({written} < 1)) | ((host(result) == 1) & ({written} > 0)))"
        return _impossible(
            ~(((y == 0) & (chance < 1)) | ((y == 1) & (chance > 0))), "drew what has no chance", source
        )
    if name == "native_dropout":
        x = replay.args[0].double()
        kept = x / (1 - named["p"]) if named["train"] is not False and named["p"] < 1 else x
        bad = (y != 0) & ((y - kept).abs() > 4 * roundoff(y.dtype) * kept.abs() + torch.finfo(y.dtype).tiny)
        return OpError("impossible_result", "neither dropped nor scaled an element.") if bad.any() else None
    if name == "randint" or (name == "random" and named.get("to") is not None):
        low, high = named.get("low", named.get("from", 0)), named.get("high", named.get("to", 0)) - 1
    elif name in ("rand", "uniform"):
        low, high = named.get("from", 0.0), named.get("to", 1.0)
    elif name in ("randn", "normal", "exponential") and all(
        each.isfinite().all() for each in replay.read[1:]
    ):
        high = torch.finfo(y.dtype).max
        low = 0 if name == "exponential" else -high
    else:
        raise NotChecked("its range is not known")
    if y.is_floating_point():  # The bounds themselves are rounded.
        low, high = torch.tensor([low, high], dtype=torch.float64).to(y.dtype).tolist()
    source = f"~((host(result) >= {low}) & (host(result) <= {high}))"
    return _impossible(~((y >= low) & (y <= high)), f"drew outside {low:g} to {high:g}", source)


def _multinomial(replay: OpReplay, ids: Tensor) -> OpError | None:
    weights = replay.args[0]
    if wrong := _outside(ids, weights.shape[-1], "result"):
        return wrong
    drawn, source = weights.gather(-1, ids), "host(x0.cpu().gather(-1, result.cpu()))"
    if not replay.named["replacement"]:
        # Once the tokens of positive weight are used up, the rest must have none.
        if ids.shape[-1] > 1 and ((weights > 0).sum(-1) < ids.shape[-1]).any():
            raise NotChecked("it draws more tokens than have any weight")
        if ids.shape[-1] > 1 or ids.numel() < 100:
            return _impossible(drawn <= 0, "picked a token of probability zero", f"{source} <= 0")
    if wrong := _impossible(drawn <= 0, "picked a token of probability zero", f"{source} <= 0"):
        return wrong

    # By Hoeffding's inequality, the mean probability of the drawn tokens is near its expectation.
    shares = weights.double() / weights.double().sum(-1, keepdim=True)
    mean, expected = float(shares.gather(-1, ids).mean()), float(shares.square().sum(-1).mean())
    luck = math.sqrt(math.log(2 / DRAW_ALARM_RATE) / (2 * max(1, ids.numel())))
    limit = float(shares.max()) * (luck + 8 * roundoff(weights.dtype))
    if not abs(mean - expected) > limit:
        return None
    text = f"is biased: its {ids.numel():,} draws have a mean probability of {mean:.4g}, not {expected:.4g}."
    observed = f"({source} / host(x0).sum(-1, keepdims=True)).mean()"
    return OpError("biased_draws", text, None, ScriptCheck(observed, (expected,), limit))
