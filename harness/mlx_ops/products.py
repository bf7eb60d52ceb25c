"""MLX's matrix products: plain, quantised, and by expert. All use ATen's reference for a matmul."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from harness.mlx_ops.calls import Part, mapped
from harness.numerics import A, Rounding
from harness.ops import HostTensor, Key, NotChecked, Values
from harness.ops.references import REFERENCES, Reference, Tile
from reference.loading import dequantise_mlx

_PRODUCT = replace(REFERENCES["bmm"], prepare=None)
_MOST_WEIGHTS = 1 << 20
"""How many are dequantised at once."""
_GROUP_AND_BITS = {"affine": (64, 4), "mxfp4": (32, 4), "mxfp8": (32, 8), "nvfp4": (16, 4)}
"""MLX's defaults."""


def _product(left: HostTensor, right: HostTensor, bias: HostTensor | None = None, **factors: float) -> Part:
    if min(len(left.shape), len(right.shape)) > 2:  # ATen's operands have the same batch.
        batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        left, right = (x.holding(np.broadcast_to(x.raw, (*batch, *x.shape[-2:]))) for x in (left, right))
    return Part(_PRODUCT, {"left": left, "right": right, "bias": bias, **factors})


def _addmm(c: HostTensor, a: HostTensor, b: HostTensor, alpha: float = 1.0, beta: float = 1.0) -> Part:
    return _product(a, b, c, alpha=alpha, beta=beta)


@dataclass(frozen=True)
class _Quantised:
    tensors: tuple[HostTensor, HostTensor, HostTensor | None]
    """The packed weights, their scales and their biases."""
    group_size: int
    bits: int
    mode: str

    @staticmethod
    def of(
        tensors: Any, group_size: int | None, bits: int | None, mode: str, global_scale: Any
    ) -> "_Quantised":
        if mode not in _GROUP_AND_BITS or global_scale is not None:
            raise NotChecked("no_reference")
        usual = _GROUP_AND_BITS[mode]
        return _Quantised(tensors, group_size or usual[0], bits or usual[1], mode)

    def __getitem__(self, index: Any) -> "_Quantised":
        return replace(self, tensors=mapped(lambda x: x and x[index], self.tensors))

    def values(self) -> Values:
        weight, scales, biases = mapped(lambda x: x and x.values(), self.tensors)
        return np.asarray(
            dequantise_mlx(weight, scales, biases, self.group_size, self.bits, self.mode), float
        )

    def sizes(self, values: Values) -> Values:
        """The size of each weight's two terms: its scale times its level, and its bias."""
        biases = self.tensors[2]
        bias = np.repeat(biases.wide(), self.group_size, -1) if biases else 0.0
        return np.hypot(values - bias, bias)


def _dequantize(
    w: HostTensor,
    scales: HostTensor,
    biases: HostTensor | None = None,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str = "affine",
    global_scale: Any = None,
    dtype: Any = None,
) -> Part:
    """The CPU rounds the scale times the level to the scales' dtype, before it adds the bias."""
    weights = _Quantised.of((w, scales, biases), group_size, bits, mode, global_scale)
    values = weights.values()
    reference = Reference(lambda x: x, lambda r, tile, key: r.dtype.roundoff * weights.sizes(values))
    return Part(reference, {"x": HostTensor(values, scales.dtype if scales.format else "bf16")})


def _quantised_error(sizes: Values, r: Rounding, tile: Tile, key: Key) -> Values:
    """A kernel for one row sums the levels and the biases apart, in fp32. A GPU's kernel for many rows rounds
    each weight to the dtype, and may round the sum of each part of a row too."""
    assert _PRODUCT.error
    x, is_gpu = tile.args["left"], "fast-math" in tile.whole.allowed
    spread = np.sqrt(np.square(x) @ np.square(sizes))
    apart = r.product(x.shape[-1]) * spread + A * (np.abs(x) @ sizes)
    return _PRODUCT.error(r, tile, key) + apart + r.dtype.roundoff * spread * is_gpu


def _quantised_products(x: HostTensor, weights: _Quantised, transpose: bool) -> Iterator[Part]:
    """Yields the product with a few of the weight's rows at a time, if each row gives one output."""
    rows = weights.tensors[0].shape[-2]
    step = (
        max(1, _MOST_WEIGHTS * rows // (weights.tensors[1].size * weights.group_size)) if transpose else rows
    )
    for start in range(0, rows, step):
        span = slice(start, start + step)
        values = (some := weights[..., span, :]).values()
        right, sizes = (w.swapaxes(-1, -2) if transpose else w for w in (values, some.sizes(values)))
        reference = replace(
            _PRODUCT, error=functools.partial(_quantised_error, sizes), cuts=None, elements=None
        )
        args = {"left": x, "right": HostTensor(right, "fp32"), "bias": None}
        yield Part(reference, args, functools.partial(_at, np.s_[..., span] if transpose else ...))


def _at(index: Any, result: Values) -> Values:
    return result[index]


def _quantized_matmul(
    x: HostTensor,
    w: HostTensor,
    scales: HostTensor,
    biases: HostTensor | None = None,
    transpose: bool = True,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str = "affine",
) -> Iterator[Part]:
    return _quantised_products(x, _Quantised.of((w, scales, biases), group_size, bits, mode, None), transpose)


def _by_expert(
    a: HostTensor,
    experts: tuple[int, ...],
    indices: tuple[HostTensor | None, HostTensor | None],
    multiply: Callable[[HostTensor, tuple[Any, ...]], Iterator[Part]],
) -> Iterator[Part]:
    """Yields one product for each expert, on the matrices of `a` that were routed to it."""
    batches = (a.shape[:-2], experts)
    lefts, rights = np.broadcast_arrays(
        *(
            ids.raw if ids else np.arange(np.prod(x, dtype=int)).reshape(x)
            for ids, x in zip(indices, batches, strict=True)
        )
    )
    if any(ids.min() < 0 or ids.max() >= np.prod(x) for ids, x in zip((lefts, rights), batches, strict=True)):
        raise NotChecked("invalid_call")
    matrices = a.raw.reshape(-1, *a.shape[-2:])
    for expert in np.unique(rights):
        rows = matrices[lefts[chosen := rights == expert]].reshape(-1, a.shape[-1])
        for part in multiply(a.holding(rows), np.unravel_index(expert, experts) if experts else (...,)):
            yield part._replace(view=functools.partial(_routed_rows, chosen, part.view))


def _routed_rows(chosen: Values, view: Callable[[Values], Values], result: Values) -> Values:
    return view(result[chosen].reshape(-1, result.shape[-1]))


def _gather_mm(
    a: HostTensor,
    b: HostTensor,
    lhs_indices: HostTensor | None = None,
    rhs_indices: HostTensor | None = None,
    sorted_indices: bool = False,
) -> Iterator[Part]:
    return _by_expert(a, b.shape[:-2], (lhs_indices, rhs_indices), lambda x, at: iter([_product(x, b[at])]))


def _gather_qmm(
    x: HostTensor,
    w: HostTensor,
    scales: HostTensor,
    biases: HostTensor | None = None,
    lhs_indices: HostTensor | None = None,
    rhs_indices: HostTensor | None = None,
    transpose: bool = True,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str = "affine",
    global_scale: Any = None,
    sorted_indices: bool = False,
) -> Iterator[Part]:
    weights = _Quantised.of((w, scales, biases), group_size, bits, mode, global_scale)
    indices = (lhs_indices, rhs_indices)
    return _by_expert(x, w.shape[:-2], indices, lambda x, at: _quantised_products(x, weights[at], transpose))


def _conv1d(
    x: HostTensor, weight: HostTensor, stride: int = 1, padding: int = 0, dilation: int = 1, groups: int = 1
) -> Part:
    """MLX has the channels last."""
    args = {name: t.holding(t.raw.swapaxes(1, 2)) for name, t in (("input", x), ("weight", weight))}
    steps = {"stride": [stride], "padding": [padding], "dilation": [dilation], "output_padding": [0]}
    others = {"bias": None, "transposed": False, "groups": groups}
    return Part(REFERENCES["convolution"], args | steps | others, lambda y: y.swapaxes(1, 2))


OPS: dict[str, Callable[..., Any]] = {
    "matmul": _product,
    "addmm": _addmm,
    "dequantize": _dequantize,
    "quantized_matmul": _quantized_matmul,
    "gather_mm": _gather_mm,
    "gather_qmm": _gather_qmm,
    "conv1d": _conv1d,
}
