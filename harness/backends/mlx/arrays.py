"""Moves arrays between MLX and NumPy."""

from typing import Any

import mlx.core as mx
import numpy as np

from reference import Floats, Stored

DTYPES = {"fp32": mx.float32, "fp16": mx.float16, "bf16": mx.bfloat16}


def is_float(value: Any) -> bool:
    return isinstance(value, mx.array) and mx.issubdtype(value.dtype, mx.floating)


def read_back(x: Any) -> Floats:
    """Widens on the host, so that no kernel of the device has a part in it."""
    if x.dtype != mx.bfloat16:
        return np.array(x, np.float32)
    return Stored(np.array(x.view(mx.uint16, stream=mx.cpu))).read()
