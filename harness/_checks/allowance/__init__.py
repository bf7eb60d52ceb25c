"""The error that honest rounding allows in each element of each kind of step, to first order.

A function in `ON_THE_WAY` takes the rounding `r`, the exact result `y` and the step's own arguments, and
returns the error made before the result is stored. Nothing here comes from a run of a backend.
"""

from typing import Any

from harness._checks.allowance import common, versions
from harness._checks.rounding import Rounding
from harness._engines.base import Shortcut
from harness._formats import FP32
from reference import _ops as ops
from reference._steps import Op
from reference._tensors import Array

_ON_THE_WAY = common.ON_THE_WAY | versions.ON_THE_WAY


def allowance(r: Rounding, op: Op, y: Array, *args: Any) -> Array:
    return common.stored(r, y, _ON_THE_WAY[op](r, y, *args))


def shortcuts_in(r: Rounding, op: Op) -> tuple[Shortcut, ...]:
    """The cheaper arithmetic that a backend could use in this step, the mildest first."""
    if op in versions.FP32_PRODUCTS or (op is ops.linear and r.dtype == FP32):
        return ("TF32", "bf16 products")
    return ("16-bit sums",) if op is ops.linear else ()
