"""Reads torch's quantised tensors and packed weights, and says which tensor subclasses are seen through."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.ops import NotChecked, Quantised, Values
from harness.saved_calls import dtype_name

_CODES = {
    "quint8": (torch.uint8, 0, 255),
    "qint8": (torch.int8, -128, 127),
    "qint32": (torch.int32, -(2**31), 2**31 - 1),
    "quint4x2": (torch.uint8, 0, 15),
}
"""For each quantised dtype, the dtype that holds its codes, and the lowest and the highest code."""
_CONVOLUTION_SETTINGS = ("stride", "padding", "dilation", "output_padding", "groups", "transpose")


@functools.cache
def is_seen_through(cls: type) -> bool:
    """Whether the subclass only turns each op into ops on plain tensors, which are checked in its place."""
    from_torchao = any(base.__module__.startswith("torchao.") for base in cls.__mro__)
    return from_torchao and cls.__torch_dispatch__ is not Tensor.__torch_dispatch__  # type: ignore[attr-defined]


def read_quantised(x: Tensor, source: str) -> Quantised:
    """Copies the codes from memory, so that none of the kernels for quantised tensors is trusted."""
    if (dtype := dtype_name(x.dtype)) not in _CODES or not x.is_cpu:
        raise NotChecked("tensor_type")
    held_as, lowest, highest = _CODES[dtype]
    memory = torch.empty(0, dtype=held_as, device="cpu").set_(x.untyped_storage())
    if dtype != "quint4x2":
        codes = np.array(memory.as_strided(x.shape, x.stride(), x.storage_offset()).clone().numpy())
    elif x.is_contiguous() and not x.storage_offset() and x.dim() and x.shape[-1] % 2 == 0:
        pairs = memory[: x.numel() // 2].clone().numpy()
        codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(x.shape)
    else:
        raise NotChecked("tensor_type")
    shape = [1] * x.dim()
    if x.qscheme() == torch.per_tensor_affine:
        given: Any = x.q_scale(), x.q_zero_point()
    else:
        shape[x.q_per_channel_axis()] = -1
        given = x.q_per_channel_scales().tolist(), x.q_per_channel_zero_points().tolist()
    scale, zero_point = (np.array(values, np.float64).reshape(shape) for values in given)
    raw: Values = np.array(codes, np.float64 if dtype == "qint32" else np.float32)
    raw -= zero_point.astype(raw.dtype)
    raw *= scale.astype(raw.dtype)
    limits = lowest, highest
    return Quantised(raw, dtype, source, codes=codes, scale=scale, zero_point=zero_point, limits=limits)


def unpacked(packed: Any) -> dict[str, Any]:
    """The weight, the bias and the settings in one of the objects that `torch.ao`'s layers keep."""
    kind = packed._type().name()
    if kind.startswith("Embedding"):
        return {"weight": torch.ops.quantized.embedding_bag_unpack(packed), "bias": None}
    if kind.startswith("Linear"):
        return dict(zip(("weight", "bias"), torch.ops.quantized.linear_unpack(packed), strict=True))
    try:
        weight, bias = packed.unpack()
    except RuntimeError as error:  # QNNPACK cannot unpack a convolution in three dimensions.
        raise NotChecked("tensor_type") from error
    return {
        "weight": weight,
        "bias": bias,
        **{name: getattr(packed, name)() for name in _CONVOLUTION_SETTINGS},
    }
