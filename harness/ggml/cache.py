"""How ggml quantises keys and values as it writes them to the cache. Every backend follows the same steps."""

import numpy as np

from harness import numerics
from harness.core import FP16
from harness.ggml.products import TIE, in_blocks
from harness.numerics import Rounding
from harness.ops import Key, Values
from harness.ops.references import Reference, Tile

_IQ4_LEVELS = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
QUANTISED_TYPES = ("Q4_0", "IQ4_NL", "Q4_1", "Q5_0", "Q5_1", "Q8_0")


def _ratio(a: Values, b: Values) -> Values:
    return a / np.where(b == 0, 1, b)


def _parts(x: Values, type_name: str, nudge: float = 0.0) -> tuple[Values, Values, Values]:
    """The scale and the offset of each block, and each value's level. `nudge` moves values off a tie."""
    blocks = in_blocks(x)
    peak = np.take_along_axis(blocks, np.abs(blocks).argmax(-1)[..., None], -1)
    offset, count = np.zeros(peak.shape), 32 if type_name.startswith("Q5") else 16
    if type_name == "IQ4_NL":  # Its levels are uneven, and its scale is then fitted to them.
        scaled = (_ratio(blocks, peak) + nudge) * _IQ4_LEVELS[0]
        levels = _IQ4_LEVELS[np.searchsorted((_IQ4_LEVELS[1:] + _IQ4_LEVELS[:-1]) / 2, scaled)]
        weighted = np.square(blocks) * levels
        scale = _ratio(*((weighted * other).sum(-1, keepdims=True) for other in (blocks, levels)))
        return scale, offset, levels
    if type_name == "Q8_0":
        scale, highest = np.abs(peak) / 127, 127
    elif type_name.endswith("_0"):  # The largest value gets the lowest level, whatever its sign.
        scale, highest = peak / (-count / 2), count // 2 - 1
    else:
        offset = blocks.min(-1, keepdims=True)
        scale, highest = (blocks.max(-1, keepdims=True) - offset) / (count - 1), count - 1
    return scale, offset, np.minimum(np.round(_ratio(blocks - offset, scale) + nudge * highest), highest)


def as_cached(x: Values, type_name: str, nudge: float = 0.0) -> Values:
    """The values that are read back after `x` was written."""
    scale, offset, levels = _parts(x, type_name, nudge)
    return (numerics.round_to(FP16, scale) * levels + numerics.round_to(FP16, offset)).reshape(x.shape)


def _quantised(x: Values, type_name: str) -> Values:
    return (as_cached(x, type_name, -TIE) + as_cached(x, type_name, TIE)) / 2


def _error(r: Rounding, tile: Tile, key: Key) -> Values:
    """A value at a tie may get either level. A GPU may round the scale and the offset towards zero."""
    x, type_name = tile.args["x"], tile.args["type_name"]
    scale, offset, levels = _parts(x, type_name)
    rounding = (FP16.roundoff * np.abs(scale) + FP16.underflow) * np.abs(levels) + FP16.roundoff * np.abs(
        offset
    )
    return rounding.reshape(x.shape) + np.abs(as_cached(x, type_name, TIE) - tile.y(key))


QUANTISED_WRITE = Reference(_quantised, _error)
