"""Checks each call of a graph that `torch.compile` has made, with compilation left on."""

import contextlib
import copy
import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any
from unittest import mock

import cachetools
import torch
from torch import Tensor
from torch._dynamo.output_graph import OutputGraph
from torch.utils._python_dispatch import _disable_current_modes

from harness.numerics import SIMULATIONS
from harness.ops.aten import capture, interpreter, tolerances
from harness.ops.aten.compare import dtype_name, is_right, own_errors, wrong_values
from harness.ops.aten.replay import to_host
from harness.ops.op_call import OpCall
from harness.ops.verdicts import GRAPH, NotChecked, OpError, OpVerdict

OnVerdict = Callable[[OpVerdict, Callable[[], OpCall] | None], None]

_KEPT_TRACES = 16
_thread = threading.local()
_listeners: list[OnVerdict] = []


def is_running() -> bool:
    """Whether this thread is inside a compiled graph, whose ops are judged as a whole."""
    return getattr(_thread, "running", False)


@contextlib.contextmanager
def checking_graphs(report: OnVerdict) -> Iterator[None]:
    """Graphs compiled in this block are checked whenever they are called in such a block."""
    compile_graph = OutputGraph.call_user_compiler

    def compile_and_wrap(output: Any, graph: Any, *examples: Any) -> Any:
        # A compiler is free to rewrite the graph that it is given.
        original = torch.fx.GraphModule(graph, copy.deepcopy(graph.graph))
        return _checked(original, compile_graph(output, graph, *examples))

    with mock.patch.object(
        OutputGraph, "call_user_compiler", compile_graph if _listeners else compile_and_wrap
    ):
        _listeners.append(report)
        try:
            yield
        finally:
            _listeners.remove(report)


def _checked(graph: Any, compiled: Callable[..., Any]) -> Callable[..., Any]:
    def signature(args: Sequence[Any]) -> Hashable:
        return tuple((x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else x for x in args)

    @cachetools.cached(cachetools.LRUCache(_KEPT_TRACES), signature)
    def trace(args: Sequence[Any]) -> interpreter.TracedGraph:
        return interpreter.trace(graph, args)

    def call(*args: Any) -> Any:
        if not _listeners or is_running():
            return compiled(*args)
        _thread.running = True
        try:
            return _call_and_judge(compiled, args, trace, _listeners[-1])
        finally:
            _thread.running = False

    return call


def _call_and_judge(
    compiled: Callable[..., Any],
    args: Sequence[Any],
    trace: Callable[..., interpreter.TracedGraph],
    report: OnVerdict,
) -> Any:
    tensors = [each for each in args if isinstance(each, Tensor)]
    floats = [each.dtype for each in tensors if each.is_floating_point()]
    seen = OpVerdict(GRAPH, capture.device_of(tensors, {}), dtype_name(floats[0]) if floats else "")

    def attempt(step: Callable[[], Any]) -> Any:
        nonlocal seen
        try:
            with _disable_current_modes(), torch.no_grad():
                return None if seen.not_checked else step()
        except Exception as error:  # Nothing that goes wrong in judging may change the program.
            seen = replace(seen, not_checked=str(NotChecked.from_error(error)))
            return None

    traced = attempt(functools.partial(trace, args))
    tensors += traced.constants if traced else []
    before = attempt(lambda: [to_host(each, copy=True) for each in tensors])
    outputs = compiled(*args)
    wrong = attempt(lambda: _judge(traced, tensors, before, outputs))

    def op_call() -> OpCall:
        inputs = capture.inputs_of(tensors, before, seen.device)
        return OpCall(seen.device, inputs, traced.nodes, returned=traced.returned)

    report(replace(seen, wrong=wrong), op_call)
    return outputs


def _judge(
    traced: interpreter.TracedGraph, tensors: list[Tensor], before: list[Tensor], outputs: Any
) -> OpError | None:
    """The outputs, and then every input, which must have been changed just as eager mode changes it."""
    if traced.writes and len({each.untyped_storage()._cdata for each in tensors}) < len(tensors):
        raise NotChecked("it writes, and its inputs share memory")
    got = [to_host(each) for each in [*(each for each in outputs if isinstance(each, Tensor)), *tensors]]
    exact = interpreter.in_fp64(traced, before, draw=None)
    if [each.shape for each in got] != [each.shape for each in exact]:
        return OpError("wrong_shape", "gave other shapes than eager mode does.")

    moved = [torch.zeros(each.shape, dtype=torch.float64) for each in exact]
    for draw in range(SIMULATIONS + 1):
        found = (
            _compare(*each, n, len(traced.returned))
            for n, each in enumerate(zip(got, exact, moved, strict=True))
        )
        if (wrong := next(filter(None, found), None)) is None or draw == SIMULATIONS:
            break
        simulated = interpreter.in_fp64(traced, before, draw)
        moved = [
            torch.fmax(old, (new.double() - each.double()).abs())
            for old, new, each in zip(moved, simulated, exact, strict=True)
        ]
    return wrong


def _compare(got: Tensor, exact: Tensor, moved: Tensor, number: int, outputs: int) -> OpError | None:
    """`moved` is how far simulated rounding has taken each element."""
    allowed: Tensor | float = 0.0
    if got.is_floating_point():
        allowed = tolerances.stored(exact, got.dtype) + torch.fmax(moved, tolerances.row_rms(moved))
    ratios = own_errors(got, exact, allowed, strict=False)
    if not got.is_floating_point():
        ratios = ratios.masked_fill(moved > 0, 0)
    if is_right(ratios):
        return None
    wrong = wrong_values(got, exact, allowed, ratios, "result")
    what = f"output {number}" if number < outputs else f"input {number - outputs}, after the call,"
    return replace(wrong, text=f"made a graph whose {what} {wrong.text}", result=number)
