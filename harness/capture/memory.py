"""Copies the memory that a call must leave alone, before the call and after it."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import xxhash
from torch import Tensor

from harness.capture.host import storage_id, storage_of, to_host
from harness.ops import GRIDS, HostTensor, Untouched
from harness.saved_calls import dtype_name, strided_view, view_end
from reference import in_threads

_MARGIN = 256
"""The number of elements on each side of a written view that must not change."""
_LONGEST_SPAN = 1 << 24
"""The gaps in a view are checked up to this many elements from its start."""
_LARGEST_COPY = 1 << 18
"""An input on the CPU with more elements than this is hashed instead of copied."""
_BYTES_PER_HASH = 1 << 23

Later = Callable[[], Untouched]
"""Called after the op. Returns some memory as it was before the op, and as it is now."""


def read_only(tensor: Tensor, source: str) -> tuple[HostTensor, Later]:
    """Returns an input's values, and a function that later shows whether the op has changed them."""
    if (
        tensor.numel() > _LARGEST_COPY
        and tensor.device.type == "cpu"
        and dtype_name(tensor.dtype) not in GRIDS
    ):
        shared = to_host(tensor, source)
        if shared.sparse is None and (shared.raw.flags.c_contiguous or shared.raw.flags.f_contiguous):
            digests = hashes(shared)
            return shared, lambda: Untouched(digests, hashes(shared), is_input=True, start=None)
    before = to_host(tensor, source, copy=True)
    return before, lambda: Untouched(before, to_host(tensor, source), is_input=True)


def hashes(x: HostTensor) -> HostTensor:
    """Hashes the tensor's memory in parts, so that threads can share the work. Returns one hash a part."""
    data = x.raw.ravel("K").view(np.uint8)
    parts = [data[start : start + _BYTES_PER_HASH].data for start in range(0, len(data), _BYTES_PER_HASH)]
    digests = in_threads(_hash, parts)
    return HostTensor(np.array(digests, np.uint64), "uint64")


def _hash(data: memoryview) -> int:
    state = xxhash.xxh3_64()
    state.update(data)  # Unlike the one-step function, this lets other threads run in every release.
    return state.intdigest()


def around(written: Sequence[Tensor], tensors: Sequence[Tensor]) -> Iterator[Later]:
    """Copies the memory next to the `written` tensors, and in their gaps. `tensors` are all the call's."""
    groups: dict[int, list[Tensor]] = {}
    for tensor in written:
        if tensor.numel() and not tensor.is_sparse:
            groups.setdefault(storage_id(tensor), []).append(tensor)
    for storage, views in groups.items():
        first = views[0]
        size = storage_of(first).nbytes() // first.element_size()
        if (size == first.numel() and len(views) == 1) or any(view.dtype != first.dtype for view in views):
            continue
        source = f"memory{next(n for n, tensor in enumerate(tensors) if storage_id(tensor) == storage)}"
        start = min(int(view.storage_offset()) for view in views)
        end = max(view_end(view.shape, view.stride(), int(view.storage_offset())) for view in views)
        yield from _snapshot(first, source, max(0, start - _MARGIN), start)
        yield from _snapshot(first, source, end, min(size, end + _MARGIN))
        if len(views) > 1 or end - start > first.numel():
            mask = np.zeros(end - start, bool)
            for view in views:
                strided_view(mask[int(view.storage_offset()) - start :], view.shape, view.stride())[...] = (
                    True
                )
            yield from _snapshot(first, source, start, min(end, start + _LONGEST_SPAN), mask[:_LONGEST_SPAN])


def _snapshot(
    view: Tensor, source: str, start: int, end: int, written: np.ndarray | None = None
) -> Iterator[Later]:
    if end > start:
        memory = view.detach().as_strided((end - start,), (1,), start)
        before = to_host(memory, source, copy=True)
        yield lambda: Untouched(before, to_host(memory, source), False, written, start)
