"""MLX's fused attention and its rotary embeddings."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from harness.mlx_ops.calls import Part
from harness.numerics import A, Rounding, thresholds
from harness.ops import HostTensor, Key, NotChecked, Values
from harness.ops.references import REFERENCES, Reference, Tile

_ATTENTION = REFERENCES["_scaled_dot_product_efficient_attention"]


def _additive_mask(mask: HostTensor | str | None, queries: int, keys: int, window: int) -> Values:
    """The last query is aligned with the last key."""
    distance = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
    visible = ((distance >= 0) | (mask != "causal")) & ((np.abs(distance) < window) | (window < 0))
    if not isinstance(mask, HostTensor):
        return np.where(visible, 0.0, -np.inf)
    return np.where(visible, mask.wide() if mask.format else np.where(mask.raw, 0.0, -np.inf), -np.inf)


def _attention(
    q: HostTensor,
    k: HostTensor,
    v: HostTensor,
    scale: float,
    mask: HostTensor | str | None = None,
    sinks: HostTensor | None = None,
    window_size: int = -1,
    force_fused: bool = False,
) -> Part:
    added = _additive_mask(mask, q.shape[-2], k.shape[-2], window_size)
    if (added == -np.inf).all(-1).any():  # MLX's kernels differ for a query that sees no key.
        raise NotChecked("unspecified")
    if sinks:  # A sink is one more key, with a fixed score and a value of zero.
        k, v = (x.holding(np.pad(x.raw, [(0, 0), (0, 0), (0, 1), (0, 0)])) for x in (k, v))
        columns = (added, sinks.wide().reshape(-1, 1, 1))
        added = np.concatenate([np.broadcast_to(x, (*q.shape[:-1], x.shape[-1])) for x in columns], -1)
    args = {"query": q, "key": k, "value": v, "attn_mask": HostTensor(added, "fp32"), "scale": scale}
    return Part(_ATTENTION, args | {"is_causal": False})


def _rope(
    a: HostTensor,
    dims: int,
    traditional: bool,
    base: float | None,
    scale: float,
    offset: int | HostTensor,
    freqs: HostTensor | None = None,
) -> Part:
    pairs = dims // 2
    logarithms = np.arange(pairs) / pairs * math.log(base) if base else np.zeros(pairs)
    starts = np.reshape(
        offset.raw if isinstance(offset, HostTensor) else offset, (-1, *[1] * (a.raw.ndim - 1))
    )
    positions = (starts + np.arange(a.shape[-2])[:, None]) * scale
    angles = positions / (freqs.wide() if freqs else np.exp(logarithms))
    halves = (slice(0, dims, 2), slice(1, dims, 2)) if traditional else (slice(pairs), slice(pairs, dims))
    first, second = (np.s_[..., half] for half in halves)

    def formula(x: Values) -> Values:
        turned, y = (x[first] + 1j * x[second]) * np.exp(1j * angles), x.copy()
        y[first], y[second] = turned.real, turned.imag
        return y

    def error(r: Rounding, tile: Tile, key: Key) -> Values:
        """Angles are in fp32, and each frequency is the `exp` of a rounded logarithm. The CPU then rounds the
        sine, the cosine and both products to the dtype."""
        y, sizes = tile.y(key), np.zeros(a.shape)
        relative = r.u + A * (thresholds.FUNCTION_ULPS + (thresholds.EXP_ULPS + logarithms) * np.abs(angles))
        relative += thresholds.FAST_MATH_ERROR * ("fast-math" in tile.whole.allowed)
        sizes[first] = sizes[second] = relative * np.hypot(y[first], y[second])
        return sizes

    return Part(Reference(formula, error), {"x": a})


OPS: dict[str, Callable[..., Any]] = {"fast.scaled_dot_product_attention": _attention, "fast.rope": _rope}
