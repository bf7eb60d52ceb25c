"""Checks many small calls of one op as one call, since most of the time of a small check is Python's.

A fast path: calls that it does not accept get the full check. The tolerance is at most that of each call
alone, and if any value is beyond it, each call must be checked by itself.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from harness.numerics import Rounding
from harness.ops.calls.check import check_call
from harness.ops.measured import Measured, token_axis
from harness.ops.recorded import Arguments, HostTensor, Key, RecordedCall, Values, host_tensors
from harness.ops.references import REFERENCES, Matmul, Reference, Tile, axes_of, errors, reference_for

PRODUCTS = {name: entry.matmul[:2] for name, entry in REFERENCES.items() if entry.matmul and entry.stacks}
"""For each matmul that can be stacked: the names of its input, and of the weight that calls must share."""


def is_attention(op: str) -> bool:
    return op in REFERENCES and REFERENCES[op].stacks == "batch"


def can_be_stacked(call: RecordedCall) -> bool:
    """Whether calls like this one can be checked as one. All its tensors must be floats."""
    reference = reference_for(call)
    return bool(reference.stacks or (reference.elementwise and not reference.prepare))


def own_errors(stacks: Sequence[RecordedCall], tokens: int | None) -> list[Values] | None:
    """Returns the own errors of each stack, with a row for each call. None if a call may be wrong.

    In a stack, every tensor except a matmul's weight has a new first axis, with one entry for each call.
    Only matmuls may have several stacks, which share their weight. They get an own error for each row, and
    other ops get one for each of the `tokens`, if their results have such an axis. A call whose own error is
    over the limit must be checked by itself.
    """
    stacked = stacks[0]
    results = [y for stack in stacks if (y := stack.results[0])]
    result, reference = results[0], reference_for(stacked)
    if reference.matmul:
        args, result = _as_one_product(stacks, reference.matmul, results)
    elif reference.stacks == "axes":
        args = stacked.args | {"dim": _shifted_axes(stacked)}
    else:
        args = {name: _with_rank(x, len(result.shape)) for name, x in stacked.args.items()}
    axis = token_axis(result.shape[1:], tokens) if tokens and tokens > 1 and not reference.matmul else None
    measured = Measured(len(result.raw), axes=(0,) if axis is None else (0, axis + 1))
    call = replace(stacked, args=args, results={**stacked.results, 0: result}, measured=measured)
    if check_call(call, reference=reference if reference.exact else _tightened(reference)):
        return None
    if measured.own_error is None:
        return None
    errors = np.zeros(len(result.raw)) if measured.by_token is None else measured.by_token
    ends = np.cumsum([y.size // y.shape[-1] for y in results[:-1]], dtype=int)
    return [part.reshape(len(y.raw), -1) for part, y in zip(np.split(errors, ends), results, strict=True)]


def _as_one_product(
    stacks: Sequence[RecordedCall], names: Matmul, results: Sequence[HostTensor]
) -> tuple[Arguments, HostTensor]:
    def as_rows(parts: Sequence[HostTensor]) -> HostTensor:
        return parts[0].holding(np.concatenate([x.raw.reshape(-1, x.shape[-1]) for x in parts]))

    def bias_of(stack: RecordedCall, y: HostTensor) -> HostTensor:
        return y.holding(np.broadcast_to(_with_rank(stack.args[names.bias], y.raw.ndim).raw, y.shape))

    args = stacks[0].args | {names.left: as_rows([stack.args[names.left] for stack in stacks])}
    if args.get(names.bias):
        args[names.bias] = as_rows(list(map(bias_of, stacks, results)))
    return args, as_rows(results)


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
    """The reference without its tolerance's slow terms, some of which are estimated from a whole tensor."""

    def error(r: Rounding, tile: Tile, key: Key) -> Any:
        return (reference.error or errors.measured)(replace(r, thorough=False), tile, key)

    default = errors.nothing if reference.error else errors.measured_lower_bound
    return replace(reference, error=error, lower_bound=reference.lower_bound or default)
