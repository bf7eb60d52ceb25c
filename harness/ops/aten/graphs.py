"""Checks each call of a graph that `torch.compile` has made, without turning compilation off."""

import contextlib
import copy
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
from harness.ops.aten.compare import mismatch, own_errors
from harness.ops.aten.interpreter import TracedGraph
from harness.ops.aten.replay import to_host
from harness.ops.op_call import OpCall, dtype_name
from harness.ops.verdicts import GRAPH, NotChecked, OpError, OpVerdict

OnVerdict = Callable[[OpVerdict, Callable[[], OpCall] | None], None]

_KEPT_TRACES = 16
_thread = threading.local()
_listeners: list[OnVerdict] = []


def is_running() -> bool:
    """Whether this thread is inside a compiled graph, whose ops are checked together."""
    return getattr(_thread, "running", False)


@contextlib.contextmanager
def checking_graphs(report: OnVerdict) -> Iterator[None]:
    """Graphs compiled in this block are checked whenever they are called in this block or a later one."""
    compile_graph = OutputGraph.call_user_compiler

    def compile_and_wrap(output: Any, graph: Any, *examples: Any) -> Any:
        # A compiler may rewrite the graph that it is given.
        original = torch.fx.GraphModule(graph, copy.deepcopy(graph.graph))
        return _checked(original, compile_graph(output, graph, *examples))

    compiler = compile_graph if _listeners else compile_and_wrap
    with mock.patch.object(OutputGraph, "call_user_compiler", compiler):
        _listeners.append(report)
        try:
            yield
        finally:
            _listeners.remove(report)


def _checked(graph: Any, compiled: Callable[..., Any]) -> Callable[..., Any]:
    def signature(args: Sequence[Any]) -> Hashable:
        return tuple((x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else x for x in args)

    @cachetools.cached(cachetools.LRUCache(_KEPT_TRACES), signature)
    def trace(args: Sequence[Any]) -> TracedGraph:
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
    compiled: Callable[..., Any], args: Sequence[Any], trace: Callable[..., TracedGraph], report: OnVerdict
) -> Any:
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    device, dtype = capture.device_of(tensors, {}), dtype_name(*(tensor.dtype for tensor in tensors))
    not_checked: str | None = None

    def attempt(step: Callable[[], Any]) -> Any:
        nonlocal not_checked
        try:
            with _disable_current_modes(), torch.no_grad():
                return None if not_checked else step()
        except Exception as error:  # A failure of the check must not affect the program.
            not_checked = str(NotChecked.from_error(error))
            return None

    if traced := attempt(lambda: trace(args)):
        tensors += traced.constants
    before = attempt(lambda: [to_host(tensor, copy=True) for tensor in tensors])
    outputs = compiled(*args)
    wrong = attempt(lambda: _judge(traced, tensors, before, outputs))
    report(
        OpVerdict(GRAPH, device, dtype, wrong, not_checked),
        lambda: OpCall(device, capture.inputs_of(tensors, before, device), traced.nodes, traced.returned),
    )
    return outputs


def _judge(traced: TracedGraph, tensors: list[Tensor], before: list[Tensor], outputs: Any) -> OpError | None:
    """Checks the outputs, then the inputs. The graph must change its inputs just as eager mode does."""
    if traced.writes and len({tensor.untyped_storage()._cdata for tensor in tensors}) < len(tensors):
        raise NotChecked("it has in-place ops and its inputs share memory")
    got = [to_host(y) for y in (*outputs, *tensors) if isinstance(y, Tensor)]
    exact = interpreter.in_fp64(traced, before, draw=None)
    if [y.shape for y in got] != [y.shape for y in exact]:
        return OpError("wrong_shape", "The compiled graph's results have other shapes than in eager mode.")

    noise = [torch.zeros(y.shape, dtype=torch.float64) for y in exact]
    for draw in range(SIMULATIONS + 1):
        results = enumerate(zip(got, exact, noise, strict=True))
        errors = (_compare(*result, number, len(traced.returned)) for number, result in results)
        if (wrong := next(filter(None, errors), None)) is None or draw == SIMULATIONS:
            break
        simulated = zip(noise, interpreter.in_fp64(traced, before, draw), exact, strict=True)
        noise = [torch.fmax(largest, (noisy.double() - y.double()).abs()) for largest, noisy, y in simulated]
    return wrong


def _compare(got: Tensor, exact: Tensor, noise: Tensor, number: int, outputs: int) -> OpError | None:
    """`noise` is the largest change that simulated rounding has made to each element."""
    allowed: Tensor | float = 0.0
    if got.is_floating_point():
        allowed = tolerances.stored(exact, got.dtype) + torch.fmax(noise, tolerances.row_rms(noise))
    ratios = own_errors(got, exact, allowed, strict=False)
    if not got.is_floating_point():
        ratios = ratios.masked_fill(noise > 0, 0)
    if not (wrong := mismatch(got, exact, allowed, ratios, "result")):
        return None
    where = f"output {number}" if number < outputs else f"input {number - outputs} after the call"
    return replace(wrong, detail=f"In the graph's {where}, {wrong.detail}", result=number)
