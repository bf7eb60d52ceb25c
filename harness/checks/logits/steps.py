"""The reference's equations, with a candidate's rescaling and its rounded weights."""

from dataclasses import replace

import numpy as np

from harness.core import FP16, FP32
from harness.numerics import Arithmetic, Quantised, Rounding, round_to, upload_scale
from reference import Array, Floats, Model, Steps, ops


class Rescaled(Steps):
    def __init__(self, model: Model, arithmetic: Arithmetic) -> None:
        super().__init__(model)
        self.arithmetic = arithmetic

    def end_block(self, x: Array) -> Array:
        every = self.arithmetic.rescale_every
        if every and self.layer is not None and (self.layer + 1) % every == 0:
            return self("rescale", ops.copy, x / 2)
        return x


class ExactSteps(Rescaled):
    """The free-running reference. It rescales only beside a run that does so in fp32: LayerNorm's eps makes
    that inexact by far more than fp32 rounding, and allowing for it would hide faults."""

    def __init__(self, model: Model, arithmetic: Arithmetic) -> None:
        super().__init__(
            model, arithmetic if arithmetic.dtype == FP32 else replace(arithmetic, rescale_every=0)
        )

    def widen(self, tensor: str, values: Floats) -> Array:
        scale = upload_scale(self.arithmetic, tensor)
        return super().widen(tensor, values if scale == 1 else values * np.float32(scale))


class RoundedWeights(Rescaled):
    """Uses the checkpoint's weights rounded here. Reading them back would hide a bad upload."""

    def rounding(self, site: str) -> Rounding:
        arithmetic, out = self.arithmetic, self.arithmetic.site_format(site)
        dtype, matrix = arithmetic.dtype_at(site), self.model.tensors.get(f"{site}.weight")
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
        arithmetic, quantised = self.arithmetic, isinstance(self.model.tensors[tensor], Quantised)
        if (scale := upload_scale(arithmetic, tensor)) != 1:
            values = values * np.float32(scale)
            if arithmetic.stored == FP16 and not quantised:
                values = round_to(FP16, values).astype(np.float32)
        kept = FP32 if quantised else arithmetic.weight_format(tensor)
        return values.astype(np.float64) if kept == FP32 else round_to(kept, values)


def residual_scale(arithmetic: Arithmetic, layer: int) -> float:
    return 0.5 ** (layer // arithmetic.rescale_every) if arithmetic.rescale_every else 1.0
