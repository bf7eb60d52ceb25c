"""Other backends' arithmetic, emulated on the CPU."""

import math

import numpy as np
import torch
from planting import Replacing
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map


def _terms(a, b):
    return a.float().numpy()[:, :, None] * b.float().numpy()[None]


def serial_sums(a, b):
    return torch.from_numpy(np.add.accumulate(_terms(a, b), axis=1)[:, -1].copy()).to(a.dtype)


def split_sums(a, b):
    parts = zip(a.float().chunk(4, 1), b.float().chunk(4, 0), strict=True)
    return sum(x @ w for x, w in parts).to(a.dtype)


def truncated(values, dtype):
    """Rounds fp64 toward zero."""
    rounded = values.to(dtype)
    bits = rounded.view(torch.int32 if dtype == torch.float32 else torch.int16)
    return (bits - (rounded.double().abs() > values.abs()).to(bits.dtype)).view(dtype)


def tensor_cores(a, b):
    total = torch.zeros(len(a), b.shape[1])
    for x, w in zip(a.double().split(8, 1), b.double().split(8, 0), strict=True):
        total = truncated(total.double() + x @ w, torch.float32)
    return total.to(a.dtype)


def sums_in_16_bits(a, b):
    total = torch.zeros(len(a), b.shape[1], dtype=a.dtype)
    for index in range(a.shape[1]):
        total = (total.float() + a[:, index, None].float() * b[index].float()).to(a.dtype)
    return total


def _cut(x, bits):
    return (x.contiguous().view(torch.int32) & -(1 << bits)).view(torch.float32)


def tf32(a, b):
    return _cut(a, 13) @ _cut(b, 13) if a.dtype == torch.float32 else a @ b


def _normalized(x, eps):
    centred = x - x.mean(-1, keepdim=True)
    return centred / torch.sqrt((centred * centred).mean(-1, keepdim=True) + eps)


def layer_norm_in_steps(x, shape, weight, bias, eps):
    return _normalized(x, eps) * weight + bias, x[:, :1], x[:, :1]


def group_norm_in_steps(x, weight, bias, count, channels, size, groups, eps):
    return _normalized(x.reshape(count, groups, -1), eps).reshape(x.shape) * weight + bias, x[:, :1], x[:, :1]


def one_pass_layer_norm(x, shape, weight, bias, eps):
    wide = x.float()
    mean = wide.mean(-1, keepdim=True)
    scale = torch.rsqrt((wide * wide).mean(-1, keepdim=True) - mean * mean + eps) * weight.float()
    return (wide * scale + (bias.float() - mean * scale)).to(x.dtype), x[:, :1], x[:, :1]


def sigmoid_in_steps(x):
    return 1 / (1 + torch.exp(-x))


def _in_fp32(function):
    return lambda x: function(x.float()).to(x.dtype)


def _by_exp2(x):
    return torch.exp2(x * math.log2(math.e))


def _truncating(function):
    def op(a, b):
        if not a.is_floating_point():
            return function(a, b)
        other = b.double() if isinstance(b, torch.Tensor) else b
        return truncated(function(a.double(), other), torch.result_type(a, b))

    return op


class Flushing(TorchDispatchMode):
    """Subnormal inputs and results of arithmetic become zero."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        def flush(x):
            if isinstance(x, torch.Tensor) and x.is_floating_point():
                return torch.where(x.abs() < torch.finfo(x.dtype).tiny, torch.zeros_like(x), x)
            return x

        if func.is_view:
            return func(*args, **(kwargs or {}))
        return tree_map(flush, func(*tree_map(flush, args), **(kwargs or {})))


HONEST = {
    "serial sums": lambda: Replacing(mm=serial_sums),
    "split sums": lambda: Replacing(mm=split_sums),
    "composite ops": lambda: Replacing(
        native_layer_norm=layer_norm_in_steps,
        native_group_norm=group_norm_in_steps,
        sigmoid=sigmoid_in_steps,
        silu=lambda x: x * sigmoid_in_steps(x),
    ),
    "one-pass variance": lambda: Replacing(native_layer_norm=one_pass_layer_norm),
    "exp by exp2": lambda: Replacing(
        exp=_by_exp2,
        sigmoid=_in_fp32(lambda x: 1 / (1 + _by_exp2(-x))),
        tanh=_in_fp32(lambda x: 2 / (1 + _by_exp2(-2 * x)) - 1),
    ),
    "truncation": lambda: Replacing(add=_truncating(torch.add), mul=_truncating(torch.mul)),
}
