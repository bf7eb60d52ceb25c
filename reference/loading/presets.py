"""Models with random weights, generated from a seed.

Each branch adds a modest share to the residual stream, so rounding does not grow chaotically, yet every
tensor affects the logits. Like trained models they have decays from one token to thousands, a few outlier
channels and a peaked next-token distribution. A large model's matrices are made a tile at a time when read,
so even the 14B shape takes almost no memory.
"""

import math
import re
import zlib
from dataclasses import dataclass

import numpy as np

from reference.errors import InputError
from reference.shapes import RESIDUAL_WRITERS
from reference.tensors import Floats, Stored, Tensor
from reference.versions import full_layout


@dataclass(frozen=True)
class Shape:
    version: str
    layers: int
    width: int
    vocab: int
    head: int = 64
    ranks: tuple[int, int, int, int] = (64, 64, 32, 128)
    """LoRA ranks of w, a, v and g. RWKV-6 takes w's for its decay and v's for its token shift."""
    ffn: int | None = None
    att: int | None = None


_TINY_RANKS = (24, 24, 12, 40)

# Eight layers are enough to test fp16's rescaling, which comes after the sixth.
PRESETS = {
    "rwkv4-tiny": Shape("4", 8, 96, 509),
    "rwkv5.0-tiny": Shape("5.0", 8, 96, 509, 32),
    "rwkv5.1-tiny": Shape("5.1", 8, 96, 509, 32),
    "rwkv5-tiny": Shape("5.2", 8, 96, 509, 32),
    "rwkv6-tiny": Shape("6", 8, 96, 509, 32, _TINY_RANKS),
    "rwkv7-tiny": Shape("7", 8, 128, 509, 64, _TINY_RANKS),
    "rwkv4-wide": Shape("4", 2, 768, 50277),
    "rwkv4-169m": Shape("4", 12, 768, 50277),
    "rwkv4-430m": Shape("4", 24, 1024, 50277),
    "rwkv4-1b5": Shape("4", 24, 2048, 50277),
    "rwkv4-3b": Shape("4", 32, 2560, 50277),
    "rwkv4-7b": Shape("4", 32, 4096, 50277),
    "rwkv4-14b": Shape("4", 40, 5120, 50277),
    "rwkv7-0.1b": Shape("7", 12, 768, 65536),
    "rwkv7-1.5b": Shape("7", 24, 2048, 65536, 64, (96, 96, 64, 256)),
}

_KEPT_WEIGHTS = 1 << 26
"""A model with fewer weights is kept in memory."""

_OUTLIER_GAIN = 6.0
_OUTLIER_CHANNELS = 3
_LOGIT_SPREAD = 4.0

# The first pattern that matches a tensor's name gives the range of its values.
_RANGES = {
    r"ln_x\.weight": (0.4, 1.0),
    r"ln\w+\.weight": (0.7, 1.3),
    r"\.bias": (-0.1, 0.1),
    r"\.(time_mix_|time_maa_|x_)\w$": (0.05, 0.95),
    r"\.time_decay$": (-8.0, 1.5),
    r"\.w0": (-8.0, 3.0),
    r"\.time_first": (-1.5, 1.0),
    r"\.(time_faaaa|k_k|k_a)": (0.4, 1.0),
    r"\.(a0|v0)": (-1.5, 1.5),
    r"\.r_k": (-0.5, 0.5),
}


def make_tensors(shape: Shape, seed: int) -> dict[str, Tensor]:
    if seed < 0:
        raise InputError(f"The seed is {seed}. Give 0 or more.")
    att = shape.att or shape.width
    w, a, v, g = shape.ranks
    sizes = {"vocab": shape.vocab, "width": shape.width, "att": att, "ffn": shape.ffn or 4 * shape.width}
    sizes |= {"heads": att // shape.head, "head": shape.head, "mixes": 5, "all_mix_ranks": 5 * v}
    sizes |= {"w_rank": w, "a_rank": a, "v_rank": v, "g_rank": g, "mix_rank": v}

    outliers = np.ones(shape.width, np.float32)
    outliers[np.random.PCG64(seed).random_raw(_OUTLIER_CHANNELS) % np.uint64(shape.width)] = _OUTLIER_GAIN

    small = shape.width * (shape.vocab + 13 * shape.layers * shape.width) < _KEPT_WEIGHTS
    tensors: dict[str, Tensor] = {}
    for name, axes in full_layout(shape.version, shape.layers).items():
        dims = tuple(sizes[axis] for axis in axes)
        key = (seed, zlib.crc32(name.encode()))
        span = next((span for pattern, span in _RANGES.items() if re.search(pattern, name)), None)
        if span is None:
            # The `.weight` matrices are (outputs, inputs); the LoRA ones are (..., inputs, outputs).
            inputs = dims[-1] if name.endswith(".weight") else dims[-2]
            gains = np.full(dims[0], _gain(name, shape) * math.sqrt(3 / inputs), np.float32)
            if name.endswith(RESIDUAL_WRITERS):
                gains *= outliers
            matrix = _Uniform(key, dims, gains)
            # Only a few rows of the embedding are ever read together.
            keep = small and name != "emb.weight"
            tensors[name] = _Kept(matrix) if keep else matrix
            continue
        low, high = span
        values = _Uniform(key, dims, np.full(dims[0], (high - low) / 2, np.float32)).read()
        values += np.float32((high + low) / 2)
        if name == "blocks.0.ln0.weight":
            values *= outliers
        tensors[name] = Stored(values)
    return tensors


def _gain(name: str, shape: Shape) -> float:
    """The RMS of a matrix's output for an input of RMS 1."""
    if name == "head.weight":
        return _LOGIT_SPREAD
    if name.endswith(RESIDUAL_WRITERS):
        return 0.9 / math.sqrt(shape.layers + 2)
    if name.endswith("time_maa_w2"):
        return 0.15
    if name.endswith(("att.key.weight", "att.receptance.weight")):
        # Small products of receptance and key keep GroupNorm from magnifying a sum that cancels.
        return 2.0 if shape.version == "4" else 0.7 / shape.head**0.25
    return 1.0


class _Uniform(Tensor):
    """Values within ± each row's gain. They come from PCG64's raw bits, which no NumPy release changes."""

    def __init__(self, key: tuple[int, int], shape: tuple[int, ...], gains: Floats) -> None:
        self.shape = shape
        self._key = key
        self._steps = (gains / np.float32(1 << 15)).reshape(-1, *[1] * (len(shape) - 1))

    def rows(self, start: int, stop: int) -> Floats:
        row = self.size // self.shape[0]
        words = -(-row // 4)
        bits = np.random.PCG64(self._key)
        bits.advance(start * words)
        integers = bits.random_raw((stop - start, words)).view(np.int16)[:, :row]
        return integers.reshape(-1, *self.shape[1:]) * self._steps[start:stop]


class _Kept(Tensor):
    """Kept in memory from its second reading on. A worker reads it only once, to upload it."""

    def __init__(self, source: Tensor) -> None:
        self.shape, self._source, self._readings = source.shape, source, 0

    def rows(self, start: int, stop: int) -> Floats:
        if start == 0:
            self._readings += 1
            if self._readings == 2:
                self._source = Stored(self._source.read())
        return self._source.rows(start, stop)
