"""Probes of ops that compare and choose. The order of ties is never checked."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.core import FORMATS
from harness.numerics import DRAW_ALARM_RATE, round_to
from harness.ops.probes.calls import Call, Operand
from harness.ops.probes.cases import OUT, OUT_AND_IN_PLACE, ProbeCase
from harness.ops.probes.operands import OperandMaker
from harness.ops.probes.task import ANY, FINITE, Probe, ProbeFailure, Task, compare, expecting
from reference import Array

Indices = NDArray[np.int64]

_ORDERED = (*FINITE, "masked")
_NONZERO = 8
"""The number of tokens with a probability above zero, as after top-p filtering."""
_MANY_DRAWS = 20_000
_ELEMENTS_IN_A_CALL = 1 << 17
_LONG_RUN = ProbeCase(64, 50277)
_LONG_RUN_CALLS = 84
"""2^28 masked elements in total. Noise from 24 random bits is exactly zero in about eight of them."""


def _exact(
    name: str, function: Callable[..., Any], operands: int, *more: Any, gives: str | None = None
) -> Callable[[OperandMaker], Task]:
    def make(m: OperandMaker) -> Task:
        tensors = [m.tensor() for _ in range(operands)]
        exact = function(*(tensor.values for tensor in tensors))
        return expecting(exact, gives or m.dtype, Call(name, (*tensors, *more)))

    return make


def _where(m: OperandMaker) -> Task:
    a, b, mask = m.tensor(), m.tensor(), m.tensor(dtype="bool")
    return expecting(np.where(mask.values, a.values, b.values), m.dtype, Call("where", (mask, a, b)))


def _masked_fill(m: OperandMaker) -> Task:
    x, mask = m.tensor(), m.tensor(dtype="bool")
    return expecting(np.where(mask.values, 0, x.values), m.dtype, Call("masked_fill", (x, mask, 0)))


def _out_of_range(ids: Indices, size: int) -> ProbeFailure | None:
    if (outside := ids[(ids < 0) | (ids >= size)]).size:
        text = f"it returned the index {outside[0]} for an axis of size {size:,}"
        return ProbeFailure("index_out_of_range", text, "invalid_token")
    return None


def _repeated(ids: Indices) -> ProbeFailure | None:
    if (np.diff(np.sort(ids), axis=-1) == 0).any():
        return ProbeFailure("repeated_index", "it returned an index twice")
    return None


def _argmax(m: OperandMaker) -> Task:
    x = m.tensor()

    def judge(ids: Indices) -> ProbeFailure | None:
        values, rows = x.values, range(len(ids))
        return _out_of_range(ids, m.case.width) or compare(values[rows, ids], values.max(-1), 0.0, m.dtype)

    return Task(Call("argmax", (x, -1)), judge, (((m.case.rows,), "int64"),))


def _ranking(m: OperandMaker, x: Operand, call: Call, count: int) -> Task:
    best = np.sort(x.values)[:, ::-1][:, :count]

    def judge(values: Array, ids: Indices) -> ProbeFailure | None:
        return (
            compare(values, best, 0.0, m.dtype)
            or _out_of_range(ids, m.case.width)
            or compare(np.take_along_axis(x.values, ids, -1), best, 0.0, m.dtype)
            or _repeated(ids)
        )

    return Task(call, judge, ((best.shape, m.dtype), (best.shape, "int64")))


def _sort(m: OperandMaker) -> Task:
    x = m.tensor()
    return _ranking(m, x, Call("sort", (x,), {"descending": True}), m.case.width)


def _topk(m: OperandMaker) -> Task:
    x, k = m.tensor(), min(m.case.width, 5 if m.case.other_axis else 50)
    return _ranking(m, x, Call("topk", (x, k)), k)


def _drawing(m: OperandMaker, rows: int | None, samples: int, replacement: bool, repeats: int = 1) -> Task:
    """The same few tokens are possible in every row. If `rows` is None, the input is a vector."""
    width = m.case.width
    weights = np.zeros(width)
    nonzero = m.rng.choice(width, min(width, _NONZERO), replace=False)
    weights[nonzero] = round_to(FORMATS[m.dtype], m.rng.uniform(0.02, 0.25, len(nonzero)))
    shape = (width,) if rows is None else (rows, width)
    operand = m.holding(np.broadcast_to(weights, shape), m.dtype, broadcast=False)
    call = Call("multinomial", (operand, samples, replacement), repeats=repeats)

    def judge(ids: Indices) -> ProbeFailure | None:
        ids = ids.reshape(-1, samples)
        if failure := _out_of_range(ids, width):
            return failure
        firsts = ids if replacement else ids[:, :1]
        possible = weights[ids] > 0
        bias = _biased(firsts[weights[firsts] > 0], weights, FORMATS[m.dtype].roundoff)
        if (failure := bias or (None if replacement else _repeated(ids))) or possible.all():
            return failure
        hits = int((~possible).sum())
        text = f"{hits:,} of {ids.size:,} draws from {width:,} tokens picked a token of probability zero"
        chances = 0 if replacement else len(ids) * (width - len(nonzero))
        return ProbeFailure("zero_probability_draw", text, "invalid_token", hits, chances)

    result_shape = (samples * repeats,) if rows is None else (rows * repeats, samples)
    return Task(call, judge, ((result_shape, "int64"),))


def _biased(ids: Indices, weights: Array, roundoff: float) -> ProbeFailure | None:
    """By Bernstein's inequality, plus the error of rounding the probabilities and their running sum."""
    expected = len(ids) * weights / weights.sum()
    log_odds = np.log(2 * _NONZERO / DRAW_ALARM_RATE)
    limit = np.sqrt(2 * expected * log_odds) + 2 * log_odds / 3 + 4 * roundoff * len(ids)
    counts = np.bincount(ids, minlength=len(weights))
    if (np.abs(counts - expected) <= limit).all():
        return None
    token = int((np.abs(counts - expected) / limit).argmax())
    text = f"{counts[token]:,} of {len(ids):,} draws were token {token} (expected {expected[token]:,.0f})"
    return ProbeFailure("biased_draws", text, "invalid_token")


def _draw_one(m: OperandMaker) -> Task:
    rows = min(_MANY_DRAWS, max(1, _ELEMENTS_IN_A_CALL // m.case.width))
    return _drawing(m, None, 1, False, min(rows, 50)) if m.case.rows == 1 else _drawing(m, rows, 1, False)


def _draw_several(m: OperandMaker) -> Task:
    if m.case.other_axis:
        return _drawing(m, m.case.rows, min(m.case.width, 3), False)
    return _drawing(m, m.case.rows, _MANY_DRAWS // m.case.rows, True)


PROBES = (
    Probe("neg", _exact("neg", np.negative, 1), ANY, OUT_AND_IN_PLACE),
    Probe("abs", _exact("abs", np.abs, 1), ANY, OUT_AND_IN_PLACE),
    Probe("relu", _exact("relu", lambda x: np.maximum(x, 0), 1), forms=("in place",)),
    Probe("clamp_min", _exact("clamp_min", lambda x: np.maximum(x, 1), 1, 1), ANY, OUT_AND_IN_PLACE),
    Probe("maximum", _exact("maximum", np.maximum, 2), ANY, OUT),
    Probe("minimum", _exact("minimum", np.minimum, 2), ANY, OUT),
    Probe("gt", _exact("gt", np.greater, 2, gives="bool"), ANY, OUT),
    Probe("ge", _exact("ge", np.greater_equal, 2, gives="bool"), ANY, OUT),
    Probe("amax", _exact("amax", lambda x: x.max(-1), 1, -1), ANY, OUT),
    Probe("where", _where, ANY),
    Probe("masked_fill", _masked_fill, ANY, ("in place",)),
    Probe("argmax", _argmax, ANY, values=_ORDERED),
    Probe("sort", _sort, ANY, OUT, _ORDERED),
    Probe("topk", _topk, ANY, OUT, _ORDERED),
    Probe("multinomial", _draw_one, values=()),
    Probe("multinomial", _draw_several, values=()),
    Probe("multinomial", lambda m: _drawing(m, m.case.rows, 1, False, _LONG_RUN_CALLS), only=(_LONG_RUN,)),
)
