"""The layers and ops of bitsandbytes."""

from unittest import mock

import pytest
import torch
from checking import DTYPES, problems, verdicts
from quantised import stale_tail, swapped_nibbles, two_layers, with_argument, with_result
from torch import randn

from harness.capture import recording
from harness.faults.base import Intercepting

bnb = pytest.importorskip("bitsandbytes")
functional, ops = bnb.functional, torch.ops.bitsandbytes


def in_4_bits(dtype=torch.float32, **options):
    def layer(inputs, outputs):
        layer = bnb.nn.Linear4bit(inputs, outputs, compute_dtype=dtype, **options)
        layer.support_avx512bf16_for_cpu = False  # Its ops would depend on the CPU.
        return layer

    return torch.no_grad()(lambda: two_layers(layer).to("cpu")(randn(2, 9, 128, dtype=dtype)))


def in_8_bits(dtype=torch.float32, threshold=6.0):
    def work():
        model = two_layers(lambda *sizes: bnb.nn.Linear8bitLt(*sizes, True, False, threshold))
        x = randn(2, 9, 128, dtype=dtype)
        x[1, 0, 7], x[0, 0] = 20, 0
        model.to("cpu")(x)

    return torch.no_grad()(work)


def blockwise():
    functional.dequantize_blockwise(*functional.quantize_blockwise(randn(3001) ** 3, blocksize=256))


def wrong_ops(work, fault):
    return {
        op.removeprefix("bitsandbytes.") for op, code in problems(work, fault) if code.startswith("wrong")
    }


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_layers_pass_with_every_call_checked(dtype):
    for work in (
        in_4_bits(dtype, quant_type="nf4"),
        in_4_bits(dtype, quant_type="fp4", compress_statistics=False, quant_storage=torch.bfloat16),
        in_8_bits(dtype),
        in_8_bits(dtype, threshold=0.0),
    ):
        assert problems(work) == []


def test_zeros_and_a_short_last_block_pass():
    def work():
        for x in (torch.zeros(4, 64), randn(7, 334)):
            functional.dequantize_4bit(*functional.quantize_4bit(x, compress_statistics=True))
        blockwise()

    assert problems(work) == []


def first(change):
    return lambda results: (change(results[0]), *results[1:])


FAULTS = {
    "nibble order": (in_4_bits(), "gemm_4bit", 1, swapped_nibbles),
    "other table": (in_4_bits(), "gemm_4bit", 5, lambda _: "nf4"),
    "scales of the next block": (in_4_bits(), "gemm_4bit", 7, lambda codes: codes.roll(1)),
    "no offset": (in_4_bits(), "gemm_4bit", 9, torch.zeros_like),
    "tail": (in_4_bits(), "gemm_4bit", None, stale_tail),
    "gain in bf16": (in_4_bits(torch.bfloat16), "gemm_4bit", None, lambda y: y * 1.03),
    "gain in fp16": (in_4_bits(torch.float16), "gemm_4bit", None, lambda y: y * 1.005),
    "result in bf16": (in_4_bits(), "gemm_4bit", None, lambda y: y.bfloat16()),
    "packed in the other order": (in_4_bits(), "quantize_4bit", None, first(swapped_nibbles)),
    "quantised from bf16": (in_4_bits(), "quantize_4bit", 0, lambda x: x.bfloat16().float()),
    "neighbouring code": (blockwise, "quantize_blockwise", None, first(lambda x: x + (x == 200))),
    "outliers dropped": (in_8_bits(), "int8_mixed_scaled_mm", 0, torch.zeros_like),
    "128 for 127": (in_8_bits(torch.float16), "int8_mixed_scaled_mm", 4, lambda x: x * 127 / 128),
    "other threshold": (in_8_bits(), "int8_vectorwise_quant", 1, lambda _: 2.0),
    "one code": (in_8_bits(), "int8_vectorwise_quant", None, first(lambda x: x - (x == 50).char())),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_fails_at_its_op(name):
    work, op, place, change = FAULTS[name]

    def where_given(func, *args, **kwargs):
        has_it = len(args) > place
        return func(*args[:place], *[change(x) for x in args[place:][:has_it]], *args[place + 1 :], **kwargs)

    def until_it_raises():
        try:
            work()
        except RuntimeError:  # The next layer refuses another dtype.
            assert name == "result in bf16"

    fault = with_result(op, change) if place is None else Intercepting(where_given, op)
    assert wrong_ops(until_it_raises, fault) == {op}


def test_only_a_gpu_may_round_an_int8_product_to_fp16():
    def found(change):
        return wrong_ops(in_8_bits(threshold=0.0), with_result("int8_scaled_mm", change))

    assert found(lambda y: y.half().float()) == {"int8_scaled_mm"}
    with mock.patch.object(recording, "_processor", return_value="cuda 8.0"):
        assert found(lambda y: y.half().float()) == set()
        assert found(lambda y: y * 1.01) == {"int8_scaled_mm"}


@pytest.mark.parametrize("is_right", [True, False])
def test_weights_that_are_repacked_for_avx512_are_read(is_right):
    weight, state = functional.quantize_4bit(randn(64, 128), quant_type="nf4")
    dequantised, x = functional.dequantize_4bit(weight, state).bfloat16(), randn(3, 128)
    weight, state = functional._convert_weight_packed_for_cpu(weight, state)
    weight = weight if is_right else swapped_nibbles(weight)
    kernel = Intercepting(lambda *_: (x.bfloat16() @ dequantised.T).float(), "gemv_4bit")
    found = problems(lambda: ops.gemv_4bit(x, weight, [64, 128], state.absmax, state.code, 64), kernel)
    assert found == [("bitsandbytes.gemv_4bit", "wrong_values")] * (not is_right)


@pytest.mark.skipif(not functional.has_avx512bf16(), reason="needs a CPU with AVX512-BF16")
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_real_kernel_for_avx512_passes_and_its_gain_is_caught(dtype):
    def work():
        layer = bnb.nn.Linear4bit(256, 96, compute_dtype=dtype).to("cpu").eval()
        with torch.no_grad():
            layer(randn(7, 256, dtype=dtype))

    assert problems(work) == []
    assert wrong_ops(work, with_result("gemv_4bit", lambda y: y * 1.02)) == {"gemv_4bit"}


def test_the_gpus_quantisation_by_rows_and_columns_is_checked():
    def kernel(func, x, threshold):
        rows, row_scales, columns = ops.int8_vectorwise_quant(x, threshold)
        kept = x.masked_fill(x.abs() >= threshold, 0)
        scales = kept.abs().amax(0).float()
        return rows, (kept * 127 / scales).round().char(), row_scales, scales, columns

    def found(change):
        fault = Intercepting(lambda *args: change(kernel(*args)), "int8_double_quant")
        return problems(lambda: ops.int8_double_quant(randn(40, 64).half(), 3.0), fault)

    assert found(lambda ys: ys) == []
    assert found(lambda ys: (ys[0], ys[1] - (ys[1] == 50).char(), *ys[2:]))[0][1] == "wrong_values"


def test_training_lists_what_it_cannot_check_and_checks_the_ops_of_the_backward():
    def work():
        x = torch.nn.Parameter(randn(64, 128))
        bnb.nn.Linear4bit(128, 64, bias=False).to("cpu")(x).sum().backward()
        bnb.optim.AdamW8bit([x]).step()

    assert problems(work) == [
        ("MatMul4Bit.backward", "no_derivative"),
        ("bitsandbytes.optimizer_update_8bit_blockwise", "custom_op"),
    ]
    seen = verdicts(work, with_argument("dequantize_4bit", 0, swapped_nibbles))
    assert [x.op for x in seen if x.wrong] == ["bitsandbytes.dequantize_4bit"]
