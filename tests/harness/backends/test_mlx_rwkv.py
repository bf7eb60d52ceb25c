"""RWKV-7 in mlx-lm, against the reference."""

import contextlib
import json
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from helpers import arrays, from_arrays, make_context, small
from layouts import as_fla, blinkdl, save_folder

import reference
from harness.checks import CHECKS
from harness.checks.layers.nodes import LARGE_BATCH
from harness.core import EngineFailure

pytest.importorskip("mlx_lm")

import mlx.core as mx
from mlx_rwkv import converted, like_metal, long_memory, spoiled, spoiled_recurrence

MODEL = small("7", head=64, ranks=(64, 64, 64, 64), ffn=64)
ONE_BLOCK = small("7", layers=1, head=64, ranks=(64, 10, 8, 20), ffn=64)


@pytest.fixture(autouse=True)
def _without_compiler():
    mx.disable_compile()
    yield
    mx.enable_compile()


def in_mlx(model, dtype="fp32", **options):
    return make_context(model, dtype, engine="mlx", **{"tokens": 2} | options)


def errors(context):
    return [finding for finding in CHECKS["layers"](context).findings if finding.severity == "error"]


def test_a_correct_run_passes_with_nearly_all_sites_and_a_large_batch():
    result = CHECKS["layers"](in_mlx(MODEL))
    assert (result.status, result.findings) == ("pass", ())
    assert result.layers.positions == 9 + 2 + LARGE_BATCH
    assert result.coverage.startswith("77 of 91 sites")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "bits", "metal"),
    [("fp32", None, False), ("bf16", None, True), ("fp16", 4, False), ("bf16", 8, True)],
)
def test_the_trained_model_passes(tmp_path, dtype, bits, metal):
    model = reference.load("rwkv7-text")
    model = converted(tmp_path, model, dtype, bits) if bits else model
    with like_metal() if metal else contextlib.nullcontext():
        result = CHECKS["layers"](in_mlx(model, dtype, prompt=list(b"The rain had stopped, and")))
    assert (result.status, result.findings) == ("pass", ())


@pytest.mark.parametrize(
    ("stored", "dtype", "packing"),
    [("fp16", "bf16", (3, 32)), ("bf16", "fp32", (4, 32, "mxfp4")), ("bf16", "fp16", (None,))],
)
def test_a_conversion_passes_in_any_dtype(tmp_path, stored, dtype, packing):
    result = CHECKS["layers"](in_mlx(converted(tmp_path, ONE_BLOCK, stored, *packing), dtype))
    assert (result.status, result.findings) == ("pass", ())


def test_a_conversion_is_read_as_the_model_that_it_was_made_from(tmp_path):
    exact, packed = converted(tmp_path / "a", MODEL, "fp32"), converted(tmp_path / "b", MODEL, "fp32", 8)
    assert reference.fingerprint(exact) == reference.fingerprint(MODEL)
    assert reference.fingerprint(reference.load(tmp_path / "b/model.safetensors")) == reference.fingerprint(
        packed
    )
    for name, values in arrays(MODEL).items():
        assert np.abs(packed.tensors[name].read() - values).max() <= np.abs(values).max() / 100, name


@pytest.mark.parametrize(
    ("path", "site"),
    [
        ("layers.0.ffn.value", "blocks.0.ffn.value"),
        ("layers.0.attn.w_lora.lora.0", "blocks.0.att.w1"),
        ("embeddings", "emb"),
    ],
)
def test_a_fault_beside_the_rounding_of_packed_weights_is_named(tmp_path, path, site):
    context = in_mlx(converted(tmp_path, ONE_BLOCK, "fp16", 4), "fp16")
    module = dict(context.engine.model.model.named_modules())[path]
    with like_metal(), spoiled(module, lambda y: y * 1.01):
        assert [error.site for error in errors(context)] == [site]


def test_a_fault_in_the_kernel_for_many_rows_is_found():
    context = in_mlx(ONE_BLOCK, "bf16")
    with spoiled(context.engine.model.layers[0].attn.o_proj, lambda y: y * 1.03, only_from=65):
        assert [(error.site, error.position) for error in errors(context)] == [("blocks.0.att.output", 11)]


@pytest.mark.parametrize(
    ("dtype", "change", "only_from"),
    [
        ("bf16", lambda w, k, state: (w * 0.95, k, state), 1),
        ("fp16", lambda w, k, state: (w, k, None), 2),
        ("fp32", lambda w, k, state: (w.astype(mx.float16).astype(w.dtype), k, state), 1),
    ],
)
def test_a_fault_beside_the_narrow_state_is_named(dtype, change, only_from):
    with spoiled_recurrence(change, only_from):
        first = errors(in_mlx(ONE_BLOCK, dtype))[0]
    assert (first.site in ("blocks.0.att.state", "blocks.0.att.wkv"), first.code) == (True, None)


def test_a_bad_upload_is_found():
    context = in_mlx(ONE_BLOCK)
    key = context.engine.model.layers[0].ffn.key
    key.weight = key.weight.T
    assert errors(context)[0].site == "blocks.0.ffn.key"


def test_another_group_norm_eps_is_named_and_the_remedy_works():
    model = replace(ONE_BLOCK, group_norm_eps=16e-5)
    [error] = errors(context := in_mlx(model))
    assert (error.code, error.site) == ("wrong_conversion", "blocks.0.att.ln_x")
    assert "eps of 0.00064 in every block, but this model's is 0.00016" in error.message
    context.engine.model.layers[0].attn.g_norm.eps = 16e-5
    logits = context.engine.forward("fixed", context.prompt, False).logits
    assert np.allclose(logits, reference.forward(model, context.prompt)[0], atol=1e-4)


def test_a_fault_is_not_put_down_to_the_eps():
    context = in_mlx(replace(ONE_BLOCK, group_norm_eps=16e-5))
    with spoiled(context.engine.model.layers[0].attn.g_norm, lambda y: y * 1.001):
        assert [(error.site, error.code) for error in errors(context)] == [("blocks.0.att.ln_x", None)]


def test_a_state_that_ruins_the_output_is_blamed_and_fp32_passes():
    model, prompt = long_memory(-9), [5] * 200
    [error] = errors(in_mlx(model, "bf16", prompt=prompt))
    assert error.code == "logits_too_noisy"
    assert error.message.startswith("mlx-lm keeps RWKV's state and decay in bf16, which ruins")
    assert error.message.endswith("so use fp32.")
    assert CHECKS["layers"](in_mlx(model, "fp32", prompt=prompt)).findings == ()


@pytest.mark.slow
def test_a_decay_that_costs_less_gets_a_warning_and_its_remedy_works():
    model = long_memory(-5.8, a0=0)
    result = CHECKS["layers"](in_mlx(model, "bf16", prompt=500))
    [warning] = [finding for finding in result.findings if finding.code == "cheaper_arithmetic"]
    assert (result.status != "fail", warning.severity) == (True, "warning")
    assert warning.message.endswith("so use fp16.")
    assert CHECKS["layers"](in_mlx(model, "fp16", prompt=500)).findings == ()


@pytest.mark.parametrize("stacked", [False, True])
def test_an_fla_folder_runs_even_if_mlx_lm_cannot_load_it(tmp_path, stacked):
    converted(tmp_path / "conversion", MODEL)
    config = json.loads((tmp_path / "conversion/config.json").read_text())
    model = reference.load(save_folder(tmp_path / "fla", as_fla(blinkdl(MODEL), stacked), **config))
    context = in_mlx(model)
    assert any("does not load this folder" in note for note in context.arithmetic.notes) == stacked
    logits = context.engine.forward("a", context.prompt, False).logits
    assert np.allclose(logits, reference.forward(MODEL, context.prompt)[0], atol=1e-4)


def test_a_conversion_that_mlx_lm_cannot_load_is_not_run_another_way(tmp_path):
    with pytest.raises(EngineFailure, match="does not load it"):
        in_mlx(converted(tmp_path, ONE_BLOCK, a_low_rank_dim=7))


def test_quantised_activations_are_refused(tmp_path):
    with pytest.raises(reference.InputError, match="quantize_activations"):
        converted(tmp_path, ONE_BLOCK, bits=4, quantize_activations=True)


@pytest.mark.parametrize(
    ("model", "why"),
    [
        (small("6"), "this is RWKV-6"),
        (
            from_arrays(arrays(ONE_BLOCK) | {"blocks.0.att.time_state": np.ones((1, 64, 64), "f")}),
            "tuned state",
        ),
        (small("7", att=32), "as wide as the model"),
        (small("7", head=16), "multiple of 32 on Metal, not 16"),
    ],
)
def test_what_mlx_lm_lacks_is_unsupported(model, why):
    with (
        mock.patch.object(mx, "default_device", return_value=mx.gpu),
        mock.patch.object(mx.metal, "is_available", return_value=True),
        pytest.raises(EngineFailure, match=why) as raised,
    ):
        in_mlx(model)
    assert raised.value.verdict == "unsupported"


@pytest.mark.parametrize("gain", [1, 1.5])
def test_a_state_that_stalls_on_a_repeated_token_is_not_taken_for_wrong_logits(gain):
    """Updates below half an ulp of the state are lost, so the logits' tolerance must round the state too."""
    context = in_mlx(long_memory(-12), "fp16", prompt=[5] * 200)
    with spoiled(context.engine.model.lm_head, lambda y: y * gain):
        kinds = [finding.kind for finding in CHECKS["tokens"](context).findings]
    assert ("mismatch" in kinds) == (gain != 1)
