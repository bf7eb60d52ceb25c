"""The worker's side of making a repro: watches an engine for the first wrong op, and tries cases."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_map

from harness.ops import OpCall, OpVerdict, Verbatim, aten
from harness.repro.script import parts_of


def first_wrong_op(work: Callable[[], Any], pending_file: Path) -> tuple[OpVerdict, OpCall | None] | None:
    first_failure = aten.FirstFailure()
    try:
        with aten.watching(first_failure.record, pending_file):
            work()
    except Exception:
        if not first_failure.failure:
            raise
    return first_failure.failure


def attempt(op_call: OpCall) -> OpVerdict | None:
    """Runs the source code that the repro would contain. Returns None if the call is correct or invalid."""
    parts, first_failure = parts_of(op_call), aten.FirstFailure(keeps_call=False)
    names = {"np": np, "torch": torch, "device": op_call.device, "data": parts.data}
    is_graph = op_call.returned is not None
    if is_graph:
        torch._dynamo.reset()
    action = compile(parts.action, "<repro>", "exec")
    with contextlib.suppress(Exception):
        exec(parts.setup, names)
        with aten.checking_graphs(first_failure.record) if is_graph else aten.watching(first_failure.record):
            for _ in range(op_call.repeats):
                exec(action, names)
                if first_failure.failure:
                    break
    return first_failure.failure[0] if first_failure.failure else None


def cut(op_call: OpCall, target: str, first: int, last: int) -> OpCall:
    """Keeps the nodes from `first` to `last` that `target` needs. The values that they read become inputs."""
    parts = parts_of(op_call)
    names: dict[str, Any] = {"np": np, "torch": torch, "device": "cpu", "data": parts.data}
    exec(parts.setup, names)

    def values_after(count: int) -> dict[str, Any]:
        with aten.switched_off("TorchDispatch"):
            nodes, inputs = op_call.nodes[:count], names["inputs"]()
            return aten.run_nodes(nodes, inputs, lambda _, func, args, kwargs: func(*args, **kwargs))

    def storages(value: Any) -> set[int]:
        return {tensor.untyped_storage()._cdata for tensor in aten.tensors_in(value)}

    values, needed, kept = values_after(last + 1), {target}, []
    for node in reversed(op_call.nodes[first : last + 1]):
        writes = getattr(getattr(aten.function_of(node), "_schema", None), "is_mutable", False)
        writes_needed = writes and storages(values[node.name]) & storages([values[name] for name in needed])
        if node.name in needed or writes_needed:
            kept.append(node)
            leaves, _ = tree_flatten([node.args, node.kwargs])
            needed |= {leaf.text for leaf in leaves if isinstance(leaf, Verbatim)} & values.keys()
    made = {node.name for node in kept}
    start = values_after(first)
    given = sorted(needed - made)
    if not kept or not all(isinstance(start.get(name), torch.Tensor) for name in given):
        return op_call
    renamed = {name: Verbatim(f"x{number}") for number, name in enumerate(given)}

    def rename(value: Any) -> Any:
        return renamed.get(value.text, value) if isinstance(value, Verbatim) else value

    nodes = tuple(
        replace(node, args=tree_map(rename, node.args), kwargs=tree_map(rename, node.kwargs))
        for node in reversed(kept)
    )
    tensors = [start[name] for name in given]
    inputs = aten.inputs_of(tensors, tensors, "cpu")
    return replace(op_call, inputs=inputs, nodes=nodes, returned=(target,) if target in made else ())
