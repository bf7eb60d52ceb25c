"""The tolerance of each kind of step: the rounding error that each element may have, to first order.

A function in `STEP_ERRORS` takes the rounding `r`, the exact result `y` and the step's own arguments, and
returns the error made before the result is stored. Nothing here comes from a run of a backend.
"""

import functools
from dataclasses import replace
from typing import Any

from harness.core import FP32
from harness.numerics.declared import Shortcut
from harness.numerics.rounding import A, Rounding
from harness.numerics.thresholds import EXP_ULPS, FAST_MATH_ERROR
from harness.numerics.tolerances import common, products, versions
from reference import Array, Op, ops

_STEP_ERRORS = common.STEP_ERRORS | versions.STEP_ERRORS

WITH_FUNCTIONS = (ops.norm, ops.normalize, ops.sigmoid, ops.silu, ops.tanh, ops.exp, *versions.WITH_FUNCTIONS)
"""The steps that use `exp`, `rsqrt` or a division, which fast-math may only estimate."""


def step_error(r: Rounding, op: Op, y: Array, *args: Any) -> Any:
    """The error before the result is stored."""
    return _STEP_ERRORS[op](r, y, *args)


def tolerance(r: Rounding, op: Op, y: Array, *args: Any) -> Array:
    error = _STEP_ERRORS[op](r, y, *args)
    if r.fast_math:
        # Scale every fp32 error in the step by the same factor as that of its `exp` or `rsqrt`.
        in_fp32 = _STEP_ERRORS[op](Rounding(FP32, FP32), y, *args)
        error = error + in_fp32 * FAST_MATH_ERROR / (EXP_ULPS * A)
    return common.stored(r, y, error)


def with_tolerance(r: Rounding, op: Op, *args: Any) -> tuple[Array, Array]:
    """Returns the step's exact result and its tolerance."""
    if op is ops.linear and not r.fast_math:
        x, matrix = args
        return products.product_with_error(r, x, matrix, then=functools.partial(common.stored, r))
    y = op(*args)
    return y, tolerance(r, op, y, *args)


def taking_all(r: Rounding, op: Op, allowed: frozenset[Shortcut]) -> Rounding:
    """The rounding if the step uses every shortcut that is allowed."""
    for shortcut in shortcuts_in(r, op):
        if shortcut in allowed:
            r = r.taking(shortcut)
    return replace(r, flushes_inputs=True, flushes_outputs=True) if "fp16 flushing" in allowed else r


def shortcuts_in(r: Rounding, op: Op) -> tuple[Shortcut, ...]:
    """The cheaper arithmetic that a backend could use in this step, the most precise first."""
    if op in WITH_FUNCTIONS:
        return ("fast-math",)
    if op in versions.FP32_PRODUCTS or (op is ops.linear and r.dtype == FP32):
        return ("TF32", "bf16 products")
    return ("16-bit partial sums", "16-bit sums") if op is ops.linear else ()
