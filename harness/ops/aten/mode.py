"""Puts every op of a program, in all its threads, before the oracle."""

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
from harness.ops.aten.compare import dtype_name
from harness.ops.aten.graphs import OnVerdict
from harness.ops.aten.kinds import kind_of
from harness.ops.aten.observation import Observation
from harness.ops.aten.replay import switched_off, tensors_in
from harness.ops.pending import PendingCall
from harness.ops.verdicts import GRAPH, NotChecked, OpError, OpVerdict

_BACKEND_KEYS = {"cpu": "CPU", "cuda": "CUDA", "mps": "MPS", "xpu": "XPU"}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd

_under_way: "weakref.WeakSet[threading.Event]" = weakref.WeakSet()
if hasattr(os, "register_at_fork"):  # A forked child would write over its parent's results.
    os.register_at_fork(after_in_child=lambda: list(map(threading.Event.set, _under_way)))


class _Watching(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, saw: OnVerdict, over: threading.Event, pending: PendingCall | None) -> None:
        super().__init__()
        self._saw, self._over, self._pending = saw, over, pending

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise `torch.compile` would quietly run in eager mode."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._over.is_set() or graphs.is_running():
            return func(*args, **kwargs)
        tensors = tensors_in([args, kwargs])
        if not isinstance(func, torch._ops.OpOverload):
            self._saw(
                OpVerdict(
                    str(func), capture.device_of(tensors, {}), "", not_checked="it runs code of its own"
                ),
                None,
            )
            return func(*args, **kwargs)
        device = capture.device_of(tensors, kwargs)
        if _is_made_of_others(func, device.partition(":")[0]):
            # Inference mode skips the layer that would have taken it apart.
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        if kind_of(func) == "passive" or device == "meta" or any("Fake" in each.__name__ for each in types):
            return func(*args, **kwargs)
        if device.startswith("cuda") and torch.cuda.is_current_stream_capturing():
            self._saw(
                OpVerdict(_name(func), device, "", not_checked="it was captured into a CUDA graph"), None
            )
            return func(*args, **kwargs)
        return self._judged(func, args, kwargs, tensors, device)

    def _judged(self, func: Any, args: Any, kwargs: Any, tensors: list[torch.Tensor], device: str) -> Any:
        observation = Observation(func, args, kwargs)

        def report(verdict: Callable[[], OpError | None], results: Any, refused: bool) -> None:
            wrong, not_checked = None, None
            try:
                with switched_off("Autocast"):
                    wrong = verdict()
            except Exception as error:  # Nothing that goes wrong in judging may change the program.
                not_checked = str(NotChecked.from_error(error))
            if refused and not wrong:
                not_checked = not_checked or "the call itself was invalid"
            typed = (
                [each for each in tensors + tensors_in(results) if each.is_floating_point()]
                or tensors
                or tensors_in(results)
            )
            dtype = dtype_name(typed[0].dtype) if typed else ""
            if self._pending:
                self._pending.leave()
            self._saw(
                OpVerdict(_name(func), device, dtype, wrong, not_checked),
                lambda: capture.one_call(func, args, kwargs, tensors, observation.operands),
            )

        if self._pending:
            self._pending.enter(lambda: capture.one_call(func, args, kwargs, tensors, None))
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            report(functools.partial(observation.refusal, error), (), refused=True)
            raise
        report(functools.partial(observation.judge, result), result, refused=False)
        return result


def _name(func: Any) -> str:
    return f"{func.namespace}.{func.overloadpacket.__name__}"


@functools.cache
def _is_made_of_others(func: Any, device: str) -> bool:
    try:
        has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
        return (
            has(_COMPOSITE)
            and not has(_BACKEND_KEYS.get(device, "PrivateUse1"))
            and not has("CompositeExplicitAutograd")
        )
    except RuntimeError:  # Ops such as prim::device are not in the dispatcher.
        return False


def _noting_eager_compiles(saw: OnVerdict) -> contextlib.AbstractContextManager[Any]:
    if hasattr(TorchDispatchMode, "ignore_compile_internals"):
        return contextlib.nullcontext()

    def uncompiled(model: Any = None, **_: Any) -> Any:
        saw(OpVerdict(GRAPH, "cpu", "", not_checked="this torch cannot compile while it is watched"), None)
        return model if model is not None else lambda function: function

    return mock.patch.object(torch, "compile", uncompiled)


@contextlib.contextmanager
def in_every_thread(make: Callable[[], contextlib.AbstractContextManager[Any]]) -> Iterator[None]:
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
    saw: OnVerdict,
    pending_file: Path | None = None,
    beneath: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
) -> Iterator[None]:
    """Calls `saw` after each op. `beneath` is entered first in each thread.

    `pending_file` holds the call that is running, in case it ends the process.
    """
    pending = PendingCall(pending_file) if pending_file else None
    over = threading.Event()
    _under_way.add(over)

    @contextlib.contextmanager
    def both() -> Iterator[None]:
        with beneath(), _Watching(saw, over, pending):
            yield

    try:
        with graphs.checking_graphs(saw), _noting_eager_compiles(saw), in_every_thread(both):
            yield
    finally:
        over.set()
