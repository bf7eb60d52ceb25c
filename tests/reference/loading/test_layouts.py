import json
import tracemalloc
from argparse import Namespace

import numpy as np
import pytest
import torch
from helpers import VERSIONS, make_context, small
from layouts import as_fla, as_transformers, as_vllm, blinkdl, save_folder, save_tokenizer
from safetensors.torch import save_file

import reference
from harness.checks.kinds import check_layers
from harness.workloads.tokenizers import choose_tokenizer
from reference import InputError
from reference.model import fingerprint

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TOKENS = [5, 130, 0, 77, 5, 31]
INDEX = "model.safetensors.index.json"


def logits(model):
    return reference.forward(model, TOKENS)[0]


def assert_same(loaded, model):
    assert fingerprint(loaded) == fingerprint(model)
    # A transposed matrix may be summed in another order.
    np.testing.assert_allclose(logits(loaded), logits(model), rtol=0, atol=1e-12)


def prefixed(prefix, weights):
    return {prefix + name: value for name, value in weights.items()}


WRAPPERS = {
    "a prefix": lambda w: prefixed("_forward_module.", w),
    "nested prefixes": lambda w: prefixed("module._orig_mod.model.", w),
    "a prefix but for the head": lambda w: {k if "head" in k else f"rwkv7.{k}": v for k, v in w.items()},
    "compiled blocks": lambda w: {k.replace(".att.", "._orig_mod.att."): v for k, v in w.items()},
    "notes": lambda w: w | {"epoch": 3, "optimizer": {"state": {0: {"exp_avg": torch.ones(2)}}}},
    "Lightning": lambda w: {
        "epoch": 3,
        "optimizer_states": [{"state": {0: {"exp_avg": torch.ones(2)}}}],
        "hyper_parameters": {"args": Namespace(n_layer=2)},
        "state_dict": prefixed("model.", w),
    },
    "DeepSpeed": lambda w: {
        "module": prefixed("_forward_module.", w),
        "rng": torch.ones(2, dtype=torch.uint8),
    },
    "two deep": lambda w: {"checkpoint": {"net": w}},
    "transformers' names": as_transformers,
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_training_wrappers(tmp_path, wrapper):
    model = small("6")
    torch.save(WRAPPERS[wrapper](blinkdl(model)), tmp_path / "m.pth")
    loaded = reference.load(tmp_path / "m.pth")
    assert_same(loaded, model)
    assert (loaded.file, loaded.folder) == (None, None)


def test_vllm_rwkv_with_ln0_folded_into_the_embedding_is_refused(tmp_path):
    save_folder(tmp_path, as_vllm(blinkdl(small("7"))), model_type="rwkv", embedding_layer_norm_fused=True)
    with pytest.raises(InputError, match="sets embedding_layer_norm_fused to True"):
        reference.load(tmp_path)


def test_a_sharded_7b_is_not_taken_for_a_7a(tmp_path):
    extra = {f"blocks.0.{name}.weight": torch.ones(2, 2) for name in ("ffn.s_emb", "qkv.qq")}
    with pytest.raises(InputError, match="is RWKV-7b"):
        reference.load(save_folder(tmp_path, extra | blinkdl(small("7")), shards=2))


def test_a_choice_between_sets_of_weights_gives_a_warning(tmp_path):
    torch.save({"ema": blinkdl(small("4", seed=1)), "state_dict": blinkdl(small("4"))}, tmp_path / "m.pth")
    with pytest.warns(UserWarning, match="ema, state_dict. Using state_dict"):
        assert_same(reference.load(tmp_path / "m.pth"), small("4"))


def test_only_a_plain_pth_is_offered_to_the_rwkv_package(tmp_path):
    weights = blinkdl(small("4"))
    torch.save(weights, tmp_path / "m.pth")
    assert reference.load(tmp_path).file == reference.load(tmp_path / "m").file == tmp_path / "m.pth"
    torch.save(weights, tmp_path / "m.bin")
    save_file(weights, tmp_path / "not.pth")
    assert {reference.load(tmp_path / name).file for name in ("m.bin", "not.pth")} == {None}


@pytest.mark.parametrize(("shards", "pickled"), [(1, False), (3, False), (1, True), (3, True)])
@pytest.mark.parametrize(
    ("version", "convert", "config"),
    [
        ("4", as_transformers, {"model_type": "rwkv"}),
        ("5.2", as_transformers, {"model_type": "rwkv5", "head_size_divisor": 8}),
        ("6", as_transformers, {"model_type": "rwkv6", "head_size": 64}),
        ("6", as_fla, {"model_type": "rwkv6", "expand_k": 1, "expand_v": 1.0}),
        ("7", as_fla, {"model_type": "rwkv7", "attn": None, "hidden_size": 128, "value_dim": [128, 128]}),
        ("7", lambda weights: as_fla(weights, stacked=True), {"model_type": "rwkv7", "norm_eps": 1e-5}),
        ("7", as_vllm, {"model_type": "rwkv", "head_size": 64, "embedding_layer_norm_fused": False}),
    ],
)
def test_one_model_in_every_layout(tmp_path, version, convert, config, shards, pickled):
    model = small(version, width=128, head=64)
    folder = save_folder(tmp_path / "a model", convert(blinkdl(model)), shards, pickled, **config)
    loaded = reference.load(folder, group_norm_eps=64e-5 if (version, convert) == ("6", as_fla) else None)
    assert_same(loaded, model)
    assert (loaded.file, loaded.folder) == (
        None,
        folder if config["model_type"] == "rwkv7" or version == "4" else None,
    )


@pytest.mark.parametrize("version", VERSIONS)
def test_a_folder_with_one_checkpoint_stands_for_it(tmp_path, version):
    torch.save(blinkdl(small(version)), tmp_path / "m.pth")
    (tmp_path / "._m.pth").write_bytes(b"macOS leaves these on other file systems")
    (tmp_path / "config.json").write_text("")
    assert_same(reference.load(tmp_path), small(version))


@pytest.mark.parametrize("file", ["config.json", INDEX, "model-00002-of-00002.safetensors"])
def test_a_part_of_a_folder_stands_for_the_whole(tmp_path, file):
    save_folder(tmp_path, as_transformers(blinkdl(small("4"))), shards=2, model_type="rwkv")
    loaded = reference.load(tmp_path / file)
    assert_same(loaded, small("4"))
    assert loaded.folder == tmp_path


@pytest.mark.parametrize("version", ["6", "7"])
def test_a_folder_stays_mapped_and_narrow(tmp_path, version):
    weights = as_fla(blinkdl(small(version, width=256, vocab=8000), torch.bfloat16))
    save_folder(tmp_path, weights, shards=2, model_type=f"rwkv{version}")
    tracemalloc.start()
    model = reference.load(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < sum(path.stat().st_size for path in tmp_path.iterdir()) / 20
    assert {tensor.array.dtype for tensor in model.tensors.values()} == {np.dtype(np.uint16)}


@pytest.mark.parametrize("version", ["6", "7"])
def test_an_engine_runs_transposed_weights(tmp_path, version):
    model = reference.load(save_folder(tmp_path, as_fla(blinkdl(small(version), torch.bfloat16))))
    assert not check_layers(make_context(model)).findings


def transformers_model(**config):
    import transformers

    sizes = {"vocab_size": 131, "hidden_size": 64, "num_hidden_layers": 5, "rescale_every": 0}
    hf_model = transformers.RwkvForCausalLM(transformers.RwkvConfig(**sizes | config)).eval()
    hf_model.load_state_dict(as_transformers(blinkdl(small("4", layers=5))))
    return hf_model


@pytest.mark.slow
@pytest.mark.parametrize(("shard", "tied"), [("1GB", False), ("200KB", False), ("1GB", True)])
def test_what_transformers_saves_gives_its_logits(tmp_path, shard, tied):
    hf_model = transformers_model(tie_word_embeddings=tied)
    hf_model.save_pretrained(tmp_path, max_shard_size=shard)
    assert (tmp_path / INDEX).exists() == (shard == "200KB")
    model = reference.load(tmp_path)
    np.testing.assert_allclose(logits(model), hf_model(torch.tensor([TOKENS])).logits[0].detach(), atol=1e-4)
    assert model.folder == tmp_path


@pytest.mark.slow
def test_weights_that_transformers_saved_rescaled(tmp_path):
    hf_model = transformers_model(rescale_every=2)
    hf_model(torch.tensor([TOKENS]))
    hf_model.save_pretrained(tmp_path / "ran")
    with pytest.warns(UserWarning, match="saved already rescaled"):
        reference.load(tmp_path / "ran")
    hf_model.train()(torch.tensor([TOKENS]))
    hf_model.save_pretrained(tmp_path / "restored")
    assert_same(reference.load(tmp_path / "restored"), small("4", layers=5))


@pytest.mark.parametrize("name", ["rwkv5.0", "rwkv5.2", "rwkv6"])
def test_rescaling_is_detected_from_a_trained_models_own_sizes(tmp_path, checkpoints, name):
    model = reference.load(checkpoints / f"{name}.safetensors")
    weights = blinkdl(model)
    assert_same(
        reference.load(save_folder(tmp_path / "a", as_transformers(weights), head_size_divisor=8)), model
    )
    for layer in range(6, 12):
        for matrix in ("att.output", "ffn.value"):
            weights[f"blocks.{layer}.{matrix}.weight"] /= 2
    with pytest.warns(UserWarning, match="saved already rescaled"):
        reference.load(save_folder(tmp_path / "b", as_transformers(weights), head_size_divisor=8))


@pytest.mark.parametrize(
    ("version", "convert", "config", "eps"),
    [
        ("7", as_fla, {}, 16e-5),
        ("7", dict, {"norm_eps": 1e-5}, 16e-5),
        ("7", dict, {"group_norm_eps": 3e-5}, 3e-5),
        ("6", as_fla, {}, 1e-5),
        ("6", as_transformers, {}, 64e-5),
        ("6", as_transformers, {"head_size_divisor": 4}, 16e-5),
        ("5.2", as_transformers, {"head_size_divisor": 1}, 1e-5),
    ],
)
def test_group_norm_eps_is_the_layouts_own(tmp_path, version, convert, config, eps):
    save_folder(tmp_path, convert(blinkdl(small(version))), **config)
    assert reference.load(tmp_path).group_norm_eps == pytest.approx(eps, rel=1e-12)
    assert reference.load(tmp_path, group_norm_eps=0.5).group_norm_eps == 0.5


def test_an_eps_that_the_config_leaves_open_gives_a_warning(tmp_path):
    save_folder(tmp_path, as_transformers(blinkdl(small("5.2"))), model_type="rwkv5")
    with pytest.warns(UserWarning, match="no head_size_divisor"):
        assert reference.load(tmp_path).group_norm_eps == 64e-5


def test_settings_that_stand_for_tensors(tmp_path):
    weights = blinkdl(small("7", width=128, head=64))
    weights["head.weight"] = weights["emb.weight"].clone()
    weights |= {k: torch.zeros_like(v) for k, v in weights.items() if k.endswith("bias") and "ln_x" not in k}
    torch.save(weights, tmp_path / "m.pth")
    kept = {k: v for k, v in as_fla(weights).items() if k != "lm_head.weight" and v.any()}
    folder = save_folder(tmp_path / "fla", kept, tie_word_embeddings=True, norm_bias=False)
    assert_same(reference.load(folder), reference.load(tmp_path / "m.pth"))
    with pytest.raises(InputError, match=r"lacks head\.weight"):
        reference.load(save_folder(folder, kept, norm_bias=False))


@pytest.mark.parametrize("file", ["", "model.safetensors"])
@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "llama"}, "describes a 'llama' model"),
        ({"norm_eps": 1e-6}, "sets norm_eps to 1e-06"),
        ({"layer_norm_epsilon": 1e-3}, "sets layer_norm_epsilon to 0.001"),
        ({"hidden_act": "gelu"}, "sets hidden_act to 'gelu'"),
        ({"norm_first": False}, "sets norm_first to False"),
        ({"attn": {"layers": [1]}}, "sets attn.*softmax attention"),
        ({"quantization_config": {"load_in_8bit": True}}, "sets quantization_config"),
        ({"expand_k": 0.5}, "sets expand_k to 0.5"),
        ({"hidden_size": 64, "value_dim": [64, 128]}, "sets value_dim"),
        ({"num_hidden_layers": 1}, "sets num_hidden_layers to 1, but the weights have 2"),
        ({"head_dim": 64}, "sets head_dim to 64, but the weights have 16"),
        ({"tie_word_embeddings": True}, "the head and the embedding differ"),
        ({"norm_bias": False}, "sets norm_bias to false, but there is"),
        ({"head_size_divisor": "8"}, "must be a positive number"),
    ],
)
def test_a_setting_is_never_ignored(tmp_path, config, message, file):
    save_folder(tmp_path, as_fla(blinkdl(small("7"))), **config)
    with pytest.raises(InputError, match=message):
        reference.load(tmp_path / file)


def test_another_models_config_does_not_touch_a_plain_checkpoint(tmp_path):
    save_folder(tmp_path, blinkdl(small("7")), model_type="llama")
    assert_same(reference.load(tmp_path / "model.safetensors"), small("7"))


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("model.layers.1.attn.r_proj.bias", [64], r"holds blocks\.1\.att\.receptance\.bias"),
        ("model.layers.1.attn.x_bias", [4, 64], r"lacks blocks\.1\.att\.time_maa_w "),
        ("model.layers.1.attn.x_proj.0.linear.weight", [41, 64], r"time_maa_w1 has shape \(64, 41\)"),
        ("model.layers.1.attn.x_proj.2.weight", [64, 41], "time_maa_w2 has shape"),
    ],
)
def test_odd_tensors_in_another_layout(tmp_path, name, shape, message):
    with pytest.raises(InputError, match=message):
        reference.load(save_folder(tmp_path, as_fla(blinkdl(small("6"))) | {name: torch.ones(shape)}))


FIRST = "model-00001-of-00002.safetensors"
POINTER = "version https://git-lfs.github.com/spec/v1\n"


@pytest.mark.parametrize(
    ("file", "contents", "message"),
    [
        (FIRST, None, f"lacks the shard {FIRST}"),
        (FIRST, POINTER, f"{FIRST} is a Git LFS pointer"),
        (INDEX, None, "no index of shards"),
        (INDEX, "{}", "has no weight_map"),
        (INDEX, json.dumps({"weight_map": {"head.weight": "../m.pth"}}), "not a file beside it"),
        (INDEX, json.dumps({"weight_map": {"head.weight": FIRST}}), "disagree on whether it holds"),
        ("config.json", '{"a": 1,}', "not valid JSON"),
        ("config.json", "[]", "not a JSON object"),
        ("config.json", "<!doctype html>", "config.json is an HTML page"),
        ("adapter_config.json", "{}", "holds a LoRA adapter"),
    ],
)
def test_damaged_folders(tmp_path, file, contents, message):
    save_folder(tmp_path, as_transformers(blinkdl(small("4"))), shards=2, model_type="rwkv")
    (tmp_path / file).unlink() if contents is None else (tmp_path / file).write_text(contents)
    with pytest.raises(InputError, match=message):
        reference.load(tmp_path)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["a.pth", "b.pth"], r"has 2 checkpoints: a\.pth, b\.pth\. Name one"),
        (["q4.gguf", "q8.gguf"], "has 2 checkpoints"),
    ],
)
def test_folders_without_one_model(tmp_path, files, message):
    for file in files:
        (tmp_path / file).touch()
    with pytest.raises(InputError, match=message):
        reference.load(tmp_path)


def test_a_folder_brings_its_tokenizer(tmp_path):
    model = reference.load(save_folder(tmp_path, as_transformers(blinkdl(small("4", vocab=256)))))
    save_tokenizer(tmp_path / "tokenizer.json", 200)
    assert choose_tokenizer(None, model).encode("w7 w9") == [7, 9]
    assert choose_tokenizer(str(tmp_path), model).encode("w7 w9") == [7, 9]
    assert choose_tokenizer("bytes", model).encode("w") == [119]

    save_tokenizer(tmp_path / "tokenizer.json", 300)
    with pytest.warns(UserWarning, match="not used.*has 300 ids, but the model has 256"):
        assert choose_tokenizer(None, model).encode("w") == [119]
    (tmp_path / "tokenizer.json").write_text(POINTER)
    with pytest.warns(UserWarning, match="not used.*Git LFS pointer"):
        assert choose_tokenizer(None, model).encode("w") == [119]
