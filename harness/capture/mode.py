"""The dispatch mode that checks every op of a program, in all its threads."""

import contextlib
import functools
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from harness.capture import (
    callsite,
    graphs,
    jit,
    kernels,
    same_kernels,
    saving,
    signals,
    threads,
    whole_calls,
)
from harness.capture.checking import letting_others_run, one_at_a_time, sharing_between_calls, verdict_of
from harness.capture.derivatives import Derivatives
from harness.capture.fingerprints import Fingerprints, Locate
from harness.capture.host import device_of, dtype_of, tensors_in, to_cpu
from harness.capture.kinds import OpInfo, info_of
from harness.capture.metadata import check_view, is_expected_view
from harness.capture.observer import Observer, OnVerdict, SeenOp
from harness.capture.quantised import is_seen_through
from harness.capture.queue import Defer, RepeatQueue, queueing
from harness.capture.races import Races
from harness.capture.recorder import CallRecorder
from harness.capture.recording import Recording, WatchedCall
from harness.capture.sampling import CallSampler
from harness.capture.whole_check import Listener
from harness.core import Reason
from harness.ops import GRAPH, DeviceError, NotChecked, OpError, OpVerdict
from harness.ops.calls import DrawPool
from harness.saved_calls import OpCall, PendingCall
from harness.torch_runtime import device_kind, explain_torch_error

_THREAD = "threading.Thread"
"""Used as the op's name for a thread whose ops were not seen."""


@dataclass
class Watch:
    """What the modes of all threads share. Between ops, its owner may change `tokens` and `stopped`."""

    on_verdict: OnVerdict
    pending: PendingCall | None
    tokens: int | None
    between_calls: Callable[[], None]
    sampler: CallSampler | None
    fingerprints: Fingerprints = field(init=False)
    queue: RepeatQueue | None = None
    observers: list[Observer] = field(default_factory=list)
    stopped: bool = False
    draws: dict[str, DrawPool] = field(default_factory=lambda: defaultdict(DrawPool))
    failed_devices: set[str] = field(default_factory=set)

    def flush(self) -> None:
        if self.queue:
            self.queue.flush()

    def report(self, verdict: OpVerdict, capture_call: Callable[[], OpCall] | None) -> None:
        if verdict.wrong:  # A call that is still queued may be the root cause.
            self.flush()
        self.on_verdict(verdict, capture_call)

    def report_graph(self, verdict: OpVerdict, capture_call: Callable[[], OpCall] | None) -> None:
        if verdict.not_checked == "device_error":
            self.failed_devices.add(verdict.device)
        self.report(verdict, capture_call)

    def picks_graph(self, graph: Any, args: Any) -> bool:
        self.flush()  # The graph may change a weight.
        self.fingerprints.is_sampled = not self.sampler or self.sampler.picks(graph, args, {})
        return self.fingerprints.is_sampled

    def spend(self, seconds: float) -> None:
        if self.sampler:
            self.sampler.spend(seconds)


class _CheckingMode(same_kernels.UnseenMode):
    supports_higher_order_operators = True

    def __init__(self, watch: Watch) -> None:
        super().__init__()
        self._watch = watch

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise `torch.compile` would silently run in eager mode."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(map(is_seen_through, types)):
            return NotImplemented  # Torch then calls the subclass, with this mode on.
        info = info_of(func) if isinstance(func, torch._ops.OpOverload) else None
        if info:
            same_kernels.apply_lazy_flags()
            args = jit.with_constants_as_tensors(info.tensor_positions, args)
        outer, callsite.dispatch.caller = callsite.dispatch.caller, sys._getframe().f_back
        try:
            with signals.Held(self._as_program):
                if (trace := jit.tracing_state()) is None:
                    return self._dispatch(func, info, func, types, args, kwargs or {})
                run = jit.as_if_from_program(func) if hasattr(func, "_op") else func
                with jit.tracing(None):
                    return self._dispatch(func, info, jit.tracing(trace)(run), types, args, kwargs or {})
        finally:
            callsite.dispatch.caller = outer

    @contextlib.contextmanager
    def _as_program(self) -> Iterator[None]:
        """For a signal handler, which may run ops of its own, or wait for a thread that does."""
        with same_kernels.outside_the_op(), letting_others_run(), self:
            yield

    def _dispatch(self, func: Any, info: OpInfo | None, run: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """`run` calls `func` for the program. A higher-order op has no `info`."""
        watch = self._watch
        if not info or info.namespace != "aten":
            run = functools.partial(_run_other_code, func, run)
        if watch.stopped:
            return run(*args, **kwargs)
        if key := kernels.key_of_op(func):
            return kernels.call_kernel(key, run, *args, **kwargs)
        if whole := whole_calls.running_call():
            watch.fingerprints.note_unseen_op(func, args, kwargs)
            return whole.run_op(func, functools.partial(run, *args, **kwargs), args, kwargs)
        if kernels.waiting:
            kernels.register_waiting(self._as_program)
        tensors = tensors_in([args, kwargs] if kwargs else args)
        if not info:
            watch.flush()
            verdict = OpVerdict(str(func), device_of(tensors, {}), "", not_checked="higher_order")
            watch.report(verdict, None)
            return run(*args, **kwargs)
        device = device_of(tensors, kwargs)
        if watch.queue and (info.passive or not info.view):
            watch.queue.flush_before(info, tensors)
            if signals.is_interrupted():
                return None  # The program gets the handler's exception in place of a result.
        if info.written:
            signals.note_write()
        if info.composite and same_kernels.runs_as_simpler_ops(func, tensors, device):
            with signals.Held(None):
                return same_kernels.in_simpler_ops(self, func, args, kwargs)
        if device == "meta" and info.allocates and kwargs.get("device"):  # As in `Module.to_empty`.
            device = device_of([], kwargs)
        if device == "meta" or (types and any("Fake" in cls.__name__ for cls in types)):
            return run(*args, **kwargs)
        is_sampled = not watch.sampler or info.passive or watch.sampler.picks(func, args, kwargs)
        op = SeenOp(func, info, args, kwargs, tensors, device, is_sampled)
        if recorder := kernels.current_recorder():
            return recorder.record(func, functools.partial(self._observed, op, run), args, kwargs)
        return self._observed(op, run)

    def _observed(self, op: SeenOp, run: Any) -> Any:
        watch = self._watch
        if op.info.view:
            result = self._checked(op, run) if watch.sampler or op.info.passive else self._call_view(op, run)
            for observer in watch.observers:
                observer.after_view(op, result)
            return result
        try:
            for observer in watch.observers:
                observer.before(op)
        except DeviceError as earlier:
            call = Recording(op.func, op.args, op.kwargs, op.tensors, op.device)
            self._raise_earlier(call, op.device, earlier.error)
        result = self._checked(op, run)
        for observer in watch.observers:
            observer.after(op, result)
        return result

    def _checked(self, op: SeenOp, run: Any) -> Any:
        watch, (_, info, args, kwargs, _, device, is_sampled) = self._watch, op
        if info.passive:
            return run(*args, **kwargs)
        if "c10d" in info.namespace:  # It writes to its inputs, from another thread and maybe later.
            watch.report(OpVerdict(info.reported_as, device, "", not_checked="collective"), None)
            return run(*args, **kwargs)
        if not info.view and device.startswith("cuda") and torch.cuda.is_current_stream_capturing():
            watch.report(OpVerdict(info.reported_as, device, "", not_checked="cuda_graph"), None)
            return run(*args, **kwargs)
        if not is_sampled:
            return self._call_unchecked(op, run)
        with one_at_a_time if info.namespace == "aten" else contextlib.nullcontext():
            result = self._call_sampled(op, run) if watch.sampler else self._call(op, run)
        watch.between_calls()
        return result

    def _call_unchecked(self, op: SeenOp, run: Any) -> Any:
        with one_at_a_time if op.info.namespace == "aten" else contextlib.nullcontext():
            result = run(*op.args, **op.kwargs)
            dtype = dtype_of(op.tensors + tensors_in(result))
            self._watch.on_verdict(_verdict(op.info.reported_as, op.device, dtype, "not_sampled"), None)
        return result

    def _call_sampled(self, op: SeenOp, run: Any) -> Any:
        watch = self._watch
        start = time.perf_counter()
        result = (self._call_view if op.info.view else self._call)(op, run)
        watch.spend(time.perf_counter() - start)
        return result

    def _call_view(self, op: SeenOp, run: Any) -> Any:
        func, info, args, kwargs, tensors, device, _ = op
        result = run(*args, **kwargs)
        if is_expected_view(func, args, kwargs, result):
            self._watch.on_verdict(_verdict(info.reported_as, device, dtype_of(tensors)), None)
            return result
        for x in tensors + tensors_in(result):
            if x.layout != torch.strided or x.is_nested or x.is_quantized:
                return result
        check = functools.partial(check_view, func, args, kwargs, result)
        self._watch.report(
            verdict_of(info.reported_as, device, dtype_of(tensors), check),
            lambda: saving.one_call(func, args, kwargs, tensors, [to_cpu(x, copy=True) for x in tensors]),
        )
        return result

    def _call(self, op: SeenOp, run: Any) -> Any:
        watch, (func, _, args, kwargs, tensors, device, _) = self._watch, op
        call = (
            watch.queue.begin(op, watch.tokens)
            if watch.queue
            else Recording(func, args, kwargs, tensors, device)
        )
        if call.earlier_error:
            self._raise_earlier(call, device, call.earlier_error)
        if watch.pending:
            watch.pending.enter(call.layouts)
        try:
            result = run(*args, **kwargs)
        except Exception as error:
            self._report_error(call, device, functools.partial(call.check_exception, error))
            raise
        try:
            self._report(call, call.check(result, watch.draws[device], watch.tokens))
        except DeviceError as late:
            check = functools.partial(call.check_exception, late.error, late=True)
            self._report_error(call, device, check, late=True)
            raise late.error from None
        return result

    def _raise_earlier(self, call: WatchedCall, device: str, error: Exception) -> NoReturn:
        self._report_error(call, device, functools.partial(_earlier_error, error), late=True)
        raise error from None

    def _report_error(
        self, call: WatchedCall, device: str, check: Callable[[], OpError], late: bool = False
    ) -> None:
        """After a late error, every later call on CUDA raises too. Only the first is a finding."""
        failed, name = self._watch.failed_devices, info_of(call.func).reported_as
        check = _after_a_failure if device in failed else check
        self._report(call, verdict_of(name, device, dtype_of(call.tensors), check))
        if late and device_kind(device.partition(":")[0]) == "cuda":
            failed.add(device)

    def _report(self, call: WatchedCall, verdict: OpVerdict | None) -> None:
        if self._watch.pending:
            self._watch.pending.leave()
        if verdict:
            self._watch.report(verdict, call.with_values)


def _run_other_code(func: Any, run: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For an op from outside ATen, whose body may be the program's own Python."""
    is_op = isinstance(func, torch._ops.OpOverload)
    with same_kernels.autocast_inside(func) if is_op else contextlib.nullcontext(), signals.Held(None):
        return run(*args, **kwargs)


@functools.cache
def _verdict(op: str, device: str, dtype: str, not_checked: Reason | None = None) -> OpVerdict:
    """For a call in which nothing was measured."""
    return OpVerdict(op, device, dtype, not_checked=not_checked)


def _earlier_error(error: Exception) -> OpError:
    return OpError(
        "raised",
        f"The device {explain_torch_error(error).detail.rstrip('.')}. That was before this op ran, so the "
        "cause is earlier work that was not watched, such as a Triton kernel.",
    )


def _after_a_failure() -> NoReturn:
    raise NotChecked("device_error")


def _eager_fallback(report: OnVerdict) -> contextlib.AbstractContextManager[Any]:
    if hasattr(TorchDispatchMode, "ignore_compile_internals"):
        return contextlib.nullcontext()

    def uncompiled(model: Any = None, **_: Any) -> Any:
        report(OpVerdict(GRAPH, "cpu", "", not_checked="old_torch"), None)
        return model if model is not None else lambda function: function

    return mock.patch.object(torch, "compile", uncompiled)


@contextlib.contextmanager
def watching(
    report: OnVerdict,
    pending_file: Path | PendingCall | None = None,
    beneath: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
    tokens: int | None = None,
    between_calls: Callable[[], None] = lambda: None,
    defer: Defer | None = None,
    time_budget: float | None = None,
    before_dying: Callable[[], None] = lambda: None,
    older_threads: bool = False,
    note: Callable[[str], None] = lambda text: None,
    locate: Locate | None = None,
    recorder: CallRecorder | None = None,
    owns_weights: bool = False,
) -> Iterator[Watch]:
    """Calls `report` after each op. Each thread enters `beneath()` before it enters the dispatch mode.

    `pending_file` records the running call, in case that call crashes the process. A fork goes on reporting.
    `tokens` is how many a language model reads in the block. Own error is then measured for each.
    `between_calls` runs after a call has been reported, when other threads may run ops again.
    With `defer`, small calls that repeat are checked later, together. With `time_budget`, calls are sampled.
    `before_dying` runs once the queue has been checked, if a signal that the program does not handle ends it.
    With `older_threads`, the threads that are already running are watched too.
    `note` is given sentences for the user that are no finding.
    `locate` keeps the program's place, for a write or a random draw that turns out to matter only later.
    `owns_weights` says that no program changes the weights or their files, so those in a file may wait too.
    """
    pending = PendingCall(pending_file) if isinstance(pending_file, Path) else pending_file
    sampler = None if time_budget is None else CallSampler(time_budget)
    watch = Watch(report, pending, tokens, between_calls, sampler)
    watch.fingerprints = Fingerprints(watch.report, locate, watch.spend)
    watch.observers = [Races(watch.report), watch.fingerprints, Derivatives(watch.report)]
    if recorder:  # It comes last, since it uses the fingerprints of the running op.
        recorder.ledger, recorder.spend = watch.fingerprints.ledger, watch.spend
        watch.observers.append(recorder)

    @contextlib.contextmanager
    def modes() -> Iterator[None]:
        picked_before = same_kernels.pick_same_kernels()
        try:
            with beneath(), _CheckingMode(watch):
                yield
        finally:
            same_kernels.pick_same_kernels(picked_before)

    def missed_thread() -> None:
        report(OpVerdict(_THREAD, "cpu", "", not_checked="thread"), None)

    with contextlib.ExitStack() as stack:
        stack.enter_context(signals.routing_handlers())
        if defer and not sampler:
            watch.queue = stack.enter_context(
                queueing(defer, watch.fingerprints.ledger, before_dying, owns_weights)
            )
        stack.callback(setattr, watch, "stopped", True)
        listener = Listener(watch.report_graph, watch.picks_graph, watch.spend, note, watch.observers)
        stack.enter_context(graphs.checking_graphs(listener))
        stack.enter_context(kernels.intercepting())
        for observer in watch.observers:
            stack.enter_context(observer.installed())
        stack.enter_context(sharing_between_calls())
        stack.enter_context(_eager_fallback(report))
        stack.enter_context(threads.in_new_threads(modes))
        if older_threads:
            stack.enter_context(threads.in_older_threads(lambda: _CheckingMode(watch), missed_thread))
        stack.enter_context(modes())
        yield watch
