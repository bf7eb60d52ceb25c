"""Calls that differ only in their values: what they share, and how their copies are checked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from harness.core import FORMATS
from harness.numerics import MASK_SHARE, Shortcut
from harness.ops.aten.checking import first_error, verdict_of
from harness.ops.aten.graphs import OnVerdict
from harness.ops.aten.host import switched_off, to_host
from harness.ops.aten.kinds import info_of
from harness.ops.aten.recording import Recording
from harness.ops.aten.replay import replay_of
from harness.ops.calls import PRODUCTS, can_be_stacked, own_errors
from harness.ops.measured import Measured
from harness.ops.op_call import OpCall, dtype_name
from harness.ops.recorded import Arguments, HostTensor, RecordedCall, Untouched
from harness.ops.torch_flags import has_tf32
from harness.ops.verdicts import OpError, OpVerdict

_MOST_ELEMENTS = 1 << 17
"""In a call's tensors, without its weight. A larger call gains little by waiting."""
SMALLEST_WEIGHT = 1 << 16
"""A smaller one is quick to widen for each call."""
_BYTES_PER_CALL = 4096
"""About what Python needs, beside the values."""


class _Operand(NamedTuple):
    """Stands for a tensor in the arguments."""

    number: int


@dataclass(frozen=True, eq=False)
class CallKind:
    """What calls have in common that differ only in their tensors' values."""

    verdict: OpVerdict
    call: RecordedCall
    """With an `_Operand` for each tensor, and no results."""
    layouts: OpCall
    result: tuple[torch.Size, torch.dtype]
    weight: int | None
    """Its number among the tensors."""
    bytes: int

    def recorded(self, inputs: Sequence[HostTensor], result: HostTensor, **fields: Any) -> RecordedCall:
        args = _replaced(self.call.args, lambda x: inputs[x.number] if isinstance(x, _Operand) else x)
        return replace(self.call, args=args, results={0: result}, **fields)


class QueuedCall(NamedTuple):
    order: int
    before: list[Tensor]
    """Copies of the inputs, without the weight."""
    result: Tensor
    allowed: frozenset[Shortcut]
    report: OnVerdict


def _replaced(args: Arguments, by: Callable[[Any], Any]) -> Arguments:
    return {name: list(map(by, x)) if isinstance(x, list) else by(x) for name, x in args.items()}


def kind_of(recording: Recording, result: Any, verdict: OpVerdict) -> CallKind | None:
    """None if calls like this one cannot be checked together."""
    func, tensors, info = recording.func, recording.tensors, info_of(recording.func)
    if not isinstance(result, Tensor) or not tensors or verdict.dtype not in FORMATS:
        return None
    if not all(x.dtype == result.dtype and x.numel() and x.device == result.device for x in tensors):
        return None
    numbers = {id(x): _Operand(number) for number, x in enumerate(tensors)}
    args = _replaced(info.named(recording.args, recording.kwargs), lambda x: numbers.get(id(x), x))
    weight = args[PRODUCTS[info.name][1]].number if info.name in PRODUCTS else None
    elements = result.numel() + sum(x.numel() for n, x in enumerate(tensors) if n != weight)
    if weight is not None and (tensors[weight].dim() != 2 or tensors[weight].numel() < SMALLEST_WEIGHT):
        return None
    call = RecordedCall(
        info.name,
        args,
        {},
        dtypes={0: dtype_name(result.dtype)},
        replay=replay_of(func, {}, True),
        pointwise=info.pointwise,
        has_tf32=weight is not None and has_tf32(result.device),
    )
    if elements > _MOST_ELEMENTS or not tensors[0].dim() or not can_be_stacked(call):
        return None
    usual = OpVerdict(verdict.op, verdict.device, verdict.dtype)
    size = elements * result.element_size() + _BYTES_PER_CALL
    return CallKind(usual, call, recording.layouts(), (result.shape, result.dtype), weight, size)


def with_weight(kind: CallKind, inputs: list[Any], weight: Any) -> list[Any]:
    return inputs if kind.weight is None else [*inputs[: kind.weight], weight, *inputs[kind.weight :]]


def right_together(
    kind: CallKind, calls: Sequence[QueuedCall], weight: HostTensor | None
) -> list[OpVerdict] | None:
    """None if any call may be wrong, or may need a warning."""

    def stacked(copies: Sequence[Tensor]) -> HostTensor:
        with switched_off("TorchDispatch"):
            return to_host(torch.stack(list(copies)))

    usual = kind.verdict
    try:
        with switched_off("Autocast"):
            inputs = list(map(stacked, zip(*[call.before for call in calls], strict=True)))
            results = stacked([call.result for call in calls])
            errors = own_errors(kind.recorded(with_weight(kind, inputs, weight), results))
    except Exception:  # If it recurs for a single call, it is reported there.
        return None
    if errors is None:
        return None
    values = results.values().reshape(len(calls), -1)
    is_mask = values <= -MASK_SHARE * FORMATS[results.dtype].largest
    largest = np.abs(values).max(1, where=np.isfinite(values) & ~is_mask, initial=0)
    return [
        OpVerdict(usual.op, usual.device, usual.dtype, measured=Measured(None, own, None, size, usual.dtype))
        for own, size in zip(errors.tolist(), largest.tolist(), strict=True)
    ]


def check_alone(
    kind: CallKind, call: QueuedCall, weight: HostTensor | None, inputs_now: list[Tensor]
) -> OpVerdict:
    def check() -> OpError | None:
        numbers = [n for n in range(len(kind.layouts.inputs)) if n != kind.weight]
        before, after = (
            [to_host(x, f"x{n}") for n, x in zip(numbers, copies, strict=True)]
            for copies in (call.before, inputs_now)
        )
        untouched = [Untouched(*pair, is_input=True) for pair in zip(before, after, strict=True)]
        inputs, result = with_weight(kind, before, weight), to_host(call.result, "result")
        recorded = kind.recorded(inputs, result, allowed=call.allowed, untouched=untouched)
        return first_error(iter([recorded]), None, measured)

    usual, measured = kind.verdict, Measured()
    return verdict_of(usual.op, usual.device, usual.dtype, check, measured)
