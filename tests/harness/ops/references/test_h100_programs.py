"""Calls of ordinary programs that were falsely accused on an H100, or could not be checked there."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from checking import verdicts
from real_calls import codes, load, with_result


def largest_times(gain):
    def change(y):
        y.flat[np.abs(y).argmax()] *= gain
        return y

    return change


@pytest.mark.parametrize(
    ("name", "key", "gain"),
    [
        ("fused_adamw", "self", 1 + 2e-6),
        ("batch_norm_backward", 0, 1.1),
        ("svd", 1, 1 + 1e-4),
        ("eigh", 0, 1 + 1e-4),
    ],
)
def test_the_card_passes_only_as_a_gpu_and_a_fault_is_still_caught(name, key, gain):
    call = load(name)
    assert codes(call) == []
    assert "wrong_values" in codes(replace(call, kernels="cpu"))
    assert codes(with_result(call, key, largest_times(gain)))[:1] == ["wrong_values"]


def test_an_update_of_adam_that_is_slightly_too_large_is_caught():
    call = load("fused_adamw")
    before = call.args["self"].wide()
    assert codes(with_result(call, "self", lambda y: before + (y - before) * 1.0002)) == ["wrong_values"]


@pytest.mark.parametrize("key", [1, 2])
def test_wrong_gradients_of_batch_norms_weights_are_caught(key):
    """These sums cancel, so a running sum in 16 bits could be as far off. CUDA's is in fp32."""
    call = load("batch_norm_backward")
    assert codes(with_result(call, key, lambda y: y * 1.1)) == ["wrong_values"]


def test_vectors_that_are_not_orthonormal_are_caught():
    assert "wrong_values" in codes(with_result(load("svd"), 0, largest_times(1.001)))


def test_winograds_gradient_is_a_warning_and_no_other_error_is():
    call = load("winograd_gradient")
    assert codes(call) == ["cheaper_arithmetic"]
    assert codes(replace(call, kernels="")) == ["wrong_values"]
    assert codes(with_result(call, 1, largest_times(1.1))) == ["wrong_values"]
    assert codes(with_result(call, 1, lambda y: y * 1.03)) == ["wrong_values"]


def test_nan_beside_an_overflow_is_a_warning_and_a_wrong_number_there_is_not():
    call = load("householder_product")
    assert codes(call) == ["beyond_range"]
    assert codes(with_result(call, 0, lambda y: np.nan_to_num(y, nan=1e3))) == ["wrong_values"]


@pytest.mark.parametrize(("name", "key"), [("autocast_rnn", 0), ("autocast_rnn_backward", 3)])
def test_a_recurrent_layer_under_autocast_is_checked(name, key):
    call = load(name)
    assert call.args["weight"][0].shape[1] == 1
    assert codes(call) == []
    assert codes(with_result(call, key, largest_times(1.2))) == ["wrong_values"]


def test_an_op_that_only_tells_a_version_is_not_counted():
    """torchaudio calls two as it is imported. They made a program that uses only its GPU exit with 3."""
    library = torch.library.Library("crosscheck_versions", "DEF")
    for schema, result in (("number() -> int", 13), ("values() -> Tensor", torch.ones(2))):
        library.define(schema)
        library.impl(schema.partition("(")[0], lambda result=result: result, "CompositeExplicitAutograd")
    ops = torch.ops.crosscheck_versions
    seen = verdicts(lambda: (ops.number(), ops.values()))
    assert [(x.op, x.not_checked) for x in seen] == [("crosscheck_versions.values", "custom_op")]
