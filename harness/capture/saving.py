"""Turns live tensors and arguments into an `OpCall`, which is plain data."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.capture.host import device_of, map_lists, storage_id, storage_of
from harness.saved_calls import Input, Node, OpCall, Storage, Verbatim, view_end

_SPARE_ELEMENTS = 64
_LARGE_OFFSET = 4096
"""A larger storage offset is reduced by a multiple of this. It keeps its alignment, and stays large."""


def make_node(name: str, op: str, args: Any, kwargs: Any, refer: Callable[[Any], Any]) -> Node:
    """Makes a `Node` that unpickles without torch. `refer` replaces a tensor with its name."""

    def plain(argument: Any) -> Any:
        if isinstance(argument, torch.device):
            return "cpu" if argument.type == "cpu" else Verbatim("device")
        if isinstance(argument, (torch.dtype, torch.layout, torch.memory_format)):
            return Verbatim(str(argument))
        return None if isinstance(argument, (torch.Generator, torch.ScriptObject)) else refer(argument)

    return Node(
        name, op, map_lists(plain, args), {key: map_lists(plain, value) for key, value in kwargs.items()}
    )


def inputs_of(
    tensors: Sequence[Tensor], values: Sequence[Tensor] | None, device: str, whole: bool = False
) -> tuple[Input, ...]:
    """Describes a call's inputs, with the layouts and aliasing of `tensors`.

    `values` are their host copies, or None to keep no values. Each storage is cut down to the part around its
    views, unless `whole` is true.
    """
    on_host = [tensor.device.type == "cpu" != device for tensor in tensors]
    if values is not None:  # An op such as `t_` has changed its operand's shape by now.
        tensors = [x if x.shape == copy.shape else copy for x, copy in zip(tensors, values, strict=True)]
    groups: dict[Any, dict[int, Tensor]] = {}
    for number, tensor in enumerate(tensors):
        groups.setdefault((storage_id(tensor), tensor.dtype), {})[number] = tensor
    inputs = {}
    for aliases in groups.values():
        first_number, first = next(iter(aliases.items()))
        lowest = min(int(x.storage_offset()) for x in aliases.values())
        skipped = 0 if whole else max(0, lowest // _LARGE_OFFSET - 1) * _LARGE_OFFSET
        end = max(view_end(x.shape, x.stride(), int(x.storage_offset())) for x in aliases.values())
        stored = storage_of(first).nbytes() // first.element_size()
        size = max(end, stored if whole else min(stored, end + _SPARE_ELEMENTS)) - skipped
        storage = Storage(str(first.dtype), size, on_host[first_number])
        for number, x in aliases.items():
            offset = int(x.storage_offset()) - skipped
            inputs[number] = Input(storage, tuple(x.shape), x.stride(), offset, x.is_conj())
    in_order = tuple(inputs[number] for number in range(len(tensors)))
    return in_order if values is None else _filled(in_order, values)


def with_values(call: OpCall, values: Sequence[Tensor]) -> OpCall:
    return replace(call, inputs=_filled(call.inputs, values))


def _filled(inputs: Sequence[Input], values: Sequence[Tensor]) -> tuple[Input, ...]:
    storages: dict[Storage, Storage] = {}
    filled = []
    for x, given in zip(inputs, values, strict=True):
        held_as = _dtype_for_numpy(getattr(torch, x.storage.dtype.removeprefix("torch.")))
        if x.storage not in storages:
            storages[x.storage] = replace(x.storage, values=torch.ones(x.storage.size, dtype=held_as).numpy())
        filled.append(replace(x, storage=storages[x.storage]))
        # After `numpy()` on the program's own tensor, the program could never resize it.
        value = given.detach().to(held_as, copy=True).resolve_conj().resolve_neg().numpy()
        np.copyto(filled[-1].view(), value.conj() if x.conjugated else value)
    return tuple(filled)


def _dtype_for_numpy(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which NumPy can hold these values. NumPy has no bf16, no 8-bit floats and no complex32."""
    if dtype.is_floating_point and dtype not in (torch.float16, torch.float64):
        return torch.float32
    return torch.complex64 if dtype == torch.complex32 else dtype


def one_call(
    func: Any, args: Any, kwargs: Any, tensors: Sequence[Tensor], values: Sequence[Tensor] | None
) -> OpCall:
    names = (Verbatim(f"x{number}") for number in itertools.count())
    node = make_node("result", str(func), args, kwargs, lambda x: next(names) if isinstance(x, Tensor) else x)
    device = device_of(tensors, kwargs)
    inputs = inputs_of(tensors, values, device, whole="as_strided" in node.op)
    named = dict(zip((parameter.name for parameter in func._schema.arguments), args, strict=False)) | kwargs
    return OpCall(device, inputs, (node,), options=tuple(key for key, x in named.items() if x is True))
