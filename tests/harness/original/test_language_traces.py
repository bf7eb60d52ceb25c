"""`trace` and `compare` for transformers models, whose sites are modules."""

import contextlib
import subprocess
import sys

import conversions
import numpy as np
import pytest
import torch
import transformers
from helpers import ROOT, crosscheck
from language import preset, with_outliers
from safetensors.numpy import load_file, save_file

from harness.core import RunOptions
from harness.runner import compare_trace, save_reference_trace
from harness.workloads import LanguageSource
from harness.workloads.language import load_blockwise
from reference import InputError

TOKENS = np.random.default_rng(0).integers(300, size=23)


class _Silent:
    def begin(self, label):
        return lambda phase, share: None


def compared(folder, arrays, model="llama-tiny", dtype=()):
    save_file(
        {name: np.ascontiguousarray(x) for name, x in arrays.items()}, path := folder / "port.safetensors"
    )
    options = RunOptions(model=(str(model),), dtype=dtype)
    results, _ = compare_trace(
        path, options, None, lambda: folder, lambda _: contextlib.nullcontext(_Silent())
    )
    return results.runs[0]


def traced(model, wanted=lambda path: True, spoil=None):
    """Runs a torch model as a user's port would. `spoil` is a module's path, and a change to its output."""
    arrays = {"tokens": TOKENS}

    def keep(path, output):
        y = output[0] if isinstance(output, tuple) else output
        if spoil and path == spoil[0]:
            spoil[1](y)
        if wanted(path) and isinstance(y, torch.Tensor) and y.shape[:2] == (1, len(TOKENS)):
            arrays[path] = y[0].float().numpy().copy()

    for path, module in list(model.named_modules())[1:]:
        module.register_forward_hook(lambda _, __, output, path=path: keep(path, output))
    model.set_attn_implementation("eager")
    with torch.no_grad():
        return arrays | {"logits": model(torch.tensor(TOKENS[None])).logits[0].float().numpy()}


def is_block(path):
    return path.rpartition(".")[2].isdigit()


@pytest.mark.parametrize("name", ["gpt2-tiny", "gemma2-tiny", "mixtral-tiny", "mamba-tiny"])
def test_the_originals_own_trace_passes(name, tmp_path):
    sites, positions = save_reference_trace(
        tmp_path / "own.safetensors", RunOptions((name,), prompt_tokens=16), None
    )
    arrays = load_file(tmp_path / "own.safetensors")
    assert (sites, positions) == (len(arrays) - 2, 16)
    run = compared(tmp_path, arrays, name)
    assert (run.verdict, run.findings, run.coverage, run.truth) == ("pass", (), None, "torch fp64")
    assert run.layers.steps_judged == 16 * sites


@pytest.mark.parametrize(("dtype", "gain"), [("fp32", 1.00002), ("fp16", 1.005), ("bf16", 1.04)])
def test_a_real_run_passes_and_a_small_gain_in_one_module_is_named(dtype, gain, tmp_path):
    kind = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}[dtype]
    assert compared(tmp_path, traced(preset(dtype=kind)), dtype=(dtype,)).findings == ()
    site = "model.layers.1.mlp.up_proj"
    (error,) = compared(
        tmp_path, traced(preset(dtype=kind), spoil=(site, lambda y: y.mul_(gain))), dtype=(dtype,)
    ).errors
    assert (error.site, error.layer, error.other_sites) == (site, 1, ())


@pytest.mark.parametrize(
    ("site", "gain"),
    [("self_attn.o_proj", 1.1), ("input_layernorm", 1.05), ("mlp.act_fn", 1.08)],
)
def test_the_roundings_inside_a_module_hide_no_gain_beside_them(site, gain, tmp_path):
    site = "transformer.h.1.mlp.act" if "act" in site else f"model.layers.1.{site}"
    name = "gpt2-tiny" if "act" in site else "llama-tiny"
    arrays = traced(preset(name, torch.bfloat16), spoil=(site, lambda y: y.mul_(gain)))
    assert compared(tmp_path, arrays, name, ("bf16",)).errors[0].site == site


def _saved(folder, kind, **settings):
    sizes = {"hidden_size": 64, "head_dim": 16, "intermediate_size": 96, "num_hidden_layers": 2}
    return conversions.original(folder / "model", kind, **sizes | settings)


def _loaded(folder, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def test_a_module_that_runs_twice_is_left_out_and_an_error_in_it_is_still_found(tmp_path):
    model, site = _saved(tmp_path, "phi"), "model.layers.1.resid_dropout"
    run = compared(tmp_path, traced(_loaded(model)), model)
    assert (run.findings, site in run.notes[0]) == ((), True)
    arrays = traced(_loaded(model), spoil=(site, lambda y: y.mul_(1.01)))
    assert compared(tmp_path, arrays, model).errors[0].site == "model.layers.1"


def test_the_rounding_before_a_convolution_hides_no_gain_after_it(tmp_path):
    model, site = (
        _saved(tmp_path, "lfm2", layer_types=["conv", "full_attention"]),
        "model.layers.0.conv.out_proj",
    )
    arrays = traced(_loaded(model, torch.bfloat16), spoil=(site, lambda y: y.mul_(1.08)))
    assert [x.site for x in compared(tmp_path, arrays, model, ("bf16",)).errors] == [site]


@pytest.mark.parametrize("kind", ["qwen2_moe", "gemma3"])
def test_a_gate_of_one_value_and_a_model_inside_another_can_be_traced(kind, tmp_path):
    if kind == "gemma3":
        model = conversions.with_vision(_saved(tmp_path, "gemma3_text", sliding_window=32))
    else:
        widths = dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 32)
        model = _saved(tmp_path, kind, num_experts=4, num_experts_per_tok=2, **widths)
    save_reference_trace(tmp_path / "own.safetensors", RunOptions((str(model),), prompt_tokens=11), None)
    run = compared(tmp_path, load_file(tmp_path / "own.safetensors"), model)
    assert (run.findings, run.coverage) == ((), None)
    assert any("changes after 32 tokens" in note for note in run.notes) == (kind == "gemma3")


@pytest.mark.parametrize(("gate", "is_wrong"), [(-11.5, False), (-10.5, True)])
def test_silu_may_be_zero_only_where_exp_overflows_fp16(gate, is_wrong, tmp_path):
    folder = conversions.original(tmp_path / "model", "llama", mlp_bias=True, num_hidden_layers=1)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float16)
    mlp = model.model.layers[0].mlp
    with torch.no_grad():
        mlp.gate_proj.weight[0], mlp.gate_proj.bias[0], mlp.up_proj.bias[0] = 0, gate, 2000
        mlp.down_proj.bias.zero_()
    model.save_pretrained(folder)
    arrays = traced(
        model, lambda path: path.endswith("proj"), ("model.layers.0.mlp.act_fn", lambda y: y[..., 0].zero_())
    )
    errors = compared(tmp_path, arrays, folder, ("fp16",)).errors
    assert ("model.layers.0.mlp.down_proj" in [error.site for error in errors]) == is_wrong


def test_one_wrong_value_at_one_token_is_found(tmp_path):
    arrays = traced(preset(), is_block, ("model.layers.0", lambda y: y[0, 17, 5].add_(1e-3)))
    (error,) = compared(tmp_path, arrays).errors
    assert (error.site, error.position) == ("model.layers.0", 17)


def test_a_huge_channel_neither_fails_a_correct_port_nor_hides_an_error(tmp_path):
    def model():
        made = with_outliers(3000)
        with torch.no_grad():  # The last block takes most of it away again.
            made.model.layers[1].mlp.down_proj.weight[5] *= -3000
        return made

    model().save_pretrained(tmp_path / "model")
    assert compared(tmp_path, traced(model()), tmp_path / "model").findings == ()
    arrays = traced(model(), spoil=("model.layers.1", lambda y: y[..., 6].mul_(1.01)))
    assert compared(tmp_path, arrays, tmp_path / "model").errors[0].site == "model.layers.1"


def _other_base(model):
    model.model.rotary_emb.inv_freq = 5e5 ** -(torch.arange(8) / 8)


def _other_eps(model):
    for norm in (x for x in model.modules() if hasattr(x, "variance_epsilon")):
        norm.variance_epsilon = 1e-5


@pytest.mark.parametrize(
    ("mistake", "words"), [(_other_base, "rotary base of 500,000"), (_other_eps, "eps of 1e-05")]
)
def test_a_common_mistake_is_named(mistake, words, tmp_path):
    mistake(model := preset())
    (error,) = compared(tmp_path, traced(model, is_block)).errors
    assert (error.layer, words in error.message) == (0, True)


def test_the_rotary_factors_for_long_texts_in_a_short_one_are_named(tmp_path):
    def saved(name, short):
        rope = {"rope_type": "longrope", "short_factor": [short] * 8, "long_factor": [2.0] * 8}
        return _saved(tmp_path / name, "phi3", rope_parameters=rope, original_max_position_embeddings=512)

    arrays = traced(_loaded(saved("port", 2.0)), is_block)
    assert "factors for long texts" in compared(tmp_path, arrays, saved("own", 1.0)).errors[0].message


def test_another_gelu_is_a_note_and_an_error_beside_it_is_still_found(tmp_path):
    def port(**options):
        model = preset("gpt-neox-tiny")
        for layer in model.gpt_neox.layers:
            layer.mlp.act = torch.nn.GELU("tanh")
        return compared(tmp_path, traced(model, is_block, **options), "gpt-neox-tiny")

    assert (port().findings, "GELU" in port().notes[0]) == ((), True)
    assert port(spoil=("gpt_neox.layers.1.mlp.act", lambda y: y.mul_(1.0002))).errors[0].layer == 1


def test_the_last_logits_alone_are_never_a_plain_pass(tmp_path):
    last = traced(preset())["logits"][-1]
    run = compared(tmp_path, {"tokens": TOKENS, "logits": last})
    assert (run.verdict, run.coverage.startswith("2 of 2 blocks had no site")) == ("pass", True)
    assert compared(tmp_path, {"tokens": TOKENS, "logits": last * 1.001}).errors[0].position == 22


def test_sites_that_do_not_show_a_blocks_result_are_never_a_plain_pass(tmp_path):
    arrays = traced(preset(), lambda path: path.endswith("input_layernorm"))
    run = compared(tmp_path, arrays | {"logits": arrays["logits"][-1]})
    assert (run.errors, run.coverage.startswith("2 of 2 blocks")) == ((), True)


def test_a_port_in_16_bits_that_was_saved_in_fp32_gets_a_hint(tmp_path):
    assert "add --dtype fp16" in compared(tmp_path, traced(preset(dtype=torch.float16))).errors[0].message


def test_an_error_at_one_token_is_not_taken_for_rounding(tmp_path):
    arrays = traced(preset(), is_block, ("model.layers.0", lambda y: y[0, -1].mul_(1.002)))
    assert "--dtype" not in compared(tmp_path, arrays).errors[0].message


def test_nan_is_reported_where_it_first_appears(tmp_path):
    arrays = traced(preset(), spoil=("model.layers.1.self_attn", lambda y: y[0, 3, 0].fill_(torch.nan)))
    error = compared(tmp_path, arrays).errors[0]
    assert (error.kind, error.layer, error.position) == ("non_finite", 1, 3)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x: {"model.layer.0": x}, "Did you mean"),
        (lambda x: {"model.layers.0": x.T}, "does not have the shape"),
        (lambda x: {"model.layers.0": x[:, :-1]}, "does not have the shape"),
        (lambda x: {"model.layers.0": x[:-1]}, "does not have the shape"),
        (lambda x: {"model.layers": x}, "does not have the shape"),
    ],
)
def test_a_site_that_cannot_be_compared_is_refused(change, words, tmp_path):
    arrays = traced(preset(), is_block)
    with pytest.raises(InputError, match=words):
        compared(tmp_path, arrays | change(arrays["model.layers.0"]))


def test_the_original_holds_one_block_at_a_time(tmp_path, monkeypatch):
    model, held = load_blockwise(LanguageSource("mixtral-tiny"), 0, kept_bytes=0), []
    layers = model.module.model.layers
    for layer in layers:
        layer.mlp.register_forward_hook(
            lambda *_: held.append(
                (
                    [any(x.numel() for x in other.parameters()) for other in layers],
                    [x for x in model.weights._loaded if x is not None],
                )
            )
        )
    with torch.no_grad():
        logits = model.module(torch.tensor(TOKENS[None])).logits
    assert held == [([True, False], [0]), ([False, True], [1])]
    assert not any(x.numel() for x in model.module.parameters())
    torch.testing.assert_close(logits, preset("mixtral-tiny")(torch.tensor(TOKENS[None])).logits)


def test_blocks_may_share_weights(tmp_path):
    sizes = {"hidden_size": 32, "num_attention_heads": 4, "n_mamba_heads": 4, "mamba_d_state": 8}
    blocks = {"num_hidden_layers": 3, "layers_block_type": ["hybrid", "mamba", "hybrid"]}
    config = transformers.Zamba2Config(vocab_size=300, chunk_size=8, adapter_rank=4, **sizes, **blocks)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(model := tmp_path / "model")
    assert compared(tmp_path, traced(_loaded(model), is_block), model).verdict == "pass"
    site = "model.layers.2"
    arrays = traced(_loaded(model), is_block, spoil=(site, lambda y: y.mul_(1.01)))
    assert compared(tmp_path, arrays, model).errors[0].site == site


def test_a_checkpoint_that_lacks_a_weight_is_refused(tmp_path):
    preset().save_pretrained(tmp_path / "whole")
    conversions.with_changed_weights(
        tmp_path / "whole", tmp_path / "cut", lambda x: x.pop("model.layers.1.mlp.up_proj.weight")
    )
    with pytest.raises(InputError, match=r"lacks the weights model\.layers\.1\.mlp\.up_proj"):
        compared(tmp_path, traced(preset()), tmp_path / "cut")


@pytest.mark.slow
def test_the_onnx_example_passes_and_fails_against_another_model(tmp_path):
    model = conversions.original(tmp_path / "model", "llama", num_hidden_layers=2)
    subprocess.run(
        [sys.executable, ROOT / "examples/onnx_trace.py", model, tmp_path / "onnx.safetensors"], check=True
    )
    done = crosscheck("compare", "onnx.safetensors", "--model", "model", "--out", "out", cwd=tmp_path)
    assert (done.returncode, " PASS " in done.stdout, "PASS (" in done.stdout) == (0, True, False), (
        done.stdout
    )
    conversions.edit_config(model, rms_norm_eps=1e-6)
    error = compared(tmp_path, load_file(tmp_path / "onnx.safetensors"), model).errors[0]
    assert (error.layer, error.site) == (0, "model.layers.0.self_attn")
