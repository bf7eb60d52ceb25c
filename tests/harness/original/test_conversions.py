"""GGUF files and MLX conversions against their originals. benchmarks/ports.py has every model and mistake."""

import contextlib
import functools
import importlib.util
import json
import sys

import conversions
import numpy as np
import pytest
from ggml_builds import require_build
from helpers import arrays, crosscheck, from_arrays, require, saved, small

from harness.backends import EnginePool
from harness.checks.original.rwkv import check_rwkv_port, quantising_cost
from harness.core import RunOptions
from harness.numerics import match_weight, precision_of
from harness.runner import build_request
from reference import InputError, Stored, load
from reference.loading import MlxQuantised, write_gguf


@pytest.fixture(scope="module")
def pool():
    with contextlib.closing(EnginePool(300, reuse=True)) as workers:
        yield workers


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return functools.cache(lambda kind: conversions.original(tmp_path_factory.mktemp(kind) / kind, kind))


@pytest.fixture
def gguf_run(original, pool, tmp_path):
    build = require_build()

    def run(kind, quantisation="F16", mistake=None, checks=""):
        file = conversions.to_gguf(original(kind), tmp_path / "model.gguf", mistake, quantisation, build)
        return conversions.run_port(file, original(kind), pool, checks=checks, llama_cpp=str(build))

    return run


@pytest.fixture
def mlx_run(pool):
    require(importlib.util.find_spec("mlx_lm"), "mlx-lm is not installed")
    return functools.partial(conversions.run_port, pool=pool, engine="mlx")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "quantisation"), [("qwen2", "F16"), ("gemma2", "Q8_0"), ("qwen3_moe", "Q4_K_M")]
)
def test_a_right_gguf_file_passes(kind, quantisation, gguf_run):
    run = gguf_run(kind, quantisation)
    assert (run.checks, run.findings, run.original) == ({"original": "pass"}, (), kind)
    assert (run.quantisation is None) == (quantisation == "F16")


@pytest.mark.slow
@pytest.mark.parametrize("name", conversions.MISTAKES)
def test_a_mistake_in_a_gguf_file_is_named_where_it_first_shows(name, gguf_run):
    kind, mistake, layer, module = conversions.MISTAKES[name]
    (error,) = gguf_run(kind, "Q4_K_M" if layer else "F16", mistake).errors
    assert (error.layer, error.site.endswith(module)) == (layer, True), error.message
    assert "The conversion is the cause" in error.message


@pytest.mark.slow
@pytest.mark.parametrize("window", [512, None])
def test_another_window_that_the_prompt_does_not_reach_is_never_a_plain_pass(window, gguf_run):
    run = gguf_run("gemma2", mistake=conversions.setting(attention__sliding_window=window))
    assert (run.checks, run.errors) == ({"original": "unchecked"}, ())
    assert "the original's sliding_window is 1024" in run.findings[0].message


@pytest.mark.slow
def test_lost_rotary_factors_for_long_texts_are_never_a_plain_pass(pool, tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 5e5, "factor": 2.0, "attention_factor": 1.0}
    rope |= {"short_factor": [1.0] * 32, "long_factor": [2.0] * 32, "original_max_position_embeddings": 1024}
    folder = conversions.original(tmp_path / "model", "llama", num_hidden_layers=1, rope_parameters=rope)
    file = conversions.to_gguf(folder, tmp_path / "model.gguf")
    run = conversions.run_port(file, folder, pool, checks="", llama_cpp=str(require_build()))
    assert (run.checks, "long_factor" in run.findings[0].message) == ({"original": "unchecked"}, True)


@pytest.mark.slow
def test_another_way_to_split_text_is_found_with_any_prompt(pool, tmp_path):
    """The two ways differ only in numbers here, and the default prompt has none."""
    folder, build = conversions.original(tmp_path / "model", "llama", num_hidden_layers=1), require_build()
    words = json.loads((folder / "tokenizer.json").read_text())
    words["model"]["vocab"]["34"] = words["model"]["vocab"].pop("he")
    words["model"]["merges"] = [["3", "4"]]
    (folder / "tokenizer.json").write_text(json.dumps(words))

    def errors(way):
        file = conversions.to_gguf(
            folder, tmp_path / f"{way}.gguf", lambda x: setattr(x, "pre_tokenizer", way)
        )
        return conversions.run_port(file, folder, pool, checks="", llama_cpp=str(build)).errors

    assert errors("gpt-2") == ()
    assert [(x.code, "1234567" in x.message) for x in errors("llama-bpe")] == [("wrong_tokens", True)]


@pytest.mark.slow
def test_another_original_is_named_as_such(original, mlx_run, tmp_path):
    with pytest.raises(InputError, match="has a width of 256, but llama-tiny has 64"):
        mlx_run(original("llama"), "llama-tiny")
    other = conversions.original(tmp_path / "other", "llama", intermediate_size=256)
    (error,) = mlx_run(original("llama"), other, dtype=("bf16",), checks="").findings
    assert "Most weights differ" in error.message


@pytest.mark.slow
@pytest.mark.parametrize(("ids", "codes"), [(288, []), (258, ["wrong_tokens"])])
def test_only_padding_may_be_cut_from_the_vocabulary(ids, codes, original, mlx_run, tmp_path):
    def cut(tensors):
        tensors |= {name: x[:ids] for name, x in tensors.items() if len(x) == conversions.VOCAB}

    port = conversions.with_changed_weights(original("llama"), tmp_path / "cut", cut)
    conversions.edit_config(port, vocab_size=ids)
    run = mlx_run(port, original("llama"), dtype=("bf16",), checks="")
    assert [x.code for x in run.findings] == codes


@pytest.mark.slow
def test_gpt_neox_and_a_short_convolution_pass_in_mlx(mlx_run, tmp_path):
    sizes = {"hidden_size": 128, "head_dim": 32, "num_hidden_layers": 2}
    neox = conversions.original(tmp_path / "neox", "gpt_neox", **sizes, num_key_value_heads=4)
    conversions.edit_config(neox, rotary_pct=0.25, rotary_emb_base=10000)
    assert mlx_run(conversions.to_mlx(neox, tmp_path / "8", 8), neox, checks="").findings == ()
    sizes |= {"intermediate_size": 192, "block_ff_dim": 192, "block_dim": 128}
    lfm2 = conversions.original(tmp_path / "lfm2", "lfm2", **sizes, layer_types=["conv", "full_attention"])
    assert mlx_run(lfm2, dtype=("bf16",), seed=1).findings == ()


@pytest.mark.slow
def test_a_conversion_may_leave_out_the_part_that_reads_images(mlx_run, tmp_path):
    text = conversions.original(tmp_path / "model", "gemma3_text", num_hidden_layers=2, sliding_window=1024)
    conversions.edit_config(text, layer_types=["sliding_attention"] * 2)
    whole = conversions.with_vision(text)
    run = mlx_run(conversions.to_mlx(whole, tmp_path / "8", 8), whole, checks="")
    assert (run.checks, run.findings, run.model.layers) == ({"original": "pass"}, (), 2)


@pytest.mark.parametrize("size", [0.001, 0.004, 0.02, 1])
def test_nvfp4_may_lose_tiny_values_but_not_be_scaled_or_reordered(size):
    require(importlib.util.find_spec("mlx"), "MLX is not installed")
    import mlx.core as mx

    def wrong(values):
        parts = map(np.array, mx.quantize(mx.array(values), mode="nvfp4"))
        port = MlxQuantised(dict(zip(("weight", "scales"), parts, strict=True)), 16, 4, "nvfp4")
        return match_weight(Stored(weight), port, precision_of(port)).wrong

    weight = np.random.default_rng(0).normal(0, size, (256, 256)).astype(np.float32)
    assert wrong(weight) is None
    assert size < 0.02 or all((wrong(weight * 1.15), wrong(weight[::-1].copy())))


@pytest.mark.slow
def test_a_tensor_with_an_unknown_name_is_never_a_plain_pass(gguf_run, monkeypatch):
    from harness.checks.original import formats

    def without_one(*arguments):
        return {x: y for x, y in names(*arguments).items() if "layers.1.mlp.up_proj" not in x}

    names = formats.names_in_gguf
    monkeypatch.setattr(formats, "names_in_gguf", without_one)
    run = gguf_run("qwen3", "Q8_0")
    assert (run.checks, run.errors) == ({"original": "unchecked"}, ())
    assert "blk.1.ffn_up.weight" in run.findings[0].message
    garbage = gguf_run("qwen3", "Q8_0", lambda x: x.tensors["blk.1.ffn_up.weight"].__imul__(-1))
    assert garbage.errors[0].layer == 1


@pytest.mark.slow
@pytest.mark.parametrize(("power", "status"), [(-1, "unchecked"), (1, "fail")])
def test_weights_that_were_rescaled_as_by_awq_fail_only_if_the_factors_do_not_cancel(power, status, gguf_run):
    def rescale(conversion):
        factors, tensors = np.geomspace(0.4, 2.5, conversions.WIDTH, dtype=np.float32), conversion.tensors
        for layer in range(3):
            tensors[f"blk.{layer}.ffn_norm.weight"] *= factors**power
            for name in ("gate", "up"):
                tensors[f"blk.{layer}.ffn_{name}.weight"] *= factors

    assert gguf_run("qwen3", "Q8_0", rescale).checks == {"original": status}


@pytest.mark.slow
def test_the_command_keeps_the_conversion_and_the_backend_apart(original, tmp_path):
    _, mistake, *_ = conversions.MISTAKES["queries and keys not interleaved"]
    conversions.to_gguf(original("llama"), tmp_path / "bad.gguf", mistake)
    options = ["--llama-cpp", require_build(), "--device", "cpu", "--tokens", "2", "--checks", "layers"]
    done = crosscheck(
        "run", "--model", "bad.gguf", "--original", original("llama"), *options, "--out", "out", cwd=tmp_path
    )
    assert done.returncode == 1, done.stdout + done.stderr
    (run,) = saved(tmp_path / "out")["runs"]
    assert run["checks"] == {"original": "fail", "layers": "pass"}
    assert "rotates neighbouring pairs" in done.stdout
    assert not (tmp_path / "out/repro").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "dtype"), [("qwen3", "fp16"), ("gemma2", "bf16"), ("mixtral", "fp32")])
def test_a_transformers_folder_passes_in_mlx(kind, dtype, original, mlx_run):
    run = mlx_run(original(kind), dtype=(dtype,))
    assert (run.checks, run.findings, run.coverage) == ({"layers": "pass"}, (), None)
    assert run.layers.positions >= run.prompt_tokens + 3 + 64


@pytest.mark.slow
def test_experts_in_a_dtype_that_mlx_lacks_are_unsupported(original, mlx_run):
    run = mlx_run(original("mixtral"), dtype=("fp16",))
    assert (run.verdict, run.errors) == ("unsupported" if sys.platform == "linux" else "pass", ())


@pytest.mark.slow
def test_a_4_bit_conversion_passes_every_check_in_its_own_dtype(original, mlx_run, tmp_path):
    run = mlx_run(
        conversions.to_mlx(original("qwen2"), tmp_path / "4", 4),
        original("qwen2"),
        checks="layers,tokens,speed",
    )
    assert (run.dtype, set(run.checks.values()), len(run.checks), run.errors) == ("bf16", {"pass"}, 4, ())
    assert 0.05 < run.quantisation.error_share < 0.5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "check", "words"),
    [
        ({"rope_theta": 1e4, "rope_parameters": None}, "original", "rope_theta = 10000"),
        ({"rope_traditional": True}, "layers", "the backend is not the cause"),
    ],
)
def test_a_wrong_config_in_mlx_is_not_blamed_on_the_backend(
    changes, check, words, original, mlx_run, tmp_path
):
    conversions.edit_config(folder := conversions.to_mlx(original("llama"), tmp_path / "8", 8), **changes)
    (error,) = mlx_run(folder, original("llama")).errors
    assert (error.check, error.site, error.code) == (check, "model.layers.0.self_attn", "wrong_conversion")
    assert words in error.message


@pytest.mark.slow
def test_a_conversion_in_another_dtype_passes_and_a_fault_beneath_it_does_not(original, mlx_run, tmp_path):
    folder = conversions.to_mlx(original("llama"), tmp_path / "4", 4, "float32")
    assert mlx_run(folder, original("llama"), dtype=("bf16",)).findings == ()
    error = mlx_run(folder, dtype=("bf16",), fault="mlx-qmm-large-batch").errors[0]
    assert (error.op, error.layer, error.position >= 20) == ("mx.quantized_matmul", 0, True)


@pytest.mark.slow
def test_ruin_names_the_block_and_a_remedy_that_was_tried(original, mlx_run, tmp_path):
    def with_huge_unused_weights(tensors):
        tensors["model.layers.1.post_attention_layernorm.weight"][::64] = 0
        tensors["model.layers.1.mlp.up_proj.weight"][:, ::64] = 30
        tensors["model.layers.1.mlp.down_proj.weight"] *= 30

    hard = conversions.with_changed_weights(original("llama"), tmp_path / "hard", with_huge_unused_weights)
    (error,) = mlx_run(conversions.to_mlx(hard, tmp_path / "4", 4), hard, checks="").errors
    assert (error.code, error.layer, error.site) == ("ruined_by_quantising", 1, "model.layers.1")
    assert "Leave block 1 unquantised. That was tried" in error.message


@pytest.mark.slow
def test_rwkv_as_a_gguf_file_is_compared_with_its_checkpoint(pool, tmp_path):
    write_gguf(load("rwkv7-text"), tmp_path / "text.gguf", "q4_0")
    run = conversions.run_port(
        tmp_path / "text.gguf", "rwkv7-text", pool, checks="", llama_cpp=str(require_build())
    )
    assert (run.checks, run.findings, run.quantisation.error_share > 0.01) == ({"original": "pass"}, (), True)


def test_rwkv_with_a_wrong_weight_or_eps_fails():
    model, tokens = small("7"), list(range(20))
    assert check_rwkv_port(model, model, tokens).status == "pass"
    weights = arrays(model)
    weights["blocks.1.att.key.weight"] = weights["blocks.1.att.key.weight"].T
    assert check_rwkv_port(from_arrays(weights), model, tokens).findings[0].site == "blocks.1.att.key"
    other = type(model)(**{x: y for x, y in vars(model).items() if x != "contents"} | {"group_norm_eps": 0.1})
    assert "GroupNorm eps" in check_rwkv_port(other, model, tokens).findings[0].message


def test_quantising_that_ruins_rwkv_names_the_block():
    model, tokens = small("7", layers=3), list(range(20))
    weights = arrays(model)
    name = "blocks.1.ffn.value.weight"
    weights[name] = weights[name] + np.random.default_rng(0).normal(0, 1, weights[name].shape).astype(
        np.float32
    )
    (error,) = quantising_cost(model, from_arrays(weights), tokens, "q4_0", 4).findings
    assert (error.layer, "Leave block 1 unquantised" in error.message) == (1, True)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"model": ("llama-tiny",)}, "is for a GGUF file, or for --engine mlx"),
        ({"fault": "mlx-matmul-gain"}, "Add --engine mlx"),
        ({"engine": "mlx"}, "Give the converted model as --model"),
        ({"engine": "mlx", "model": ("rwkv7-text",)}, "Only one of"),
    ],
)
def test_an_original_that_cannot_be_used_is_refused(options, words):
    with pytest.raises(InputError, match=words):
        build_request(RunOptions(original="llama-tiny", **options))
