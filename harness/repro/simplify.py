"""Generates simpler versions of a case, the simplest first. The shrinker tests whether they still fail."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from harness.ops import Input, OpCall, Storage, dense_strides, view_end
from harness.repro.script import MOST_LITERALS

_SPARE = 3
"""The number of elements kept after a view, so that a stray write can be seen."""
_MOST_REPEATS = 20_000
_NORMAL, _LARGE, _UNIFORM, _ZEROS = "rng.randn({n})", "rng.randn({n}) * 100", "rng.rand({n})", "np.zeros({n})"
_LAST_AXIS = 3
"""An integer argument up to this is assumed to be an axis, not a size."""

_Layout = tuple[tuple[int, ...], int, int]
"""Strides, storage offset, and the number of spare elements after the view."""


def _with_storages(op_call: OpCall, new: dict[Storage, Storage]) -> OpCall:
    inputs = (replace(x, storage=new.get(x.storage, x.storage)) for x in op_call.inputs)
    return replace(op_call, inputs=tuple(inputs))


def _with_recipes(op_call: OpCall, recipes: dict[Storage, str]) -> OpCall:
    new = {storage: replace(storage, values=None, recipe=recipe) for storage, recipe in recipes.items()}
    return _with_storages(op_call, new)


def _recipes(storage: Storage, width: int) -> list[str]:
    values = storage.values
    if storage.is_float:
        if values is not None and np.count_nonzero(values) < storage.size / 2:
            return [f"np.arange({{n}}) % {width} == 0", _NORMAL]
        return [_NORMAL, _UNIFORM, _LARGE]
    if "bool" in storage.dtype:
        return [f"{_UNIFORM} < 0.5"]
    if values is None or not storage.size:
        return [_ZEROS]
    return [_ZEROS, f"rng.randint({values.min()}, {int(values.max()) + 1}, {{n}}, 'int64')"]


def filled_in(op_call: OpCall) -> OpCall:
    """Replaces values that were lost in a crash. Positive floats and index 0 are valid for most ops."""
    blank = [storage for storage in op_call.storages if storage.values is None and not storage.recipe]
    return _with_recipes(op_call, {storage: _UNIFORM if storage.is_float else _ZEROS for storage in blank})


def _seeded(op_call: OpCall) -> Iterator[OpCall]:
    """Replaces the real values with generated ones: in all storages together, then in one at a time."""
    widths = {x.storage: max(1, x.shape[-1]) if x.shape else 1 for x in op_call.inputs}
    real = [storage for storage in op_call.storages if not storage.recipe]
    for chosen in ([real] if len(real) > 1 else []) + [[storage] for storage in real]:
        options = {storage: _recipes(storage, widths[storage]) for storage in chosen}
        for turn in range(max(map(len, options.values()))):
            picks = {storage: recipes[min(turn, len(recipes) - 1)] for storage, recipes in options.items()}
            yield _with_recipes(op_call, picks)


def _laid_out(x: Input, shape: tuple[int, ...], layout: _Layout, starts: tuple[int, ...]) -> Input:
    """A new input that holds the values of `x` from index `starts` on."""
    strides, offset, spare = layout
    size = view_end(shape, strides, offset) + spare
    values = None if x.storage.values is None else np.ones(size, x.storage.values.dtype)
    new = Input(replace(x.storage, size=size, values=values), shape, strides, offset)
    if values is not None:
        kept = tuple(slice(start, start + n) for start, n in zip(starts, shape, strict=True))
        np.copyto(new.view(), x.view()[kept])
    return new


def _similar_strides(x: Input, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Strides for a new shape, with the same order of axes as in `x`, and a gap wherever `x` has one."""
    strides, step, dense = [0] * len(shape), 1, 1
    for axis in sorted(range(len(shape)), key=lambda axis: (x.strides[axis], -axis)):
        if x.strides[axis]:
            step *= 2 if x.strides[axis] > dense and x.shape[axis] > 1 else 1
            strides[axis] = step
            step, dense = step * shape[axis], x.strides[axis] * x.shape[axis]
    return tuple(strides)


def _spare(x: Input) -> int:
    return x.storage.size - view_end(x.shape, x.strides, x.offset)


def _resized(op_call: OpCall, old: int, new: int, start: int) -> OpCall:
    """Every axis and size argument that was `old` becomes `new`, and keeps the values from `start` on."""

    def resize(x: Input) -> Input:
        if old not in x.shape:
            return x
        shape = tuple(new if n == old else n for n in x.shape)
        starts = tuple(start if n == old else 0 for n in x.shape)
        if op_call.is_aliased(x):
            return replace(x, shape=shape, offset=x.offset + int(np.dot(starts, x.strides)))
        return _laid_out(x, shape, (_similar_strides(x, shape), x.offset, min(_SPARE, _spare(x))), starts)

    def argument(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(argument, value))
        return new if type(value) is int and value == old > _LAST_AXIS else value

    nodes = tuple(replace(node, args=argument(node.args)) for node in op_call.nodes)
    return replace(op_call, inputs=tuple(map(resize, op_call.inputs)), nodes=nodes)


def _smaller(op_call: OpCall) -> Iterator[OpCall]:
    has_values = any(storage.values is not None for storage in op_call.storages)
    for old in sorted({n for x in op_call.inputs for n in x.shape if n > 1}, reverse=True):
        # A size limit in a kernel shows first at one more than a power of two.
        half, past_power_of_two = -(-old // 2), (1 << (old - 1).bit_length() - 1) + 1
        for new in sorted({n for n in (1, 2, 3, old // 8, half, past_power_of_two) if 0 < n < old}):
            if op_call.repeats > 1 and op_call.is_random:
                # A bug that occurs at random needs as many chances as before.
                if (repeats := op_call.repeats * old // new) <= _MOST_REPEATS:
                    yield replace(_resized(op_call, old, new, 0), repeats=repeats)
                continue
            yield _resized(op_call, old, new, 0)
            if has_values and new == half:
                yield _resized(op_call, old, new, old - new)


def _simpler_layouts(op_call: OpCall) -> Iterator[OpCall]:
    for number, x in enumerate(op_call.inputs):
        if op_call.is_aliased(x):
            continue
        dense, small_offset, spare = dense_strides(x.shape), min(1, x.offset), min(_SPARE, _spare(x))
        layouts = [(dense, 0, 0), (x.strides, 0, 0), (x.strides, small_offset, 0)]
        layouts += [(dense, small_offset, spare), (dense, x.offset, spare)]
        for layout in dict.fromkeys(layouts):
            if (layout[0] != dense, *layout[1:]) < (x.strides != dense, x.offset, _spare(x)):
                new = _laid_out(x, x.shape, layout, (0,) * len(x.shape))
                yield replace(op_call, inputs=(*op_call.inputs[:number], new, *op_call.inputs[number + 1 :]))


def _sparser(op_call: OpCall) -> Iterator[OpCall]:
    """For real values that must stay: zeroes one end until the rest fits in the script, then rounds them."""
    larger = {storage: _LARGE for storage in op_call.storages if storage.recipe == _NORMAL}
    for storage in op_call.storages:
        if (values := storage.values) is None:
            continue
        used = np.flatnonzero(values)
        options = []
        if storage.size > MOST_LITERALS and used.size and (span := used[-1] + 1 - used[0]) > MOST_LITERALS:
            indices, kept = np.arange(storage.size), max(MOST_LITERALS, -(-span // 2))
            ends = (indices < used[0] + kept, indices > used[-1] - kept)
            options = [np.where(end, values, 0) for end in ends]
        elif storage.is_float:
            with np.errstate(all="ignore"):
                small, wide = np.abs(values) < 1e3, values.astype(np.float64)
                rounded = [np.where(small, wide.round(n), values).astype(values.dtype) for n in (0, 2)]
            options = [option for option in rounded if not np.array_equal(option, values, equal_nan=True)]
        for option in options:
            sparse = _with_storages(op_call, {storage: replace(storage, values=option.astype(values.dtype))})
            yield sparse
            if larger:  # With fewer values left, the bug may need larger values in the other inputs.
                yield _with_recipes(sparse, larger)


PASSES = (_seeded, _smaller, _sparser, _simpler_layouts)
GRAPH_PASSES = (_seeded,)
"""A graph must keep its shapes, because they appear in its nodes' arguments."""
