"""Tensors that hold only a few different values: quantised integers, codes in a table, and 8-bit floats.

Such an operand is read exactly. Such a result is right if a correct fp32 result would be rounded to it.
"""

import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from harness.core import FP32
from harness.numerics import A
from harness.ops.recorded import HostTensor, Values

NEAR_TIE = 4 * A
"""Dividing by a scale and adding a zero point in fp32 can move a value by this share of their sizes."""

_FLOAT8 = {
    "float8_e4m3fn": (3, 7, 126),
    "float8_e4m3fnuz": (3, 8, 127),
    "float8_e5m2": (2, 15, 123),
    "float8_e5m2fnuz": (2, 16, 127),
}
"""The bits of the fraction, the bias of the exponent, and the largest code that is a finite number."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Rounded(HostTensor):
    """A result, with the lowest and the highest value that may have been rounded to each element."""

    low: Values
    high: Values

    def __getitem__(self, index: Any) -> "Rounded":
        raw, low, high = (np.asarray(x[index]) for x in (self.raw, self.low, self.high))
        return Rounded(raw, self.dtype, self.source, low=low, high=high)

    def nearest(self, exact: Values) -> HostTensor:
        """Of those values, the one that is nearest to the exact result."""
        exact = exact.real.reshape(self.shape)
        kept = np.isnan(exact) & ("int" not in self.dtype)  # A float must pass a NaN on. An integer cannot.
        nearest = np.where(kept, self.raw, np.clip(exact, self.low, self.high))
        return HostTensor(nearest, "fp32" if self.format == FP32 else self.dtype, self.source)


@dataclass(frozen=True, eq=False, kw_only=True)
class Quantised(HostTensor):
    """One of torch's quantised tensors. `raw` is (codes - zero_point) * scale."""

    codes: Values = field(repr=False)
    scale: Values
    zero_point: Values
    """The two have the rank of `codes`."""
    limits: tuple[int, int]
    """The lowest and the highest code."""


def give_or_take(y: HostTensor, slack: Any) -> Rounded:
    """Allows each element an error that is known, and so needs no margin."""
    cells = y if isinstance(y := with_cells(y), Rounded) else None
    low, high = (cells.low, cells.high) if cells else (y.wide(), y.wide())
    return Rounded(y.values(), y.dtype, y.source, low=low - slack, high=high + slack)


def with_cells(y: HostTensor) -> HostTensor:
    """Returns a `Rounded` for a quantised tensor or an 8-bit float, and otherwise `y`."""
    if isinstance(y, Quantised):
        steps = y.codes - y.zero_point
        half = 0.5 + NEAR_TIE * (np.abs(steps) + np.abs(y.zero_point) + 1)
        low = np.where(y.codes == y.limits[0], -np.inf, (steps - half) * y.scale)
        high = np.where(y.codes == y.limits[1], np.inf, (steps + half) * y.scale)
        return Rounded(y.raw, y.dtype, low=low, high=high)
    if isinstance(y, Rounded) or y.dtype not in _FLOAT8:
        return y
    table = float8_values(y.dtype)
    table = np.unique(table[np.isfinite(table)])
    low, high = cells_of(table, np.searchsorted(table, y.raw).clip(max=len(table) - 1))
    low, high = (np.where(np.isfinite(y.raw), x, y.raw) for x in (low, high))
    return Rounded(y.raw, y.dtype, y.source, low=low, high=high)


def overflows_float8(y: HostTensor, exact: Values) -> Values:
    """Marks each NaN or infinity that stands for a value beyond the range. Other kernels give the largest."""
    if y.dtype not in _FLOAT8:
        return np.array(False)
    second, largest = float8_values(y.dtype)[_FLOAT8[y.dtype][2] - 1 :][:2]
    is_beyond = np.abs(exact) >= (largest + (largest - second) / 2) * (1 - NEAR_TIE)
    return is_beyond & (np.isnan(y.raw) | (y.raw == exact * np.inf))


def cells_of(table: Values, codes: Values) -> tuple[Values, Values]:
    """The lowest and the highest value for which `table[codes]` is the nearest entry of the table."""
    ordered = np.unique(table.astype(np.float64))
    edges = np.concatenate([[-np.inf], (ordered[1:] + ordered[:-1]) / 2, [np.inf]])
    places = np.searchsorted(ordered, table)
    return edges[places][codes], edges[places + 1][codes]


def is_float8(dtype: str) -> bool:
    return dtype in _FLOAT8


@functools.cache
def float8_values(dtype: str) -> Values:
    """The value of each byte, in fp32."""
    bits, bias, largest = _FLOAT8[dtype]
    exponents, fractions = np.divmod(np.arange(128), 1 << bits)
    sizes = np.ldexp(fractions / (1 << bits) + (exponents > 0), np.maximum(exponents, 1) - bias)
    sizes[largest + 1 :] = np.nan
    if dtype == "float8_e5m2":
        sizes[largest + 1] = np.inf
    values = np.concatenate([sizes, -sizes]).astype(np.float32)
    if dtype.endswith("uz"):  # It has no negative zero.
        values[128] = np.nan
    return values
