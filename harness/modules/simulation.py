"""Any model in fp64 with simulated rounding: how far a correct backend's output is expected to drift."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from harness.capture import info_of, to_host
from harness.core import FP32, Format
from harness.modules.drift import drift_of, floats_in
from harness.modules.fp64 import Fp64Model, tiles_of
from harness.numerics import (
    EXP_ULPS,
    SIMULATIONS,
    A,
    Rounding,
    Shortcut,
    SimulatedRounding,
    partial_products,
    taking_all,
    thresholds,
)
from harness.ops import REFERENCES
from harness.torch_runtime import allowed_shortcuts
from reference import Array, ops

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_ADDING = ("addmm", "baddbmm", "addmv")


class SimulatedModel(Fp64Model):
    """Rounds the weights and what passes between modules, and adds noise for the roundings inside them."""

    angle_error = A
    """Relative."""

    def __init__(self, model: nn.Module, dtype: Format, draw: int) -> None:
        self._dtype, self._steps = dtype, itertools.count()
        self._rounding = SimulatedRounding(draw)
        self._exact_scores: list[Tensor] = []
        self.overflow: str | None = None
        """The first module whose output was too large for the dtype."""
        super().__init__(model)
        for name, module in self.module.named_modules():
            module.register_forward_pre_hook(self._round_inputs, with_kwargs=True)
            module.register_forward_hook(
                functools.partial(self._round_outputs, name or type(module).__name__)
            )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._steps = itertools.count()
        return super().__call__(*args, **kwargs)

    def allow(self, shortcuts: frozenset[Shortcut], exact_scores: list[Tensor]) -> None:
        """Call it before each input. `exact_scores` are what the fp64 model gave to `topk` on that input."""
        self._rounding, self._exact_scores = replace(self._rounding, shortcuts=shortcuts), list(exact_scores)

    def widen(self, x: Tensor) -> Tensor:
        if not x.is_floating_point() or x.dtype == DTYPES[self._dtype.name]:
            return super().widen(x)
        y = x.to(DTYPES[self._dtype.name])  # On large weights, torch's cast is faster than `stored`.
        is_in_range = not y.numel() or all(map(math.isfinite, torch.aminmax(y)))
        y = y.double() if is_in_range else torch.where(y.isinf(), x.double(), y.double())
        for values in _activations(y):
            values[...] = self._rounding.flushed(values, self._dtype)
        return y

    def product(self, x: Tensor, matrix: Tensor) -> Tensor:
        """For a 16-bit dtype it multiplies in fp32, in half the time. That error is 10,000 times smaller."""
        dtype = DTYPES[self._dtype.name]
        if dtype == torch.float32:
            return super().product(x, matrix)
        if "fp16 flushing" not in self._rounding.shortcuts and not allowed_shortcuts(x.device, "fp32"):
            y = self._tiled_product(x.float(), matrix, dtype)
            if math.isfinite(y.sum()):
                return y.double()
        return torch.cat([x @ self.widen(tile) for tile in tiles_of(matrix)], 1)

    def _noise(self, y: Tensor | Array) -> Array:
        return self._rounding.noise(next(self._steps), tuple(y.shape[-1:]))

    def _round_inputs(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        for x in _activations([args, kwargs]):
            x[...] = self._rounding.stored(x, self._dtype)

    @np.errstate(all="ignore")
    def _round_outputs(self, name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        error = 0.0 if module._modules else self._dtype.roundoff + EXP_ULPS * A
        for y in _activations(output):
            y *= 1 + error * self._noise(y)
            y[...] = self._rounding.stored(y, self._dtype)
            if self._dtype.largest < np.maximum(y.max(), -y.min()) < thresholds.HUGE_VALUE:
                self.overflow = self.overflow or name

    def compute(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = info_of(func).name
        if name in ("sin", "cos"):  # An angle is large, so its rounding in fp32 matters.
            return func(
                args[0] * torch.as_tensor(1 + self.angle_error * self._noise(args[0])), *args[1:], **kwargs
            )
        if func is torch.ops.aten.topk.default and args[0].is_floating_point():
            return self._topk(func, args, kwargs)
        result = super().compute(func, args, kwargs)
        if name in REFERENCES and REFERENCES[name].products:
            for y in floats_in(result)[:1]:
                self._add_product_noise(y, func, args, kwargs)
        return result

    @np.errstate(all="ignore")
    def _add_product_noise(self, y: Tensor, func: Any, args: Any, kwargs: Any) -> None:
        name = info_of(func).name
        product, terms = _product_in(y, name, args, kwargs), _terms(name, args)
        dtype = self._dtype if terms > 1 else FP32  # Rotary angles are an outer product in fp32.
        r = taking_all(Rounding(dtype, dtype), ops.linear, self._rounding.shortcuts)
        size = _rms(product) if terms > 1 else y.abs()
        values, partial_sums = to_host(y).raw, functools.partial(_partial_sums, func, args, kwargs)
        exact, error = self._rounding.product(values, r, terms, to_host(size).raw, partial_sums)
        np.multiply(exact, 1 + r.u * self._noise(y), out=values)
        y.addcmul_(torch.as_tensor(error), torch.as_tensor(self._noise(y)))

    def _topk(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Where two experts nearly tie, a correct backend may pick either. So this picks the other one."""
        scores, count, dim, largest, _ = list(info_of(func).named(args, kwargs).values())[:5]
        exact = self._exact_scores.pop(0) if self._exact_scores else None
        if exact is None or exact.shape != scores.shape or not largest or not 0 < count < scores.shape[dim]:
            return func(*args, **kwargs)
        top, order = exact.topk(count + 1, dim)
        error = (scores - exact).nan_to_num(0, 0, 0).square().mean(dim, keepdim=True).sqrt()
        last, next_best = (top.narrow(dim, place, 1) for place in (count - 1, count))
        error = error.clamp(min=float(error.median())) + self._dtype.roundoff * last.abs()
        ids = order.narrow(dim, 0, count).clone()
        swapped = ids.narrow(dim, count - 1, 1)
        ties = last - next_best < thresholds.DRIFT_LIMIT * math.sqrt(2) * error
        swapped.copy_(torch.where(ties, order.narrow(dim, count, 1), swapped))
        return scores.gather(dim, ids), ids


def _activations(values: Any) -> list[Array]:
    """Views of the tensors that can be rounded in place."""
    return [to_host(x).raw for x in floats_in(values) if x.dtype == torch.float64 and 0 not in x.stride()]


def _rms(y: Tensor) -> Tensor:
    """Of each row, in which NaN and infinity count as zero."""
    norms = torch.linalg.vector_norm(y, dim=-1, keepdim=True)
    if not math.isfinite(norms.sum()):
        norms = torch.linalg.vector_norm(y.nan_to_num(0, 0, 0), dim=-1, keepdim=True)
    return norms / math.sqrt(y.shape[-1])


def _product_in(y: Tensor, name: str, args: Any, kwargs: Any) -> Tensor:
    """Without what is added to it, which may be a mask."""
    return y - kwargs.get("beta", 1) * args[0] if name in _ADDING and y is not args[0] else y


def _partial_sums(func: Any, args: Any, kwargs: Any) -> Array | float:
    """The size that a matmul's sums reach on the way, which correlated terms make larger than the result."""
    info = info_of(func)
    names, named = REFERENCES[info.name].matmul, info.named(args, kwargs)
    if not names or info.name == "linear" or not named[names.left].is_floating_point():
        return 0.0
    left, right = to_host(named[names.left]).raw, named[names.right]
    tiles = tiles_of(right) if right.dim() == 2 and right.numel() else [right]
    sums = [partial_products(left, to_host(tile).wide()) for tile in tiles]
    return np.nan_to_num(np.concatenate(sums, -1) if len(sums) > 1 else sums[0], posinf=0)


def _terms(name: str, args: Any) -> int:
    operands = floats_in(args)
    if "conv" in name:
        return operands[1][0].numel()
    return operands[1 if name in _ADDING else 0].shape[-1]


def usual_drift(
    model: nn.Module,
    dtype: Format,
    inputs: Any,
    reference: Fp64Model,
    expected: Any,
    shortcuts: frozenset[Shortcut],
) -> Iterator[float]:
    """The drift that rounding causes on `inputs`, the args and kwargs, in one simulation after another."""
    for draw in range(SIMULATIONS):
        simulated = SimulatedModel(model, dtype, draw)
        simulated.allow(shortcuts, reference.scores)
        yield max(drift_of(simulated.on_inputs(*inputs), expected) or 0.0, dtype.roundoff)
