"""Fused attention and its gradients, a block of queries at a time. Each backend has its own ops for it."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from harness.numerics import SHORTEST_ROW
from harness.ops.recorded import Arguments, HostTensor, Key, RecordedCall, Values
from harness.ops.references.base import Cut, Lookup, Reference, Selection, renaming
from harness.ops.verdicts import NotChecked

_MOST_SCORES = 1 << 18
_ABSORBING = 1e8
"""In fp32, nothing is left of a score after adding a mask of this size."""
_TENSORS = ("query", "key", "value", "attn_mask", "grad_out", "out", "logsumexp")


def _scores(
    query: Values, key: Values, attn_mask: Lookup | None, diagonal: int | None, scale: float
) -> Iterator[tuple[slice, Values]]:
    """A causal query sees the keys up to its own index plus `diagonal`."""
    queries, keys = query.shape[-2], key.shape[-2]
    step = max(1, _MOST_SCORES // max(1, keys * math.prod(query.shape[:-2])))
    for start in range(0, queries, step):
        rows = slice(start, start + step)
        scores = query[..., rows, :] * scale @ key.swapaxes(-1, -2)
        if attn_mask is not None:
            mask = attn_mask[..., rows if attn_mask.shape[-2] > 1 else slice(None), :]
            mask = np.where(mask, 0, -np.inf) if mask.dtype == bool else mask
            scores = np.where(np.abs(mask) > _ABSORBING, scores * 0, scores) + mask
        if diagonal is not None:
            np.copyto(scores, -np.inf, where=np.arange(keys) > np.arange(queries)[rows, None] + diagonal)
        yield rows, scores


def _forward(
    query: Values,
    key: Values,
    value: Values,
    diagonal: int | None,
    scale: float,
    attn_mask: Lookup | None = None,
) -> tuple[Values, Values]:
    """A row with every key masked gives zeros, and its log-sum-exp is not specified."""
    out, logsumexp = np.empty((*query.shape[:-1], value.shape[-1])), np.empty((*query.shape[:-1], 1))
    for rows, scores in _scores(query, key, attn_mask, diagonal, scale):
        largest = scores.max(-1, keepdims=True)
        masked = largest == -np.inf
        scores -= np.where(masked, 0, largest)
        total = np.exp(scores, out=scores).sum(-1, keepdims=True)
        out[..., rows, :] = scores @ value / np.where(masked, 1, total)
        logsumexp[..., rows, :] = np.where(masked, np.nan, largest + np.log(total))
    return out, logsumexp


def _backward(
    grad_out: Values,
    query: Values,
    key: Values,
    value: Values,
    out: Values,
    logsumexp: Values,
    diagonal: int | None,
    scale: float,
    attn_mask: Lookup | None = None,
    mask_gradient: bool = False,
) -> tuple[Values | None, ...]:
    grad_query, grad_key, grad_value = np.empty(query.shape), np.zeros(key.shape), np.zeros(value.shape)
    mask_parts = []
    for rows, scores in _scores(query, key, attn_mask, diagonal, scale):
        grad = grad_out[..., rows, :]
        weights = np.exp(
            scores - logsumexp[..., rows, :], out=np.zeros(scores.shape), where=scores != -np.inf
        )
        expected = (grad * out[..., rows, :]).sum(-1, keepdims=True)
        grad_scores = weights * (grad @ value.swapaxes(-1, -2) - expected)
        grad_query[..., rows, :] = grad_scores @ key * scale
        grad_key += (grad_scores.swapaxes(-1, -2) @ query[..., rows, :]).sum(-3, keepdims=True) * scale
        grad_value += (weights.swapaxes(-1, -2) @ grad).sum(-3, keepdims=True)
        if mask_gradient:
            mask_parts.append(grad_scores)
    return grad_query, grad_key, grad_value, np.concatenate(mask_parts, -2) if mask_parts else None


def _prepare(call: RecordedCall) -> RecordedCall:
    """Gives every tensor the axes (…, key head, query head that shares it, row, column)."""
    call = renaming(attn_bias="attn_mask", grad_out_="grad_out", grad_input_mask="output_mask")(call)
    args = call.args
    if args.get("dropout_p"):
        raise NotChecked("hidden_randomness")
    query, key = args["query"].shape, args["key"].shape
    groups, left_over = divmod(query[-3], key[-3]) if len(query) > 2 and key[-3] else (1, 0)
    if left_over:
        raise NotChecked("invalid_call")

    def split(x: HostTensor | None, is_query: bool = True) -> HostTensor | None:
        if x is None or not x.size:
            return x
        *batch, heads, rows, columns = (1,) * (3 - len(x.shape)) + x.shape
        shared = groups if is_query and heads > 1 else 1
        return x.holding(x.raw.reshape(*batch, heads // shared, shared, rows, columns))

    def as_column(logsumexp: HostTensor | None) -> HostTensor | None:
        """Some kernels pad it, and return none if no gradient is needed."""
        if logsumexp is None or logsumexp.size < math.prod(query[:-1]) or not logsumexp.size:
            return None
        padded = logsumexp.raw.reshape(*query[:-2], -1, 1)
        unpadded = logsumexp.holding(padded[..., : query[-2], :])
        return split(unpadded if padded.shape[-2] == query[-2] else replace(unpadded, source=""))

    results: dict[Key, HostTensor | None]
    if "grad_out" in args:
        args = args | {"logsumexp": as_column(args["logsumexp"]), "mask_gradient": bool(call.results.get(3))}
        results = {key: split(y, key in (0, 3)) for key, y in call.results.items()}
    else:
        results = {0: split(call.results[0])}
        if "math" not in call.op and args.get("compute_log_sumexp", True):
            results |= {1: y} if (y := as_column(call.results[1])) else {}
    tensors = {
        name: split(args[name], name not in ("key", "value")) for name in _TENSORS[:-1] if name in args
    }
    # CUDA's flash attention aligns a causal mask with the last key, and all others with the first.
    diagonal = key[-2] - query[-2] if call.op.removesuffix("_backward").endswith("flash_attention") else 0
    kept = {name: args[name] for name in ("logsumexp", "mask_gradient", "output_mask") if name in args}
    scale = query[-1] ** -0.5 if args.get("scale") is None else args["scale"]
    args = tensors | kept | {"diagonal": diagonal if args["is_causal"] else None, "scale": scale}
    return replace(call, args=args, results=results, replay=None)


def _first_queries(args: Arguments, shape: tuple[int, ...], index: tuple[Values, ...]) -> Selection | None:
    """A causal query that sees one key has a gradient of zero, which no lower bound of a tolerance covers."""
    rows = int(index[-2].max()) + 1
    if args["diagonal"] != 0 or args.get("attn_mask") or 4 * rows > shape[-2] or shape[-1] < SHORTEST_ROW:
        return None
    tensors = {name: x for name, x in args.items() if isinstance(x, HostTensor)}
    return Selection(args | {name: x[..., :rows, :] for name, x in tensors.items()}, index)


def _heads(args: Arguments) -> list[Cut]:
    return [dict.fromkeys((*_TENSORS, 0, 1, 2, 3), axis) for axis in range(-len(args["query"].shape), -3)]


_FORWARD = Reference(
    _forward, cuts=_heads, prepare=_prepare, products=True, masks=True, lookups=("attn_mask",)
)
_KERNELS = (
    "flash_attention flash_attention_for_cpu efficient_attention cudnn_attention fused_attention_overrideable"
)

_SEEDS_AND_SIZES = range(2, 9)

REFERENCES = {
    "_scaled_dot_product_attention_math_for_mps": _FORWARD,
    **{
        f"_scaled_dot_product_{kernel}": replace(_FORWARD, ignored=_SEEDS_AND_SIZES)
        for kernel in _KERNELS.split()
    },
    **{
        f"_scaled_dot_product_{kernel}_backward": replace(
            _FORWARD, formula=_backward, elements=_first_queries
        )
        for kernel in _KERNELS.split()
    },
}
