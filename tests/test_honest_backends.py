"""Arithmetic that differs from this CPU's, yet is right, must pass."""

import backends
import numpy as np
import pytest
from helpers import CHECKPOINTS, TINY, arrays, from_arrays, kinds, make_trial, small
from planting import Replacing

import reference
from harness._checks.layers import check_layers
from harness._checks.tokens import check_tokens

DTYPES = ("fp32", "fp16", "bf16")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", TINY)
def test_presets(name, dtype):
    outcome = check_layers(make_trial(reference.load(name), dtype, tokens=8))
    assert (outcome.status, outcome.findings) == ("pass", ())
    assert outcome.layers.steps_not_judged == 0
    assert 0.5 < outcome.layers.own_error < 4


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_trained_checkpoints(checkpoints, name, dtype):
    trial = make_trial(
        reference.load(checkpoints / f"{name}.safetensors"), dtype, prompt=b"It was late", tokens=8
    )
    for outcome in (check_layers(trial), check_tokens(trial)):
        assert (outcome.status, outcome.findings) == ("pass", ())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("version", ["4", "5.0", "6", "7"])
@pytest.mark.parametrize("variant", backends.HONEST)
def test_variants(variant, version, dtype):
    trial = make_trial(small(version, width=96, head=32), dtype, prompt=24)
    with backends.HONEST[variant]():
        assert check_layers(trial).findings == ()


@pytest.mark.parametrize(
    ("dtype", "product"), [("fp16", backends.tensor_cores), ("fp32", backends.serial_sums)]
)
def test_sums_of_20480_terms(dtype, product):
    trial = make_trial(small("4", layers=1, width=32, ffn=20480), dtype, prompt=3, tokens=1)
    with Replacing(mm=product):
        assert check_layers(trial).findings == ()


def scaled_down(factor):
    weights = arrays(small("7"))
    for name in (
        "blocks.0.ffn.key.weight",
        "blocks.1.att.value.weight",
        "blocks.1.ln2.weight",
        "blocks.1.ln2.bias",
    ):
        weights[name] *= np.float32(factor)
    return from_arrays(weights)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_flushed_subnormals_pass(dtype):
    trial = make_trial(scaled_down(1e-37), dtype)
    with backends.Flushing():
        assert check_layers(trial).findings == ()


def test_flushed_subnormals_are_a_warning_in_fp16():
    trial = make_trial(scaled_down(1e-3), "fp16")
    assert check_layers(trial).findings == ()
    trial = make_trial(scaled_down(1e-3), "fp16")
    with backends.Flushing():
        outcome = check_layers(trial)
    assert (outcome.status, set(kinds(outcome))) == ("pass", {("precision", "warning")})
    assert "flushes fp16 subnormals" in outcome.findings[0].message


def test_a_zero_key_is_normalized_without_nan():
    weights = arrays(small("7"))
    weights["blocks.0.att.k_k"][:16] = 0
    assert check_layers(make_trial(from_arrays(weights), "fp16")).findings == ()


def test_a_run_of_several_windows():
    outcome = check_layers(make_trial(small("4", layers=1), "fp16", prompt=600, tokens=30))
    assert outcome.findings == ()
    assert len(outcome.layers.logit_drift) == 126


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_repeated_token_whose_rounding_errors_add_up(checkpoints, dtype):
    model = reference.load(checkpoints / "rwkv7.safetensors")
    assert check_tokens(make_trial(model, dtype, prompt=b" " * 300, tokens=2)).findings == ()
