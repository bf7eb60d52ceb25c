"""Traces a compiled graph into a list of ATen ops, and runs that list eagerly on the CPU."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map

from harness.numerics import A
from harness.ops.aten import tolerances
from harness.ops.aten.capture import make_node
from harness.ops.aten.kinds import base_name, is_attention, kind_of
from harness.ops.aten.replay import OpReplay, tensors_in, to_host
from harness.ops.op_call import GETITEM, Node, Verbatim
from harness.ops.verdicts import NotChecked


@dataclass(frozen=True)
class TracedGraph:
    nodes: tuple[Node, ...]
    returned: tuple[str, ...]
    constants: list[Tensor]
    """Extra inputs, numbered after the call's own."""
    dtypes: dict[str, torch.dtype]
    writes: bool


def function_of(node: Node) -> Any:
    return operator.getitem if node.op == GETITEM else operator.attrgetter(node.op)(torch.ops)


def trace(graph: Any, args: Sequence[Any]) -> TracedGraph:
    """Uses fake tensors, so nothing is computed or drawn. Symbolic sizes become plain numbers."""

    def with_tensors(*tensors: Tensor) -> list[Tensor]:
        given = iter(tensors)
        outputs = graph(*(next(given) if isinstance(arg, Tensor) else arg for arg in args))
        return [output for output in outputs if isinstance(output, Tensor)]

    tensors = [arg.detach() for arg in args if isinstance(arg, Tensor)]
    module = make_fx(with_tensors, tracing_mode="fake", _allow_non_fake_inputs=True)(*tensors)
    names: dict[Any, str] = {}
    nodes: list[Node] = []
    constants: list[Tensor] = []
    dtypes: dict[str, torch.dtype] = {}
    returned: tuple[str, ...] = ()

    def refer(value: Any) -> Any:
        return Verbatim(names[value]) if isinstance(value, torch.fx.Node) else value

    for node in module.graph.nodes:
        if node.op == "placeholder":
            names[node] = f"x{len(names)}"
        elif node.op == "get_attr":
            names[node] = f"x{len(tensors) + len(constants)}"
            constants.append(getattr(module, node.target))
        elif node.op == "output":
            returned = tuple(names[output] for output in node.args[0])
        else:
            if node.target is not operator.getitem:
                if not isinstance(node.target, torch._ops.OpOverload):
                    raise NotChecked("it has control flow, or sizes that depend on values")
                if kind_of(node.target) == "random":
                    raise NotChecked("it draws random numbers")
            names[node] = name = f"t{len(nodes)}"
            op = GETITEM if node.target is operator.getitem else str(node.target)
            nodes.append(make_node(name, op, node.args, node.kwargs, refer))
            if results := tensors_in(node.meta.get("val")):
                dtypes[name] = results[0].dtype
    writes = any(node.op != GETITEM and function_of(node)._schema.is_mutable for node in nodes)
    return TracedGraph(tuple(nodes), returned, constants, dtypes, writes)


def run_nodes(
    nodes: Sequence[Node], inputs: Sequence[Tensor], step: Callable[[Node, Any, Any, Any], Any]
) -> dict[str, Any]:
    """Returns every value by name. `step` takes a node, its function, and its live arguments."""
    values: dict[str, Any] = {f"x{number}": x for number, x in enumerate(inputs)}

    def live(value: Any) -> Any:
        if not isinstance(value, Verbatim):
            return torch.device(value) if value == "cpu" else value
        if value.text.startswith("torch."):
            return getattr(torch, value.text.removeprefix("torch."))
        return torch.device("cpu") if value.text == "device" else values[value.text]

    for node in nodes:
        values[node.name] = step(node, function_of(node), *tree_map(live, [node.args, node.kwargs]))
    return values


def in_fp64(traced: TracedGraph, before: Sequence[Tensor], draw: int | None) -> list[Tensor]:
    """Returns the outputs, then the inputs. If given, `draw` seeds simulated rounding errors in each op."""
    generator = torch.Generator().manual_seed(draw or 0)

    def step(node: Node, func: Any, args: Any, kwargs: Any) -> Any:
        if func is operator.getitem or (kind_of(func) == "passive" and "empty" not in node.op):
            return None if "_assert" in node.op else func(*args, **kwargs)
        dtype = traced.dtypes.get(node.name, torch.int64)
        replay = OpReplay(func, args, kwargs, tensors_in([args, kwargs]))
        if func._schema.is_mutable:
            results = tensors_in(func(*args, **kwargs))
        else:
            results = replay.exact(floats=dtype.is_floating_point)
        rounds = base_name(func) in ("_to_copy", "copy") or replay.kind not in ("moves", "selects", "passive")
        if draw is not None and dtype.is_floating_point and rounds:
            results[0].add_(_noise(replay, results[0], dtype, generator))
        if is_attention(func):  # The replay has only the first result. Copies of it stand in for the others.
            results += results[:1] * 8
        returns = func._schema.returns
        several = len(returns) > 1 or "[]" in str(returns[0].type) or "List" in str(returns[0].type)
        return results if several else results[0]

    inputs = [x.to(torch.float64 if x.is_floating_point() else x.dtype, copy=traced.writes) for x in before]
    with torch.autocast("cpu", enabled=False):
        values = run_nodes(traced.nodes, inputs, step)
    return [to_host(values[name]) for name in traced.returned] + inputs


def _noise(replay: OpReplay, y: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Twice the real rounding error, so that a choice which rounding could flip probably does flip."""
    size = 2 * (tolerances.stored(y, dtype) + A * y.abs())
    if replay.kind == "matmul":
        size = size + A * math.sqrt(tolerances.terms(replay, y)) * (2 * tolerances.row_rms(y) + y.abs())
    elif replay.kind == "sum":
        terms, power = tolerances.terms(replay, y), -0.5 if replay.name == "mean" else 0.5
        spread = tolerances.row_rms(replay.args[0].double().flatten()) * terms**power
        size = size + A * math.sqrt(terms) * (2 * spread.squeeze())
    elif replay.kind == "pointwise":
        size = size + (2 * A if replay.name in tolerances.NEAR_ZERO_IS_ABSOLUTE else 0)
    elif replay.kind != "moves":
        scale = y.abs() if replay.name == "_softmax" else tolerances.row_rms(y)
        size = size + 4 * tolerances.roundoff(dtype) * scale
    uniform = torch.empty(y.shape, dtype=y.dtype).uniform_(-1, 1, generator=generator)
    return size.nan_to_num(0.0, 0.0) * uniform
