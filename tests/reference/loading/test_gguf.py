import json
import subprocess
import sys

import gguf
import numpy as np
import pytest
from gguf_models import quantised, write_transformer
from helpers import small

import reference
from harness.workloads import GgufSource, load_model
from reference import InputError, fingerprint
from reference.loading import dequantise, read_gguf, write_gguf

TOKENS = [5, 1, 99, 17]


def written(tmp_path, version="7", dtype="fp32", **shape):
    model = small(version, **shape)
    write_gguf(model, tmp_path / "m.gguf", dtype)
    return model, tmp_path / "m.gguf"


def rewritten(source, target, tensors=lambda tensors: tensors, settings=(), **options):
    """Copies an fp32 file through the gguf package, as llama.cpp's own tools write it."""
    file = read_gguf(source)
    writer = gguf.GGUFWriter(target, file.architecture, **options)
    own = {key: value for key, value in file.metadata.items() if key.startswith(file.architecture)}
    for key, value in (own | dict(settings)).items():
        {float: writer.add_float32, int: writer.add_uint32, str: writer.add_string}[type(value)](key, value)
    for name, values in tensors({name: x.read().copy() for name, x in file.tensors.items()}).items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


@pytest.mark.parametrize("type_name", ["F16", "Q5_0", "Q4_K"])
def test_a_large_tensor_is_dequantised_as_a_whole_one(type_name):
    raw = quantised(np.random.default_rng(0), type_name, (700, 768), 0.01).view(np.uint8)
    expected = gguf.dequantize(raw, gguf.GGMLQuantizationType[type_name])
    np.testing.assert_array_equal(dequantise(raw, type_name), expected)
    np.testing.assert_array_equal(dequantise(raw[::2], type_name), expected[::2])


@pytest.mark.parametrize("version", ["6", "7"])
@pytest.mark.parametrize("layers", [1, 3])
def test_fp32_keeps_every_weight(tmp_path, version, layers):
    model, path = written(tmp_path, version, layers=layers)
    assert fingerprint(reference.load(path)) == fingerprint(model)
    assert reference.load(tmp_path).version == version


@pytest.mark.parametrize(("dtype", "error"), [("fp16", 1e-3), ("bf16", 1e-2), ("q8_0", 1e-2), ("q4_0", 0.2)])
def test_other_types_round_only_the_large_matrices(tmp_path, dtype, error):
    model, path = written(tmp_path, dtype=dtype)
    loaded = reference.load(path).tensors
    head, original = loaded["head.weight"].read(), model.tensors["head.weight"].read()
    assert 0 < np.abs(head - original).max() < error * np.abs(original).max()
    assert np.array_equal(loaded["blocks.1.att.w1"].read(), model.tensors["blocks.1.att.w1"].read())


def test_rows_that_are_not_whole_blocks_stay_in_fp16(tmp_path):
    tensors = read_gguf(written(tmp_path, dtype="q4_0", ffn=72)[1]).tensors
    assert [tensors[f"blk.0.channel_mix_{name}.weight"].type for name in ("key", "value")] == ["Q4_0", "F16"]


@pytest.mark.parametrize("name", ["rwkv6", "rwkv7"])
def test_trained_models_give_their_published_logits(checkpoints, tmp_path, name):
    expected = json.loads((checkpoints / "expected-logits.json").read_text())[f"{name}.safetensors"]
    write_gguf(reference.load(checkpoints / name), tmp_path / "m.gguf", "fp32")
    logits, _ = reference.forward(reference.load(tmp_path / "m.gguf"), expected["tokens"])
    assert np.abs(logits[-1] - expected["last_logits"]).max() < 1e-5


def test_an_older_rwkv6_file_with_rescaled_weights_and_unstacked_vectors(tmp_path):
    def as_converted(tensors):
        for layer in range(3):
            for name in ("time_mix_output", "channel_mix_value"):
                tensors[f"blk.{layer}.{name}.weight"] /= 2 ** (layer // 2)
            rows = tensors.pop(f"blk.{layer}.time_mix_lerp_fused.weight")
            tensors |= {
                f"blk.{layer}.time_mix_lerp_{x}.weight": row for x, row in zip("wkvrg", rows, strict=True)
            }
        return tensors

    model, path = written(tmp_path, "6", layers=3)
    old = rewritten(path, tmp_path / "old.gguf", as_converted, {"rwkv6.rescale_every_n_layers": 2})
    assert fingerprint(reference.load(old)) == fingerprint(model)


def test_a_split_model_opens_from_any_part(tmp_path):
    model, path = written(tmp_path)
    rewritten(path, tmp_path / "split.gguf", split_max_tensors=30)
    first, second, *_ = sorted(tmp_path.glob("split-*"))
    assert fingerprint(reference.load(second)) == fingerprint(model)
    second.unlink()
    with pytest.raises(InputError, match=f"{second.name} is missing"):
        reference.load(first)
    with pytest.raises(InputError, match="their original names"):
        reference.load(first.rename(tmp_path / "renamed.gguf"))


@pytest.mark.parametrize("length", [4, 10, 30, 500, 5000, -1000])
def test_a_cut_off_file(tmp_path, length):
    _, path = written(tmp_path)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(InputError, match=r"cut off or damaged.*Download"):
        reference.load(path)


def test_a_big_endian_file_is_named_and_the_advice_works(tmp_path):
    _, path = written(tmp_path, layers=1, width=32)
    big = rewritten(path, tmp_path / "big.gguf", endianess=gguf.GGUFEndian.BIG)
    with pytest.raises(InputError, match=r"is a big-endian GGUF file.*gguf-convert-endian FILE little"):
        reference.load(big)
    convert = [sys.executable, "-m", "gguf.scripts.gguf_convert_endian", big, "little"]
    subprocess.run(convert, input=b"YES\n", capture_output=True, check=True)
    assert fingerprint(reference.load(big)) == fingerprint(reference.load(path))


def test_a_damaged_header_is_refused_or_harmless(tmp_path):
    _, path = written(tmp_path, layers=1, width=32)
    whole, rng, refused = path.read_bytes(), np.random.default_rng(0), 0
    for place in rng.integers(4, 2500, 150):
        damaged = tmp_path / f"{place}.gguf"
        damaged.write_bytes(whole[:place] + bytes([whole[place] ^ 0x85]) + whole[place + 1 :])
        try:
            load_model(GgufSource(damaged), 0)
        except InputError:
            refused += 1
    assert refused > 50


@pytest.mark.parametrize("key", ["rwkv7.expert_count", "split.count", "rwkv7.attention.layer_norm_epsilon"])
def test_metadata_of_the_wrong_type_is_left_for_llama_cpp_to_refuse(tmp_path, key):
    path = rewritten(written(tmp_path)[1], tmp_path / "odd.gguf", settings={key: "two"})
    assert load_model(GgufSource(path), 0).layers == 2


def test_what_is_not_rwkv(tmp_path):
    with pytest.raises(InputError, match=r"architecture llama.*crosscheck run --model"):
        reference.load(write_transformer(tmp_path / "llama.gguf"))
    with pytest.raises(InputError, match="LoRA adapter"):
        reference.load(
            rewritten(written(tmp_path)[1], tmp_path / "a.gguf", settings={"general.type": "adapter"})
        )
