"""Probes of ops that round. They use the same tolerances as a model's steps."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from harness.numerics import OWN_ERROR_LIMIT, A, exp_error, shortcuts_in, stored, tolerance
from harness.ops.probes.calls import Call, Operand
from harness.ops.probes.cases import OUT, OUT_AND_IN_PLACE
from harness.ops.probes.operands import OperandMaker
from harness.ops.probes.task import ANY, FINITE, FLOATS, Probe, ProbeFailure, Task, compare, expecting
from reference import Array, Matrix, Op, ops

_HALF = ("fp16", "bf16")
_F = "nn.functional."
_DIVISION_ULPS = 2.5
"""OpenCL's limit, and Metal's under fast-math."""


def _rounded(m: OperandMaker, exact: Array, call: Call, error: Array | float = 0.0) -> Task:
    return expecting(exact, m.dtype, call, 0.0 if m.dtype == "int64" else stored(m.rounding, exact, error))


def _binary(name: str, function: Callable[[Any, Any], Any]) -> Probe:
    def make(m: OperandMaker) -> Task:
        a = m.tensor()
        # A product of two large integers would overflow.
        values = "ordinary" if name == "div" or (name, m.dtype) == ("mul", "int64") else None
        b = m.tensor(m.case.width, values=values) if m.case.other_axis else m.tensor(values=values)
        exact = function(a.values, b.values)
        error = _DIVISION_ULPS * A * np.abs(exact) if name == "div" else 0.0
        return _rounded(m, exact, Call(name, (a, b)), error)

    return Probe(name, make, FLOATS if name == "div" else ANY, OUT_AND_IN_PLACE)


def _elementwise(function: str, op: Op) -> Callable[[OperandMaker], Task]:
    def make(m: OperandMaker) -> Task:
        x = m.tensor()
        exact = op(x.values)
        allowed = np.fmax(tolerance(m.rounding, op, exact, x.values), stored(m.rounding, exact, 0.0))
        return expecting(exact, m.dtype, Call(function, (x,)), allowed)

    return make


def _square(m: OperandMaker) -> Task:
    x = m.tensor()
    exact = x.values**2
    return _rounded(m, exact, Call("pow", (x, 2)), exact * exp_error(np.log(exact)))


def _sizes(m: OperandMaker) -> tuple[int, int]:
    """A matmul's inner and outer size. One is the case's width, and the other is small if that is large."""
    width = other = m.case.width
    if width > 64:
        other = 3 if width > 4097 else 33
    return (width, other) if m.case.other_axis else (other, width)


def _matmul(m: OperandMaker, call: Call, x: Array, w: Array) -> Task:
    """`x` and `w` are batches of (rows, inner) and (outputs, inner)."""
    exact = x @ w.swapaxes(-1, -2)
    rounding = m.rounding
    for shortcut in shortcuts_in(rounding, ops.linear):
        if shortcut in m.shortcuts:
            rounding = rounding.taking(shortcut)
    batches = zip(exact, x, w, strict=True)
    allowed = np.stack([tolerance(rounding, ops.linear, y, a, Matrix.of(b)) for y, a, b in batches])
    if call.function == "bmm":
        # A row times itself has only positive terms.
        all_positive = np.isclose(exact, np.abs(x) @ np.abs(w).swapaxes(-1, -2))
        allowed += all_positive * _serial_sum_error(x.shape[-1]) * exact
        return expecting(exact, m.dtype, call, allowed)
    part = (0, 0) if call.function == "mv" else 0
    return expecting(exact[part], m.dtype, call, allowed[part])


def _mm(m: OperandMaker) -> Task:
    inner, outer = _sizes(m)
    x, w = m.tensor(m.case.rows, inner), m.tensor(inner, outer)
    return _matmul(m, Call("mm", (x, w)), x.values[None], w.values.T[None])


def _linear(m: OperandMaker) -> Task:
    inner, outer = _sizes(m)
    x, w = m.tensor(m.case.rows, inner), m.tensor(outer, inner)
    return _matmul(m, Call(_F + "linear", (x, w)), x.values[None], w.values[None])


def _mv(m: OperandMaker) -> Task:
    inner, outer = _sizes(m)
    w, x = m.tensor(outer, inner), m.tensor(inner)
    return _matmul(m, Call("mv", (w, x)), x.values[None, None], w.values[None])


def _bmm(m: OperandMaker) -> Task:
    inner, outer = _sizes(m)
    x = m.tensor(2, m.case.rows, inner)
    if m.case.other_axis:  # A tensor times its own transpose.
        w = replace(x, shape=(2, inner, m.case.rows), strides=(x.strides[0], x.strides[2], x.strides[1]))
    else:
        w = m.tensor(2, inner, outer)
    return _matmul(m, Call("bmm", (x, w)), x.values, w.values.swapaxes(1, 2))


def _norm(m: OperandMaker, x: Operand, groups: int, call: Call, weight: Operand, bias: Operand) -> Task:
    args = (x.values, weight.values, bias.values, groups, ops.LAYER_NORM_EPS)
    exact = ops.norm(*args)
    return expecting(exact, m.dtype, call, tolerance(m.rounding, ops.norm, exact, *args))


def _layer_norm(weights_dtype: str | None = None) -> Callable[[OperandMaker], Task]:
    def make(m: OperandMaker) -> Task:
        x = m.tensor()
        weight, bias = (m.tensor(m.case.width, values="ordinary", dtype=weights_dtype) for _ in range(2))
        return _norm(m, x, 1, Call(_F + "layer_norm", (x, [m.case.width], weight, bias)), weight, bias)

    return make


def _group_norm(m: OperandMaker) -> Task:
    size = min(m.case.width, 127)
    groups = m.case.width // size + 1
    x = m.tensor(m.case.rows, groups * size)
    weight, bias = (m.tensor(groups * size, values="ordinary") for _ in range(2))
    return _norm(m, x, groups, Call("group_norm", (x, groups, weight, bias)), weight, bias)


def _normalize(m: OperandMaker) -> Task:
    x = m.tensor()
    exact = ops.normalize(x.values, 1)
    allowed = tolerance(m.rounding, ops.normalize, exact, x.values, 1)
    zero = np.abs(x.values).max(-1) == 0

    def judge(got: Array) -> ProbeFailure | None:
        if not (zero.any() and np.isnan(got[zero]).all()):
            return compare(got, exact, allowed, m.dtype)
        others = compare(np.where(zero[:, None], 0, got), exact, allowed, m.dtype)
        return others or ProbeFailure("zero_vector_nan", "a zero vector gives NaN, not zero", "non_finite")

    return Task(Call(_F + "normalize", (x,)), judge, ((exact.shape, m.dtype),))


def _softmax(m: OperandMaker) -> Task:
    x = m.tensor()
    shifted = x.values - x.values.max(-1, keepdims=True)
    exact = np.exp(shifted) / np.exp(shifted).sum(-1, keepdims=True)
    # The difference, its `exp` and the sum may each be rounded to the dtype.
    distance = np.nan_to_num(np.abs(shifted), posinf=0.0)
    relative = m.rounding.u * (1 + distance) + exp_error(distance)
    total = (exact * relative).sum(-1, keepdims=True) + _serial_sum_error(m.case.width)
    allowed = stored(m.rounding, exact, exact * (relative + total))
    # A row is divided by its own sum, so it must sum to 1. Only its smallest values may be flushed.
    tiny = (exact < m.rounding.out.smallest_normal) * np.maximum(exact, m.rounding.out.underflow)
    sum_error = m.rounding.u + _serial_sum_error(m.case.width) + tiny.sum(-1) / OWN_ERROR_LIMIT

    def judge(got: Array) -> ProbeFailure | None:
        sums = got.sum(-1, dtype=np.float64)
        off = np.abs(sums - 1) > OWN_ERROR_LIMIT * sum_error
        failure = compare(got, exact, allowed, m.dtype)
        if off.any() and not failure:
            return ProbeFailure("wrong_values", f"a row sums to {sums[off][0]:.6g}, not 1")
        return failure

    return Task(Call("softmax", (x, -1)), judge, ((exact.shape, m.dtype),))


def _serial_sum_error(terms: int) -> float:
    """The relative error of a serial fp32 sum of positive terms, where small terms all round the same way."""
    return A * terms / 4


def _sum(m: OperandMaker) -> Task:
    x, axis = m.tensor(), int(not m.case.other_axis)
    exact = x.values.sum(axis)
    spread = np.sqrt(np.square(x.values, dtype=np.float64).sum(axis))
    return _rounded(m, exact, Call("sum", (x, axis)), A * np.sqrt(x.shape[axis]) * (spread + np.abs(exact)))


def _cumsum(m: OperandMaker) -> Task:
    x, axis = m.tensor(), int(not m.case.other_axis)
    exact = x.values.cumsum(axis)
    if m.dtype == "int64":
        return expecting(exact, m.dtype, Call("cumsum", (x, axis)))
    # A scan may keep its partial sums in the dtype, as CUDA's does.
    partial_sums = np.sqrt((np.square(exact) + 4 * np.square(x.values)).cumsum(axis))
    return _rounded(m, exact, Call("cumsum", (x, axis)), m.rounding.u * partial_sums)


PROBES = (
    _binary("add", np.add),
    _binary("sub", np.subtract),
    _binary("mul", np.multiply),
    _binary("div", np.divide),
    Probe("pow", _square, forms=OUT_AND_IN_PLACE),
    Probe("exp", _elementwise("exp", ops.exp), forms=OUT_AND_IN_PLACE),
    Probe("tanh", _elementwise("tanh", ops.tanh), forms=OUT_AND_IN_PLACE),
    Probe("sigmoid", _elementwise("sigmoid", ops.sigmoid), forms=OUT_AND_IN_PLACE),
    Probe("silu", _elementwise(_F + "silu", ops.silu), values=FINITE),
    Probe("mm", _mm, forms=OUT, values=FINITE),
    Probe("mv", _mv, forms=OUT, values=FINITE),
    Probe("linear", _linear, values=FINITE),
    Probe("bmm", _bmm, forms=OUT, values=FINITE),
    Probe("layer_norm", _layer_norm(), values=FINITE),
    Probe("layer_norm with fp32 weights", _layer_norm("fp32"), _HALF, values=FINITE, optional=True),
    Probe("group_norm", _group_norm, values=FINITE),
    Probe("normalize", _normalize, values=FINITE),
    Probe("softmax", _softmax, values=(*FINITE, "masked")),
    Probe("sum", _sum, ANY, OUT, FINITE),
    Probe("cumsum", _cumsum, FLOATS, OUT_AND_IN_PLACE, ("ordinary", "zero rows", "ties")),
    Probe("cumsum", _cumsum, ("int64",), OUT_AND_IN_PLACE),
)
