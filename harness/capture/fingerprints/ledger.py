"""Keeps the fingerprints of each storage, and lists the changes that no watched op made."""

import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from harness.capture.fingerprints.storages import (
    BLOCK,
    Layout,
    block_fingerprints,
    fingerprint,
    parts_of,
    plain,
    read,
)
from harness.capture.host import PLAIN, bytes_at, device_of, switched_off
from harness.capture.observer import OnVerdict
from harness.ops import OpVerdict
from harness.saved_calls import dtype_name

Locate = Callable[[], OnVerdict]
"""Returns what takes a verdict later, and gives it the line and module where the program is now."""

OUTSIDE_WRITE = "a write to a tensor"
"""Used as the op's name."""
_MOST_CREDIT, _CREDIT_PER_WRITE = 1 << 28, 1 << 12
"""Weights are read over and over, and hashing them each time would take as long as the model does. So the
bytes that are hashed for a repeated read of a large tensor are limited by a credit, which writes earn:
their own bytes, and a fixed amount."""
_MOST_HELD, _LARGEST_HELD = 8, 1 << 26
_use_count = getattr(torch._C, "_storage_Use_Count", lambda storage: None)
"""Older builds for the CPU lack it. What they hold is compared when it is read, or when the watch ends."""


class Entry:
    """What is known of one storage."""

    device = "cpu"
    on_cpu = True
    """Whether its memory can be read directly. That holds for the simulated device too."""
    is_foreign = False
    """Whether NumPy or a file owns the memory, and may change it."""
    is_shared = False
    """Whether another process or a collective may change it at any time."""
    is_compared = False
    """Whether it has been compared since it was written."""
    changes = 0
    """How many changes have been found that no watched op made. A later one may undo an earlier one."""
    has_poison = False
    """Whether some of it may be uninitialised."""
    suspect: OnVerdict | None = None
    """Reports at the line where other code probably got hold of it, since it was last compared."""
    writers: tuple[int, ...] = ()
    """The threads whose running ops write to it."""
    saves: Any = None
    """See `saved.py`."""
    logged: Any = None
    """What the call log has of it."""

    def __init__(self, weak: Any, blocks: list[int | None], size: int, dtype: torch.dtype) -> None:
        self._weak, self.size, self.dtype = weak, size, dtype
        self.blocks = blocks
        """The fingerprints. None where the bytes are not known, and so are data."""

    def storage(self) -> UntypedStorage | None:
        """None once it has been freed."""
        if (storage := self._weak()) is not None and hasattr(storage, "_fix_weakref"):
            storage._fix_weakref()
        return storage

    def forget(self, size: int | None = None) -> None:
        self.size = self.size if size is None else size
        self.blocks = [None] * -(-self.size // BLOCK)
        self.is_compared, self.suspect = False, None


class Memory(NamedTuple):
    """A tensor's part of a storage."""

    tensor: Tensor
    storage: UntypedStorage
    entry: Entry

    @property
    def is_whole(self) -> bool:
        tensor, size = self.tensor, self.entry.size
        if tensor.numel() * tensor.element_size() != size:
            return False
        return tensor.is_contiguous() or (0 not in tensor.stride() and Layout.of(tensor).span == (0, size))

    @property
    def part(self) -> Layout | None:
        """None for the whole storage."""
        return None if self.is_whole else Layout.of(self.tensor)

    def span(self) -> tuple[int, int]:
        """In bytes. It may be wider than the tensor."""
        return (0, self.entry.size) if self.entry.size <= BLOCK else Layout.of(self.tensor).span


class Ledger:
    """Its callers hold `one_at_a_time`."""

    def __init__(self, report: OnVerdict) -> None:
        self._report = report
        self._entries: dict[int, Entry] = {}
        self._credit = _MOST_CREDIT
        self.held: dict[Entry, UntypedStorage] = {}
        """Storages that a kernel may be filling. If no op reads them, they are compared when dropped."""

    def find(self, tensor: Tensor, is_result: bool = False) -> Memory | None:
        """None if the tensor has no bytes that can be read."""
        try:
            if (inner := plain(tensor)) is None or not inner.numel():
                return None
            storage = inner.untyped_storage()
            size = storage.nbytes()
            if (entry := self._entries.get(storage._cdata)) is None:
                if not (size and storage.data_ptr()):
                    return None
                entry = self._add(storage, [], 0, tensor.dtype)
                if not tensor.is_cpu:
                    entry.device, entry.on_cpu = device_of([tensor], {}), inner.is_cpu
                entry.is_foreign = not is_result and not getattr(storage, "resizable", lambda: True)()
        except RuntimeError:  # The tensors of functorch have no storage.
            return None
        if size != entry.size:
            entry.forget(size)
        return Memory(inner, storage, entry) if size else None

    def _add(self, storage: UntypedStorage, blocks: list[int | None], size: int, dtype: torch.dtype) -> Entry:
        key = storage._cdata
        weak = weakref.ref(storage, functools.partial(self._entries.pop, key))
        entry = self._entries[key] = Entry(weak, blocks, size, dtype)
        return entry

    def are_unchanged(self, tensors: Sequence[Tensor]) -> bool:
        """A fast path for an op's inputs. If it returns false, each must be found and compared."""
        for tensor in tensors:
            if type(tensor) not in PLAIN:
                return False
            storage = tensor.untyped_storage()
            entry = self._entries.get(storage._cdata)
            if entry is None or entry.suspect or entry.has_poison or entry.writers:
                return False
            if (size := entry.size) > BLOCK:
                if not (
                    entry.is_foreign or (entry.is_compared and self._credit <= 0 and tensor.nbytes > BLOCK)
                ):
                    return False
                continue
            if not (size and entry.on_cpu and size == storage.nbytes()):
                return False
            if fingerprint(bytes_at(storage.data_ptr(), size)) != entry.blocks[0]:
                return False
        return True

    def add_small(self, result: Any) -> bool:
        """A fast path for an op's result. If it returns false, the result must be found and noted."""
        if type(result) is not Tensor or not result.is_cpu:
            return False
        storage = result.untyped_storage()
        size, address = storage.nbytes(), storage.data_ptr()
        if not (address and 0 < size <= BLOCK) or storage._cdata in self._entries:
            return False
        self._add(storage, [fingerprint(bytes_at(address, size))], size, result.dtype)
        if self._credit < _MOST_CREDIT:
            self._credit += _CREDIT_PER_WRITE + size
        return True

    def known(self, tensor: Any) -> Entry | None:
        """A fast path for `find`, which adds no entry and does not notice a resized storage."""
        try:
            is_plain = type(tensor) in PLAIN and not tensor.is_nested
            return self._entries.get(tensor.untyped_storage()._cdata) if is_plain else None
        except RuntimeError:  # It has no storage.
            return None

    def entry_of(self, storage: UntypedStorage) -> Entry | None:
        return self._entries.get(storage._cdata)

    def forget(self, tensor: Tensor) -> Entry | None:
        """Whatever its storage holds at the next read is then data."""
        if plain(tensor) is None:
            for part in parts_of(tensor):
                self.forget(part)
            return None
        try:
            entry = self.entry_of(plain(tensor).untyped_storage())  # type: ignore[union-attr]
        except RuntimeError:
            return None
        if entry:
            entry.forget()
            self.held.pop(entry, None)
        return entry

    def compare(self, memory: Memory, always: bool = True) -> None:
        """Lists a change. Without `always`, a large tensor may be left to a later read."""
        entry = memory.entry
        start, end = memory.span()
        if not (always or entry.suspect):
            if entry.is_foreign or entry.is_shared:
                return
            if entry.is_compared and end - start > BLOCK:
                if self._credit <= 0:
                    return
                self._credit -= end - start
        self._compare(memory.storage, entry, start, end)

    def _compare(self, storage: UntypedStorage, entry: Entry, start: int, end: int) -> None:
        if entry.writers:
            if entry.writers != (threading.get_ident(),):
                return
            entry.writers = ()  # Its op raised an error, maybe halfway.
            entry.forget()
        suspect = entry.suspect
        if suspect:
            start, end, entry.suspect = 0, entry.size, None
            self.held.pop(entry, None)
        has_changed = self._renew(storage, entry, start, end)
        entry.is_compared = not has_changed
        if not has_changed:
            return
        entry.changes += 1
        if end - start < entry.size:  # Otherwise one write would be listed again for each slice of it.
            self._renew(storage, entry, 0, entry.size)
        entry.is_shared |= entry.on_cpu and storage.is_shared()
        if not entry.is_shared and (suspect or not entry.is_foreign):
            dtype = dtype_name(entry.dtype)
            verdict = OpVerdict(OUTSIDE_WRITE, entry.device, dtype, not_checked="outside_write")
            (suspect or self._report)(verdict, None)

    def _renew(self, storage: UntypedStorage, entry: Entry, start: int, end: int) -> bool:
        """Fingerprints the blocks that hold these bytes. Returns whether a known one has changed."""
        first, last = start // BLOCK, -(-min(end, entry.size) // BLOCK)
        if first >= last:
            return False
        old = entry.blocks[first:last]
        new = block_fingerprints(storage, entry.on_cpu, first * BLOCK, min(last * BLOCK, entry.size))
        entry.blocks[first:last] = new
        return old != new and any(x is not None and x != y for x, y in zip(old, new, strict=True))

    def note_write(self, memory: Memory, whole_storage: bool = False) -> None:
        """For a write that is accounted for."""
        entry = memory.entry
        start, end = (0, entry.size) if whole_storage else memory.span()
        self._renew(memory.storage, entry, start, end)
        entry.is_compared = False
        self._credit = min(_MOST_CREDIT, self._credit + _CREDIT_PER_WRITE + end - start)

    def fingerprint(self, memory: Memory) -> int:
        """Of the tensor's own elements, as they were when it was last compared or written."""
        part = memory.part
        return fingerprint_of_part(memory.storage, memory.entry, part) if part else _of_whole(memory.entry)

    def fingerprint_of_whole(self, storage: UntypedStorage, entry: Entry) -> int:
        if storage.nbytes() != entry.size:
            entry.forget(storage.nbytes())
        self._compare(storage, entry, 0, entry.size)
        return _of_whole(entry)

    def current(self, tensor: Tensor) -> Hashable:
        """Compares the tensor. The result is equal for two calls only if it has not changed in between."""
        if not (memory := self.find(tensor)):
            raise ValueError("The tensor has no storage to read.")
        self.compare(memory)
        start, end = memory.span()
        blocks = memory.entry.blocks[start // BLOCK : -(-end // BLOCK)]
        return memory.tensor.storage_offset(), memory.entry.changes, *blocks

    def suspect(self, memory: Memory, report: OnVerdict) -> None:
        """From here, other code may write to the storage, and the program may show it without any op."""
        memory.entry.suspect = report
        if memory.entry.size <= _LARGEST_HELD:
            self.held[memory.entry] = memory.storage
            if len(self.held) > _MOST_HELD:
                del self.held[next(iter(self.held))]

    def release_dropped(self) -> None:
        for entry, storage in list(self.held.items()):
            if _use_count(storage._cdata) == 1:
                del self.held[entry]
                self._compare_last(storage, entry)

    def compare_all(self) -> None:
        for entry in list(self._entries.values()):
            if (storage := entry.storage()) is not None:
                self._compare_last(storage, entry)
        self.held.clear()

    def _compare_last(self, storage: UntypedStorage, entry: Entry) -> None:
        is_ours = entry.suspect or not (entry.is_foreign or entry.is_shared)
        if is_ours and storage.nbytes() == entry.size and any(entry.blocks):
            self._compare(storage, entry, 0, entry.size)


@functools.cache
def can_follow_storages() -> bool:
    """Whether a storage's Python object lives as long as the storage. It does from torch 2.2 on."""
    with switched_off("TorchDispatch"):
        tensor = torch.empty(1, device="cpu")
    return weakref.ref(tensor.untyped_storage())() is not None


def _of_whole(entry: Entry) -> int:
    blocks = [block or 0 for block in entry.blocks]
    return blocks[0] if len(blocks) == 1 else fingerprint(np.array(blocks, np.uint64))


def fingerprint_of_part(storage: UntypedStorage, entry: Entry, part: Layout) -> int:
    start, end = part.span
    if end > entry.size:
        return 0
    elements = part.view(
        read(storage, entry.on_cpu, start, end), f"u{part.item}" if part.item < 16 else "c16"
    )
    return fingerprint(np.ascontiguousarray(elements))
