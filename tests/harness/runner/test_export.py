import numpy as np
import pytest
from helpers import TINY, crosscheck
from safetensors.numpy import load_file

import reference
from harness.core import RunOptions
from harness.runner import export_model
from reference import InputError, fingerprint
from reference.loading import read_gguf


def export(path, model, **options):
    return export_model(str(path), RunOptions(model=(model,), **options))[0]


@pytest.mark.parametrize("preset", TINY)
def test_safetensors_holds_the_presets_weights(tmp_path, preset):
    path = export(tmp_path / "m.safetensors", preset, seed=3)
    assert fingerprint(reference.load(path)) == fingerprint(reference.load(preset, seed=3))


def test_another_library_reads_it_in_the_dtype_asked_for(tmp_path):
    head = load_file(export(tmp_path / "m.safetensors", "rwkv7-text", dtype=("half",)))["head.weight"]
    assert np.array_equal(head, reference.load("rwkv7-text").tensors["head.weight"].read().astype(np.float16))


def test_the_command_writes_gguf_with_a_vocabulary(tmp_path):
    done = crosscheck("export", "--model", "rwkv7-text", "--dtype", "Q8_0", "--out", "m.gguf", cwd=tmp_path)
    assert (done.returncode, [path.name for path in tmp_path.iterdir()]) == (0, ["m.gguf"])
    file = read_gguf(tmp_path / "m.gguf")
    assert (file.tensors["output.weight"].type, file.metadata["tokenizer.ggml.tokens"][10]) == ("Q8_0", "\\n")


@pytest.mark.parametrize(
    ("name", "model", "dtype", "message"),
    [
        ("m.bin", "rwkv7-tiny", "fp32", "End it in .safetensors or .gguf"),
        ("m.safetensors", "rwkv7-tiny", "q4_0", "It takes: fp32, fp16, bf16"),
        ("m.gguf", "rwkv4-tiny", "fp32", "not RWKV-4. Export rwkv4-tiny as .safetensors"),
        ("nowhere/m.gguf", "rwkv7-tiny", "fp32", "cannot be written: No such file"),
        ("nowhere/m.safetensors", "rwkv7-tiny", "fp32", "cannot be written: No such file"),
    ],
)
def test_bad_input_leaves_no_file(tmp_path, name, model, dtype, message):
    with pytest.raises(InputError, match=message):
        export(tmp_path / name, model, dtype=(dtype,))
    assert not list(tmp_path.iterdir())


def test_it_replaces_no_file(tmp_path):
    (path := tmp_path / "m.gguf").write_text("mine")
    with pytest.raises(InputError, match="exists"):
        export(path, "rwkv7-tiny")
    assert path.read_text() == "mine"
