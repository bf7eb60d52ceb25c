"""Matrix products and reductions."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from harness import numerics
from harness.core import FORMATS
from harness.numerics import Rounding, Sum
from harness.ops.recorded import Arguments, Key, RecordedCall, Values
from harness.ops.references import errors
from harness.ops.references.base import (
    Cut,
    Exemption,
    Matmul,
    Reference,
    Sample,
    Tile,
    axes_of,
    each,
    other_axes,
)
from harness.ops.references.scatters import SUMMED_IN_DTYPE
from reference import in_threads

_DOT_COST, _COLUMN_COST = 100, 4
"""The cost of computing one element alone: in elements of a whole matmul, and in columns that are squared."""
_CACHED_ELEMENTS, _FEWEST_COLUMNS = 1 << 18, 32
"""The size of a part of a matrix. In fp64 it fits in the cache, and it is enough for an efficient matmul."""


def _product(
    left: Values, right: Values, bias: Values | None = None, beta: Any = 1, alpha: Any = 1
) -> Values:
    if (
        left.itemsize == right.itemsize == 1
    ):  # These sums are exact in fp64, for which NumPy has a fast matmul.
        return _added(
            (left.astype(np.float64) @ right.astype(np.float64)).astype(np.int64), bias, beta, alpha
        )
    if left.dtype.kind not in "fc":
        left, right = left.astype(np.int64), right.astype(np.int64)
    return _added(left @ right, bias, beta, alpha)


def _product_in_parts(args: Arguments) -> Values | None:
    """For a few rows times a large matrix. In fp64, the whole matrix would not stay in the cache."""
    left, right, bias = args["left"], args["right"], args["bias"]
    is_plain = len(left.shape) == len(right.shape) == 2 and left.dtype in FORMATS and right.dtype in FORMATS
    if not is_plain or right.size <= _CACHED_ELEMENTS or left.size > right.size:
        return None
    x, (terms, columns) = left.wide(), right.shape
    y, step = np.empty((len(x), columns)), max(_FEWEST_COLUMNS, _CACHED_ELEMENTS // terms)
    parts = [slice(start, start + step) for start in range(0, columns, step)]
    in_threads(lambda part: np.matmul(x, right[:, part].wide(), out=y[:, part]), parts)
    return _added(y, bias and bias.wide(), args.get("beta", 1), args.get("alpha", 1))


def _added(y: Values, bias: Values | None, beta: Any, alpha: Any) -> Values:
    y = y if alpha == 1 else alpha * y
    return y if bias is None or beta == 0 else y + beta * bias


def _product_cuts(args: Arguments) -> list[Cut]:
    left, right = len(args["left"].shape), len(args["right"].shape)
    cuts: list[Cut] = [dict.fromkeys(("left", "right", "bias", 0), axis) for axis in range(-left, -2)]
    if left > 1:
        rows = -2 if right > 1 else -1
        cuts.append({"left": -2, "bias": rows, 0: rows})
    if right > 1:
        cuts.append({"right": -1, "bias": -1, 0: -1})
    return [*cuts, {"left": -1, "right": -min(2, right), 0: None}]


def _product_error(r: Rounding, tile: Tile, key: Key) -> Values:
    args, y, spread = tile.whole.args, tile.y(key), errors.spread(tile, key)

    def repeated() -> Any:
        left, right = (np.abs(tile.pieces[0][name].wide()) for name in ("left", "right"))
        if (left == np.round(left)).all() and (right == np.round(right)).all():
            return 0.0  # Integers add up exactly.
        rows = numerics.repetition(left)
        columns = numerics.repetition(right.swapaxes(-1, -min(2, right.ndim)))
        return rows[..., None] * columns[..., None, :] if min(left.ndim, right.ndim) > 1 else rows * columns

    def partial() -> Values:
        def of_piece(piece: Tile) -> Values:
            return abs(args.get("alpha", 1)) * numerics.partial_products(
                piece.args["left"], piece.args["right"]
            )

        return errors.cached(tile, "partial", lambda: errors.across_pieces(tile, key, of_piece))

    terms = args["left"].shape[-1] * (2 if np.iscomplexobj(y) else 1)  # Each part adds two real products.
    error = numerics.sum_error(
        r, Sum(max(1, terms), y, spread, partial, lambda: errors.cached(tile, "repeated", repeated))
    )
    if args.get("bias") is not None:  # The product may be rounded before the bias is added.
        error += r.u * spread
    return error


def _product_lower_bound(r: Rounding, tile: Tile, key: Key) -> Any:
    """A quick lower bound, from only the first sixteenth of the terms. That is nearly always enough."""
    args, terms = tile.pieces[0], tile.whole.args["left"].shape[-1]
    first = slice(terms // 16 + 1)
    right = args["right"][..., first, :] if len(args["right"].shape) > 1 else args["right"][first]
    left = np.abs(args.get("alpha", 1) * args["left"][..., first].wide())
    bound = np.asarray(np.square(left) @ np.square(np.abs(right.wide())), np.float64)
    np.sqrt(bound, out=bound)
    bound += np.abs(tile.y(key))
    bound *= r.product(terms)
    return bound


def _product_elements(args: Arguments, shape: tuple[int, ...], index: tuple[Values, ...]) -> Arguments | None:
    """Selects some elements of a matmul, as a batch of dot products."""
    left, right, bias = args["left"], args["right"], args["bias"]
    worth_it = math.prod(shape) / _DOT_COST + math.prod(right.shape[-1:]) / _COLUMN_COST
    if not len(left.shape) == len(right.shape) == len(shape) > 1 or len(index[0]) > worth_it:
        return None
    rows, columns = left.raw[index[:-1]], right.raw.swapaxes(-1, -2)[(*index[:-2], index[-1])]
    selected = {
        "left": left.holding(rows[:, None]),
        "right": right.holding(columns[..., None]),
        "bias": bias and bias.holding(np.broadcast_to(bias.raw, shape)[index][:, None, None]),
    }
    return args | selected


def _matmul(
    sample: Sample, left: str, right: str, bias: str = "bias", transposed: bool = False, by_rows: bool = False
) -> Reference:
    def prepare(call: RecordedCall) -> RecordedCall:
        args = call.args
        matrix = args[right].holding(args[right].raw.T) if transposed else args[right]
        # The factors are converted to the result's type.
        convert = int if not args[left].format else complex if "complex" in args[left].dtype else float
        factors: Arguments = {name: convert(args[name]) for name in ("alpha", "beta") if name in args}
        return replace(call, args={"left": args[left], "right": matrix, "bias": args.get(bias), **factors})

    return Reference(
        _product,
        _product_error,
        _product_lower_bound,
        _product_cuts,
        prepare=prepare,
        sample=sample,
        products=True,
        matmul=Matmul(left, right, bias),
        elements=_product_elements,
        unwidened=_product_in_parts,
        stacks="rows" if by_rows else None,
    )


def _grouped_product(self: Values, mat2: Any, offs: Values | None = None) -> Values:
    """The matmuls of a mixture of experts. `offs` says where each expert's slice of a 2-D operand ends."""
    if offs is None:
        return self @ mat2[...]
    groups = [slice(*ends) for ends in itertools.pairwise([0, *offs.tolist()])]
    if self.ndim == 3:
        return np.concatenate([x @ mat2[:, group] for x, group in zip(self, groups, strict=True)], 1)
    if len(mat2.shape) == 2:
        return np.stack([self[:, group] @ mat2[group] for group in groups])
    used = [self[group] @ mat2[n] for n, group in enumerate(groups) if group.stop > group.start]
    return np.concatenate([np.empty((0, mat2.shape[-1])), *used])


def _drop_after_groups(call: RecordedCall) -> RecordedCall:
    """Drops the result's rows or columns after the last group, whose values torch does not specify."""
    y, ends = call.results[0], call.args.get("offs")
    if not y or not ends or not ends.size or len(y.shape) == 3:
        return call
    if len(call.args["self"].shape) == 2:
        return replace(call, results={0: y[: ends.raw[-1]]})
    return replace(call, results={0: replace(y[:, : ends.raw[-1]], source=f"{y.source}[:, :{ends.raw[-1]}]")})


def _grouped_error(r: Rounding, tile: Tile, key: Key) -> Values:
    terms = max(1, tile.whole.args["self"].shape[-1])
    total = errors.linear_sum(tile, key, terms, lambda: errors.partial_sums_over(tile, key, "self", [-1]))
    return numerics.sum_error(r, total)


def _reduced_count(args: Arguments) -> int:
    shape = args["self"].shape
    return math.prod(shape[axis] for axis in axes_of(args.get("dim"), len(shape)))


def _prepare_sum(average: bool) -> Callable[[RecordedCall], RecordedCall]:
    def prepare(call: RecordedCall) -> RecordedCall:
        count, y = _reduced_count(call.args), call.results[0]
        factor = (1 / count if count else math.nan) if average else None
        return call.with_args(
            factor=factor, integers=not (y and y.format), keepdim=call.args.get("keepdim", False)
        )

    return prepare


def _addends(x: Values, integers: bool) -> Values:
    return x.astype(np.int64 if integers else np.result_type(x.dtype, np.float64), copy=False)


def _sum(
    self: Values, integers: bool, factor: float | None, dim: Any = None, keepdim: bool = False
) -> Values:
    total = _addends(self, integers).sum(axes_of(dim, self.ndim), keepdims=keepdim)
    return total if factor is None else total * factor


def _sum_error(r: Rounding, tile: Tile, key: Key) -> Values:
    def of_piece(piece: Tile) -> Values:
        x, shape = piece.args["self"], piece.y(key).shape
        axes = axes_of(piece.args.get("dim"), x.ndim)
        terms = np.moveaxis(x, axes, range(-len(axes), 0)).reshape(*shape, -1) * 1.0
        return Sum.of(terms).partial() * (piece.args["factor"] or 1)

    terms = _reduced_count(tile.whole.args)
    total = errors.linear_sum(
        tile, key, max(1, terms), lambda: errors.across_pieces(tile, key, of_piece) if terms else 0.0
    )
    return errors.of_sum(r, total)


def _cumsum(self: Values, dim: int, integers: bool) -> Values:
    return _addends(self, integers).cumsum(dim if self.ndim else 0).reshape(self.shape)


def _cumsum_error(r: Rounding, tile: Tile, key: Key) -> Values:
    """The error of a scan that rounds a few partial sums to 16 bits. Rounding all (CUDA) gets a warning."""
    x, y, dim = np.atleast_1d(tile.args["self"]), np.atleast_1d(tile.y(key)), tile.args["dim"]
    terms, spread = np.ones(x.shape).cumsum(dim), np.atleast_1d(errors.spread(tile, key))
    partial_sums = np.sqrt((np.abs(y) ** 2 + 4 * np.abs(x * 1.0) ** 2).cumsum(dim))
    per_add = r.u if r.sums_in_dtype else numerics.A
    bias = numerics.serial_bias(r, terms, y, spread, lambda: errors.repeated(tile, x.shape[dim]), per_add)
    # A parallel scan adds the sums of windows, each of which is the difference of two running sums.
    # On each of its levels, their errors add up as the terms do.
    windows = 2 * (np.maximum.accumulate(np.abs(y), dim) + spread)
    few = math.sqrt(numerics.thresholds.SHORT_SUM) / 2 * windows
    return (np.fmin(r.u * partial_sums, r.u * few + per_add * partial_sums) + bias).reshape(tile.y(key).shape)


def _norm(self: Values, ord: float = 2, dim: Any = None, keepdim: bool = False) -> Values:
    sizes, axes = np.abs(self), axes_of(dim, self.ndim)
    if math.isinf(ord):
        return sizes.max(axes, keepdims=keepdim, initial=0) if ord > 0 else sizes.min(axes, keepdims=keepdim)
    if ord == 0:
        return (sizes != 0).sum(axes, keepdims=keepdim) * 1.0
    return (sizes**ord).sum(axes, keepdims=keepdim) ** (1 / ord)


def _norm_of_parts(args: Arguments, a: Values, b: Values) -> Values:
    return _norm(np.stack([a, b]), args.get("ord") or 1, 0)


def _norm_error(r: Rounding, tile: Tile, key: Key) -> Values:
    y, terms = tile.y(key), max(1, _reduced_count(tile.whole.args))
    bias = numerics.serial_bias(r, terms, y, None, lambda: errors.repeated(tile, terms))
    return bias + y * (numerics.input_error(r, terms) + numerics.exp_error(np.log(np.maximum(y, r.floor))))


def _default_keepdim(call: RecordedCall) -> RecordedCall:
    return call.with_args(keepdim=call.args.get("keepdim", False))


def _linear_backward(
    self: Values, grad_output: Values, weight: Values, output_mask: Sequence[bool]
) -> tuple[Values | None, ...]:
    grads = grad_output.reshape(-1, grad_output.shape[-1])
    grad_input = grad_output @ weight if output_mask[0] else None
    return grad_input, grads.T @ self.reshape(len(grads), -1) if output_mask[1] else None, grads.sum(0)


def _linear_backward_error(r: Rounding, tile: Tile, key: Key) -> Values:
    if key == 2:
        return errors.of_bias_gradient(r, tile, -1)
    shape = tile.whole.args["grad_output"].shape
    axes = [len(shape) - 1] if key == 0 else range(len(shape) - 1)
    terms = max(1, math.prod(shape[axis] for axis in axes))
    total = errors.linear_sum(
        tile, key, terms, lambda: errors.partial_sums_over(tile, key, "grad_output", axes)
    )
    return numerics.sum_error(r, total)


def _weight_as_matrix(call: RecordedCall) -> RecordedCall:
    """Turns a weight that is a vector into a matrix of one row."""
    weight, grad = call.args["weight"], call.args["grad_output"]
    return call if len(weight.shape) > 1 else call.with_args(weight=weight[None], grad_output=grad[..., None])


def _linear_backward_cuts(args: Arguments) -> list[Cut]:
    rank = len(args["self"].shape)
    rows: list[Cut] = [{"self": axis, "grad_output": axis, 0: axis, 1: None} for axis in range(rank - 1)]
    outputs: Cut = {"grad_output": -1, "weight": -2, 0: None, 1: -2, 2: -1}
    return [*rows, outputs, {"self": -1, "weight": -1, 0: -1, 1: -1}]


def _reduction_lower_bound(r: Rounding, tile: Tile, key: Key) -> Any:
    return r.of_fp32().product(_reduced_count(tile.whole.args)) * np.abs(tile.y(key))


def _summed_cuts(args: Arguments) -> list[Cut]:
    return other_axes(args, summed=True)


def _log_sum_error(r: Rounding, tile: Tile, key: Key) -> Values:
    """The error of `logsumexp`. A relative error in the sum is an absolute error in its logarithm."""
    return errors.measured(r, tile, key) + numerics.input_error(r, errors.fan_in(tile))


def _is_scanned_in_dtype(r: Rounding, tile: Tile, key: Key, got: Values) -> Values:
    """Marks what CUDA's `logcumsumexp` gives by rounding its running result to 16 bits after each term."""
    x, dim = tile.args["self"], tile.args["dim"]
    if tile.whole.kernels != "cuda" or r.out.size > 2 or not x.ndim:
        return np.array(False)
    scanned = np.moveaxis(x, dim, 0).copy()
    for i in range(1, len(scanned)):
        scanned[i : i + 1] = numerics.round_to(r.out, np.logaddexp(scanned[i - 1 : i], scanned[i : i + 1]))
    y = np.moveaxis(scanned, 0, dim)
    return np.abs(got - y) <= numerics.OWN_ERROR_LIMIT * numerics.stored(r, np.abs(y), r.u)


def _fft_c2c(self: Values, dim: Sequence[int], normalization: int, forward: bool) -> Values:
    """In NumPy, because torch's FFT on the CPU can crash while it replays a GPU's call."""
    if not dim or not self.size:
        raise NotImplementedError
    y = np.fft.fftn(self, axes=dim) if forward else np.fft.ifftn(self, axes=dim, norm="forward")
    return y / math.prod(self.shape[axis] for axis in dim) ** (normalization / 2)


def _fft_error(r: Rounding, tile: Tile, key: Key) -> Values:
    """The error of an FFT. Each pass mixes all the values of a transform, and rounds them."""
    y, axes = tile.y(key), tuple(tile.args["dim"])
    passes = 2 + math.log2(max(math.prod(x.shape[axis] for axis in axes) for x in (y, tile.args["self"])))
    sizes = np.abs(y)
    # The errors of a few large values do not spread evenly.
    mixed = np.sqrt(np.mean(sizes**2, axes, keepdims=True)) + sizes.max(axes, keepdims=True) / 16
    return (r.u + 2 * numerics.A) * math.sqrt(passes) * (mixed + sizes)


def _fft_reach(tile: Tile, key: Key) -> Values:
    return np.isnan(tile.args["self"]).any(tuple(tile.args["dim"]), keepdims=True)


_FFT = Reference(
    None,
    _fft_error,
    _fft_error,
    other_axes,
    sample=Sample("torch.fft.rfft(randn(3, 64))"),
    spreads=True,
    reach=_fft_reach,
)

_LOG_SUM = Reference(
    None,
    _log_sum_error,
    errors.measured_lower_bound,
    other_axes,
    sample=Sample("randn(9, 30).logsumexp(1)"),
    masks=True,
)

_SUM = Reference(
    _sum,
    _sum_error,
    _reduction_lower_bound,
    _summed_cuts,
    prepare=_prepare_sum(False),
    sample=Sample("randn(9, 300).sum(1)", 1e-5),
    stacks="axes",
)

REFERENCES = {
    "mm": _matmul(Sample("randn(9, 512) @ randn(512, 24)", 1e-5), "self", "mat2", by_rows=True),
    **each("bmm _int_mm", _matmul(Sample("randn(2, 9, 64) @ randn(2, 64, 8)", 1e-5), "self", "mat2")),
    "mv": _matmul(Sample("randn(40, 64) @ randn(64)", 1e-5), "self", "vec"),
    "dot": _matmul(Sample("rand(64) @ rand(64)", 1e-5), "self", "tensor"),
    "addmm": _matmul(
        Sample("F.linear(randn(9, 64), randn(8, 64), randn(8))", 1e-5), "mat1", "mat2", "self", by_rows=True
    ),
    "addmv": _matmul(Sample("randn(40).addmv(randn(40, 64), randn(64))", 1e-5), "mat", "vec", "self"),
    "baddbmm": _matmul(
        Sample("randn(8).baddbmm(randn(2, 9, 64), randn(2, 64, 8))", 1e-5), "batch1", "batch2", "self"
    ),
    "linear": _matmul(
        Sample("F.linear(randn(9, 64), randn(8, 64))", 1e-5, "mps"),
        "input",
        "weight",
        transposed=True,
        by_rows=True,
    ),
    "_grouped_mm": Reference(
        _grouped_product,
        _grouped_error,
        errors.nothing,
        prepare=_drop_after_groups,
        sample=Sample(
            "torch._grouped_mm(randn(24, 32), randn(2, 32, 16), torch.tensor([8, 24]).int())", 1e-5
        ),
        products=True,
        lookups=("mat2",),
    ),
    "linear_backward": Reference(
        _linear_backward,
        _linear_backward_error,
        cuts=_linear_backward_cuts,
        prepare=_weight_as_matrix,
        sample=Sample("F.linear(randn(9, 64), randn(8, 64), randn(8))", 1e-5, "mps"),
        products=True,
    ),
    **each(
        "matmul _addmm_activation",
        Reference(
            sample=Sample("torch._addmm_activation(*map(torch.randn, [8, (9, 64), (64, 8)]))"), products=True
        ),
    ),
    **each(
        "addbmm _trilinear",
        replace(
            SUMMED_IN_DTYPE,
            sample=Sample("F.bilinear(randn(5, 6), randn(5, 7), randn(8, 6, 7))"),
            products=True,
        ),
    ),
    **each(
        "_sparse_mm_reduce_impl _sparse_mm_reduce_impl_backward",
        replace(
            SUMMED_IN_DTYPE,
            sample=Sample("torch.sparse.mm(torch.randn(9, 8).to_sparse_csr(), torch.randn(8, 7), 'sum')"),
            ignored={1: "It holds the places of maxima. If they are wrong, so is the gradient."},
        ),
    ),
    "sum": _SUM,
    "mean": replace(_SUM, prepare=_prepare_sum(True), sample=Sample("randn(9, 300).mean(1)", 1e-5)),
    "cumsum": Reference(
        _cumsum,
        _cumsum_error,
        errors.nothing,
        lambda args: other_axes(args | {"keepdim": True}),
        prepare=_prepare_sum(False),
        sample=Sample("randn(9, 30).cumsum(1)", 1e-5),
        serial=True,
        narrow="sums",
    ),
    **each(
        "linalg_vector_norm _foreach_norm",
        Reference(
            _norm,
            _norm_error,
            None,
            _summed_cuts,
            _norm_of_parts,
            _default_keepdim,
            Sample("randn(9, 30).norm(dim=1)", 1e-5),
            squares=("self",),
            serial=True,
        ),
    ),
    **each(
        "var std var_mean std_mean",
        Reference(
            cuts=other_axes, sample=Sample("randn(9, 30).var(1)"), squares=("self",), reads_exactly=True
        ),
    ),
    "nansum": replace(SUMMED_IN_DTYPE, sample=Sample("randn(9, 30).nansum(1)"), cuts=other_axes),
    "logsumexp": _LOG_SUM,
    "logcumsumexp": replace(
        _LOG_SUM,
        sample=Sample("randn(9, 30).logcumsumexp(1)"),
        exemptions=[
            Exemption(
                _is_scanned_in_dtype,
                "cheaper_arithmetic",
                "The dtype is the cause: the running result is rounded after each term, so small terms are "
                "lost. Compute it in fp32.",
            )
        ],
    ),
    **each("prod cumprod", Reference(cuts=other_axes, sample=Sample("randn(9, 5).cumprod(1)"))),
    **each("_fft_r2c _fft_c2r", _FFT),
    "_fft_c2c": replace(_FFT, formula=_fft_c2c, sample=Sample("torch.fft.ifft2(randn(3, 6, 9) + 1j).real")),
}
