"""Checks many small calls of one op as one call, since most of the time of a small check is Python's.

This can only pass them. The tolerance is at most that of each call alone, and if any value is beyond it,
each call must be checked by itself.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from harness.numerics import OWN_ERROR_LIMIT, A, Rounding, default_error, thresholds
from harness.ops.calls.check import check_call
from harness.ops.measured import Measured
from harness.ops.recorded import Arguments, HostTensor, Key, RecordedCall, Values, host_tensors
from harness.ops.references import REFERENCES, Reference, Tile, axes_of, errors, reference_for

PRODUCTS = {"mm": ("self", "mat2"), "addmm": ("mat1", "mat2"), "linear": ("input", "weight")}
"""The names of the rows, and of the weight that the calls must share."""
_ALONG_AXES = ("sum", "mean", "cat")


def is_attention(op: str) -> bool:
    return op.startswith("_scaled_dot_product") and op in REFERENCES and not op.endswith("backward")


def can_be_stacked(call: RecordedCall) -> bool:
    """For a call whose tensors all have one float dtype."""
    if call.op in PRODUCTS or call.op in _ALONG_AXES or is_attention(call.op):
        return True
    reference = reference_for(call)
    # The other tolerances depend on an element's neighbours, and these would be those of other calls.
    by_element = reference.exact or reference.elements or not reference.error
    is_plain = not reference.prepare and not call.args.get("rounding_mode")
    return bool(reference.elementwise and by_element and is_plain)


def own_errors(stacked: RecordedCall) -> Values | None:
    """Each call's own error, or None unless all are right.

    Every tensor but a product's weight has a new first axis, which counts the calls.
    """
    result = stacked.results[0]
    assert result
    count = len(result.raw)
    if stacked.op in PRODUCTS:
        args, result = _as_one_product(stacked, result)
    elif stacked.op in _ALONG_AXES:
        args = stacked.args | {"dim": _shifted_axes(stacked)}
    else:
        args = {name: _with_rank(x, len(result.shape)) for name, x in stacked.args.items()}
    measured = Measured(len(result.raw), axis=0)
    call = replace(stacked, args=args, results={**stacked.results, 0: result}, measured=measured)
    reference = reference_for(call)
    if check_call(call, reference=reference if reference.exact else _tightened(reference)):
        return None
    if measured.own_error is None or measured.own_error > OWN_ERROR_LIMIT:
        return None
    return np.zeros(count) if measured.by_token is None else measured.by_token.reshape(count, -1).max(1)


def _as_one_product(stacked: RecordedCall, result: HostTensor) -> tuple[Arguments, HostTensor]:
    def as_rows(x: HostTensor) -> HostTensor:
        return x.holding(x.raw.reshape(-1, x.shape[-1]))

    args, (rows, _) = dict(stacked.args), PRODUCTS[stacked.op]
    args[rows] = as_rows(args[rows])
    if bias := args.get(name := "self" if stacked.op == "addmm" else "bias"):
        args[name] = as_rows(
            bias.holding(np.broadcast_to(_with_rank(bias, result.raw.ndim).raw, result.shape))
        )
    return args, as_rows(result)


def _shifted_axes(stacked: RecordedCall) -> Any:
    dim, rank = stacked.args.get("dim"), max(x.raw.ndim for x in host_tensors(stacked.args)) - 1
    axes = [axis + 1 for axis in axes_of(dim, rank)]
    return axes[0] if isinstance(dim, int) else axes


def _with_rank(x: Any, rank: int) -> Any:
    """Adds the axes that broadcasting would have added in each call."""
    if not isinstance(x, HostTensor):
        return x
    return x.holding(x.raw.reshape(len(x.raw), *[1] * (rank - x.raw.ndim), *x.shape[1:]))


def _tightened(reference: Reference) -> Reference:
    """Leaves out the terms of the tolerance that are estimated from a whole tensor."""

    def error(r: Rounding, tile: Tile, key: Key) -> Any:
        if reference.error:
            return reference.error(replace(r, serial=0), tile, key)
        if is_attention(tile.whole.op):
            terms = tile.whole.args["query"].shape[-1]
            return np.stack([default_error(r, terms, y, None) for y in tile.y(key)])
        return (thresholds.FUNCTION_ULPS * A) * np.abs(tile.y(key))

    return replace(reference, error=error, lower_bound=reference.lower_bound or errors.nothing)
