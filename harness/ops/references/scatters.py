"""Ops that write or add values at given places."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from harness.numerics import Rounding
from harness.ops.recorded import Arguments, Key, RecordedCall, Values
from harness.ops.references import errors
from harness.ops.references.base import Exemption, Reference, Sample, Tile, each, in_range, other_axes

_Writes = tuple[Any, Values]
"""An index into the result, and the values that are written there."""


def _stalled_before_overflow(r: Rounding, tile: Tile, key: Key, got: Values) -> Values:
    """Marks the sums that should overflow, but stopped growing where a term is less than their last digit."""
    y = tile.y(key).real
    if not (too_large := np.isfinite(y) & (np.abs(y) > r.out.largest) & np.isfinite(got)).any():
        return too_large
    return too_large & (2 * r.u * got.real / y * errors.term_counts(tile, key) >= 1)


def _product_may_overflow(r: Rounding, tile: Tile, key: Key, got: Values) -> Values:
    """Marks the infinite products whose factors overflow fp16 if the large ones come first."""
    if tile.args["reduce"] != "prod" or r.out.name != "fp16":
        return np.array(False)
    largest = tile.with_inputs(lambda _, x: np.maximum(np.abs(x), 1)).y(key)
    y = tile.y(key)
    overflowed = np.where(y == 0, np.isnan(got), got == y * np.inf)
    return overflowed & np.isfinite(y) & (largest > r.out.largest)


ACCUMULATING = Reference(
    error=errors.accumulation,
    lower_bound=errors.nothing,
    serial=True,
    narrow="sums",
    exemptions=[
        Exemption(
            _stalled_before_overflow,
            "cheaper_arithmetic",
            "The dtype is the cause: the sum is too large for it, and stopped growing when its terms were "
            "rounded away. Add in fp32.",
        )
    ],
)
SUMMED_IN_DTYPE = Reference(
    error=errors.summed_in_dtype, lower_bound=errors.measured_lower_bound, serial=True
)


def _scatter_writes(args: Arguments, shape: tuple[int, ...]) -> _Writes:
    index = np.atleast_1d(args["index"])
    places: list[Values] = list(np.indices(index.shape, sparse=True))
    values = np.atleast_1d(args["src"])[tuple(places)] if "src" in args else args["value"]
    places[args["dim"]] = in_range(index)
    return tuple(places), values


def _scatter(args: Arguments) -> Values:
    result, index = args["self"].copy(), args["index"]
    if "src" not in args or not (result.ndim and index.ndim and index.size):
        raise NotImplementedError
    places, values = _scatter_writes(args, result.shape)
    result[places] = values
    return result


def _index_put_writes(args: Arguments, shape: tuple[int, ...]) -> _Writes:
    return tuple(slice(None) if ids is None else ids for ids in args["indices"]), args["values"]


def _index_copy_writes(args: Arguments, shape: tuple[int, ...]) -> _Writes:
    return (slice(None),) * (args["dim"] % len(shape)) + (args["index"].ravel(),), args["source"]


def _put_writes(args: Arguments, shape: tuple[int, ...]) -> _Writes:
    return np.unravel_index(args["index"].ravel() % np.prod(shape), shape), args["source"].ravel()


def _unpool_writes(args: Arguments, shape: tuple[int, ...]) -> _Writes:
    axes, ids = len(args["output_size"]), args["indices"]
    within = (x.reshape(ids.shape) for x in np.unravel_index(ids.ravel(), shape[-axes:]))
    return (*np.indices(ids.shape, sparse=True)[:-axes], *within), args["self"]


def _overwriting(writes: Callable[[Arguments, tuple[int, ...]], _Writes], sample: str) -> Reference:
    """A reference for an op that overwrites elements. Of several values for one place, torch may keep any."""

    def was_written(r: Rounding, tile: Tile, key: Key, got: Values) -> Values:
        shape = got.shape or (1,)
        index, values = writes(tile.args, shape)
        places = np.arange(got.size).reshape(shape)[index]
        kept = got.reshape(-1)[places]
        is_written = np.zeros(got.size, bool)
        is_written[
            places[((kept == values) | ((kept != kept) & (values != values))).reshape(places.shape)]
        ] = True
        return is_written.reshape(got.shape)

    return Reference(sample=Sample(sample, 1e-6), exact=True, exemptions=[Exemption(was_written, "right")])


def _with_float_alpha(call: RecordedCall) -> RecordedCall:
    """The tolerance takes the size of each float argument. With an integer -1, the sizes would cancel."""
    is_integer = type(call.args["alpha"]) is int and call.args["self"].format
    return call.with_args(alpha=float(call.args["alpha"])) if is_integer else call


REFERENCES = {
    "scatter": replace(
        _overwriting(_scatter_writes, "randn(4, 9).scatter(1, ids(9, 4, 7), randn(4, 7))"), formula=_scatter
    ),
    **each(
        "index_put _index_put_impl _unsafe_index_put",
        _overwriting(_index_put_writes, "randn(9, 4).index_put((ids(9, 7),), randn(7, 4))"),
    ),
    "index_copy": _overwriting(_index_copy_writes, "randn(9, 4).index_copy(0, ids(9, 7), randn(7, 4))"),
    "put": _overwriting(_put_writes, "randn(9).put(ids(9, 7), randn(7))"),
    **each(
        "max_unpool2d max_unpool3d",
        _overwriting(_unpool_writes, "F.max_unpool2d(randn(1, 2, 2, 2), ids(16, 1, 2, 2, 2), 2)"),
    ),
    "index_add": replace(
        ACCUMULATING,
        prepare=_with_float_alpha,
        cuts=other_axes,
        sample=Sample("randn(3, 4).index_add(0, ids(3, 40), randn(40, 4))", 1e-5),
    ),
    **each(
        """scatter_add bincount col2im unfold_backward _unsafe_masked_index_put_accumulate
        reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward
        replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward""",
        replace(ACCUMULATING, sample=Sample("randn(4, 3).scatter_add(1, ids(3, 4, 40), randn(4, 40))", 1e-5)),
    ),
    **each(
        "scatter_reduce index_reduce segment_reduce",
        replace(
            SUMMED_IN_DTYPE,
            sample=Sample("randn(4, 3).scatter_reduce(1, ids(3, 4, 40), randn(4, 40), 'mean')"),
            narrow="sums",
            exemptions=[Exemption(_product_may_overflow, "overflow")],
        ),
    ),
}
