"""MLX's sums, norms, softmax and sorts, in the terms of ATen's references."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from harness import numerics
from harness.mlx_ops.calls import Part
from harness.numerics import Rounding, Sum
from harness.ops import HostTensor, Key, NotChecked, RecordedCall, Values
from harness.ops.references import REFERENCES, Exemption, Picks, Reference, Tile, axes_of

_Axes = int | tuple[int, ...] | list[int] | None


def _reduction(aten: str, formula: Callable[..., Any] | None = None, **traits: Any) -> Callable[..., Part]:
    """`formula` takes NumPy's `axis` and `keepdims`."""

    def by_dim(self: Values, dim: _Axes, keepdim: bool) -> Values:
        assert formula
        return formula(self, axis=axes_of(dim, self.ndim), keepdims=keepdim)

    reference = replace(REFERENCES[aten], formula=by_dim if formula else REFERENCES[aten].formula, **traits)

    def part(a: HostTensor, axis: _Axes = None, keepdims: bool = False) -> Part:
        return Part(reference, {"self": a, "dim": axis, "keepdim": keepdims})

    return part


def _var(a: HostTensor, axis: _Axes = None, keepdims: bool = False, ddof: int = 0) -> Part:
    """MLX rounds the mean, each difference from it and each square to the dtype."""
    return _reduction("var", functools.partial(np.var, ddof=ddof), reads_exactly=False)(a, axis, keepdims)


def _logsumexp(x: Values, axis: tuple[int, ...], keepdims: bool) -> Values:
    largest = np.nan_to_num(x.max(axis, keepdims=True), neginf=0)
    y = np.log(np.exp(x - largest).sum(axis, keepdims=True)) + largest
    return y if keepdims else y.squeeze(axis)


def _has_rounded_squares(r: Rounding, tile: Tile, key: Key, got: Values) -> Values:
    y = tile.y(key)
    lost = tile.args["self"].size / y.size * r.dtype.underflow + 2 * numerics.OWN_ERROR_LIMIT * r.u * y**2
    return (np.abs(got**2 - y**2) <= lost) & (got >= 0) & (tile.args["ord"] == 2)


_SUBNORMAL_SQUARES = "The dtype is the cause: MLX rounds each square to it, and these squares are tiny."
_NORM = replace(
    REFERENCES["linalg_vector_norm"],
    exemptions=[Exemption(_has_rounded_squares, "cheaper_arithmetic", _SUBNORMAL_SQUARES)],
)


def _norm(a: HostTensor, ord: Any = None, axis: _Axes = None, keepdims: bool = False) -> Part:
    if ord is not None and len(axes_of(axis, len(a.shape))) > 1:  # A matrix norm.
        raise NotChecked("no_reference")
    args = {"self": a, "ord": 2 if ord is None else ord, "dim": axis, "keepdim": keepdims}
    return Part(_NORM, args)


def _along_one_axis(a: HostTensor, axis: _Axes) -> tuple[HostTensor, int, Callable[[Values], Values]]:
    """Returns the input, its axis and a `Part.view`. Without an axis, MLX works on the flattened input."""
    if axis is None:
        return a.holding(a.raw.ravel()), 0, np.ravel
    if not isinstance(axis, int):
        raise NotChecked("no_reference")
    return a, axis % len(a.shape), lambda y: y


def _cumsum(a: HostTensor, axis: int | None = None, reverse: bool = False, inclusive: bool = True) -> Part:
    x, dim, view = _along_one_axis(a, axis)
    order = (*[slice(None)] * dim, slice(None, None, -1 if reverse else 1))
    terms = x.raw[order]
    if not inclusive:
        terms = np.delete(np.insert(terms, 0, 0, dim), -1, dim)
    return Part(REFERENCES["cumsum"], {"self": x.holding(terms), "dim": dim}, lambda y: view(y)[order])


def _narrow_softmax_error(r: Rounding, tile: Tile, key: Key) -> Values:
    """Without `precise=True`, the sum is kept in the dtype. Where that matters, it gets a warning."""
    usual = REFERENCES["softmax"].error
    assert usual
    if not r.sums_in_dtype:
        return usual(r, tile, key)
    y, dim = tile.y(key), tile.args["dim"]
    lost = np.expand_dims(numerics.rounded_sum_error(r, Sum.of(np.moveaxis(y, dim, -1))), dim)
    return usual(r, tile, key) + y * lost / np.maximum(1 - lost, r.u)


_NARROW_SOFTMAX = replace(REFERENCES["softmax"], error=_narrow_softmax_error, identities=(), serial=True)


def _softmax(a: HostTensor, axis: _Axes = None, precise: bool = False) -> Part:
    x, dim, view = _along_one_axis(a, axis)
    is_narrow = not precise and a.dtype in ("fp16", "bf16")
    return Part(_NARROW_SOFTMAX if is_narrow else REFERENCES["softmax"], {"self": x, "dim": dim}, view)


def _rms_norm(x: HostTensor, weight: HostTensor | None, eps: float) -> Part:
    args = {"input": x, "normalized_shape": x.shape[-1:], "weight": weight, "eps": eps}
    return Part(REFERENCES["_fused_rms_norm"], args)


def _layer_norm(x: HostTensor, weight: HostTensor | None, bias: HostTensor | None, eps: float) -> Part:
    return Part(REFERENCES["native_layer_norm"], _rms_norm(x, weight, eps).args | {"bias": bias})


def _arg_reduction(aten: str) -> Callable[..., Part]:
    def part(a: HostTensor, axis: int | None = None, keepdims: bool = False) -> Part:
        if a.format and np.isnan(a.values()).any():
            raise NotChecked("unspecified")
        return Part(REFERENCES[aten], {"self": a, "dim": axis, "keepdim": keepdims})

    return part


_ARGSORT = Reference(
    lambda self, dim: np.argsort(self, dim, kind="stable"),
    cuts=REFERENCES["sort"].cuts,
    exact=True,
    picks=Picks(lambda args: (args["self"], args["dim"]), key=0, distinct=True),
)


def _argsort(a: HostTensor, axis: int | None = -1) -> Part:
    x, dim, view = _along_one_axis(a, axis)
    return Part(_ARGSORT, {"self": x, "dim": dim}, view)


def _sort_each_side(call: RecordedCall) -> RecordedCall:
    """Sorts the indices before `kth`, and those after it. A right partition is then a sort."""
    x, dim, kth, got = call.args["self"].values(), call.args["dim"], call.args["kth"], call.results[0]
    assert got
    if got.shape != x.shape or got.raw.max() >= x.shape[dim]:
        return call
    sides = [
        np.take_along_axis(ids, np.argsort(np.take_along_axis(x, ids, dim), dim), dim)
        for ids in np.split(got.raw, [kth, kth + 1], dim)
    ]
    return replace(call, results={0: got.holding(np.concatenate(sides, dim))})


def _argpartition(a: HostTensor, kth: int, axis: int | None = -1) -> Part:
    x, dim, view = _along_one_axis(a, axis)
    args = {"self": x, "dim": dim, "kth": kth % x.shape[dim]}
    return Part(replace(_ARGSORT, prepare=_sort_each_side), args, view)


def _largest(self: Values, dim: int, k: int) -> Values:
    return np.sort(self, dim).take(np.arange(-k, 0), dim)


def _in_order(call: RecordedCall) -> RecordedCall:
    got = call.results[0]
    assert got
    return replace(call, results={0: got.holding(np.sort(got.values(), call.args["dim"]))})


def _sort(a: HostTensor, axis: int | None = -1) -> Part:
    x, dim, view = _along_one_axis(a, axis)
    return Part(Reference(_largest, exact=True), {"self": x, "dim": dim, "k": x.shape[dim]}, view)


def _topk(a: HostTensor, k: int, axis: int | None = -1) -> Part:
    """MLX returns the values in any order."""
    part = _sort(a, axis)
    return part._replace(reference=replace(part.reference, prepare=_in_order), args=part.args | {"k": k})


OPS: dict[str, Callable[..., Part]] = {
    # Metal, and the CPU for some dtypes and releases, keep a 16-bit sum in 16 bits. That gets a warning.
    **{name: _reduction(name, serial=True) for name in ("sum", "mean")},
    **{name: _reduction("amax", getattr(np, name)) for name in ("max", "min", "any", "all")},
    **{name: _arg_reduction(name) for name in ("argmax", "argmin")},
    "logsumexp": _reduction("logsumexp", _logsumexp),
    "var": _var,
    "linalg.norm": _norm,
    "cumsum": _cumsum,
    "softmax": _softmax,
    "fast.rms_norm": _rms_norm,
    "fast.layer_norm": _layer_norm,
    "argsort": _argsort,
    "argpartition": _argpartition,
    "sort": _sort,
    "topk": _topk,
}
