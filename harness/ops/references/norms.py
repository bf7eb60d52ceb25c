"""Layer, group, batch and RMS norms, with their saved and running statistics, and their gradients."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from harness import numerics
from harness.numerics import A, Rounding, Sum, thresholds
from harness.ops.recorded import Arguments, HostTensor, Key, RecordedCall, Values
from harness.ops.references import errors
from harness.ops.references.base import Cut, Reference, Sample, Tile, each, renaming
from reference import ops

_LARGEST_ROUNDINGS = 8
_Optional = Values | None
_Factor = Callable[[Values, Values], Any]
"""Takes the input and the mean, and returns the factor of `grad_out` in the terms of a weight's gradient."""


@dataclass(frozen=True)
class _Rows:
    """Rearranges an input so that each row is normalised by itself."""

    of: Callable[[Values], Values]
    back: Callable[[Values], Values]
    shape: tuple[int, ...]
    affine_shape: tuple[int, ...]
    """The shape in which the weight and the bias broadcast."""

    def affine(self, values: _Optional, default: float) -> Values:
        return np.array(default) if values is None else values.reshape(self.affine_shape)

    @property
    def shared_axes(self) -> tuple[int, ...]:
        """The axes that the weight is broadcast along."""
        shape = (1,) * (len(self.shape) - len(self.affine_shape)) + self.affine_shape
        return tuple(axis for axis, size in enumerate(shape) if size == 1)

    def by_weight(self, values: Values) -> Values:
        """Rearranges `values` into one row for each element of the weight."""
        axes = self.shared_axes
        return np.moveaxis(values, axes, range(-len(axes), 0)).reshape(math.prod(self.affine_shape), -1)


def _rows(x: Values, normalized_shape: Sequence[int] | None = None, group: int | None = None) -> _Rows:
    if not x.size:
        raise NotImplementedError
    if normalized_shape is not None:
        width, affine = math.prod(normalized_shape), tuple(normalized_shape)
        return _Rows(lambda v: v.reshape(-1, width), lambda v: v.reshape(x.shape), x.shape, affine)
    affine = (x.shape[1], *[1] * (x.ndim - 2))
    if group:  # `_split_groups` has split the channels.
        affine = (*x.shape[1:3], *[1] * (x.ndim - 3))
        return _Rows(
            lambda v: v.reshape(math.prod(x.shape[:2]), -1), lambda v: v.reshape(x.shape), x.shape, affine
        )
    swapped = x.swapaxes(0, 1).shape
    return _Rows(
        lambda v: v.swapaxes(0, 1).reshape(x.shape[1], -1),
        lambda v: v.reshape(swapped).swapaxes(0, 1),
        x.shape,
        affine,
    )


def _rows_of(args: Arguments) -> _Rows:
    return _rows(args["input"], args.get("normalized_shape"), args.get("group"))


def _norm(
    input: Values,
    eps: float,
    weight: _Optional = None,
    bias: _Optional = None,
    normalized_shape: Sequence[int] | None = None,
    group: int | None = None,
) -> tuple[Values, Values, Values]:
    rows = _rows(input, normalized_shape, group)
    x = rows.of(input)
    centred = x - (mean := x.mean(1, keepdims=True))
    rstd = 1 / np.sqrt(np.square(centred).mean(1, keepdims=True) + eps)
    return rows.back(centred * rstd) * rows.affine(weight, 1) + rows.affine(bias, 0), mean, rstd


def _batch_norm(
    input: Values,
    weight: _Optional,
    bias: _Optional,
    training: bool,
    momentum: float,
    eps: float,
    running_mean: _Optional = None,
    running_var: _Optional = None,
) -> dict[Key, Any]:
    rows = _rows(input)
    results: dict[Key, Any] = {"running_mean": running_mean, "running_var": running_var}
    if not training:
        z = (input - rows.affine(running_mean, 0)) / np.sqrt(rows.affine(running_var, 1) + eps)
        unused = dict.fromkeys((1, 2), "Outside training, the gradient reads the running statistics instead.")
        return results | {0: z * rows.affine(weight, 1) + rows.affine(bias, 0)} | unused
    y, mean, rstd = _norm(input, eps, weight, bias)
    for name, new in (("running_mean", mean[:, 0]), ("running_var", rows.of(input).var(1, ddof=1))):
        if (old := results[name]) is not None:
            results[name] = old + momentum * (new - old)
    return results | {0: y, 1: mean, 2: rstd}


def _eval_mode_error(r: Rounding, args: Arguments) -> Values:
    """The error of batch norm in eval mode. A kernel may fold the statistics into a factor and an offset."""
    rows = _rows(args["input"])
    scale = np.abs(rows.affine(args["weight"], 1)) / np.sqrt(
        rows.affine(args["running_var"], 1) + args["eps"]
    )
    sizes = np.abs(args["input"]) + np.abs(rows.affine(args["running_mean"], 0))
    return (2 * r.u + thresholds.RSQRT_ULPS * A) * scale * sizes + r.u * np.abs(rows.affine(args["bias"], 0))


def _norm_error(r: Rounding, tile: Tile, key: Key) -> Values:
    """The error of a norm, with a limit on what a large mean may add. Losing more gets a warning."""
    args, y, error = tile.args, tile.y(key), _large_mean_error(r, tile, key)
    limit = _LARGEST_ROUNDINGS * max(r.u, r.dtype.roundoff) + thresholds.LARGEST_NORM_ERROR
    if key in (1, "running_mean"):
        return error
    if r.flushes_outputs:
        unflushed = replace(r, flushes_outputs=False)
        return _norm_error(unflushed, tile, key) + error - _large_mean_error(unflushed, tile, key)
    if key != 0:
        return np.fmin(error, limit * (np.abs(y) + np.abs(args.get(str(key), 0))) + r.floor)
    rows = _rows_of(args)
    weight, bias = (np.abs(rows.affine(args.get(name), x)) for name, x in (("weight", 1), ("bias", 0)))
    return np.fmin(error, limit * (weight + bias + np.abs(y)))


def _large_mean_error(r: Rounding, tile: Tile, key: Key) -> Values:
    args, y = tile.args, tile.y(key)
    if not args.get("training", True):
        return _eval_mode_error(r, args) if key == 0 else np.zeros(y.shape)
    rows = _rows_of(args)
    x, eps = rows.of(args["input"]), args["eps"]
    if key == 0:
        affine = (rows.affine(args.get("weight"), 1), rows.affine(args.get("bias"), 0))
        weight, bias = (rows.of(np.broadcast_to(values, rows.shape)) for values in affine)
        return rows.back(numerics.step_error(r, ops.norm, rows.of(y), x, weight, bias, 1, eps))

    u, summing, variance = max(r.u, r.dtype.roundoff), numerics.mean_error(r, x)[:, 0], x.var(1)
    mean_error = u * np.abs(x.mean(1)) + summing * np.abs(x).mean(1) + r.floor
    # The variance may come from E[x²] − E[x]², or from a rounded mean.
    variance_error = 2 * u * variance + summing * np.square(x).mean(1) + np.square(mean_error) + r.floor
    if key == 2:
        return y * (variance_error / (2 * (variance + eps)) + u + thresholds.RSQRT_ULPS * A).reshape(y.shape)
    if key == 1:
        return mean_error.reshape(y.shape)
    error = 2 * variance_error if key == "running_var" else mean_error
    momentum = args["momentum"]
    return abs(momentum) * error + 2 * r.u * max(1, abs(1 - momentum)) * np.abs(args[str(key)])


def _backward(
    grad_out: Values,
    input: Values,
    rstd: Values,
    mean: _Optional = None,
    weight: _Optional = None,
    normalized_shape: Sequence[int] | None = None,
    group: int | None = None,
    train: bool = True,
) -> tuple[Values, Values, Values]:
    """The gradients of a norm's input, weight and bias. For RMSNorm, `mean` is None."""
    rows, rstd = _rows(input, normalized_shape, group), rstd.reshape(-1, 1)
    z = (rows.of(input) - (0 if mean is None else mean.reshape(-1, 1))) * rstd
    grad = rows.of(grad_out * rows.affine(weight, 1))
    if train:
        centred = grad if mean is None else grad - grad.mean(1, keepdims=True)
        grad = centred - z * (grad * z).mean(1, keepdims=True)
    axes = rows.shared_axes
    return rows.back(grad * rstd), (grad_out * rows.back(z)).sum(axes), grad_out.sum(axes)


def _backward_error(r: Rounding, tile: Tile, key: Key) -> Values:
    if not tile.whole.args["input"].size:
        return np.zeros(tile.y(key).shape)
    if _is_cudas_own(tile):  # Its running sums are in fp32, so a serial sum in 16 bits is no excuse.
        r = replace(r, sums_in_dtype=False)
    if key == 0:
        return _input_gradient_error(r, tile.args) + _rounded_sums_error(r, tile, key)

    def error(factor: _Factor) -> Values:
        pieces = (Tile(tile.whole, tile.reference, [piece]).args for piece in tile.pieces)
        return errors.of_sum(r, Sum.joined(r, (_weight_gradient_sum(args, factor) for args in pieces)))

    factors: Sequence[_Factor] = (
        [lambda x, mean: 1.0] if key == 2 else [lambda x, mean: x, lambda x, mean: mean]
    )
    return np.reshape(sum(map(error, factors)), tile.y(key).shape) + _rounded_sums_error(r, tile, key)


def _is_cudas_own(tile: Tile) -> bool:
    """Whether this is torch's own batch norm on CUDA, and not cuDNN's."""
    return tile.whole.kernels == "cuda" and "native_batch_norm" in tile.whole.op


def _rounded_sums_error(r: Rounding, tile: Tile, key: Key) -> Any:
    """CUDA's own batch norm rounds a channel's partial sums to the input's dtype, on each level of a tree."""
    if not _is_cudas_own(tile) or r.dtype.size > 2:
        return 0.0
    levels = math.log2(max(2, tile.whole.args["input"].size // tile.whole.args["input"].shape[1]))

    def of_sum(args: Arguments, factor: _Factor) -> Values:
        total = _weight_gradient_sum(args, factor)
        return r.dtype.roundoff * (math.sqrt(levels) * total.spread / 2 + np.abs(total.y))

    factors: dict[Key, _Factor] = {1: lambda x, mean: x - mean, 2: lambda x, mean: 1.0}
    if key != 0:
        pieces = (Tile(tile.whole, tile.reference, [piece]).args for piece in tile.pieces)
        return np.reshape(sum(of_sum(args, factors[key]) for args in pieces), tile.y(key).shape)
    if not (args := tile.args)["train"]:
        return 0.0
    rows, x, mean = _standardised(args)
    of_slope, of_shift = (of_sum(args, factor)[:, None] / x.shape[1] for factor in factors.values())
    scale = rows.affine(args["rstd"], 1) * rows.affine(args.get("weight"), 1)
    return rows.back(of_shift + np.abs(x - mean) * of_slope) * np.abs(scale)


def _standardised(args: Arguments) -> tuple[_Rows, Values, Values]:
    """Returns the rows, input · rstd and mean · rstd. A kernel may subtract the last two only at the end."""
    rows, rstd = _rows_of(args), args["rstd"].reshape(-1, 1)
    mean = 0 if args.get("mean") is None else args["mean"].reshape(-1, 1)
    return rows, rows.of(args["input"]) * rstd, mean * rstd


def _weight_gradient_sum(args: Arguments, factor: _Factor) -> Sum:
    rows, x, mean = _standardised(args)
    return Sum.of(rows.by_weight(rows.back(rows.of(args["grad_out"]) * factor(x, mean))))


def _input_gradient_error(r: Rounding, args: Arguments) -> Values:
    def average(values: Values) -> Values:
        return values.mean(1, keepdims=True)

    (rows, x, mean), u = _standardised(args), r.u + thresholds.RSQRT_ULPS * A
    grad = rows.of(args["grad_out"] * rows.affine(args.get("weight"), 1))
    sizes = np.abs(grad)
    error = 2 * u * sizes + r.floor
    if args.get("train", True):
        z, unshifted, summing = x - mean, np.abs(x) + np.abs(mean), numerics.mean_error(r, grad)
        # Each of the two means is rounded, and so is each of its terms.
        rounded_terms = r.u / math.sqrt(x.shape[1])
        shift = u * np.abs(average(grad)) + (summing + rounded_terms) * average(sizes)
        slope = np.abs(average(grad * z))
        slope_error = (
            2 * u * slope + summing * average(sizes * unshifted) + rounded_terms * average(sizes * np.abs(z))
        )
        error += shift + np.abs(z) * slope_error + 2 * A * unshifted * (slope + slope_error)
    return rows.back(error * np.abs(args["rstd"].reshape(-1, 1)))


def _prepare_batch_norm_backward(call: RecordedCall) -> RecordedCall:
    """Gives a backward op of batch norm the same arguments as the other norms' backward ops."""
    args = renaming(grad_output="grad_out", save_var="save_invstd", epsilon="eps", update="train")(call).args
    mean, rstd, train = args["save_mean"], args["save_invstd"], args.get("train", True)
    if not train:
        mean = args["running_mean"]
        rstd = HostTensor(1 / np.sqrt(args["running_var"].wide() + args["eps"]), "fp64")
    kept = {name: args[name] for name in ("grad_out", "input", "weight", "output_mask") if name in args}
    return replace(call, args=kept | {"mean": mean, "rstd": rstd, "train": train}, replay=None)


def _rms_norm(
    input: Values, normalized_shape: Sequence[int], weight: _Optional, eps: float
) -> tuple[Values, Values]:
    rows = _rows(input, normalized_shape)
    rstd = 1 / np.sqrt(np.square(rows.of(input)).mean(1, keepdims=True) + eps)
    return rows.back(rows.of(input) * rstd) * rows.affine(weight, 1), rstd


def _rms_norm_error(r: Rounding, tile: Tile, key: Key) -> Values:
    """The error of RMSNorm. The mean square, its root and the normalised value may each be rounded."""
    rows, y = _rows_of(tile.args), tile.y(key)
    relative = (
        2 * r.dtype.roundoff
        + thresholds.RSQRT_ULPS * A
        + numerics.mean_error(r, rows.of(tile.args["input"])) / 2
    )
    if key == 1:
        return y * relative
    return rows.back(np.abs(rows.of(y)) * relative) + r.floor * np.abs(rows.affine(tile.args["weight"], 1))


def _prepare_rms_norm(call: RecordedCall) -> RecordedCall:
    """Fills in the default eps, from the dtype the kernel computes in. Drops the statistic that MPS omits."""
    x, eps = call.args["input"], call.args["eps"]
    if axes := call.args.get("normalized_shape_ndim"):  # As in torch 2.8.
        call = call.with_args(normalized_shape=x.shape[-axes:])
    call = replace(call, results={key: y for key, y in call.results.items() if y or key == 0})
    return call.with_args(eps=(2.0**-52 if x.dtype == "fp64" else 2 * A) if eps is None else eps)


def _leading_cuts(*summed: Key) -> Callable[[Arguments], list[Cut]]:
    def cuts(args: Arguments) -> list[Cut]:
        axes = range(len(args["input"].shape) - len(args["normalized_shape"]))
        keys = ("input", "grad_out", "mean", "rstd", 0, 1, 2)
        return [{**dict.fromkeys(keys, axis), **dict.fromkeys(summed)} for axis in axes]

    return cuts


def _split_groups(call: RecordedCall) -> RecordedCall:
    """Gives the groups an axis of their own, along which the call can be cut."""
    shape, groups = call.args["input"].shape, call.args["group"]
    if not math.prod(shape):
        return call

    def split(x: Any) -> Any:
        if not isinstance(x, HostTensor) or x.shape not in (shape, shape[1:2]):
            return x
        axis = int(x.shape == shape)
        return x.holding(x.raw.reshape(*x.shape[:axis], groups, -1, *x.shape[axis + 1 :]))

    args = {name: x if name in ("mean", "rstd") else split(x) for name, x in call.args.items()}
    results = {key: split(y) if key == 0 or "grad_out" in args else y for key, y in call.results.items()}
    return replace(call, args=args, results=results)


def _group_cuts(args: Arguments) -> list[Cut]:
    keys = ("input", "grad_out", "mean", "rstd", 0, 1, 2)
    batch: dict[Key, int | None] = dict.fromkeys(keys, 0)
    groups: dict[Key, int | None] = {**dict.fromkeys(keys, 1), "weight": 0, "bias": 0}
    return [batch | {1: None, 2: None}, groups | {1: 0, 2: 0}] if "grad_out" in args else [batch, groups]


def _channel_cuts(args: Arguments) -> list[Cut]:
    return [{**dict.fromkeys((*args, 1, 2), 0), "input": 1, "grad_out": 1, 0: 1}]


def _prepare_batch_norm(call: RecordedCall) -> RecordedCall:
    call = renaming(exponential_average_factor="momentum", epsilon="eps")(call)
    if call.op.endswith("functional"):
        names: dict[Key, Key] = {len(call.results) - 2: "running_mean", len(call.results) - 1: "running_var"}
        call = replace(call, results={names.get(key, key): y for key, y in call.results.items()})
    return call.with_args(training=call.args.get("training", "_no_" not in call.op))


def _normalize(self: Values) -> Values:
    return ops.normalize(self, 1)


_LARGE_MEAN = errors.loses_precision(
    _large_mean_error,
    "Its algorithm is the cause: the values' mean is large beside their spread, and it rounds the mean or "
    "subtracts its square. Subtract the mean first.",
)
_NORM = Reference(mixes_dtypes=True, squares=("input",))
_FORWARD = replace(_NORM, formula=_norm, error=_norm_error, exemptions=[_LARGE_MEAN])
_BACKWARD = replace(_NORM, formula=_backward, error=_backward_error, serial=True)
_LAYER_NORM = Sample("F.layer_norm(randn(9, 24), [24], randn(24), randn(24))", 1e-5)
_GROUP_NORM = Sample("F.group_norm(randn(4, 6, 11), 2, randn(6), randn(6))", 1e-5)
_BATCH_NORM = Sample("nn.BatchNorm1d(6)(randn(4, 6, 11))", 1e-5)

REFERENCES = {
    "native_layer_norm": replace(_FORWARD, cuts=_leading_cuts(), sample=_LAYER_NORM),
    "native_group_norm": replace(_FORWARD, cuts=_group_cuts, prepare=_split_groups, sample=_GROUP_NORM),
    **each(
        """native_batch_norm cudnn_batch_norm miopen_batch_norm _native_batch_norm_legit
        _batch_norm_with_update _native_batch_norm_legit_no_training _native_batch_norm_legit_functional
        _batch_norm_no_update _batch_norm_with_update_functional""",
        replace(
            _FORWARD,
            formula=_batch_norm,
            cuts=_channel_cuts,
            prepare=_prepare_batch_norm,
            sample=_BATCH_NORM,
            ignored={3: "It is cuDNN's workspace. The reference of the gradient does not read it."},
            serial=True,
        ),
    ),
    "_fused_rms_norm": replace(
        _NORM,
        formula=_rms_norm,
        error=_rms_norm_error,
        cuts=_leading_cuts(),
        prepare=_prepare_rms_norm,
        sample=Sample("F.rms_norm(randn(9, 24), [24], randn(24))", 1e-5, "cuda"),
    ),
    **each(
        "native_layer_norm_backward _fused_rms_norm_backward",
        replace(_BACKWARD, cuts=_leading_cuts(1, 2), sample=_LAYER_NORM),
    ),
    "native_group_norm_backward": replace(
        _BACKWARD, cuts=_group_cuts, prepare=_split_groups, sample=_GROUP_NORM
    ),
    **each(
        "native_batch_norm_backward batch_norm_backward cudnn_batch_norm_backward miopen_batch_norm_backward",
        replace(_BACKWARD, cuts=_channel_cuts, prepare=_prepare_batch_norm_backward, sample=_BATCH_NORM),
    ),
}
NORMALIZE = Reference(
    _normalize,
    lambda r, tile, key: numerics.step_error(r, ops.normalize, tile.y(key), tile.args["self"], 1),
    squares=("self",),
)
"""The reference for the probe of `F.normalize`, which is several ATen ops."""
