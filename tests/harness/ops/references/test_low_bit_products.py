"""8-bit floats, ATen's matmuls with low-bit operands, and torchao's layers, which call them."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from checking import DTYPES, problems
from quantised import stale_tail, swapped_nibbles, two_layers, with_argument, with_result
from torch import randn

from harness import capture
from harness.faults.base import Intercepting
from harness.ops import HostTensor, NotChecked, RecordedCall, float8_values
from harness.ops.calls import check_call

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FLOAT8 = [E4M3, E5M2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]


def wrong_ops(work, fault=None):
    return {op for op, code in problems(work, fault) if code == "wrong_values"}


@pytest.mark.parametrize("dtype", FLOAT8)
def test_each_byte_has_torchs_value(dtype):
    expected = torch.arange(256).byte().view(dtype).float().numpy()
    np.testing.assert_array_equal(float8_values(str(dtype).removeprefix("torch.")), expected)


@pytest.mark.parametrize("dtype", FLOAT8)
def test_a_cast_must_give_the_nearest_value(dtype):
    def work():
        (randn(4000) * torch.logspace(-7, 1, 4000)).to(dtype).t().clone().float()

    def flushed(x):
        return x * (x.abs() >= torch.finfo(dtype).smallest_normal) if x.dtype == torch.float32 else x

    def in_bf16_first(x):
        return x.bfloat16() if x.dtype == torch.float32 else x

    assert problems(work) == []
    for change in (flushed, in_bf16_first):
        assert wrong_ops(work, with_argument("_to_copy", 0, change)) == {"_to_copy"}


def test_a_value_beyond_the_range_may_saturate_and_gets_a_warning_if_it_does_not():
    def work():
        torch.tensor([1.0, 1e6]).to(E5M2)

    assert problems(work) == [("_to_copy", "beyond_range")]
    assert problems(work, with_argument("_to_copy", 0, lambda x: x.clamp(max=57344))) == []
    for change in (lambda x: x.clamp(max=49152), torch.neg, lambda x: x * torch.nan):
        assert problems(work, with_argument("_to_copy", 0, change))[0][1] in ("wrong_values", "not_finite")


def scaled_mm(left=E4M3, by_rows=False, **options):
    def work():
        scales = (torch.rand(48, 1), torch.rand(1, 32)) if by_rows else torch.rand(2)
        torch._scaled_mm(randn(48, 256).to(left), randn(32, 256).to(E4M3).T, *scales, **options)

    return work


@pytest.mark.parametrize(
    ("work", "gain"),
    [
        (scaled_mm(out_dtype=torch.float32, use_fast_accum=True), 1.00001),
        (scaled_mm(E5M2, by_rows=True, out_dtype=torch.float16), 1.003),
        (scaled_mm(out_dtype=torch.bfloat16, bias=torch.ones(32).bfloat16()), 1.015),
        (scaled_mm(out_dtype=E4M3), 1.1),
    ],
)
def test_a_product_of_8_bit_floats_on_the_cpu_gets_no_allowance(work, gain):
    assert problems(work) == []
    fault = with_result("_scaled_mm", lambda y: (y.float() * gain).clamp(-448, 448).to(y.dtype))
    assert wrong_ops(work, fault) == {"_scaled_mm"}


def test_the_second_form_of_the_product_is_checked():
    def work():
        rows = F.ScalingType.RowWise
        F.scaled_mm(randn(16, 64).to(E4M3), randn(32, 64).to(E4M3).T, randn(16, 1), rows, randn(1, 32), rows)

    assert problems(work) == []
    assert wrong_ops(work, with_result("_scaled_mm_v2", stale_tail)) == {"_scaled_mm_v2"}


def recorded_codes(op, y, **args):
    def host(x):
        return capture.to_host(x) if isinstance(x, torch.Tensor) else x

    args = {name: host(x) for name, x in args.items()} | {"bias": None, "use_fast_accum": False}
    return [error.code for error in check_call(RecordedCall(op, args, {0: host(y)}, processor="cuda 9.0"))]


def test_scales_for_blocks_are_checked_and_mx_formats_are_not():
    a, b, scale_a, scale_b = randn(8, 300).to(E4M3), randn(300, 256).to(E4M3), randn(8, 3), randn(3, 2)
    left = a.float() * scale_a.repeat_interleave(128, 1)[:, :300]
    y = left @ (b.float() * torch.kron(scale_b, torch.ones(128, 128))[:300])

    def codes(scales):
        return recorded_codes("_scaled_mm", y, self=a, mat2=b, scale_a=scale_a, scale_b=scales)

    assert (codes(scale_b), codes(scale_b.flip(0))) == ([], ["wrong_values"])
    with pytest.raises(NotChecked):
        codes(HostTensor(np.ones(96, np.float32), "float8_e4m3fn"))


def test_each_group_of_a_grouped_product_is_checked():
    a, b, scale_a, scale_b = randn(24, 64).to(E4M3), randn(3, 64, 16).to(E4M3), randn(24), randn(3, 16)
    left, right = a.float() * scale_a[:, None], b.float() * scale_b[:, None]
    y = torch.cat([left[:8] @ right[0], left[8:] @ right[2]]).bfloat16()

    def codes(*ends):
        args = {"self": a, "mat2": b, "scale_a": scale_a, "scale_b": scale_b, "offs": torch.tensor(ends)}
        return recorded_codes("_scaled_grouped_mm", y, **args)

    assert (codes(8, 8, 24), codes(8, 9, 24)) == ([], ["wrong_values"])


def quantised_by(name, *args, dtype=torch.bfloat16):
    def work():
        quantization = pytest.importorskip("torchao.quantization")
        config, model = getattr(quantization, name)(*args), two_layers().to(dtype)
        config.set_inductor_config = False  # That would change torch's flags for the other tests.
        quantization.quantize_(model, config)
        with torch.no_grad():
            return model(randn(32, 128, dtype=dtype))

    return work


def in_int4(dtype=torch.bfloat16):
    int4 = pytest.importorskip("torchao.prototype.quantization.int4.int4_opaque_tensor")
    return F.linear(
        randn(5, 128, dtype=dtype), int4.Int4OpaqueTensor.from_hp(randn(80, 128, dtype=dtype), [1, 32])
    )


TORCHAO = {
    "mm": quantised_by("Int8WeightOnlyConfig"),
    "_int_mm": quantised_by("Int8DynamicActivationInt8WeightConfig"),
    "addmm": quantised_by("IntxWeightOnlyConfig", torch.int4, dtype=torch.float32),
    "_to_copy": quantised_by("Float8WeightOnlyConfig"),
    "_weight_int4pack_mm_for_cpu": in_int4,
}


@pytest.mark.parametrize("op", TORCHAO)
def test_torchaos_layers_are_seen_through_and_give_the_same_bits(op):
    torch.manual_seed(0)
    plain, watched = TORCHAO[op](), []
    assert problems(lambda: watched.append(TORCHAO[op]())) == []
    assert torch.equal(watched[0], plain)
    fault = with_result(op, lambda y: stale_tail(y) if y.dim() and y.shape[-1] > 6 else y)
    assert wrong_ops(TORCHAO[op], fault) == {op}


@pytest.mark.parametrize("dtype", DTYPES)
def test_weights_in_8_and_4_bits_pass(dtype):
    def work():
        weight = torch.randint(-128, 128, (37, 128), dtype=torch.int8)
        torch._weight_int8pack_mm(randn(5, 128, dtype=dtype), weight, torch.rand(37, dtype=dtype))
        in_int4(dtype)

    assert problems(work) == []


def test_faults_of_4_bit_weights_fail():
    op, packing = "_weight_int4pack_mm_for_cpu", "_convert_weight_to_int4pack_for_cpu"
    assert wrong_ops(in_int4, with_argument(op, 1, swapped_nibbles)) == {op}
    assert wrong_ops(in_int4, with_argument(op, 3, lambda x: x * torch.tensor([1, 0]))) == {op}
    assert wrong_ops(in_int4, Intercepting(lambda f, *args: swapped_nibbles(f(*args)), packing)) == {packing}


@pytest.mark.slow
def test_the_packing_of_a_cpu_without_vector_kernels_is_read():
    code = """import crosscheck, torch
with crosscheck.assert_correct(strict=True):
    weight = torch.ops.aten._convert_weight_to_int4pack_for_cpu(torch.randint(16, (80, 64)).int(), 1)
    torch.ops.aten._weight_int4pack_mm_for_cpu(torch.randn(5, 64), weight, 32, torch.rand(2, 80, 2))
import sys
assert not {"torchao", "bitsandbytes"} & set(sys.modules)
"""
    subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"ATEN_CPU_CAPABILITY": "default"}, check=True
    )
