"""Ops that copy, index, fill or select. Their results are exact."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from harness.ops.recorded import Arguments, HostTensor, RecordedCall, Values
from harness.ops.references.base import (
    Lookup,
    Picks,
    Reference,
    Sample,
    along,
    axes_of,
    each,
    each_axis,
    in_range,
    other_axes,
)


def _exact(sample: str, formula: Callable[..., Any] | None = None, **traits: Any) -> Reference:
    return Reference(formula, sample=Sample(sample, 1e-6), exact=True, **traits)


def _keep_args(*names: str) -> Callable[[RecordedCall], RecordedCall]:
    return lambda call: replace(call, args={name: call.args[name] for name in names})


def _filled(value: Any, sample: str) -> Reference:
    def formula(self: Lookup, fill_value: Any = value, value: Any = None) -> Values:
        return np.broadcast_to(fill_value if value is None else value, self.shape)

    def prepare(call: RecordedCall) -> RecordedCall:
        if "size" not in call.args:
            return call
        return call.with_args(self=HostTensor(np.broadcast_to(False, call.args["size"]), "bool"))

    return _exact(sample, formula, cuts=each_axis, prepare=prepare, lookups=("self",))


def _index_select(self: Lookup, dim: int, index: Values) -> Values:
    if not self.shape:
        raise NotImplementedError
    return self[(slice(None),) * (dim % len(self.shape)) + (in_range(index.reshape(-1)),)]


def _gather(self: Lookup, dim: int, index: Values) -> Values:
    if not self.shape or not index.ndim or not index.size:
        raise NotImplementedError
    places: list[Values] = list(np.indices(index.shape, sparse=True))
    places[dim] = in_range(index)
    return self[tuple(places)]


def _cat(tensors: list[Values], dim: int = 0) -> Values:
    kept = [x for x in tensors if x.shape != (0,)]
    return np.concatenate(kept or tensors, dim if kept else 0)


def _amax(self: Values, dim: Any, keepdim: bool = False) -> Values:
    return self.max(axes_of(dim, self.ndim), keepdims=keepdim)


def _sort(self: Values, dim: int = -1, descending: bool = False) -> tuple[Values, Values]:
    """A stable sort, in which NaN is the largest value."""
    if not self.ndim:
        return self, np.zeros((), np.int64)
    if descending:
        ids = self.shape[dim] - 1 - np.flip(np.argsort(np.flip(self, dim), dim, kind="stable"), dim)
    else:
        ids = np.argsort(self, dim, kind="stable")
    return np.take_along_axis(self, ids, dim), ids


def _topk(self: Values, k: int, dim: int = -1, largest: bool = True) -> tuple[Values, ...]:
    return tuple(y.take(range(k), dim) if self.ndim else y for y in _sort(self, dim, largest))


def _sort_topk_results(call: RecordedCall) -> RecordedCall:
    """Sorts the results of `topk(sorted=False)`, which may come in any order."""
    values, ids = call.results[0], call.results[1]
    if call.args.get("sorted", True) or not values or not ids or not values.shape:
        return call
    dim = call.args["dim"]
    order = _sort(values.values(), dim, call.args["largest"])[1]
    ordered = (replace(y, raw=np.take_along_axis(y.raw, order, dim), source="") for y in (values, ids))
    return replace(call, results=dict(enumerate(ordered)))


def _without_unrequested(call: RecordedCall) -> RecordedCall:
    """Drops the empty results of `unique` that were not asked for. The CPU computes them anyway."""
    unwanted = [key for key, name in ((1, "return_inverse"), (2, "return_counts")) if not call.args.get(name)]
    kept = {key: y for key, y in call.results.items() if key not in unwanted or (y and y.size)}
    return replace(call, results=kept)


def _with_chosen_mode(call: RecordedCall) -> RecordedCall:
    """Adds the values that `mode` returned as the argument `chosen`, with as many axes as the input."""
    x, y = call.args["self"], call.results[0]
    if not (y and x.shape and x.size):
        return call
    shape = list(x.shape)
    shape[call.args["dim"]] = 1
    return call.with_args(chosen=y.holding(y.raw.reshape(shape))) if y.size == math.prod(shape) else call


def _mode(self: Values, dim: int, keepdim: bool, chosen: Values | None = None) -> tuple[Values, ...]:
    """Any of the most frequent values is right. This gives `chosen` if it is one, and else the smallest."""
    if chosen is None or np.isnan(self).any():
        raise NotImplementedError
    x, chosen = np.moveaxis(self, dim, -1), np.moveaxis(chosen, dim, -1)
    ordered, places = np.sort(x), np.arange(x.shape[-1])
    is_new = ordered != np.roll(ordered, 1, -1)
    counts = 1 + places - np.maximum.accumulate(places * is_new, -1)
    smallest = np.take_along_axis(ordered, counts.argmax(-1, keepdims=True), -1)
    is_tied = (x == chosen).sum(-1, keepdims=True) == counts.max(-1, keepdims=True)
    values = np.where(is_tied, chosen, smallest)
    results = values, (x == values).argmax(-1, keepdims=True)
    return tuple(np.moveaxis(y, -1, dim) if keepdim else y[..., 0] for y in results)


def _along_dim(args: Arguments) -> tuple[Values, int]:
    x, dim = args["self"], args.get("dim")
    return (x.reshape(-1), 0) if dim is None or not x.ndim else (x, dim)


def _arg_reduction(function: Callable[..., Values], sample: str) -> Reference:
    def formula(self: Values, dim: int | None = None, keepdim: bool = False) -> Values:
        return function(self, dim if self.ndim else None, keepdims=keepdim)

    return _exact(sample, formula, cuts=other_axes, picks=Picks(_along_dim, key=0))


_SORTED = Picks(_along_dim, distinct=True)

REFERENCES = {
    **each(
        "_to_copy clone lift_fresh_copy",
        _exact(
            "randn(9).clone()",
            lambda x: x,
            cuts=each_axis,
            prepare=_keep_args("self"),
            elementwise=True,
            stacks="cast",
        ),
    ),
    "_local_scalar_dense": _exact("torch.rand(1).item()", lambda self: self.reshape(-1)[0]),
    "copy": _exact(
        "torch.empty(3, 9).copy_(randn(9))",
        lambda self, src: np.broadcast_to(src, self.shape),
        cuts=each_axis,
        lookups=("self",),
    ),
    **each(
        "zero zeros zeros_like new_zeros fill full full_like new_full", _filled(0, "torch.full((9,), 0.1)")
    ),
    **each("ones ones_like new_ones", _filled(1, "torch.ones(9)")),
    "embedding": _exact(
        "F.embedding(ids(9, 5), randn(9, 4))",
        lambda weight, indices: weight[in_range(indices)],
        cuts=along(0, "indices", 0),
        lookups=("weight",),
        checks_indices=True,
    ),
    "index_select": _exact(
        "randn(9, 4).index_select(0, ids(9, 5))", _index_select, lookups=("self",), checks_indices=True
    ),
    "gather": _exact("randn(4, 9).gather(1, ids(9, 4, 5))", _gather, lookups=("self",), checks_indices=True),
    "index": _exact("randn(9, 4)[ids(9, 5)]", checks_indices=True, selects_by_value=True),
    "cat": _exact("torch.cat([randn(2, 4), randn(3, 4)])", _cat, stacks="axes"),
    "stack": _exact("torch.stack([randn(4), randn(4)])", lambda tensors, dim=0: np.stack(tensors, dim)),
    "amax": _exact("randn(4, 9).amax(1)", _amax, cuts=other_axes),
    "sort": _exact("randn(4, 9).sort()", _sort, cuts=other_axes, picks=_SORTED),
    "topk": _exact("randn(4, 9).topk(3)", _topk, cuts=other_axes, prepare=_sort_topk_results, picks=_SORTED),
    "argmax": _arg_reduction(np.argmax, "randn(4, 9).argmax(1)"),
    "argmin": _arg_reduction(np.argmin, "randn(4, 9).argmin(1)"),
    **each(
        "max min kthvalue median nanmedian cummax cummin",
        _exact("randn(4, 9).median(1)", cuts=other_axes, picks=Picks(_along_dim)),
    ),
    "mode": _exact(
        "randn(4, 9).mode(1)", _mode, cuts=other_axes, prepare=_with_chosen_mode, picks=Picks(_along_dim)
    ),
    **each("amin aminmax any all", _exact("randn(4, 9).amin(1)", cuts=other_axes)),
    **each(
        "nonzero masked_select",
        _exact("randn(9).masked_select(ids(3, 9) > 0)", selects_by_value=True),
    ),
    **each(
        "_unique2 unique_dim unique_consecutive",
        _exact("torch.randn(9, 2).unique(dim=0)", selects_by_value=True, prepare=_without_unrequested),
    ),
    **each(
        "isin searchsorted bucketize",
        _exact("torch.bucketize(randn(9), torch.tensor([-1.0, 0.0]))", rounds_constants=True),
    ),
    **each(
        """_unsafe_index _unsafe_masked_index index_fill take masked_scatter repeat repeat_interleave flip
        roll rot90 tril triu constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d
        replication_pad1d replication_pad2d replication_pad3d scalar_tensor eye slice_scatter select_scatter
        diagonal_scatter as_strided_scatter slice_backward select_backward diagonal_backward
        equal _unique count_nonzero im2col pixel_shuffle pixel_unshuffle channel_shuffle diag_embed
        block_diag complex _pack_padded_sequence""",
        _exact("randn(4, 9).flip(1)"),
    ),
}
