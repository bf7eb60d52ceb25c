"""Where Crosscheck's engines use fp32 in a 16-bit run, and where they rescale. They follow `rwkv`."""

from dataclasses import dataclass, replace

from harness.core import FORMATS
from harness.numerics.declared import Arithmetic, layer_of
from reference import GROUP_NORM_EPS, RESIDUAL_WRITERS

RESCALE_EVERY = 6
"""In fp16 the residual stream is halved after this many blocks, to keep it in range. RWKV-7 is not
rescaled, so that an overflow which its users would get also happens here."""

_V5_SITES = "time_decay time_first state wkv"
_V5_WEIGHTS = "time_decay time_first time_faaaa ln_x.weight ln_x.bias"
_WIDE = {
    "4": ("time_decay state", "time_decay time_first"),
    "5": (_V5_SITES, _V5_WEIGHTS),
    "6": (f"{_V5_SITES} decay", _V5_WEIGHTS),
    "7": ("w0 decay state", "w0"),
}
"""For each major version, the sites and the weights of `att` that stay in fp32."""


def usual_arithmetic(
    version: str, dtype: str, fused: bool = False, narrow_functions: bool = False
) -> Arithmetic:
    sites, weights = (frozenset(f"att.{name}" for name in names.split()) for names in _WIDE[version[0]])
    rescale_every = RESCALE_EVERY if dtype == "fp16" and version != "7" else 0
    return Arithmetic(FORMATS[dtype], sites, weights, fused, rescale_every, narrow_functions)


def port_arithmetic(version: str, dtype: str, rescale_every: int) -> Arithmetic:
    """For unknown code, which may fuse or round anything except the state and its decay."""
    usual = usual_arithmetic(version, dtype, fused=True, narrow_functions=True)
    wide = usual.wide_sites - {"att.wkv", "att.w0", "att.time_first"}
    return replace(usual, wide_sites=wide, rescale_every=rescale_every, narrow_recurrence=version == "7")


@dataclass(frozen=True)
class MlxArithmetic(Arithmetic):
    """mlx-lm's RWKV-7. It keeps nothing in fp32, and multiplies by a conversion's packed weights."""

    wide_sites: frozenset[str] = frozenset()
    wide_weights: frozenset[str] = frozenset()
    narrow_functions: bool = True
    narrow_recurrence: bool = True
    group_norm_eps: float = GROUP_NORM_EPS
    """What it uses, whatever the model's is."""


def upload_scale(arithmetic: Arithmetic, tensor: str) -> float:
    """A matrix that writes to the residual stream is halved as many times as the stream has been."""
    return arithmetic.residual_scale(layer_of(tensor) or 0) if tensor.endswith(RESIDUAL_WRITERS) else 1.0
