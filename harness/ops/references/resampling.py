"""Resizing, grid sampling and histograms. A rounded coordinate may fall in another cell."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from harness.numerics import OWN_ERROR_LIMIT, A, Rounding
from harness.ops.recorded import Arguments, HostTensor, Key, RecordedCall, Values
from harness.ops.references import errors
from harness.ops.references.base import Cut, Exemption, Reference, Sample, Tile, along, each
from harness.ops.references.pooling import planes

_COORDINATE_ROUNDINGS = 4
"""How often a coordinate is rounded: when it is shifted, scaled, and reflected or floored."""
_BILINEAR, _BICUBIC, _BORDER, _REFLECTION = 0, 2, 1, 2
"""Torch's numbers for these modes of interpolation and of padding."""
_CUBIC_ROUNDINGS = 16
"""The polynomials that give bicubic weights have intermediate values about this large."""
_GRID_DRAWS = 8
_NEGLIGIBLE_PIXELS = 1 / 16
"""A kernel whose coordinates are off by more than this many pixels gets a warning."""


def _largest_change(tile: Tile, key: Key, name: str, values: Sequence[Values]) -> Values:
    return np.fmax.reduce([np.abs(tile.y_with(key, name, value) - tile.y(key)) for value in values])


def _largest_nearby(sizes: Values, reach: int) -> Values:
    """For each pixel, the largest finite size within `reach` pixels on every axis of the image."""
    sizes = np.nan_to_num(sizes, posinf=0)
    for axis in range(2, sizes.ndim):
        padded = np.pad(sizes, [(reach, reach) if other == axis else (0, 0) for other in range(sizes.ndim)])
        sizes = np.lib.stride_tricks.sliding_window_view(padded, 2 * reach + 1, axis).max(-1)
    return sizes


def _interpolation_error(r: Rounding, tile: Tile, key: Key, reach: int) -> Values:
    """The error of resizing. Coordinates are computed in fp32, and weights may be rounded to the dtype."""
    (name, x), y = next(iter(tile.args.items())), tile.y(key)
    nearby = np.abs(tile.y_with(key, name, _largest_nearby(np.abs(x), reach)))
    # A pixel whose weight is small adds little, however large it is.
    weighted = np.sqrt(r.u * np.abs(tile.y_with(key, name, np.square(x)))) + r.u * np.abs(y)
    shift = A * max(*x.shape[2:], *y.shape[2:])
    error = shift * nearby + np.fmin(r.u * nearby, weighted / 2)
    if name == "grad_output":
        # A shifted coordinate gives a share to a pixel that had none. Shares may be added up in the dtype.
        sizes = np.abs(tile.y_with(key, name, np.abs(x)))
        overlap = max(1.0, math.prod(x.shape[2:]) / math.prod(y.shape[2:]))
        error += shift * _largest_nearby(sizes, reach) + r.u * math.sqrt(overlap) * sizes
    return errors.measured(r, tile, key) + error


def _nearest_arguments(call: RecordedCall, half: int) -> RecordedCall:
    """Gives all nearest ops the same arguments. `steps` is the distance between outputs, in input pixels."""
    args, backward = call.args, "grad_output" in call.args
    sizes = args["input_size"][2:] if backward else args["self"].shape[2:]
    scales = [x for name, x in args.items() if name.startswith("scales")]
    steps = [
        1 / scale if scale else size / count
        for scale, size, count in zip(scales, sizes, args["output_size"], strict=True)
    ]
    kept = {name: args[name] for name in ("self", "grad_output", "output_size") if name in args}
    more = {"sizes": sizes, "steps": HostTensor(np.array(steps), "fp64"), "half": half}
    return replace(call, args=kept | more)


def _nearest(
    sizes: Sequence[int],
    output_size: Sequence[int],
    steps: Values,
    half: int,
    self: Any = None,
    grad_output: Any = None,
) -> Values:
    x = self if grad_output is None else grad_output
    for axis, (size, count, step) in enumerate(zip(sizes, output_size, steps, strict=True), 2):
        ids = np.minimum((np.arange(count) + half / 2) * step, size - 1).astype(int)
        if grad_output is None:
            x = x.take(ids, axis)
        else:
            total = np.zeros((size, *np.moveaxis(x, axis, 0).shape[1:]))
            np.add.at(total, ids, np.moveaxis(x, axis, 0))
            x = np.moveaxis(total, 0, axis)
    return x


def _nearest_error(r: Rounding, tile: Tile, key: Key) -> Values:
    """The error of picking another pixel. Some kernels also ignore the scale if the size stays or doubles."""
    sizes, counts, steps = (np.array(tile.args[name]) for name in ("sizes", "output_size", "steps"))
    plain = np.where((counts == sizes) | (counts == 2 * sizes), sizes / counts, steps)
    # A step that is a power of two is not rounded.
    nudge = _COORDINATE_ROUNDINGS * A * (np.log2(steps) % 1 != 0)
    others = [
        plain,
        *(steps * (1 + nudge * signs) for signs in itertools.product((-1, 1), repeat=len(steps))),
    ]
    error = _largest_change(tile, key, "steps", others)
    if "self" in tile.args:
        return error
    overlap = math.prod(np.ceil(counts / sizes))
    return error + r.u * (1 + overlap / 4) * tile.y_with(key, "grad_output", np.abs(tile.args["grad_output"]))


def _nearest_cuts(args: Arguments) -> list[Cut]:
    return [dict.fromkeys(("self", "grad_output", 0), axis) for axis in (0, 1)]


def _grid_error(r: Rounding, tile: Tile, key: Key, most_pixels: float = _NEGLIGIBLE_PIXELS) -> Values:
    """The error of `grid_sample`. The CPU computes the coordinates, and bicubic weights, in the dtype."""
    grid = tile.args["grid"]
    step = min(_COORDINATE_ROUNDINGS * r.u, most_pixels / max(tile.args["input"].shape[2:]))
    corners = itertools.product((-step, step), repeat=grid.shape[-1])
    shifts = [grid + (1 + np.abs(grid)) * corner for corner in corners]
    change = _largest_change(tile, key, "grid", shifts)
    if step * max(tile.args["input"].shape[2:]) > 1:  # The shift skips pixels, so try smaller ones too.
        nearer = [grid + (shift - grid) * share for shift in shifts for share in (0.25, 0.5)]
        change = np.fmax(change, _largest_change(tile, key, "grid", nearer))
    is_cubic = tile.args["interpolation_mode"] == _BICUBIC
    weight_error = r.u * (_CUBIC_ROUNDINGS if is_cubic else 2)
    if is_cubic and key == 0:  # A weight near zero has as large an error as any.
        change += weight_error * _within_cubic_reach(tile) / 2
    if key == 0 and "grad_output" in tile.args:  # Each pixel's gradient is added up in the dtype.
        # If all samples move the same way, one may enter a pixel as another leaves it.
        signs = np.random.default_rng(0).choice((-step, step), (_GRID_DRAWS, *grid.shape))
        change = np.fmax(change, _largest_change(tile, key, "grid", list(grid + (1 + np.abs(grid)) * signs)))
        grad = tile.args["grad_output"]
        weights, sizes = (
            np.abs(tile.y_with(0, "grad_output", x)) for x in (np.ones_like(grad), np.abs(grad))
        )
        change += r.u * np.sqrt(1 + weights * len(shifts)) * sizes / 2
    if key == 1:  # A coordinate's gradient is added up in the dtype too, over all channels and corners.
        weight_error += r.u * np.sqrt(tile.args["input"].shape[1] * len(shifts)) / 2
        change += weight_error * _cubic_slope_terms(tile.args) if is_cubic else 0
    return errors.measured(r, tile, key) + change + weight_error * errors.term_size(r, tile, key)


def _within_cubic_reach(tile: Tile) -> Values:
    """The size of the values that a bicubic multiplies by its weights, however small those are."""
    args, reach = tile.pieces[0], 2
    bilinear = {"interpolation_mode": 0, "padding_mode": args["padding_mode"] or _BORDER}
    plain = Tile(tile.whole, tile.reference, [args | bilinear])
    if "grad_output" in args:
        return _largest_nearby(plain.y_with(0, "grad_output", np.abs(tile.args["grad_output"])), reach)
    return plain.y_with(0, "input", _largest_nearby(np.abs(tile.args["input"]), reach))


def _cubic_slope_terms(args: Arguments) -> Values:
    """The size of the terms of a coordinate's gradient. Near the border they cancel, or have tiny slopes."""
    grid, sizes = np.nan_to_num(args["grid"]), np.array(args["input"].shape[:1:-1])
    columns, rows = np.moveaxis(np.clip((grid + 1) * sizes / 2, 0, sizes - 1).astype(int), -1, 0)
    pixels = _largest_nearby(np.abs(args["input"]), 2)[np.arange(len(grid))[:, None, None], :, rows, columns]
    terms = np.linalg.norm(pixels * np.moveaxis(args["grad_output"], 1, -1), axis=-1, keepdims=True)
    return terms * sizes / 2


def _may_miss_pixels(r: Rounding, tile: Tile, key: Key, got: Values) -> Values:
    """Whether the image is so large that coordinates in the dtype, as on the CPU, may be whole pixels off."""
    return np.array(
        tile.whole.kernels != "cuda" and r.dtype.roundoff * max(tile.args["input"].shape[2:]) >= 1
    )


def _lost_at_far_pixels(r: Rounding, tile: Tile, key: Key, got: Values) -> Values:
    """Marks the gradients that CUDA loses where the dtype rounds `index + 1` to `index`."""
    if tile.whole.kernels != "cuda" or tile.args["interpolation_mode"] != _BILINEAR:
        return np.array(False)
    first, sizes = 2**r.dtype.digits, tile.args["input"].shape[2:]
    if key == 0:
        return (got == 0) & (np.indices(sizes).max(0) >= first)
    shares = (tile.args["grid"] + 1) / 2
    shares = 1 - np.abs(shares % 2 - 1) if tile.args["padding_mode"] == _REFLECTION else np.clip(shares, 0, 1)
    is_far = shares * sizes[::-1] >= first
    return (got == 0) & (is_far.sum(-1, keepdims=True) > is_far)  # A slope has the other axes' weights.


def _invalid_coordinate(r: Rounding, tile: Tile, key: Key, got: Values) -> Values:
    """Marks the results of a coordinate that is NaN, or too large for an index. Kernels differ on those."""
    grid, size = tile.args["grid"], max(tile.args["input"].shape[2:])
    odd = np.asarray(~(np.abs(grid) * size < min(r.dtype.largest, 1 / A)).all(-1, keepdims=True))
    if key == 1:
        return odd
    odd = np.moveaxis(odd, -1, 1)
    return (
        np.asarray(odd.any(tuple(range(1, odd.ndim)), keepdims=True)) if "grad_output" in tile.args else odd
    )


def _affine_grid_error(r: Rounding, tile: Tile, key: Key) -> Values:
    """The error of `affine_grid`, a sum of `theta` times positions in [-1, 1] with an absolute error."""
    y, theta = tile.y(key), tile.args["theta"]
    return 2 * r.u * np.abs(theta).sum(-1).reshape(len(y), *[1] * (y.ndim - 2), -1)


def _histogram_error(r: Rounding, tile: Tile, key: Key) -> Values:
    """The error of a histogram, in which a value near the edge between two bins may be counted in either."""
    args, x = tile.args, np.sort(tile.args["self"], None)
    if "density" in args:
        edges = tile.y(1)
    else:
        low, high = (x[0], x[-1]) if args["min"] == args["max"] and x.size else (args["min"], args["max"])
        edges = np.linspace(low, high, args["bins"] + 1)
    width = _COORDINATE_ROUNDINGS * r.u * np.abs(edges).max()
    if key == 1:
        return np.full(edges.shape, width)
    near = np.searchsorted(x, edges + width, "right") - np.searchsorted(x, edges - width)
    step = edges[1] - edges[0]
    if np.log2(step) % 1 == 0 and edges[0] % step == 0:  # Then a value on an edge is divided exactly.
        near -= np.searchsorted(x, edges, "right") - np.searchsorted(x, edges)
    near[[0, -1]] = 0
    weights = np.ones(x.shape) if args.get("weight") is None else args["weight"]
    each_value = np.abs(weights).max(initial=0) / (
        abs(weights.sum()) * np.diff(edges) if args.get("density") else 1
    )
    summing = errors.measured if "density" in args else errors.measured_lower_bound
    return (near[:-1] + near[1:]) * each_value / OWN_ERROR_LIMIT + summing(r, tile, key)


def _interpolating(names: str, axes: int, mode: str, reach: int = 1) -> dict[str, Reference]:
    backward = Reference(
        error=partial(_interpolation_error, reach=reach),
        lower_bound=errors.measured_lower_bound,
        sample=Sample(f"F.interpolate(randn(2, 2{', 5' * axes}), 8, mode='{mode}')"),
        spreads=True,
    )
    forward = replace(backward, cuts=planes(axes))
    backward_names = " ".join(f"{name}_backward" for name in names.split())
    return each(names, forward) | each(backward_names, replace(backward, narrow="sums"))


def _nearest_references(name: str, mode: str, half: int) -> dict[str, Reference]:
    forward = Reference(
        _nearest,
        _nearest_error,
        errors.nothing,
        _nearest_cuts,
        prepare=partial(_nearest_arguments, half=half),
        sample=Sample(f"F.interpolate(randn(2, 2, 5, 5), 8, mode='{mode}')", 1e-5),
        fp32_steps=True,
    )
    both = {"": forward, "_backward": replace(forward, narrow="sums")}
    return {f"{name}{axes}d{suffix}": entry for axes in (1, 2, 3) for suffix, entry in both.items()}


_GRID = Reference(
    error=_grid_error,
    lower_bound=errors.measured_lower_bound,
    cuts=along(0, "input", "grid", "grad_output", 0, 1),
    sample=Sample("F.grid_sample(randn(2, 3, 5, 5), 2 * rand(2, 4, 4, 2) - 1, align_corners=False)"),
    exemptions=[
        errors.loses_precision(
            partial(_grid_error, most_pixels=math.inf),
            "The dtype is the cause: it rounds the coordinates. Sample in fp32.",
        ),
        Exemption(_invalid_coordinate, "unspecified"),
    ],
    spreads=True,
)

REFERENCES = {
    **_interpolating("upsample_linear1d", 1, "linear"),
    **_interpolating("upsample_bilinear2d _upsample_bilinear2d_aa", 2, "bilinear"),
    **_interpolating(
        "upsample_bicubic2d _upsample_bicubic2d_aa _upsample_lanczos2d_aa", 2, "bicubic", reach=2
    ),
    **_interpolating("upsample_trilinear3d", 3, "trilinear"),
    **_nearest_references("upsample_nearest", "nearest", half=0),
    **_nearest_references("_upsample_nearest_exact", "nearest-exact", half=1),
    **each("grid_sampler_2d grid_sampler_3d", _GRID),
    **each(
        "grid_sampler_2d_backward grid_sampler_3d_backward",
        replace(
            _GRID,
            exemptions=[
                Exemption(
                    _lost_at_far_pixels,
                    "cheaper_arithmetic",
                    "The dtype is the cause: it cannot tell neighbouring pixels apart beyond 2,048 in fp16, "
                    "or 256 in bf16, so their gradient is lost. Sample in fp32.",
                ),
                *_GRID.exemptions,
                Exemption(_may_miss_pixels, "unspecified"),
            ],
            narrow="sums",
        ),
    ),
    "affine_grid_generator": Reference(
        error=_affine_grid_error,
        sample=Sample("F.affine_grid(randn(2, 2, 3), [2, 1, 7, 7], align_corners=False)", 1e-5),
        products=True,
    ),
    **each("histc histogram", Reference(error=_histogram_error, sample=Sample("torch.randn(99).histc(8)"))),
}
