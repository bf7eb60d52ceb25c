"""Checks an op's results against its replay in fp64."""

import torch
from torch import Tensor

from harness.ops.aten import choices, tolerances
from harness.ops.aten.compare import is_correct, mismatch, own_errors
from harness.ops.aten.replay import OpReplay
from harness.ops.op_call import dtype_name
from harness.ops.verdicts import NotChecked, OpError, ScriptCheck

AllowedShortcut = tuple[str, float] | None
"""The name of the cheaper arithmetic that flags allow, and the relative error that it adds to operands."""

_OVERWRITING = ("scatter", "index_put", "_index_put_impl", "index_copy")
_INDEXING = ("embedding", "index_select", "index", "gather")
_DIVIDING = ("remainder", "fmod", "floor_divide", "div")


def judge(replay: OpReplay, got: list[Tensor], is_tuple: bool, shortcut: AllowedShortcut) -> OpError | None:
    if not got:
        raise NotChecked("it returns no tensor")
    if replay.kind == "random":
        return choices.judge_draw(replay, got[0])
    if replay.kind == "selects":
        return choices.judge_selection(replay, got)
    for number, y in enumerate(got):
        if number and not y.numel():  # An optional result that was not requested is empty.
            continue
        replay.first_result = number
        if wrong := _judge_one(replay, y, f"result[{number}]" if is_tuple else "result", shortcut):
            return wrong
    return None


def _judge_one(replay: OpReplay, y: Tensor, source: str, shortcut: AllowedShortcut) -> OpError | None:
    try:
        exact = replay.exact(floats=y.is_floating_point())[0]
    except (IndexError, RuntimeError) as error:
        if replay.name in _INDEXING and "out of" in str(error):
            return OpError("bad_call_accepted", "It returned a result, where the CPU raises an error.")
        raise NotChecked("the CPU cannot run it in fp64") from error
    if y.shape != exact.shape:
        detail = f"The result has shape {tuple(y.shape)} (expected {tuple(exact.shape)})."
        check = ScriptCheck(f"np.array({source}.shape == {tuple(exact.shape)})", (1,))
        return OpError("wrong_shape", detail, check)
    dtypes = {operand.dtype for operand in replay.operands}
    keeps_dtype = replay.kind == "matmul" and len(dtypes) == 1
    if keeps_dtype and y.dtype not in dtypes and "out_dtype" not in replay.named:
        detail = f"The result is in {dtype_name(y.dtype)} (expected {dtype_name(*dtypes)})."
        return OpError("wrong_shape", detail, ScriptCheck(f"np.array({source}.dtype == x0.dtype)", (1,)))
    if not y.is_floating_point():
        return _judge_integers(replay, y, exact, source)

    exact, strict = exact.double(), replay.kind in ("moves", "pointwise")
    ratios = own_errors(y, exact, tolerances.quick_tolerance(replay, exact, y.dtype), strict)
    if not is_correct(ratios):
        allowed = tolerances.tolerance(replay, exact, y.dtype)
        ratios = own_errors(y, exact, allowed, strict)
    if is_correct(ratios):
        return _new_non_finite(replay, y, exact)
    _require_unique_indices(replay)
    if replay.name in _DIVIDING:  # A constant may be rounded to the dtype first.
        other = replay.exact(scalars=lambda x: torch.tensor(x).to(y.dtype).item(), floats=True)[0]
        if is_correct(ratios.minimum(own_errors(y, other, allowed))):
            return None
    if "nearest" in replay.name and torch.equal(y, replay.in_own_dtypes()):
        return None  # Halfway between two pixels, fp32 and fp64 coordinates may pick different ones.
    if shortcut:
        name, operand_error = shortcut
        looser = tolerances.tolerance(replay, exact, y.dtype, operand_error)
        if is_correct(own_errors(y, exact, looser, strict)):
            return OpError("cheaper_arithmetic", f"That is normal for {name}, which torch's flags allowed.")
    return mismatch(y, exact, allowed, ratios, source)


def _judge_integers(replay: OpReplay, y: Tensor, exact: Tensor, source: str) -> OpError | None:
    ratios = own_errors(y, exact, 0.0)
    if not is_correct(ratios) and replay.read:
        # A constant is rounded to the dtype before it is compared.
        dtype = replay.read[0].dtype
        other = replay.exact(scalars=lambda x: torch.tensor(x).to(dtype).item())[0]
        ratios = ratios.minimum(own_errors(y, other, 0.0))
        if len({operand.dtype for operand in replay.operands}) > 1 and replay.kind == "pointwise":
            ratios = ratios.minimum(own_errors(y, replay.in_own_dtypes(), 0.0))
        # The result of casting a value that does not fit is undefined.
        if replay.name in ("_to_copy", "copy") and y.dtype != torch.bool:
            limits, values = torch.iinfo(y.dtype), replay.read[-1].double()
            ratios = ratios.masked_fill(~((values > limits.min - 1) & (values < limits.max)), 0)
    if not is_correct(ratios):
        _require_unique_indices(replay)
    return mismatch(y, exact, 0.0, ratios, source)


def _require_unique_indices(replay: OpReplay) -> None:
    if replay.name not in _OVERWRITING:
        return
    named = replay.named
    if "indices" in named:
        counts = torch.zeros(replay.args[0].shape)
        repeated = torch.ops.aten.index_put(counts, named["indices"], torch.ones(()), True).max() > 1
    else:
        ids = named["index"]
        axis = named["dim"] if ids.dim() > 1 else 0
        repeated = ids.dim() and (ids.sort(axis).values.diff(dim=axis) == 0).any()
    if repeated:
        raise NotChecked("it writes to one index twice, and torch does not specify which value is kept")


def _new_non_finite(replay: OpReplay, y: Tensor, exact: Tensor) -> OpError | None:
    """The backend was correct, but the op made a NaN or an infinity that the program may not want."""
    if y.sum(dtype=torch.float64).isfinite():
        return None
    read, moves = replay.read, replay.kind == "moves"
    if read and not moves and (y.isnan() & exact.isnan()).any() and not any(x.isnan().any() for x in read):
        finite = all(x.isfinite().all() for x in read)
        inputs = "Its inputs were finite" if finite else "An input was infinite"
        detail = f"{inputs}. The same call gives NaN in fp64, so this is not a bug in the backend."
        return OpError("nan_in_fp64_too", detail, cause=None if finite else "infinite_input")
    # Adding a mask of the dtype's lowest value overflows to -inf on purpose.
    overflowed = (y == torch.inf) if replay.name == "add" or moves else y.isinf()
    if (overflowed & exact.isfinite()).any():
        return OpError("overflow", f"A result is too large for {dtype_name(y.dtype)}. Use bf16 or fp32.")
    return None
