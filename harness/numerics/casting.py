"""Rounds arrays to a dtype."""

from typing import Any

import numpy as np

from harness.core import BF16, FP16, FP32, Format
from reference import Array, Floats, Stored, Tensor

# The types to round in: dtype, significant bits, exponent mask, and the largest size that is safe to shift.
_SINGLE: tuple[Any, int, Any, float] = (np.float32, 24, np.uint32(0xFF << 23), 2.0**108)
_DOUBLE: tuple[Any, int, Any, float] = (np.float64, 53, np.uint64(0x7FF << 52), 2.0**970)
_BLOCK = 1 << 16


def stored_format(tensor: Tensor) -> Format:
    kinds = {np.dtype(np.uint16): BF16, np.dtype(np.float16): FP16}
    return kinds.get(tensor.array.dtype, FP32) if isinstance(tensor, Stored) else FP32


def round_to(dtype: Format, values: Array | Floats) -> Array:
    """A copy rounded to nearest, ties to even. Values beyond the format's range stay finite.

    Adding and subtracting a large enough number drops the low bits. That works for bf16, which NumPy
    lacks, and is faster than NumPy's own cast to fp16.
    """
    if dtype.digits == 24:
        with np.errstate(over="ignore"):
            cast = values.astype(np.float32)
        if np.isfinite(cast).all():
            return cast.astype(np.float64, order="C")
    # Weights are fp32, and rounding in fp32 moves half as many bytes. For bf16, the shift could overflow.
    narrow = values.dtype == np.float32 and dtype.name == "fp16"
    kind, digits, exponent, cap = _SINGLE if narrow else _DOUBLE
    flat = np.ascontiguousarray(values, kind).reshape(-1)
    rounded = np.empty(flat.size)
    for start in range(0, flat.size, _BLOCK):
        block = flat[start : start + _BLOCK]
        shift = (block.view(exponent.dtype) & exponent).view(kind)
        np.clip(shift, dtype.smallest_normal, cap, out=shift)
        shift *= 1.5 * 2.0 ** (digits - dtype.digits)
        np.subtract(block + shift, shift, out=rounded[start : start + _BLOCK], dtype=kind)
    return rounded.reshape(values.shape)
