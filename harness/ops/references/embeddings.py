"""Embedding bags, and the gradients of embeddings."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from harness import numerics
from harness.numerics import Rounding
from harness.ops.recorded import HostTensor, Key, RecordedCall, Values
from harness.ops.references import errors
from harness.ops.references.base import Identity, Lookup, Reference, Sample, Tile, along, each, in_range
from harness.ops.references.scatters import ACCUMULATING

_MEAN, _MAX = 1, 2
"""Torch's numbers for a bag's mode. 0 is the sum."""
_ELEMENTS_AT_ONCE = 1 << 17


def _add_rows(
    rows: int, targets: Values, table: Lookup | Values, sources: Values, *factors: Values | None
) -> Values:
    """Adds each row `table[source]`, times its factors, to the row `target` of a matrix of zeros."""
    width = table.shape[-1]
    total, columns = np.zeros(rows * width), np.arange(width)
    if in_range(targets).size and targets.max() >= rows:
        raise IndexError("index beyond the last row")
    for start in range(0, len(targets), step := max(1, _ELEMENTS_AT_ONCE // max(1, width))):
        part = slice(start, start + step)
        values = math.prod((x[part, None] for x in factors if x is not None), start=table[sources[part]])
        # NumPy's `at` is ten times faster on flat arrays.
        np.add.at(total, (targets[part, None].astype(np.intp) * width + columns).ravel(), np.ravel(values))
    return total.reshape(rows, width)


def _kept(values: Values | None, kept: Values) -> Values | None:
    return None if values is None else values[kept]


def _embedding_backward(
    grad_output: Values, indices: Values, num_weights: int, padding_idx: int, scales: Values | None = None
) -> Values:
    ids = indices.reshape(-1)
    kept, rows = np.flatnonzero(ids != padding_idx), grad_output.reshape(len(ids), grad_output.shape[-1])
    return _add_rows(num_weights, ids[kept], rows, kept, _kept(scales, kept))


def _with_scales(call: RecordedCall) -> RecordedCall:
    """Adds `scales`, each index's share of an average, so that the tolerance sees the sum's real terms."""
    args, ids = call.args, call.args["indices"].raw.reshape(-1)
    if not args["scale_grad_by_freq"] and args.get("mode") != _MEAN:
        return call
    kept, scales = ids != args.get("padding_idx", -1), np.ones(len(ids))
    groups = [ids] if args["scale_grad_by_freq"] else []
    if "mode" in args:
        bags = _bag_ids(ids, args["offsets"].raw) if "offsets" in args else args["offset2bag"].raw[: len(ids)]
        kept &= (bags >= 0) & (bags < args["grad"].shape[0])
        groups += [bags] * (args["mode"] == _MEAN)
    for group in groups:
        _, places, counts = np.unique(group[kept], return_inverse=True, return_counts=True)
        scales[kept] /= counts[places]
    return call.with_args(scales=HostTensor(scales, "fp64"))


def _bag_ids(indices: Values, offsets: Values) -> Values:
    return np.searchsorted(offsets, np.arange(len(indices)), side="right") - 1


def bag_sums(
    weight: Lookup | Values,
    indices: Values,
    offsets: Values,
    mode: int,
    per_sample_weights: Values | None,
    include_last_offset: bool,
    padding_idx: int = -1,
) -> Values:
    count, bags = len(offsets) - include_last_offset, _bag_ids(indices, offsets)
    kept = (indices != padding_idx) & (bags < count) & (bags >= 0)
    ids, bags = in_range(indices[kept]), bags[kept]
    sizes = np.bincount(bags, minlength=count)[:, None]
    if mode == _MAX:
        largest = np.full((count, weight.shape[1]), -np.inf)
        np.maximum.at(largest, bags, weight[ids])
        return np.where(sizes, largest, 0)
    total = _add_rows(count, bags, weight, ids, _kept(per_sample_weights, kept))
    return total / np.maximum(1, sizes) if mode == _MEAN else total


def _with_terms(call: RecordedCall) -> RecordedCall:
    """Keeps the indices that count, each with its bag and its factors, so that no tile finds them again."""
    args = _with_scales(call).args
    ids, count = args["indices"].raw, args["grad"].shape[0]
    bags = _bag_ids(ids, args["offsets"].raw) if "offsets" in args else args["offset2bag"].raw[: len(ids)]
    kept = (ids != args.get("padding_idx", -1)) & (bags < count) & (bags >= 0)
    terms = {name: x[kept] for name in ("indices", "per_sample_weights", "scales") if (x := args.get(name))}
    terms |= {name: args[name] for name in ("grad", "num_weights")} | {
        "bags": HostTensor(bags[kept], "int64")
    }
    return replace(
        call, args=terms | {"maximum_indices": args["maximum_indices"] if args["mode"] == _MAX else None}
    )


def _bags_backward(
    grad: Values,
    indices: Values,
    bags: Values,
    maximum_indices: Values | None,
    num_weights: int,
    per_sample_weights: Values | None = None,
    scales: Values | None = None,
) -> Values:
    if maximum_indices is None:
        return _add_rows(num_weights, indices, grad, bags, per_sample_weights, scales)
    total, filled = np.zeros((num_weights, grad.shape[1])), np.unique(bags)
    np.add.at(total, (maximum_indices[filled], np.arange(grad.shape[1])), grad[filled])
    return total


def _bags_error(r: Rounding, tile: Tile, key: Key) -> Values:
    """The error of a sum, plus the bias of adding equal terms, since a bag may hold one row many times."""
    ids = tile.args["indices"].reshape(-1) + 1.0
    bias = numerics.serial_bias(r, errors.fan_in(tile), tile.y(key), None, lambda: numerics.repetition(ids))
    return errors.summed_in_dtype(r, tile, key) + bias


def maximum_residual(weight, mode, r0, r3):  # type: ignore[no-untyped-def]
    if mode != 2 or r3.shape != r0.shape:
        return np.zeros(1)
    picked = weight[np.clip(r3.astype(int), 0, len(weight) - 1), np.arange(r0.shape[1])]
    return ((picked != r0) & (r0 != 0) & (r0 == r0)) * 1.0  # An empty bag gives zeros.


_SCATTER = replace(ACCUMULATING, prepare=_with_scales)
_BAGS = "F.embedding_bag(ids(9, 4, 5), randn(9, 16), mode='{}')"

REFERENCES = {
    "embedding_dense_backward": replace(
        _SCATTER,
        formula=_embedding_backward,
        cuts=along(-1, "grad_output", 0),
        sample=Sample("F.embedding(ids(9, 40), randn(9, 16))", 1e-5),
    ),
    **each(
        "_embedding_bag _embedding_bag_forward_only",
        Reference(
            bag_sums,
            _bags_error,
            errors.measured_lower_bound,
            sample=Sample(_BAGS.format("max")),
            lookups=("weight",),
            ignored={
                **dict.fromkeys(
                    (1, 2), "It differs between kernels. The gradient's reference uses the offsets."
                ),
                3: "Among equal maxima any index is right, and an identity checks that.",
            },
            identities=[
                Identity(maximum_residual, "An index does not point at its maximum", lambda r, tile: 0.0)
            ],
            checks_indices=True,
            serial=True,
        ),
    ),
    # A bag's gradient is added once for each time that the bag holds the row.
    **each(
        "_embedding_bag_backward _embedding_bag_dense_backward",
        replace(
            _SCATTER,
            formula=_bags_backward,
            prepare=_with_terms,
            cuts=along(-1, "grad", "maximum_indices", 0),
            error=partial(errors.accumulation, equal_terms=True),
            sample=Sample(_BAGS.format("mean"), 1e-5),
        ),
    ),
}
