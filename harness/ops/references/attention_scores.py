"""The scores of attention, a block of queries at a time."""

import math
from collections.abc import Iterator

import numpy as np

from harness.numerics import thresholds
from harness.ops.recorded import Values
from harness.ops.references.base import Lookup

_MOST_SCORES = 1 << 18


def scores_by_rows(
    query: Values,
    key: Values,
    attn_mask: Lookup | None,
    diagonal: int | None,
    scale: float,
    skips_hidden: bool = False,
) -> Iterator[tuple[slice, Values]]:
    """Yields each block's rows and scores. A causal query sees the keys up to its index plus `diagonal`.

    With `skips_hidden`, a block's scores end at the last key that it sees.
    """
    queries, keys = query.shape[-2], key.shape[-2]
    step = max(1, _MOST_SCORES // max(1, keys * math.prod(query.shape[:-2])))
    for start in range(0, queries, step):
        rows = slice(start, start + step)
        seen = min(keys, max(1, rows.stop + diagonal)) if skips_hidden and diagonal is not None else keys
        scores = query[..., rows, :] * scale @ key[..., :seen, :].swapaxes(-1, -2)
        if attn_mask is not None:
            mask = attn_mask[..., rows if attn_mask.shape[-2] > 1 else slice(None), :seen]
            mask = np.where(mask, 0, -np.inf) if mask.dtype == bool else mask
            is_fp64 = attn_mask.tensor.dtype == "fp64"
            absorbing = thresholds.ABSORBING_MASK_IN_FP64 if is_fp64 else thresholds.ABSORBING_MASK
            scores = np.where(np.abs(mask) > absorbing, scores * 0, scores) + mask
        if diagonal is not None:
            first = max(0, start + diagonal)
            is_hidden = np.arange(first, seen) > np.arange(queries)[rows, None] + diagonal
            np.copyto(scores[..., first:], -np.inf, where=is_hidden)
        yield rows, scores


def softmax(scores: Values) -> tuple[Values, Values]:
    """Returns the weights and the log-sum-exp. For a fully masked row, they are zeros and NaN."""
    largest = scores.max(-1, keepdims=True)
    masked = largest == -np.inf
    weights = scores - np.where(masked, 0, largest)
    total = np.exp(weights, out=weights).sum(-1, keepdims=True)
    weights /= np.where(masked, 1, total)
    return weights, np.where(masked, np.nan, largest + np.log(total))


def weights_from(scores: Values, logsumexp: Values) -> Values:
    return np.exp(scores - logsumexp, out=np.zeros(scores.shape), where=scores != -np.inf)
