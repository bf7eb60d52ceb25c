"""The dispatch mode that checks every op of a program, in all its threads."""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from harness.ops.aten import capture, graphs
from harness.ops.aten.graphs import OnVerdict
from harness.ops.aten.kinds import kind_of
from harness.ops.aten.observation import Observation
from harness.ops.aten.replay import switched_off, tensors_in
from harness.ops.op_call import dtype_name
from harness.ops.pending import PendingCall
from harness.ops.verdicts import GRAPH, NotChecked, OpError, OpVerdict

_BACKEND_KEYS = {"cpu": "CPU", "cuda": "CUDA", "mps": "MPS", "xpu": "XPU"}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd

_stop_events: "weakref.WeakSet[threading.Event]" = weakref.WeakSet()
if hasattr(os, "register_at_fork"):  # A forked child would overwrite its parent's results.
    os.register_at_fork(after_in_child=lambda: list(map(threading.Event.set, _stop_events)))


class _CheckingMode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, report: OnVerdict, stopped: threading.Event, pending: PendingCall | None) -> None:
        super().__init__()
        self._report, self._stopped, self._pending = report, stopped, pending

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise `torch.compile` would silently run in eager mode."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._stopped.is_set() or graphs.is_running():
            return func(*args, **kwargs)
        tensors = tensors_in([args, kwargs])
        if not isinstance(func, torch._ops.OpOverload):
            reason = "it is a higher-order op, which runs other code"
            self._report(OpVerdict(str(func), capture.device_of(tensors, {}), "", not_checked=reason), None)
            return func(*args, **kwargs)
        device = capture.device_of(tensors, kwargs)
        if _is_decomposed(func, device.partition(":")[0]):
            # Inference mode skips the dispatch layer that normally decomposes such an op.
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        if kind_of(func) == "passive" or device == "meta" or any("Fake" in cls.__name__ for cls in types):
            return func(*args, **kwargs)
        if device.startswith("cuda") and torch.cuda.is_current_stream_capturing():
            reason = "it was captured into a CUDA graph"
            self._report(OpVerdict(_name(func), device, "", not_checked=reason), None)
            return func(*args, **kwargs)
        return self._call_and_judge(Observation(func, args, kwargs, tensors), device)

    def _call_and_judge(self, call: Observation, device: str) -> Any:
        capture_call = functools.partial(capture.one_call, call.func, call.args, call.kwargs, call.tensors)

        def report(judge: Callable[[Any], OpError | None], outcome: Any) -> None:
            wrong, not_checked = None, None
            try:
                with switched_off("Autocast"):
                    wrong = judge(outcome)
            except Exception as error:  # A failure of the check must not affect the program.
                not_checked = str(NotChecked.from_error(error))
            if isinstance(outcome, Exception) and not wrong:
                not_checked = not_checked or "the program called it with invalid arguments"
            dtype = dtype_name(*(tensor.dtype for tensor in call.tensors + tensors_in(outcome)))
            if self._pending:
                self._pending.leave()
            verdict = OpVerdict(_name(call.func), device, dtype, wrong, not_checked)
            self._report(verdict, lambda: capture_call(call.operands))

        if self._pending:
            self._pending.enter(lambda: capture_call(None))
        try:
            result = call.func(*call.args, **call.kwargs)
        except Exception as error:
            report(call.judge_exception, error)
            raise
        report(call.judge_result, result)
        return result


def _name(func: Any) -> str:
    return f"{func.namespace}.{func.overloadpacket.__name__}"


@functools.cache
def _is_decomposed(func: Any, device: str) -> bool:
    try:
        has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
        backend = _BACKEND_KEYS.get(device, "PrivateUse1")
        return has(_COMPOSITE) and not has(backend) and not has("CompositeExplicitAutograd")
    except RuntimeError:  # Ops such as prim::device are not in the dispatcher.
        return False


def _eager_fallback(report: OnVerdict) -> contextlib.AbstractContextManager[Any]:
    if hasattr(TorchDispatchMode, "ignore_compile_internals"):
        return contextlib.nullcontext()

    def uncompiled(model: Any = None, **_: Any) -> Any:
        report(OpVerdict(GRAPH, "cpu", "", not_checked="this torch cannot compile a watched program"), None)
        return model if model is not None else lambda function: function

    return mock.patch.object(torch, "compile", uncompiled)


@contextlib.contextmanager
def _in_every_thread(make: Callable[[], contextlib.AbstractContextManager[Any]]) -> Iterator[None]:
    """A dispatch mode belongs to one thread, so each thread that starts from now on enters its own."""
    start = threading.Thread.start

    def start_within(thread: threading.Thread) -> None:
        run = thread.run

        def run_within() -> None:
            with make():
                run()

        thread.run = run_within  # type: ignore[method-assign]
        start(thread)

    with mock.patch.object(threading.Thread, "start", start_within), make():
        yield


@contextlib.contextmanager
def watching(
    report: OnVerdict,
    pending_file: Path | None = None,
    beneath: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
) -> Iterator[None]:
    """Calls `report` after each op. Each thread enters `beneath()` before it enters the dispatch mode.

    `pending_file` records the running call, in case that call crashes the process.
    """
    pending = PendingCall(pending_file) if pending_file else None
    stopped = threading.Event()
    _stop_events.add(stopped)

    @contextlib.contextmanager
    def modes() -> Iterator[None]:
        with beneath(), _CheckingMode(report, stopped, pending):
            yield

    try:
        with graphs.checking_graphs(report), _eager_fallback(report), _in_every_thread(modes):
            yield
    finally:
        stopped.set()
