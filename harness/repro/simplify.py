"""Simpler versions of a case, the boldest first. Whether one still fails is not asked here."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from harness.ops import Input, OpCall, Storage, dense_strides
from harness.repro.script import MOST_LITERALS

_SPARE = 3
"""Elements kept after a view, for a stray write to land in."""
_MOST_REPEATS = 20_000
_NORMAL, _LOUD = "rng.randn({n})", "rng.randn({n}) * 100"
_AXES = 3
"""An integer argument up to this is taken for an axis, and never for a size."""


def _swapped(op_call: OpCall, new: dict[Storage, Storage]) -> OpCall:
    inputs = (replace(each, memory=new.get(each.memory, each.memory)) for each in op_call.inputs)
    return replace(op_call, inputs=tuple(inputs))


def _recipes(memory: Storage, width: int) -> list[str]:
    if memory.is_float:
        if memory.values is not None and np.count_nonzero(memory.values) < memory.size / 2:
            return [f"np.arange({{n}}) % {width} == 0", _NORMAL]
        return [_NORMAL, "rng.rand({n})", _LOUD]
    if "bool" in memory.dtype:
        return ["rng.rand({n}) < 0.5"]
    if memory.values is None or not memory.size:
        return ["np.zeros({n})"]
    return [
        "np.zeros({n})",
        f"rng.randint({memory.values.min()}, {int(memory.values.max()) + 1}, {{n}}, 'int64')",
    ]


def filled_in(op_call: OpCall) -> OpCall:
    """For a call whose values were lost with its process. Positive numbers and index 0 suit most ops."""
    blank = [each for each in op_call.memories if each.values is None and not each.recipe]
    return _swapped(
        op_call,
        {each: replace(each, recipe="rng.rand({n})" if each.is_float else "np.zeros({n})") for each in blank},
    )


def seeded(op_call: OpCall) -> Iterator[OpCall]:
    widths = {each.memory: max(1, each.shape[-1]) if each.shape else 1 for each in op_call.inputs}
    real = [memory for memory in op_call.memories if not memory.recipe]
    for chosen in ([real] if len(real) > 1 else []) + [[memory] for memory in real]:
        options = {memory: _recipes(memory, widths[memory]) for memory in chosen}
        for turn in range(max(map(len, options.values()))):
            picks = {memory: recipes[min(turn, len(recipes) - 1)] for memory, recipes in options.items()}
            yield _swapped(
                op_call, {each: replace(each, values=None, recipe=pick) for each, pick in picks.items()}
            )


def _laid_out(
    each: Input,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    offset: int,
    spare: int,
    starts: tuple[int, ...],
) -> Input:
    memory = replace(each.memory, size=Input.end_of(shape, strides, offset) + spare)
    if each.memory.values is None:
        return Input(memory, shape, strides, offset)
    new = Input(
        replace(memory, values=np.ones(memory.size, each.memory.values.dtype)), shape, strides, offset
    )
    np.copyto(
        new.view(),
        each.view()[tuple(slice(start, start + n) for start, n in zip(starts, shape, strict=True))],
    )
    return new


def _like(each: Input, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Strides for a new shape, in the same order, and with a gap wherever there was one."""
    strides, step, expected = [0] * len(shape), 1, 1
    for axis in sorted(range(len(shape)), key=lambda axis: (each.strides[axis], -axis)):
        if each.strides[axis]:
            step *= 2 if each.strides[axis] > expected and each.shape[axis] > 1 else 1
            strides[axis] = step
            step, expected = step * shape[axis], each.strides[axis] * each.shape[axis]
    return tuple(strides)


def _spare(each: Input) -> int:
    return min(_SPARE, each.memory.size - Input.end_of(each.shape, each.strides, each.offset))


def _is_aliased(op_call: OpCall, each: Input) -> bool:
    return sum(other.memory is each.memory for other in op_call.inputs) > 1


def _resized(op_call: OpCall, old: int, new: int, start: int) -> OpCall:
    """Every axis and size argument that was `old` becomes `new`, and keeps the values from `start` on."""

    def resize(each: Input) -> Input:
        shape = tuple(new if n == old else n for n in each.shape)
        starts = tuple(start if n == old else 0 for n in each.shape)
        if _is_aliased(op_call, each):
            return replace(each, shape=shape, offset=each.offset + int(np.dot(starts, each.strides)))
        return (
            _laid_out(each, shape, _like(each, shape), each.offset, _spare(each), starts)
            if old in each.shape
            else each
        )

    def argument(value: Any) -> Any:
        if isinstance(value, list):
            return [argument(each) for each in value]
        return new if type(value) is int and value == old > _AXES else value

    nodes = tuple(replace(node, args=argument(node.args)) for node in op_call.nodes)
    return replace(op_call, inputs=tuple(map(resize, op_call.inputs)), nodes=nodes)


def smaller(op_call: OpCall) -> Iterator[OpCall]:
    """A graph keeps its shapes, which its nodes spell out."""
    if op_call.returned is not None:
        return
    has_values = any(memory.values is not None for memory in op_call.memories)
    for old in sorted({n for each in op_call.inputs for n in each.shape if n > 1}, reverse=True):
        # One past a power of two is where a size limit shows.
        sizes = (1, 2, 3, old // 8, -(-old // 2), (1 << (old - 1).bit_length() - 1) + 1)
        for new in sorted({each for each in sizes if 0 < each < old}):
            if op_call.repeats > 1 and op_call.draws:
                # A fault of chance needs as many chances as before.
                if (repeats := op_call.repeats * old // new) <= _MOST_REPEATS:
                    yield replace(_resized(op_call, old, new, 0), repeats=repeats)
                continue
            yield _resized(op_call, old, new, 0)
            if has_values and new == -(-old // 2):
                yield _resized(op_call, old, new, old - new)


def plainer(op_call: OpCall) -> Iterator[OpCall]:
    for number, each in enumerate(op_call.inputs):
        if _is_aliased(op_call, each):
            continue
        dense, spare = dense_strides(each.shape), _spare(each)
        now = (
            each.strides,
            each.offset,
            each.memory.size - Input.end_of(each.shape, each.strides, each.offset),
        )
        layouts = [
            (dense, 0, 0),
            (each.strides, 0, 0),
            (each.strides, min(1, each.offset), 0),
            (dense, min(1, each.offset), spare),
            (dense, each.offset, spare),
        ]
        for layout in dict.fromkeys(layouts):
            if layout != now and (layout[0] == dense, -layout[1], -layout[2]) > (
                now[0] == dense,
                -now[1],
                -now[2],
            ):
                new = _laid_out(each, each.shape, *layout, (0,) * len(each.shape))
                yield replace(op_call, inputs=(*op_call.inputs[:number], new, *op_call.inputs[number + 1 :]))


def sparser(op_call: OpCall) -> Iterator[OpCall]:
    """Values that cannot be seeded: zeroes one end of them, until the rest can be written out, and rounds."""
    louder = {each: replace(each, recipe=_LOUD) for each in op_call.memories if each.recipe == _NORMAL}
    for memory in op_call.memories:
        if (values := memory.values) is None:
            continue
        used = np.flatnonzero(values)
        options = []
        if memory.size > MOST_LITERALS and used.size and (span := used[-1] + 1 - used[0]) > MOST_LITERALS:
            places = np.arange(memory.size)
            kept = max(MOST_LITERALS, -(-span // 2))
            options += [
                np.where(places < used[0] + kept, values, 0),
                np.where(places > used[-1] - kept, values, 0),
            ]
        elif memory.is_float:
            with np.errstate(all="ignore"):
                rounded = [
                    np.where(np.abs(values) < 1e3, values.astype(np.float64).round(digits), values)
                    for digits in (0, 2)
                ]
            options += [
                each
                for each in rounded
                if not np.array_equal(each.astype(values.dtype), values, equal_nan=True)
            ]
        for option in options:
            sparse = {memory: replace(memory, values=option.astype(values.dtype))}
            yield _swapped(op_call, sparse)
            if louder:  # With fewer values left, the fault may need the other inputs larger.
                yield _swapped(op_call, sparse | louder)


PASSES = (seeded, smaller, sparser, plainer)
