"""The rounding that one step is held to, and the reference's equations on the candidate's weights."""

import math
from dataclasses import dataclass, replace

import numpy as np

from harness._checks.thresholds import HALF_FUNCTION_ULPS, TRUNCATING_ADDS
from harness._engines.arithmetic import upload_scale
from harness._engines.base import Arithmetic, Shortcut
from harness._formats import BF16, FP16, FP32, Format
from harness._quantised import Quantised
from reference import _ops as ops
from reference._model import Model
from reference._steps import Steps
from reference._tensors import Array, Floats

A = FP32.roundoff
"""The roundoff of accumulators, of the recurrence, and inside `exp` and its kin."""


@dataclass(frozen=True)
class Rounding:
    out: Format
    dtype: Format
    fused: bool = False
    narrow_functions: bool = False
    flushes_inputs: bool = False
    flushes_outputs: bool = False
    operands: float = 0.0
    """How much a product's operands may be cut before they are multiplied."""
    sums: float = A
    fast_math: bool = False
    narrow_recurrence: bool = False
    weight_error: Array | None = None
    """For each output of a product, how far its weights may be off as they are restored from `i8`."""

    @property
    def u(self) -> float:
        return self.out.roundoff

    @property
    def floor(self) -> float:
        """Apple's GPUs flush subnormals in fp32 and bf16, where that costs nothing. In fp16 it does."""
        if self.out != FP16:
            return self.out.smallest_normal
        return self.out.smallest_normal / 2 if self.flushes_outputs else self.out.underflow

    @property
    def exact_inputs(self) -> bool:
        return not (self.fused or self.flushes_inputs)

    def function(self, y: Array) -> Array | float:
        """The error of an `exp` or `tanh` with result y that is computed in half."""
        return 2 * HALF_FUNCTION_ULPS * (self.u * np.abs(y) + self.floor) if self.narrow_functions else 0.0

    def unrounded(self, x: Array) -> Array | float:
        """How far a recorded input may be from the one that a fused kernel used."""
        return self.dtype.roundoff * np.abs(x) + self.dtype.underflow if self.fused else 0.0

    def subnormal(self, x: Array) -> Array:
        return np.where(np.abs(x) < self.dtype.smallest_normal, x, 0.0)

    def slack(self, x: Array) -> Array:
        """How far a recorded input of the run's dtype may be from what the step really read."""
        flushed = np.abs(self.subnormal(x)) if self.flushes_inputs else np.broadcast_to(0.0, x.shape)
        return flushed + self.unrounded(x) if self.fused else flushed

    def product(self, n: int) -> float:
        """The relative error of a sum of n products, in any order."""
        if self.sums != A:
            return self.sums * math.sqrt(n) / 2
        tensor_cores = self.dtype != FP32 or self.operands > 0
        return self.operands + A * (math.sqrt(n) + (n / TRUNCATING_ADDS if tensor_cores else 0))

    def of_fp32(self) -> "Rounding":
        """For a product in the recurrence, whose operands are fp32 whatever the dtype."""
        return replace(self, dtype=FP32, sums=A)

    def taking(self, shortcut: Shortcut) -> "Rounding":
        if shortcut == "fast-math":
            return replace(self, fast_math=True)
        if shortcut == "16-bit sums":
            return replace(self, sums=self.dtype.roundoff)
        # TF32 keeps fp16's digits. Both operands may be truncated, not rounded.
        return replace(self, operands=2 * (FP16 if shortcut == "TF32" else BF16).roundoff)


class Rescaled(Steps):
    def __init__(self, model: Model, arithmetic: Arithmetic) -> None:
        super().__init__(model)
        self.arithmetic = arithmetic

    def end_block(self, x: Array) -> Array:
        every = self.arithmetic.rescale_every
        if every and self.layer is not None and (self.layer + 1) % every == 0:
            return self("rescale", ops.copy, x / 2)
        return x


class Truth(Rescaled):
    """The free-running reference. It rescales only beside a run that does so in fp32: LayerNorm's eps makes
    that inexact by far more than fp32 rounding, and allowing for it would hide faults."""

    def __init__(self, model: Model, arithmetic: Arithmetic) -> None:
        super().__init__(
            model, arithmetic if arithmetic.dtype == FP32 else replace(arithmetic, rescale_every=0)
        )

    def widen(self, tensor: str, values: Floats) -> Array:
        scale = upload_scale(self.arithmetic, tensor)
        return super().widen(tensor, values if scale == 1 else values * np.float32(scale))


class AsCandidate(Rescaled):
    """Uses the checkpoint's weights rounded here. Reading them back would hide a bad upload."""

    def rounding(self, site: str) -> Rounding:
        arithmetic, out = self.arithmetic, self.arithmetic.site_format(site)
        dtype, matrix = arithmetic.dtype_at(site), self.model._tensors.get(f"{site}.weight")
        return Rounding(
            out,
            dtype,
            arithmetic.fused,
            arithmetic.narrow_functions and out != FP32,
            narrow_recurrence=arithmetic.narrow_recurrence and dtype != FP32,
            weight_error=matrix.error if isinstance(matrix, Quantised) else None,
        )

    def as_stored(self, site: str) -> Rounding | None:
        """For `ln0`, if the engine computes it in a checkpoint's format that is coarser than the dtype."""
        stored = self.arithmetic.stored
        if site == "blocks.0.ln0" and stored and stored.digits < self.arithmetic.dtype_at(site).digits:
            return Rounding(stored, stored)
        return None

    def widen(self, tensor: str, values: Floats) -> Array:
        arithmetic, quantised = self.arithmetic, isinstance(self.model._tensors[tensor], Quantised)
        if (scale := upload_scale(arithmetic, tensor)) != 1:
            values = values * np.float32(scale)
            if arithmetic.stored == FP16 and not quantised:
                values = FP16.round(values).astype(np.float32)
        kept = FP32 if quantised else arithmetic.weight_format(tensor)
        return values.astype(np.float64) if kept == FP32 else kept.round(values)


def residual_scale(arithmetic: Arithmetic, layer: int) -> float:
    return 0.5 ** (layer // arithmetic.rescale_every) if arithmetic.rescale_every else 1.0
