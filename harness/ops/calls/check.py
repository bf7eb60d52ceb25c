"""Decides whether a recorded call was right."""

import contextlib
import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from harness.core import counted
from harness.ops.calls.draws import DrawPool
from harness.ops.calls.identities import check_identities
from harness.ops.calls.non_finite import unexplained_nan
from harness.ops.calls.results import check_result, is_backend_error, wrong_dtype
from harness.ops.calls.tiles import Parts, tiles, tiles_at_once
from harness.ops.grids import with_cells
from harness.ops.measured import Measured
from harness.ops.recorded import GRIDS, Key, RecordedCall, Untouched, host_tensors
from harness.ops.references import Reference, Step, Tile, reference_for
from harness.ops.verdicts import NotChecked, OpError, ScriptCheck
from reference import in_threads, one_blas_thread

_THREADED_MATMUL = 1 << 31
"""Matmuls with fewer multiplications use one BLAS thread: idle ones spin, delaying torch by milliseconds."""
_FEW_ELEMENTS = 1 << 14
_Outcome = OpError | NotChecked


def check_call(
    call: RecordedCall, draws: DrawPool | None = None, reference: Reference | None = None
) -> list[OpError]:
    """Returns the errors in a call's results, and then in other memory. Errors come before warnings.

    `draws` holds the earlier random draws on this device. `reference` replaces the one that is found by the
    op's name. Raises `NotChecked` if there is no reference for the results, and nothing else is wrong.
    """
    with np.errstate(all="ignore"):
        errors = [error for memory in call.untouched if (error := _check_untouched(memory))][:1]
        reference = reference or reference_for(call)
        try:
            with one_blas_thread() if reference.products and _is_small(call) else contextlib.nullcontext():
                errors[:0] = _check_results(call, draws, reference)
        except NotChecked as why:
            errors[:0] = [] if why.reason == "unspecified" else unexplained_nan(call, reference)
            if not errors:
                raise
    return sorted(errors, key=lambda error: not is_backend_error(error))


def _is_small(call: RecordedCall) -> bool:
    """Whether a matmul is too small for threads. Its three tensors' sizes multiply to (multiplications)²."""
    sizes = sorted(x.size for x in host_tensors([call.args, dict(call.results)]))
    return math.prod(sizes[-3:]) < _THREADED_MATMUL**2


def _check_results(call: RecordedCall, draws: DrawPool | None, reference: Reference) -> list[OpError]:
    for key, dtype in call.dtypes.items():
        if key in reference.ignored and "int" in dtype:  # Seeds and workspaces.
            continue
        y = call.results.get(key)
        if y and y.dtype != dtype and not _dtype_may_differ(call, reference, key, {y.dtype, dtype}):
            return [wrong_dtype(call, key, y, dtype)]
    if call.random:
        return [error] if (error := (draws or DrawPool()).check(call)) else []

    if reference.steps:
        return _check_steps(call, reference.steps(call))
    call = reference.prepare(call) if reference.prepare else call
    if any(y and y.dtype in GRIDS for y in call.results.values()):
        call = replace(call, results={key: y and with_cells(y) for key, y in call.results.items()})
    warning, not_checked = None, None
    try:
        for outcome in _outcomes(call, reference):
            if isinstance(outcome, NotChecked):  # Another result may still be wrong.
                not_checked = outcome
            elif is_backend_error(outcome):
                return [outcome]
            else:
                warning = warning or outcome
    except IndexError:
        if not reference.checks_indices:
            raise
        detail = "It returned a result for an out-of-range index, where the CPU raises an error."
        return [OpError("bad_call_accepted", detail)]
    if not_checked:
        raise not_checked
    return [warning] if warning else []


def _check_steps(call: RecordedCall, steps: Iterable[Step]) -> list[OpError]:
    warnings = []
    for reference, args, got, name in steps:
        step = replace(
            call, args=args, results={0: got}, dtypes={}, untouched=(), replay=None, pointwise=False
        )
        for error in check_call(step, None, reference):
            named = replace(error, detail=f"In {name}: {error.detail}") if name else error
            if error.is_backend_error:
                return [named]
            warnings.append(named)
    return warnings[:1]


def _dtype_may_differ(call: RecordedCall, reference: Reference, key: Key, pair: set[str]) -> bool:
    """Whether both dtypes are allowed. Some backends save statistics in 16 bits, and others in fp32."""
    is_mixed = reference.mixes_dtypes and pair <= {x.dtype for x in host_tensors(call.args)}
    return (key != 0 or is_mixed) and pair in ({"fp32", "fp16"}, {"fp32", "bf16"})


def _outcomes(call: RecordedCall, reference: Reference) -> Iterator[_Outcome]:
    mask = call.args.get("output_mask") or ()
    keys = [key for key in call.results if not (isinstance(key, int) and key < len(mask) and not mask[key])]
    waiting = deque(tiles(call, reference, keys))
    if len(waiting) > 1 and reference.formula:
        # Replays stay in this thread: torch has threads of its own, and in others it would start more.
        with contextlib.suppress(NotChecked):
            yield from _outcomes_in_threads(call, waiting)
            return
    while waiting:  # Each tile is dropped once it is checked, to free its fp64 values.
        yield from _tile_outcomes(*waiting.popleft())


def _outcomes_in_threads(call: RecordedCall, tiled: Sequence[tuple[Tile, Parts]]) -> list[_Outcome]:
    """Checks tiles in threads, up to the first backend error. Raises `NotChecked` if one needs a replay."""

    def check(tile_and_parts: tuple[Tile, Parts]) -> tuple[list[_Outcome], Measured]:
        (tile, parts), outcomes = tile_and_parts, []
        whole = replace(call, replay=None, measured=Measured(call.measured.tokens, axes=call.measured.axes))
        for outcome in _tile_outcomes(Tile(whole, tile.reference, tile.pieces, tile.widens), parts):
            outcomes.append(outcome)
            if is_backend_error(outcome):
                break
        return outcomes, whole.measured

    checked = in_threads(check, tiled, tiles_at_once(tiled), lambda done: any(map(is_backend_error, done[0])))
    for _, measured in checked:
        call.measured.add(measured)
    return [outcome for outcomes, _ in checked for outcome in outcomes]


def _tile_outcomes(tile: Tile, parts: Parts) -> Iterator[_Outcome]:
    for key, part in parts.items():
        if key not in tile.reference.ignored and (outcome := check_result(tile, key, part)):
            yield outcome
    if tile.reference.identities:
        yield from check_identities(tile, parts)


def _check_untouched(memory: Untouched) -> OpError | None:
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
