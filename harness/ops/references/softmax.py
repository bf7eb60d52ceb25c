"""Softmax, log-softmax and the loss that follows it, with their gradients."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from harness import numerics
from harness.numerics import OWN_ERROR_LIMIT, A, Rounding, Sum
from harness.ops.recorded import Arguments, Key, Values
from harness.ops.references import errors
from harness.ops.references.base import (
    Cut,
    Exemption,
    Identity,
    Lookup,
    Reference,
    Sample,
    Tile,
    each,
    in_range,
    other_axes,
)
from harness.ops.references.losses import MEAN

_PIXELS_PER_BLOCK = 1 << 17
"""CUDA's loss adds about this many pixels of an image in fp32, before it adds their sum to the total."""
_ORDERS = 64


def _axis(x: Values, dim: int) -> Any:
    return dim if x.ndim else None


def _shifted(x: Values, dim: int) -> Values:
    return x - x.max(_axis(x, dim), keepdims=True, initial=-np.inf)


def _log_softmax(self: Values, dim: int) -> Values:
    shifted = _shifted(self * 1.0, dim)
    return shifted - np.log(np.exp(shifted).sum(_axis(self, dim), keepdims=True))


def _softmax(self: Values, dim: int) -> Values:
    return np.exp(_log_softmax(self, dim))


def _safe_softmax(self: Values, dim: int) -> Values:
    return np.where((self == -np.inf).all(_axis(self, dim), keepdims=True), 0, _softmax(self, dim))


def _sum_error(r: Rounding, y: Values, dim: int) -> Values:
    """The relative error of a row's sum. Terms that are tiny beside it may be lost."""
    if not y.ndim:
        return np.array(A)
    serial = numerics.mean_error(r, y.swapaxes(dim, -1)).swapaxes(dim, -1)
    return serial + np.where(y < 2 * A, y, 0).sum(dim, keepdims=True)


def _error(r: Rounding, tile: Tile, key: Key, log: bool = False) -> Values:
    """The error of softmax. The difference from the maximum, its `exp` and the sum may each be rounded."""
    x, dim = tile.args["self"] * 1.0, tile.args["dim"]
    shares, distance = _softmax(x, dim), np.nan_to_num(np.abs(_shifted(x, dim)), posinf=0.0)
    if r.dtype.digits > r.out.digits:  # The input is converted first.
        distance = distance + np.nan_to_num(np.abs(x), posinf=0.0)
    relative = r.u * (1 + distance) + numerics.exp_error(distance)
    total = (shares * relative).sum(_axis(x, dim), keepdims=True) + _sum_error(r, shares, dim)
    if not log:
        return shares * (relative + total)
    # A kernel may subtract max + log(sum) in one step.
    return r.u * distance + total + A * np.abs(x.max(_axis(x, dim), keepdims=True))


def row_sum_error(self, dim, r0):  # type: ignore[no-untyped-def]
    axis = dim if r0.ndim else None
    return np.where(np.isfinite(self.max(axis, keepdims=True)), r0.sum(axis, keepdims=True) - 1, 0)


def _row_sum_tolerance(r: Rounding, tile: Tile) -> Values:
    """How far a row's sum may be from 1. A row is divided by its own sum, but tiny values may be flushed."""
    y, dim = np.nan_to_num(tile.y(0)), tile.args["dim"]
    tiny = (y < r.out.smallest_normal) * np.maximum(y, r.out.underflow)
    return r.u + _sum_error(r, y, dim) + tiny.sum(_axis(y, dim), keepdims=True) / OWN_ERROR_LIMIT


def _softmax_backward(grad_output: Values, output: Values, dim: int) -> Values:
    return output * (grad_output - (grad_output * output).sum(_axis(output, dim), keepdims=True))


def _log_softmax_backward(grad_output: Values, output: Values, dim: int) -> Values:
    return grad_output - np.exp(output) * grad_output.sum(_axis(output, dim), keepdims=True)


def _row_sum_error(r: Rounding, terms: Values, dim: int) -> Values:
    """The error of a sum along `dim`, with `keepdim=True`. The sum may be rounded to the dtype."""
    if not terms.ndim:
        return r.u * np.abs(terms)
    total = Sum.of(np.moveaxis(terms, dim, -1))
    return np.expand_dims(
        errors.of_sum(r, total) + r.u * np.abs(total.y) + r.floor * np.sqrt(total.terms), dim
    )


def _backward_error(r: Rounding, tile: Tile, key: Key) -> Values:
    """The error of softmax's gradient. CUDA rounds gradient · output to the dtype before it subtracts."""
    grad, output = tile.args["grad_output"], tile.args["output"]
    narrow = r.narrowest()
    products = grad * output
    return (
        np.abs(output) * _row_sum_error(narrow, products, tile.args["dim"])
        + narrow.u * np.abs(products)
        + narrow.floor
    )


def _log_softmax_backward_error(r: Rounding, tile: Tile, key: Key) -> Values:
    """The error of log-softmax's gradient. Near a probability of 1, mostly the error of `exp` is left."""
    grad, output, dim = (tile.args[name] for name in ("grad_output", "output", "dim"))
    total, relative = np.abs(grad.sum(_axis(output, dim), keepdims=True)), r.u + numerics.exp_error(output)
    error = np.exp(output) * (total * relative + _row_sum_error(r, grad, dim)) + r.floor * total
    return np.where(output == -np.inf, 0, error)


def _targets(
    rank: int, target: Values, weight: Values | None, ignore_index: int
) -> tuple[tuple[Values, ...], Values, Values]:
    """The index of each target's score, whether it counts, and its weight."""
    counts = target != ignore_index
    classes = in_range(np.where(counts, target, 0).astype(np.int64))
    places: list[Values] = list(np.indices(target.shape, sparse=True)) if rank > 1 else []
    places.insert(1, classes)
    return tuple(places), counts, np.where(counts, 1.0 if weight is None else weight[classes], 0.0)


def _nll_loss(
    self: Lookup, target: Values, weight: Values | None, reduction: int, ignore_index: int
) -> tuple[Values, Values | str]:
    if not target.size:
        raise NotImplementedError
    places, counts, weights = _targets(len(self.shape), target, weight, ignore_index)
    losses = np.where(counts, -self[places] * weights, 0.0)
    if not reduction and len(self.shape) > 1:
        return losses, "Without a reduction, nothing reads the total weight."
    return losses.sum() / (weights.sum() if reduction == MEAN else 1), weights.sum()


def _nll_loss_backward(
    grad_output: Values,
    self: Lookup,
    target: Values,
    weight: Values | None,
    reduction: int,
    ignore_index: int,
    total_weight: Values,
) -> Values:
    places, counts, weights = _targets(len(self.shape), target, weight, ignore_index)
    grad = np.zeros(self.shape)
    grad[places] = np.where(counts, -grad_output * weights / (total_weight if reduction == MEAN else 1), 0.0)
    return grad


def _batch_cuts(args: Arguments) -> list[Cut]:
    return [dict.fromkeys(("grad_output", "self", "target", 0), 0)] if len(args["self"].shape) > 1 else []


def _loss_error(r: Rounding, tile: Tile, key: Key) -> Values:
    """The default error plus one rounding, since the CPU adds losses in a cascade of sums in the dtype.

    Each level of the cascade adds 16 terms. Nearly equal terms, such as the losses of an untrained model, all
    round the same way, by up to 8 roundoffs a level. That gets the warning for a 16-bit sum.
    """
    roundings, args = 1.0, tile.args
    if r.sums_in_dtype and args["reduction"] and args["target"].size:
        x, weight = args["self"], args["weight"]
        places, counts, weights = _targets(len(x.shape), args["target"], weight, args["ignore_index"])
        summed = [(x[places] * weights)[counts]] if key == 0 else []
        if weight is not None and (key == 1 or args["reduction"] == MEAN):
            summed.append(weights[counts])
        if counts.any() and any(terms.std() < 32 * r.u * abs(terms.mean()) for terms in summed):
            roundings += 8 / OWN_ERROR_LIMIT * np.log(counts.sum()) / np.log(16)
    return errors.measured(r, tile, key) + roundings * r.u * np.abs(tile.y(key))


def _adds_images_in_dtype(r: Rounding, tile: Tile, key: Key, got: Values) -> Values:
    """Whether the result is what CUDA gives by adding each image's sum to a 16-bit total, in any order."""
    args = tile.args
    x, target = args["self"], args["target"]
    if tile.whole.kernels != "cuda" or r.out.size > 2:
        return np.array(False)
    if len(x.shape) != 4 or not args["reduction"] or not target.size:
        return np.array(False)
    places, counts, weights = _targets(4, target, args["weight"], args["ignore_index"])
    terms = np.stack([np.where(counts, -x[places] * weights, 0.0), weights]).reshape(2, len(target), -1)
    blocks = np.array_split(terms, max(1, terms.shape[-1] // _PIXELS_PER_BLOCK), -1)
    sums = numerics.round_to(r.out, np.concatenate([block.sum(-1) for block in blocks], -1))
    orders = np.tile(np.arange(sums.shape[1]), (_ORDERS, 1))
    orders[1:] = np.random.default_rng(0).permuted(orders[1:], axis=1)
    totals = np.zeros((2, _ORDERS))
    for ids in orders.T:
        totals = numerics.round_to(r.out, totals + sums[:, ids])
    results = totals[0] / totals[1] if key == 0 and args["reduction"] == MEAN else totals[int(key)]
    allowed = OWN_ERROR_LIMIT * (results.std() + r.u * np.abs(results.mean()))
    return np.abs(got - results.mean()) <= allowed


def _ctc_error(r: Rounding, tile: Tile, key: Key) -> Values:
    """The default error plus a share for each time step, whose logarithm of a sum near 1 drops tiny terms."""
    return errors.measured(r, tile, key) + r.u * len(tile.args["log_probs"]) / 2


def _ctc_gradient_error(r: Rounding, tile: Tile, key: Key) -> Values:
    """The error of CTC's gradient, which subtracts a probability: the `exp` of sums as large as the loss."""
    args, y = tile.args, tile.y(key)
    grad, loss = (np.abs(args[name]).reshape(-1, 1) for name in ("grad", "neg_log_likelihood"))
    subtracted = np.abs(grad * np.exp(args["log_probs"])) + np.abs(y)
    logarithms = np.nan_to_num(loss + np.abs(args["log_probs"]), posinf=0)
    relative = r.u * (np.sqrt(len(y)) * (1 + logarithms) + len(y) / 2)
    return errors.measured(r, tile, key) + relative * subtracted


_SOFTMAX = Reference(
    _softmax,
    _error,
    cuts=other_axes,
    sample=Sample("randn(9, 30).softmax(1)", 1e-5),
    masks=True,
    identities=[Identity(row_sum_error, "A row does not sum to 1", _row_sum_tolerance)],
)
_LOG_SOFTMAX = Sample("randn(9, 30).log_softmax(1)", 1e-5)
_NLL_LOSS = Sample("F.nll_loss(-rand(20, 9), ids(9, 20))")
_CTC_LOSS = Sample("F.ctc_loss(randn(9, 2, 5).log_softmax(2), 1 + ids(4, 2, 3), [9, 8], [3, 2])")

REFERENCES = {
    **each("_softmax softmax", _SOFTMAX),
    "_safe_softmax": replace(
        _SOFTMAX, formula=_safe_softmax, sample=Sample("aten._safe_softmax(randn(9, 30), 1)", 1e-5)
    ),
    **each(
        "_log_softmax log_softmax",
        replace(
            _SOFTMAX,
            formula=_log_softmax,
            error=partial(_error, log=True),
            sample=_LOG_SOFTMAX,
            identities=(),
        ),
    ),
    "_softmax_backward_data": Reference(
        _softmax_backward, _backward_error, cuts=other_axes, sample=_SOFTMAX.sample
    ),
    "_log_softmax_backward_data": Reference(
        _log_softmax_backward,
        _log_softmax_backward_error,
        errors.measured_lower_bound,
        other_axes,
        sample=_LOG_SOFTMAX,
        masks=True,
    ),
    **each(
        "nll_loss_forward nll_loss2d_forward",
        Reference(
            _nll_loss,
            _loss_error,
            sample=_NLL_LOSS,
            lookups=("self",),
            checks_indices=True,
            masks=True,
            serial=True,
            exemptions=[
                Exemption(
                    _adds_images_in_dtype,
                    "cheaper_arithmetic",
                    "The dtype is the cause: the total is rounded after each image is added. "
                    "Compute the loss in fp32.",
                )
            ],
        ),
    ),
    **each(
        "nll_loss_backward nll_loss2d_backward",
        Reference(_nll_loss_backward, cuts=_batch_cuts, sample=_NLL_LOSS, lookups=("self",), masks=True),
    ),
    "_ctc_loss_backward": Reference(
        None, _ctc_gradient_error, errors.measured_lower_bound, sample=_CTC_LOSS, masks=True, spreads=True
    ),
    **each(
        "_ctc_loss _cudnn_ctc_loss",
        Reference(
            error=_ctc_error,
            lower_bound=errors.measured_lower_bound,
            sample=_CTC_LOSS,
            ignored={1: "It is the kernel's workspace. The reference of the gradient computes it again."},
            masks=True,
        ),
    ),
}
