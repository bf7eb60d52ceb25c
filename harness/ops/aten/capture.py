"""Turns live tensors and arguments into a `OpCall`, which is plain data."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.ops.op_call import Input, Node, OpCall, Storage, Verbatim

_SPARE = 64
_FAR = 4096
"""A view further into its storage than this keeps only its alignment, and that it is far in."""


def as_source(value: Any) -> Any:
    """An argument that is not a tensor."""
    if isinstance(value, torch.device):
        return "cpu" if value.type == "cpu" else Verbatim("device")
    if isinstance(value, (torch.dtype, torch.layout, torch.memory_format)):
        return Verbatim(str(value))
    return None if isinstance(value, torch.Generator) else value


def make_node(name: str, op: str, args: Any, kwargs: Any, refer: Callable[[Any], Any]) -> Node:
    """`refer` gives the source for a tensor. Lists become plain ones, which pickle without torch."""

    def plain(argument: Any) -> Any:
        if isinstance(argument, (list, tuple)):
            return list(map(plain, argument))
        return as_source(refer(argument))

    return Node(name, op, plain(args), {key: plain(value) for key, value in kwargs.items()})


def device_of(tensors: Sequence[Tensor], kwargs: Any) -> str:
    devices = [each.device for each in tensors] + [kwargs.get("device") or torch.device("cpu")]
    return str(next((each for each in devices if each.type != "cpu"), "cpu")).removesuffix(":0")


def inputs_of(tensors: Sequence[Tensor], values: Sequence[Tensor] | None, device: str) -> tuple[Input, ...]:
    """Layouts and aliasing come from `tensors`. Without `values`, the host's copies, they are left blank."""
    groups: dict[Any, list[int]] = {}
    for number, each in enumerate(tensors):
        groups.setdefault((each.untyped_storage()._cdata, each.dtype), []).append(number)
    inputs = {}
    for numbers in groups.values():
        first = tensors[numbers[0]]
        lowest = min(int(tensors[n].storage_offset()) for n in numbers)
        skipped = max(0, lowest // _FAR - 1) * _FAR
        views = {
            n: (
                tuple(tensors[n].shape),
                tuple(tensors[n].stride()),
                int(tensors[n].storage_offset()) - skipped,
            )
            for n in numbers
        }
        end = max(Input.end_of(*view) for view in views.values())
        size = max(end, min(first.untyped_storage().nbytes() // first.element_size() - skipped, end + _SPARE))
        memory = Storage(str(first.dtype), size, on_host=first.device.type == "cpu" != device)
        if values is not None:
            flat = torch.ones(
                size, dtype=torch.float32 if first.dtype == torch.bfloat16 else first.dtype
            ).numpy()
            memory = Storage(memory.dtype, size, memory.on_host, flat)
        for n, view in views.items():
            inputs[n] = Input(memory, *view)
            if values is not None:
                held = values[n].float() if first.dtype == torch.bfloat16 else values[n]
                np.copyto(inputs[n].view(), held.resolve_neg().numpy())
    return tuple(inputs[n] for n in range(len(tensors)))


def one_call(
    func: Any, args: Any, kwargs: Any, tensors: Sequence[Tensor], values: Sequence[Tensor] | None
) -> OpCall:
    names = iter(range(len(tensors)))
    node = make_node(
        "result",
        str(func),
        args,
        kwargs,
        lambda x: Verbatim(f"x{next(names)}") if isinstance(x, Tensor) else x,
    )
    device = device_of(tensors, kwargs)
    return OpCall(device, inputs_of(tensors, values, device), (node,))
