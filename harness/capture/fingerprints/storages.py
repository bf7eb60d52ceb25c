"""Reads the bytes of a storage on any device, and makes fingerprints of them. No dispatch mode sees that."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor, UntypedStorage

from harness.capture.host import PLAIN, bytes_at, switched_off, tensors_in, to_host
from harness.ops import DeviceError, NotChecked
from harness.saved_calls import view_end

BLOCK = 1 << 17
"""The bytes that share a fingerprint. An op on a slice of a large storage reads only the blocks of it."""
_BYTES_AT_ONCE = BLOCK << 7
"""Limits the host memory that the copy of a device's storage takes. A larger copy would get fresh pages."""


fingerprint: Callable[[Any], int] = xxhash.xxh3_64_intdigest
"""Of any contiguous bytes. It is the same in every process and on every machine."""


class Layout(NamedTuple):
    """Where a tensor's elements are in its storage."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    item: int
    """The bytes in an element."""

    @staticmethod
    def of(tensor: Tensor) -> "Layout":
        return Layout(tensor.shape, tensor.stride(), int(tensor.storage_offset()), tensor.element_size())

    @property
    def span(self) -> tuple[int, int]:
        """In bytes."""
        return self.offset * self.item, view_end(self.shape, self.strides, self.offset) * self.item

    def view(self, data: Any, dtype: Any) -> np.ndarray:
        """The elements in `data`, which holds the span. A dimension that only repeats them has length 1."""
        shape = [length if stride else 1 for length, stride in zip(self.shape, self.strides, strict=True)]
        return np.ndarray(shape, dtype, data, 0, [stride * self.item for stride in self.strides])


def plain(tensor: Tensor) -> Tensor | None:
    """The dense tensor whose storage holds this one's values as they are, if there is one."""
    if type(tensor) not in PLAIN and type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        inner = parts_of(tensor)
        is_same = len(inner) == 1 and (inner[0].shape, inner[0].dtype) == (tensor.shape, tensor.dtype)
        return plain(inner[0]) if is_same else None
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta or tensor._is_zerotensor():
        return None
    return tensor


def parts_of(tensor: Tensor) -> list[Tensor]:
    """The tensors inside a subclass, or a sparse or nested tensor."""
    if hasattr(tensor, "__tensor_flatten__"):
        return tensors_in([getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]])
    with switched_off("TorchDispatch"):
        if tensor.is_sparse:
            return [tensor._values(), tensor._indices()]
        return [tensor.values()] if tensor.is_nested or "sparse" in str(tensor.layout) else []


def as_tensor(storage: UntypedStorage, dtype: torch.dtype) -> Tensor:
    """The whole storage. Call it, and use the result, with `TorchDispatch` switched off."""
    length = storage.nbytes() // torch.empty(0, dtype=dtype, device="cpu").element_size()
    try:
        if storage.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise NotChecked("cuda_graph")
        return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, 0, (length,), (1,))
    except getattr(torch, "AcceleratorError", ()) as error:  # After an error, CUDA refuses every call.
        raise DeviceError(error) from error


def read(storage: UntypedStorage, on_cpu: bool, start: int, end: int) -> Any:
    """A buffer with these bytes. On the CPU it is the storage's own memory, so use it at once."""
    if on_cpu:
        return bytes_at(storage.data_ptr() + start, end - start)
    with switched_off("TorchDispatch"):
        return to_host(as_tensor(storage, torch.uint8)[start:end]).raw


def block_fingerprints(storage: UntypedStorage, on_cpu: bool, start: int, end: int) -> list[int]:
    if end - start <= BLOCK:
        return [fingerprint(read(storage, on_cpu, start, end))]
    found = []
    for at in range(start, end, _BYTES_AT_ONCE):
        data = memoryview(read(storage, on_cpu, at, min(end, at + _BYTES_AT_ONCE)))
        found += [fingerprint(data[block : block + BLOCK]) for block in range(0, len(data), BLOCK)]
    return found
