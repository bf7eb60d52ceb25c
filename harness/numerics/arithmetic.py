"""Where our own engines keep fp32 under a 16-bit dtype, and rescale, as the `rwkv` package does."""

from dataclasses import replace

from harness.core import FORMATS
from harness.numerics.declared import Arithmetic, layer_of

RESCALE_EVERY = 6
"""In fp16 the residual stream is halved after this many blocks, to keep it in range. RWKV-7 is left as it
is, so that an overflow which its users would meet shows here too."""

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
    """For code that we do not know. It may fuse or round anything but the state and its decay."""
    usual = usual_arithmetic(version, dtype, fused=True, narrow_functions=True)
    return replace(
        usual,
        wide_sites=usual.wide_sites - {"att.wkv", "att.w0", "att.time_first"},
        rescale_every=rescale_every,
        narrow_recurrence=version == "7",
    )


def upload_scale(arithmetic: Arithmetic, tensor: str) -> float:
    """What is added to a residual stream that has been halved must be halved as often."""
    if arithmetic.rescale_every and tensor.endswith(("att.output.weight", "ffn.value.weight")):
        return 0.5 ** ((layer_of(tensor) or 0) // arithmetic.rescale_every)
    return 1.0
