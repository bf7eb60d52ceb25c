"""The observer that compares each op's reads and writes with those that may still be running.

A wait that was not seen would be a false alarm. So whatever may wait in C++ counts as a wait.
"""

import collections
import contextlib
import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from harness.capture.callsite import Callsite
from harness.capture.host import dtype_of, storage_of, tensors_in
from harness.capture.kinds import info_of
from harness.capture.observer import Observer, OnVerdict, SeenOp
from harness.capture.races import effects, messages
from harness.capture.races.accesses import Accesses, Use, Work, view_of
from harness.capture.races.effects import Effects, effects_of
from harness.capture.races.order import Order, Stream
from harness.capture.races.waits import Waits, current_stream, never_raising, noticing
from harness.ops import OpError, OpVerdict
from harness.torch_runtime import SIM_DEVICE, device_kind, torch_release

_FIRST_OPS = 512
"""Following an op adds 3 to 5% to its check. After these, that is done only once a race is possible."""
_QUEUE_LENGTH = 1024
"""About that of CUDA's queue. An older op on the only stream has finished."""
_DEVICES = ("cuda", "mps", SIM_DEVICE)
_HOST_READS = ("tolist", "numpy", "__reduce_ex__")
_MPS_READS_FREED_SOURCES = (2, 3), (2, 12)
"""From a release in which a storage's end can be seen, until the first that may keep a source alive."""
_CPU = torch.device("cpu")
_LIFT = torch.ops.aten.lift_fresh.default


class Races(Observer):
    def __init__(self, report: OnVerdict) -> None:
        super().__init__(report)
        self._order = Order()
        self._on_device, self._on_host = Accesses(self._order), Accesses(self._order)
        """Two, since the simulated device's memory is the host's too."""
        self._followed = 0
        self._results: collections.deque[Any] = collections.deque(maxlen=_QUEUE_LENGTH)
        """Those of the ops that were not followed, in case a second stream comes to use them."""
        self._side_streams: set[Stream] = set()
        """Those that the program has switched to in Python. C++ orders its own streams unseen."""
        self._autograd_streams: set[Stream] = set()
        self._latest_stream: Stream = (0, 0)
        self._copy_device: str | None = None
        """Set by a copy that uses host memory late."""
        self._sources: collections.deque[Any] = collections.deque(maxlen=_QUEUE_LENGTH)
        self._freed: list[Work] = []

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        patches = [
            *((Tensor, name, functools.partial(self._read, f"Tensor.{name}")) for name in _HOST_READS),
            (torch._tensor_str, "_str", functools.partial(self._read, "print")),
            (torch.UntypedStorage, "resize_", self._resized),
        ]
        with contextlib.ExitStack() as stack:
            if torch.backends.cuda.is_built() or torch.backends.mps.is_built() or hasattr(torch, SIM_DEVICE):
                stack.enter_context(Waits(self._order, self._switched_to).installed())
                for owner, name, notice in patches:
                    stack.enter_context(noticing(self._order, owner, name, notice))  # type: ignore[arg-type]
            yield

    def before(self, op: SeenOp) -> None:
        if self._copy_device and op.device == "cpu" and not op.info.passive:
            with never_raising(self._order):
                uses = effects.uses(op, effects_of(op.func), [])
                self._check(op.info.reported_as, uses, None, self._copy_device)

    def after(self, op: SeenOp, result: Any) -> None:
        if op.device == "cpu" or not op.device.startswith(_DEVICES) or (its := effects_of(op.func)).is_idle:
            return
        could_race = self._side_streams or self._copy_device
        if could_race or self._followed < _FIRST_OPS or not self._note_result(op, its, result):
            self._followed += 1
            with never_raising(self._order):
                self._follow(op, its, result)

    def after_view(self, op: SeenOp, result: Any) -> None:
        """`torch.tensor(data, device=...)` makes a blocking copy, and shows only this op."""
        if op.func is _LIFT and op.device.startswith(_DEVICES):
            with never_raising(self._order):
                self._host_waits(current_stream(result.device))

    def before_kernel(self, inputs: Sequence[Tensor]) -> None:
        if self._copy_device and all(x.is_cpu for x in inputs):
            with never_raising(self._order):
                self._check("A kernel", [(x, "read") for x in inputs], None, self._copy_device)

    def after_kernel(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], name: str) -> None:
        if not all(x.is_cpu for x in (*inputs, *outputs)):
            self._order.host_waits_for_all()

    def _note_result(self, op: SeenOp, its: Effects, y: Any) -> bool:
        """The fast path for a program on one stream. False if the op must be followed all the same."""
        if op.info.namespace != "aten" or effects.waits(op, its):
            self._order.host_waits_for_all()
            return True
        y = y[0] if type(y) is tuple else y
        if not isinstance(y, Tensor):
            return True
        if its.is_copy and (y.is_cpu or op.tensors[-1].is_cpu):
            return False
        try:
            stream, storage = current_stream(y.device), weakref.ref(storage_of(y))
            self._results.append((op.func, stream, self._order.now(), storage, view_of(y)))
        except Exception:
            return False
        return True

    def _follow(self, op: SeenOp, its: Effects, result: Any) -> None:
        while self._freed:
            copy = self._freed.pop()
            self._report(copy.op, op.device, "", messages.freed_source(copy))
        uses = effects.uses(op, its, tensors_in(result))
        if not (devices := {x.device for x, _ in uses} - {_CPU}):
            return
        stream = current_stream(device := devices.pop())
        is_hidden = stream[1] and (stream not in self._side_streams or _is_capturing(device))
        if is_hidden or devices or op.info.namespace != "aten" or any(map(_is_wrapper, op.tensors)):
            self._order.host_waits_for_all()  # Collectives and copies between devices come here too.
            return
        work = Work(op.info.reported_as, stream, self._order.now(), Callsite.here())
        queued, on_host = [[(x, use) for x, use in uses if x.is_cpu == cpu] for cpu in (False, True)]
        # A kernel is given a host scalar's value. A copy comes after the earlier copies on its stream.
        self._check(work.op, on_host, None if op.info.pointwise else stream, op.device)
        if its.is_copy and on_host:
            is_late, waits = self._follow_copy(op, work, *on_host[0], queued[0][0])
            queued += on_host if is_late else []
        else:
            waits = effects.waits(op, its) or any(x.dim() for x, _ in on_host)
        is_ordered_by_autograd = self._follow_autograd(op, stream)
        self._check(work.op, queued, stream, op.device)
        for x, use in queued:
            self._accesses_to(x).add(storage_of(x), view_of(x), use, work)
        if waits:
            self._host_waits(stream)
        elif is_ordered_by_autograd:
            self._order.all_streams_wait(self._order.clock(stream))

    def _follow_copy(
        self, op: SeenOp, work: Work, host: Tensor, use: Use, other: Tensor
    ) -> tuple[bool, bool]:
        """Returns whether the copy uses its host tensor after it has returned, and whether the host waits."""
        if not op.info.named(op.args, op.kwargs)["non_blocking"]:
            return False, True
        if not effects.uses_host_late(host, other, kind := device_kind(other.device.type)):
            return False, use == "write" or kind == "mps"
        self._copy_device = op.device
        if kind == "mps" and use == "read":
            self._notice_freeing(storage_of(host), work)
        return True, False

    def _follow_autograd(self, op: SeenOp, stream: Stream) -> bool:
        """A backward pass orders its caller's stream and those of the forward pass, in C++."""
        if any(x.requires_grad for x in op.tensors):
            self._autograd_streams.add(stream)
        if torch._C._current_graph_task_id() < 0:
            return False
        streams = {stream, (stream[0], 0), self._latest_stream, *self._autograd_streams}
        if not any(number for _, number in streams):
            return False
        for other in streams:
            self._order.all_streams_wait(self._order.clock(other))
        return True

    def _accesses_to(self, x: Tensor) -> Accesses:
        return self._on_host if x.is_cpu else self._on_device

    def _host_waits(self, stream: Stream) -> None:
        self._order.host_waits(self._order.clock(stream))

    def _check(self, op: str, uses: list[tuple[Tensor, Use]], stream: Stream | None, device: str) -> None:
        for x, use in uses:
            if x.layout != torch.strided or x.is_nested:
                continue
            if earlier := self._accesses_to(x).take_conflict(storage_of(x), view_of(x), use, stream):
                if stream:
                    error = messages.stream_race(earlier, use, stream)
                else:
                    error = messages.early_read(earlier, use, device.partition(":")[0])
                self._report(op, device, dtype_of([x]), error)
                return

    def _report(self, op: str, device: str, dtype: str, error: OpError) -> None:
        self.report(OpVerdict(op, device, dtype, error), None)

    def _switched_to(self, stream: Stream) -> None:
        self._latest_stream = stream
        if not stream[1]:
            return
        self._side_streams.add(stream)
        while self._results:
            func, its_stream, time, reference, view = self._results.popleft()
            if (storage := reference()) is not None:
                info, indexes = info_of(func), effects_of(func).indexes_first_input
                work = Work(info.reported_as, its_stream, time, None)
                self._on_device.add(
                    storage, view, "write some" if indexes and info.written else "write", work
                )

    def _read(self, name: str, _: Any, /, x: Tensor, *args: Any, **kwargs: Any) -> None:
        if not torch._C._len_torch_dispatch_stack():  # A check is reading, or a thread that is not watched.
            return
        if x.is_cpu and self._copy_device:
            self._check(name, [(x, "read")], None, self._copy_device)
        elif name == "print" and x.device.type in _DEVICES:  # It hides its ops from dispatch modes.
            self._host_waits(current_stream(x.device))

    def _resized(self, _: Any, storage: torch.UntypedStorage, size: int) -> None:
        """Sharding and offloading give a storage new memory, which the allocator has made safe to use."""
        self._on_device.forget(storage)
        self._results.clear()

    def _notice_freeing(self, source: torch.UntypedStorage, copy: Work) -> None:
        def freed(_: Any) -> None:
            if not self._order.is_before(copy.stream, copy.time, None):
                self._freed[:] = [copy]

        first, end = _MPS_READS_FREED_SOURCES
        # A storage that torch did not allocate may end while its memory lives on, in NumPy for example.
        if first <= torch_release() < end and source.resizable():
            self._sources.append(weakref.ref(source, freed))


def _is_wrapper(x: Tensor) -> bool:
    """Whether its values are in other tensors, as in a sparse one, or a subclass whose ops are not seen."""
    if x.layout != torch.strided:
        return True
    return type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__ and x.device.type != SIM_DEVICE


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
