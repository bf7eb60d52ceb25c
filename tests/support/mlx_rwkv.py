"""RWKV-7 folders as mlx-lm's converter writes them, and imitations of Metal's arithmetic."""

import contextlib
from dataclasses import asdict
from unittest import mock

import mlx.core as mx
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
