"""Small quantised tensors and layers, and faults beneath their kernels."""

import contextlib

import torch
from torch import nn

from harness.faults.base import Intercepting


@contextlib.contextmanager
def engine(name):
    before, torch.backends.quantized.engine = torch.backends.quantized.engine, name
    try:
        yield
    finally:
        torch.backends.quantized.engine = before


def activations(*shape):
    return torch.quantize_per_tensor(torch.normal(0.0, 2.0, shape), 0.043, 61, torch.quint8)


def weights(*shape, per_channel=False):
    """Their codes are below 64, so no pair of products can saturate."""
    w = torch.randn(shape).clamp(-3.5, 3.5)
    if not per_channel:
        return torch.quantize_per_tensor(w, 0.07, 0, torch.qint8)
    scales = 0.06 + 0.02 * torch.rand(shape[0])
    return torch.quantize_per_channel(w, scales, torch.zeros(shape[0], dtype=torch.long), 0, torch.qint8)


def packed(per_channel=False):
    return torch.ops.quantized.linear_prepack(weights(37, 70, per_channel=per_channel), torch.randn(37))


def two_layers(make=nn.Linear):
    return nn.Sequential(make(128, 64), nn.ReLU(), make(64, 32)).eval()


def with_argument(op, place, change):
    """The kernel gets `change(argument)`."""

    def call(func, *args, **kwargs):
        return func(*args[:place], change(args[place]), *args[place + 1 :], **kwargs)

    return Intercepting(call, op)


def with_result(op, change):
    return Intercepting(lambda func, *args, **kwargs: change(func(*args, **kwargs)), op)


def swapped_nibbles(packed):
    return packed << 4 | packed >> 4


def recoded(x, change=lambda codes: codes, scale=1.0, zero_point=0):
    """A quantised tensor with other codes, another scale or another zero point."""
    codes = change(x.int_repr().int()).to(x.int_repr().dtype)
    return torch._make_per_tensor_quantized_tensor(codes, x.q_scale() * scale, x.q_zero_point() + zero_point)


def stale_tail(y):
    y[..., -3:] = y[..., -6:-3]
    return y
