"""Gives each tensor's values a number in the log. A tensor that has not changed keeps its number."""

import struct
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from harness.call_log import NONE, SUMMARY, LogWriter, Relation, Tag
from harness.capture.fingerprints import (
    BLOCK,
    OUTSIDE_WRITE,
    Ledger,
    Memory,
    as_tensor,
    block_fingerprints,
    elements_of,
    fingerprint,
    numpy_type,
    parts_of,
    read,
    sketch_of,
)
from harness.capture.host import bytes_at, switched_off
from harness.ops import DeviceError, NotChecked
from harness.saved_calls import dtype_name

_SAMPLED_BYTES = 2048
"""NumPy or a file may change a large storage at any time. Hashing all of it at each read would take as long
as the model does, so this many of its bytes stand for it."""
_MOST_VIEWS = 256
_VALUE, _NEW, _VIEW, _PATCH = map(int, (Tag.VALUE, Relation.NEW, Relation.VIEW, Relation.PATCH))
_HEAD = struct.Struct(SUMMARY.format[:3])
"""The fingerprint and the norm."""


class Source(NamedTuple):
    """What probably made the values that no op wrote."""

    kernel: str | None
    """None for data."""
    place: Any
    """None if it is not known."""
    inputs: list[int]


class _Contents:
    """What is known of one storage."""

    latest = NONE
    """The value that was last written to it."""
    stamp: Any = None
    """Differs once the storage has changed. None if that cannot be told."""
    source = Source(None, None, [])
    is_lent = False
    """Whether code from outside ATen got hold of it since it was last read."""

    def __init__(self, log: LogWriter) -> None:
        self.log = log
        self.views: dict[Hashable, int] = {}


class Values:
    def __init__(
        self, ledger: Ledger, log: LogWriter, note_source: Callable[[Source, int, str], None]
    ) -> None:
        """`note_source` gets each value that no op wrote, and its device."""
        self._ledger, self._log, self._note_source = ledger, log, note_source

    def _contents(self, memory: Memory) -> _Contents:
        contents = memory.entry.logged
        if contents is None or contents.log is not self._log:  # A fork has a log of its own.
            contents = memory.entry.logged = _Contents(self._log)
        return contents

    def _add(self, memory: Memory, relation: int = _NEW, parent: int = NONE) -> int:
        try:
            elements = elements_of(memory)
        except DeviceError:
            raise
        except NotChecked:  # A CUDA graph is being captured.
            return self._add_unreadable(memory.tensor)
        return self._add_elements(elements, memory.tensor.dtype, memory.tensor.shape, relation, parent)

    def _add_elements(self, elements: np.ndarray, dtype: Any, shape: Any, relation: int, parent: int) -> int:
        norm, sketch = sketch_of(elements, dtype)
        summary = _HEAD.pack(fingerprint(elements), norm) + sketch.tobytes()
        return self._log.add((_VALUE, self._type(dtype, shape), relation, parent, summary))

    def _type(self, dtype: Any, shape: Any) -> int:
        if (number := self._log.known.get((dtype, shape))) is not None:
            return number
        return self._log.add_once((dtype, shape), Tag.TYPE, lambda: (dtype_name(dtype), list(shape)))

    def _add_unreadable(self, tensor: Tensor) -> int:
        return self._log.add((_VALUE, self._type(tensor.dtype, ()), _NEW, NONE, None))

    def _without_storage(self, tensor: Tensor, each: Callable[[Tensor], list[int]]) -> list[int]:
        if not tensor.numel():
            return [self._add_elements(np.zeros(0, np.float32), tensor.dtype, (0,), _NEW, NONE)]
        return [x for part in parts_of(tensor) for x in each(part)] or [self._add_unreadable(tensor)]

    def number(self, value: complex) -> int:
        """For what an op such as `item` returns."""
        dtype = {bool: torch.bool, int: torch.int64, float: torch.float64}.get(type(value), torch.complex128)
        return self._add_elements(np.array([value]), dtype, (), _NEW, NONE)

    def read(self, tensor: Tensor) -> list[int]:
        """One value, or one for each part of a tensor such as a sparse one."""
        if (entry := self._ledger.known(tensor)) and (known := entry.logged) and known.stamp == entry.blocks:
            value = known.views.get(_layout(tensor))  # A fast path, for what was read or written before.
            may_change = known.is_lent or entry.is_foreign or entry.is_shared
            if value is not None and known.log is self._log and not may_change:
                return [value]
        if not (memory := self._ledger.find(tensor)):
            return self._without_storage(tensor, self.read)
        contents, key = self._contents(memory), _layout(memory.tensor)
        self._has_changed(memory, contents)
        if (value := contents.views.get(key)) is None:
            if len(contents.views) > _MOST_VIEWS:
                contents.views.clear()
            if contents.latest == NONE:
                value = self._from_outside(memory, contents)
            else:
                value = contents.views[key] = self._add(memory, _VIEW, contents.latest)
        return [value]

    def _has_changed(self, memory: Memory, contents: _Contents) -> bool:
        """If it has, forgets what the storage held."""
        before, now = contents.stamp, _stamp(memory, contents.is_lent)
        contents.is_lent = False
        if now is None or now == before:
            return False
        contents.stamp = now
        if before is None or type(now) is not type(before):
            return False
        if memory.entry.is_foreign:
            contents.source = _Contents.source
        elif not contents.source.kernel:
            contents.source = Source(OUTSIDE_WRITE, None, [contents.latest] * (contents.latest != NONE))
        contents.latest = NONE
        contents.views.clear()
        return True

    def _from_outside(self, memory: Memory, contents: _Contents) -> int:
        value = contents.views[_layout(memory.tensor)] = self._add(memory)
        if memory.is_whole:
            contents.latest = value
        self._note_source(contents.source, value, memory.entry.device)
        return value

    def before_write(self, tensor: Tensor) -> None:
        """If an op writes only a part of a storage, what no op wrote in the rest must be in the log too."""
        if not (memory := self._ledger.find(tensor)) or memory.is_whole:
            return
        contents = self._contents(memory)
        is_blank = not (self._has_changed(memory, contents) or contents.views) and contents.source.kernel
        if contents.latest == NONE and not is_blank:
            with switched_off("TorchDispatch"):
                whole = as_tensor(memory.storage, tensor.dtype)
                self._from_outside(memory._replace(tensor=whole), contents)

    def write_new(self, result: Any) -> int | None:
        """A fast path for a small result on the CPU, whose fingerprint the ledger has just made."""
        entry = self._ledger.known(result)
        if (
            not entry
            or entry.logged
            or entry.size > BLOCK
            or entry.size != result.nbytes
            or not result.is_cpu
        ):
            return None
        if (known := entry.blocks[0]) is None or not result.is_contiguous():
            return None
        dtype, data = result.dtype, bytes_at(result.untyped_storage().data_ptr(), entry.size)
        norm, sketch = sketch_of(elements := np.frombuffer(data, numpy_type(dtype)), dtype)
        summary = _HEAD.pack(known, norm) + sketch.tobytes()
        value = self._log.add((_VALUE, self._type(dtype, result.shape), _NEW, NONE, summary))
        contents = entry.logged = _Contents(self._log)
        contents.latest, contents.stamp, contents.views[0, len(elements), dtype] = value, [known], value
        return value

    def write(self, tensor: Tensor, overwritten: list[int] | None = None, same_as: int = NONE) -> list[int]:
        """For an op's result. A copy of a whole storage keeps the number `same_as`."""
        if not (memory := self._ledger.find(tensor, True)):
            return self._without_storage(tensor, self.write)
        contents = self._contents(memory)
        if contents.latest != NONE and not memory.is_whole:
            value = self._add(memory, _PATCH, contents.latest)
        else:
            if overwritten is not None and contents.latest != NONE:
                overwritten.append(contents.latest)
            value = same_as if same_as != NONE and memory.is_whole else self._add(memory)
        contents.latest, contents.views = value, {_layout(memory.tensor): value}
        contents.stamp, contents.is_lent = _stamp(memory, False), False
        return [value]

    def latest(self, tensor: Tensor) -> int:
        """Reads nothing."""
        if (entry := self._ledger.known(tensor)) and entry.logged and entry.logged.log is self._log:
            return entry.logged.latest
        memory = self._ledger.find(tensor)
        return self._contents(memory).latest if memory else NONE

    def expect(self, tensor: Tensor, source: Source, is_allocated: bool = False) -> None:
        """Says where the tensor's values come from, if no op writes them."""
        if memory := self._ledger.find(tensor, is_allocated):
            contents = self._contents(memory)
            if source.kernel or contents.latest == NONE:
                contents.source = source
            if is_allocated:  # It may have been resized.
                contents.stamp = _stamp(memory, False)

    def is_blank(self, tensor: Tensor) -> bool:
        """Whether it was allocated, and nothing is known to have been written to it."""
        if not (memory := self._ledger.find(tensor)):
            return True
        contents = self._contents(memory)
        return contents.latest == NONE and not contents.views and contents.source.kernel is not None

    def lend(self, tensor: Tensor, source: Source) -> None:
        """Code from outside ATen may now write to it."""
        if memory := self._ledger.find(tensor):
            contents = self._contents(memory)
            if not contents.is_lent:
                self._has_changed(memory, contents)
                contents.stamp = contents.stamp or _stamp(memory, False) or _stamp(memory, True)
            contents.is_lent, contents.source = True, source

    def if_changed(self, tensor: Tensor) -> list[int]:
        """For a tensor that was lent to a kernel which has now run."""
        memory = self._ledger.find(tensor)
        return self.write(tensor) if memory and self._has_changed(memory, self._contents(memory)) else []


def _layout(tensor: Tensor) -> Hashable:
    """Equal for views of a storage that have the same elements in the same order."""
    if tensor.is_contiguous() and not tensor.is_conj():
        return tensor.storage_offset(), tensor.numel(), tensor.dtype
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj()


def _stamp(memory: Memory, read_again: bool) -> Any:
    """The ledger's fingerprints. It has none for the calls that a time budget leaves out."""
    entry = memory.entry
    if not (read_again or entry.is_foreign or entry.is_shared or None in entry.blocks):
        return entry.blocks.copy()
    try:
        if entry.size > BLOCK and entry.on_cpu and (entry.is_foreign or entry.is_shared):
            data = np.frombuffer(read(memory.storage, True, 0, entry.size), np.uint8)
            return fingerprint(data[:: entry.size // _SAMPLED_BYTES | 1].copy())
        if read_again or entry.size <= BLOCK:
            return block_fingerprints(memory.storage, entry.on_cpu, 0, entry.size)
    except DeviceError:
        raise
    except NotChecked:
        pass
    return None
