"""The tolerances of fused attention. An error in a score is a relative error in its weight."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from harness import numerics
from harness.numerics import A, Rounding, Sum, thresholds
from harness.ops.recorded import Key, Values
from harness.ops.references import errors
from harness.ops.references.attention_scores import scores_by_rows, softmax, weights_from
from harness.ops.references.base import Tile

_BLOCK = 64
"""After a block of this many terms, a backward kernel may round its running sum to the dtype."""


def _transposed(x: Values) -> Values:
    return x.swapaxes(-1, -2)


def _spread(left: Values, right: Values) -> Values:
    return np.sqrt(np.square(left) @ np.square(right))


def _matmul_sum(left: Values, right: Values, y: Values | None = None) -> Sum:
    def repeated() -> Values:
        return numerics.repetition(np.abs(_transposed(right)))[..., None, :]

    y = left @ right if y is None else y
    return Sum(
        right.shape[-2], y, _spread(left, right), lambda: numerics.partial_products(left, right), repeated
    )


def _repeat_gain(r: Rounding, rows: Values) -> Values | float:
    """How many times faster errors add up where tokens repeat, since equal terms have equal roundings."""
    if not r.thorough:
        return 1.0
    visible = np.fmax(1, np.count_nonzero(rows, axis=-1))
    return np.sqrt(1 + rows.shape[-1] ** 2 / visible * numerics.repetition(rows))[..., None]


def _matmul_roundoff(r: Rounding, tile: Tile) -> float:
    """The relative error of storing a matmul's result. Known kernels keep it in fp32, and others may not."""
    return 0.0 if tile.whole.kernels else r.dtype.roundoff


def _blocks(r: Rounding, tile: Tile) -> Iterator[tuple[slice, Values, Values]]:
    """Yields each block of queries as its rows, its scores, and the relative error of each score's `exp`."""
    query, key, scale = (tile.args[name] for name in ("query", "key", "scale"))
    summing = r.product(query.shape[-1]) + _matmul_roundoff(r, tile)
    for rows, scores in scores_by_rows(query, key, tile.args.get("attn_mask"), tile.args["diagonal"], scale):
        sizes = np.abs(scores)
        products = _matmul_sum(query[..., rows, :] * scale, _transposed(key), scores)
        error = products.spread + (products.largest(r) if r.thorough else sizes)
        error *= summing
        error += A * (
            thresholds.FAST_EXP_ULPS + np.abs(np.nan_to_num(scores.max(-1, keepdims=True), neginf=0))
        )
        yield rows, scores, np.fmin(error, 1.0, out=error)


def forward_error(r: Rounding, tile: Tile, key: Key) -> Values:
    value, y, u = tile.args["value"], tile.y(key), r.dtype.roundoff
    error = np.empty(y.shape)
    for rows, scores, relative in _blocks(r, tile):
        weights, exact = softmax(scores)[0], y[..., rows, :]
        moved = weights * relative
        if key == 1:
            summing = numerics.mean_error(r, weights)
            error[..., rows, :] = moved.sum(-1, keepdims=True) + summing + u + 2 * A * np.abs(exact)
            continue
        moved *= 1 - weights  # Scaling a row's only weight changes nothing.
        moved += np.minimum(weights, r.dtype.underflow)
        total = _matmul_sum(weights, value, exact)
        # The weights are rounded to the dtype before they are multiplied by the values.
        error[..., rows, :] = numerics.sum_error(r, total) + u * (
            total.spread * _repeat_gain(r, weights) + np.abs(exact)
        )
        error[..., rows, :] += _spread(moved, value) + np.abs(exact) * np.linalg.norm(
            moved, axis=-1, keepdims=True
        )
    return error


def forward_lower_bound(r: Rounding, tile: Tile, key: Key) -> Any:
    if key == 1:
        return r.dtype.roundoff + 2 * A * np.abs(tile.y(key)) + A * thresholds.FAST_EXP_ULPS
    relative = r.product(tile.args["key"].shape[-2]) + r.dtype.roundoff
    return relative * (tile.y("spread") + np.abs(tile.y(key)))


def backward_error(r: Rounding, tile: Tile, key: Key) -> Values:
    return errors.cached(tile, r, lambda: _backward_errors(r, tile))[key]


def backward_lower_bound(r: Rounding, tile: Tile, key: Key) -> Any:
    """The terms of `_backward_errors` that need no other pass over the scores."""
    if key == 3:
        return 0.0
    args, u, spread = tile.args, r.dtype.roundoff, tile.y(f"spread {key}")
    terms = args["key"].shape[-2] if key == 0 else math.prod(args["query"].shape[-3:-1])
    scale = 1 if key == 2 else abs(args["scale"])
    bound = _sum_error(r, Sum(terms, tile.y(key) / (scale or 1), spread, lambda: 0.0), scale)
    bound += (u + A * thresholds.FAST_EXP_ULPS) * spread
    if key == 0:
        bound += _row_error(r, args["grad_out"], args["out"]) * np.abs(tile.y("mean key"))
    return scale * bound


def _row_error(r: Rounding, grad: Values, out: Values) -> Values:
    """The error of each row's `grad · out`, which the gradients of all its scores subtract."""
    total = Sum.of(grad * out)
    return ((r.product(out.shape[-1]) + r.dtype.roundoff) * (total.spread + total.largest(r)))[..., None]


def _backward_errors(r: Rounding, tile: Tile) -> Any:
    args, u = tile.args, r.dtype.roundoff
    query, key, value, scale = (args[name] for name in ("query", "key", "value", "scale"))
    summing = r.product(value.shape[-1])
    of_query, of_mask = np.empty(query.shape), []
    key_squares = value_squares = key_shift = np.zeros(())
    key_sums: list[Sum] = []
    value_sums: list[Sum] = []
    for rows, scores, relative in _blocks(r, tile):
        grad, out = args["grad_out"][..., rows, :], args["out"][..., rows, :]
        logsumexp = args["logsumexp"][..., rows, :]
        queries = query[..., rows, :]
        weights, by_value = weights_from(scores, logsumexp), _matmul_sum(grad, _transposed(value))
        grad_scores = weights * (by_value.y - (grad * out).sum(-1, keepdims=True))
        relative += u + A * np.abs(np.nan_to_num(logsumexp, posinf=0, neginf=0))
        # One error is shared by all the scores of a row, and each score has another of its own.
        shared = weights * _row_error(r, grad, out)
        own = (summing + _matmul_roundoff(r, tile)) * weights * (by_value.spread + by_value.largest(r))
        own += np.abs(grad_scores) * relative + np.minimum(
            np.abs(grad_scores), r.dtype.underflow / min(1, abs(scale) or 1)
        )
        by_key = _matmul_sum(grad_scores, key)
        of_query[..., rows, :] = (
            _spread(own, key) * _repeat_gain(r, weights) + np.abs(shared @ key) + _sum_error(r, by_key, scale)
        )
        own += shared
        of_mask += [own] if args["mask_gradient"] else []
        key_squares = key_squares + _transposed(np.square(own)) @ np.square(queries)
        key_shift = key_shift + _transposed(shared) @ queries
        moved = weights * relative + np.minimum(weights, r.dtype.underflow)
        value_squares = value_squares + _transposed(np.square(moved)) @ np.square(grad)
        key_sums = [Sum.joined(r, [*key_sums, _matmul_sum(_transposed(grad_scores), queries)])]
        value_sums = [Sum.joined(r, [*value_sums, _matmul_sum(_transposed(weights), grad)])]

    def over_shared_heads(error: Values) -> Values:
        return np.linalg.norm(error, axis=-3, keepdims=True)

    repeated = np.expand_dims(_repeat_gain(r, (query * args["grad_out"]).sum(-1)), -1)
    of_key = over_shared_heads(np.sqrt(key_squares) * repeated + np.abs(key_shift))
    of_key += _sum_error(r, _join_heads(key_sums[0]), scale)
    of_value = over_shared_heads(np.sqrt(value_squares) * repeated)
    of_value += _sum_error(r, _join_heads(value_sums[0]))
    return (
        abs(scale) * of_query,
        abs(scale) * of_key,
        of_value,
        np.concatenate(of_mask, -2) if of_mask else None,
    )


def _join_heads(each: Sum) -> Sum:
    """Joins the sums of the query heads that share a key head, which all add to one running sum."""
    running = each.y.cumsum(-3)
    partial = (np.abs(running - each.y) + each.partial()).max(-3, keepdims=True)
    spread = np.linalg.norm(each.spread, axis=-3, keepdims=True)
    repeated = np.broadcast_to(each.repeated(), each.y.shape).max(-3, keepdims=True)
    return Sum(
        each.terms * each.y.shape[-3], running[..., -1:, :, :], spread, lambda: partial, lambda: repeated
    )


def _sum_error(r: Rounding, total: Sum, scale: float = 1) -> Values:
    """A sum's error before it is multiplied by `scale`. The stored, scaled running sum may underflow."""
    roundings = math.sqrt(1 + total.terms / _BLOCK)
    narrow = r.dtype.roundoff * (total.spread + total.largest(r)) / 2 + r.floor / (abs(scale) or 1)
    return numerics.sum_error(r, total) + roundings * narrow
