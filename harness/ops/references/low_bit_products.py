"""ATen's matmuls with 8-bit floats, and with weights in 8 or 4 bits. torchao's layers call these."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from harness import numerics
from harness.numerics import A, Rounding, thresholds
from harness.ops.grids import is_float8
from harness.ops.recorded import Arguments, HostTensor, Key, RecordedCall, Values
from harness.ops.references import errors
from harness.ops.references.base import Exemption, Reference, Step, Tile, each
from harness.ops.references.dequantised import (
    PRODUCT,
    floats,
    in_steps,
    known,
    per_element,
    product,
    rounded_to,
    with_error,
)
from harness.ops.verdicts import NotChecked

_FP8_SUM_ULP = 2.0**-13
"""Ada's and Hopper's tensor cores cut each product of 8-bit floats to this share of the largest addend."""
_FP8_SUM_TERMS = 128
"""After this many terms, a kernel moves the sum to fp32, unless it is given `use_fast_accum`."""
_FIRST_WIDE_FP8_SUMS = 10
"""From this compute capability (Blackwell), sums of 8-bit floats are as precise as those of fp16."""
_SCALE_BLOCK = 128
_FAST_ACCUMULATION = (
    "That is normal for use_fast_accum=True, with which this device keeps the whole sum in 14 bits."
)
_INT4_BLOCKS = {"AVX512": 64, "AVX2": 32}
"""The rows that these kernels pack together. Others pack 32, and always put neighbours in one byte."""


def _largest_sums(tile: Tile, change: Callable[[Values], Values] = np.asarray) -> Values:
    """The largest size that a running sum reaches, after `change` is applied to both operands."""

    def of_piece(piece: Arguments) -> Values:
        left, right = change(piece["left"].wide()), change(piece["right"].wide())
        return np.fmax(np.abs(left @ right), numerics.partial_products(left, right))

    return errors.cached(tile, change, lambda: sum(map(of_piece, tile.pieces)))


def _cut_sums_error(tile: Tile, key: Key, run: float) -> Values:
    """The error of cutting each term towards zero, in sums that start again after `run` terms.

    A term loses half an ulp of the running sum on average, so the losses cancel only as far as the signs do.
    """
    terms = tile.whole.args["left"].shape[-1]
    share = min(1, run / max(1, terms))
    size = errors.spread(tile, key) * math.sqrt(share) + _largest_sums(tile) * share
    losses = math.sqrt(terms) + _largest_sums(tile, np.sign)
    return _FP8_SUM_ULP / 2 * size * losses / numerics.OWN_ERROR_LIMIT


def _within_fast_accumulation(r: Rounding, tile: Tile, key: Key, got: Values) -> Values:
    """Cutting makes all results larger only if they are differences of much larger sums."""
    y = tile.y(key)
    limit = numerics.OWN_ERROR_LIMIT * numerics.stored(r, np.abs(y), _cut_sums_error(tile, key, math.inf))
    cancels = _largest_sums(tile) > np.abs(y) + numerics.OWN_ERROR_LIMIT * errors.spread(tile, key)
    return (np.abs(got - y) <= limit) & (cancels | (numerics.common_factor(got, y) <= 1))


def _truncated_adds(r: Rounding, tile: Tile, key: Key) -> Values:
    terms = tile.whole.args["left"].shape[-1]
    return A * terms / thresholds.TRUNCATING_ADDS * (errors.spread(tile, key) + np.abs(tile.y(key)))


def _fp8_product(call: RecordedCall) -> Reference:
    kind, _, version = call.processor.partition(" ")
    if kind == "cpu":
        return PRODUCT
    on_tensor_cores = with_error(PRODUCT, _truncated_adds)
    if kind == "cuda" and version and float(version) >= _FIRST_WIDE_FP8_SUMS:
        return on_tensor_cores
    fast = Exemption(_within_fast_accumulation, "cheaper_arithmetic", _FAST_ACCUMULATION)
    return replace(
        with_error(on_tensor_cores, lambda r, tile, key: _cut_sums_error(tile, key, _FP8_SUM_TERMS)),
        exemptions=[fast] if call.args["use_fast_accum"] else [],
        bias=_FP8_SUM_ULP * _FP8_SUM_TERMS / 2,
    )


def _scaled(x: HostTensor, scale: HostTensor) -> Values:
    """There is one scale for the matrix, for each row or column, or for each block."""
    if scale.dtype != "fp32" or not is_float8(x.dtype):  # MX formats keep their scales in another order.
        raise NotChecked("no_reference")
    scales = scale.raw.reshape(1, 1) if scale.size == 1 else scale.raw
    if scales.ndim != 2:
        raise NotChecked("no_reference")
    for axis, length in enumerate(x.shape):
        if scales.shape[axis] not in (1, length):
            scales = per_element(scales, _SCALE_BLOCK, length, axis)
    return x.raw * scales


def _scaled_mm(call: RecordedCall) -> Iterator[Step]:
    args, y = call.args, call.results[0]
    scales = args["scale_a"], args["scale_b"]
    if "recipe_a" in args:  # Recipes 0 and 1 are a scale for the tensor, and for each row.
        if {*args["recipe_a"], *args["recipe_b"]} - {0, 1} or args["contraction_dim"]:
            raise NotChecked("no_reference")
        scales = scales[0][0], scales[1][0]
    if y and is_float8(y.dtype) and args.get("scale_result") and (args["scale_result"].raw != 1).any():
        raise NotChecked("unspecified")  # Backends multiply by it, divide by it or ignore it.
    left, right = map(_scaled, (args["self"], args["mat2"]), scales)
    yield product(floats(left), right, args["bias"], y, _fp8_product(call))


def _scaled_grouped_mm(call: RecordedCall) -> Iterator[Step]:
    """Each expert has a matrix, and a batch of rows or the rows up to its entry in `offs`."""
    args, y = call.args, call.results[0]
    if not y or len(args["mat2"].shape) != 3 or len(args["scale_b"].shape) != 2:
        raise NotChecked("no_reference")
    ends = args["offs"] and [0, *args["offs"].raw.tolist()]
    for number in range(args["mat2"].shape[0]):
        rows = slice(*ends[number : number + 2]) if ends else number
        left = _scaled(args["self"][rows], args["scale_a"][rows][:, None])
        right = _scaled(args["mat2"][number], args["scale_b"][number][None])
        step = product(floats(left), right, None, replace(y[rows], source=""), _fp8_product(call))
        yield step._replace(name=f"group {number}")


def _int8_weight_mm(call: RecordedCall) -> Iterator[Step]:
    x, weight = call.args["self"], call.args["mat2"].raw * call.args["scales"].values()[:, None].astype("f4")
    yield product(x, weight.T, None, call.results[0], rounded_to(x.format))


def _int4_codes(packed: Values, processor: str) -> Values:
    """Undoes the CPU's packing, which stores a block of rows column by column. Returns one row an output."""
    capability = processor.partition(" ")[2]
    block, columns, parts = _INT4_BLOCKS.get(capability, 32), packed.shape[1] * 2, []
    for start in range(0, len(packed), block):
        pairs = packed[start : start + block].reshape(columns, -1)
        in_halves = capability in _INT4_BLOCKS and start + block <= len(packed)
        parts.append(np.stack([pairs & 15, pairs >> 4], 1 if in_halves else 2).reshape(columns, -1).T)
    return np.concatenate(parts)


def _int4_packing(call: RecordedCall) -> Iterator[Step]:
    y = call.results[0]
    assert y
    yield known(call.args["self"].raw, HostTensor(_int4_codes(y.raw, call.processor), "uint8"))


def _int4_weight_mm(call: RecordedCall) -> Iterator[Step]:
    x, table = call.args["self"], call.args["qScaleAndZeros"].wide()
    codes = _int4_codes(call.args["mat2"].raw, call.processor).T
    groups = codes.reshape(len(table), call.args["qGroupSize"], -1)
    weight = np.empty(groups.shape, np.float32)
    for number, (scale, zero) in enumerate(table.swapaxes(1, 2)):
        weight[number] = (groups[number] - 8.0) * scale + zero
    yield product(x, weight.reshape(codes.shape), None, call.results[0])


_FP8 = "torch.randn({}).to(torch.float8_e4m3fn)"
_PACKED = "aten._convert_weight_to_int4pack_for_cpu(ids(16, 80, 64).int(), 1)"

REFERENCES = {
    **each(
        "_scaled_mm _scaled_mm_v2",
        in_steps(
            _scaled_mm,
            f"torch._scaled_mm({_FP8.format('16, 64')}, {_FP8.format('32, 64')}.T, *torch.rand(2), "
            "out_dtype=torch.float32)",
            1e-5,
        ),
    ),
    "_scaled_grouped_mm": Reference(steps=_scaled_grouped_mm),
    "_weight_int8pack_mm": in_steps(
        _int8_weight_mm,
        "torch._weight_int8pack_mm(torch.randn(5, 64), ids(127, 32, 64).char(), torch.rand(32))",
        1e-5,
    ),
    "_convert_weight_to_int4pack_for_cpu": in_steps(_int4_packing, _PACKED),
    "_weight_int4pack_mm_for_cpu": in_steps(
        _int4_weight_mm,
        f"aten._weight_int4pack_mm_for_cpu(torch.randn(5, 64), {_PACKED}, 32, torch.rand(2, 80, 2))",
        1e-5,
    ),
}
