"""The floating-point formats that candidates compute in."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from reference._tensors import Array, Floats, Stored, Tensor

_Carrier = tuple[Any, int, Any, float]
"""A type to round in: its digits, its exponent's bits, and the largest size that is safely shifted."""
_SINGLE: _Carrier = (np.float32, 24, np.uint32(0xFF << 23), 2.0**108)
_DOUBLE: _Carrier = (np.float64, 53, np.uint64(0x7FF << 52), 2.0**970)
_BLOCK = 1 << 16


@dataclass(frozen=True)
class Format:
    name: str
    size: int
    digits: int
    """Significant bits, the hidden one included."""
    smallest_normal: float
    largest: float

    @property
    def roundoff(self) -> float:
        """The largest relative error of rounding a normal number to nearest."""
        return 2.0**-self.digits

    @property
    def underflow(self) -> float:
        """The largest absolute error of rounding a subnormal: half the smallest one."""
        return self.smallest_normal * self.roundoff

    def round(self, values: Array | Floats) -> Array:
        """A copy rounded to nearest, ties to even. Values beyond the format's range stay finite.

        Adding and subtracting a large enough number drops the low bits. That covers bf16, which NumPy
        lacks, and is faster than NumPy's own cast to fp16.
        """
        if self.digits == 24:
            with np.errstate(over="ignore"):
                cast = values.astype(np.float32)
            if np.isfinite(cast).all():
                return cast.astype(np.float64, order="C")
        # Weights come as fp32, and rounding them in that moves half as many bytes. It lacks bf16's range.
        narrow = values.dtype == np.float32 and self.name == "fp16"
        kind, digits, exponent, cap = _SINGLE if narrow else _DOUBLE
        flat = np.ascontiguousarray(values, kind).reshape(-1)
        rounded = np.empty(flat.size)
        for start in range(0, flat.size, _BLOCK):
            block = flat[start : start + _BLOCK]
            shift = (block.view(exponent.dtype) & exponent).view(kind)
            np.clip(shift, self.smallest_normal, cap, out=shift)
            shift *= 1.5 * 2.0 ** (digits - self.digits)
            np.subtract(block + shift, shift, out=rounded[start : start + _BLOCK], dtype=kind)
        return rounded.reshape(values.shape)


FP32 = Format("fp32", 4, 24, 2.0**-126, (2 - 2.0**-23) * 2.0**127)
FP16 = Format("fp16", 2, 11, 2.0**-14, 65504.0)
BF16 = Format("bf16", 2, 8, 2.0**-126, (2 - 2.0**-7) * 2.0**127)
FORMATS = {dtype.name: dtype for dtype in (FP32, FP16, BF16)}


def stored_format(tensor: Tensor) -> Format:
    kinds = {np.dtype(np.uint16): BF16, np.dtype(np.float16): FP16}
    return kinds.get(tensor.array.dtype, FP32) if isinstance(tensor, Stored) else FP32
