"""Queues small calls that repeat one that was right, so that many can be checked together.

A language model makes thousands of them for each token, and widening a weight to fp64 for each token would
take several times as long as the model does.
"""

import contextlib
import functools
import itertools
import math
import os
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from harness.numerics import Shortcut
from harness.ops.aten import capture, memory
from harness.ops.aten.checking import one_at_a_time
from harness.ops.aten.graphs import OnVerdict, autograd_node
from harness.ops.aten.host import storage_id, storage_of, switched_off, to_cpu, to_host
from harness.ops.aten.kinds import OpInfo, info_of
from harness.ops.aten.metadata import signature_by
from harness.ops.aten.recording import Recording, raised
from harness.ops.aten.stacking import (
    SMALLEST_WEIGHT,
    CallKind,
    QueuedCall,
    check_alone,
    kind_of,
    right_together,
    with_weight,
)
from harness.ops.op_call import OpCall
from harness.ops.recorded import HostTensor
from harness.ops.torch_flags import allowed_shortcuts
from harness.ops.verdicts import DeviceError, NotChecked, OpError, OpVerdict, why_not_checked

Defer = Callable[[str, str], OnVerdict]
"""Takes a running call's device and dtype. Returns what to give its verdict to, once that is known."""

_QUEUED_BYTES = 1 << 27
_SECONDS, _WAIT_PER_CHECK = 10.0, 10
"""A call waits this long at most, or this many times as long as the last queue took to check."""
_MOST_KINDS, _MOST_WEIGHTS = 1 << 12, 1 << 16


def _layout_of(x: Any) -> Any:
    if isinstance(x, Tensor):
        return type(x), x.dtype, x.shape, x.stride(), x.storage_offset(), x.is_cpu
    return type(x), x


_signature = signature_by(_layout_of)


@dataclass
class _Group:
    kind: CallKind
    storage: int | None
    """The id of the weight's."""
    weight: Tensor | None = None
    checksums: HostTensor | None = None
    """Of the weight, before the first call."""
    calls: list[QueuedCall] = field(default_factory=list)

    def weight_on_host(self) -> HostTensor | None:
        return None if self.weight is None else to_host(self.weight, f"x{self.kind.weight}")


class Repeat:
    """Takes the place of a `Recording`."""

    def __init__(self, func: Any, args: Any, kwargs: Any, tensors: list[Tensor], group: _Group) -> None:
        self.func, self.args, self.kwargs, self.tensors, self.group = func, args, kwargs, tensors, group
        self.before: list[Tensor] = []
        self.earlier_error: Exception | None = None

    def inputs(self, copy: bool) -> list[Tensor]:
        """On the CPU, without the weight."""
        return [to_cpu(x, copy) for n, x in enumerate(self.tensors) if n != self.group.kind.weight]

    def layouts(self) -> OpCall:
        return self.group.kind.layouts

    def with_values(self) -> OpCall:
        """For a call that raised an error. Its weight may no longer be readable."""
        inputs = self.before if self.group.weight is None else list(map(to_cpu, self.tensors))
        return capture.with_values(self.layouts(), inputs)

    def check_exception(self, error: Exception, late: bool = False) -> OpError:
        """The call is valid, since one like it was right."""
        return raised(error)


class RepeatQueue:
    def __init__(self, defer: Defer) -> None:
        self._defer, self._process, self._order = defer, os.getpid(), itertools.count()
        self._kinds: dict[Hashable, CallKind | None] = {}
        """None for a kind that is not queued."""
        self._weights: dict[int, tuple[StorageWeakRef, bool]] = {}
        """Those that were seen before, and whether their calls may wait. The reference reserves the id."""
        self._groups: dict[tuple[CallKind, int | None], _Group] = {}
        self._held: set[int | None] = set()
        self._bytes = 0
        self._due = time.monotonic() + _SECONDS

    def key(self, func: Any, args: Any, kwargs: Any, tensors: list[Tensor], device: str) -> Hashable:
        """None for a call that can never wait. A fork may be killed at any time, so its calls never do."""
        info = info_of(func)
        if func.namespace != "aten" or info.written or info.random or self._process != os.getpid():
            return None
        try:
            if len(set(map(storage_id, tensors))) < len(tensors) or any(x.is_neg() for x in tensors):
                return None
            hash(key := (device, _signature(func, args, kwargs)))
        except Exception:  # Some tensors have no strides or storage.
            return None
        return key

    def learn(self, key: Hashable, recording: Recording, result: Any, verdict: OpVerdict) -> None:
        """Takes a call that was checked by itself."""
        if len(self._kinds) > _MOST_KINDS:
            self._kinds.clear()
        if verdict.wrong or verdict.not_checked:
            self._kinds[key] = None
        elif key not in self._kinds:
            self._kinds[key] = None
            with contextlib.suppress(Exception):  # Not every tensor has a storage to describe.
                self._kinds[key] = kind_of(recording, result, verdict)
        if (kind := self._kinds[key]) and kind.weight is not None:
            self._meet(recording.tensors[kind.weight])

    def _meet(self, weight: Tensor) -> None:
        if len(self._weights) > _MOST_WEIGHTS:
            self._weights = {key: known for key, known in self._weights.items() if not known[0].expired()}
        self._weights.setdefault(storage_id(weight), (StorageWeakRef(storage_of(weight)), True))

    def _may_hold(self, weight: Tensor) -> bool:
        known = self._weights.get(storage_id(weight))
        return bool(known and known[1]) and _is_at_rest(weight)

    def repeat(
        self, key: Hashable, func: Any, args: Any, kwargs: Any, tensors: list[Tensor]
    ) -> Repeat | None:
        """Call it just before the call. None if that must be checked at once."""
        if not (kind := self._kinds.get(key)):
            return None
        weight = None if kind.weight is None else tensors[kind.weight]
        if weight is not None and not self._may_hold(weight):
            return None
        place = (kind, None if weight is None else storage_id(weight))
        repeat = Repeat(func, args, kwargs, tensors, group := self._groups.get(place) or _Group(*place))
        try:
            repeat.before = repeat.inputs(copy=True)
            if weight is not None and group.weight is None:
                group.weight, group.checksums = weight.detach(), memory.checksums(to_host(weight))
        except DeviceError as earlier:
            repeat.earlier_error = earlier.error
        except Exception:
            return None
        return repeat

    def add(self, repeat: Repeat, result: Tensor) -> None:
        """Raises `DeviceError` if the device does when the result is read."""
        group, kind = repeat.group, repeat.group.kind
        report, allowed = self._defer(kind.verdict.device, kind.verdict.dtype), frozenset[Shortcut]()
        if group.weight is not None:
            allowed = allowed_shortcuts(result.device, kind.verdict.dtype)
        try:
            y, after = to_cpu(result, copy=True), repeat.inputs(copy=False)
            with switched_off("TorchDispatch"):
                is_usual = (y.shape, y.dtype) == kind.result and all(map(torch.equal, repeat.before, after))
                # What NaN or infinity means depends on the program's state, and on the model's running call.
                may_wait = is_usual and math.isfinite(y.sum(dtype=torch.float32))
            call = QueuedCall(next(self._order), repeat.before, y, allowed, report)
            verdict = None if may_wait else check_alone(kind, call, group.weight_on_host(), after)
        except DeviceError:
            raise
        except Exception as error:
            return report(replace(kind.verdict, not_checked=why_not_checked(error)), None)
        if verdict:
            if verdict.wrong:
                self.flush()
            return report(verdict, functools.partial(_captured, group, call))
        group.calls.append(call)
        self._groups[kind, group.storage] = group
        self._held.add(group.storage)
        self._bytes += kind.bytes
        if self._bytes > _QUEUED_BYTES:
            self._make_room()

    def make_way(self, func: Any, info: OpInfo, tensors: list[Tensor]) -> None:
        """Call it before any call but a view. It checks the queue if that is due, or in the call's way."""
        if self._groups and (time.monotonic() > self._due or self._is_in_the_way(func, info, tensors)):
            self.flush()

    def _is_in_the_way(self, func: Any, info: OpInfo, tensors: list[Tensor]) -> bool:
        """A queued weight must not change, or hold memory that another model is being loaded into."""
        loads = info.written or info.name == "_to_copy"
        if func.namespace == "prim" or (func.namespace == "aten" and not (loads or info.passive)):
            return False
        try:
            if loads and tensors[0].dim() == 2 and min(tensors[0].shape) ** 2 >= SMALLEST_WEIGHT:
                return True
            return any(storage_id(x) in self._held for x in tensors)
        except Exception:  # It has no storage, and may wrap a weight.
            return True

    def _make_room(self) -> None:
        """Products wait as long as they can, since each check of theirs reads the whole weight."""
        for place, group in list(self._groups.items()):
            if group.weight is None and (verdicts := right_together(group.kind, group.calls, None)):
                del self._groups[place]
                self._bytes -= len(verdicts) * group.kind.bytes
                for call, verdict in zip(group.calls, verdicts, strict=True):
                    call.report(verdict, None)
        if self._bytes > _QUEUED_BYTES / 2:
            self.flush()

    def flush(self) -> None:
        """Checks all queued calls. Findings are reported in the order of their calls."""
        if not self._groups or self._process != os.getpid():
            return
        with one_at_a_time:
            start, groups = time.monotonic(), list(self._groups.values())
            self._groups, self._held, self._bytes = {}, set(), 0
            findings = []
            for group in groups:
                for call, verdict in zip(group.calls, self._verdicts(group), strict=True):
                    if verdict.wrong:
                        findings.append((call, verdict, group))
                    else:
                        call.report(verdict, None)
            for call, verdict, group in sorted(findings, key=lambda finding: finding[0].order):
                call.report(verdict, functools.partial(_captured, group, call))
            end = time.monotonic()
            self._due = end + max(_SECONDS, _WAIT_PER_CHECK * (end - start))

    def _verdicts(self, group: _Group) -> list[OpVerdict]:
        try:
            weight = self._unchanged_weight(group)
        except Exception as error:
            return [replace(group.kind.verdict, not_checked=why_not_checked(error))] * len(group.calls)
        together = right_together(group.kind, group.calls, weight)
        return together or [check_alone(group.kind, call, weight, call.before) for call in group.calls]

    def _unchanged_weight(self, group: _Group) -> HostTensor | None:
        if not (weight := group.weight_on_host()):
            return None
        assert group.checksums
        assert group.storage
        if not np.array_equal(memory.checksums(weight).raw, group.checksums.raw):
            self._weights[group.storage] = (self._weights[group.storage][0], False)
            raise NotChecked("weight_changed")
        return weight


def _is_at_rest(weight: Tensor) -> bool:
    """Not if it is being trained, or if NumPy or another process has its memory. Their writes are unseen."""
    if (weight.requires_grad and torch.is_grad_enabled()) or autograd_node() is not None:
        return False
    storage = storage_of(weight)
    return not weight.is_cpu or (getattr(storage, "resizable", bool)() and not storage.is_shared())


def _captured(group: _Group, call: QueuedCall) -> OpCall:
    weight = None if group.weight is None else to_cpu(group.weight)
    return capture.with_values(group.kind.layouts, with_weight(group.kind, call.before, weight))
