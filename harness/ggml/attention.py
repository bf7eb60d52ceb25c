"""The ops of attention in ggml: rotary embeddings, the masked softmax, and flash attention."""

import math
from typing import Any

import numpy as np

from harness import numerics
from harness.ggml.node import Node
from harness.ggml.products import (
    eight_bit_error,
    flushed,
    fp16_sum_error,
    in_blocks,
    operand_format,
    with_rounded,
)
from harness.numerics import A, Rounding, Shortcut, Sum, thresholds
from harness.ops import Arguments, HostTensor, Key, NotChecked, RecordedCall, Values
from harness.ops.references import Cut, Reference, Tile

_NEIGHBOURS, _HALVES, _SECTIONS, _INTERLEAVED_SECTIONS = 0, 2, 8, 40
"""ggml's modes of ROPE. A mode says which values form a pair, and whether all pairs use the same position."""
_WITH_MINIMUM = ("Q4_1", "Q5_1")
"""A GPU computes their values as scale · level + minimum in fp16. Values near 0 get the error of both."""
_POWER_ULPS = 6
"""The extra ULPs of error in each next pair's frequency. A GPU's log2 may be off by up to 2^-21."""


def rope_arguments(
    node: Node, x: HostTensor, positions: HostTensor, factors: HostTensor | None = None
) -> Arguments:
    _, rotated, mode, variant, trained, base, scale, yarn, gain, fast, slow, *rest = node.unpack("5i6f5i")
    *sections, offset = rest
    if mode not in (_NEIGHBOURS, _HALVES, _SECTIONS, _INTERLEAVED_SECTIONS) or offset or (variant and yarn):
        raise NotChecked("unknown_node")
    pairs = np.arange(rotated // 2)
    frequencies = base ** (-2 * pairs / rotated) / (factors.wide().reshape(-1)[pairs] if factors else 1)
    unscaled: Any = 0.0
    if yarn:  # Pairs that turn often within the trained context keep their frequency.
        first, last = (
            rotated * math.log(trained / (turns * 2 * math.pi)) / (2 * math.log(base))
            for turns in (fast, slow)
        )
        first, last = max(0, math.floor(first)), min(rotated - 1, math.ceil(last))
        unscaled = yarn * (1 - np.clip((pairs - first) / max(0.001, last - first), 0, 1))
        gain *= 1 - 0.1 * math.log(scale)
    by_token = positions.raw.reshape(-1, x.shape[1])[_position_rows(pairs, mode, sections)].T
    angles = by_token * frequencies * (scale + (1 - scale) * unscaled)
    return {"x": x, "angles": _Exact(angles[:, None]), "gain": gain, "neighbours": mode == _NEIGHBOURS}


class _Exact:
    """Wraps values computed from a node's parameters, so that the judge does not round them as inputs."""

    def __init__(self, values: Values) -> None:
        self.values = values


def _position_rows(pairs: Values, mode: int, sections: list[int]) -> Values:
    if mode not in (_SECTIONS, _INTERLEAVED_SECTIONS):
        return np.zeros_like(pairs)
    place = pairs % sum(sections)
    if mode == _SECTIONS:
        return np.searchsorted(np.cumsum(sections), place, side="right")
    return np.where(place < 3 * np.array(sections)[place % 3], place % 3, 3)


def _pairs(count: int, neighbours: bool) -> tuple[Any, Any]:
    if neighbours:
        return np.s_[..., 0 : 2 * count : 2], np.s_[..., 1 : 2 * count : 2]
    return np.s_[..., :count], np.s_[..., count : 2 * count]


def _rope(x: Values, angles: _Exact, gain: float, neighbours: bool) -> Values:
    first, second = _pairs(angles.values.shape[-1], neighbours)
    turned, y = (x[first] + 1j * x[second]) * np.exp(1j * angles.values) * gain, x.copy()
    y[first], y[second] = turned.real, turned.imag
    return y


def _rope_error(r: Rounding, tile: Tile, key: Key) -> Values:
    """The error of ROPE. Its angles are computed in fp32, so the error grows with the position."""
    y, angles = tile.y(key), tile.args["angles"].values
    first, second = _pairs(angles.shape[-1], tile.args["neighbours"])
    is_fast = "fast-math" in tile.whole.allowed
    ulps = thresholds.EXP_ULPS + np.arange(angles.shape[-1]) * (_POWER_ULPS if is_fast else 1)
    relative = A * (thresholds.FUNCTION_ULPS + ulps * np.abs(angles)) + thresholds.FAST_MATH_ERROR * is_fast
    error = np.zeros(y.shape)
    error[first] = error[second] = relative * np.hypot(y[first], y[second])
    return error


ROPE = Reference(_rope, _rope_error)


def _mask_for(mask: HostTensor | None, shape: tuple[int, ...], max_bias: float) -> HostTensor | None:
    """Fits the mask to scores of this `shape`. With ALiBi, each head scales the mask by its own slope."""
    if mask is None:
        return None
    values = mask.values()[:, :, : shape[2]]
    for axis in (0, 1):
        if values.shape[axis] not in (1, shape[axis]):
            values = values.take(np.arange(shape[axis]), axis, mode="wrap")
    if max_bias > 0:
        heads, first = np.arange(shape[1]), 1 << int(math.log2(shape[1]))
        powers = np.where(heads < first, heads + 1, heads - first + 0.5)
        values = values * 2.0 ** (-max_bias / first * powers)[:, None, None]
    return HostTensor(values, "fp32")


def _softmax(scores: Values, sinks: Values | None) -> Values:
    """Softmax with sinks, which take a share of the attention but have no value. Fully masked rows give 0."""
    largest = scores.max(-1, keepdims=True)
    largest = largest if sinks is None else np.maximum(largest, sinks)
    largest = np.where(largest == -np.inf, 0, largest)
    terms = np.exp(scores - largest)
    total = terms.sum(-1, keepdims=True) + (0 if sinks is None else np.exp(sinks - largest))
    return terms / np.where(total == 0, 1, total)


def soft_max_arguments(
    node: Node, x: HostTensor, mask: HostTensor | None = None, sinks: HostTensor | None = None
) -> Arguments:
    scale, max_bias = node.unpack("2f")
    sinks = sinks and sinks.holding(sinks.raw.reshape(1, -1, 1, 1))
    return {"x": x, "scale": scale, "mask": _mask_for(mask, x.shape, max_bias), "sinks": sinks}


def _scores(x: Values, scale: float, mask: Values | None) -> Values:
    return x * scale if mask is None else x * scale + mask


def _soft_max(x: Values, scale: float, mask: Values | None, sinks: Values | None) -> Values:
    return _softmax(_scores(x, scale, mask), sinks)


def _exponent_error(scores: Values) -> Values:
    """The relative error of each `exp`, from rounding a score and its distance from the row's largest."""
    sizes = np.where(np.isfinite(scores), np.abs(scores), 0)
    return numerics.exp_error(sizes + sizes.max(-1, keepdims=True))


def _soft_max_error(r: Rounding, tile: Tile, key: Key) -> Values:
    y, args = tile.y(key), tile.args
    relative = _exponent_error(_scores(args["x"], args["scale"], args["mask"]))
    return y * (relative + (y * relative).sum(-1, keepdims=True) + numerics.mean_error(r, y))


def _soft_max_cuts(args: Arguments) -> list[Cut]:
    return [dict.fromkeys(("x", "mask", "sinks", 0), axis) for axis in range(3)]


SOFT_MAX = Reference(_soft_max, _soft_max_error, cuts=_soft_max_cuts, masks=True)


def flash_arguments(
    node: Node,
    q: HostTensor,
    k: HostTensor,
    v: HostTensor,
    mask: HostTensor | None = None,
    sinks: HostTensor | None = None,
) -> Arguments:
    """The arguments of flash attention, without the cache's padding: the keys after the last visible one."""
    scale, max_bias, cap = node.unpack("3f")
    if mask := _mask_for(mask, q.shape, max_bias):
        keys = 1 + int(np.flatnonzero((mask.raw != -np.inf).any((0, 1, 2))).max(initial=0))
        k, v, mask = k[:, :, :keys], v[:, :, :keys], mask[..., :keys]
    sinks = sinks and sinks.holding(sinks.raw.reshape(1, -1, 1, 1))
    tensors = {"q": q, "k": k, "v": v, "mask": mask, "sinks": sinks}
    return tensors | {
        "scale": scale,
        "cap": cap,
        "key_type": node.source(1).type,
        "value_type": node.source(2).type,
    }


def _with_rounded_queries(call: RecordedCall) -> RecordedCall:
    """The CPU rounds queries to suit the keys' type, as it rounds activations to suit a weight's."""
    return with_rounded(call, "q") if call.allowed & {"Q8_0 activations", "bf16 activations"} else call


def _head_matmul(left: Values, right: Values) -> Values:
    """Computes `left @ right`, where several neighbouring heads of `left` share one head of `right`."""
    grouped = left.reshape(len(left), right.shape[1], -1, left.shape[-1])
    return (grouped @ right).reshape(*left.shape[:-1], -1)


def _flash_scores(args: Arguments) -> Values:
    scores, cap = _head_matmul(args["q"], args["k"].swapaxes(-1, -2)) * args["scale"], args["cap"]
    return _scores(cap * np.tanh(scores / cap) if cap else scores, 1.0, args["mask"])


def _flash(args: Arguments) -> Values:
    return _head_matmul(_softmax(_flash_scores(args), args["sinks"]), args["v"]).swapaxes(1, 2)


def _query_error(args: Arguments, shortcuts: frozenset[Shortcut]) -> Values | float:
    """The error in each score from rounding the queries to 8 bits."""
    q, k, ties = args["q"], args["k"], args.get("ties")
    grouped = (len(q), k.shape[1], -1, q.shape[-1])
    ties = None if ties is None else ties.reshape(grouped)
    error = eight_bit_error(q.reshape(grouped), k, ties, args["key_type"], shortcuts) * abs(args["scale"])
    return np.reshape(error, (*q.shape[:-1], -1)) if np.ndim(error) else error


def _block_ranges(x: Values) -> Values:
    """For each value, its block's largest minus its smallest."""
    blocks = in_blocks(x)
    return np.broadcast_to(np.ptp(blocks, -1, keepdims=True), blocks.shape).reshape(x.shape)


def _flash_error(r: Rounding, tile: Tile, key: Key) -> Values:
    args, shortcuts, y = tile.args, tile.whole.allowed, tile.y(key).swapaxes(1, 2)
    q, k, v, scores = args["q"], args["k"].swapaxes(-1, -2), args["v"], _flash_scores(args)
    weights, dtype = _softmax(scores, args["sinks"]), operand_format(shortcuts)
    rounding = dtype.roundoff if dtype else 0.0

    def spread(left: Values, right: Values) -> Values:
        return np.sqrt(_head_matmul(np.square(left), np.square(right)))

    def summed(left: Values, right: Values, y: Values) -> Sum:
        def partial() -> Values:
            return numerics.partial_sums(
                right.shape[-2], lambda at: _head_matmul(left[..., at], right[..., at, :])
            )

        return Sum(right.shape[-2], y, spread(left, right), partial)

    # An error in a score is a relative error in its weight.
    products = summed(q, k, _head_matmul(q, k))
    size = (products.spread + products.largest(r) / 2) * abs(args["scale"])
    relative = (A * math.sqrt(q.shape[-1]) + rounding) * size + _exponent_error(scores)
    relative += A * thresholds.TANH_ULPS * args["cap"]
    if rounding and args["key_type"] in _WITH_MINIMUM:
        relative += rounding * spread(q, _block_ranges(args["k"]).swapaxes(-1, -2)) * abs(args["scale"])
    of_queries = _query_error(args, shortcuts)
    moved = weights * (relative + of_queries)
    # Scaling a row's only weight changes nothing.
    moved *= 1 - weights
    error = spread(moved, v) + np.abs(y) * np.linalg.norm(moved, axis=-1, keepdims=True)
    if np.ndim(of_queries):  # One query's error is in all its scores, so their effects may add up.
        moved = weights * (1 - weights) * of_queries
        error += (_head_matmul(moved, np.abs(v)) + np.abs(y) * moved.sum(-1, keepdims=True)) / 2

    terms, total = np.count_nonzero(weights, axis=-1)[..., None], summed(weights, v, y)
    error += (A * (np.sqrt(terms) + thresholds.EXP_ULPS) + rounding) * (total.spread + total.largest(r))
    if rounding and args["value_type"] in _WITH_MINIMUM:
        error += rounding * spread(weights, _block_ranges(v))
    if "fp16 operands" in shortcuts:
        error += _head_matmul(flushed(weights), np.abs(v)) / 4 + _head_matmul(weights, np.abs(flushed(v))) / 4
    if "16-bit sums" in shortcuts:
        error += fp16_sum_error(r, total, terms)
    return error.swapaxes(1, 2)


FLASH_ATTN_EXT = Reference(
    _flash,
    _flash_error,
    cuts=lambda args: [{"q": 2, "ties": 2, "mask": 2, 0: 1}],
    prepare=_with_rounded_queries,
    masks=True,
)
