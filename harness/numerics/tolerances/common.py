"""Tolerances for the steps that all RWKV versions use."""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from harness.numerics.rounding import A, Rounding
from harness.numerics.thresholds import EXP_ULPS, OWN_ERROR_LIMIT, RSQRT_ULPS, TANH_ULPS
from harness.numerics.tolerances.products import product_error
from harness.numerics.tolerances.sums import repetition, serial_bias
from reference import Array, Op, ops

Error = Array | float


def rss(*terms: Error) -> Array:
    return np.sqrt(functools.reduce(np.add, map(np.square, terms)))


def stored(r: Rounding, y: Array, step_error: Error) -> Array:
    """The whole error of y, once it is rounded to its format."""
    error = rss(r.u * y, step_error)
    if not r.flushes_outputs:
        error += r.floor
        return error
    may_be_flushed = np.abs(y) < r.out.smallest_normal + OWN_ERROR_LIMIT * error
    return error + np.where(may_be_flushed, r.floor, r.out.underflow)


def exp_error(x: Array) -> Array:
    """Relative. It grows with the argument, since many backends compute exp2(x·log₂e)."""
    return A * (EXP_ULPS + np.abs(x))


def _copy(r: Rounding, y: Array, x: Array) -> Error:
    return r.slack(x)


def _add(r: Rounding, y: Array, a: Array, b: Array) -> Error:
    return r.slack(a) + r.slack(b)


def multiply(r: Rounding, y: Array, a: Array, b: Array) -> Array:
    return r.slack(a) * np.abs(b) + np.abs(a) * r.slack(b)


def _lerp(r: Rounding, y: Array, start: Array, end: Array, amount: Array) -> Error:
    """Covers both start + (end − start)·t and start·(1 − t) + end·t."""
    rest = 1 - amount
    inputs = rss(r.slack(start) * rest, r.slack(end) * amount, r.slack(amount) * (end - start))
    return r.u * rss(start * rest, end * amount, (end - start) * amount) + inputs + r.flushed


def mean_error(r: Rounding, x: Array) -> Array:
    """The relative error of each row's mean, or of its mean square."""
    terms, ones = x.shape[-1], np.ones((*x.shape[:-1], 1))
    return A * np.sqrt(terms) + serial_bias(r, terms, ones, None, lambda: repetition(x)[..., None]) * ones


def _norm(r: Rounding, y: Array, x: Array, weight: Array, bias: Array, groups: int, eps: float) -> Error:
    """Every intermediate may be rounded to the dtype, and the variance may come from E[x²] − E[x]²."""

    def average(values: Array) -> Array:
        return values.mean(-1, keepdims=True)

    g = ops.by_head(x, groups)
    summing = mean_error(r, g)
    mean = average(g)
    z = np.abs(g - mean)
    variance = average(np.square(z)) + eps
    z /= np.sqrt(variance)

    shifted = r.u * np.abs(mean) + summing * average(np.abs(g)) + r.floor
    # Centring, squaring, the variance, its root and two multiplications: about four roundings in quadrature.
    lost: Error = replace(r, flushes_outputs=False).floor
    if r.flushes_outputs:  # This loss is known exactly, so it needs no margin.
        lost = lost + average(r.subnormal(np.square(g - mean))) / OWN_ERROR_LIMIT
        lost = np.where(variance < 2 * r.out.smallest_normal, r.floor, lost)
    scaled = 2 * r.u + RSQRT_ULPS * A + (summing * average(np.square(g)) + lost) / (2 * variance)
    if not r.exact_inputs:
        slack = ops.by_head(r.slack(x), groups)
        shifted = shifted + slack + average(slack)
        scaled = scaled + average(z * slack) / np.sqrt(variance)
    error = rss(shifted / np.sqrt(variance), z * scaled).reshape(x.shape) * np.abs(weight)
    return error if r.exact_inputs else error + z.reshape(x.shape) * r.slack(weight) + r.slack(bias)


def _normalize(r: Rounding, y: Array, x: Array, heads: int) -> Error:
    g, unit, slack = (ops.by_head(values, heads) for values in (x, np.abs(y), r.slack(x)))
    length = np.maximum(np.linalg.norm(g, axis=-1, keepdims=True), ops.NORMALIZE_EPS)
    scaled = r.u + A * (RSQRT_ULPS + np.sqrt(g.shape[-1])) + (unit * slack).sum(-1, keepdims=True) / length
    return (unit * scaled + slack / length).reshape(x.shape)


def _sigmoid(r: Rounding, y: Array, x: Array) -> Error:
    """Covers 1/(1 + exp(−x)), whose `exp` may overflow the dtype, and (1 + tanh(x/2))/2."""
    vanishes = np.where(y * r.out.largest < 1, y, 0.0)
    return y * (r.u + (1 - y) * (exp_error(x) + r.slack(x))) + (1 - y) * r.function(y) + vanishes + A


def _silu(r: Rounding, y: Array, x: Array) -> Error:
    gate = ops.sigmoid(x)
    return np.abs(x) * stored(r, gate, _sigmoid(r, gate, x)) + gate * r.slack(x)


def _tanh(r: Rounding, y: Array, x: Array) -> Error:
    """Written with `exp`, its error near zero is absolute."""
    return A * (TANH_ULPS * np.abs(y) + 1) + r.function(y) + (1 - y * y) * r.slack(x)


def _exp(r: Rounding, y: Array, x: Array) -> Error:
    return y * exp_error(x)


def _squared_relu(r: Rounding, y: Array, x: Array) -> Error:
    """`pow` may be exp(2·log x)."""
    return y * exp_error(np.log(np.maximum(y, r.floor))) + 2 * np.maximum(x, 0) * r.slack(x)


STEP_ERRORS: dict[Op, Callable[..., Error]] = {
    ops.copy: _copy,
    ops.add: _add,
    ops.multiply: multiply,
    ops.lerp: _lerp,
    ops.linear: product_error,
    ops.norm: _norm,
    ops.normalize: _normalize,
    ops.sigmoid: _sigmoid,
    ops.silu: _silu,
    ops.tanh: _tanh,
    ops.exp: _exp,
    ops.squared_relu: _squared_relu,
}
