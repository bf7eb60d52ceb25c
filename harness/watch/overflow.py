"""After an overflow of fp16 in a watched model, finds out whether it changes the model's output."""

import contextlib
import sys
import threading
import traceback
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.weak import WeakIdKeyDictionary

from harness.core import Finding, first_sentence
from harness.modules import (
    Callsite,
    NativeKernel,
    Undecided,
    copy_of,
    explain_overflow,
    floats_in,
    path_in,
    without_user_hooks,
)
from harness.original import is_quantised
from harness.torch_runtime import allowed_shortcuts

_KEY = "crosscheck call"


@dataclass
class _Call:
    """Of an outermost module."""

    model: nn.Module
    inputs: Any
    """The args and kwargs as they were when it began, since a cache changes during the call."""
    owner: tuple[str, str] | None
    """As for `explain_overflow`."""
    examined: bool = False


class OverflowGuard:
    def __init__(self) -> None:
        self._undecided = WeakIdKeyDictionary()
        """The models that already have a warning, since a copy of them gave no answer."""
        self._due = threading.local()
        self._busy = threading.Lock()
        self._latest: object = None
        self.has_native_kernels = False

    def note_op(self, callsite: Callsite) -> None:
        """Call it for each fp16 op of a forward pass."""
        if callsite.modules is not self._latest:  # The ops of one call of a module share that tuple.
            self._latest = callsite.modules
            _running_call()

    def note_overflow(self, device: str, finding: Finding) -> None:
        """Every call is examined: an overflow that is harmless on one input may do harm on the next."""
        if (call := _running_call()) and not call.examined and call.model not in self._undecided:
            call.examined, self._due.overflow = True, (call, device, finding)

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """Waiting could deadlock, since the copy that is running may have started this thread."""
        if not self._busy.acquire(blocking=False):
            raise Undecided("another thread's overflow was being examined")
        try:
            yield
        finally:
            self._busy.release()

    def examine(self) -> tuple[str, Finding] | None:
        """The device and an error if this thread's latest overflow is harmful, or a warning if it may be."""
        if not (due := vars(self._due).pop("overflow", None)):
            return None
        call, device, seen = due
        try:
            if any(map(is_quantised, call.model.modules())):
                raise Undecided("the model is quantised. Try crosscheck.check_model with original=")
            if self.has_native_kernels:
                raise Undecided(str(NativeKernel()))
            # A new thread is outside the running op, and outside the program's autocast and grad mode.
            with self._alone(), ThreadPoolExecutor(1) as thread:
                harm = thread.submit(_explain, call, torch.device(device)).result()
        except Exception as error:  # A failure of the check must not affect the program.
            why = (
                f"a copy of the model could not be run ({type(error).__name__}: {first_sentence(str(error))})"
            )
            self._undecided[call.model] = True
            why = str(error) if isinstance(error, Undecided) else why
            doubt = f"It is not known whether that changes the model's output, because {why}."
            return device, replace(seen, message=f"{seen.message} {doubt}")
        if not harm:
            return None
        return device, replace(harm, check="ops", step=seen.step, process=seen.process, test=seen.test)


def _running_call() -> _Call | None:
    """It is kept among the variables of torch's frame, so that it lives exactly as long as the call."""
    calls, inner = [], sys._getframe()
    while inner.f_back:  # `traceback.walk_stack` also finds each line, which is slow.
        if (inner := inner.f_back).f_code.co_name == "_call_impl":
            calls.append(inner)
    for frame in reversed(calls):
        variables = frame.f_locals
        if isinstance(model := variables.get("self"), nn.Module) and not hasattr(model, "_orig_mod"):
            if _KEY not in variables:
                variables[_KEY] = call = _Call(model, None, _owner(model, frame))
                with contextlib.suppress(Exception), torch._C._EnableTorchFunction():
                    inputs = variables.get("args", variables.get("input")), variables["kwargs"]
                    call.inputs = copy_of(inputs, lambda x: x)
            return variables[_KEY]
    return None


def _owner(model: nn.Module, called_from: FrameType) -> tuple[str, str] | None:
    """The outermost module in one of whose methods, such as `decode`, the model was called."""
    for frame, _ in reversed(list(traceback.walk_stack(called_from))):
        outer = frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
        is_plain = isinstance(outer, nn.Module) and "_orig_mod" not in vars(outer).get("_modules", ())
        if is_plain and (path := path_in(outer, model)) is not None:  # type: ignore[arg-type]
            return type(outer).__name__, path
    return None


def _explain(call: _Call, device: torch.device) -> Finding | None:
    weights = floats_in(list(call.model.parameters()))
    if call.inputs is None:
        raise Undecided("its inputs cannot be copied")
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        raise Undecided("running it again could disturb the other ranks. Try crosscheck.check_model")
    if 3 * sum(map(_bytes, weights)) * (device.type != "cpu") > psutil.virtual_memory().available:
        raise Undecided("there is too little memory for a copy of it")
    in_fp16 = any(x.dtype == torch.float16 for x in [*weights, *floats_in(call.inputs)])
    args, kwargs = call.inputs
    with _disable_current_modes(), torch.random.fork_rng(devices=[]):
        return explain_overflow(
            without_user_hooks(call.model),
            args,
            kwargs,
            allowed_shortcuts(device, "fp16"),
            autocast=None if in_fp16 else device.type,
            owner=call.owner,
        )


def _bytes(x: Tensor) -> int:
    return x.numel() * x.element_size()
