"""The worker's side of making a repro: watches an engine for the first wrong op, and tries cases."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from harness.ops.aten import capture, graphs, interpreter
from harness.ops.aten.first_failure import Lookout
from harness.ops.aten.mode import watching
from harness.ops.aten.replay import mapped, switched_off, tensors_in
from harness.ops.op_call import Source, Suspect
from harness.ops.verdicts import Seen
from harness.repro.script import parts_of


def first_wrong_op(work: Callable[[], Any], trail: Path) -> tuple[Seen, Suspect | None] | None:
    lookout = Lookout(trail)
    try:
        with watching(lookout):
            work()
    except Exception:
        if not lookout.found:
            raise
    return lookout.found


def attempt(suspect: Suspect) -> Seen | None:
    """Runs the case's own source. One that is not a valid call is not wrong."""
    parts, lookout = parts_of(suspect), Lookout(keeps_case=False)
    names = {"np": np, "torch": torch, "device": suspect.device, "data": parts.data}
    if suspect.returned is not None:
        torch._dynamo.reset()
    action = compile(parts.action, "<repro>", "exec")
    with contextlib.suppress(Exception):
        exec(parts.setup, names)
        with graphs.checking(lookout.saw) if suspect.returned is not None else watching(lookout):
            for _ in range(suspect.repeats):
                exec(action, names)
                if lookout.found:
                    break
    return lookout.found[0] if lookout.found else None


def cut(suspect: Suspect, target: str, first: int, last: int) -> Suspect:
    """The nodes from `first` to `last` that `target` needs. What they read becomes inputs."""
    names = {"np": np, "torch": torch, "device": "cpu", "data": (parts := parts_of(suspect)).data}
    exec(parts.setup, names)
    make: Any = names["inputs"]

    def values_after(count: int) -> dict[str, Any]:
        with switched_off("TorchDispatch"):
            return interpreter.run(
                suspect.nodes[:count], make(), lambda _, func, args, kwargs: func(*args, **kwargs)
            )

    def storages(value: Any) -> set[int]:
        return {each.untyped_storage()._cdata for each in tensors_in(value)}

    values, needed, kept = values_after(last + 1), {target}, []
    for node in reversed(suspect.nodes[first : last + 1]):
        writes = getattr(getattr(interpreter.function_of(node), "_schema", None), "is_mutable", False)
        if node.name in needed or (
            writes and storages(values[node.name]) & storages([values[name] for name in needed])
        ):
            kept.append(node)
            mapped(
                [node.args, node.kwargs],
                lambda x: needed.add(x.text) if isinstance(x, Source) and x.text in values else None,
            )
    made = {node.name for node in kept}
    start = values_after(first)
    given = sorted(needed - made)
    if not kept or not all(isinstance(start.get(name), torch.Tensor) for name in given):
        return suspect
    renamed = {name: Source(f"x{number}") for number, name in enumerate(given)}

    def rename(value: Any) -> Any:
        return renamed.get(value.text, value) if isinstance(value, Source) else value

    nodes = tuple(
        replace(node, args=mapped(node.args, rename), kwargs=mapped(node.kwargs, rename))
        for node in reversed(kept)
    )
    tensors = [start[name] for name in given]
    inputs = capture.inputs_of(tensors, tensors, "cpu")
    return replace(suspect, inputs=inputs, nodes=nodes, returned=(target,) if target in made else ())
