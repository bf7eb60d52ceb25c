"""Collects what is needed to check one call of an ATen op, before the call and after it."""

import re
from typing import Any

import torch
from torch import Tensor

from harness.core import counted
from harness.ops.aten import judge, tolerances
from harness.ops.aten.kinds import base_name, is_attention, kind_of, named_arguments
from harness.ops.aten.replay import OpReplay, switched_off, tensors_in, to_host
from harness.ops.op_call import dtype_name, view_end
from harness.ops.torch_errors import explain_torch_error
from harness.ops.verdicts import NotChecked, OpError, ScriptCheck

_MARGIN = 256
"""The number of elements on each side of a written view that must not change."""
_TF32 = 2.0**-10
_ALL_RESULTS_MATTER = ("var_mean", "_native_multi_head_attention")
_FUSED_MATMULS = ("_native_multi_head_attention", "_transformer_encoder_layer_fwd")


class Observation:
    """Create it just before the call, because an in-place op overwrites the values that its replay needs."""

    def __init__(self, func: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> None:
        self.func, self.args, self.kwargs, self.tensors = func, args, kwargs, tensors
        self._operands: list[Tensor] | None = None
        self._margins: list[tuple[Tensor, Tensor, Tensor]] = []
        """Each holds the written view, the memory next to it, and a copy of that memory before the call."""
        self._not_checked: NotChecked | None = None
        self._shapes = [tensor.shape for tensor in tensors if not tensor.is_nested]
        if func._schema.is_mutable and kind_of(func) != "unknown":
            try:
                self._operands = [to_host(tensor, copy=True) for tensor in tensors]
                self._margins = self._copy_margins()
            except Exception as error:  # A failure of the check must not affect the program.
                self._not_checked = NotChecked.from_error(error)

    @property
    def operands(self) -> list[Tensor]:
        if self._not_checked:
            raise self._not_checked
        if self._operands is None:
            self._operands = [to_host(tensor) for tensor in self.tensors]
        return self._operands

    def _copy_margins(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        named = named_arguments(self.func, self.args, self.kwargs)
        outs = [arg for arg in self.func._schema.arguments if arg.alias_info and arg.alias_info.is_write]
        written = tensors_in([named[arg.name] for arg in outs])
        if len(written) != 1 or not (target := written[0]).numel():
            return []
        size, start = target.untyped_storage().nbytes() // target.element_size(), int(target.storage_offset())
        end = view_end(target.shape, target.stride(), start)
        ranges = ((max(0, start - _MARGIN), start), (end, min(size, end + _MARGIN)))
        margins = [target.detach().as_strided((high - low,), (1,), low) for low, high in ranges if high > low]
        return [(target, margin, to_host(margin, copy=True)) for margin in margins]

    def judge_result(self, result: Any) -> OpError | None:
        """Raises `NotChecked` if the call cannot be checked."""
        kind, name = kind_of(self.func), base_name(self.func)
        if kind == "unknown":
            raise NotChecked("Crosscheck has no tolerance for this op")
        got = [torch.tensor(result)] if isinstance(result, bool) else tensors_in(result)
        if kind == "composite" and name not in _ALL_RESULTS_MATTER:
            got = got[:1]  # The others are for the backward pass, and differ between backends.
        is_copy = name in ("_to_copy", "copy")
        if is_copy and named_arguments(self.func, self.args, self.kwargs).get("non_blocking"):
            for tensor in self.tensors:
                tensor.cpu()  # Waits for the copy.
        if self._margins and self._shapes != [tensor.shape for tensor in self.tensors]:
            self._margins = []  # Torch resized an `out` tensor that was too small.
        got, operands = [to_host(tensor) for tensor in got], self.operands
        margins = [(target, margin, before, to_host(margin)) for target, margin, before in self._margins]
        with switched_off("TorchDispatch"):
            replay = OpReplay(self.func, self.args, self.kwargs, operands)
            wrong = judge.judge(replay, got, isinstance(result, (tuple, list)), self._shortcut())
            return wrong or self._stray_write(margins)

    def judge_exception(self, error: Exception) -> OpError | None:
        """None if the program made an invalid call, which the CPU would refuse too."""
        failure, operands = explain_torch_error(error), self.operands
        unsupported = failure.verdict == "unsupported"
        if not unsupported and len({tensor.device for tensor in self.tensors if tensor.dim()}) > 1:
            return None
        kwargs = {key: value for key, value in self.kwargs.items() if key != "generator"}
        with switched_off("TorchDispatch"), torch.random.fork_rng(devices=[]):
            replay = OpReplay(self.func, self.args, kwargs, operands)
            try:
                replay.exact() if unsupported else replay.in_own_dtypes()
            except Exception:
                return None
        return OpError(
            "unsupported" if unsupported else "raised",
            f"The device {failure.detail}",
            cause="out_of_memory" if failure.cause == "out_of_memory" else None,
            exception=" ".join([type(error).__name__, *re.findall("[A-Za-z]+", str(error))[:3]]),
        )

    def _shortcut(self) -> judge.AllowedShortcut:
        func = self.func
        if not (kind_of(func) == "matmul" or is_attention(func) or base_name(func) in _FUSED_MATMULS):
            return None
        first = self.tensors[0]
        if first.dtype == torch.float32:
            return ("TF32", _TF32) if self._allows_tf32() else None
        # By default, CUDA may split a matmul and accumulate the parts in 16 bits.
        flag = f"allow_{dtype_name(first.dtype)}_reduced_precision_reduction"
        allowed = first.is_cuda and first.element_size() == 2 and getattr(torch.backends.cuda.matmul, flag)
        return ("16-bit sums", 2 * tolerances.roundoff(first.dtype)) if allowed else None

    def _allows_tf32(self) -> bool:
        if "convolution" in self.func.__name__:
            return self.tensors[0].is_cuda and torch.backends.cudnn.allow_tf32
        try:
            return torch.get_float32_matmul_precision() != "highest" or torch.backends.cuda.matmul.allow_tf32
        except RuntimeError:  # Torch raises this if TF32 was allowed through its newer API.
            return True

    def _stray_write(self, margins: list[tuple[Tensor, Tensor, Tensor, Tensor]]) -> OpError | None:
        for target, margin, before, after in margins:
            changed = (before != after) & ~(before.isnan() & after.isnan())
            if changed.any():
                first = int(changed.nonzero()[0])
                number = next(n for n, tensor in enumerate(self.tensors) if tensor is target)
                observed = f"host(memory{number})[{int(margin.storage_offset()) + first}]"
                detail = f"It changed {counted(int(changed.sum()), 'element')} next to its output."
                return OpError("stray_write", detail, ScriptCheck(observed, (before[first].item(),)))
        return None
