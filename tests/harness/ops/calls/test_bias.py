"""A 16-bit result whose values are each within their tolerance, but all on one side."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from checking import problems, spoiling, verdicts
from torch.utils._pytree import tree_map_only

import crosscheck
from harness.faults.base import Intercepting

ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
CALLS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "exp": torch.exp,
    "mul": lambda x: x * x.flip(0),
    "mm": lambda x: x @ x.flip(0),
    "_softmax": lambda x: x.softmax(1),
    "native_layer_norm": lambda x: F.layer_norm(x, [128]),
    "convolution": lambda x: F.conv1d(x[None], x[:16, :, None]),
    ATTENTION: lambda x: F.scaled_dot_product_attention(*x.view(4, 1, 2, 64, 32)[:3]),
}
GAINS = {torch.bfloat16: 1.01, torch.float16: 1.00125}


def in_fp32(op, rounded):
    """Computes the op in fp32, and gives its first result to `rounded`."""

    def call(func, *args, **kwargs):
        results = func(*args, **kwargs)
        wide = func(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **kwargs)
        first, exact = (y[0] if isinstance(y, tuple) else y for y in (results, wide))
        first.copy_(rounded(exact))
        return results

    return Intercepting(call, op)


def run(op, dtype):
    return lambda: CALLS[op](torch.randn(128, 128).to(dtype))


@pytest.mark.parametrize("dtype", GAINS)
@pytest.mark.parametrize("op", CALLS)
def test_a_gain_of_under_three_roundoffs_fails(op, dtype):
    assert problems(run(op, dtype)) == []
    assert problems(run(op, dtype), in_fp32(op, lambda y: y * GAINS[dtype])) == [(op, "wrong_values")]


@pytest.mark.parametrize("op", CALLS)
def test_a_kernel_that_truncates_passes(op):
    def truncated(y):
        return (y.view(torch.int32) & -65536).view(torch.float32)

    assert problems(run(op, torch.bfloat16), in_fp32(op, truncated)) == []


def test_errors_of_one_sign_fail_whatever_the_signs_of_the_values():
    upwards = in_fp32("mul", lambda y: y + 0.01 * y.abs())
    assert problems(run("mul", torch.bfloat16), upwards) == [("mul", "wrong_values")]


def test_a_gain_in_a_quarter_of_the_rows_fails():
    some_rows = in_fp32("silu", lambda y: torch.cat([y[:32] * 1.012, y[32:]]))
    assert problems(run("silu", torch.bfloat16), some_rows) == [("silu", "wrong_values")]


@pytest.mark.parametrize("terms", [256, 4096])
@pytest.mark.parametrize("block", [np.s_[:, 64:80], np.s_[-16:, -16:], np.s_[-1:], np.s_[-4:, -64:]])
def test_a_gain_in_one_block_of_a_matmul_fails(terms, block):
    def with_gain(y):
        y[block] *= 1.01
        return y

    def work():
        return torch.rand(40, terms).bfloat16() @ torch.rand(200, terms).bfloat16().T

    assert problems(work) == []
    assert problems(work, in_fp32("mm", with_gain)) == [("mm", "wrong_values")]


def test_a_gain_in_a_scatter_of_few_terms_fails():
    def work():
        torch.zeros(256, 64).bfloat16().index_add(
            0, torch.randint(256, (512,)), torch.randn(512, 64).bfloat16()
        )

    assert problems(work) == []
    assert problems(work, spoiling("index_add", lambda y: y.mul_(1.012))) == [("index_add", "wrong_values")]


def test_a_gain_in_one_of_many_queued_calls_fails(tmp_path):
    factors = iter([1] * 35 + [1.012] + [1] * 4)
    with in_fp32("silu", lambda y: y * next(factors)), crosscheck.watch(out=tmp_path, repro=False) as result:
        for _ in range(40):
            F.silu(torch.randn(1, 256).bfloat16())
    assert [finding.op for finding in result.findings] == ["aten.silu"]


def test_a_running_sum_in_bf16_is_a_warning_for_cumsum():
    def one_at_a_time(y):
        y.copy_(torch.stack(list(itertools.accumulate(x.T)), 1))

    x = torch.rand(2, 1000, generator=torch.Generator().manual_seed(0)).bfloat16()
    assert problems(lambda: x.cumsum(1)) == []
    assert problems(lambda: x.cumsum(1), spoiling("cumsum", one_at_a_time)) == [
        ("cumsum", "cheaper_arithmetic")
    ]
    assert problems(lambda: x.cumsum(1), spoiling("cumsum", lambda y: y[:, :30].mul_(1.3))) == [
        ("cumsum", "wrong_values")
    ]


def test_the_message_gives_the_gain():
    last = verdicts(run("silu", torch.bfloat16), in_fp32("silu", lambda y: y * 1.01))[-1]
    assert "1% too large" in last.wrong.detail


@pytest.mark.parametrize("constant", [1.0039, 0.1, 3.01])
def test_a_rounded_constant_is_no_bias(constant):
    def with_rounded_constant(func, x, exponent):
        return func(x, torch.tensor(exponent).bfloat16().item())

    def work():
        return (torch.rand(128, 128) * 1e3).bfloat16() ** constant

    assert problems(work, Intercepting(with_rounded_constant, "pow")) == []
