"""The floating-point formats that candidates compute in."""

from dataclasses import dataclass

import numpy as np

from reference._tensors import Array, Floats, Stored, Tensor

_EXPONENT_BITS = np.uint64(0x7FF << 52)
_BLOCK = 1 << 14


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
        rounded = np.array(values, dtype=np.float64, order="C")
        flat = rounded.reshape(-1)
        for start in range(0, flat.size, _BLOCK):
            block = flat[start : start + _BLOCK]
            shift = (block.view(np.uint64) & _EXPONENT_BITS).view(np.float64)
            np.maximum(shift, self.smallest_normal, out=shift)
            shift *= 1.5 * 2.0 ** (53 - self.digits)
            block += shift
            block -= shift
        return rounded


FP32 = Format("fp32", 4, 24, 2.0**-126, (2 - 2.0**-23) * 2.0**127)
FP16 = Format("fp16", 2, 11, 2.0**-14, 65504.0)
BF16 = Format("bf16", 2, 8, 2.0**-126, (2 - 2.0**-7) * 2.0**127)
FORMATS = {dtype.name: dtype for dtype in (FP32, FP16, BF16)}


def stored_format(tensor: Tensor) -> Format:
    kinds = {np.dtype(np.uint16): BF16, np.dtype(np.float16): FP16}
    return kinds.get(tensor.array.dtype, FP32) if isinstance(tensor, Stored) else FP32
