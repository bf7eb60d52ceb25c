"""How far a correct port may be from its original, between two places that it recorded."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from harness.capture import info_of
from harness.modules import SimulatedModel
from harness.numerics import EXP_ULPS, A


class PortSimulation(SimulatedModel):
    """Over a whole model, the rounding between modules outweighs that inside them. In one step it does not."""

    angle_error = EXP_ULPS * A
    """A port computes its rotary frequencies itself, with `exp` or `pow`."""

    def compute(self, func: Any, args: Any, kwargs: Any) -> Any:
        # Rotated queries and keys, and attention's weights. An outer product gives rotary angles, in fp32.
        if info_of(func).name in ("bmm", "baddbmm") and args[-1].shape[-2] > 1:
            args = tree_map(self._rounded, args)
        return super().compute(func, args, kwargs)

    def _rounded(self, x: Any) -> Any:
        is_wide = isinstance(x, Tensor) and x.dtype == torch.float64
        return torch.from_numpy(self._rounding.stored(x.numpy(), self._dtype)) if is_wide else x
