"""The arithmetic that an engine declares. Its tolerances are derived from that."""

import re
from dataclasses import dataclass
from typing import Literal

from harness.core import FP32, Format

Shortcut = Literal[
    "TF32",
    "bf16 products",
    "16-bit partial sums",
    "16-bit sums",
    "fast-math",
    "fp16 flushing",
    "serial sums",
    # ggml's
    "fp16 activations",
    "bf16 activations",
    "Q8_0 activations",
    "Q8_K activations",
    "Q8_1 activations",
    "unrounded block sums",
    "fp16 operands",
    "fp16 scales",
    "fp16 lookup table",
    "8-bit rows",
]
"""Cheaper arithmetic. A backend's flags can allow the first five. The others are how some kernels work."""


@dataclass(frozen=True)
class Arithmetic:
    """How an engine rounds. The engine declares this. It is never measured from a run."""

    dtype: Format
    wide_sites: frozenset[str]
    """Sites of a block that are kept in fp32 whatever the dtype."""
    wide_weights: frozenset[str]
    fused: bool = False
    """Whether a step may get its inputs unrounded, and not as they were recorded."""
    rescale_every: int = 0
    narrow_functions: bool = False
    """Whether `exp` and `tanh` are computed in the dtype itself, and not in fp32 and then rounded."""
    narrow_recurrence: bool = False
    """Whether the recurrence rounds the operands of its matmuls to the dtype, though the state is fp32."""
    stages: tuple[Format, ...] = ()
    """The dtype of each block and then of the head, if they differ. `dtype` is the least precise one."""
    quantised: frozenset[int] = frozenset()
    """The indices in `stages` whose matrices are `i8`."""
    stored: Format | None = None
    """The checkpoint's own format, if the engine computes `ln0` and rescales weights in that."""
    sampler: Literal["built_in", "library", "library_top_p_first", "host"] = "built_in"
    """Whose code picks tokens. `library_top_p_first` applies top-p, then top-k, then the temperature."""
    notes: tuple[str, ...] = ()
    has_tf32: bool = False
    """Whether the device has it, or may have."""

    def _stage(self, name: str) -> int:
        if (layer := layer_of(name)) is not None:
            return layer
        return 0 if name.startswith("emb") else len(self.stages) - 1

    def dtype_at(self, name: str) -> Format:
        """`name` is a site or a tensor."""
        return self.stages[self._stage(name)] if self.stages else self.dtype

    def quantises(self, tensor: str) -> bool:
        return self._stage(tensor) in self.quantised and tensor.endswith(".weight") and tensor != "emb.weight"

    def site_format(self, site: str) -> Format:
        if within_block(site) in self.wide_sites:
            return FP32
        if self.stages and site.endswith("ffn.residual"):  # It is recorded after the next stage casts it.
            return min(self.stages[self._stage(site) :][:2], key=lambda dtype: dtype.digits)
        return self.dtype_at(site)

    def weight_format(self, tensor: str) -> Format:
        return FP32 if within_block(tensor) in self.wide_weights else self.dtype_at(tensor)

    def residual_scale(self, layer: int) -> float:
        return 0.5 ** (layer // self.rescale_every) if self.rescale_every else 1.0


def looks_like(shortcut: str, has_tf32: bool) -> str:
    """For an error that a shortcut would explain. It never names hardware that the device lacks."""
    names = {
        "TF32": "TF32" if has_tf32 else "operands cut to 11 bits",
        "bf16 products": "operands cut to 8 bits",
    }
    return f"The error looks like {names.get(shortcut, shortcut)}, but no flag allowed that."


def layer_of(name: str) -> int | None:
    match = re.match(r"blocks\.(\d+)\.", name)
    return int(match[1]) if match else None


def within_block(name: str) -> str:
    return name.split(".", 2)[2] if name.startswith("blocks.") else name
