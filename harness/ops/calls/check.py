"""Whether a recorded call was right."""

import contextlib
import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from harness.core import counted
from harness.ops.calls import values
from harness.ops.calls.draws import DrawPool
from harness.ops.calls.identities import check_identities
from harness.ops.calls.indices import check_indices
from harness.ops.calls.non_finite import new_non_finite, unexplained_nan
from harness.ops.calls.tiles import Parts, tiles, tiles_at_once
from harness.ops.calls.unspecified import require_specified
from harness.ops.measured import Measured
from harness.ops.recorded import HostTensor, Key, RecordedCall, Untouched, Values, host_tensors
from harness.ops.references import Reference, Tile, reference_for
from harness.ops.verdicts import NOT_BACKEND_ERRORS, NotChecked, OpError, ScriptCheck
from reference import in_threads, one_blas_thread

_WORTH_THREADS = 1 << 31
"""In multiplications. BLAS's threads spin after their work, which delays torch's threads by milliseconds."""
_FEW_ELEMENTS = 1 << 14
_BY_VALUE = ("nonzero", "masked_select", "index", "_unique2", "unique_dim", "unique_consecutive")
_INDEXING = ("embedding", "index_select", "index", "gather", "nll_loss_forward", "_embedding_bag")


def check_call(
    call: RecordedCall, draws: DrawPool | None = None, reference: Reference | None = None
) -> list[OpError]:
    """What is wrong with the results, then with other memory. Errors of the backend come before warnings.

    `draws` holds the earlier random draws on this device. `reference` is for an op that has no name of its
    own. Raises `NotChecked` if there is no reference for the results, and nothing else is wrong.
    """
    with np.errstate(all="ignore"):
        errors = [error for memory in call.untouched if (error := _changed(memory))][:1]
        try:
            reference = reference or reference_for(call)
            with one_blas_thread() if reference.products and _is_short(call) else contextlib.nullcontext():
                errors[:0] = _check_results(call, draws, reference)
        except NotChecked:
            if not (errors := [*unexplained_nan(call), *errors]):
                raise
    return sorted(errors, key=lambda error: error.code in NOT_BACKEND_ERRORS)


def _is_short(call: RecordedCall) -> bool:
    """For a matmul, the sizes of its three tensors multiply to the square of its multiplications."""
    sizes = sorted(x.size for x in host_tensors([call.args, dict(call.results)]))
    return math.prod(sizes[-3:]) < _WORTH_THREADS**2


def _check_results(call: RecordedCall, draws: DrawPool | None, reference: Reference) -> list[OpError]:
    for key, dtype in call.dtypes.items():
        if key in reference.ignored and "int" in dtype:  # Seeds and workspaces.
            continue
        if (y := call.results.get(key)) and y.dtype != dtype and not _may_differ(call, key, y, dtype):
            return [_wrong_dtype(call, key, y, dtype)]
    if call.random:
        return [error] if (error := (draws or DrawPool()).check(call)) else []

    call = reference.prepare(call) if reference.prepare else call
    warning = None
    try:
        for error in _errors(call, reference):
            if _is_the_backends(error):
                require_specified(call)
                return [error]
            warning = warning or error
    except IndexError:
        if call.op not in _INDEXING:
            raise
        return [
            OpError(
                "bad_call_accepted",
                "It returned a result for an out-of-range index, where the CPU raises an error.",
            )
        ]
    return [warning] if warning else []


def _wrong_dtype(call: RecordedCall, key: Key, y: HostTensor, dtype: str) -> OpError:
    name = dtype.replace("fp", "float").replace("bf", "bfloat")
    check = ScriptCheck(f"np.array({y.source}.dtype == torch.{name})", (1,))
    return OpError(
        "wrong_shape", values.sentence(call, key, f"the dtype is {y.dtype} (expected {dtype})."), check
    )


def _selected_dtype(call: RecordedCall, exact: Values) -> str:
    """For an op that selects by value, such as `nonzero`. The meta device cannot run those."""
    floats = [x.dtype for x in host_tensors(call.args) if x.format]
    return floats[0] if floats and exact.dtype.kind in "fc" else str(exact.dtype)


def _may_differ(call: RecordedCall, key: Key, y: HostTensor, dtype: str) -> bool:
    """Some backends save statistics in the input's 16 bits, and others in fp32. They also differ where a norm
    mixes the two."""
    pair = {y.dtype, dtype}
    is_mixed = "norm" in call.op and pair <= {x.dtype for x in host_tensors(call.args)}
    return (key != 0 or is_mixed) and pair in ({"fp32", "fp16"}, {"fp32", "bf16"})


def _errors(call: RecordedCall, reference: Reference) -> Iterator[OpError]:
    mask = call.args.get("output_mask") or ()
    keys = [key for key in call.results if not (isinstance(key, int) and key < len(mask) and not mask[key])]
    last = max((key for key in keys if isinstance(key, int)), default=0)
    waiting = deque(tiles(call, reference, keys))
    if len(waiting) > 1 and reference.formula:
        # Replays stay in this thread: torch has threads of its own, and in others it would start more.
        with contextlib.suppress(NotChecked):
            yield from _errors_in_threads(call, waiting, last)
            return
    while waiting:  # A tile keeps its fp64 values.
        yield from _tile_errors(*waiting.popleft(), last)


def _errors_in_threads(call: RecordedCall, tiled: Sequence[tuple[Tile, Parts]], last: int) -> list[OpError]:
    """Up to the first error of the backend. Raises `NotChecked` if a tile needs a replay."""

    def check(tile_and_parts: tuple[Tile, Parts]) -> tuple[list[OpError], Measured]:
        (tile, parts), errors = tile_and_parts, []
        whole = replace(call, replay=None, measured=Measured(call.measured.tokens, axis=call.measured.axis))
        for error in _tile_errors(Tile(whole, tile.reference, tile.pieces, tile.widens), parts, last):
            errors.append(error)
            if _is_the_backends(error):
                break
        return errors, whole.measured

    checked = in_threads(check, tiled, tiles_at_once(tiled), lambda done: any(map(_is_the_backends, done[0])))
    for _, measured in checked:
        call.measured.add(measured)
    return [error for errors, _ in checked for error in errors]


def _is_the_backends(error: OpError) -> bool:
    return error.code not in NOT_BACKEND_ERRORS


def _tile_errors(tile: Tile, parts: Parts, last: int) -> Iterator[OpError]:
    call, reference = tile.whole, tile.reference
    for key, part in parts.items():
        if key in reference.ignored or (exact := tile.exact.get(key)) is None:
            continue
        if error := values.check_shape(call, key, part, exact):
            yield error
        elif not part.got or not exact.size:
            continue
        elif call.op in _BY_VALUE and part.got.dtype != (dtype := _selected_dtype(call, exact)):
            yield _wrong_dtype(call, key, part.got, dtype)
        elif reference.picks and key == last and (key or call.op.startswith("arg")):
            yield from check_indices(tile, key, part)
        elif error := values.check_values(tile, key, part) or new_non_finite(tile, key, part.got):
            yield error
    yield from check_identities(tile, parts)


def _changed(memory: Untouched) -> OpError | None:
    before, after = memory.before.raw, memory.after.raw
    if before.shape != after.shape:
        return None  # Torch resized it, as it does with an `out` tensor that is too small.
    if before.size < _FEW_ELEMENTS and before.tobytes() == after.tobytes():
        return None
    bits = f"u{before.itemsize}"
    if before.dtype.kind != "c" and np.array_equal(before.view(bits), after.view(bits)):
        return None  # Comparing the bits is several times faster in fp16.
    before, after = memory.before.values(), memory.after.values()
    changed = (before != after) & ((before == before) | (after == after))
    if memory.written is not None:
        changed &= ~memory.written
    if not changed.any():
        return None
    if memory.start is None:
        return OpError("stray_write", "It changed an input that it should only read.")
    count, first = counted(int(changed.sum()), "element"), int(np.ravel(changed).argmax())
    where = (
        "of an input that it should only read" if memory.is_input else "next to a tensor, or between its rows"
    )
    expected = memory.before[np.unravel_index(first, changed.shape)].wide()
    observed = f"host({memory.after.source}).ravel()[{memory.start + first}].real"
    return OpError(
        "stray_write", f"It changed {count} {where}.", ScriptCheck(observed, (expected.real.item(),))
    )
