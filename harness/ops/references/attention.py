"""Fused attention and its gradients, a block of queries at a time. Each backend has its own ops for it."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from harness.ops.recorded import Arguments, HostTensor, Key, RecordedCall, Values
from harness.ops.references import attention_errors
from harness.ops.references.attention_scores import scores_by_rows, softmax, weights_from
from harness.ops.references.base import Cut, Lookup, Reference, Sample, Tile, renaming
from harness.ops.verdicts import NotChecked

_TENSORS = ("query", "key", "value", "attn_mask", "grad_out", "out", "logsumexp")


def _hides_only_zeros(diagonal: int | None, *tensors: Values) -> bool:
    """Whether there is a causal mask, and the terms that it hides need not be computed. 0 · NaN is not 0."""
    return diagonal is not None and all(np.isfinite(x).all() for x in tensors)


def _forward(
    query: Values,
    key: Values,
    value: Values,
    diagonal: int | None,
    scale: float,
    attn_mask: Lookup | None = None,
) -> dict[Key, Values]:
    """Returns the output, the log-sum-exp, and as "spread" the root sum of squares of each output's terms."""
    out, spread = np.empty((2, *query.shape[:-1], value.shape[-1]))
    logsumexp, squares = np.empty((*query.shape[:-1], 1)), np.square(value)
    skips_hidden = _hides_only_zeros(diagonal, value)
    for rows, scores in scores_by_rows(query, key, attn_mask, diagonal, scale, skips_hidden):
        weights, logsumexp[..., rows, :] = softmax(scores)
        seen = np.s_[..., : scores.shape[-1], :]
        out[..., rows, :] = weights @ value[seen]
        spread[..., rows, :] = np.sqrt(np.square(weights, out=weights) @ squares[seen])
    return {0: out, 1: logsumexp, "spread": spread}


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
) -> dict[Key, Values | None]:
    """Returns the gradients. For their lower bounds, it adds the root sum of squares of each one's unscaled
    terms as "spread 0" to "spread 2", and each query's "mean key" under its weights."""
    grad_query, query_squares, mean_key = np.empty((3, *query.shape))
    (grad_key, key_squares), (grad_value, value_squares) = (np.zeros((2, *x.shape)) for x in (key, value))
    expected, mask_parts, squared_key = (grad_out * out).sum(-1, keepdims=True), [], np.square(key)
    skips_hidden = not mask_gradient and _hides_only_zeros(diagonal, grad_out, query, key, value, out)
    for rows, scores in scores_by_rows(query, key, attn_mask, diagonal, scale, skips_hidden):
        block, seen = np.s_[..., rows, :], np.s_[..., : scores.shape[-1], :]
        weights = weights_from(scores, logsumexp[block])
        grad_scores = grad_out[block] @ value[seen].swapaxes(-1, -2)
        grad_scores -= expected[block]
        grad_scores *= weights
        grad_query[block], mean_key[block] = grad_scores @ key[seen], weights @ key[seen]
        grad_key[seen] += _over_queries(grad_scores, query[block])
        grad_value[seen] += _over_queries(weights, grad_out[block])
        query_squares[block] = (squares := np.square(grad_scores)) @ squared_key[seen]
        key_squares[seen] += _over_queries(squares, np.square(query[block]))
        value_squares[seen] += _over_queries(np.square(weights, out=weights), np.square(grad_out[block]))
        if mask_gradient:
            mask_parts.append(grad_scores)
    return {
        0: grad_query * scale,
        1: grad_key * scale,
        2: grad_value,
        3: np.concatenate(mask_parts, -2) if mask_parts else None,
        "spread 0": np.sqrt(query_squares),
        "spread 1": np.sqrt(key_squares),
        "spread 2": np.sqrt(value_squares),
        "mean key": mean_key,
    }


def _over_queries(by_key: Values, rows: Values) -> Values:
    """For each key, the weighted sum of the rows of all the query heads that share it."""
    by_key, rows = (
        x.reshape(*x.shape[:-3], 1, math.prod(x.shape[-3:-1]), x.shape[-1]) for x in (by_key, rows)
    )
    return by_key.swapaxes(-1, -2) @ rows


def _prepare(call: RecordedCall, aligns_with_last_key: bool = False) -> RecordedCall:
    """Gives every tensor the axes (…, key head, query head that shares it, row, column).

    CUDA's flash attention aligns a causal mask with the last key, and all others with the first.
    """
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
        """Gives the log-sum-exp one column. Some kernels pad it, or return none if no gradient is needed."""
        if logsumexp is None or logsumexp.size < math.prod(query[:-1]) or not logsumexp.size:
            return None
        if call.logsumexp_base != math.e:
            logsumexp = HostTensor(logsumexp.wide() * math.log(call.logsumexp_base), logsumexp.dtype)
        padded = logsumexp.raw.reshape(*query[:-2], -1, 1)
        unpadded = logsumexp.holding(padded[..., : query[-2], :])
        return split(unpadded if padded.shape[-2] == query[-2] else replace(unpadded, source=""))

    results: dict[Key, HostTensor | None]
    if "grad_out" in args:
        args = args | {"logsumexp": as_column(args["logsumexp"]), "mask_gradient": bool(call.results.get(3))}
        results = {key: split(y, key in (0, 3)) for key, y in call.results.items()}
    else:
        results = {**call.results, 0: split(call.results[0])}
        # As result 1, MPS returns its attention weights, which torch discards.
        is_wanted = "dropout_mask" not in args and args.get("compute_log_sumexp", True)
        logsumexp = results.pop(1, None)
        results |= {1: y} if is_wanted and (y := as_column(logsumexp)) else {}
    tensors = {
        name: split(args[name], name not in ("key", "value")) for name in _TENSORS[:-1] if name in args
    }
    diagonal = key[-2] - query[-2] if aligns_with_last_key else 0
    kept = {name: args[name] for name in ("logsumexp", "mask_gradient", "output_mask") if name in args}
    scale = query[-1] ** -0.5 if args.get("scale") is None else args["scale"]
    args = tensors | kept | {"diagonal": diagonal if args["is_causal"] else None, "scale": scale}
    return replace(call, args=args, results=results, replay=None)


def _reach(tile: Tile, key: Key) -> Values:
    """Marks the results that the NaN inputs may reach. A kernel may also read what a causal mask hides."""
    unmasked = Tile(tile.whole, tile.reference, [tile.pieces[0] | {"diagonal": None}])
    return np.isnan(unmasked.y(key))


def _head_cuts(args: Arguments) -> list[Cut]:
    return [dict.fromkeys((*_TENSORS, 0, 1, 2, 3), axis) for axis in range(-len(args["query"].shape), -3)]


def _references(kernels: str, sample: Sample, aligns_with_last_key: bool = False) -> dict[str, Reference]:
    forward = Reference(
        _forward,
        attention_errors.forward_error,
        attention_errors.forward_lower_bound,
        _head_cuts,
        prepare=partial(_prepare, aligns_with_last_key=aligns_with_last_key),
        sample=sample,
        lookups=("attn_mask",),
        reach=_reach,
        spreads=True,
        masks=True,
        products=True,
    )
    backward = replace(
        forward,
        formula=_backward,
        error=attention_errors.backward_error,
        lower_bound=attention_errors.backward_lower_bound,
        narrow="steps",
    )
    reason = "It holds a seed, a length, or a mask for debugging."
    bookkeeping: dict[Key, str] = dict.fromkeys(range(2, 9), reason)
    return {
        f"_scaled_dot_product_{name}{suffix}": entry
        for suffix, entry in (
            ("", replace(forward, ignored=bookkeeping, stacks="batch")),
            ("_backward", backward),
        )
        for name in kernels.split()
    }


_ATTENTION = "F.scaled_dot_product_attention(*randn(3, 1, 2, 16, 8){}, is_causal=True)"

REFERENCES = {
    **_references(
        """flash_attention_for_cpu efficient_attention cudnn_attention fused_attention_overrideable
        attention_math_for_mps""",
        Sample(_ATTENTION.format("")),
    ),
    **_references(
        "flash_attention", Sample(_ATTENTION.format(".half()"), 1e-2, "cuda"), aligns_with_last_key=True
    ),
}
