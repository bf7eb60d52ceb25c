"""Probes of ops that round. They are held to the same allowances as a model's steps."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from harness.numerics import OWN_ERROR_LIMIT, A, exp_error, shortcuts_in, stored, tolerance
from harness.ops.probes.calls import Call, Operand
from harness.ops.probes.operands import OperandMaker
from harness.ops.probes.task import ANY, FINITE, Probe, ProbeFailure, Task, compare, giving
from reference import Array, Matrix, Op, ops

_BOTH = ("out=", "in place")
_F = "nn.functional."
_DIVISION_ULPS = 2.5
"""OpenCL's limit, and Metal's under fast-math."""


def _rounded(m: OperandMaker, exact: Array, call: Call, error: Array | float = 0.0) -> Task:
    return giving(exact, m.dtype, call, 0.0 if m.dtype == "int64" else stored(m.rounding, exact, error))


def _binary(name: str, function: Callable[[Any, Any], Any]) -> Probe:
    def make(m: OperandMaker) -> Task:
        a = m.tensor()
        # A product of two large integers would overflow.
        values = "ordinary" if name == "div" or (name, m.dtype) == ("mul", "int64") else None
        b = m.tensor(m.case.width, values=values) if m.case.other_axis else m.tensor(values=values)
        exact = function(a.values, b.values)
        return _rounded(
            m, exact, Call(name, (a, b)), _DIVISION_ULPS * A * np.abs(exact) if name == "div" else 0.0
        )

    return Probe(name, make, ANY[:-1] if name == "div" else ANY, _BOTH)


def _step(function: str, op: Op, *more: Any) -> Callable[[OperandMaker], Task]:
    def make(m: OperandMaker) -> Task:
        x = m.tensor()
        exact = op(x.values)
        allowed = tolerance(m.rounding, op, exact, x.values)
        return giving(
            exact, m.dtype, Call(function, (x, *more)), np.fmax(allowed, stored(m.rounding, exact, 0.0))
        )

    return make


def _square(m: OperandMaker) -> Task:
    x = m.tensor()
    exact = x.values**2
    return _rounded(m, exact, Call("pow", (x, 2)), exact * exp_error(np.log(exact)))


def _sizes(m: OperandMaker) -> tuple[int, int]:
    """A product's inner and outer size. The other is short where the width is long."""
    other = m.case.width if m.case.width <= 64 else 3 if m.case.width > 4097 else 33
    return (m.case.width, other) if m.case.other_axis else (other, m.case.width)


def _product(m: OperandMaker, call: Call, x: Array, w: Array) -> Task:
    """`x` and `w` are batches of (rows, inner) and (outputs, inner)."""
    exact = x @ w.swapaxes(-1, -2)
    r = m.rounding
    for shortcut in shortcuts_in(r, ops.linear):
        r = r.taking(shortcut) if shortcut in m.shortcuts else r
    allowed = np.stack(
        [tolerance(r, ops.linear, y, a, Matrix.of(b)) for y, a, b in zip(exact, x, w, strict=True)]
    )
    if call.function == "bmm":
        # A row times itself has only positive terms.
        allowed += np.isclose(exact, np.abs(x) @ np.abs(w).swapaxes(-1, -2)) * _serial(x.shape[-1]) * exact
        return giving(exact, m.dtype, call, allowed)
    part = (0, 0) if call.function == "mv" else 0
    return giving(exact[part], m.dtype, call, allowed[part])


def _mm(m: OperandMaker) -> Task:
    inner, outer = _sizes(m)
    x, w = m.tensor(m.case.rows, inner), m.tensor(inner, outer)
    return _product(m, Call("mm", (x, w)), x.values[None], w.values.T[None])


def _linear(m: OperandMaker) -> Task:
    inner, outer = _sizes(m)
    x, w = m.tensor(m.case.rows, inner), m.tensor(outer, inner)
    return _product(m, Call(_F + "linear", (x, w)), x.values[None], w.values[None])


def _mv(m: OperandMaker) -> Task:
    inner, outer = _sizes(m)
    w, x = m.tensor(outer, inner), m.tensor(inner)
    return _product(m, Call("mv", (w, x)), x.values[None, None], w.values[None])


def _bmm(m: OperandMaker) -> Task:
    inner, outer = _sizes(m)
    x = m.tensor(2, m.case.rows, inner)
    if m.case.other_axis:  # A tensor times its own transpose.
        w = replace(x, shape=(2, inner, m.case.rows), strides=(x.strides[0], x.strides[2], x.strides[1]))
    else:
        w = m.tensor(2, inner, outer)
    return _product(m, Call("bmm", (x, w)), x.values, w.values.swapaxes(1, 2))


def _norm(m: OperandMaker, x: Operand, groups: int, call: Call, weight: Operand, bias: Operand) -> Task:
    args = (x.values, weight.values, bias.values, groups, ops.LAYER_NORM_EPS)
    exact = ops.norm(*args)
    return giving(exact, m.dtype, call, tolerance(m.rounding, ops.norm, exact, *args))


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
        return others or ProbeFailure(
            "zero_vector_nan", "a zero vector gives NaN, and should stay zero", "non_finite"
        )

    return Task(Call(_F + "normalize", (x,)), judge, ((exact.shape, m.dtype),))


def _softmax(m: OperandMaker) -> Task:
    x = m.tensor()
    shifted = x.values - x.values.max(-1, keepdims=True)
    exact = np.exp(shifted) / np.exp(shifted).sum(-1, keepdims=True)
    # The difference, its `exp` and the sum may each be rounded to the dtype.
    distance = np.nan_to_num(np.abs(shifted), posinf=0.0)
    each = m.rounding.u * (1 + distance) + exp_error(distance)
    total = (exact * each).sum(-1, keepdims=True) + _serial(m.case.width)
    allowed = stored(m.rounding, exact, exact * (each + total))
    # Whatever its terms' errors, a row was divided by their sum. Only the smallest may then be flushed.
    tiny = (exact < m.rounding.out.smallest_normal) * np.maximum(exact, m.rounding.out.underflow)
    in_sum = m.rounding.u + _serial(m.case.width) + tiny.sum(-1) / OWN_ERROR_LIMIT

    def judge(got: Array) -> ProbeFailure | None:
        sums = got.sum(-1, dtype=np.float64)
        off = np.abs(sums - 1) > OWN_ERROR_LIMIT * in_sum
        failure = ProbeFailure("wrong_values", f"a row sums to {sums[off][0]:.6g}") if off.any() else None
        return compare(got, exact, allowed, m.dtype) or failure

    return Task(Call("softmax", (x, -1)), judge, ((exact.shape, m.dtype),))


def _serial(terms: int) -> float:
    """The relative error of a serial fp32 sum of positive terms, where small ones all round the same way."""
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
        return giving(exact, m.dtype, Call("cumsum", (x, axis)))
    # A scan may keep its partial sums in the dtype, as CUDA's does.
    partial_sums = np.sqrt((np.square(exact) + 4 * np.square(x.values)).cumsum(axis))
    return _rounded(m, exact, Call("cumsum", (x, axis)), m.rounding.u * partial_sums)


PROBES = (
    _binary("add", np.add),
    _binary("sub", np.subtract),
    _binary("mul", np.multiply),
    _binary("div", np.divide),
    Probe("pow", _square, forms=_BOTH),
    Probe("exp", _step("exp", ops.exp), forms=_BOTH),
    Probe("tanh", _step("tanh", ops.tanh), forms=_BOTH),
    Probe("sigmoid", _step("sigmoid", ops.sigmoid), forms=_BOTH),
    Probe("silu", _step(_F + "silu", ops.silu), values=FINITE),
    Probe("mm", _mm, forms=("out=",), values=FINITE),
    Probe("mv", _mv, forms=("out=",), values=FINITE),
    Probe("linear", _linear, values=FINITE),
    Probe("bmm", _bmm, forms=("out=",), values=FINITE),
    Probe("layer_norm", _layer_norm(), values=FINITE),
    Probe(
        "layer_norm with fp32 weights", _layer_norm("fp32"), ("fp16", "bf16"), values=FINITE, optional=True
    ),
    Probe("group_norm", _group_norm, values=FINITE),
    Probe("normalize", _normalize, values=FINITE),
    Probe("softmax", _softmax, values=(*FINITE, "masked")),
    Probe("sum", _sum, ANY, ("out=",), FINITE),
    Probe("cumsum", _cumsum, ANY[:-1], _BOTH, ("ordinary", "zero rows", "ties")),
    Probe("cumsum", _cumsum, ("int64",), _BOTH),
)
