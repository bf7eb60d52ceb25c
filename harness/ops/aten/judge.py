"""Judges an op's results against its replay."""

import torch
from torch import Tensor

from harness.ops.aten import choices, tolerances
from harness.ops.aten.compare import dtype_name, is_right, own_errors, wrong_values
from harness.ops.aten.kinds import kind_of
from harness.ops.aten.replay import OpReplay
from harness.ops.verdicts import NotChecked, OpError, ScriptCheck

_OVERWRITING = ("scatter", "index_put", "_index_put_impl", "index_copy")
_INDEXING = ("embedding", "index_select", "index", "gather")
_DIVIDING = ("remainder", "fmod", "floor_divide", "div")


def judge(
    replay: OpReplay, got: list[Tensor], sources: list[str], shortcut: tuple[str, float] | None
) -> OpError | None:
    kind = kind_of(replay.func)
    if not got:
        raise NotChecked("it gives no tensor")
    if kind == "random":
        return choices.judge_draw(replay, got)
    if kind == "selects":
        return choices.judge_selection(replay, got)
    for replay.skipped, y in enumerate(got):
        # A further result that was not asked for is empty.
        if (y.numel() or not replay.skipped) and (
            wrong := _judge_one(replay, y, sources[replay.skipped], shortcut)
        ):
            return wrong
    return None


def _judge_one(
    replay: OpReplay, y: Tensor, source: str, shortcut: tuple[str, float] | None
) -> OpError | None:
    kind = kind_of(replay.func)
    try:
        exact = replay.exact(floats=y.is_floating_point())[0]
    except (IndexError, RuntimeError) as error:
        if replay.name in _INDEXING and "out of" in str(error):
            return OpError(
                "bad_call_accepted", "took an index that is out of range, where the CPU raises an error."
            )
        raise NotChecked("the CPU cannot run it in fp64") from error
    if y.shape != exact.shape:
        evidence = ScriptCheck(f"np.array({source}.shape == {tuple(exact.shape)})", (1,))
        return OpError(
            "wrong_shape", f"gave the shape {tuple(y.shape)}, not {tuple(exact.shape)}.", None, evidence
        )
    dtypes = {each.dtype for each in replay.operands}
    if kind == "product" and len(dtypes) == 1 and y.dtype not in dtypes and "out_dtype" not in replay.named:
        evidence = ScriptCheck(f"np.array({source}.dtype == x0.dtype)", (1,))
        return OpError("wrong_shape", f"gave a result in {dtype_name(y.dtype)}.", None, evidence)
    if not y.is_floating_point():
        return _judge_integers(replay, y, exact, source)

    exact, strict = exact.double(), kind in ("moves", "pointwise")
    ratios = own_errors(y, exact, tolerances.at_a_glance(replay, exact, y.dtype), strict)
    if not is_right(ratios):
        allowed = tolerances.tolerance(replay, exact, y.dtype)
        ratios = own_errors(y, exact, allowed, strict)
    if is_right(ratios):
        return _out_of_range(replay, y, exact)
    if replay.name in _OVERWRITING and _writes_twice(replay):
        raise NotChecked("it writes one place twice, and either value may win")
    if replay.name in _DIVIDING:  # A constant may be rounded to the dtype first.
        other = replay.exact(scalars=lambda x: torch.tensor(x).to(y.dtype).item(), floats=True)[0]
        if is_right(ratios.minimum(own_errors(y, other, allowed))):
            return None
    if "nearest" in replay.name and torch.equal(y, replay.as_it_was()):
        return None  # Halfway between two pixels, fp32 and fp64 coordinates pick differently.
    if shortcut and is_right(
        own_errors(y, exact, tolerances.tolerance(replay, exact, y.dtype, shortcut[1]), strict)
    ):
        return OpError(
            "cheaper_arithmetic", f"has the error of {shortcut[0]}, which the backend's flags allowed."
        )
    return wrong_values(y, exact, allowed, ratios, source)


def _judge_integers(replay: OpReplay, y: Tensor, exact: Tensor, source: str) -> OpError | None:
    ratios = own_errors(y, exact, 0.0)
    if not is_right(ratios) and replay.read:
        # A constant is rounded to the dtype before it is compared, and a cast of what does not fit is open.
        dtype = replay.read[0].dtype
        ratios = ratios.minimum(
            own_errors(y, replay.exact(scalars=lambda x: torch.tensor(x).to(dtype).item())[0], 0.0)
        )
        if len({each.dtype for each in replay.operands}) > 1 and kind_of(replay.func) == "pointwise":
            ratios = ratios.minimum(own_errors(y, replay.as_it_was(), 0.0))
        if replay.name in ("_to_copy", "copy") and y.dtype != torch.bool:
            limits, values = torch.iinfo(y.dtype), replay.read[-1].double()
            ratios = ratios.masked_fill(~((values > limits.min - 1) & (values < limits.max)), 0)
    if is_right(ratios):
        return None
    if replay.name in _OVERWRITING and _writes_twice(replay):
        raise NotChecked("it writes one place twice, and either value may win")
    return wrong_values(y, exact, 0.0, ratios, source)


def _writes_twice(replay: OpReplay) -> bool:
    named = replay.named
    if "indices" not in named:
        ids = named["index"]
        axis = named["dim"] if ids.dim() > 1 else 0
        return bool(ids.dim() and (ids.sort(axis).values.diff(dim=axis) == 0).any())
    counts = torch.zeros(replay.args[0].shape)
    return bool(torch.ops.aten.index_put(counts, named["indices"], torch.ones(()), True).max() > 1)


def _out_of_range(replay: OpReplay, y: Tensor, exact: Tensor) -> OpError | None:
    """The backend was right, but the program now holds a value that it may not want."""
    if y.sum(dtype=torch.float64).isfinite():
        return None
    if (
        (y.isnan() & exact.isnan()).any()
        and not any(each.isnan().any() for each in replay.read)
        and replay.read
        and kind_of(replay.func) != "moves"
    ):
        finite = all(each.isfinite().all() for each in replay.read)
        inputs = "finite inputs" if finite else "an infinity"
        text = f"turned {inputs} into NaN. So does fp64, so the backend is not at fault."
        return OpError("nan_in_fp64_too", text, cause=None if finite else "infinite_input")
    # Adding a mask of the dtype's lowest value overflows on purpose.
    overflowed = (y == torch.inf) if replay.name == "add" or kind_of(replay.func) == "moves" else y.isinf()
    if (overflowed & exact.isfinite()).any():
        return OpError(
            "overflow", f"gave a value beyond the range of {dtype_name(y.dtype)}. Use bf16 or fp32."
        )
    return None
