"""Gives ggml nodes to the judge, under each arithmetic that their kernels may use."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from harness.core import FP16, Reason
from harness.ggml.calls import NodeCall, calls_of
from harness.ggml.node import Node, QuantisedTensor
from harness.ggml.shortcuts import PRODUCTS, Choices, choices_for, may_requantise
from harness.numerics import OWN_ERROR_LIMIT, Shortcut
from harness.ops import (
    HostTensor,
    Measured,
    OpError,
    OpVerdict,
    RecordedCall,
    Untouched,
    Values,
    why_not_checked,
)
from harness.ops.calls import check_call
from reference.loading import GgufTensor

_IN_FP16: frozenset[Shortcut] = frozenset(("fp16 activations", "fp16 operands", "16-bit sums"))
_NEAR_OVERFLOW = FP16.largest / 4
"""If a value is this large, a partial sum may overflow fp16."""
_CLEARLY_RIGHT = OWN_ERROR_LIMIT / 2
"""With a higher own error, the kernel probably takes one more shortcut, so the next choice is tried too."""
_SHORTCUT_SHARE = 0.1
"""No shortcut changes an element by this fraction of the result's median magnitude."""


@dataclass(frozen=True)
class CheckedNode:
    verdict: OpVerdict
    shortcuts: frozenset[Shortcut] = frozenset()
    """The cheaper arithmetic that had to be allowed for the node to pass."""


class NodeChecker:
    def __init__(self, weights: Mapping[str, GgufTensor], dtype: str) -> None:
        """`dtype` is the run's dtype, as the verdicts will name it."""
        self._weights, self._dtype = weights, dtype
        self._last_choice: dict[Hashable, frozenset[Shortcut]] = {}

    @staticmethod
    def batch_of(node: Node) -> Hashable | None:
        """A key that is equal for matmuls that can be checked together, to dequantise their weight once."""
        if node.op not in PRODUCTS or (weight := node.source(0)).kind != "weight":
            return None
        shapes = (weight.shape, node.source(1).shape, node.result.shape)
        return weight.owner, weight.offset, shapes, node.kernels, *choices_for(node)

    def check_batch(self, nodes: Sequence[Node]) -> list[CheckedNode]:
        axis = _token_axis(nodes[0])
        lengths = [node.result.shape[axis] for node in nodes]
        whole = self._check(_joined(nodes), sum(lengths), choices_for(nodes[0]))
        if whole.verdict.wrong or whole.verdict.not_checked:
            return [self.check(node, length) for node, length in zip(nodes, lengths, strict=True)]
        if (errors := whole.verdict.measured.by_token) is None:
            return [whole] * len(nodes)
        parts = np.split(errors, list(itertools.accumulate(lengths))[:-1])
        measures = (Measured(len(part), float(part.max()), part) for part in parts)
        return [replace(whole, verdict=replace(whole.verdict, measured=measured)) for measured in measures]

    def check(self, node: Node, tokens: int) -> CheckedNode:
        return self._check(node, tokens, choices_for(node))

    def _check(self, node: Node, tokens: int, choices: Choices) -> CheckedNode:
        verdict = OpVerdict(f"ggml.{node.op}", node.kernels.backend, self._dtype)
        # Start with the last choice that fitted this kernel and shape: a wrong guess is slower to check.
        key = (node.op, node.kernels, choices[-1], *(x and (x.type, x.shape) for x in node.sources))
        tried: list[CheckedNode] = []
        try:
            calls = calls_of(
                node, [x.with_weights(self._weights).host() if x else None for x in node.sources]
            )
            for choice in dict.fromkeys([self._last_choice.get(key, choices[0]), *choices]):
                tried.append(_check_calls(node, calls, choice, replace(verdict, measured=Measured(tokens))))
                if _misfit(tried[-1]) <= _CLEARLY_RIGHT:
                    break
        except Exception as error:
            return CheckedNode(replace(verdict, not_checked=why_not_checked(error)))
        best = min(reversed(tried), key=_misfit)
        if not (wrong := best.verdict.wrong) or not wrong.is_backend_error:
            self._last_choice[key] = best.shortcuts & choices[-1]
            return best
        if may_requantise(node) or any(np.isnan(x).any() for x in _activations(node)):
            reason: Reason = "unknown_arithmetic" if may_requantise(node) else "nan_input"
            return CheckedNode(replace(verdict, not_checked=reason))
        return CheckedNode(replace(best.verdict, wrong=_explain_error(wrong, node, choices[-1])))


def _misfit(checked: CheckedNode) -> float:
    wrong = checked.verdict.wrong
    if wrong and wrong.is_backend_error:
        return wrong.own_error or np.inf
    return min(checked.verdict.measured.own_error or 0.0, OWN_ERROR_LIMIT)


def _activations(node: Node) -> list[Values]:
    return [x.host().values() for x in node.sources if x and x.data is not None]


def _token_axis(node: Node) -> int:
    return 2 if node.op == "MUL_MAT" else 1


def _joined(nodes: Sequence[Node]) -> Node:
    first, axis = nodes[0], _token_axis(nodes[0])
    sources = [
        first.source(number).holding(
            np.concatenate([node.source(number).host().raw for node in nodes], along)
        )
        for number, along in list(enumerate((axis, 2), 1))[: len(first.sources) - 1]
    ]
    result = first.result.holding(np.concatenate([node.result.host().raw for node in nodes], axis))
    return replace(first, sources=(first.sources[0], *sources), result=result)


def _check_calls(
    node: Node, calls: Sequence[NodeCall], choice: frozenset[Shortcut], blank: OpVerdict
) -> CheckedNode:
    """Checks the calls with one choice of shortcuts. Returns the first error, or else the first warning."""
    result, warning, used = node.result.host(), None, choice
    measured = blank.measured if calls[0].index is None else Measured()
    for call in calls:
        got, source = result, "result"
        if call.index is not None:
            got = result.holding(result.raw[call.index])
            rows = np.ravel_multi_index(call.index, result.shape[:3]).ravel().tolist()
            source = f"result.reshape(-1, {result.shape[-1]})[{rows}]"
        part = HostTensor(_plain(got).raw.reshape(call.shape or got.shape), result.dtype, source)
        untouched = _untouched(node, call)
        recorded = RecordedCall(call.op, call.args, {0: part}, choice, untouched=untouched, measured=measured)
        for error in check_call(recorded, reference=call.reference):
            if error.is_backend_error:
                return CheckedNode(replace(blank, wrong=error, measured=measured), choice)
            if error.code == "cheaper_arithmetic":
                used |= {"fp16 flushing"}
            else:
                warning = warning or error
    return CheckedNode(replace(blank, wrong=warning, measured=measured), used)


def _plain(x: HostTensor) -> HostTensor:
    return HostTensor(x.values(), "fp32") if isinstance(x, QuantisedTensor) else x


def _untouched(node: Node, call: NodeCall) -> list[Untouched]:
    """The rows that the call should not write. They are dequantised only if their bytes have changed."""
    if node.before is None:
        return []
    before, after = replace(node.result, data=node.before).host(), node.result.host().raw.copy()
    after[call.index] = before.raw[call.index]
    if after.tobytes() == before.raw.tobytes():
        return []
    return [
        Untouched(_plain(before), replace(_plain(before.holding(after)), source="result"), is_input=False)
    ]


def _explain_error(error: OpError, node: Node, shortcuts: frozenset[Shortcut]) -> OpError:
    got, check = np.abs(node.result.host().values()), error.script_check
    if check and error.own_error and shortcuts:
        # A repro must also pass where a correct kernel takes other shortcuts than this one did.
        half_of_the_error = check.tolerance * error.own_error / OWN_ERROR_LIMIT / 2
        tolerance = max(check.tolerance, float(np.fmin(half_of_the_error, _SHORTCUT_SHARE * np.median(got))))
        error = replace(error, script_check=replace(check, tolerance=tolerance))
    if shortcuts & _IN_FP16 and not (got < FP16.largest).all():
        values = [*_activations(node), np.array(check.expected if check else ())]
        if node.op == "FLASH_ATTN_EXT":  # It adds up the values before it divides by the weights' sum.
            values.append(node.source(2).host().wide().sum(-2))
        if (needed := max(np.abs(x[np.isfinite(x)]).max(initial=0) for x in values)) > _NEAR_OVERFLOW:
            cause = f"This kernel computes in fp16, which ends at 65,504, and this node needs {needed:,.0f}."
            return replace(error, detail=f"{error.detail} {cause}")
    return error
