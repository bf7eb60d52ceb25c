"""Pooling, and its gradients."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from harness.numerics import OWN_ERROR_LIMIT, Rounding
from harness.ops.recorded import Arguments, HostTensor, Key, Values
from harness.ops.references.base import (
    Cut,
    Exemption,
    Identity,
    Lookup,
    Picks,
    Reference,
    Sample,
    Tile,
    each,
    in_range,
)
from harness.ops.references.convolution import Windows, per_axis
from harness.ops.references.scatters import ACCUMULATING, SUMMED_IN_DTYPE

_Sizes = Sequence[int]
_LONGEST_AXIS = 2048
"""Torch replays average pooling over a longer axis, because the averaging matrix would be too large."""


def planes(axes: int) -> Callable[[Arguments], list[Cut]]:
    def cuts(args: Arguments) -> list[Cut]:
        names = [name for name, x in args.items() if isinstance(x, HostTensor)]
        return [dict.fromkeys((*names, 0, 1), axis) for axis in range(len(args[names[0]].shape) - axes)]

    return cuts


def _flat(x: Values, axes: int) -> Values:
    return x.reshape(*x.shape[:-axes], math.prod(x.shape[-axes:]))


def max_pool(
    axes: int,
    self: Values,
    kernel_size: _Sizes,
    stride: _Sizes,
    padding: _Sizes,
    dilation: _Sizes,
    ceil_mode: bool,
) -> tuple[Values, Values]:
    windows = Windows.of(per_axis(kernel_size, axes), stride or kernel_size, padding, dilation)
    image = self.shape[-axes:]
    x = windows.padded(self * 1.0, -np.inf)
    places = windows.padded(np.arange(math.prod(image)).reshape(image), -1)
    best, ids = np.array(-np.inf), np.array(-1)
    for _, met in windows.positions(windows.counts(image, ceil_mode)):
        better = (x[met] > best) | np.isnan(x[met]) | (ids < 0)
        best, ids = np.where(better, x[met], best), np.where(better, places[met], ids)
    return best, ids


def outside_window(self, kernel_size, stride, padding, dilation, r1):  # type: ignore[no-untyped-def]
    axes, outside = int(np.size(kernel_size)), np.zeros(r1.shape, bool)
    if 1 < axes <= self.ndim - 1:
        # NumPy 2.4.6 unravels a large array wrongly if its last axis has length 1.
        places = [x.reshape(r1.shape) for x in np.unravel_index(r1.astype(int).ravel(), self.shape[-axes:])]
        steps, pads, gaps = (np.broadcast_to(x, axes) for x in (stride or kernel_size, padding, dilation))
        for axis, window in enumerate(np.indices(r1.shape[-axes:])):
            at = places[axis] - (window * steps[axis] - pads[axis])
            outside |= (at < 0) | (at >= kernel_size[axis] * gaps[axis]) | (at % gaps[axis] != 0)
    return outside * 1.0


def _add_at_indices(axes: int, grad_output: Values, self: Lookup, indices: Values) -> Values:
    size, count = math.prod(self.shape[-axes:]), math.prod(self.shape[:-axes])
    places = in_range(indices).reshape(count, -1) + size * np.arange(count)[:, None] if count else indices
    return np.bincount(places.ravel(), grad_output.ravel(), count * size).reshape(self.shape) * 1.0


def _max_pool2d_backward(
    grad_output: Values,
    self: Values,
    kernel_size: _Sizes,
    stride: _Sizes,
    padding: _Sizes,
    dilation: _Sizes,
    ceil_mode: bool,
) -> Values:
    ids = max_pool(2, self, kernel_size, stride, padding, dilation, ceil_mode)[1]
    return _add_at_indices(2, grad_output, self, ids)  # type: ignore[arg-type]


def _mean_matrix(starts: Values, ends: Values, size: int, divisors: Values) -> Values:
    """The matrix that averages one axis."""
    places = np.arange(size)
    return ((places >= starts[:, None]) & (places < ends[:, None])) / divisors[:, None]


def _average(x: Values, matrices: Sequence[Values], grad_output: Values | None) -> Values:
    """Applies one matrix to each spatial axis of `x`. With `grad_output`, returns the gradient instead."""
    if grad_output is not None:
        x, matrices = grad_output, [matrix.T for matrix in matrices]
    if not np.isfinite(x).all():
        raise NotImplementedError  # The matrices' zeros would spread NaN.
    for matrix in matrices:
        x = np.tensordot(x, matrix, (x.ndim - len(matrices), 1))
    return x


def _avg_pool(
    axes: int,
    self: Values,
    kernel_size: _Sizes,
    stride: _Sizes,
    padding: _Sizes,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
    grad_output: Values | None = None,
) -> Values:
    if self.dtype.kind != "f" or max(self.shape[-axes:]) > _LONGEST_AXIS:
        raise NotImplementedError
    windows = Windows.of(per_axis(kernel_size, axes), stride or kernel_size, padding, 1)
    image = self.shape[-axes:]
    matrices = []
    for axis, count in enumerate(windows.counts(image, ceil_mode)):
        size, pad = image[axis], windows.padding[axis]
        starts = np.arange(count) * windows.stride[axis] - pad
        ends = np.minimum(starts + windows.kernel[axis], size + pad)
        counted = ends - starts if count_include_pad else np.minimum(ends, size) - np.maximum(starts, 0)
        matrices.append(_mean_matrix(starts, ends, size, np.ones(count) if divisor_override else counted))
    return _average(self, matrices, grad_output) / (divisor_override or 1)


def _adaptive_avg_pool(
    axes: int, self: Values, output_size: _Sizes = (), grad_output: Values | None = None
) -> Values:
    if max(self.shape[-axes:]) > _LONGEST_AXIS:
        raise NotImplementedError
    matrices = []
    for size, count in zip(self.shape[-axes:], output_size or np.shape(grad_output)[-axes:], strict=True):  # type: ignore[arg-type]
        starts, ends = np.arange(count) * size // count, -(-np.arange(1, count + 1) * size // count)
        matrices.append(_mean_matrix(starts, ends, size, ends - starts))
    return _average(self, matrices, grad_output)


def _in_a_moved_window(r: Rounding, tile: Tile, key: Key, got: Values) -> Values:
    """Marks the maxima of a fractional pool that come from a window that rounding may have moved.

    The kernel computes each window's start in the dtype, and then rounds it down.
    """
    args, values, ids = tile.args, tile.whole.results[0], tile.whole.results[1]
    assert values
    assert ids
    x, axes = args["self"], len(args["output_size"])
    image, places = x.shape[-axes:], np.clip(ids.raw, 0, math.prod(x.shape[-axes:]) - 1)
    draws = args["random_samples"][: len(x) if x.ndim > axes + 1 else 1].reshape(*x.shape[:-axes], axes)
    coordinates = (at.reshape(got.shape) for at in np.unravel_index(places.ravel(), image))
    may_move, inside = np.zeros(got.shape, bool), np.ones(got.shape, bool)
    for axis, at in enumerate(coordinates):
        kernel, count = args["kernel_size"][axis], args["output_size"][axis]
        # The draws of a 2-D pool are in the order (width, height).
        draw = draws[..., axes - 1 - axis if axes == 2 else axis].reshape(*x.shape[:-axes], *[1] * axes)
        numbers = np.arange(count).reshape(-1, *[1] * (axes - 1 - axis))
        step, slack = (image[axis] - kernel) / max(1, count - 1), OWN_ERROR_LIMIT * r.u * r.shrink
        first, last = (
            np.floor((numbers + draw) * step * (1 + sign * slack))
            - np.floor(draw * step * (1 - sign * slack))
            for sign in (-1, 1)
        )
        first, last = (np.where(numbers == count - 1, image[axis] - kernel, end) for end in (first, last))
        may_move |= first != last
        inside &= (first <= at) & (at < last + kernel)
    picked = np.take_along_axis(_flat(x, axes), _flat(places, axes), -1).reshape(got.shape)
    return may_move & inside & (picked == values.wide())


def _references(axes: int) -> dict[str, Reference]:
    def sample(function: str, gain: float = 1e-6) -> Sample:
        return Sample(f"F.{function}{axes}d(randn(2, 2{', 7' * axes}), 3)", gain)

    def averaging(formula: Callable[..., Any], function: str) -> Reference:
        formula = functools.partial(formula, axes)
        return replace(SUMMED_IN_DTYPE, formula=formula, cuts=planes(axes), sample=sample(function, 1e-5))

    maximum = Reference(
        cuts=planes(axes), exact=True, picks=Picks(lambda args: (_flat(args["self"], axes), -1))
    )
    to_indices = replace(
        ACCUMULATING,
        formula=functools.partial(_add_at_indices, axes),
        cuts=planes(axes),
        sample=sample("max_pool", gain=1e-5),
        lookups=("self",),
    )
    in_window = Identity(outside_window, "An index points outside its window", lambda r, tile: 0.0)
    return {
        f"max_pool{axes}d_with_indices": replace(
            maximum,
            formula=functools.partial(max_pool, axes),
            sample=sample("max_pool"),
            identities=[in_window],
        ),
        f"adaptive_max_pool{axes}d": replace(maximum, sample=sample("adaptive_max_pool")),
        f"fractional_max_pool{axes}d": replace(
            maximum,
            cuts=None,
            sample=Sample(f"F.fractional_max_pool{axes}d(randn(2, 2{', 7' * axes}), 2, 4)", 1e-6),
            exemptions=[Exemption(_in_a_moved_window, "right")],
        ),
        f"max_pool{axes}d_with_indices_backward": to_indices,
        **each(f"adaptive_max_pool{axes}d_backward fractional_max_pool{axes}d_backward", to_indices),
        **each(f"avg_pool{axes}d avg_pool{axes}d_backward", averaging(_avg_pool, "avg_pool")),
        **each(
            f"_adaptive_avg_pool{axes}d _adaptive_avg_pool{axes}d_backward",
            averaging(_adaptive_avg_pool, "adaptive_avg_pool"),
        ),
    }


_ON_MPS = Sample("F.max_pool2d(randn(2, 2, 7, 7), 3)", 1e-5, "mps")

REFERENCES = {
    **_references(2),
    **_references(3),
    "max_pool2d": Reference(functools.partial(max_pool, 2), cuts=planes(2), sample=_ON_MPS, exact=True),
    "max_pool2d_backward": Reference(_max_pool2d_backward, cuts=planes(2), sample=_ON_MPS),
}
