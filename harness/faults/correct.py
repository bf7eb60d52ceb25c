"""Correct variants: emulations, on the CPU, of how other devices round. They must pass the checks."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from harness.faults.base import Planter, replacing
from reference import Floats, Model

_LARGEST_EMULATED = 1 << 24
"""The most terms in an emulated matmul. Only the measurement of a device's ceilings uses more."""


def _summing(total: Callable[[Floats, Floats], Floats]) -> Planter:
    """`total` takes x as (inner, rows, 1) and w as (inner, 1, outputs)."""

    @replacing("mm")
    def mm(op: Any, x: Tensor, w: Tensor) -> Tensor:
        if len(x) * w.numel() > _LARGEST_EMULATED:
            return op(x, w)
        columns, rows = (np.ascontiguousarray(operand.float().numpy()) for operand in (x.t(), w))
        return torch.tensor(total(columns[:, :, None], rows[:, None])).to(x.dtype)

    return mm


@_summing
def serial_sums(x: Floats, w: Floats) -> Floats:
    return np.add.accumulate(x * w)[-1]


@_summing
def pairwise_sums(x: Floats, w: Floats) -> Floats:
    terms = x * w
    while len(terms) > 1:
        terms = np.concatenate([terms[:-1:2] + terms[1::2], terms[len(terms) // 2 * 2 :]])
    return terms[0]


@_summing
def split_sums(x: Floats, w: Floats) -> Floats:
    partial_sums = [np.add.accumulate(part)[-1] for part in np.array_split(x * w, min(4, len(x)))]
    return np.add.accumulate(partial_sums)[-1]


@_summing
def fused_multiply_add(x: Floats, w: Floats) -> Floats:
    total = np.zeros((x.shape[1], w.shape[2]), np.float32)
    for term in x.astype(np.float64) * w:
        np.add(total, term, out=total, casting="same_kind")
    return total


@_summing
def tensor_cores(x: Floats, w: Floats) -> Floats:
    """Eight exact products at a time are added to an fp32 sum, which is truncated."""
    total = np.zeros((x.shape[1], w.shape[2]))
    for block in np.add.reduceat(x.astype(np.float64) * w, np.arange(0, len(x), 8)):
        total = ((total + block).view(np.int64) & -(1 << 29)).view(np.float64)
    return total.astype(np.float32)


@replacing("add", "mul")
def truncation(op: Any, a: Any, b: Any) -> Tensor:
    """Rounds toward zero."""
    y = op(a, b)
    if not y.is_floating_point():
        return y
    exact = op(*(x.double() if isinstance(x, Tensor) else x for x in (a, b)))
    rounded = exact.to(y.dtype)
    bits = rounded.view(torch.int32 if y.dtype == torch.float32 else torch.int16)
    return (bits - (rounded.double().abs() > exact.abs()).to(bits.dtype)).view(y.dtype)


@replacing("native_layer_norm", "native_group_norm", "sigmoid", "silu")
def composite_ops(op: Any, x: Tensor, *args: Any) -> Any:
    """Every intermediate is rounded to the dtype."""
    name = op.overloadpacket.__name__
    if not args:
        gate = 1 / (1 + torch.exp(-x))
        return gate if name == "sigmoid" else x * gate
    weight, bias, groups = (*args[1:3], 1) if name == "native_layer_norm" else (*args[:2], args[-2])
    grouped, eps = x.reshape(len(x), groups, -1), args[-1]
    centred = grouped - grouped.mean(-1, keepdim=True)
    normalized = centred / torch.sqrt((centred * centred).mean(-1, keepdim=True) + eps)
    return normalized.reshape(x.shape) * weight + bias, x[:, :1], x[:, :1]


@replacing("native_layer_norm")
def one_pass_variance(op: Any, x: Tensor, shape: Any, weight: Tensor, bias: Tensor, eps: float) -> Any:
    wide = x.float()
    mean = wide.mean(-1, keepdim=True)
    scale = torch.rsqrt((wide * wide).mean(-1, keepdim=True) - mean * mean + eps) * weight.float()
    return (wide * scale + (bias.float() - mean * scale)).to(x.dtype), x[:, :1], x[:, :1]


@replacing("exp", "sigmoid", "tanh")
def exp_by_exp2(op: Any, x: Tensor) -> Tensor:
    def exp(values: Tensor) -> Tensor:
        return torch.exp2(values * math.log2(math.e))

    name, wide = op.overloadpacket.__name__, x.float()
    if name == "tanh":
        return (2 / (1 + exp(-2 * wide)) - 1).to(x.dtype)
    return (exp(wide) if name == "exp" else 1 / (1 + exp(-wide))).to(x.dtype)


@replacing()
def flushed_subnormals(op: Any, *args: Any, **kwargs: Any) -> Any:
    def flush(x: Any) -> Any:
        if isinstance(x, Tensor) and x.is_floating_point():
            return x.masked_fill(x.abs() < torch.finfo(x.dtype).tiny, 0)
        return x

    if op.is_view or op._schema.is_mutable:
        return op(*args, **kwargs)
    return tree_map(flush, op(*tree_map(flush, args), **kwargs))


@replacing("add", "sub", "rsub", "mul", "pow", "relu", "sigmoid", "silu", "tanh")
def fused_kernels(op: Any, *args: Any) -> Tensor:
    """An elementwise op reads the unrounded result of the one before it."""
    y = op(*args)
    if y.dtype not in (torch.float16, torch.bfloat16):
        return y
    unrounded = op(*(getattr(x, "unrounded", x).float() if isinstance(x, Tensor) else x for x in args))
    y = unrounded.to(y.dtype)
    y.unrounded = unrounded
    return y


@contextlib.contextmanager
def _with_threads(count: int, model: Model | None, site: str | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


one_thread = functools.partial(_with_threads, 1)
three_threads = functools.partial(_with_threads, 3)
