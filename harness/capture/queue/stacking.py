"""Calls that differ only in their values: what they share, and how their copies are checked."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from harness.capture import saving
from harness.capture.checking import first_error, verdict_of
from harness.capture.host import from_bytes, switched_off
from harness.capture.observer import SeenOp
from harness.capture.recording import known_kernels
from harness.capture.replay import replay_of
from harness.capture.signals import interruptible
from harness.core import FORMATS
from harness.numerics import OWN_ERROR_LIMIT, Shortcut
from harness.ops import Arguments, HostTensor, Measured, OpError, OpVerdict, RecordedCall, Untouched, Values
from harness.ops.calls import PRODUCTS, can_be_stacked, is_attention, own_errors
from harness.ops.references import REFERENCES
from harness.saved_calls import OpCall, dtype_name
from harness.torch_runtime import has_tf32, logsumexp_base

_MOST_ELEMENTS = 1 << 17
"""In a call's tensors, without its weight. A larger call gains little by waiting."""
_WEIGHT_SHARE = 16
"""A matmul also gains if its weight is this many times as large as its other tensors."""
SMALLEST_WEIGHT = 1 << 16
"""A smaller one is quick to widen for each call."""
_BYTES_PER_CALL = 4096
"""About what Python needs, beside the values."""


class _Operand(NamedTuple):
    """Stands for a tensor in the arguments."""

    number: int


Layout = tuple[torch.Size, torch.dtype]
Copies = tuple[bytes, ...]
"""One for each tensor. The garbage collector skips such a tuple, but not a list."""


def layouts_of(tensors: Sequence[Tensor]) -> list[Layout]:
    return [(x.shape, x.dtype) for x in tensors]


@dataclass(frozen=True, eq=False)
class CallKind:
    """What calls have in common that differ only in their tensors' values."""

    verdict: OpVerdict
    call: RecordedCall
    """With an `_Operand` for each tensor, and no results."""
    layouts: OpCall
    inputs: dict[int, Layout]
    """By their numbers among the tensors, without the weight."""
    results: list[Layout]
    weight: int | None
    """Its number among the tensors."""
    is_product: bool
    size: int
    """In bytes, of one call in the queue."""
    tokens: int | None
    """As for `Measured`."""

    def recorded(
        self, inputs: Sequence[HostTensor], results: Sequence[HostTensor], **fields: Any
    ) -> RecordedCall:
        args = _replaced(self.call.args, lambda x: inputs[x.number] if isinstance(x, _Operand) else x)
        return replace(self.call, args=args, results=dict(enumerate(results)), **fields)

    def inputs_from(self, copies: Sequence[bytes]) -> list[HostTensor]:
        """Those of one call."""
        return _restored(copies, self.inputs.values(), [f"x{number}" for number in self.inputs])


class QueuedCall(NamedTuple):
    order: int
    before: Copies
    """Copies of the inputs, without the weight."""
    results: Copies
    allowed: frozenset[Shortcut]


def _restored(copies: Sequence[bytes], layouts: Iterable[Layout], sources: Sequence[str]) -> list[HostTensor]:
    return [
        replace(from_bytes([copy], *layout)[0], source=source)
        for copy, layout, source in zip(copies, layouts, sources, strict=True)
    ]


def results_to_check(result: Any) -> Sequence[Tensor]:
    """After attention's first two, there are only seeds and workspaces."""
    return [result] if isinstance(result, Tensor) else result[:2]


def _replaced(args: Arguments, by: Callable[[Any], Any]) -> Arguments:
    return {name: list(map(by, x)) if isinstance(x, list) else by(x) for name, x in args.items()}


def kind_of(op: SeenOp, result: Any, verdict: OpVerdict) -> CallKind | None:
    """None if calls like this one cannot be checked together. The result may be on the meta device."""
    func, tensors, info = op.func, op.tensors, op.info
    reference = REFERENCES.get(info.name)
    if func is torch.ops.aten.clone.default:
        return None  # Its layout is checked too.
    if not (isinstance(result, Tensor) or is_attention(info.name)) or verdict.dtype not in FORMATS:
        return None
    result = (results := results_to_check(result))[0]
    if not tensors or not all(dtype_name(x.dtype) in FORMATS for x in (*tensors, *results)):
        return None
    is_cast = info.converts and reference and reference.stacks == "cast"
    device = tensors[0].device if result.is_meta and info.name in PRODUCTS else result.device
    if not all((is_cast or x.dtype == result.dtype) and x.numel() and x.device == device for x in tensors):
        return None
    numbers = {id(x): _Operand(number) for number, x in enumerate(tensors)}
    args = _replaced(info.named(op.args, op.kwargs), lambda x: numbers.get(id(x), x))
    weight = args[PRODUCTS[info.name][1]].number if info.name in PRODUCTS else None
    inputs = {number: x for number, x in enumerate(tensors) if number != weight}
    elements = sum(x.numel() for x in (*inputs.values(), *results))
    is_product = bool(reference and reference.products)
    if weight is not None and (tensors[weight].dim() != 2 or tensors[weight].numel() < SMALLEST_WEIGHT):
        return None
    call = RecordedCall(
        info.name,
        args,
        {},
        dtypes={0: dtype_name(result.dtype)},
        replay=replay_of(func, {}, True),
        pointwise=info.pointwise,
        has_tf32=is_product and has_tf32(device),
        kernels=known_kernels(device.type),
        logsumexp_base=logsumexp_base(device),
    )
    most = _MOST_ELEMENTS if weight is None else max(_MOST_ELEMENTS, tensors[weight].numel() // _WEIGHT_SHARE)
    if elements > most or not tensors[0].dim() or not can_be_stacked(call):
        return None
    if is_attention(info.name) and (verdict.measured.tokens or 1) > 1:
        return None  # Its results are rearranged, so their axis of tokens is not known.
    usual = OpVerdict(verdict.op, verdict.device, verdict.dtype, measured=Measured(dtype=call.dtypes[0]))
    size = elements * result.element_size() + _BYTES_PER_CALL
    layouts = {number: (x.shape, x.dtype) for number, x in inputs.items()}
    return CallKind(
        usual,
        call,
        saving.one_call(func, op.args, op.kwargs, tensors, None),
        layouts,
        layouts_of(results),
        weight,
        is_product,
        size,
        verdict.measured.tokens,
    )


def with_weight(kind: CallKind, inputs: list[Any], weight: Any) -> list[Any]:
    return inputs if kind.weight is None else [*inputs[: kind.weight], weight, *inputs[kind.weight :]]


def checked_together(
    groups: Sequence[tuple[CallKind, Sequence[QueuedCall]]], weight: HostTensor | None
) -> list[list[OpVerdict]] | None:
    """None if a value may be wrong, or may need a warning. Several groups must share the weight."""

    def stacked(copies: Iterable[Copies], layouts: Iterable[Layout]) -> list[HostTensor]:
        return [from_bytes(x, *layout) for x, layout in zip(zip(*copies, strict=True), layouts, strict=True)]

    def stack_of(kind: CallKind, calls: Sequence[QueuedCall]) -> RecordedCall:
        inputs = stacked([call.before for call in calls], kind.inputs.values())
        results = stacked([call.results for call in calls], kind.results)
        return kind.recorded(with_weight(kind, inputs, weight), results)

    try:
        with switched_off("Autocast"):
            stacks = list(itertools.starmap(stack_of, groups))
            errors = interruptible(lambda: own_errors(stacks, groups[0][0].tokens))
    except Exception:  # If it recurs for a single call, it is reported there.
        return None
    if errors is None:
        return None
    each = zip(groups, stacks, errors, strict=True)
    return [_verdicts(*group, stack, own, weight) for group, stack, own in each]


def _verdicts(
    kind: CallKind,
    calls: Sequence[QueuedCall],
    stack: RecordedCall,
    errors: Values,
    weight: HostTensor | None,
) -> list[OpVerdict]:
    result, usual, tokens = stack.results[0], kind.verdict, kind.tokens
    assert result
    largest = result.holding(result.raw.reshape(len(calls), -1)).largest(1).tolist()
    by_token = errors if tokens and tokens > 1 and errors.shape[1] == tokens else [None] * len(calls)
    return [
        OpVerdict(
            usual.op, usual.device, usual.dtype, None, None, Measured(tokens, own, rows, size, result.dtype)
        )
        if own <= OWN_ERROR_LIMIT
        else check_alone(kind, call, weight, call.before)
        for call, own, rows, size in zip(calls, errors.max(1).tolist(), by_token, largest, strict=True)
    ]


def check_alone(kind: CallKind, call: QueuedCall, weight: HostTensor | None, inputs_now: Copies) -> OpVerdict:
    def check() -> OpError | None:
        before, after = kind.inputs_from(call.before), kind.inputs_from(inputs_now)
        untouched = [Untouched(*pair, is_input=True) for pair in zip(before, after, strict=True)]
        sources = ["result"] if len(call.results) == 1 else ["result[0]", "result[1]"]
        inputs, results = with_weight(kind, before, weight), _restored(call.results, kind.results, sources)
        recorded = kind.recorded(inputs, results, allowed=call.allowed, untouched=untouched)
        return first_error(iter([recorded]), None, measured)

    usual, measured = kind.verdict, Measured(kind.tokens)
    return verdict_of(usual.op, usual.device, usual.dtype, check, measured)
