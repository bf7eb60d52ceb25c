"""Records one call of an ATen op: its inputs before it runs, and what it has done afterwards."""

import functools
import platform
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.capture import memory, quantised_rnn, saving
from harness.capture.checking import first_error, verdict_of
from harness.capture.host import (
    dtype_of,
    generator_state,
    storage_id,
    switched_off,
    tensors_in,
    to_cpu,
    to_host,
)
from harness.capture.kinds import info_of
from harness.capture.metadata import check_clone, expected_dtypes
from harness.capture.quantised import unpacked
from harness.capture.replay import as_tensor, is_pure, replay_of, results_of
from harness.ops import (
    GRIDS,
    Arguments,
    DeviceError,
    HostTensor,
    Key,
    Measured,
    NotChecked,
    OpError,
    OpVerdict,
    RecordedCall,
    host_tensors,
)
from harness.ops.calls import DrawPool
from harness.ops.references import REFERENCES
from harness.saved_calls import OpCall, dtype_name
from harness.torch_runtime import allowed_shortcuts, explain_torch_error, has_tf32, logsumexp_base

_UNSCALE = "_amp_foreach_non_finite_check_and_unscale"
_NEEDS_CONTIGUOUS = re.compile(r"(must|to) be contiguous|for contiguous inputs|is_contiguous\(")


@functools.cache
def known_kernels(device_type: str) -> str:
    """For `RecordedCall.kernels`. Without oneDNN, the CPU's convolutions may be NNPACK's."""
    if device_type == "cuda" and not torch.version.hip:
        return "cuda"
    is_x86 = platform.machine().lower() in ("x86_64", "amd64") and torch.backends.mkldnn.is_available()
    return "cpu" if device_type == "cpu" and is_x86 and torch.__version__ >= "2.9" else ""


@functools.cache
def _processor(device: torch.device) -> str:
    if device.type == "cpu":  # MSVC builds none of the kernels for which this matters.
        capability = getattr(torch.backends, "cpu", None) and torch.backends.cpu.get_cpu_capability()
        return f"cpu {capability}" if "MSVC" not in torch.__config__.show() else "cpu"
    if known_kernels(device.type) == "cuda":
        return "cuda {}.{}".format(*torch.cuda.get_device_capability(device))
    return device.type


def _unpacked(packed: Any) -> Arguments:
    with switched_off("TorchDispatch"):
        return {name: to_host(x) if isinstance(x, Tensor) else x for name, x in unpacked(packed).items()}


class WatchedCall(ABC):
    """One call, from just before it runs until it has a verdict or has been queued."""

    func: Any
    tensors: list[Tensor]
    earlier_error: Exception | None = None
    """What the device raised when the inputs were read."""

    @abstractmethod
    def layouts(self) -> OpCall:
        """The call without its tensors' values."""

    @abstractmethod
    def with_values(self) -> OpCall:
        """The call with the values that its tensors had before it."""

    @abstractmethod
    def check(self, result: Any, draws: DrawPool, tokens: int | None) -> OpVerdict | None:
        """None if the queue reports the verdict. Raises `DeviceError` if reading the result does."""

    @abstractmethod
    def check_exception(self, error: Exception, late: bool = False) -> OpError:
        """Raises `NotChecked` if the program made an invalid call, which the CPU would refuse too.

        `late` says that the device accepted the call, and raised the error when the results were read.
        """


class Recording(WatchedCall):
    """A call that is checked at once. Creating one raises nothing, since that would affect the program."""

    def __init__(self, func: Any, args: Any, kwargs: Any, tensors: list[Tensor], device: str) -> None:
        self.func, self.args, self.kwargs, self.tensors = func, args, kwargs, tensors
        self._info, self._device = info_of(func), torch.device(device)
        self._named = self._info.named(args, kwargs)
        self._before: dict[int, HostTensor] = {}
        self._untouched: list[memory.Later] = []
        self._dtypes: Mapping[Key, str] = {}
        self._failure: Exception | None = None
        try:
            self._copy_inputs()
            self._dtypes = expected_dtypes(func, args, kwargs)
            self._state = self._generator_state() if self._info.random else None
        except Exception as error:
            self._failure = error
            self.earlier_error = error.error if isinstance(error, DeviceError) else None

    def _copy_inputs(self) -> None:
        written = tensors_in([self._named[name] for name in self._info.written])
        changing = {
            storage_id(x) for x in written + tensors_in([self._named[name] for name in self._info.workspaces])
        }
        for number, tensor in enumerate(self.tensors):
            if id(tensor) in self._before:
                continue
            if changing and storage_id(tensor) in changing:
                self._before[id(tensor)] = to_host(tensor, f"x{number}", copy=True)
            else:
                self._before[id(tensor)], after = memory.read_only(tensor, f"x{number}")
                self._untouched.append(after)
        self._shapes = [tensor.shape for tensor in written]
        self._around = list(memory.around(written, self.tensors))

    def _generator_state(self) -> int:
        return generator_state(str(self._device), self._named.get("generator"))

    def layouts(self) -> OpCall:
        return saving.one_call(self.func, self.args, self.kwargs, self.tensors, None)

    def with_values(self) -> OpCall:
        if self._failure:
            raise self._failure
        if not self._fits_a_script():
            return self.layouts()
        with switched_off("TorchDispatch"):
            values = [as_tensor(self._before[id(tensor)]) for tensor in self.tensors]
        return saving.one_call(self.func, self.args, self.kwargs, self.tensors, values)

    def _fits_a_script(self) -> bool:
        """A repro script imports only torch, and makes no quantised tensors or packed weights."""
        is_known_outsider = self._info.name in REFERENCES and not is_pure(self.func)
        return not (
            is_known_outsider or "quantize" in self._info.name or any(x.is_quantized for x in self.tensors)
        )

    def _host(self, value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [self._host(item) for item in value]
        if isinstance(value, torch.ScriptObject) and self._info.name in REFERENCES:
            return _unpacked(value)
        return self._before[id(value)] if isinstance(value, Tensor) else value

    def check(self, result: Any, draws: DrawPool, tokens: int | None) -> OpVerdict:
        def find_error() -> OpError | None:
            if self._info.name in quantised_rnn.KINDS:
                return self._check_in_steps(result)
            error = first_error(self.calls(result), draws, measured)
            if error and not self._fits_a_script():
                return replace(error, script_check=None)
            if error or self.func is not torch.ops.aten.clone.default:
                return error
            return check_clone(self.args[0], result, self.kwargs.get("memory_format"))

        measured, dtype = Measured(tokens), dtype_of(self.tensors + tensors_in(result))
        return verdict_of(self._info.reported_as, str(self._device), dtype, find_error, measured)

    def _check_in_steps(self, result: Any) -> OpError | None:
        errors: list[OpError] = []

        def run(func: Any, *args: Any) -> Any:
            step = Recording(func, args, {}, tensors_in(args), "cpu")
            y = func(*args)
            if error := first_error(step.calls(y), None, Measured()):
                errors.append(
                    replace(error, detail=f"In {func.overloadpacket}: {error.detail}", script_check=None)
                )
            return y

        with switched_off("TorchDispatch"):
            wrong = quantised_rnn.compare_with_steps(run, self._info.name, self._named, tensors_in(result))
        return min([*errors, *filter(None, [wrong])], key=lambda x: not x.is_backend_error, default=None)

    def calls(self, result: Any) -> Iterator[RecordedCall]:
        """One call, or one for each tensor in the lists of a foreach op or a fused optimizer."""
        if self._failure:
            raise self._failure
        info, named = self._info, self._named
        if info.name.startswith("as_strided") and (
            self.args[0].storage_offset() or not self.args[0].is_contiguous()
        ):
            raise NotChecked(
                "unspecified"
            )  # It counts from the start of the storage, which a copy does not keep.
        if named.get("non_blocking"):
            for tensor in self.tensors:
                to_cpu(tensor)  # Waits for the copy.
        results = {key: self._result(source, y) for key, source, y in results_of(info, named, result)}
        if (reference := REFERENCES.get(info.name)) and isinstance(result, torch.ScriptObject):
            results = dict(enumerate(map(_unpacked(result).get, ("weight", "bias"))))
        # Torch resizes an `out` tensor that is too small.
        resized = self._shapes != [x.shape for x in tensors_in([named[name] for name in info.written])]
        untouched = [after() for after in self._untouched + ([] if resized else self._around)]
        if not (
            is_pure(self.func) or (reference and reference.steps)
        ):  # Schemas of custom ops often mark no writes.
            if not any(results.values()):
                raise NotChecked("custom_op")
            untouched = untouched[len(self._untouched) :]
        args = {name: self._host(value) for name, value in named.items() if name not in info.outs}
        if args.get("pin_memory"):
            args["pin_memory"] = False
        allowed = frozenset[Any]()
        if reference and (reference.products or reference.steps):
            allowed = allowed_shortcuts(self._device, dtype_name(*(x.dtype for x in self.tensors)), info.name)
        outs = {name: named[name] for name in info.outs}
        gives_floats = any(y.format for y in host_tensors(results))
        call = RecordedCall(
            info.name,
            args,
            results,
            allowed,
            self._dtypes,
            untouched,
            replay_of(self.func, outs, gives_floats),
            info.pointwise,
            info.random,
            self._state if info.random and self._state != self._generator_state() else None,
            has_tf32=bool(reference and reference.products) and has_tf32(self._device),
            kernels=known_kernels(self._device.type),
            processor=_processor(self._device) if reference and reference.steps else "",
            logsumexp_base=logsumexp_base(self._device),
        )
        if info.name == _UNSCALE:
            for index, grad in enumerate(args["self"]):
                factor = args["inv_scale"].holding(args["inv_scale"].raw.reshape(()))
                yield RecordedCall("mul", {"self": grad, "other": factor}, {0: results[f"self[{index}]"]})
            yield replace(call, results={"found_inf": results["found_inf"]})
        elif info.name.startswith(("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad")) and not outs:
            yield from self._one_by_one(call)
        else:
            yield call

    def _result(self, source: str, value: Any) -> HostTensor | None:
        if isinstance(value, Tensor):
            return to_host(value, source or self._before[id(value)].source)
        if isinstance(value, (int, float, complex)):
            raw = np.array(value)
            return HostTensor(raw, dtype_name(raw.dtype), source)
        return None

    def _one_by_one(self, call: RecordedCall) -> Iterator[RecordedCall]:
        listed = [name for name, value in call.args.items() if isinstance(value, list)]
        single = call.op.removeprefix("_foreach_")
        for index in range(len(call.args[listed[0]])):
            args: Arguments = call.args | {
                name: (call.args[name][index : index + 1] or [None])[0] for name in listed
            }
            replay = replay_of(self.func, {}, True, listed)
            if isinstance(scalars := args.get("scalars"), HostTensor):
                args["scalars"], replay = scalars.wide()[index].item(), None  # type: ignore[assignment]
            results: dict[Key, HostTensor | None]
            if single == call.op:
                results = {name: call.results.get(f"{name}[{index}]") for name in self._info.written}
            else:
                results = {0: call.results[f"self[{index}]" if self._info.written else index]}
            yield RecordedCall(
                call.op if single in ("norm", "max", "powsum") else single,
                args,
                results,
                dtypes={0: call.dtypes[index]} if index in call.dtypes else {},
                untouched=() if index else call.untouched,
                replay=replay,
                pointwise=single not in (call.op, "norm", "max", "powsum"),
                kernels=call.kernels if single == call.op else "",
            )

    def _mixes_devices(self) -> bool:
        if (generator := self._named.get("generator")) and generator.device.type != self._device.type:
            return True
        return len({tensor.device for tensor in self.tensors if tensor.dim()}) > 1

    def _refuses_layout(self, message: str) -> bool:
        """A replay gets copies, which may lie otherwise in memory, and so would not be refused."""
        by_the_cpu = self._device.type in ("cpu", "sim") and _NEEDS_CONTIGUOUS.search(message)
        return bool(by_the_cpu) or "to a single memory location" in message

    def check_exception(self, error: Exception, late: bool = False) -> OpError:
        unsupported = explain_torch_error(error).verdict == "unsupported"
        if not unsupported and not late and (self._mixes_devices() or self._refuses_layout(str(error))):
            raise NotChecked("invalid_call")
        if not late and any(dtype_name(x.dtype) in GRIDS for x in self.tensors):
            raise NotChecked("invalid_call")  # Few ops take these dtypes, and a replay would get fp32.
        if self._failure and not unsupported:
            raise self._failure
        args = {name: self._host(value) for name, value in self._named.items() if name not in self._info.outs}
        if "generator" in args:
            args["generator"] = None
        if unsupported:  # The CPU may lack it in this dtype too.
            args = {name: _widened(value) for name, value in args.items()}
        outs = {name: self._named[name] for name in self._info.outs}
        try:
            with torch.random.fork_rng(devices=[]):
                replay_of(self.func, outs, False, as_given=not unsupported)(args)
        except (NotChecked, IndexError) as refusal:
            # If the CPU has no such kernel, only the op's rule for shapes can tell a valid call.
            no_kernel = "Could not run" in str(refusal.__cause__) and self._dtypes
            if isinstance(refusal, IndexError) or not (late or no_kernel):
                raise NotChecked("invalid_call") from refusal
        return raised(error)


def raised(error: Exception) -> OpError:
    """For a valid call."""
    failure = explain_torch_error(error)
    return OpError(
        "unsupported" if failure.verdict == "unsupported" else "raised",
        f"The device {failure.detail.rstrip('.')}.",
        cause="out_of_memory" if failure.cause == "out_of_memory" else None,
        exception=" ".join([type(error).__name__, *re.findall("[A-Za-z]+", str(error))[:3]]),
    )


def _widened(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_widened, value))
    return replace(value, raw=value.wide()) if isinstance(value, HostTensor) else value
