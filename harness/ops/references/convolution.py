"""Convolutions of any number of dimensions, and their gradients, as one matmul for each kernel position."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from harness import numerics
from harness.core import FP32
from harness.numerics import Rounding
from harness.ops.recorded import Arguments, Key, Values
from harness.ops.references import errors
from harness.ops.references.base import Cut, Reference, Sample, Tile, each

_WINOGRAD_ERROR = 2.0**-6
"""As a share of the terms' root sum of squares. An H100's worst elements were 1.3% to 4% of that off."""


def per_axis(value: int | Sequence[int], axes: int) -> list[int]:
    return list(map(int, np.broadcast_to(value, axes)))


@dataclass(frozen=True)
class Windows:
    """How a kernel slides over an image. Each field has one number for each spatial axis."""

    kernel: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]

    @staticmethod
    def of(kernel: Sequence[int], *others: int | Sequence[int]) -> "Windows":
        return Windows(kernel, *(per_axis(value, len(kernel)) for value in others))

    @property
    def spans(self) -> list[int]:
        return [step * (size - 1) + 1 for size, step in zip(self.kernel, self.dilation, strict=True)]

    def counts(self, image: Sequence[int], ceil_mode: bool = False) -> list[int]:
        counts = []
        for size, span, step, pad in zip(image, self.spans, self.stride, self.padding, strict=True):
            count = (size + 2 * pad - span + (step - 1 if ceil_mode else 0)) // step + 1
            counts.append(count - (ceil_mode and (count - 1) * step >= size + pad))
        return counts

    def padded(self, x: Values, value: Any = 0) -> Values:
        """Pads the spatial axes, with one more stride at the end for a window that reaches past the edge."""
        pads = [(pad, pad + step) for pad, step in zip(self.padding, self.stride, strict=True)]
        return np.pad(x, [(0, 0)] * (x.ndim - len(pads)) + pads, constant_values=value)

    def positions(self, counts: Sequence[int]) -> Iterator[tuple[tuple[int, ...], tuple[Any, ...]]]:
        """Yields each kernel position, with the index of the elements that it covers in a padded image."""
        for position in np.ndindex(*self.kernel):
            axes = zip(position, self.dilation, self.stride, counts, strict=True)
            yield position, (..., *(slice(at * gap, at * gap + step * n, step) for at, gap, step, n in axes))


def _grouped(x: Values, groups: int) -> Values:
    return x.reshape(len(x), groups, x.shape[1] // groups, math.prod(x.shape[2:]))


def _matrices(weight: Values, position: tuple[Any, ...], groups: int) -> Values:
    return np.ascontiguousarray(weight[(..., *position)]).reshape(
        groups, len(weight) // groups, weight.shape[1]
    )


def _correlate(x: Values, weight: Values, windows: Windows, groups: int, counts: Sequence[int]) -> Values:
    x = windows.padded(x)
    y = sum(_matrices(weight, at, groups) @ _grouped(x[met], groups) for at, met in windows.positions(counts))
    return np.reshape(y, (len(x), len(weight), *counts))


def _transposed(y: Values, weight: Values, windows: Windows, groups: int, image: Sequence[int]) -> Values:
    """A transposed convolution: the transpose of `_correlate`."""
    x = windows.padded(np.zeros((len(y), weight.shape[1] * groups, *image), y.dtype))
    rows = _grouped(y, groups)
    for at, met in windows.positions(y.shape[2:]):
        x[met] += (_matrices(weight, at, groups).swapaxes(1, 2) @ rows).reshape(x[met].shape)
    inside: list[Any] = [slice(pad, pad + size) for pad, size in zip(windows.padding, image, strict=True)]
    return x[(..., *inside)]


def _weight_gradient(y: Values, x: Values, windows: Windows, groups: int) -> Values:
    def flat(values: Values) -> Values:
        return _grouped(values.swapaxes(0, 1)[None], groups)[0]

    x, rows = windows.padded(x), flat(y)
    parts = [rows @ flat(x[met]).swapaxes(1, 2) for _, met in windows.positions(y.shape[2:])]
    return np.stack(parts, -1).reshape(y.shape[1], x.shape[1] // groups, *windows.kernel)


def _convolution(
    input: Values,
    weight: Values,
    bias: Values | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Values:
    if not input.size or not weight.size:
        raise NotImplementedError
    windows = Windows.of(weight.shape[2:], stride, padding, dilation)
    if transposed:
        reach = (np.array(input.shape[2:]) - 1) * windows.stride + windows.spans
        image = (reach - 2 * np.array(windows.padding) + output_padding).tolist()
        y = _transposed(input, weight, windows, groups, image)
    else:
        y = _correlate(input, weight, windows, groups, windows.counts(input.shape[2:]))
    return y if bias is None else y + bias.reshape(-1, *[1] * (y.ndim - 2))


def _backward(
    grad_output: Values,
    input: Values,
    weight: Values,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    groups: int,
    output_mask: Sequence[bool],
) -> tuple[Values | None, ...]:
    if not input.size or not weight.size:
        raise NotImplementedError
    windows = Windows.of(weight.shape[2:], stride, padding, dilation)
    to_input = _correlate if transposed else _transposed
    small, large = (input, grad_output) if transposed else (grad_output, input)
    return (
        to_input(grad_output, weight, windows, groups, input.shape[2:]) if output_mask[0] else None,
        _weight_gradient(small, large, windows, groups) if output_mask[1] else None,
        grad_output.sum((0, *range(2, input.ndim))),
    )


def _cuts(args: Arguments) -> list[Cut]:
    outputs, inputs = (1, 0) if args["transposed"] else (0, 1)
    if "grad_output" in args:
        batch: Cut = {"grad_output": 0, "input": 0, 0: 0, 1: None, 2: None}
        channels: list[Cut] = [
            {"grad_output": 1, "weight": outputs, 0: None, 1: outputs, 2: 0},
            {"input": 1, "weight": inputs, 0: 1, 1: inputs},
        ]
    else:
        batch = {"input": 0, 0: 0}
        channels = [{"weight": outputs, "bias": 0, 0: 1}, {"input": 1, "weight": inputs, 0: None}]
    return [batch, *channels] if args["groups"] == 1 else [batch]


def _terms(tile: Tile, key: Key) -> int:
    args = tile.whole.args
    if key != 0:
        return max(1, args["grad_output"].size // max(1, args["grad_output"].shape[1]))
    channels = args["weight"].shape[int(args["transposed"] != ("grad_output" in args))]
    return max(1, args["weight"].size // max(1, channels))


def _partial_sums(tile: Tile, key: Key) -> Values:
    args = tile.whole.args
    spatial = range(2, len(args["weight"].shape))
    if key != 0:
        return errors.partial_sums_over(tile, key, "grad_output", [0, *spatial])
    channels = int(args["transposed"] == ("grad_output" in args))
    # The memory format decides whether the channels or the kernel's positions come first.
    orders = ([channels, *spatial], [*spatial, channels])
    return np.fmax(*(errors.partial_sums_over(tile, key, "weight", axes) for axes in orders))


def _may_use_transform(tile: Tile, key: Key) -> bool:
    """Whether a library may use a Winograd or FFT kernel. Torch's kernels for x86 do not."""
    args = tile.whole.args
    is_dense = set(args["stride"]) | set(args["dilation"]) == {1} and math.prod(args["weight"].shape[2:]) > 1
    return is_dense and key != 2 and tile.whole.kernels != "cpu"


def _planes(x: Values) -> tuple[int, ...]:
    return tuple(range(2, x.ndim))


def _reach(tile: Tile, key: Key) -> Values:
    reached = np.isnan(tile.y(key))
    return (
        np.asarray(reached.any(_planes(reached), keepdims=True)) if _may_use_transform(tile, key) else reached
    )


def _error(r: Rounding, tile: Tile, key: Key) -> Values:
    if key == 2:
        return errors.of_bias_gradient(r, tile, 1)
    total = errors.linear_sum(tile, key, _terms(tile, key), lambda: _partial_sums(tile, key))
    # Some kernels round the sum of each part.
    error, args = numerics.sum_error(r, total) + r.u * total.spread, tile.whole.args
    if key == 0 and args["transposed"] != ("grad_output" in args):
        # The CPU adds each kernel position's share into the result, in the dtype.
        each_share = r.u * (total.spread + total.largest(r)) / 2 + r.out.underflow
        error += math.sqrt(math.prod(args["weight"].shape[2:])) * each_share
    if key == 1 and r.sums_in_dtype:  # The CPU adds up the examples' gradients in the dtype.
        error += numerics.rounded_sum_error(r, total._replace(terms=args["input"].shape[0]))
    if _may_use_transform(tile, key):  # Such a kernel spreads its error over a plane.
        spread = np.nan_to_num(total.spread, posinf=0)
        error += (2 * r.product(total.terms) + r.u) * spread.max(_planes(spread), keepdims=True)
    return error


def _winograd_error(r: Rounding, tile: Tile, key: Key) -> Values:
    spread = np.nan_to_num(errors.spread(tile, key), posinf=0)
    return _WINOGRAD_ERROR * spread.max(_planes(spread), keepdims=True) + _error(r, tile, key)


_WINOGRAD = errors.loses_precision(
    _winograd_error,
    "Its algorithm is the likely cause: cuDNN's Winograd kernel for the gradient of 5 × 5 filters "
    "is that inexact.",
)


def _within_winograds_error(r: Rounding, tile: Tile, key: Key, got: Values) -> Values:
    """cuDNN has a kernel for the gradient of 5 × 5 filters whose large tiles leave fp32 about two digits."""
    is_5_by_5 = key == 1 and tile.whole.args["weight"].shape[2:] == (5, 5)
    if tile.whole.kernels == "cuda" and is_5_by_5 and r.dtype == FP32 and _may_use_transform(tile, key):
        return _WINOGRAD.elements(r, tile, key, got)
    return np.array(False)


def _lower_bound(r: Rounding, tile: Tile, key: Key) -> Values:
    return r.product(_terms(tile, key)) * np.abs(tile.y(key))


_FORWARD = Reference(
    _convolution,
    _error,
    _lower_bound,
    _cuts,
    sample=Sample("F.conv2d(randn(2, 4, 9, 8), randn(6, 4, 3, 3), randn(6))", 1e-5),
    reach=_reach,
    spreads=True,
    products=True,
)

REFERENCES = {
    **each("convolution _convolution", _FORWARD),
    "convolution_backward": replace(
        _FORWARD,
        formula=_backward,
        serial=True,
        exemptions=[replace(_WINOGRAD, elements=_within_winograds_error)],
    ),
}
