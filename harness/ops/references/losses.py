"""Losses. Torch replays the elementwise ones as sums, so that a large one can be computed in parts."""

import math
from dataclasses import replace

import numpy as np

from harness import numerics
from harness.numerics import Rounding
from harness.ops.recorded import Arguments, Key, RecordedCall, Values
from harness.ops.references import errors
from harness.ops.references.base import Cut, Exemption, Reference, Sample, Tile, each, each_axis
from harness.ops.references.pointwise import GRADIENT_AT_NAN
from reference import ops

NONE, MEAN, SUM = range(3)
"""Torch's numbers for a loss's reduction."""


def _as_sum(call: RecordedCall) -> RecordedCall:
    count, replay = math.prod(call.args["self"].shape), call.replay
    if call.args["reduction"] != MEAN or not count or not replay:
        return call

    def averaged(args: Arguments) -> dict[Key, Values | None]:
        return {key: None if y is None else np.asarray(y / count) for key, y in replay(args).items()}

    return replace(call.with_args(reduction=SUM, count=count), replay=averaged)


def _cuts(args: Arguments) -> list[Cut]:
    is_summed = args["reduction"] != NONE and "grad_output" not in args
    return [{**cut, 0: None} if is_summed else cut for cut in each_axis(args)]


def _soft_margin_gradient(grad_output: Values, self: Values, target: Values, count: int = 1) -> Values:
    """Replaces torch's decomposition, whose `sigmoid - 1` loses small gradients even in fp64."""
    return -target * grad_output * ops.sigmoid(-target * self) / count


def _underflow_error(r: Rounding, tile: Tile, key: Key) -> Values:
    difference = np.abs(tile.args["self"] - tile.args["target"])
    return errors.measured(r, tile, key) + r.floor * np.abs(tile.args["grad_output"]) * (1 + difference)


def _has_rounded_factor(r: Rounding, tile: Tile, key: Key, got: Values) -> Values:
    """Marks what comes of rounding a mean's factor to a subnormal, which scales all elements alike."""
    factor = (2 if tile.whole.op == "mse_loss_backward" else 1) / tile.whole.args.get("count", 1)
    if factor >= r.out.smallest_normal:
        return np.array(False)
    y = tile.y(key) * numerics.round_to(r.out, np.array([factor]))[0] / factor
    error = errors.measured(r, tile, key) + r.floor * np.abs(tile.args["grad_output"])
    return np.abs(got - y) <= numerics.OWN_ERROR_LIMIT * numerics.stored(r, np.abs(y), error)


def _logits_error(r: Rounding, tile: Tile, key: Key) -> Values:
    """Allows for cancellation at a very negative x: the kernel computes x - log(sigmoid(x)) in the dtype."""

    def squares(piece: Arguments) -> Values:
        x, target, weight, positive = (
            1.0 if piece[name] is None else np.abs(piece[name].wide())
            for name in ("self", "target", "weight", "pos_weight")
        )
        terms = np.square(weight * x * (1 + target * positive)) * (piece["self"].wide() < 0)
        return terms if piece["reduction"] == NONE else terms.sum()

    cancelled = np.sqrt(sum(map(squares, tile.pieces))) / tile.whole.args.get("count", 1)
    return errors.measured(r, tile, key) + r.dtype.roundoff * cancelled


def _margin_gradient_error(r: Rounding, tile: Tile, key: Key) -> Values:
    """Allows for bias: a target's gradient adds one equal term for each class, so roundings do not cancel."""
    classes, y = (tile.whole.args["self"].shape or (1,))[-1], tile.y(key)
    return errors.measured(r, tile, key) + numerics.serial_bias(r, classes, y, None, lambda: 1.0)


def _linear_cross_entropy_error(r: Rounding, tile: Tile, key: Key) -> Values:
    """Allows for cancellation: near a probability p of 1, log(p) and p - 1 are mostly rounding error."""
    args = tile.args
    factor = {1: args["linear_weight"], 2: args["input"]}.get(int(key), 1.0)
    size = np.abs(np.atleast_1d(factor)).max(0, initial=0) * (
        1 if args["weight"] is None else np.abs(args["weight"]).max()
    )
    rows = max(1, args["target"].size) if key and args["reduction"] == "mean" else 1
    return errors.measured(r, tile, key) + r.u * size / rows


_CHUNKED = "torch_nn._linear_cross_entropy_batch_chunked"

_BCE = Sample("F.binary_cross_entropy(rand(9, 8), torch.rand(9, 8))")
_ELEMENTWISE = Reference(
    cuts=_cuts, prepare=_as_sum, sample=Sample("F.huber_loss(randn(9, 8), randn(9, 8))"), narrow="steps"
)

_DIFFERENCE_BACKWARD = replace(
    _ELEMENTWISE,
    reads_exactly=True,
    exemptions=[
        GRADIENT_AT_NAN,
        errors.loses_precision(
            _underflow_error,
            "The dtype is the cause: the gradient is divided by the number of elements, and underflows, "
            "before it is scaled. Compute the loss in fp32.",
        ),
        Exemption(
            _has_rounded_factor,
            "cheaper_arithmetic",
            "The dtype is the cause: it holds 1 / (the number of elements) with few digits, or as zero. "
            "Compute the loss in fp32.",
        ),
    ],
)

REFERENCES = {
    **each("soft_margin_loss binary_cross_entropy", replace(_ELEMENTWISE, sample=_BCE)),
    **each("smooth_l1_loss huber_loss", replace(_ELEMENTWISE, reads_exactly=True)),
    **each("mse_loss_backward smooth_l1_loss_backward huber_loss_backward", _DIFFERENCE_BACKWARD),
    # This kernel's eps is an fp32 number.
    "binary_cross_entropy_backward": replace(_ELEMENTWISE, sample=_BCE, fp32_steps=True),
    "soft_margin_loss_backward": replace(
        _ELEMENTWISE,
        formula=_soft_margin_gradient,
        sample=Sample("F.soft_margin_loss(randn(9, 8), torch.randn(9, 8).sign())"),
    ),
    "binary_cross_entropy_with_logits": replace(
        _ELEMENTWISE,
        error=_logits_error,
        lower_bound=errors.measured_lower_bound,
        sample=Sample("F.binary_cross_entropy_with_logits(randn(9, 8), torch.rand(9, 8), reduction='none')"),
    ),
    "mse_loss": replace(
        _ELEMENTWISE,
        sample=Sample("F.mse_loss(randn(9, 8), randn(9, 8))"),
        squares=("self", "target"),
        reads_exactly=True,
    ),
    **each(
        "multi_margin_loss_backward multilabel_margin_loss_backward",
        Reference(
            error=_margin_gradient_error,
            lower_bound=errors.measured_lower_bound,
            sample=Sample("F.multi_margin_loss(randn(4, 9), ids(9, 4))"),
            serial=True,
        ),
    ),
    **each(
        f"{_CHUNKED} {_CHUNKED}_no_reduction",
        Reference(
            error=_linear_cross_entropy_error,
            lower_bound=errors.measured_lower_bound,
            sample=Sample(
                "F.linear_cross_entropy(randn(8, 6), randn(9, 6), ids(9, 8),"
                " options=nn.LinearCrossEntropyOptions(batch_chunk_size=4))"
            ),
        ),
    ),
}
