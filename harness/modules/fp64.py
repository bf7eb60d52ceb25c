"""Runs any model in fp64 on the CPU.

`model.double()` is not enough: models cast to fp32 inside, as in norms, rotary embeddings and softmax. It
would also need up to four times the model's memory. Here every op computes in fp64 whatever dtype it asks
for, and a large weight is widened a tile at a time, while an op reads it.
"""

import itertools
import sys
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode

from harness.capture import (
    call_kernel,
    decomposed,
    info_of,
    is_decomposed,
    is_pure,
    key_of_op,
    map_lists,
    storage_id,
    tensors_in,
    using_references,
    wide_dtype,
)
from harness.modules.copies import copy_of, for_inference, is_large
from harness.ops import REFERENCES

_TILE = 1 << 20
_LOOKUPS = ("embedding", "index", "index_select")
_IN_PLAIN_TORCH = ("transformers",)
"""The namespaces whose custom ops take any dtype."""
NATIVE_KERNELS = ("outside_write", "triton_kernel")
"""A model whose watched run left something unchecked for these reasons must not be run in fp64."""
aten = torch.ops.aten
_MATMULS = (aten.mm.default, aten.addmm.default)


class NativeKernel(Exception):
    """A kernel from outside ATen would read fp64 values as its own dtype, or write outside its output."""

    def __init__(self, name: str = "a kernel from outside ATen") -> None:
        super().__init__(f"it calls {name}, which may not take fp64. Use crosscheck.register_reference")


class Fp64Model:
    """Call it as the model. It shares the model's large weights if they are on the CPU."""

    def __init__(self, model: nn.Module) -> None:
        # Some layers compare dtypes before any op runs, and an embedding with `max_norm` changes its weight.
        layers = [x for x in model.modules() if isinstance(x, nn.RNNBase) or getattr(x, "max_norm", None)]
        copied = {id(weight) for layer in layers for weight in layer.parameters()}
        self._shared: set[int] = set()

        def weight(x: Tensor) -> Tensor:
            if not is_large(x) or id(x) in copied:
                return self.widen(x.detach().to("cpu", copy=True))
            self._shared.add(storage_id(on_cpu := x.detach().cpu()))
            return on_cpu

        with _disable_current_modes():
            self.module = for_inference(copy_of(model, _wide_copy, weight))
        self._weights = {storage_id(x) for x in self.module.parameters()}
        self._buffers: dict[torch.dtype, Tensor] = {}
        self.weights_multiplied = 0
        """How many weights the matrix products and convolutions have read."""
        self.is_random = False
        """Whether it has drawn random numbers. Another dtype or device would draw others."""
        self.scores: list[Tensor] = []
        """What the latest call gave to `topk`, as a mixture of experts does to pick its experts."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The inputs must be on the CPU, and may be changed. `on_inputs` has neither limit."""
        self.scores = []
        with (
            _disable_current_modes(),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            using_references(),
            mock.patch.object(Tensor, "data_ptr", _data_ptr),
            _Mode(self),
        ):
            return self.module(*args, **kwargs)

    def on_inputs(self, args: Any, kwargs: Any) -> Any:
        with _disable_current_modes():
            args, kwargs = copy_of((args, kwargs), _wide_copy)
        return self(*args, **kwargs)

    def widen(self, x: Tensor) -> Tensor:
        return x.to(wide_dtype(x.dtype))

    def compute(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Runs one op. Its operands have been widened, except a matmul's weight."""
        if func is aten.topk.default and args[0].is_floating_point():
            self.scores.append(args[0].clone())
        if func not in _MATMULS or not _is_narrow(args[-1]):
            return func(*args, **kwargs)
        *bias, x, matrix = args
        y, alpha, beta = self.product(x, matrix), kwargs.get("alpha", 1), kwargs.get("beta", 1)
        y = y if alpha == 1 else y.mul_(alpha)
        return y.add_(bias[0], alpha=beta) if bias and beta else y

    def product(self, x: Tensor, matrix: Tensor) -> Tensor:
        """Multiplies rows in fp64 by a matrix that has not been widened."""
        return self._tiled_product(x, matrix, matrix.dtype)

    def _tiled_product(self, x: Tensor, matrix: Tensor, rounded_to: torch.dtype) -> Tensor:
        """Rounds each tile, and multiplies in the dtype of `x`."""
        y, end = x.new_empty(matrix.shape[1], len(x)), 0
        for tile in tiles_of(matrix):
            for dtype in (rounded_to, x.dtype):
                if tile.dtype != dtype and torch.float16 in (tile.dtype, dtype):
                    tile = self._cast(tile, torch.float32)  # Torch casts fp16 quickly only from and to fp32.
                tile = self._cast(tile, dtype)
            start, end = end, end + tile.shape[1]
            # With few rows, BLAS is up to a quarter faster at the transposed product.
            torch.mm(tile.T, x.T, out=y[start:end])
        return y.T.contiguous()

    def _cast(self, tile: Tensor, dtype: torch.dtype) -> Tensor:
        """Into a buffer, in the same order. Fresh memory for each tile would double the time."""
        if tile.dtype == dtype:
            return tile
        if len(self._buffers.get(dtype, ())) < tile.numel():
            self._buffers[dtype] = torch.empty(tile.numel(), dtype=dtype, device="cpu")
        strides = (1, len(tile)) if tile.stride(0) < tile.stride(1) else (tile.shape[1], 1)
        return self._buffers[dtype].as_strided(tile.shape, strides).copy_(tile)

    def dispatch(self, func: Any, args: Any, kwargs: Any) -> Any:
        info = info_of(func)
        if info.view:
            return func(*args, **kwargs)
        if not (is_pure(func) or info.passive or info.namespace in _IN_PLAIN_TORCH):
            raise NativeKernel(info.reported_as)
        if info.name == "_grouped_mm":
            return self._grouped_mm(*list(info.named(args, kwargs).values())[:3])
        if info.name in _LOOKUPS and not info.written:
            return self._widened(func(*args, **kwargs))
        if info.name in REFERENCES and REFERENCES[info.name].products:
            self.weights_multiplied += sum(
                x.numel() for x in tensors_in(args) if storage_id(x) in self._weights
            )
        if func in _MATMULS and _is_narrow(args[-1]) and args[-2].is_floating_point():
            return self.compute(func, [*map(self._widened, args[:-1]), args[-1]], kwargs)

        named = info.named(args, kwargs) if info.written or info.name == "full" else {}
        written = {id(x): x for x in tensors_in([named[name] for name in info.written])}
        if any(storage_id(x) in self._shared for x in written.values()):
            raise RuntimeError("it changes its own weights")
        if info.name == "full" and named["dtype"] is None and isinstance(named["fill_value"], float):
            kwargs = {**kwargs, "dtype": torch.float64}  # The value may be fp64's lowest.

        def operand(x: Any) -> Any:
            return x if id(x) in written else self._widened(x)

        args, kwargs = map_lists(operand, args), {name: map_lists(operand, x) for name, x in kwargs.items()}
        state = torch.get_rng_state() if info.random else None
        result = self.compute(func, args, kwargs)
        self.is_random |= state is not None and not torch.equal(state, torch.get_rng_state())
        if written or not isinstance(result, Tensor) or result.dtype == wide_dtype(result.dtype):
            return result
        # A factory, or a float function of integers, gives torch's default dtype.
        if any(arg.name == "dtype" and arg.kwarg_only for arg in func._schema.arguments):
            return func(*args, **{**kwargs, "dtype": wide_dtype(result.dtype)})
        if info.pointwise and info.name != "where":
            return func(*(x.double() if isinstance(x, Tensor) else x for x in args), **kwargs)
        return self.widen(result)

    def _widened(self, x: Any) -> Any:
        if isinstance(x, Tensor):
            return x if x.dtype == wide_dtype(x.dtype) else self.widen(x)
        if isinstance(x, torch.dtype):
            return wide_dtype(x)
        return torch.device("cpu") if isinstance(x, torch.device) else x

    def _grouped_mm(self, x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
        """The experts of a mixture. Torch has no fp64 kernel for this."""
        y = torch.zeros(len(x), matrices.shape[-1], dtype=torch.float64)
        for matrix, (start, end) in zip(matrices, itertools.pairwise([0, *ends.tolist()]), strict=True):
            if end > start:
                y[start:end] = self.dispatch(aten.mm.default, (x[start:end], matrix), {})
        return y


class _Mode(TorchDispatchMode):
    def __init__(self, model: Fp64Model) -> None:
        super().__init__()
        self._model = model

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if key := key_of_op(func):  # TorchScript has called it.
            with self:
                return call_kernel(
                    key, lambda *_, **__: self._model.dispatch(func, args, kwargs), *args, **(kwargs or {})
                )
        if is_decomposed(func, "cpu"):  # It arrives whole in inference mode.
            with self:
                return decomposed(func, *args, **(kwargs or {}))
        return self._model.dispatch(func, args, kwargs or {})


def _is_narrow(matrix: Tensor) -> bool:
    is_dense = type(matrix) in (Tensor, nn.Parameter) and matrix.layout == torch.strided
    return is_dense and matrix.dtype in (torch.float32, torch.float16, torch.bfloat16) and is_large(matrix)


def tiles_of(matrix: Tensor) -> Sequence[Tensor]:
    """Some columns at a time."""
    return matrix.split(max(1, _TILE // len(matrix)), 1)


def _data_ptr(x: Tensor) -> int:
    caller = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
    if isinstance(_get_current_dispatch_mode(), _Mode) and caller not in ("harness", "torch", "transformers"):
        raise NativeKernel
    return super(Tensor, x).data_ptr()


def _wide_copy(x: Tensor) -> Tensor:
    return x.detach().cpu().to(wide_dtype(x.dtype), copy=True)
