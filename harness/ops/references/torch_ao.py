"""The ops of `torch.ao`'s quantised layers. ATen's ops on quantised tensors keep their own references."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from harness.core import FP16, FP32
from harness.numerics import A, round_to
from harness.ops.grids import NEAR_TIE, Quantised, Rounded, give_or_take
from harness.ops.recorded import Arguments, HostTensor, RecordedCall, Values
from harness.ops.references import convolution, embeddings, pooling
from harness.ops.references.base import Reference, Step, each, in_range
from harness.ops.references.dequantised import PRODUCT, floats, followed_by, in_steps, known, product
from harness.ops.verdicts import NotChecked

_SMALLEST_STEP = float(np.float32(6.1e-5))
"""Dynamic quantisation never picks a smaller scale."""
_PROBED_OUTPUTS = 64
_SATURATED = (
    "That is what 16-bit saturation gives: an x86 CPU without VNNI adds pairs of products in 16 bits. "
    "Quantise with reduce_range=True, and calibrate on inputs that are as large as these."
)
_SCALES, _ZERO_POINTS = (
    ("output_scale", "Y_scale_i", "scale"),
    ("output_zero_point", "Y_zero_point_i", "zero_point"),
)


def _activation(call: RecordedCall) -> Callable[[Values], Values] | None:
    if "leaky_relu" in call.op:
        return lambda y: np.where(y < 0, y * call.args["negative_slope"], y)
    return np.tanh if "_tanh" in call.op else (lambda y: np.maximum(y, 0)) if "_relu" in call.op else None


def _output_parameters(call: RecordedCall) -> Iterator[Step]:
    """The codes are read with the result's own scale and zero point, so those must be the ones asked for."""
    y, args = call.results[0], call.args
    for name, names in (("scale", _SCALES), ("zero_point", _ZERO_POINTS)):
        asked = next((args[x] for x in (*names, f"{name}s") if args.get(x) is not None), None)
        if isinstance(y, Quantised) and asked is not None:
            asked = np.ravel(asked.wide() if isinstance(asked, HostTensor) else asked).astype(np.float64)
            yield known(asked, floats(getattr(y, name).ravel()), f"the result's {name}")


def _saturation(
    call: RecordedCall, x: Quantised, weight: Quantised, y: Rounded, terms: Callable[[Any], Any]
) -> Callable[[int], str]:
    """`terms` takes an index of `y`. It gives the codes that are multiplied, their channel and its bias."""

    def explain(flat_index: int) -> str:
        index = np.unravel_index(flat_index, y.shape)
        inputs, weights, channel, added = terms(index)
        scale, zero_point = (
            np.resize(values, channel + 1)[-1] for values in (weight.scale, weight.zero_point)
        )
        products, step = inputs.astype(np.int64) * weights, x.scale.item() * scale
        total = ((inputs - x.zero_point.item()) * (weights - zero_point)).sum()
        # fbgemm pairs an odd last channel with the next position's first. oneDNN pairs it with zero.
        for line in (products.ravel(), products):
            pairs = np.add.reduceat(line, np.arange(0, line.shape[-1], 2), -1)
            lost = (pairs - pairs.clip(-(2**15), 2**15 - 1)).sum()
            value, margin = (
                (_activation(call) or float)((total - lost) * step + added),
                abs(lost) * step / 100,
            )
            if lost and y.low[index] - margin <= value <= y.high[index] + margin:
                return _SATURATED
        return ""

    return explain


def _layer(call: RecordedCall, reference: Reference, explain: Callable[[int], str] | None) -> Reference:
    activation = _activation(call)
    return replace(followed_by(activation, reference) if activation else reference, explain=explain)


def _bias_rounding(x: Quantised, packed: Arguments) -> Any:
    """Some engines round the bias to a multiple of the products' step. This has one number an output."""
    return x.scale.item() * packed["weight"].scale.ravel() / 2 * (packed["bias"] is not None)


def _linear_step(call: RecordedCall, x: Quantised, y: Rounded) -> Step:
    weight, bias = (call.args["W_prepack"][name] for name in ("weight", "bias"))

    def terms(index: Any) -> Any:
        return x.codes[index[:-1]], weight.codes[index[-1]], index[-1], bias.raw[index[-1]] if bias else 0

    reference = _layer(call, PRODUCT, _saturation(call, x, weight, y, terms))
    return product(floats(x.raw), weight.raw.T, bias, y, reference)


def _linear(call: RecordedCall) -> Iterator[Step]:
    x, y = call.args["X"], call.results[0]
    assert y
    yield from _output_parameters(call)
    yield _linear_step(call, x, give_or_take(y, _bias_rounding(x, call.args["W_prepack"])))


def _dynamic(x: Values, levels: int) -> tuple[Quantised, Values]:
    """Rounds activations as the kernel does. One at a tie stays there, and also gets half a step of slack."""
    low, high = float(x.min(initial=0)), float(x.max(initial=0))
    if not math.isfinite(high - low):
        raise NotChecked("unspecified")
    step = max(float(np.float32((high - low) / levels)), _SMALLEST_STEP)
    zero_point, steps = np.array(round(-low / max(high - low, FP32.smallest_normal) * levels)), x / step
    ties = np.abs(steps - np.floor(steps) - 0.5) <= NEAR_TIE * (np.abs(steps) + zero_point)
    raw, codes = np.where(ties, np.floor(steps) + 0.5, np.rint(steps)) * step, np.rint(steps) + zero_point
    rounded = Quantised(
        raw, "quint8", codes=codes, scale=np.array(step), zero_point=zero_point, limits=(0, 255)
    )
    return rounded, ties * step / 2


def _linear_dynamic(call: RecordedCall) -> Iterator[Step]:
    packed, y, x = call.args["W_prepack"], call.results[0], call.args["X"].wide()
    assert y
    weight, bias = packed["weight"].raw, packed["bias"]
    if not isinstance(packed["weight"], Quantised):  # With weights in fp16, the activations are not rounded.
        yield product(call.args["X"], weight.T, bias, y, _layer(call, PRODUCT, None))
        return

    def misfit(candidate: tuple[Quantised, Values]) -> float:
        (rounded, ties), some = candidate, slice(None, None, len(weight) // _PROBED_OUTPUTS + 1)
        exact = rounded.raw @ weight[some].T + (bias.raw[some] if bias else 0)
        errors = np.abs((_activation(call) or np.asarray)(exact) - y.raw[..., some])
        return float((errors - ties @ np.abs(weight[some].T)).clip(min=0).sum())

    # QNNPACK ignores `reduce_range`, and the packed weight does not say which engine it is for.
    candidates = [_dynamic(x, levels) for levels in ((127, 255) if call.args["reduce_range"] else (255,))]
    rounded, ties = min(candidates, key=misfit)
    tied = np.flatnonzero(ties.reshape(-1, x.shape[-1]).any(0))
    yield _linear_step(call, rounded, give_or_take(y, ties[..., tied] @ np.abs(weight[:, tied].T)))


def _convolution(call: RecordedCall) -> Iterator[Step]:
    x, packed, y = call.args["qx"], call.args.get("packed_weight"), call.results[0]
    if not (y and packed and len(x.shape) == len(y.shape) == int(call.op.split("d_")[0].rstrip("d")[-1]) + 2):
        raise NotChecked("no_reference")
    axes, weight, bias, groups = len(x.shape) - 2, packed["weight"], packed["bias"], packed["groups"]
    # A convolution in one dimension is packed as one in two.
    settings = {name: packed[name][-axes:] for name in ("stride", "padding", "dilation", "output_padding")}
    kernels, codes = (w.reshape(*w.shape[:2], *w.shape[-axes:]) for w in (weight.raw, weight.codes))
    slack = np.resize(_bias_rounding(x, packed), y.shape[1]).reshape(-1, *[1] * axes)
    cells = give_or_take(y, slack.max() if packed["transpose"] else slack)
    windows = convolution.Windows.of(kernels.shape[2:], *list(settings.values())[:3])

    def terms(index: Any) -> Any:
        example, channel, *place = index
        first = channel // (len(codes) // groups) * codes.shape[1]
        image = windows.padded(x.codes[example, first : first + codes.shape[1]], x.zero_point.item())
        ranges = zip(place, windows.stride, windows.spans, windows.dilation, strict=True)
        window: list[Any] = [slice(at * step, at * step + span, gap) for at, step, span, gap in ranges]
        patch = image[(..., *window)]
        return (
            *(np.moveaxis(a, 0, -1) for a in (patch, codes[channel])),
            channel,
            bias.raw[channel] if bias else 0,
        )

    explain = None if packed["transpose"] else _saturation(call, x, weight, cells, terms)
    args = {"input": floats(x.raw), "weight": floats(kernels), "bias": bias, **settings}
    yield from _output_parameters(call)
    yield Step(
        _layer(call, convolution.REFERENCES["convolution"], explain),
        args | {"transposed": packed["transpose"], "groups": groups},
        cells,
    )


def _table_error(weight: Quantised) -> Values:
    """A kernel computes code * scale + offset, in which the two may cancel. One number for each row."""
    return 4 * A * weight.scale * (weight.limits[1] + np.abs(weight.zero_point))


def _prepack(call: RecordedCall) -> Iterator[Step]:
    """The other references read a packed weight by unpacking it, so that must give what was packed."""
    weight, *others = call.args.values()
    got, expected = call.results[0], weight.raw
    assert got
    if call.op.endswith("fp16"):
        expected = round_to(FP16, weight.wide().clip(-FP16.largest, FP16.largest))
    slack = _table_error(weight) if "embedding" in call.op else 0.0
    yield known(expected, give_or_take(floats(got.raw.reshape(expected.shape)), slack), "the weight")
    if others and (bias := others[0]):
        yield known(bias.raw, call.results[1], "the bias")


def _embedding(call: RecordedCall) -> Iterator[Step]:
    args, y = call.args, call.results[0]
    weight, ids = args["weight"]["weight"], args["indices"].raw
    if not y or args["pruned_weights"] or args.get("mode"):
        raise NotChecked("no_reference")
    errors, table = _table_error(weight), weight.raw
    if weight.dtype == "quint4x2":  # The scale and the offset are kept in fp16.
        scale, zero_point = weight.scale.astype(np.float32), weight.zero_point.astype(np.float32)
        table = weight.codes * round_to(FP16, scale) + round_to(FP16, -zero_point * scale)
    if "offsets" not in args:
        yield known(table[in_range(ids)], give_or_take(y, errors[ids]))
        return
    offsets = args["offsets"] if ids.ndim == 1 else HostTensor(np.arange(len(ids)) * ids.shape[1], "int64")
    factors: Any = args["per_sample_weights"] and floats(args["per_sample_weights"].values().reshape(-1))
    last = args["include_last_offset"] and ids.ndim == 1
    slack = embeddings.bag_sums(
        errors, ids.reshape(-1), offsets.raw, 0, factors and np.abs(factors.raw), last
    )
    bags = {"weight": floats(table), "indices": HostTensor(ids.reshape(-1), "int64"), "offsets": offsets}
    bags |= {"mode": 0, "per_sample_weights": factors, "include_last_offset": last}
    reference = replace(embeddings.REFERENCES["_embedding_bag"], identities=())
    yield Step(reference, bags, give_or_take(y, slack))


def _per_channel(values: Values | None, x: Values, default: float) -> Any:
    return default if values is None else values.reshape(-1, *[1] * (x.ndim - 2))


def _normalised(x: Values, rows: int, eps: float) -> Values:
    flat = x.reshape(rows, -1)
    return ((flat - flat.mean(1, keepdims=True)) / np.sqrt(flat.var(1, keepdims=True) + eps)).reshape(x.shape)


def _batch_norm(
    x: Values, weight: Values, bias: Values, mean: Values, var: Values, eps: float, *_: Any
) -> Values:
    y = (x - _per_channel(mean, x, 0)) / np.sqrt(_per_channel(var, x, 1) + eps)
    return y * _per_channel(weight, x, 1) + _per_channel(bias, x, 0)


def _group_norm(x: Values, groups: int, weight: Values, bias: Values, eps: float, *_: Any) -> Values:
    return _normalised(x, len(x) * groups, eps) * _per_channel(weight, x, 1) + _per_channel(bias, x, 0)


def _layer_norm(x: Values, shape: list[int], weight: Any, bias: Any, eps: float, *_: Any) -> Values:
    y = _normalised(x, x.size // math.prod(shape), eps)
    return y * (1 if weight is None else weight) + (0 if bias is None else bias)


def _softmax(x: Values, dim: int, *_: Any) -> Values:
    powers = np.exp(x - x.max(dim, keepdims=True))
    return powers / powers.sum(dim, keepdims=True)


def _elu(x: Values, _: float, __: int, alpha: float, scale: float = 1, input_scale: float = 1) -> Values:
    return scale * np.where(x > 0, x, alpha * np.expm1(x * input_scale))


_WITH_RELU: dict[str, Callable[..., Values]] = {
    "add add_scalar": lambda a, b, *_: a + b,
    "mul mul_scalar": lambda a, b, *_: a * b,
    "cat": lambda tensors, dim, *_: np.concatenate(tensors, dim),
    "batch_norm batch_norm1d batch_norm2d batch_norm3d": _batch_norm,
}
_FORMULAS: dict[str, Any] = {
    **{name + end: f for names, f in _WITH_RELU.items() for name in names.split() for end in ("", "_relu")},
    "layer_norm": _layer_norm,
    "group_norm": _group_norm,
    "instance_norm": lambda x, weight, bias, eps, *_: _group_norm(x, x.shape[1], weight, bias, eps),
    "matmul": lambda a, b, *_: a @ b,
    "softmax": _softmax,
    "sigmoid": lambda x, *_: 1 / (1 + np.exp(-x)),
    "hardswish": lambda x, *_: x * (x + 3).clip(0, 6) / 6,
    "clamp": lambda x, low, high: x.clip(low, high),
    "relu6": lambda x, *_: x.clip(0, 6),
    "leaky_relu": lambda x, *_: x,
    "prelu": lambda x, weight, *_: np.where(x < 0, x * _per_channel(weight, x, 1), x),
    "elu": _elu,
    "celu": lambda x, _, __, alpha: _elu(x, _, __, alpha, 1, 1 / alpha),
    "threshold": lambda x, threshold, value: np.where(x > threshold, x, value),
}
"""Each takes the op's arguments in order. The activation in an op's name is applied afterwards."""


def _by_formula(call: RecordedCall) -> Iterator[Step]:
    formula, activation = _FORMULAS[call.op[len("quantized.") :]], _activation(call) or np.asarray
    yield from _output_parameters(call)
    yield Step(Reference(lambda args: activation(formula(*args.values()))), call.args, call.results[0])


def _quantize(call: RecordedCall) -> Iterator[Step]:
    if not isinstance(x := call.args.get("self"), HostTensor):
        raise NotChecked("no_reference")
    yield from _output_parameters(call)
    yield known(x.values(), call.results[0])


def _dequantize(call: RecordedCall) -> Iterator[Step]:
    for x, y in zip(call.args.get("tensors") or [call.args["self"]], call.results.values(), strict=True):
        assert y
        is_affine = isinstance(x, Quantised)
        yield known(
            x.values(), give_or_take(y, NEAR_TIE * np.abs(x.zero_point * x.scale)) if is_affine else y
        )


def _max_pool(call: RecordedCall) -> Iterator[Step]:
    axes = int(call.op[-2])
    reference = Reference(lambda args: pooling.max_pool(axes, *args.values())[0], exact=True)
    yield Step(reference, call.args, call.results[0])


def _named(names: str, reference: Reference) -> dict[str, Reference]:
    return {f"quantized.{name}": reference for name in names.split()}


_X = "torch.quantize_per_tensor(torch.randn({}), 0.05, 64, torch.quint8)"
_TABLE = "torch.quantize_per_channel(torch.rand(9, 16), torch.rand(9) / 99, torch.rand(9), 0, torch.quint8)"
_WEIGHT = "torch.quantize_per_tensor(torch.randn({}), 0.05, 0, torch.qint8)"
_LINEAR = f"ops.linear_prepack({_WEIGHT.format('24, 64')}, torch.randn(24))"
_CONVOLUTIONS = [f"conv{kind}{axes}d" for kind in ("", "_transpose") for axes in (1, 2, 3)]

REFERENCES = {
    **each(
        "quantize_per_tensor quantize_per_channel quantize_per_tensor_dynamic",
        in_steps(_quantize, _X.format(99), 0.02),
    ),
    "dequantize": in_steps(_dequantize, f"{_X.format(99)}.dequantize()", 1e-5),
    "int_repr": in_steps(
        lambda call: [known(call.args["self"].codes, call.results[0])], f"{_X.format(99)}.int_repr()"
    ),
    **each(
        " ".join(f"quantized{mark}max_pool{axes}d" for mark in "._" for axes in (1, 2, 3)),
        in_steps(_max_pool, f"F.max_pool2d({_X.format('2, 3, 8, 8')}, 2)", 0.02),
    ),
    **_named(
        " ".join(f"{name}_prepack" for name in ("linear", "embedding_bag", *_CONVOLUTIONS))
        + " linear_prepack_fp16",
        Reference(steps=_prepack),
    ),
    **_named(
        "linear linear_relu linear_leaky_relu linear_tanh",
        in_steps(_linear, f"ops.linear({_X.format('5, 64')}, {_LINEAR}, 0.3, 128)", 0.01),
    ),
    **_named(
        "linear_dynamic linear_relu_dynamic linear_dynamic_fp16 linear_relu_dynamic_fp16",
        in_steps(_linear_dynamic, f"ops.linear_dynamic(torch.randn(5, 64), {_LINEAR}, True)", 1e-5),
    ),
    **_named(
        " ".join([*_CONVOLUTIONS, "conv1d_relu conv2d_relu conv3d_relu"]),
        in_steps(
            _convolution,
            f"ops.conv2d({_X.format('2, 4, 8, 8')}, "
            f"ops.conv2d_prepack({_WEIGHT.format('6, 4, 3, 3')}, None, [1, 1], [0, 0], [1, 1], 1), 0.2, 128)",
            0.01,
        ),
    ),
    **_named(
        "embedding_byte embedding_4bit embedding_bag_byte embedding_bag_4bit",
        in_steps(_embedding, f"ops.embedding_byte(ops.embedding_bag_prepack({_TABLE}), ids(9, 5))", 1e-5),
    ),
    **each(
        " ".join(f"quantized.{name}" for name in _FORMULAS) + " quantized_batch_norm",
        in_steps(_by_formula, f"ops.add({_X.format(99)}, {_X.format(99)}, 0.05, 128)", 0.02),
    ),
}
