"""The floating-point formats that candidates compute in."""

from dataclasses import dataclass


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


FP32 = Format("fp32", 4, 24, 2.0**-126, (2 - 2.0**-23) * 2.0**127)
FP16 = Format("fp16", 2, 11, 2.0**-14, 65504.0)
BF16 = Format("bf16", 2, 8, 2.0**-126, (2 - 2.0**-7) * 2.0**127)
FORMATS = {dtype.name: dtype for dtype in (FP32, FP16, BF16)}
