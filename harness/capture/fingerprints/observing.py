"""Fingerprints each tensor when an op writes it, and compares when one reads it."""

import contextlib
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import _disable_current_modes

from harness.capture import signals, whole_calls
from harness.capture.checking import one_at_a_time
from harness.capture.fingerprints import poison
from harness.capture.fingerprints.checkpoints import Checkpoints
from harness.capture.fingerprints.dependence import Masked, depends_on
from harness.capture.fingerprints.kernels import (
    LENDING,
    between_ops,
    is_between_ops,
    is_filled_by_torch,
    noting_launches,
    noting_methods,
)
from harness.capture.fingerprints.ledger import (
    OUTSIDE_WRITE,
    Entry,
    Ledger,
    Locate,
    Memory,
    can_follow_storages,
)
from harness.capture.fingerprints.saved import SavedTensors
from harness.capture.host import device_of, dtype_of, tensors_in
from harness.capture.kinds import info_of
from harness.capture.observer import Observer, OnVerdict, SeenOp
from harness.ops import DeviceError, OpError, OpVerdict, why_not_checked

_UNINITIALISED = (
    "{count:,} of the {total:,} values of its input of shape {shape} were never written, and its result "
    "depends on them. They come from torch.empty, resize_ or their like. Write all of that tensor before it "
    "is read, or make it with torch.zeros."
)
_OVERWRITTEN = (
    "A tensor of shape {shape} was saved for backward, and has changed since, so the gradients are wrong. "
    "Autograd does not notice a write by a kernel of your own, through .data or through NumPy. Give that "
    "code a clone of the tensor."
)


class _Call:
    """What is kept from before an op until after it."""

    def __init__(self) -> None:
        self.read: list[Memory] = []
        self.written: list[Memory] = []
        self.moved_poison: np.ndarray | None = None
        self.has_failed = False


_SIMPLE = _Call()


class _Thread(threading.local):
    call: _Call | None = None


class Fingerprints(Observer):
    def __init__(self, report: OnVerdict, locate: Locate | None, spend: Callable[[float], None]) -> None:
        """`spend` is told how many seconds each step takes, for the time budget."""
        super().__init__(report)
        self._spend = spend
        self._locate = locate or (lambda: report)
        self.ledger = Ledger(report)
        self._saved = SavedTensors(self.ledger, self._between_ops)
        self._checkpoints = Checkpoints(self.ledger, report, self._locate, self._between_ops)
        self._thread = _Thread()
        self._arrays: weakref.WeakKeyDictionary[Entry, range] = weakref.WeakKeyDictionary()
        """The addresses of the storages that NumPy has, and that `from_numpy` may give a second storage."""
        self._is_on, self._process = False, os.getpid()
        self.is_sampled = True
        """Whether the time budget allowed the latest call. If not, what follows it is left out too."""

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        resize = UntypedStorage.resize_

        def forget_and_resize(storage: UntypedStorage, size: int) -> Any:
            with one_at_a_time:
                if size != storage.nbytes() and (entry := self.ledger.entry_of(storage)):
                    entry.forget(size)
                return resize(storage, size)

        with (
            mock.patch.object(UntypedStorage, "resize_", forget_and_resize),
            noting_methods(LENDING, self._between_ops(self._note_pointer, in_whole_calls=True)),
            noting_launches(self._launch),
            self._saved.installed(),
            self._checkpoints.installed(),
        ):
            self._is_on = can_follow_storages()
            try:
                yield
            finally:
                self._is_on = False
                if self._process == os.getpid():  # A fork cannot read its parent's GPU.
                    with contextlib.suppress(DeviceError), signals.Held():
                        self._guarded(self.ledger.compare_all)

    def _guarded(self, step: Callable[..., Any], *args: Any) -> Any:
        """Raises only `DeviceError`, which the program must get."""
        start = time.perf_counter()
        try:
            with one_at_a_time:
                return step(*args)
        except DeviceError:
            raise
        except Exception as error:
            if (reason := why_not_checked(error)) != "cuda_graph":  # The captured op is listed itself.
                self.report(OpVerdict(OUTSIDE_WRITE, "cpu", "", not_checked=reason), None)
            return None
        finally:
            if self.is_sampled:
                self._spend(time.perf_counter() - start)

    def _between_ops(self, step: Callable[..., Any], in_whole_calls: bool = False) -> Callable[..., Any]:
        guarded = between_ops(functools.partial(self._guarded, step))

        def call(*args: Any) -> Any:
            return guarded(*args) if self._is_on and (in_whole_calls or not self._is_left_out()) else None

        return torch._disable_dynamo(call)

    def _is_left_out(self) -> bool:
        return not self.is_sampled or whole_calls.is_running()

    def _catch_up(self) -> None:
        if self.ledger.held:
            self.ledger.release_dropped()
        self._saved.note_finished_functions()

    def before(self, op: SeenOp) -> None:
        self._thread.call = None
        if not op.info.passive:
            self.is_sampled = op.is_sampled
        if not self._is_on:
            return
        if self.is_sampled:
            self._thread.call = _SIMPLE if self._is_simple(op) else self._guarded(self._before, op)
        else:
            self._saved.note_finished_functions(is_watched=False)
            self._guarded(self._leave_out, op.tensors)

    def _is_simple(self, op: SeenOp) -> bool:
        """A fast path, for an op that only reads tensors that have not changed, with no autograd involved."""
        if not op.info.is_pure or self.ledger.held or self._saved.is_waiting() or "non_blocking" in op.kwargs:
            return False
        if _makes_node(op) or whole_calls.autograd_node() is not None or self._checkpoints.is_running():
            return False
        try:
            with one_at_a_time:
                return self.ledger.are_unchanged(op.tensors)
        except RuntimeError:  # Not every tensor has a storage.
            return False

    def _leave_out(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            if entry := self.ledger.forget(tensor):
                entry.saves = None

    def _before(self, op: SeenOp) -> _Call | None:
        self._catch_up()
        info, call, ledger = op.info, _Call(), self.ledger
        if info.passive and not info.allocates:
            return None
        written, unread = op.written_and_unread()
        node = whole_calls.autograd_node()
        poisoned = []
        always = node is not None or _makes_node(op)
        for tensor in op.tensors:
            is_written, is_read = id(tensor) in written, id(tensor) not in unread
            if not (is_written or is_read):
                continue
            if not (memory := ledger.find(tensor)):
                if is_written:
                    ledger.forget(tensor)
                continue
            ledger.compare(memory, always or is_written)
            if is_read:
                call.read.append(memory)
                if memory.entry.has_poison and info.namespace == "aten":
                    if (mask := poison.find(memory)) is not None:
                        poisoned.append((tensor, mask))
                    elif memory.is_whole:
                        memory.entry.has_poison = False
                if node is not None and self._saved.is_overwritten(node, memory) and _may_use(op, tensor):
                    self._report_overwritten(info.reported_as, tensor)
            if is_written:
                call.written.append(memory)
        if poisoned:
            self._check_initialised(op, call, poisoned)
        for memory in call.written:
            memory.entry.writers += (threading.get_ident(),)
            self._saved.note_reuse(node, memory)
        return call

    def _check_initialised(self, op: SeenOp, call: _Call, poisoned: Masked) -> None:
        used = [(tensor, mask) for tensor, mask in poisoned if not _is_moved(op, tensor)]
        if not (used and depends_on(op, used, unless_moved=not op.info.pointwise)):
            call.moved_poison = poisoned[0][1]
            return
        call.has_failed, (tensor, mask) = True, used[0]
        count, shape = poison.count(tensor, mask), tuple(tensor.shape)
        detail = _UNINITIALISED.format(count=count, total=tensor.numel(), shape=shape)
        error = OpError("uninitialised_read", detail)
        self.report(OpVerdict(op.info.reported_as, op.device, dtype_of(op.tensors), error), None)

    def _report_overwritten(self, name: str, tensor: Tensor) -> None:
        error = OpError("saved_tensor_overwritten", _OVERWRITTEN.format(shape=tuple(tensor.shape)))
        self.report(OpVerdict(name, device_of([tensor], {}), dtype_of([tensor]), error), None)

    def after(self, op: SeenOp, result: Any) -> None:
        call, self._thread.call = self._thread.call, None
        try:
            if call is _SIMPLE and self.ledger.add_small(result):
                return
        except RuntimeError:  # It has no storage.
            return
        if "c10d" in op.info.namespace:
            self._guarded(self._share, op.tensors + tensors_in(result))
        if call:
            with contextlib.suppress(DeviceError):  # The op's own check has just waited for the device.
                self._guarded(self._after, op, call, result)
        elif not (op.is_sampled and self.is_sampled):
            self._guarded(self._leave_out, tensors_in(result))
            self._checkpoints.note_op(op, (), ())

    def _share(self, tensors: Sequence[Tensor]) -> None:
        for memory in filter(None, map(self.ledger.find, tensors)):
            memory.entry.is_shared = True

    def _after(self, op: SeenOp, call: _Call, result: Any) -> None:
        info, ledger, me = op.info, self.ledger, threading.get_ident()
        sizes = [memory.entry.size for memory in call.written]
        for memory in call.written:
            memory.entry.writers = tuple(x for x in memory.entry.writers if x != me)
        # The op may have resized them.
        written = [y for x in call.written if (y := ledger.find(x.tensor))]
        known = [id(x.tensor) for x in written]
        results = [y for x in tensors_in(result) if (y := ledger.find(x, True)) and id(y.tensor) not in known]
        changed = written + results
        if info.name == "empty" and results and is_filled_by_torch(results[0].tensor):
            return
        if info.allocates:
            for memory in changed:
                if memory.entry.size > sum(sizes):
                    poison.fill(memory, sum(sizes))
        elif call.moved_poison is not None:
            for memory in changed:
                memory.entry.has_poison = True
                if info.converts and memory.tensor.dtype != call.read[0].tensor.dtype:
                    poison.restore(memory, call.moved_poison)
        elif call.has_failed:  # Arithmetic on the CPU passes the pattern on.
            for memory in written:
                memory.entry.has_poison = False
        for memory in changed:
            ledger.note_write(memory, info.allocates or info.namespace != "aten")
            if memory.entry.is_foreign and self._arrays:
                self._forget_aliases(memory)
        if info.makes_buffer:
            for memory in results:
                ledger.suspect(memory, self._locate())
        if op.kwargs.get("non_blocking") or (info.converts and op.args[2:3] == (True,)):
            for memory in changed:  # The values may arrive later.
                if memory.entry.device != call.read[0].entry.device if call.read else False:
                    memory.entry.forget()
            return
        self._checkpoints.note_op(op, written, results)
        if _makes_node(op):
            self._saved.note_op(call.read + changed)

    def _forget_aliases(self, memory: Memory) -> None:
        address = memory.storage.data_ptr()
        for entry, addresses in list(self._arrays.items()):
            if address in addresses and entry is not memory.entry:
                entry.forget()

    def note_unseen_op(self, func: Any, args: Any, kwargs: Any) -> None:
        """For an op in a compiled graph or a kernel with a reference, which may write to any tensor."""
        if isinstance(func, torch._ops.OpOverload) and (
            (info := info_of(func)).written or info.namespace != "aten"
        ):
            named = info.named(args, kwargs)
            for tensor in tensors_in([named[name] for name in info.written or named]):
                self._guarded(self.ledger.forget, tensor)

    def _note_pointer(self, tensor: Tensor, method: str) -> None:
        if self._is_left_out():
            self.ledger.forget(tensor)
            return
        self._catch_up()
        if not (memory := self.ledger.find(tensor)):
            return
        entry, is_array = memory.entry, method != "data_ptr"
        self._check_use("a kernel", tensor, memory)
        if is_array:
            self._arrays[entry] = range(memory.storage.data_ptr(), memory.storage.data_ptr() + entry.size)
        if not (is_array and entry.is_foreign):
            self.ledger.compare(memory, always=entry.is_foreign or entry.suspect is not None)
            self.ledger.suspect(memory, self._locate())

    def _check_use(self, name: str, tensor: Tensor, memory: Memory) -> None:
        node = whole_calls.autograd_node()
        if node is not None and self._saved.is_overwritten(node, memory, by_an_op=False):
            self._report_overwritten(name, tensor)
        self._saved.note_reuse(node, memory)

    def _launch(self, name: str, tensors: list[Tensor], run: Callable[[], Any]) -> Any:
        if not (self._is_on and is_between_ops()):
            return run()
        self._between_ops(self._before_kernel)(tensors, name)
        try:
            with _disable_current_modes():  # The interpreter and the autotuner run ops of their own.
                return run()
        finally:
            self._between_ops(self._after_launch, in_whole_calls=True)(name, tensors)

    def _after_launch(self, name: str, tensors: list[Tensor]) -> None:
        if not whole_calls.is_running():
            verdict = OpVerdict(name, device_of(tensors, {}), dtype_of(tensors), not_checked="triton_kernel")
            self.report(verdict, None)
        self._after_kernel(tensors, self._is_left_out())

    def before_kernel(self, inputs: Sequence[Tensor]) -> None:
        if self.is_sampled:
            with contextlib.suppress(DeviceError), torch._C.DisableTorchFunction():
                self._guarded(self._before_kernel, inputs)

    def _before_kernel(self, tensors: Sequence[Tensor], name: str | None = None) -> None:
        self._catch_up()
        for tensor in tensors:
            if memory := self.ledger.find(tensor):
                self.ledger.compare(memory)
                if name:
                    self._check_use(name, tensor, memory)

    def after_kernel(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], name: str) -> None:
        with contextlib.suppress(DeviceError), torch._C.DisableTorchFunction():
            self._guarded(self._after_kernel, [*inputs, *outputs], not self.is_sampled)

    def _after_kernel(self, tensors: Sequence[Tensor], is_left_out: bool) -> None:
        for tensor in tensors:
            if not is_left_out and (memory := self.ledger.find(tensor)):
                self.ledger.note_write(memory, whole_storage=True)
            else:
                self.ledger.forget(tensor)


def _makes_node(op: SeenOp) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in op.tensors) and not op.info.makes_buffer


def _may_use(op: SeenOp, tensor: Tensor) -> bool:
    if op.info.namespace == "aten":
        return depends_on(op, [(tensor, np.array(True))]) is not False
    named = op.info.named(op.args, op.kwargs)  # Sharded training refills weights with such ops.
    outputs = tensors_in([named[name] for name in op.info.written])
    return "c10d" not in op.info.namespace and not any(x is tensor for x in outputs)


def _is_moved(op: SeenOp, tensor: Tensor) -> bool:
    """Indices and masks are not moved, and neither is what is added to."""
    named = op.info.named(op.args, op.kwargs)
    moved = tensors_in([named[name] for name in op.info.moves])
    return any(x is tensor for x in moved) and not (named.get("accumulate") or named.get("reduce"))
