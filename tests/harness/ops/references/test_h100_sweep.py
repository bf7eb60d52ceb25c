"""Calls that the sweep reported on an H100. Some are cut down to the elements that matter."""

from dataclasses import replace

import numpy as np
import pytest
import real_calls
import torch
from real_calls import codes, with_result

from harness.ops import HostTensor
from harness.ops.calls import check_call


def load(name):
    return real_calls.load(f"sweep_{name}")


def with_element(call, key, index, value):
    def change(y):
        y.flat[index] = value
        return y

    return with_result(call, key, change)


def test_unique_may_leave_out_only_what_was_not_asked_for():
    call = load("unique_dim")
    assert codes(call) == []
    assert codes(call.with_args(return_inverse=True, return_counts=True)) == ["wrong_shape"]
    assert codes(with_element(call, 0, 0, 99)) == ["wrong_values"]


def test_mode_may_be_any_of_the_most_frequent_values():
    call = load("mode")
    assert codes(call) == []
    x = call.args["self"].wide()
    counts = (x[:, :, None] == x[:, None]).sum(2)
    rare = counts.argmin(1)
    other_index = with_result(call, 1, lambda _: rare)
    assert codes(other_index) == ["wrong_values"]
    other_value = with_result(other_index, 0, lambda _: np.take_along_axis(x, rare[:, None], 1)[:, 0])
    assert codes(other_value) == ["wrong_values"]


@pytest.mark.parametrize(
    ("name", "reason", "factor"),
    [
        ("logcumsumexp", "rounded after each term", 0.99),
        ("nll_loss2d", "rounded after each image", 1.05),
        ("mse_backward", "with few digits", 0.99),
        ("put", "stopped growing", 0.25),
        ("put", "stopped growing", -1),
        ("grid_backward", "gradient is lost", -1),
    ],
)
def test_steps_in_fp16_get_a_warning_that_hides_no_fault(name, reason, factor):
    call = load(name)
    [warning] = check_call(call)
    assert warning.code == "cheaper_arithmetic"
    assert reason in warning.detail
    assert codes(with_result(call, 0, lambda y: y * factor)) == ["wrong_values"]


@pytest.mark.parametrize("kernels", ["cpu", ""])
@pytest.mark.parametrize("name", ["logcumsumexp", "nll_loss2d"])
def test_what_only_cuda_does_is_an_error_on_other_devices(name, kernels):
    assert codes(replace(load(name), kernels=kernels)) == ["wrong_values"]


@pytest.mark.parametrize("name", ["mse_backward", "put", "scatter_prod"])
def test_the_cpu_has_the_other_limits_of_fp16_too(name):
    call = load(name)
    args = {key: torch.tensor(x.raw) if isinstance(x, HostTensor) else x for key, x in call.args.items()}
    result = getattr(torch.ops.aten, call.op)(**args).numpy()
    on_cpu = replace(call, kernels="cpu", results={0: HostTensor(result, "fp16")})
    assert codes(on_cpu) == codes(call) != []


@pytest.mark.parametrize("key", [0, 1])
def test_a_gradient_may_be_lost_only_at_far_pixels(key):
    assert codes(with_result(load("grid_backward"), key, np.zeros_like)) == ["wrong_values"]


def test_a_divisor_that_overflows_fp16_gets_a_warning():
    call = load("div")
    assert codes(call) == ["overflow"]
    other = call.args["other"]
    assert codes(call.with_args(other=replace(other, raw=other.raw // 2))) == ["not_finite"]


def test_a_product_may_overflow_only_if_its_factors_can():
    call = load("scatter_prod")
    assert codes(call) == ["overflow"]
    assert codes(with_result(call, 0, lambda y: np.where(np.isinf(y), -y, y))) == ["not_finite"]
    small = {name: replace(call.args[name], raw=call.args[name].raw / 8) for name in ("self", "src")}
    assert codes(call.with_args(**small)) == ["not_finite"]


@pytest.mark.parametrize(
    ("name", "code"),
    [("avg_pool_backward", "wrong_values"), ("avg_pool_out", "wrong_values"), ("eig", "stray_write")],
)
def test_real_bugs_are_errors(name, code):
    assert codes(load(name)) == [code]
