"""RWKV-7 folders as mlx-lm's converter writes them, and imitations of Metal's arithmetic."""

import contextlib
from dataclasses import asdict
from unittest import mock

import mlx.core as mx
from helpers import arrays, from_arrays, small
from mlx_lm.models import rwkv7
from mlx_lm.utils import quantize_model, save_config, save_model

import reference
from harness.backends.mlx import rwkv


def converted(folder, model, dtype="fp16", bits=None, group_size=64, mode="affine", **settings):
    """Returns the conversion, as the reference reads it."""
    module, _ = rwkv.load(model, dtype)
    config = asdict(module.args) | settings
    if bits:
        module, config = quantize_model(module, config, group_size, bits, mode)
    save_model(folder, module)
    save_config(config, folder / "config.json")
    return reference.load(folder)


@contextlib.contextmanager
def like_metal():
    """The recurrence is fp32 within a call, and a quantised weight is restored in the dtype, step by step."""
    recurrence = rwkv7.Rwkv7TimeMixing._wkv7

    def wide(self, r, w, k, v, a, b, state):
        inputs = [x if x is None else x.astype(mx.float32) for x in (r, w, k, v, a, b, state)]
        return tuple(x.astype(r.dtype) for x in recurrence(self, *inputs))

    def restored(weight, scales, biases=None, *, group_size, bits, mode):
        ones = mx.ones(scales.shape)
        levels = dequantize(weight, ones, 0 * ones, group_size=group_size, bits=bits).astype(scales.dtype)
        return (levels.reshape(*scales.shape, -1) * scales[..., None] + biases[..., None]).flatten(-2)

    def product(x, weight, *, transpose, **packing):
        return x @ restored(weight, **packing).T

    dequantize = mx.dequantize
    with (
        mock.patch.object(rwkv7.Rwkv7TimeMixing, "_wkv7", wide),
        mock.patch.multiple(mx, quantized_matmul=product, dequantize=restored),
    ):
        yield


@contextlib.contextmanager
def spoiled(module, change, only_from=1):
    """Applies `change` to the module's output, in calls of at least `only_from` tokens."""
    call = type(module).__call__

    def wrong(self, x):
        y = call(self, x)
        return change(y).astype(y.dtype) if self is module and x.shape[1] >= only_from else y

    with mock.patch.object(type(module), "__call__", wrong):
        yield


@contextlib.contextmanager
def spoiled_recurrence(change, only_from=1):
    """`change` takes and returns the decay, the key and the state."""
    recurrence = rwkv7.Rwkv7TimeMixing._wkv7

    def wrong(self, r, w, k, v, a, b, state):
        if r.shape[1] >= only_from:
            w, k, state = change(w, k, state)
        return recurrence(self, r, w, k, v, a, b, state)

    with mock.patch.object(rwkv7.Rwkv7TimeMixing, "_wkv7", wrong):
        yield


def long_memory(w0, a0=-12):
    """One block that forgets slowly, and whose output comes mostly from its state."""
    weights = arrays(small("7", layers=1, head=32))
    for name, factor in {"w2": 0.01, "r_k": 0, "output.weight": 8}.items():
        weights[f"blocks.0.att.{name}"] *= factor
    weights["blocks.0.att.w0"][:], weights["blocks.0.att.a0"][:] = w0, a0
    return from_arrays(weights)
