"""ggml's matrix products: `left @ right.T`, where `left` holds activations and `right` usually weights.

The CPU's rounding of the activations is repeated exactly, so its tolerance stays that of fp32. A GPU's
rounding depends on its driver and its tile sizes, so there it is a term of the tolerance.
"""

import math
from dataclasses import replace

import numpy as np

from harness import numerics
from harness.core import BF16, FP16, Format
from harness.numerics import A, Rounding, Shortcut, Sum
from harness.ops import Arguments, HostTensor, Key, RecordedCall, Values
from harness.ops.references import Cut, Matmul, Reference, Tile
from reference.loading import block_of

_BLOCK = 32
LARGEST_LEVELS = {"Q4_0": 15, "Q4_1": 15, "Q4_K": 15 * 63}
"""The most that a block's scale is multiplied by, for the types whose scale Metal divides by 16 in fp16."""
TIE = 8 * A
"""Kernels scale activations with different fp32 steps, so a value this near a tie may round either way."""


def in_blocks(x: Values, length: int = _BLOCK) -> Values:
    return x.reshape(*x.shape[:-1], -1, length)


def _in_8_bits(x: Values, length: int, nudge: float) -> Values:
    """Rounds to 8 bits in blocks of `length`. Blocks of 32 also round their scale to fp16."""
    blocks = in_blocks(x, length)
    scale = np.abs(blocks).max(-1, keepdims=True) / 127
    levels = np.round(blocks / np.where(scale == 0, 1, scale) * nudge)
    return (levels * (numerics.round_to(FP16, scale * nudge) if length == _BLOCK else scale)).reshape(x.shape)


def rounded_activations(x: Values, shortcuts: frozenset[Shortcut], nudge: float = 1.0) -> Values:
    """Rounds the activations as ggml's CPU kernels do. `nudge` scales 8-bit levels first, to find ties."""
    if shortcuts & {"Q8_0 activations", "Q8_K activations"}:
        return _in_8_bits(x, 256 if "Q8_K activations" in shortcuts else _BLOCK, nudge)
    if shortcuts & {"fp16 activations", "bf16 activations"}:
        return numerics.round_to(FP16 if "fp16 activations" in shortcuts else BF16, x)
    return x


def with_rounded(call: RecordedCall, name: str = "left") -> RecordedCall:
    """Rounds the activations in the argument `name`, and adds the argument `ties`."""
    if not call.allowed:
        return call
    x = call.args[name].wide()
    low, high = (rounded_activations(x, call.allowed, 1 + nudge) for nudge in (-TIE, TIE))
    ties = None if np.array_equal(low, high) else HostTensor(np.abs(high - low) / 2, "fp32")
    return call.with_args(**{name: HostTensor((low + high) / 2, "fp32")}, ties=ties)


def _product(left: Values, right: Values) -> Values:
    return left @ right.swapaxes(-1, -2)


def _spread(left: Values, right: Values) -> Values:
    """The root sum of squares of the terms."""
    return np.sqrt(_product(np.square(left), np.square(right)))


def operand_format(shortcuts: frozenset[Shortcut]) -> Format | None:
    """The format to which a GPU rounds both operands, if any. TF32 has as many digits as fp16."""
    return BF16 if "bf16 products" in shortcuts else FP16 if shortcuts & {"fp16 operands", "TF32"} else None


def flushed(x: Values) -> Values:
    """What is lost if fp16 subnormals become zero, as they may in a GPU's matrix units."""
    return np.where(np.abs(x) < FP16.smallest_normal, x, 0.0)


def fp16_sum_error(r: Rounding, total: Sum, terms: Values) -> Values:
    """The error of a sum that is accumulated in fp16. `terms` counts its terms that are not zero."""
    narrow = Rounding(FP16, FP16, flushes_outputs=True, thorough=True).taking("serial sums")
    partial = total.partial if r.thorough else lambda: 0.0
    return numerics.rounded_sum_error(narrow, total._replace(terms=np.maximum(terms, 1), partial=partial))


def _q8_1_error(x: Values, w: Values, unrounded_sums: bool) -> Values:
    """The error of 8-bit activations. CUDA adds more, by multiplying offsets with their unrounded sums."""
    half_step = np.abs(in_blocks(x)).max(-1, keepdims=True) / 254
    lost = np.minimum(np.abs(in_blocks(x)), half_step).reshape(x.shape)
    error = _spread(lost, w)
    if unrounded_sums:
        sums = in_blocks(_in_8_bits(x, _BLOCK, 1.0) - x).sum(-1)
        offsets = np.abs(in_blocks(w)).max(-1)
        error += _spread(sums, offsets) + np.abs(_product(sums, offsets)) / 2
    return error


def eight_bit_error(
    x: Values, w: Values, ties: Values | None, type_name: str, shortcuts: frozenset[Shortcut]
) -> Values | float:
    """The error of `x @ w.T` from rounding `x`, beyond what `with_rounded` has repeated."""
    error = 0.0 if ties is None else _product(ties, np.abs(w))
    if "Q8_0 activations" in shortcuts and type_name in ("Q4_1", "Q5_1"):  # Each block's sum is in fp16.
        error += FP16.roundoff * _spread(in_blocks(x).sum(-1), np.abs(in_blocks(w)).max(-1))
    if "Q8_1 activations" in shortcuts:
        error += _q8_1_error(x, w, "unrounded block sums" in shortcuts)
    return error


def _scale_error(type_name: str) -> float:
    """A weight's typical error, if a sixteenth of its block's scale is an fp16 subnormal."""
    return 16 * FP16.underflow * LARGEST_LEVELS[type_name] / 3


def _error(r: Rounding, tile: Tile, key: Key) -> Values:
    x, w, y, shortcuts = tile.args["left"], tile.args["right"], tile.y(key), tile.whole.allowed
    spread, type_name = _spread(x, w), tile.args["type"]
    total = Sum(x.shape[-1], y, spread, lambda: numerics.partial_products(x, w.swapaxes(-1, -2)))
    error = numerics.sum_error(r.of_fp32(), total)
    error += eight_bit_error(x, w, tile.args.get("ties"), type_name, shortcuts)
    if dtype := operand_format(shortcuts):
        error += 2 * dtype.roundoff * (spread + np.abs(y) / 2)
        if "fp16 operands" in shortcuts:
            error += np.abs(_product(flushed(x), w)) / 2 + np.abs(_product(x, flushed(w))) / 2
            error += FP16.underflow * (
                np.linalg.norm(x, axis=-1)[..., None] + np.linalg.norm(w, axis=-1)[..., None, :]
            )
    if "fp16 scales" in shortcuts:
        sums = in_blocks(x, block_of(type_name)[0]).sum(-1)
        sizes = np.linalg.norm(x, axis=-1, keepdims=True) + np.linalg.norm(sums, axis=-1, keepdims=True)
        error += _scale_error(type_name) * sizes
    if "16-bit sums" in shortcuts:
        error += fp16_sum_error(r, total, np.count_nonzero(x, axis=-1)[..., None])
    return error


def _cuts(args: Arguments) -> list[Cut]:
    batches = range(-len(args["left"].shape), -2)
    cuts: list[Cut] = [dict.fromkeys(("left", "ties", "right", 0), axis) for axis in batches]
    return [*cuts, {"right": -2, 0: -1}, {"left": -2, "ties": -2, 0: -2}]


PRODUCT = Reference(
    _product, _error, cuts=_cuts, prepare=with_rounded, matmul=Matmul("left", "right", "bias")
)


def in_groups(left: HostTensor, right: HostTensor) -> tuple[HostTensor, HostTensor]:
    """Adds axes so that a matrix of `right` serves several neighbours in `left`, as in grouped attention."""
    outer, inner = right.shape[:2]
    shape = (outer, left.shape[0] // outer, inner, left.shape[1] // inner, *left.shape[2:])
    return replace(left, raw=left.raw.reshape(shape)), right[:, None, :, None]


def simulated_activations(x: Values, shortcuts: frozenset[Shortcut]) -> Values:
    if "Q8_1 activations" in shortcuts:  # An offset is up to three times a typical weight.
        return x + (3 if "unrounded block sums" in shortcuts else 1) * (_in_8_bits(x, _BLOCK, 1.0) - x)
    return rounded_activations(x, shortcuts)


def simulated_error(x: Values, y: Values, type_name: str, shortcuts: frozenset[Shortcut]) -> Values:
    """The error that `simulated_activations` leaves out. A row's RMS estimates the size of the terms."""
    dtype, terms = operand_format(shortcuts), x.shape[-1]
    relative = A * math.sqrt(terms) + (2 * dtype.roundoff if dtype else 0.0)
    if "16-bit sums" in shortcuts:
        relative += FP16.roundoff * math.sqrt(terms) / 2
    error = relative * np.sqrt(np.square(y).mean(-1, keepdims=True))
    if "fp16 scales" in shortcuts:
        error += _scale_error(type_name) * np.linalg.norm(x, axis=-1, keepdims=True)
    return error
