"""Gathers what is needed to judge one call of an ATen op, before it and after it."""

import re
from typing import Any

import torch
from torch import Tensor

from harness.ops.aten import judge, tolerances
from harness.ops.aten.compare import dtype_name
from harness.ops.aten.kinds import base_name, is_attention, kind_of, named_arguments
from harness.ops.aten.replay import OpReplay, switched_off, tensors_in, to_host
from harness.ops.torch_errors import explain_torch_error
from harness.ops.verdicts import NotChecked, OpError, ScriptCheck

_MARGIN = 256
"""Elements on each side of a written view that must stay as they were."""
_TF32 = 2.0**-10
_ALL_RESULTS_MATTER = ("var_mean", "_native_multi_head_attention")
_FUSED_PRODUCTS = ("_native_multi_head_attention", "_transformer_encoder_layer_fwd")


class Observation:
    """Made just before the call, since an op that writes destroys what its replay needs."""

    def __init__(self, func: Any, args: Any, kwargs: Any) -> None:
        self.func, self.args, self.kwargs = func, args, kwargs
        self.tensors = tensors_in([args, kwargs])
        self._operands: list[Tensor] | None = None
        self._surroundings: list[tuple[Tensor, Tensor, Tensor]] = []
        self._not_checked: NotChecked | None = None
        self._shapes = [each.shape for each in self.tensors if not each.is_nested]
        if func._schema.is_mutable and kind_of(func) != "unknown":
            try:
                self._operands = [to_host(each, copy=True) for each in self.tensors]
                self._surroundings = self._look_around()
            except Exception as error:  # Nothing that goes wrong in judging may change the program.
                self._not_checked = NotChecked.from_error(error)

    @property
    def operands(self) -> list[Tensor]:
        if self._not_checked:
            raise self._not_checked
        if self._operands is None:
            self._operands = [to_host(each) for each in self.tensors]
        return self._operands

    def _look_around(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        named = named_arguments(self.func, self.args, self.kwargs)
        parameters = self.func._schema.arguments
        written = tensors_in(
            [named[each.name] for each in parameters if each.alias_info and each.alias_info.is_write]
        )
        if len(written) != 1 or not (target := written[0]).numel():
            return []
        size, start = target.untyped_storage().nbytes() // target.element_size(), int(target.storage_offset())
        span = 1 + sum((n - 1) * stride for n, stride in zip(target.shape, target.stride(), strict=True))
        edges = ((max(0, start - _MARGIN), start), (start + span, min(size, start + span + _MARGIN)))
        zones = [
            target.detach().as_strided((end - first,), (1,), first) for first, end in edges if end > first
        ]
        return [(target, zone, to_host(zone, copy=True)) for zone in zones]

    def judge(self, result: Any) -> OpError | None:
        """Raises `NotChecked`."""
        if kind_of(self.func) == "unknown":
            raise NotChecked("Crosscheck has no error model for it")
        got = [torch.tensor(result)] if isinstance(result, bool) else tensors_in(result)
        sources = (
            [f"result[{number}]" for number in range(len(got))]
            if isinstance(result, (tuple, list))
            else ["result"]
        )
        if kind_of(self.func) == "composite" and base_name(self.func) not in _ALL_RESULTS_MATTER:
            got = got[:1]  # The others are for the backward pass, and differ between backends.
        if base_name(self.func) in ("_to_copy", "copy") and named_arguments(
            self.func, self.args, self.kwargs
        ).get("non_blocking"):
            for each in self.tensors:
                each.cpu()  # Waits for the copy.
        if self._surroundings and self._shapes != [each.shape for each in self.tensors]:
            self._surroundings = []  # An `out` that was too small has grown.
        got, operands = [to_host(each) for each in got], self.operands
        zones = [(target, zone, before, to_host(zone)) for target, zone, before in self._surroundings]
        with switched_off("TorchDispatch"):
            replay = OpReplay(self.func, self.args, self.kwargs, operands)
            return judge.judge(replay, got, sources, self._shortcut()) or self._stray_write(zones)

    def refusal(self, error: Exception) -> OpError | None:
        """None if the program is at fault: the CPU would refuse the call too."""
        failure, operands = explain_torch_error(error), self.operands
        lacks = failure.verdict == "unsupported"
        if not lacks and len({each.device for each in self.tensors if each.dim()}) > 1:
            return None
        with switched_off("TorchDispatch"), torch.random.fork_rng(devices=[]):
            replay = OpReplay(
                self.func,
                self.args,
                {key: value for key, value in self.kwargs.items() if key != "generator"},
                operands,
            )
            try:
                replay.exact() if lacks else replay.as_it_was()
            except Exception:
                return None
        return OpError(
            "unsupported" if lacks else "raised",
            f"was refused: the device {failure.detail}",
            cause="out_of_memory" if failure.cause == "out_of_memory" else None,
            exception=" ".join([type(error).__name__, *re.findall("[A-Za-z]+", str(error))[:3]]),
        )

    def _shortcut(self) -> tuple[str, float] | None:
        """The cheaper arithmetic that flags allow in this call, and how far it may cut a product's terms."""
        if not (
            kind_of(self.func) == "product"
            or is_attention(self.func)
            or base_name(self.func) in _FUSED_PRODUCTS
        ):
            return None
        first = self.tensors[0]
        if first.dtype == torch.float32:
            return ("TF32", _TF32) if self._allows_tf32() else None
        # CUDA's default lets a split product add its parts in 16 bits.
        flag = f"allow_{dtype_name(first.dtype)}_reduced_precision_reduction"
        allowed = first.is_cuda and first.element_size() == 2 and getattr(torch.backends.cuda.matmul, flag)
        return ("16-bit sums", 2 * tolerances.roundoff(first.dtype)) if allowed else None

    def _allows_tf32(self) -> bool:
        if "convolution" in self.func.__name__:
            return self.tensors[0].is_cuda and torch.backends.cudnn.allow_tf32
        try:
            return torch.get_float32_matmul_precision() != "highest" or torch.backends.cuda.matmul.allow_tf32
        except RuntimeError:  # Torch raises this once its newer switches have been used to allow it.
            return True

    def _stray_write(self, zones: list[tuple[Tensor, Tensor, Tensor, Tensor]]) -> OpError | None:
        for target, zone, before, after in zones:
            changed = (before != after) & ~(before.isnan() & after.isnan())
            if changed.any():
                first = int(changed.nonzero()[0])
                number = next(n for n, each in enumerate(self.tensors) if each is target)
                observed = f"host(memory{number})[{int(zone.storage_offset()) + first}]"
                text = f"changed {int(changed.sum()):,} elements next to the view that it was to write."
                return OpError("stray_write", text, None, ScriptCheck(observed, (before[first].item(),)))
        return None
