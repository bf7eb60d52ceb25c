"""How far a correct port may be from its original, between two places that it recorded."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from harness.capture import info_of
from harness.core import Format
from harness.modules import SimulatedModel
from harness.numerics import EXP_ULPS, A

_SUMS = ("mean", "sum", "native_layer_norm", "_softmax")
_ONE_PLUS_A_FUNCTION = ("gelu", "tanh", "erf")


class PortSimulation(SimulatedModel):
    """Adds the roundings inside a module. Over a whole model they hardly count, but in one step they do."""

    angle_error = EXP_ULPS * A
    """A port computes its rotary frequencies itself, with `exp` or `pow`."""

    def __init__(self, model: nn.Module, dtype: Format, draw: int, is_quantised: bool = False) -> None:
        super().__init__(model, dtype, draw)
        self._is_quantised = is_quantised

    def _error(self, y: Tensor, bound: Tensor | float) -> Tensor:
        return bound * torch.as_tensor(self._noise(y))

    def dispatch(self, func: Any, args: Any, kwargs: Any) -> Any:
        y = super().dispatch(func, args, kwargs)
        if self._is_quantised and info_of(func).name == "embedding":
            # A level times its scale is rounded before the offset is added. That product spans the row.
            return y + self._error(y, self._dtype.roundoff * y.abs().amax(-1, keepdim=True))
        return y

    def compute(self, func: Any, args: Any, kwargs: Any) -> Any:
        name, u = info_of(func).name, self._dtype.roundoff
        # Queries and keys are rounded up to four times in their rotation. An outer product gives its angles.
        if name in ("bmm", "baddbmm") and args[-1].shape[-2] > 1 and args[-1].is_floating_point():
            args = (*args[:-2], *(self._stored(x * (1 + self._error(x, u))) for x in args[-2:]))
        elif name == "convolution":  # Its input may be a product that no module has stored.
            args = (self._stored(args[0] * (1 + self._error(args[0], u))), *args[1:])
        result = super().compute(func, args, kwargs)
        y = result[0] if name == "native_layer_norm" else result
        if name in _SUMS and y.is_floating_point() and y.numel():
            # In fp32, added one after another. All of a row's results share the error.
            terms = args[0].numel() / y.numel() if name in ("mean", "sum") else y.shape[-1]
            y *= 1 + A * math.sqrt(terms) / 2
        elif name in _ONE_PLUS_A_FUNCTION and y.is_floating_point():
            # GELU adds 1 to a function that nears -1, and a port may do that in its dtype.
            y += self._error(y, u * args[0].abs() / 2 if name == "gelu" else u * y.abs())
        elif name in ("silu", "sigmoid") and args[0].is_floating_point():
            # Where exp(-x) overflows the dtype, the result is 0. In fp16 it should be up to 0.0002 there.
            y.masked_fill_(args[0] < -math.log(self._dtype.largest), 0)
        return result

    def _stored(self, x: Tensor) -> Tensor:
        return torch.from_numpy(self._rounding.stored(x.numpy(), self._dtype))
