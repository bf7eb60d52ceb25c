"""The kernels of `torch.ao` pass on each engine, and fail where they are wrong, by nature or by a fault."""

import pytest
import torch
import torch.nn.functional as F
from checking import problems, verdicts
from quantised import activations, engine, packed, recoded, stale_tail, weights, with_argument, with_result
from samples import check_sample, references_on
from torch import nn, randn
from torch.ao import quantization

from harness.faults.base import Intercepting
from harness.ops.calls import tiles

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
ops = torch.ops.quantized
ENGINES = [
    name for name in torch.backends.quantized.supported_engines if name in ("x86", "qnnpack", "onednn")
]


def table(kind, bits):
    layer = nn.Sequential(kind(50, 16))
    layer[0].qconfig = getattr(quantization, "float_qparams_weight_only_qconfig" + "_4bit" * (bits == 4))
    return quantization.convert(quantization.prepare(layer))[0]


def dynamic(layer):
    return quantization.quantize_dynamic(nn.Sequential(layer), {type(layer)})[0]


def convolution(op=ops.conv2d):
    weight = ops.conv2d_prepack(weights(6, 2, 3, 3, per_channel=True), randn(6), [2, 1], [1, 0], [1, 2], 2)
    return op(activations(2, 4, 9, 9), weight, 0.1, 120)


def statistics(count):
    return randn(count), randn(count), randn(count), randn(count).abs() + 0.1


CALLS = {
    "linear": lambda: ops.linear(activations(2, 5, 70), packed(), 0.3, 120),
    "linear_relu": lambda: ops.linear_relu(activations(5, 70), packed(per_channel=True), 0.3, 20),
    "linear_dynamic": lambda: ops.linear_dynamic(randn(3, 50, 70), packed(per_channel=True), True),
    "linear_relu_dynamic": lambda: ops.linear_relu_dynamic(randn(50, 70), packed(), False),
    "conv1d": lambda: ops.conv1d(
        activations(2, 4, 19), ops.conv1d_prepack(weights(6, 2, 3), randn(6), [2], [1], [2], 2), 0.2, 128
    ),
    "conv2d": convolution,
    "conv2d_relu": lambda: convolution(ops.conv2d_relu),
    "conv_transpose1d": lambda: ops.conv_transpose1d(
        activations(2, 4, 5),
        ops.conv_transpose1d_prepack(weights(4, 3, 3), randn(3), [2], [1], [0], [1], 1),
        0.2,
        128,
    ),
    "add_relu": lambda: ops.add_relu(activations(9, 99), activations(9, 99), 0.05, 3),
    "mul": lambda: ops.mul(activations(9, 99), activations(9, 99), 0.05, 128),
    "add_scalar": lambda: ops.add_scalar(activations(9, 99), 1.3),
    "cat": lambda: ops.cat([activations(9, 9), activations(9, 5)], 1, 0.04, 100),
    "batch_norm2d": lambda: ops.batch_norm2d(activations(2, 40, 5, 5), *statistics(40), 1e-5, 0.05, 100),
    "layer_norm": lambda: ops.layer_norm(activations(9, 99), [99], randn(99), randn(99), 1e-5, 0.05, 100),
    "group_norm": lambda: ops.group_norm(activations(2, 6, 9, 9), 2, randn(6), randn(6), 1e-5, 0.05, 100),
    "instance_norm": lambda: ops.instance_norm(activations(2, 6, 9, 9), randn(6), randn(6), 1e-5, 0.05, 100),
    "matmul": lambda: ops.matmul(activations(2, 9, 30), activations(2, 30, 9), 0.5, 128),
    "softmax": lambda: ops.softmax(activations(9, 30), 1, 1 / 256, 0),
    "hardswish": lambda: ops.hardswish(activations(9, 99), 0.03, 20),
    "leaky_relu": lambda: ops.leaky_relu(activations(9, 99), 0.1, False, 0.03, 20),
    "celu": lambda: ops.celu(activations(9, 99), 0.03, 50, 0.7),
    "threshold": lambda: ops.threshold(activations(9, 99), 0.5, 1.3),
    "relu": lambda: activations(9, 99).relu(),
    "sigmoid": lambda: activations(9, 99).sigmoid(),
    "quantized_max_pool1d": lambda: F.max_pool1d(activations(2, 3, 19), 3),
    "avg_pool2d": lambda: F.avg_pool2d(activations(2, 3, 9, 9), 3, 2, 1),
    "upsample_bilinear2d": lambda: F.interpolate(activations(2, 3, 5, 5), (7, 9), mode="bilinear"),
    "embedding_byte": lambda: table(nn.Embedding, 8)(torch.randint(50, (12,))),
    "embedding_bag_byte": lambda: table(nn.EmbeddingBag, 8)(torch.randint(50, (9,)), torch.tensor([0, 3, 9])),
    "embedding_bag_4bit": lambda: table(nn.EmbeddingBag, 4)(torch.randint(50, (9,)), torch.tensor([0, 3, 9])),
}


def wrong_ops(work, fault=None):
    return [op.removeprefix("quantized.") for op, code in problems(work, fault) if code == "wrong_values"]


def is_wrong_in_torch(op, engine_name):
    """oneDNN's transposed convolution is, as a test below confirms. On a CPU with VNNI, `x86` uses it too."""
    uses_onednn = engine_name == "onednn" or (engine_name == "x86" and torch.cpu._is_vnni_supported())
    return op == "conv_transpose1d" and uses_onednn


def one_step_off(y):
    if not y.is_quantized:
        return y * 1.001
    return recoded(y, lambda codes: torch.where(codes == codes.median(), codes ^ 1, codes))


@pytest.mark.parametrize("name", references_on("quantised"))
def test_the_sample_of_a_quantised_op_passes_and_its_gain_is_caught(name):
    if name == "bitsandbytes.gemv_4bit" and pytest.importorskip("bitsandbytes.functional").has_avx512bf16():
        pytest.skip("This CPU's kernel takes only repacked weights. test_bnb.py checks it with those.")
    check_sample(name)


@pytest.mark.parametrize("name", ENGINES)
def test_each_engine_passes_with_every_call_checked(name):
    calls = [call for op, call in CALLS.items() if not is_wrong_in_torch(op, name)]
    with engine(name):
        assert problems(lambda: [call() for call in calls]) == []


def test_the_ops_pass_in_tiles_and_a_tile_names_its_place(monkeypatch):
    monkeypatch.setattr(tiles, "TILE_ELEMENTS", 600)
    assert problems(lambda: [CALLS[op]() for op in ("linear_relu", "conv2d_relu", "sigmoid")]) == []
    spot = torch.arange(370).reshape(2, 5, 37) == 333
    seen = verdicts(
        CALLS["linear"], with_result("linear", lambda y: recoded(y, lambda codes: codes + 2 * spot))
    )
    assert "flat index 333." in seen[-1].wrong.detail


@pytest.mark.parametrize("op", CALLS)
def test_a_result_that_is_one_step_off_fails(op):
    default = torch.backends.quantized.engine
    with engine("qnnpack" if is_wrong_in_torch(op, default) else default):
        assert set(wrong_ops(CALLS[op], with_result(op, one_step_off))) == {op}


FAULTS = {
    "input's scale": ("linear", with_argument("linear", 0, lambda x: recoded(x, scale=1.005))),
    "input's zero point": ("conv2d", with_argument("conv2d", 0, lambda x: recoded(x, zero_point=1))),
    "another zero point than asked for": ("linear", with_argument("linear", 3, lambda zero: zero + 90)),
    "coarser scale than asked for": ("add_relu", with_argument("add_relu", 2, lambda scale: 4 * scale)),
    "no relu": ("linear_relu", Intercepting(lambda _, *args: ops.linear(*args), "linear_relu")),
    "tail": ("linear_dynamic", with_result("linear_dynamic", stale_tail)),
    "activations in fp16": ("linear_dynamic", with_argument("linear_dynamic", 0, lambda x: x.half().float())),
    "offsets": ("embedding_bag_4bit", with_argument("embedding_bag_4bit", 2, lambda x: x - (x == 3).long())),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_fails_at_its_op(name):
    op, fault = FAULTS[name]
    assert wrong_ops(CALLS[op], fault) == [op]


@pytest.mark.parametrize(("place", "change"), [(0, lambda w: recoded(w, torch.fliplr)), (1, torch.neg)])
def test_a_weight_that_is_packed_wrongly_fails_there(place, change):
    assert wrong_ops(CALLS["linear"], with_argument("linear_prepack", place, change)) == ["linear_prepack"]


def test_weights_in_fp16_are_checked():
    def work():
        ops.linear_dynamic_fp16(randn(5, 70), ops.linear_prepack_fp16(randn(37, 70), randn(37)))

    assert problems(work) == []
    assert wrong_ops(work, with_result("linear_dynamic_fp16", lambda y: y * 1.0001)) == [
        "linear_dynamic_fp16"
    ]


def test_quantising_may_round_a_tie_either_way_but_may_not_truncate():
    def rounding(shift):
        return with_argument("quantize_per_tensor", 0, lambda x: x + shift)

    def work(x):
        return lambda: torch.quantize_per_tensor(x, 0.25, 100, torch.quint8)

    ties = (torch.arange(-50, 50) + 0.5) / 4
    assert problems(work(ties), rounding(0.01)) == problems(work(ties), rounding(-0.01)) == []
    assert wrong_ops(work(randn(999)), rounding(-0.01)) == ["quantize_per_tensor"]


@pytest.mark.parametrize("make", [torch.sign, torch.zeros_like, lambda x: x * 1e-4, lambda x: x.abs() + 100])
def test_dynamic_quantisation_passes_on_odd_activations_and_still_catches_a_fault(make):
    def work():
        ops.linear_dynamic(make(randn(20, 70)), packed(), True)

    assert problems(work) == []
    assert wrong_ops(work, with_result("linear_dynamic", lambda y: y * 1.05)) == ["linear_dynamic"]


def test_saturation_in_16_bits_is_an_error_that_is_named():
    """The fault computes what an x86 CPU without VNNI does."""

    def saturating(func, x, weight, scale, zero_point):
        w, bias = ops.linear_unpack(weight)
        products = x.int_repr().long()[:, None] * w.int_repr()
        total = products.unflatten(-1, (-1, 2)).sum(-1).clamp(-(2**15), 2**15 - 1).sum(-1)
        y = (total - x.q_zero_point() * w.int_repr().sum(1)) * x.q_scale() * w.q_scale() + bias
        return torch.quantize_per_tensor(y, scale, zero_point, torch.quint8)

    def work():
        x = torch.quantize_per_tensor(randn(5, 70), 0.02, 128, torch.quint8)
        w = torch.quantize_per_tensor(randn(37, 70), 0.012, 0, torch.qint8)
        ops.linear(x, ops.linear_prepack(w, randn(37)), 0.3, 128)

    wrong = verdicts(work, Intercepting(saturating, "linear"))[-1].wrong
    assert (wrong.severity, "reduce_range=True" in wrong.detail) == ("error", True)
    other = verdicts(CALLS["linear"], with_result("linear", one_step_off))[-1].wrong
    assert "saturation" not in other.detail


def in_floats_too(function):
    return lambda x: (function(x), function(x.dequantize()))


def transposed(x):
    w = weights(4, 3, 3, 3)
    weight = ops.conv_transpose2d_prepack(w, None, [2, 2], [1, 1], [0, 0], [1, 1], 1)
    return ops.conv_transpose2d(x, weight, 0.4, 128), F.conv_transpose2d(
        x.dequantize(), w.dequantize(), None, 2, 1
    )


def transposed_1d(x):
    x, w, bias = x[:, :, 0].contiguous(), weights(4, 3, 3), randn(3)
    weight = ops.conv_transpose1d_prepack(w, bias, [2], [1], [0], [1], 1)
    expected = F.conv_transpose1d(x.dequantize(), w.dequantize(), bias, 2, 1)
    return ops.conv_transpose1d(x, weight, 0.4, 128), expected


def prelu(x):
    slopes = torch.quantize_per_tensor(torch.full((4,), 0.25), 0.25 / 255, 0, torch.quint8)
    return ops.prelu(x, slopes, 0.05, 61), F.prelu(x.dequantize(), slopes.dequantize())


@pytest.mark.parametrize("name", ENGINES)
@pytest.mark.parametrize(
    "both",
    [
        in_floats_too(F.hardtanh),
        in_floats_too(lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False)),
        transposed,
        transposed_1d,
        prelu,
    ],
)
def test_the_verdict_on_torchs_own_bugs_agrees_with_a_plain_comparison(both, name):
    """In torch 2.13, the first two are wrong in QNNPACK, the next two in oneDNN, and PReLU in all."""
    x, results = activations(2, 4, 9, 9).contiguous(memory_format=torch.channels_last), []
    with engine(name):
        found = wrong_ops(lambda: results.extend(both(x)))
    got, expected = results
    assert bool(found) == ((got.dequantize() - expected).abs().max() > got.q_scale())


RECURRENT = {
    "quantized_lstm": lambda: dynamic(nn.LSTM(16, 21, 2, batch_first=True))(randn(3, 4, 16)),
    "quantized_gru": lambda: dynamic(nn.GRU(16, 21, bidirectional=True))(
        nn.utils.rnn.pack_padded_sequence(randn(4, 3, 16), [4, 3, 1])
    ),
    "quantized_lstm_cell_dynamic": lambda: dynamic(nn.LSTMCell(16, 21))(randn(3, 16)),
}


@pytest.mark.parametrize("op", RECURRENT)
def test_a_recurrent_layer_passes_only_if_it_gives_what_its_steps_give(op):
    def with_gain(gain):
        found = problems(RECURRENT[op], with_result(op, lambda ys: (*ys[:-1], ys[-1] * gain)))
        return [code for _, code in found]

    assert [with_gain(gain) for gain in (1, 1.001, 1.1)] == [[], ["ill_conditioned"], ["wrong_values"]]


def test_an_op_without_a_reference_is_listed():
    assert problems(lambda: ops.embedding_bag_byte_prepack(randn(4, 8))) == [
        ("quantized.embedding_bag_byte_prepack", "custom_op")
    ]
