"""A call of one op, as the judge sees it: its inputs from before the call, and all that it left behind."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.core import FORMATS, FP32, Format
from harness.numerics import MASK_SHARE, Shortcut
from harness.ops.measured import Measured
from reference import as_fp32

Values = NDArray[Any]
Arguments = dict[str, Any]
Key = int | str
"""A result's place among those returned, or the name of an argument that the op writes to."""

FP64 = Format("fp64", 8, FP32.digits, 2.0**-480, float(np.finfo(np.float64).max))
"""Tolerances are derived as for fp32, and then shrunk: see `Rounding.shrink`. They are sums of squares, so
values whose squares underflow count as zero."""
_FORMATS = FORMATS | {"fp64": FP64, "complex128": FP64, "complex64": FP32, "complex32": FORMATS["fp16"]}
GRIDS = {"quint8", "qint8", "qint32", "quint4x2"} | {
    f"float8_{x}" for x in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")
}
"""The dtypes of `harness.ops.grids`. Kernels compute with their values in fp32."""
_FORMATS |= dict.fromkeys(GRIDS, FP32)


@dataclass(frozen=True, eq=False)
class HostTensor:
    raw: Values
    """It may be wider than `dtype`. NumPy has no bf16, so that may be held as uint16."""
    dtype: str
    source: str = ""
    """How a repro script refers to it."""
    sparse: Any = None
    """The torch tensor, if `raw` is its dense form."""

    @property
    def format(self) -> Format | None:
        """None for integers and booleans."""
        return _FORMATS.get(self.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.raw.shape

    @property
    def size(self) -> int:
        return self.raw.size

    def __getitem__(self, index: Any) -> "HostTensor":
        return self.holding(np.asarray(self.raw[index]))

    def holding(self, raw: Values) -> "HostTensor":
        return HostTensor(raw, self.dtype, self.source)

    def values(self) -> Values:
        """In the smallest NumPy dtype that holds them."""
        return as_fp32(self.raw) if self.dtype == "bf16" and self.raw.dtype == np.uint16 else self.raw

    @np.errstate(all="ignore")
    def largest(self, axis: int | None = None) -> Values:
        """The largest finite magnitude of real floats, without masks."""
        assert self.format
        # As integers, the highest and the lowest float are the two maxima. That is much quicker in 16 bits.
        ends = [self.raw.view(f"{kind}{self.raw.itemsize}").max(axis).view(self.raw.dtype) for kind in "iu"]
        values, mask = self.holding(np.array(ends)).wide(), -MASK_SHARE * self.format.largest
        if mask < values.min() and values.max() < np.inf:
            return np.abs(values).max(0)
        values = self.values()
        return np.abs(values).max(axis, where=(values > np.float64(mask)) & (values < np.inf), initial=0)

    def wide(self) -> Values:
        """With floats in fp64. It must not be written to."""
        if self.raw.dtype == np.float64:
            return self.raw
        if self.raw.dtype == np.float32 and self.format:
            return self.raw.astype(np.float64)
        if self.raw.dtype == np.float16:
            return as_fp32(self.raw).astype(np.float64)
        values = self.values()
        return values.astype(np.result_type(values.dtype, np.float64), copy=False) if self.format else values


def host_tensors(value: Any) -> Iterator[HostTensor]:
    if isinstance(value, HostTensor):
        yield value
    elif isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            if isinstance(item, HostTensor):
                yield item
            elif isinstance(item, (list, tuple, dict)):
                yield from host_tensors(item)


@dataclass(frozen=True)
class Untouched:
    """Memory that the call must not have changed."""

    before: HostTensor
    after: HostTensor
    is_input: bool
    """If not, it is the memory around a tensor, and in the gaps of a strided view."""
    written: Values | None = None
    """The elements that the call may change."""
    start: int | None = 0
    """The flat index of its first element in `after.source`. None if these are hashes, not values."""


@dataclass(frozen=True)
class RecordedCall:
    op: str
    """The ATen name, the same for an op and its in-place variant."""
    args: Arguments
    """By their names in the op's schema, in its order, without `out`. Tensors are `HostTensor`s."""
    results: Mapping[Key, HostTensor | None]
    """An in-place or `out=` result is what its tensor holds after the call."""
    allowed: frozenset[Shortcut] = frozenset()
    dtypes: Mapping[Key, str] = field(default_factory=dict)
    """What the results' dtypes should be, where that is known."""
    untouched: Sequence[Untouched] = ()
    replay: Callable[[Arguments], Mapping[Key, Values | None]] | None = None
    """Runs the op with torch on the CPU. It takes `HostTensor`s, and computes in their `raw` dtypes."""
    pointwise: bool = False
    random: bool = False
    generator_state: int | None = None
    """A hash of the random generator's state before the call, if the call advanced it."""
    has_tf32: bool = False
    kernels: str = ""
    """Whose kernels ran, where they are known to differ: `cpu` for x86, or `cuda` for NVIDIA's."""
    processor: str = "cpu"
    """For a quantised op: the kind of device, and its version if known, as in `cpu AVX2` or `cuda 9.0`."""
    logsumexp_base: float = math.e
    """Of the log-sum-exp that fused attention saves."""
    measured: Measured = field(default_factory=Measured)
    """The check fills this in."""

    def with_args(self, /, **changes: Any) -> "RecordedCall":
        return replace(self, args=self.args | changes)
