"""Splits a large call into tiles, so that checking it needs little memory beyond the call's own tensors."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import psutil

from harness.ops.recorded import Arguments, HostTensor, Key, RecordedCall, host_tensors
from harness.ops.references import Cut, Reference, Tile
from harness.ops.verdicts import NotChecked

TILE_ELEMENTS = 1 << 22
"""The most elements in all of a tile's tensors together."""
_BYTES_PER_OPERAND, _BYTES_PER_RESULT = 32, 80
"""The most memory that checking needs for each element of an operand, and of a result."""
_BYTES_AT_ONCE = 1 << 29
"""The most memory for all the tiles that threads check at the same time."""
_CACHED_ELEMENTS = 1 << 18
"""The tile size for a matrix that is multiplied by only a few rows. In fp64, it still fits in the cache."""
_TILE_PER_INPUT = 8
"""Each tile of that matrix widens all the rows again. So a tile is at least this many times their size."""
_CACHED_RESULTS = 1 << 17
"""The most elements of one result in a tile. The judge's ten passes over more would need fresh memory."""


@dataclass(frozen=True)
class Part:
    """The part of a result that one tile computes."""

    got: HostTensor | None
    whole: HostTensor | None
    start: tuple[int, ...] = ()
    stored: HostTensor | None = None
    """For a result that was rounded to a grid: its values. `got` then holds what they were rounded from."""

    def flat_index(self, element: int) -> int:
        """Converts a flat index in this part to a flat index in the whole result."""
        if not self.start or not self.got or not self.whole:
            return element
        index = np.add(np.unravel_index(element, self.got.shape), self.start)
        return int(np.ravel_multi_index(tuple(index), self.whole.shape))


Parts = dict[Key, Part]


def tiles_at_once(tiled: Sequence[tuple[Tile, Parts]]) -> int:
    most = max(_bytes_needed(_size(tile.pieces[0], tile.reference), _results(parts)) for tile, parts in tiled)
    return max(1, _BYTES_AT_ONCE // max(1, most))


def _bytes_needed(operands: int, results: int) -> int:
    return _BYTES_PER_OPERAND * operands + _BYTES_PER_RESULT * results


def _results(parts: Parts) -> int:
    return sum(part.got.size for part in parts.values() if part.got)


def _stay_in_cache(parts: Parts) -> bool:
    return all(part.got.size <= _CACHED_RESULTS for part in parts.values() if part.got)


def tiles(call: RecordedCall, reference: Reference, keys: Sequence[Key]) -> Iterator[tuple[Tile, Parts]]:
    """Yields tiles that together cover the results in `keys`, each with its parts of those results."""
    parts = {key: Part(call.results[key], call.results[key]) for key in keys}
    size, results = _size(call.args, reference), _results(parts)
    # Where both matrices are large, the sum is long. Cutting the sum then widens each of them only once.
    weight_tile = _weight_tile(call.args) if reference.matmul and results * 16 < size else 0
    has_weight = 0 < weight_tile <= TILE_ELEMENTS
    limit = weight_tile if has_weight and not call.measured.axes else TILE_ELEMENTS
    if (size + results <= limit and _stay_in_cache(parts)) or not reference.cuts:
        yield _tile(call, reference, [call.args], results), parts
        return
    # Results that are cut in the same ways are computed together.
    groups: dict[tuple[object, ...], Parts] = {}
    for key, part in parts.items():
        if key not in reference.ignored:
            ways = tuple(cut[key] is None if key in cut else None for cut in reference.cuts(call.args))
            groups.setdefault(ways, {})[key] = part
    for group in groups.values():
        args = call.args
        if mask := args.get("output_mask"):
            args = args | {"output_mask": [key in group for key in range(len(mask))]}
        yield from _split(call, reference, args, group, limit, has_weight)


def _weight_tile(args: Arguments) -> int:
    """The tile size for a matmul that is cut only along its batch and its larger matrix."""
    smaller = min(math.prod(args[name].shape[-2:]) for name in ("left", "right"))
    return max(_CACHED_ELEMENTS, _TILE_PER_INPUT * smaller)


def _tile(call: RecordedCall, reference: Reference, pieces: list[Arguments], results: int) -> Tile:
    operands = _size(pieces[0], reference)
    size, needed = operands + results, _bytes_needed(operands, results)
    if size > TILE_ELEMENTS and not reference.exact and needed > psutil.virtual_memory().available:
        raise NotChecked("out_of_memory")  # Otherwise the system might kill the program.
    return Tile(call, reference, pieces, widens=size <= TILE_ELEMENTS or not reference.exact)


def _size(args: Arguments, reference: Reference) -> int:
    return sum(
        x.size for name, value in args.items() if name not in reference.lookups for x in host_tensors(value)
    )


def _length(x: object, axis: int | None) -> int:
    """The length of `x` along `axis`. It is 1 if `x` is broadcast along that axis, or is not cut."""
    return (
        x.shape[axis]
        if isinstance(x, HostTensor) and axis is not None and -len(x.shape) <= axis < len(x.shape)
        else 1
    )


def _best_cut(cuts: Sequence[Cut], tensors: dict[Key, object], total: int) -> tuple[Cut, int] | None:
    """The cut that splits the most elements, and its length. None if it splits under a quarter of them."""

    def shrunk(cut: Cut) -> int:
        return sum(
            x.size for key, x in tensors.items() if isinstance(x, HostTensor) and _length(x, cut.get(key)) > 1
        )

    cut = max(cuts, key=shrunk, default=None)
    if cut is None or shrunk(cut) * 4 < total:
        return None
    return cut, max(_length(x, cut.get(key)) for key, x in tensors.items())


def _sliced(x: object, axis: int | None, span: slice) -> object:
    if _length(x, axis) == 1:
        return x
    assert isinstance(x, HostTensor)
    assert axis is not None
    return x[(slice(None),) * (axis % len(x.shape)) + (span,)]


def _halves(length: int) -> tuple[slice, slice]:
    return slice(0, length // 2), slice(length // 2, length)


def _split(
    call: RecordedCall, reference: Reference, args: Arguments, parts: Parts, limit: int, has_weight: bool
) -> Iterator[tuple[Tile, Parts]]:
    assert reference.cuts
    key, results = next(iter(parts)), _results(parts)
    total, cuts = _size(args, reference) + results, [cut for cut in reference.cuts(args) if key in cut]
    summed = [cut for cut in cuts if cut[key] is None]
    tensors: dict[Key, object] = {name: x for name, x in args.items() if name not in reference.lookups}
    tensors |= {key: part.got for key, part in parts.items()}
    # A small result is better computed as a sum of pieces, unless a large weight can be cut instead.
    prefers_sum = not has_weight and results * 4 < limit and _best_cut(summed, tensors, total)
    best = None
    if not (_stay_in_cache(parts) and (total <= limit or prefers_sum)):
        best = _best_cut([cut for cut in cuts if cut[key] is not None], tensors, total)
    if best is None:
        yield _tile(call, reference, list(_pieces(reference, args, summed)), results), parts
        return
    cut, length = best
    for span in _halves(length):
        half = {name: _sliced(x, cut.get(name), span) for name, x in args.items()}
        halves = {key: _part(part, cut[key], span) for key, part in parts.items()}
        yield from _split(call, reference, half, halves, limit, has_weight)


def _part(part: Part, axis: int | None, span: slice) -> Part:
    if _length(part.got, axis) == 1:
        return part
    assert part.got
    assert axis is not None
    start = list(part.start or (0,) * len(part.got.shape))
    start[axis] += span.start
    return Part(part.got[(slice(None),) * (axis % len(start)) + (span,)], part.whole, tuple(start))


def _pieces(reference: Reference, args: Arguments, cuts: Sequence[Cut]) -> Iterator[Arguments]:
    size = _size(args, reference)
    if size <= TILE_ELEMENTS or not (best := _best_cut(cuts, dict(args.items()), size)):
        yield args
        return
    cut, length = best
    for span in _halves(length):
        half = {name: _sliced(x, cut.get(name), span) for name, x in args.items()}
        if span.start and "bias" in half:  # The bias is added only once.
            half["bias"] = None
        yield from _pieces(reference, half, cuts)
