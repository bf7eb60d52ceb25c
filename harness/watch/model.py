"""The layer check for any `nn.Module`: its ops under a watch, and its drift from the model in fp64."""

import contextlib
import copy
import functools
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from harness.backends import TORCH_BACKEND, try_torch_device
from harness.capture import tensors_in
from harness.core import (
    FORMATS,
    FP32,
    Finding,
    Module,
    Run,
    Status,
    first_sentence,
    load_results,
    save_or_rescue,
    status_of,
    with_verdict,
)
from harness.modules import (
    DTYPES,
    NATIVE_KERNELS,
    NO_WRONG_OP,
    Fp64Model,
    NativeKernel,
    Undecided,
    beyond_range,
    copy_of,
    do_not_fit,
    drift_of,
    floats_in,
    for_inference,
    largest_jump,
    recording_outputs,
    require_own_forward,
    usual_drift,
)
from harness.numerics import Shortcut, judge_drift
from harness.original import Comparison, TorchPort, is_quantised, require_usable_original
from harness.simulated_device import install_simulated_device
from harness.torch_runtime import SIM_DEVICE, allowed_shortcuts
from reference import InputError

_KEPT_BYTES = 1 << 30
"""Of the modules' outputs. Those that come after that get no drift."""
_QUANTISED_OP = re.compile(r"^(quantized\w*|bitsandbytes|torchao)\.|^aten\.quantize_per_")
_NOT_COMPILED = "The quantised model was checked without torch.compile, so its compiled kernels were not."
_DTYPE_IS_CAUSE = (
    "Every op was right on its own inputs, so the cause is the dtype or the model's code, not the backend. "
    "Look there for values that underflow or cancel, or a mask that becomes infinite."
)


class ModelCheck:
    """Call `run` inside a watch, and `conclude` with that watch's folder."""

    def __init__(
        self, model: nn.Module, inputs: Any, device: Any, dtype: str | None, original: nn.Module | None = None
    ) -> None:
        """`inputs` are the args and kwargs. Without a device or a dtype, the model keeps its own."""
        if not isinstance(model, nn.Module):
            raise InputError(
                f"check_model takes an nn.Module, not a {type(model).__name__}. Use watch for that."
            )
        if original is not None:
            require_usable_original(model, original)
        self._original, self._is_quantised = original, any(map(is_quantised, model.modules()))
        self._against_original = Comparison([], False)
        own = [*model.parameters(), *model.buffers(), *tensors_in(inputs)]
        if any(map(nn.parameter.is_lazy, own)) or any(x.is_meta for x in own):
            raise InputError("The model has weights with no values yet. Load them, or run a lazy model once.")
        if str(device) == SIM_DEVICE and not hasattr(torch, SIM_DEVICE):
            install_simulated_device()
        name = str(next((x.device for x in own), "cpu") if device is None else device)
        self._flushes, self._device = try_torch_device(name), torch.device(name)
        self._moved_to = None if device is None else self._device
        self._cast_to = DTYPES[dtype] if dtype else None
        self._cast_format = FORMATS[dtype] if dtype else None
        self._dtype = self._cast_format or FP32
        """Once the model has run, the least precise dtype that it used, as under autocast."""
        self._model, self._inputs = model, inputs
        given = (*inputs[0], *inputs[1].values())
        self._on_host = {id(x.batch_sizes) for x in given if isinstance(x, nn.utils.rnn.PackedSequence)}
        self._outputs: dict[str, list[Tensor]] = defaultdict(list)
        self._kept_bytes = 0
        self._traced: list[Tensor] | None = None
        self._drifts: dict[str, float] = {}

    def run(self) -> None:
        """The copy to the device is watched too."""
        with self._own_random_state():
            try:
                require_own_forward(self._model)
                model, (args, kwargs) = self._copies()
            except (TypeError, NotImplementedError) as error:
                raise InputError(
                    f"check_model runs a copy, but the model or its inputs cannot be copied ({error}). "
                    "Use crosscheck.watch instead."
                ) from error
            with recording_outputs(_uncompiled(model), self._keep), torch.no_grad():
                output = _uncompiled(model)(*args, **kwargs)
        with _disable_current_modes():
            self._traced = [y.cpu().clone() for y in floats_in(output)]

    def _copies(self) -> tuple[nn.Module, Any]:
        """Each run needs its own, since a model may keep a state."""
        return self._copy_of(self._model), copy_of(self._inputs, self._converted)

    def _copy_of(self, model: nn.Module) -> nn.Module:
        if any(map(is_quantised, model.modules())):  # Only its library knows how to copy and move it.
            with _disable_current_modes():
                model = for_inference(copy.deepcopy(model))
            return model.to(self._moved_to, self._cast_to) if self._moved_to or self._cast_to else model
        model = for_inference(copy_of(model, weights=self._converted))
        return model._apply(
            lambda x: x if isinstance(x, nn.Parameter) else self._converted(x)
        )  # Its buffers.

    def _own_random_state(self) -> contextlib.AbstractContextManager[None]:
        return torch.random.fork_rng([self._device] if self._device.type == "cuda" else [])

    def _converted(self, x: Tensor) -> Tensor:
        device = None if id(x) in self._on_host else self._moved_to
        return x.detach().to(device, self._cast_to if x.is_floating_point() else None, copy=True)

    def _keep(self, name: str, y: Tensor) -> None:
        self._kept_bytes += y.numel() * y.element_size()
        if self._kept_bytes <= _KEPT_BYTES:
            with _disable_current_modes():
                self._outputs[name].append(y.to("cpu", copy=True))

    def conclude(self, folder: Path) -> bool:
        """Adds the drift to the saved results. Returns whether they hold an error or an unsupported op."""
        results = load_results(folder)
        blank = Run(TORCH_BACKEND.name, self._device.type, self._dtype.name, "eager", "unsupported")
        own = next((run for run in results.runs if _same_device(run.device, self._device)), blank)
        stopped = any(run.failed or any(x.status == "unsupported" for x in run.ops) for run in results.runs)
        if self._traced is None:
            return stopped
        used = [FORMATS[row.dtype] for row in own.ops if row.dtype in FORMATS]
        self._dtype = min([self._dtype, *used], key=lambda dtype: dtype.digits)
        with _disable_current_modes(), torch.no_grad(), self._own_random_state():
            findings, status = self._compare(own, stopped)
        checked = replace(
            own,
            dtype=self._cast_format.name if self._cast_format else own.dtype,
            findings=tuple(map(self._with_weight, (*own.findings, *findings))),
            checks={**own.checks, "layers": status},
            modules=tuple(self._with_drift(own.modules)),
            reason=None,
            notes=(*own.notes, *self._against_original.notes),
        )
        runs = (with_verdict(checked), *(run for run in results.runs if run is not own))
        save_or_rescue(replace(results, runs=runs), folder)
        return stopped

    def _compare(self, run: Run, has_error: bool) -> tuple[list[Finding], Status]:
        has_quantised_ops = any(_QUANTISED_OP.search(row.op) for row in run.ops)
        try:
            if self._original is None and (self._is_quantised or has_quantised_ops):
                raise Undecided("the model is quantised. Give the unquantised one as original=")
            if self._original is None and any(row.reason in NATIVE_KERNELS for row in run.ops):
                raise Undecided(str(NativeKernel()))
            reference, expected = self._in_fp64()
            if has_error:
                return [], "fail" if run.failed else "unchecked"
            if self._original is not None:
                self._against_original = compared = self._compare_with(self._original, expected, run)
                if has_quantised_ops and not (self._is_quantised or compared.is_quantised):
                    raise Undecided("it calls quantised ops, but keeps no quantised weight in a module")
                if compared.findings or compared.is_quantised:
                    findings = [replace(finding, check="layers") for finding in compared.findings]
                    return findings, status_of(findings, decided=compared.is_complete)
            finding = self._wrong_output(reference, expected, all_checked=not run.calls_left_out)
        except Undecided as why:
            message = f"The output was not compared with fp64, because {why}."
            return [Finding("precision", "warning", message, check="layers")], "unchecked"
        findings = [replace(finding, check="layers")] if finding else []
        return findings, status_of(findings, decided=True)

    def _compare_with(self, original: nn.Module, expected: Any, run: Run) -> Comparison:
        model = _uncompiled(self._copy_of(self._model))

        def call() -> Any:
            args, kwargs = copy_of(self._inputs, self._converted)
            return model(*args, **kwargs)

        port = TorchPort(model, call, _uncompiled(original), self._inputs, self._dtype)
        compared = port.compare(expected, self._shortcuts(), self._copy_of, not run.calls_left_out)
        if compared.is_quantised and _uncompiled(self._model) is not self._model:
            compared.findings.append(Finding("precision", "warning", _NOT_COMPILED))
            compared.is_complete = False
        return compared

    @property
    def _truth(self) -> nn.Module:
        """What the output is compared with, in fp64."""
        return _uncompiled(self._model if self._original is None else self._original)

    def _in_fp64(self) -> tuple[Fp64Model, Any]:
        def compare(name: str, exact: Tensor) -> None:
            with _disable_current_modes():
                if self._outputs[name] and (drift := drift_of(self._outputs[name].pop(0), exact)) is not None:
                    self._drifts[name] = max(self._drifts.get(name, 0.0), drift)

        modules = (*self._model.modules(), *self._truth.modules())
        if any(isinstance(module, torch.jit.ScriptModule) for module in modules):
            raise Undecided("the model is in TorchScript. Check the module that it was made from")
        try:
            reference = Fp64Model(self._truth)
            with recording_outputs(reference.module, compare):
                expected = reference.on_inputs(*self._inputs)
        except NativeKernel as error:
            raise Undecided(str(error)) from error
        except Exception as error:
            cause = f"{type(error).__name__}: {first_sentence(str(error))}"
            raise Undecided(f"the model does not run in fp64 on the CPU ({cause})") from error
        if reference.is_random:
            self._drifts.clear()
            raise Undecided("the model draws random numbers")
        return reference, expected

    def _wrong_output(self, reference: Fp64Model, expected: Any, all_checked: bool) -> Finding | None:
        model, (args, kwargs) = self._copies()
        traced, untraced = (drift_of(y, expected) for y in (self._traced, model(*args, **kwargs)))
        if traced is None or untraced is None:
            raise Undecided("the model returns no float tensor of the same shape in both")
        # `model.to(dtype)` rounds buffers too, such as rotary frequencies.
        rounded = copy_of(self._truth, self._rounded, Tensor.detach)
        worst = max(traced, untraced)
        usual = usual_drift(rounded, self._dtype, self._inputs, reference, expected, self._shortcuts())
        if (verdict := judge_drift(worst, usual)).correct is False:
            limit = verdict.limits.item()
            return self._explained(worst, limit, traced <= limit and traced < math.inf, all_checked)
        if any(y.isnan().any() for y in floats_in(expected)):
            raise Undecided("it holds NaN in fp64 too. Look for NaN in the weights and the inputs")
        if verdict.correct:
            return None
        raise Undecided(f"normal {self._dtype.name} rounding changes it too much. Use a more precise dtype")

    def _rounded(self, x: Tensor) -> Tensor:
        if not self._cast_to or not x.is_floating_point():
            return x.detach()
        return torch.where((y := x.to(self._cast_to)).isinf(), x, y.to(x.dtype)).detach()

    def _shortcuts(self) -> frozenset[Shortcut]:
        layers = {"mm": nn.Module, "conv": nn.modules.conv._ConvNd, "rnn": nn.RNNBase}
        used = [op for op, kind in layers.items() if any(isinstance(x, kind) for x in self._model.modules())]
        shortcuts: frozenset[Shortcut] = frozenset(["fp16 flushing"] if self._flushes else [])
        return shortcuts.union(*(allowed_shortcuts(self._device, self._dtype.name, op) for op in used))

    def _explained(self, drift: float, limit: float, only_untraced: bool, all_checked: bool) -> Finding:
        dtype = self._dtype
        message = (
            f"The model's output is wrong in {dtype.name}. Its drift from fp64 is {drift:.2g}, and rounding "
            f"explains at most {limit:.2g}."
            if drift < math.inf
            else f"The model's output holds NaN or infinity in {dtype.name}, but not in fp64."
        )
        if only_untraced:
            hint = "The error disappears when ops are checked one by one. Suspect a fused or compiled kernel."
            return Finding("mismatch", "error", f"{message} {hint}")
        if self._too_large:
            return Finding("overflow", "error", f"{message} Use bf16 or fp32.", code="overflow")
        site, jump = largest_jump(self._drifts, dtype.roundoff) if self._drifts else (None, "")
        message = " ".join(filter(None, (message, jump, _DTYPE_IS_CAUSE if all_checked else NO_WRONG_OP)))
        return Finding("mismatch" if drift < math.inf else "non_finite", "error", message, site=site)

    @functools.cached_property
    def _too_large(self) -> list[str]:
        """The weights and inputs that overflow when they are cast."""
        inputs = [(f"input {number}", x) for number, x in enumerate(tensors_in(self._inputs))]
        tensors = [*self._model.named_parameters(), *self._model.named_buffers(), *inputs]
        return list(beyond_range(tensors, self._cast_format)) if self._cast_format else []

    def _with_weight(self, finding: Finding) -> Finding:
        if finding.kind != "overflow" or finding.fix or not (self._cast_format and self._too_large):
            return finding
        cause = do_not_fit(self._too_large, self._cast_format)
        return replace(finding, site=self._too_large[0], message=f"{cause} {finding.message}")

    def _with_drift(self, modules: tuple[Module, ...]) -> Iterator[Module]:
        """In the model's own order, and with the modules that only call others."""
        rows = {module.name: module for module in modules}
        errors = self._against_original.errors
        for path, module in _uncompiled(self._model).named_modules():
            name = path or type(module).__name__
            if name in rows or name in self._drifts or name in errors:
                row = rows.pop(name, Module(name, type(module).__name__, 0, None, None, None))
                drift = self._drifts.get(name, math.inf)
                yield replace(row, drift=_figure(drift), quantising_error=_figure(errors.get(name, math.inf)))
        yield from rows.values()


def _figure(value: float) -> float | None:
    return float(f"{value:.4g}") if value < math.inf else None


def _uncompiled(model: nn.Module) -> nn.Module:
    return getattr(model, "_orig_mod", model)


def _same_device(name: str, device: torch.device) -> bool:
    other = torch.device(name)
    return other.type == device.type and device.index in (None, other.index or 0)
