"""Queues small calls that repeat one that was right, so that many can be checked together.

A language model makes thousands of them for each token, and widening a weight to fp64 for each token would
take several times as long as the model does.
"""

import contextlib
import functools
import itertools
import os
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from harness.capture import saving, signals
from harness.capture.checking import one_at_a_time
from harness.capture.fingerprints import Ledger
from harness.capture.host import are_finite, reader_of, storage_id, switched_off, to_cpu
from harness.capture.kinds import OpInfo
from harness.capture.metadata import on_meta
from harness.capture.observer import OnVerdict, SeenOp
from harness.capture.queue.stacking import (
    SMALLEST_WEIGHT,
    CallKind,
    Copies,
    QueuedCall,
    check_alone,
    checked_together,
    kind_of,
    layouts_of,
    results_to_check,
    with_weight,
)
from harness.capture.queue.weights import HeldWeight, KnownWeights, any_dropped
from harness.capture.recording import Recording, WatchedCall, raised
from harness.capture.replay import as_tensor
from harness.capture.signatures import same_but_for_values
from harness.numerics import Shortcut
from harness.ops import DeviceError, Measured, NotChecked, OpError, OpVerdict, why_not_checked
from harness.ops.calls import PRODUCTS, DrawPool
from harness.ops.references import REFERENCES
from harness.saved_calls import OpCall
from harness.torch_runtime import allowed_shortcuts

Defer = Callable[[OpVerdict], OnVerdict]
"""Takes the verdict that a running call has if it is right. Returns what to give its real verdict to."""

_QUEUED_BYTES, _SHARE_OF_WEIGHTS = 1 << 27, 1 / 32
"""The queue's size, and how it grows with the weights that each check of it must read."""
_SECONDS, _WAIT_PER_CHECK = 10.0, 10
"""A call waits this long at most, or this many times as long as the last queue took to check."""
_WEIGHT_BYTES_PER_SECOND = 1e8
"""Each weight makes the calls wait longer, by about ten times as long as reading it in fp64 takes."""
_CALLS_AT_ONCE = 50
"""Without a weight, more calls would save little time."""
_FEWEST_WEIGHT_ROWS = 64
_HUGE_WEIGHT = 1 << 24
"""In elements. Checking one product with it takes a twentieth of a second."""
_MOST_KINDS = 1 << 12
_NONE = frozenset[Shortcut]()
"""Queued calls share it, since the garbage collector would visit an empty set for each."""
_Place = tuple[CallKind, int | None]


@dataclass
class _Group:
    kind: CallKind
    weight: HeldWeight | None = None
    calls: list[QueuedCall] = field(default_factory=list)
    reports: list[OnVerdict] = field(default_factory=list)
    """For each call, what takes its verdict."""

    @property
    def place(self) -> _Place:
        return self.kind, self.weight.storage if self.weight else None

    @property
    def product(self) -> Hashable:
        """Equal for groups whose calls can be the rows of one matmul."""
        return (self.weight.storage, self.weight.key, repr(self.kind.call.args)) if self.weight else self.kind


class _Candidate(Recording):
    """A call that is checked at once. If it is right, later calls like it may be queued."""

    learn: Callable[[Any, OpVerdict], None]

    def check(self, result: Any, draws: DrawPool, tokens: int | None) -> OpVerdict:
        self.learn(result, verdict := super().check(result, draws, tokens))
        return verdict


@dataclass
class _Repeat(WatchedCall):
    """A call like one that was right. Only its tensors' bytes are copied."""

    queue: "RepeatQueue"
    group: _Group
    func: Any
    tensors: list[Tensor]
    readers: Sequence[Callable[[], bytes]] = ()
    """Each copies one input. The weight has none."""
    before: Copies = ()

    def layouts(self) -> OpCall:
        return self.group.kind.layouts

    def with_values(self) -> OpCall:
        """Called only after the call raised an error. Its weight may then no longer be readable."""
        if self.group.kind.weight is None:
            return _captured(self.group, self.before)
        return saving.with_values(self.layouts(), list(map(to_cpu, self.tensors)))

    def check(self, result: Any, draws: DrawPool, tokens: int | None) -> None:
        self.queue.add(self, result)

    def check_exception(self, error: Exception, late: bool = False) -> OpError:
        return raised(error)  # The call is valid, like all of its kind.


class RepeatQueue:
    def __init__(self, defer: Defer, ledger: Ledger, owns_weights: bool) -> None:
        self._defer, self._process, self._order = defer, os.getpid(), itertools.count()
        self._kinds: dict[Hashable, CallKind | None] = {}
        """None for a kind that is not queued."""
        self._passed_matmuls: dict[tuple[int, str, torch.dtype], OpVerdict] = {}
        self._weights = KnownWeights(ledger, owns_weights)
        self._groups: dict[_Place, _Group] = {}
        self._decided: list[tuple[QueuedCall, OnVerdict, OpVerdict, _Group]] = []
        self._held: set[int] = set()
        """The storages of the weights."""
        self._bytes = self._new_weight_bytes = 0
        self._most_bytes: float = _QUEUED_BYTES
        self._wait, self._due = _SECONDS, 0.0

    def begin(self, op: SeenOp, tokens: int | None) -> WatchedCall:
        """Call it just before the op runs. It decides whether the check can wait."""
        if not (key := self._key(op, tokens)):
            return Recording(op.func, op.args, op.kwargs, op.tensors, op.device)
        if op.info.name in PRODUCTS and max(map(Tensor.numel, op.tensors)) >= _HUGE_WEIGHT:
            self._learn_before_first_call(key, op, tokens)
        if repeat := self._repeat(key, op.func, op.tensors):
            return repeat
        candidate = _Candidate(op.func, op.args, op.kwargs, op.tensors, op.device)
        candidate.learn = functools.partial(self._learn, key, op)
        return candidate

    def _key(self, op: SeenOp, tokens: int | None) -> Hashable:
        """None for a call that can never wait. A fork may be killed at any time, so its calls never do."""
        func, info, args, kwargs, tensors, device, _ = op
        if info.namespace != "aten" or info.written or info.random or self._process != os.getpid():
            return None
        try:
            if len(tensors) > 1 and len(set(map(storage_id, tensors))) < len(tensors):
                return None
            hash(key := (device, tokens, same_but_for_values(func, args, kwargs)))
            return None if any(map(Tensor.is_neg, tensors)) else key
        except Exception:  # Some tensors have no strides or storage.
            return None

    def _learn(self, key: Hashable, op: SeenOp, result: Any, verdict: OpVerdict) -> None:
        """Notes from a call that was checked alone whether its kind can be queued."""
        if len(self._kinds) > _MOST_KINDS:
            self._kinds.clear()
        if verdict.wrong or verdict.not_checked:
            self._kinds[key] = None
        elif key not in self._kinds:
            self._kinds[key] = None
            with contextlib.suppress(Exception):  # Not every tensor has a storage to describe.
                self._kinds[key] = kind_of(op, result, verdict)
        if (kind := self._kinds[key]) and kind.weight is not None:
            self._weights.meet(op.tensors[kind.weight])
            self._passed_matmuls[id(op.func), op.device, op.tensors[0].dtype] = kind.verdict

    def _learn_before_first_call(self, key: Hashable, op: SeenOp, tokens: int | None) -> None:
        """Lets a huge weight's first product wait too, if that op has been right on another shape."""
        usual = self._passed_matmuls.get((id(op.func), op.device, op.tensors[0].dtype))
        if not (usual and (matmul := REFERENCES[op.info.name].matmul)) or key in self._kinds or op.kwargs:
            return
        with contextlib.suppress(Exception):  # The call may be invalid.
            result, bias = on_meta(op.func, op.args, {}), op.info.named(op.args, {}).get(matmul.bias)
            if bias is None or bias.shape == result.shape[-1:]:  # The meta device accepts some wrong ones.
                self._kinds[key] = kind_of(op, result, replace(usual, measured=Measured(tokens)))

    def _repeat(self, key: Hashable, func: Any, tensors: list[Tensor]) -> _Repeat | None:
        """None if the call must be checked at once."""
        if not (kind := self._kinds.get(key)):
            return None
        weight = None if kind.weight is None else tensors[kind.weight]
        if weight is not None and not self._weights.may_hold(weight):
            return None
        group = self._groups.get((kind, None if weight is None else storage_id(weight))) or _Group(kind)
        repeat = _Repeat(self, group, func, tensors)
        try:
            repeat.readers = [reader_of(tensors[number]) for number in kind.inputs]
            repeat.before = tuple([read() for read in repeat.readers])
            if weight is not None and not group.weight:
                group.weight = self._weights.hold(weight, kind)
        except DeviceError as earlier:
            repeat.earlier_error = earlier.error
        except Exception:
            return None
        return repeat

    def add(self, repeat: _Repeat, result: Any) -> None:
        """Raises `DeviceError` if the device does when the result is read."""
        group, kind = repeat.group, repeat.group.kind
        verdict = None
        try:
            results = results_to_check(result)
            dtype = kind.verdict.dtype
            allowed = allowed_shortcuts(results[0].device, dtype, kind.call.op) if kind.is_product else None
            copies, layouts = tuple([reader_of(y)() for y in results]), layouts_of(results)
            call = QueuedCall(next(self._order), repeat.before, copies, allowed or _NONE)
            after = tuple([read() for read in repeat.readers])
            is_usual = layouts == kind.results and after == repeat.before
            # What NaN or infinity means depends on the program's state, and on the model's running call.
            if not (is_usual and all(map(are_finite, copies, [y.dtype for y in results]))):
                verdict = self._check_now(group, replace(kind, results=layouts), call, after)
            elif group.weight and not group.weight.projection.accepts(kind, call):
                verdict = self._check_now(group, kind, call, after)
                if not (verdict.wrong or verdict.not_checked):
                    group.weight.projection.loosen()
        except DeviceError:
            raise
        except Exception as error:
            return self._defer(kind.verdict)(replace(kind.verdict, not_checked=why_not_checked(error)), None)
        report = self._defer(kind.verdict)
        if verdict:
            if verdict.wrong or verdict.not_checked == "weight_changed":
                self.flush()
            return report(verdict, functools.partial(_captured, group, call.before))
        if not self._groups:
            self._due = time.monotonic() + self._wait
        group.calls.append(call)
        group.reports.append(report)
        self._bytes += kind.size
        self._groups[group.place] = group
        if group.weight and len(group.calls) == 1:
            self._hold(group.weight)
        if not group.weight and len(group.calls) == _CALLS_AT_ONCE and not self._report_if_right(group):
            self.flush()
        if self._bytes > self._most_bytes:
            self._make_room()

    def _check_now(self, group: _Group, kind: CallKind, call: QueuedCall, inputs_now: Copies) -> OpVerdict:
        """Uses the weight as it is now. If that has changed, the call cannot pass, but it can fail."""
        verdict = check_alone(kind, call, group.weight.on_host() if group.weight else None, inputs_now)
        if group.weight and not verdict.is_backend_error:
            try:
                group.weight.unchanged()
            except DeviceError:
                raise
            except NotChecked as changed:
                self._weights.refuse(group.weight)
                return replace(kind.verdict, not_checked=changed.reason)
        return verdict

    def _hold(self, weight: HeldWeight) -> None:
        """A weight costs memory only once the program has dropped it."""
        if weight.storage not in self._held:
            self._due += weight.bytes / _WEIGHT_BYTES_PER_SECOND
            self._most_bytes += weight.bytes * _SHARE_OF_WEIGHTS
        self._held.add(weight.storage)
        self._new_weight_bytes += weight.bytes
        if self._new_weight_bytes > _QUEUED_BYTES / 2:
            self._new_weight_bytes = 0
            if any_dropped(group.weight for group in self._groups.values() if group.weight):
                self.flush()

    def is_overdue(self, seconds: float = 0.0) -> bool:
        """Whether a call should have been checked more than this long ago."""
        return bool(self._groups) and time.monotonic() > self._due + seconds

    def flush_before(self, info: OpInfo, tensors: list[Tensor]) -> None:
        """Call it before any call but a view. It checks the queue if that is due, or if the call needs it."""
        if self._groups and (self.is_overdue() or self._may_touch_a_weight(info, tensors)):
            self.flush()

    def _may_touch_a_weight(self, info: OpInfo, tensors: list[Tensor]) -> bool:
        """A queued weight must not change, or hold memory that another model is being loaded into."""
        loads = info.written or info.name == "_to_copy"
        if info.namespace == "prim" or (info.namespace == "aten" and not (loads or info.passive)):
            return False
        try:
            if loads and _looks_like_a_weight(tensors[0]):
                return True
            return any(storage_id(x) in self._held for x in tensors)
        except Exception:  # It has no storage, and may wrap a weight.
            return True

    def _report_if_right(self, group: _Group) -> bool:
        """Reports the group's calls if all are right. A finding must wait for the calls before it."""
        verdicts = (checked_together([(group.kind, group.calls)], None) or [[]])[0]
        if not verdicts or any(verdict.wrong or verdict.not_checked for verdict in verdicts):
            return False
        self._decide(group, verdicts)
        self._report_decided()
        return True

    def _make_room(self) -> None:
        """Products wait as long as they can, since each check of theirs reads the whole weight."""
        for group in list(self._groups.values()):
            if not group.weight:
                self._report_if_right(group)
        if self._bytes > self._most_bytes * 3 / 4:
            self.flush()

    def flush(self) -> None:
        """Checks all queued calls. If it is interrupted, the next flush goes on from there."""
        if not (self._groups or self._decided) or self._process != os.getpid():
            return
        with signals.Held(), one_at_a_time:
            start = time.monotonic()
            while self._groups:
                products = defaultdict(list)
                for group in self._groups.values():
                    products[group.product].append(group)
                for groups in products.values():
                    verdicts = self._verdicts(groups)
                    if signals.is_interrupted():
                        return
                    for group, own in zip(groups, verdicts, strict=True):
                        self._decide(group, own)
            self._report_decided()
            self._held.clear()
            self._most_bytes = _QUEUED_BYTES
            self._wait = max(_SECONDS, _WAIT_PER_CHECK * (time.monotonic() - start))

    def _verdicts(self, groups: list[_Group]) -> list[list[OpVerdict]]:
        held = groups[0].weight
        try:
            weight = held.unchanged() if held else None
        except Exception as error:
            assert held
            self._weights.refuse(held)
            return [
                [replace(x.kind.verdict, not_checked=why_not_checked(error))] * len(x.calls) for x in groups
            ]
        return checked_together([(x.kind, x.calls) for x in groups], weight) or [
            [check_alone(x.kind, call, weight, call.before) for call in x.calls] for x in groups
        ]

    def _decide(self, group: _Group, verdicts: list[OpVerdict]) -> None:
        if self._groups.get(group.place) is not group or len(verdicts) != len(group.calls):
            return  # A signal handler has used the queue meanwhile.
        self._decided += [(*each, group) for each in zip(group.calls, group.reports, verdicts, strict=True)]
        del self._groups[group.place]
        self._bytes -= len(verdicts) * group.kind.size

    def _report_decided(self) -> None:
        """Reports verdicts in the order of their calls, so that the first finding is the root cause."""
        self._decided.sort(key=lambda decided: -decided[0].order)
        while self._decided:
            call, report, verdict, group = self._decided[-1]
            report(verdict, functools.partial(_captured, group, call.before) if verdict.wrong else None)
            self._decided.pop()

    @contextlib.contextmanager
    def flushing_before_unseen_work(self) -> Iterator[None]:
        """Neither of these is an op of torch's.

        Sharding and offloading free a weight with its storage's `resize_`. While a CUDA graph is being
        captured, no thread may read a weight.
        """
        resize, begin = torch.UntypedStorage.resize_, torch.cuda.CUDAGraph.capture_begin

        def flush_and_resize(storage: torch.UntypedStorage, size: int) -> Any:
            if storage._cdata in self._held:
                with _disable_current_modes():
                    self.flush()
            return resize(storage, size)

        def flush_and_begin(*args: Any, **kwargs: Any) -> None:
            with _disable_current_modes():
                self.flush()
            begin(*args, **kwargs)

        with (
            mock.patch.object(torch.UntypedStorage, "resize_", flush_and_resize),
            mock.patch.object(torch.cuda.CUDAGraph, "capture_begin", flush_and_begin),
        ):
            yield


def _looks_like_a_weight(x: Tensor) -> bool:
    """A batch of logits is as large, but has few rows."""
    return x.dim() == 2 and x.numel() >= SMALLEST_WEIGHT and min(x.shape) >= _FEWEST_WEIGHT_ROWS


def _captured(group: _Group, before: Copies) -> OpCall:
    weight = to_cpu(group.weight.tensor) if group.weight else None
    with switched_off("TorchDispatch"):
        inputs = list(map(as_tensor, group.kind.inputs_from(before)))
    return saving.with_values(group.kind.layouts, with_weight(group.kind, inputs, weight))
