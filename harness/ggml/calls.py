"""Turns a node into calls for the judge. Where ATen has the same op, its reference and tolerance are used."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from harness.ggml import attention, cache, functions, products, recurrences
from harness.ggml.node import Node, QuantisedTensor
from harness.numerics import A, Rounding
from harness.ops import Arguments, HostTensor, Key, NotChecked, Values
from harness.ops.references import REFERENCES, Picks, Reference, Tile, each_axis, parameters


@dataclass(frozen=True)
class NodeCall:
    """A call that computes a node's result, or only the part `result[index]`."""

    op: str
    """The ATen name, if the reference is ATen's."""
    reference: Reference
    args: Arguments
    index: tuple[Values, ...] | None = None
    shape: tuple[int, ...] | None = None
    """The shape in which the reference returns that part, if it differs from the part's own shape."""


_COPY = Reference(lambda x: x, cuts=each_axis, exact=True, elementwise=True)
_SHORTEST_BLOCK = 32


def _dequantising_error(r: Rounding, tile: Tile, key: Key) -> Values:
    """Allows one rounding, since a kernel may round a block's scale · level before it adds the offset."""
    y = tile.y(key)
    if "8-bit rows" in tile.whole.allowed:  # Half a step is the most, so a quarter of a step is typical.
        return np.broadcast_to(np.abs(y).max(-1, keepdims=True) / 127 / 4, y.shape)
    blocks = np.abs(y).reshape(-1, math.gcd(y.shape[-1], _SHORTEST_BLOCK))
    return A * np.repeat(blocks.max(-1), blocks.shape[-1]).reshape(y.shape)


_DEQUANTISED = Reference(lambda x: x, _dequantising_error)


def _repeated(x: HostTensor, shape: Sequence[int]) -> HostTensor:
    """Makes `x` broadcast to `shape`. ggml repeats any axis whose length divides the target's."""
    counts = [1 if own == 1 else length // own for own, length in zip(x.shape, shape, strict=True)]
    return x if max(counts) == 1 else x.holding(np.tile(x.raw, counts))


def _row_index(table: HostTensor, ids: HostTensor) -> tuple[Values, ...]:
    """The index of the rows that GET_ROWS reads, and that SET_ROWS writes."""
    if ids.raw.min() < 0 or ids.raw.max() >= table.shape[2]:
        raise NotChecked("invalid_call")
    outer, inner = np.ogrid[: table.shape[0], : table.shape[1]]
    return outer[..., None], inner[..., None], ids.raw[0][outer % ids.shape[1], inner % ids.shape[2]]


def _get_rows(node: Node, table: HostTensor, ids: HostTensor) -> Iterator[NodeCall]:
    rows = table[_row_index(table, ids)]
    is_quantised = isinstance(table, QuantisedTensor)
    yield NodeCall(
        "get_rows", _DEQUANTISED if is_quantised else _COPY, {"x": HostTensor(rows.values(), "fp32")}
    )


def _write(node: Node, op: str, x: HostTensor, index: tuple[Values, ...] | None = None) -> NodeCall:
    if node.result.is_quantised:
        return NodeCall(op, cache.QUANTISED_WRITE, {"x": x, "type_name": node.result.type}, index)
    return NodeCall(op, _COPY, {"x": x}, index)


def _set_rows(node: Node, x: HostTensor, ids: HostTensor) -> Iterator[NodeCall]:
    table = HostTensor(np.broadcast_to(0.0, node.result.shape), "fp32")
    yield _write(node, "set_rows", x, _row_index(table, ids))


def _copy(node: Node, x: HostTensor) -> Iterator[NodeCall]:
    yield _write(node, "copy", HostTensor(x.values().reshape(node.result.shape), x.dtype))


def _mul_mat(node: Node, weight: HostTensor, x: HostTensor) -> Iterator[NodeCall]:
    x, weight = products.in_groups(x, weight)
    args = {"left": x, "right": weight, "type": node.source(0).type}
    yield NodeCall("mul_mat", products.PRODUCT, args, shape=(*x.shape[:-1], weight.shape[-2]))


def _experts(ids: HostTensor, count: int) -> Values:
    if ids.raw.min() < 0 or ids.raw.max() >= count:
        raise NotChecked("invalid_call")
    return ids.raw[0, 0]


def _mul_mat_id(node: Node, experts: HostTensor, x: HostTensor, ids: HostTensor) -> Iterator[NodeCall]:
    """Yields one matmul for each expert, on the tokens that were routed to it."""
    chosen = _experts(ids, experts.shape[1])
    for expert in np.unique(chosen):
        tokens, slots = np.nonzero(chosen == expert)
        args = {"left": x[0, tokens, slots % x.shape[2]], "right": experts[0, expert]}
        index = (np.array(0), tokens, slots)
        yield NodeCall("mul_mat", products.PRODUCT, args | {"type": node.source(0).type}, index)


def _sorted(self: Values, descending: bool) -> Values:
    return np.argsort(-self if descending else self, -1, kind="stable")


_ARGSORT = Reference(_sorted, exact=True, picks=Picks(lambda args: (args["self"], 3), key=0, distinct=True))


def _l2_norm(x: Values, eps: float) -> Values:
    return x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), eps)


_Calls = Callable[..., Iterator[NodeCall]]
"""Takes a node and then its source tensors, and yields the calls that compute the node."""


def _single(reference: Reference, arguments: Callable[..., Arguments], op: str = "") -> _Calls:
    return lambda node, *inputs: iter([NodeCall(op or node.op.lower(), reference, arguments(node, *inputs))])


def _aten(op: str, arguments: Callable[..., Arguments]) -> _Calls:
    return _single(REFERENCES[op], arguments, op)


def _from_formula(formula: Callable[..., Any], layout: str = "", **traits: Any) -> _Calls:
    """Calls `formula` with a node's sources, and then its parameters, whose `struct` format is `layout`."""

    def arguments(node: Node, *inputs: HostTensor) -> Arguments:
        return dict(zip(parameters(formula), (*inputs, *node.unpack(layout)), strict=True))

    return _single(Reference(formula, **traits), arguments)


def _binary(op: str) -> _Calls:
    return _aten(op, lambda node, a, b: {"self": a, "other": _repeated(b, a.shape)})


def _along_rows(op: str) -> _Calls:
    return _aten(op, lambda node, x: {"self": x, "dim": -1, "keepdim": True})


def _norm(node: Node, x: HostTensor) -> Arguments:
    return {"input": x, "normalized_shape": x.shape[-1:], "weight": None, "eps": node.unpack("f")[0]}


def _clamped_swiglu(node: Node, *inputs: HostTensor) -> Arguments:
    alpha, limit = node.unpack("2i2f")[2:]
    return functions.function_arguments(node, *inputs) | {"alpha": alpha, "limit": limit}


def _repeat(node: Node, x: HostTensor) -> Arguments:
    return {"x": x.holding(np.broadcast_to(_repeated(x, node.result.shape).raw, node.result.shape))}


_OPS: dict[str, _Calls] = {
    **dict.fromkeys(("CPY", "CONT", "DUP"), _copy),
    "GET_ROWS": _get_rows,
    "SET_ROWS": _set_rows,
    "REPEAT": _single(_COPY, _repeat),
    "CONCAT": _from_formula(lambda a, b, dim: np.concatenate([a, b], 3 - dim), "i", exact=True),
    **{op.upper(): _binary(op) for op in ("add", "sub", "mul", "div")},
    "ADD_ID": _aten("add", lambda node, x, b, ids: {"self": x, "other": b[0, 0][_experts(ids, b.shape[2])]}),
    "SQR": _aten("mul", lambda node, x: {"self": x, "other": x}),
    "SQRT": _aten("sqrt", lambda node, x: {"self": x}),
    "SCALE": _from_formula(lambda x, factor, bias: x * factor + bias, "2f", elementwise=True),
    "CLAMP": _from_formula(lambda x, low, high: np.clip(x, low, high), "2f", exact=True, elementwise=True),
    "SUM_ROWS": _along_rows("sum"),
    "MEAN": _along_rows("mean"),
    "CUMSUM": _along_rows("cumsum"),
    "NORM": _aten("native_layer_norm", _norm),
    "RMS_NORM": _aten("_fused_rms_norm", _norm),
    "L2_NORM": _from_formula(_l2_norm, "f"),
    "MUL_MAT": _mul_mat,
    "MUL_MAT_ID": _mul_mat_id,
    "ARGSORT": _single(_ARGSORT, lambda node, x: {"self": x, "descending": node.unpack("i")[0]}, "argsort"),
    "ROPE": _single(attention.ROPE, attention.rope_arguments),
    "SOFT_MAX": _single(attention.SOFT_MAX, attention.soft_max_arguments),
    "FLASH_ATTN_EXT": _single(attention.FLASH_ATTN_EXT, attention.flash_arguments),
    **{op: _single(reference, functions.function_arguments) for op, reference in functions.FUNCTIONS.items()},
    "SWIGLU_OAI": _single(functions.SWIGLU_OAI, _clamped_swiglu),
    "RWKV_WKV6": _from_formula(recurrences.wkv6),
    "RWKV_WKV7": _from_formula(recurrences.wkv7),
    "GATED_DELTA_NET": _from_formula(recurrences.gated_delta_net),
    "SSM_CONV": _from_formula(recurrences.short_convolution),
}


def calls_of(node: Node, inputs: Sequence[HostTensor | None]) -> list[NodeCall]:
    """Returns the calls that compute a node. Raises `NotChecked` if the node has no reference.

    ggml widens every input to fp32, so an input's own type adds nothing to a tolerance.
    """
    writes_cache = node.op in ("SET_ROWS", "CPY") and node.result.type in cache.QUANTISED_TYPES
    if node.op not in _OPS or (node.result.is_quantised and not writes_cache):
        raise NotChecked("unknown_node")
    return list(_OPS[node.op](node, *(x and _as_fp32(x) for x in inputs)))


def _as_fp32(x: HostTensor) -> HostTensor:
    if x.dtype == "bf16":  # As a `QuantisedTensor`, it is converted only where it is read.
        return QuantisedTensor(x.raw.view(np.uint8), "fp32", type="BF16") if x.raw.dtype == np.uint16 else x
    return replace(x, dtype="fp32") if x.dtype == "fp16" else x
