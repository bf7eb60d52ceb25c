"""The ops of bitsandbytes."""

import math
from collections.abc import Iterator

import numpy as np

from harness.core import BF16, FP16
from harness.numerics import A, round_to
from harness.ops.grids import NEAR_TIE, Rounded, cells_of, give_or_take
from harness.ops.recorded import HostTensor, RecordedCall, Values
from harness.ops.references import errors
from harness.ops.references.base import Reference, Step
from harness.ops.references.dequantised import (
    floats,
    in_steps,
    known,
    per_element,
    product,
    rounded_to,
    with_error,
)
from harness.ops.verdicts import NotChecked

_NF4 = """-1 -.6961928010 -.5250730515 -.3949174881 -.2844413817 -.1847734302 -.0910500363 0 .0795802996
    .1609302014 .2461123019 .3379152417 .4407098293 .5626170039 .7229568362 1"""
_FP4 = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3]) / 12
_TABLES = {"nf4": np.array(_NF4.split(), np.float32), "fp4": np.concatenate([_FP4, -_FP4]).astype(np.float32)}
"""What each 4-bit code stands for, as a share of its block's largest size."""
_NESTED_BLOCK = 256
"""With double quantisation, this many scales share a scale."""
_LARGEST_CODE = 127
_CONSTANT_ERROR = 6.200124e-05 * _LARGEST_CODE**2 - 1
"""The kernels multiply by that number for 1/127², which is 6.2000124e-05. Both count as right."""
_WRITTEN_DIGITS = 1e-6
"""The kernels' sources give the borders between 4-bit codes to six or seven digits."""
_LOOKUP_STEP = 2 / 65535
"""The CPU's kernel finds an 8-bit code in a table that has 65,536 entries from -1 to 1."""
_AVX512_ROWS = 32
"""The rows that are packed together for a CPU with AVX512-BF16."""


def _result(call: RecordedCall) -> HostTensor | None:
    return call.results.get("out") or call.results[0]


def _nibbles(packed: HostTensor, count: int) -> Values:
    """The bytes may be stored as any dtype. The high half of each comes first."""
    pairs = np.ascontiguousarray(packed.raw).reshape(-1).view(np.uint8)
    return np.stack([pairs >> 4, pairs & 15], -1).reshape(-1)[:count]


def _decoded(table: Values, codes: Values, scales: Values, block: int) -> Values:
    values = table.astype(np.float32)[codes.reshape(-1)]
    values *= per_element(scales.reshape(-1).astype(np.float32), block, codes.size)
    return values.reshape(codes.shape)


def _weight(packed: HostTensor, shape: list[int], table: Values, scales: Values, block: int) -> Values:
    return _decoded(table, _nibbles(packed, math.prod(shape)), scales, block).reshape(shape)


def _dequantize_4bit(call: RecordedCall) -> Iterator[Step]:
    args, y = call.args, _result(call)
    table, scales = _TABLES[args["quant_type"]], args["absmax"].values()
    yield known(_weight(args["A"], args["shape"], table, scales, args["blocksize"]), y)


def _dequantize_blockwise(call: RecordedCall) -> Iterator[Step]:
    table, codes, scales = (call.args[name].values() for name in ("code", "A", "absmax"))
    yield known(_decoded(table, codes, scales, call.args["blocksize"]), _result(call))


def _quantize(call: RecordedCall) -> Iterator[Step]:
    """Each value must get the nearest code. The message gives the value that the code stands for."""
    args, (packed, absmax) = call.args, call.results.values()
    assert packed
    x, block = args["A"].values().reshape(-1).astype(np.float32, copy=False), args["blocksize"]
    largest = np.maximum.reduceat(np.abs(x), np.arange(0, x.size, block)) if x.size else x
    if not np.isfinite(largest).all():
        raise NotChecked("unspecified")
    yield known(largest, absmax, "the scales")
    if "code" in args:
        slack = _LOOKUP_STEP / 2 * call.processor.startswith("cpu") + NEAR_TIE
        table, codes = args["code"].values(), packed.raw.reshape(-1)
    else:
        table, codes, slack = _TABLES[args["quant_type"]], _nibbles(packed, x.size), _WRITTEN_DIGITS
    low, high = (edges.astype(np.float32) for edges in cells_of(table, np.arange(len(table))))
    low, high = (np.clip(edges, -2, 2) for edges in (low - slack, high + slack))
    values, low, high = (_decoded(entries, codes, largest, block) for entries in (table, low, high))
    yield known(x, Rounded(values, "quint8", low=low, high=high), "the codes")


def _gemm_4bit(call: RecordedCall) -> Iterator[Step]:
    args, x = call.args, call.args["A"]
    scales = args["absmax"].values()
    if args["absmax_8bit"]:
        scales = _decoded(args["absmax_code"].values(), args["absmax_8bit"].raw, scales, _NESTED_BLOCK)
        scales = scales + args["absmax_offset"].values()
    weight = _weight(args["B"], args["shapeB"], _TABLES[args["quant_type"]], scales, args["blocksize"])
    yield product(x, weight.T, args["bias"], call.results[0], rounded_to(x.format))


def _gemv_4bit(call: RecordedCall) -> Iterator[Step]:
    args, x, dtype = call.args, call.args["A"], call.args["A"].format
    table, scales, (rows, columns) = args["code"].values(), args["absmax"].values(), args["shapeB"]
    codes = _nibbles(args["B"], rows * columns)
    if scales.ndim == 2 and call.processor.startswith("cpu"):  # Repacked for AVX512-BF16.
        # The low halves of 32 bytes hold two columns of 16 rows, and the high halves those of the next 16.
        codes = codes.reshape(rows // _AVX512_ROWS, columns // 2, _AVX512_ROWS // 2, 2, 2)[..., ::-1]
        codes, scales, dtype = codes.transpose(0, 4, 2, 1, 3), scales.T, BF16
    weight = _decoded(table, codes.reshape(rows, columns), scales, args["blocksize"])
    yield product(x, weight.T, None, _result(call), rounded_to(dtype))


def _int8_codes(x: Values, largest: Values, codes: HostTensor | None, name: str, roundoff: float = A) -> Step:
    assert codes
    step = largest / _LARGEST_CODE
    got = give_or_take(
        HostTensor(codes.raw.reshape(x.shape) * step, "qint8"), step / 2 + 4 * roundoff * np.abs(x)
    )
    return known(x, got, name)


def _int8_quant(call: RecordedCall) -> Iterator[Step]:
    """Values from the threshold up are left out, and so are the codes of their whole columns."""
    given, threshold, results = call.args["A"], call.args["threshold"], list(call.results.values())
    x = given.wide().reshape(-1, given.shape[-1])
    if not np.isfinite(x).all():
        raise NotChecked("unspecified")
    assert given.format
    outliers = (np.abs(x) >= round_to(given.format, np.array([threshold]))) & (threshold > 0)
    x, is_double = np.where(outliers, 0, x), len(results) == 5
    if threshold > 0:
        yield known(np.flatnonzero(outliers.any(0)), results[-1], "the columns with outliers")
    largest = np.abs(x).max(1)
    yield known(largest, results[1 + is_double], "the rows' scales")
    yield _int8_codes(np.where(outliers.any(0), 0, x), largest[:, None], results[0], "the rows' codes")
    if is_double:  # These codes are computed in the input's dtype.
        yield known(largest := np.abs(x).max(0), results[3], "the columns' scales")
        yield _int8_codes(x, largest, results[1], "the columns' codes", given.format.roundoff)


def _int8_rows(codes: HostTensor, largest: HostTensor) -> Values:
    scales = (largest.wide() / _LARGEST_CODE).astype(np.float32)
    return codes.raw * scales.reshape(*codes.shape[:-1], 1)


def _int8_dequant(call: RecordedCall) -> Iterator[Step]:
    yield known(_int8_rows(call.args["A"], call.args["stats"]), call.results[0])


def _int8_matmul(call: RecordedCall) -> Iterator[Step]:
    """Some kernels add in fp32, which is not exact beyond 2^24."""
    y = _result(call)
    assert y
    left, right = (call.args[name].raw.astype(np.float32) for name in "AB")
    yield product(floats(left), right.T, None, HostTensor(y.raw.astype(np.float64), "fp32", y.source))


def _as_rows(y: HostTensor | None) -> HostTensor | None:
    return y and y.holding(y.raw.reshape(-1, y.shape[-1]))


def _int8_product(call: RecordedCall, x: Values, weight: Values) -> Step:
    """The GPU's kernel gives fp16, whatever dtype is asked for."""
    y = _as_rows(call.results[0])
    reference = with_error(
        rounded_to(y.format if y else None, rounded_to(None if call.processor.startswith("cpu") else FP16)),
        lambda r, tile, key: _CONSTANT_ERROR / 2 * (np.abs(tile.y(key)) + errors.spread(tile, key)),
    )
    return product(floats(x.reshape(-1, x.shape[-1])), weight.T, call.args["bias"], y, reference)


def _int8_scaled_mm(call: RecordedCall) -> Iterator[Step]:
    args = call.args
    x, weight = _int8_rows(args["A"], args["row_stats"]), _int8_rows(args["B"], args["col_stats"])
    yield _int8_product(call, x, weight)


def _int8_mixed_scaled_mm(call: RecordedCall) -> Iterator[Step]:
    args, columns = call.args, call.args["outlier_cols"]
    x = _int8_rows(args["CA"], args["SCA"])
    if columns and columns.size:
        outliers = args["A"].values()[:, columns.raw]
        yield known(outliers, call.results[1], "the columns with outliers")
        x[:, columns.raw] += outliers
    yield _int8_product(call, x, _int8_rows(args["CB"], args["SCB"]))


def _int8_mm_dequant(call: RecordedCall) -> Iterator[Step]:
    args, y = call.args, _as_rows(call.results[0])
    assert y
    scales = np.outer(args["row_stats"].wide(), args["col_stats"].wide()) / _LARGEST_CODE**2
    scaled = args["A"].raw.reshape(scales.shape) * scales
    exact = scaled + (args["bias"].wide() if args["bias"] else 0)
    slack = (4 * A + _CONSTANT_ERROR) * np.abs(scaled)
    if not call.processor.startswith("cpu"):
        slack += FP16.roundoff * (np.abs(scaled) + np.abs(exact)) + 2 * FP16.underflow
    yield known(exact, give_or_take(y, slack))


_4BIT = "bnb.quantize_4bit(torch.randn(24, 128), quant_type='nf4')"
_8BIT = "bnb.quantize_blockwise(torch.randn(1000), blocksize=256)"
_INT8 = "ids(127, 5, 64).char(), ids(127, 24, 64).char()"
_STATS = "torch.rand(5), torch.rand(24)"
_OPS = "torch.ops.bitsandbytes"

REFERENCES = {
    f"bitsandbytes.{name}": reference
    for name, reference in {
        "quantize_4bit": in_steps(_quantize, _4BIT),
        "quantize_blockwise": in_steps(_quantize, _8BIT),
        "dequantize_4bit": in_steps(_dequantize_4bit, f"bnb.dequantize_4bit(*{_4BIT})", 1e-5),
        "dequantize_blockwise": in_steps(_dequantize_blockwise, f"bnb.dequantize_blockwise(*{_8BIT})", 1e-5),
        "gemm_4bit": in_steps(
            _gemm_4bit,
            f"{_OPS}.gemm_4bit(torch.randn(5, 64), ids(256, 256).byte(), [8, 64], torch.rand(8), 64, 'fp4')",
            1e-5,
        ),
        "gemv_4bit": in_steps(
            _gemv_4bit,
            f"(lambda w, state: bnb.gemv_4bit(torch.randn(1, 128), w, state=state))(*{_4BIT})",
            1e-5,
        ),
        "int8_vectorwise_quant": in_steps(
            _int8_quant, "bnb.int8_vectorwise_quant(torch.randn(5, 64).half(), 2.5)"
        ),
        "int8_double_quant": Reference(steps=_int8_quant),
        "int8_vectorwise_dequant": in_steps(
            _int8_dequant, "bnb.int8_vectorwise_dequant(ids(127, 5, 64).char(), torch.rand(5))", 1e-5
        ),
        "int8_linear_matmul": in_steps(_int8_matmul, f"bnb.int8_linear_matmul({_INT8})"),
        "int8_mm_dequant": in_steps(
            _int8_mm_dequant, f"{_OPS}.int8_mm_dequant(ids(9999, 5, 24).int(), {_STATS}, torch.float32)"
        ),
        "int8_scaled_mm": in_steps(
            _int8_scaled_mm, f"{_OPS}.int8_scaled_mm({_INT8}, {_STATS}, None, torch.float32)"
        ),
        "int8_mixed_scaled_mm": in_steps(
            _int8_mixed_scaled_mm,
            f"{_OPS}.int8_mixed_scaled_mm(torch.randn(5, 64), {_INT8}, {_STATS}, torch.tensor([3, 9]))",
        ),
    }.items()
}
