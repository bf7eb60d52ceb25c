"""Gives ggml nodes to the judge, under each arithmetic that their kernels may use."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from harness.core import FP16
from harness.numerics import OWN_ERROR_LIMIT, Shortcut
from harness.ops.calls import check_call
from harness.ops.ggml.calls import NodeCall, calls_of
from harness.ops.ggml.node import Node
from harness.ops.ggml.shortcuts import PRODUCTS, Choices, choices_for, may_requantise
from harness.ops.measured import Measured
from harness.ops.recorded import HostTensor, RecordedCall, Untouched
from harness.ops.verdicts import NOT_BACKEND_ERRORS, OpError, OpVerdict, why_not_checked
from reference.loading import GgufTensor

_IN_FP16: frozenset[Shortcut] = frozenset(("fp16 activations", "fp16 operands", "16-bit sums"))


@dataclass(frozen=True)
class CheckedNode:
    verdict: OpVerdict
    shortcuts: frozenset[Shortcut] = frozenset()
    """The cheaper arithmetic without which it would be wrong."""


class NodeChecker:
    def __init__(self, weights: Mapping[str, GgufTensor], dtype: str) -> None:
        """`dtype` is what verdicts call the run."""
        self._weights, self._dtype = weights, dtype
        self._last_choice: dict[Hashable, frozenset[Shortcut]] = {}

    @staticmethod
    def batch_of(node: Node) -> Hashable | None:
        """Equal for products that can be checked as one, so that their weights are dequantised only once."""
        if node.op not in PRODUCTS or (weight := node.source(0)).kind != "weight":
            return None
        axis = _token_axis(node)
        others = [x.shape[:axis] + x.shape[axis + 1 :] for x in (node.source(1), node.result)]
        return weight.owner, weight.offset, weight.shape, *others, node.kernels, *choices_for(node)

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
        # A kernel of one shape keeps its arithmetic, and a wrong guess costs more than a right one.
        key = (node.op, node.kernels, choices[-1], *(x and (x.type, x.shape) for x in node.sources))
        failures = []
        try:
            calls = calls_of(node, [x and x.with_weights(self._weights).host() for x in node.sources])
            for choice in dict.fromkeys([self._last_choice.get(key, choices[0]), *choices]):
                error, measured = _first_error(node, calls, choice, tokens)
                if not error or error.code in NOT_BACKEND_ERRORS:
                    self._last_choice[key] = choice
                    if error and error.code == "cheaper_arithmetic":
                        error, choice = None, choice | {"fp16 flushing"}
                    return CheckedNode(replace(verdict, wrong=error, measured=measured), choice)
                failures.append((error, measured))
        except Exception as error:
            return CheckedNode(replace(verdict, not_checked=why_not_checked(error)))
        if may_requantise(node):
            return CheckedNode(replace(verdict, not_checked="unknown_arithmetic"))
        wrong, measured = min(reversed(failures), key=lambda failure: failure[0].own_error or np.inf)
        return CheckedNode(replace(verdict, wrong=_explained(wrong, node, choices[-1]), measured=measured))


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


def _first_error(
    node: Node, calls: Sequence[NodeCall], choice: frozenset[Shortcut], tokens: int
) -> tuple[OpError | None, Measured]:
    """A warning is returned only if there is no error."""
    result, warning = node.result.host(), None
    measured = Measured(tokens if calls[0].index is None else None)
    for call in calls:
        got, source, untouched = result.raw, "result", []
        if call.index is not None:
            got = got[call.index]
            rows = np.ravel_multi_index(call.index, result.shape[:3]).ravel().tolist()
            source = f"result.reshape(-1, {result.shape[-1]})[{rows}]"
        if node.before is not None:
            written = np.zeros(result.shape, bool)
            written[call.index] = True
            before = replace(node.result, data=node.before).host()
            after = result.holding(np.where(written, before.raw, result.raw))
            untouched = [Untouched(before, replace(after, source="result"), is_input=False)]
        results = {0: HostTensor(got.reshape(call.shape or got.shape), result.dtype, source)}
        recorded = RecordedCall(call.op, call.args, results, choice, untouched=untouched, measured=measured)
        for error in check_call(recorded, reference=call.reference):
            if error.code not in NOT_BACKEND_ERRORS:
                return error, measured
            warning = warning or error
    return warning, measured


def _explained(error: OpError, node: Node, shortcuts: frozenset[Shortcut]) -> OpError:
    if (check := error.script_check) and error.own_error:
        # A repro must also pass where a correct kernel takes other shortcuts than this one did.
        half_of_the_error = check.tolerance * error.own_error / OWN_ERROR_LIMIT / 2
        error = replace(error, script_check=replace(check, tolerance=max(check.tolerance, half_of_the_error)))
    if shortcuts & _IN_FP16 and not (np.abs(node.result.host().values()) < FP16.largest).all():
        inputs = (x.host().values() for x in node.sources[:3] if x and x.data is not None)
        needed = max(
            np.abs(x[np.isfinite(x)]).max(initial=0)
            for x in (*inputs, np.array(check.expected if check else ()))
        )
        if needed > FP16.largest / OWN_ERROR_LIMIT:
            cause = f"This kernel computes in fp16, which ends at 65,504, and this node needs {needed:,.0f}."
            return replace(error, detail=f"{error.detail} {cause}")
    return error
