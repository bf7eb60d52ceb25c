"""Gives a call of an MLX op, or of a compiled function, to the judge."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from harness.mlx_ops import attention, functions, movement, products, reductions
from harness.mlx_ops.calls import MlxCall, MlxTensor, Part, mapped
from harness.numerics import Rounding, Shortcut
from harness.ops import HostTensor, Key, NotChecked, OpError, RecordedCall, Values
from harness.ops.calls import check_call, rounding_of, tolerance
from harness.ops.references import Reference, Tile

_OPS: dict[str, Callable[..., Any]] = {
    f"mx.{name}": parts
    for file in (attention, functions, movement, products, reductions)
    for name, parts in file.OPS.items()
}
"""Each takes the op's own arguments, and returns a `Part` or several."""
_FLAT_INDEX = re.compile(r"(?<=at flat index )\d+")
_DRAWS = 16
"""Of the roundings inside a compiled function. The largest of so many is rarely below a typical one."""


class Mismatch(NamedTuple):
    error: OpError
    result: MlxTensor | None = None
    element: int | None = None


def _allowed_on(device: str) -> frozenset[Shortcut]:
    """A GPU's rope uses fast sines, and its matrix units may round fp32 operands to TF32."""
    if device == "cpu":
        return frozenset()
    return frozenset(("fast-math",) if os.environ.get("MLX_ENABLE_TF32") == "0" else ("fast-math", "TF32"))


def _parts(call: MlxCall) -> Iterable[Part]:
    if call.op not in _OPS:
        raise NotChecked("unknown_distribution" if call.op.startswith("mx.random.") else "no_reference")
    if any("complex" in y.dtype for y in call.results):
        raise NotChecked("no_reference")
    parts = _OPS[call.op](*call.args, **call.kwargs)
    return [parts] if isinstance(parts, Part) else parts


def _recorded(op: str, part: Part, whole: HostTensor, device: str) -> RecordedCall:
    got = HostTensor(np.asarray(part.view(whole.raw)), whole.dtype, "result")
    allowed = _allowed_on(device)
    return RecordedCall(op, part.args, {0: got}, allowed, has_tf32="TF32" in allowed)


def _places(part: Part, result: HostTensor) -> Values:
    """The flat index in the result of each element of the part."""
    return np.ravel(part.view(np.arange(result.size).reshape(result.shape)))


def _first_mismatch(
    op: str, parts: Iterable[Part], results: Sequence[MlxTensor], device: str
) -> Mismatch | None:
    """Returns the first error, or else the first warning."""
    warning = None
    for part in parts:
        call = _recorded(op, part, result := results[part.result], device)
        for error in check_call(call, reference=part.reference):
            if error.is_backend_error:
                return _in_whole_result(error, part, result)
            if not (call.has_tf32 and part.reference.products and result.dtype == "fp32"):
                warning = warning or _in_whole_result(error, part, result)
    return warning


def _in_whole_result(error: OpError, part: Part, result: MlxTensor) -> Mismatch:
    """Restates the error of a part for the whole result."""
    if not (found := _FLAT_INDEX.search(error.detail)):
        return Mismatch(error, result)
    places = _places(part, result)
    element = int(places[int(found[0])])
    detail = _FLAT_INDEX.sub(str(element), error.detail)
    if places.size < result.size:
        detail = re.sub(r"^(?:At least )?([\d,]+) of [\d,]+", rf"At least \1 of {result.size:,}", detail)
    return Mismatch(replace(error, detail=detail), result, element)


def check_op(call: MlxCall, device: str) -> Mismatch | None:
    """Raises `NotChecked` if the op has no reference."""
    if not any(y.size for y in call.results):
        return None
    return _first_mismatch(call.op, _parts(call), call.results, device)


def check_fused(
    steps: Sequence[MlxCall], unfused: Sequence[MlxTensor], results: Sequence[MlxTensor], device: str
) -> Mismatch | None:
    """Checks a compiled function's `results`. Its `steps` were checked, and gave `unfused`."""
    if any(step.op.startswith("mx.random.") for step in steps):
        raise NotChecked("hidden_randomness")
    parts = [
        Part(_fused_reference(steps, y.source, device), {}, result=number)
        for number, (y, same) in enumerate(zip(results, unfused, strict=True))
        if not np.array_equal(y.raw, same.raw)
    ]
    if parts and any(step.op.startswith("mx.arg") for step in steps):  # Rounding may change a choice.
        raise NotChecked("unspecified")
    known = {y.source: y for y in unfused}
    parts = [part._replace(args={"given": known[results[part.result].source]}) for part in parts]
    return _first_mismatch("fused", parts, results, device)


def _fused_reference(steps: Sequence[MlxCall], name: str, device: str) -> Reference:
    """The steps in fp64. The error is how far the result moves when each step is off by its own tolerance."""
    exact, tolerances = _in_fp64(steps, device, {})

    def formula(given: Values) -> Values:
        return exact.get(name, given)

    def error(r: Rounding, tile: Tile, key: Key) -> Values:
        rng, largest = np.random.default_rng(0), np.zeros(tile.y(key).shape)
        for _ in range(_DRAWS if name in exact else 0):
            moves = {y: size * rng.choice([-1, 1], size.shape) for y, size in tolerances.items()}
            largest = np.fmax(largest, np.abs(_in_fp64(steps, device, moves)[0][name] - exact[name]))
        return largest

    return Reference(formula, error)


@np.errstate(all="ignore")
def _in_fp64(
    steps: Sequence[MlxCall], device: str, moves: dict[str, Values]
) -> tuple[dict[str, Values], dict[str, Values]]:
    """Returns each step's result plus its entry in `moves`. If there are none, also each step's tolerance."""
    values: dict[str, Values] = {}
    tolerances: dict[str, Values] = {}

    def exact(x: Any) -> Any:
        return HostTensor(values[x.source], x.dtype) if isinstance(x, MlxTensor) and x.source in values else x

    for step in steps:
        for part in _parts(replace(step, args=mapped(exact, step.args), kwargs=mapped(exact, step.kwargs))):
            result, reference = step.results[part.result], part.reference
            call = _recorded(step.op, part, result, device)
            call = reference.prepare(call) if reference.prepare else call
            tile, places, name = Tile(call, reference, [call.args]), _places(part, result), result.source
            y = values.setdefault(name, np.zeros(result.shape, float if result.format else result.raw.dtype))
            y.flat[places] = tile.y(0).ravel()
            if name in moves:
                y.flat[places] += moves[name].flat[places]
            elif result.format and not moves:
                r = replace(rounding_of(call, reference, result.format), thorough=True)
                r = r.taking("TF32") if call.has_tf32 and reference.products and result.dtype == "fp32" else r
                size = np.nan_to_num(np.broadcast_to(tolerance(r, tile, 0), tile.y(0).shape), posinf=0)
                tolerances.setdefault(name, np.zeros(result.shape)).flat[places] = size.ravel()
    return values, tolerances
