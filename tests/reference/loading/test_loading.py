import gzip
import os
import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from helpers import VERSIONS, arrays, small
from safetensors.torch import save_file

import reference
from reference import InputError
from reference.loading.torch_import import import_torch
from reference.model import fingerprint


def tensors(version="4", **shape):
    return {name: torch.from_numpy(values) for name, values in arrays(small(version, **shape)).items()}


def write(weights, path):
    torch.save(weights, path) if path.suffix == ".pth" else save_file(weights, path)
    return path


@pytest.mark.parametrize("suffix", [".pth", ".safetensors"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_storage_does_not_change_the_model(tmp_path, suffix, dtype):
    narrow = {name: tensor.to(dtype) for name, tensor in tensors("7").items()}
    stored = reference.load(write(narrow, tmp_path / f"a model{suffix}"))
    widened = reference.load(write({k: v.float() for k, v in narrow.items()}, tmp_path / "wide.safetensors"))
    np.testing.assert_array_equal(reference.forward(stored, [1, 2])[0], reference.forward(widened, [1, 2])[0])
    assert fingerprint(stored) == fingerprint(widened)


@pytest.mark.parametrize("version", VERSIONS)
def test_version_comes_from_the_tensors_in_any_order(tmp_path, version):
    backwards = dict(reversed(tensors(version).items()))
    assert reference.load(write(backwards, tmp_path / "m.pth")).version == version


def test_suffix_may_be_left_off(tmp_path):
    write(tensors(), tmp_path / "RWKV-4-0.1B.pth")
    assert reference.load(str(tmp_path / "RWKV-4-0.1B")).layers == 2


def test_legacy_pth_with_views_and_parameters(tmp_path):
    weights = tensors()
    weights["head.weight"] = torch.nn.Parameter(weights["head.weight"].t().contiguous().t())
    torch.save(weights, tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    assert fingerprint(reference.load(tmp_path / "old.pth")) == fingerprint(small("4"))


def test_only_the_weights_in_use_are_widened(tmp_path):
    path = write(
        {k: v.bfloat16() for k, v in tensors(width=512, vocab=20000).items()}, tmp_path / "m.safetensors"
    )
    tracemalloc.start()
    reference.forward(reference.load(path), [1, 2])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 3


@pytest.mark.parametrize("suffix", [".pth", ".safetensors"])
@pytest.mark.parametrize("share", [0.001, 0.5, 0.999])
def test_cut_off(tmp_path, suffix, share):
    path = write(tensors(), tmp_path / f"m{suffix}")
    os.truncate(path, int(path.stat().st_size * share))
    with pytest.raises(InputError, match=r"cut off.*Download"):
        reference.load(path)


class Hostile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("dump", [torch.save, lambda what, path: path.write_bytes(pickle.dumps(what, 2))])
def test_a_pickle_that_holds_code_is_not_run(tmp_path, dump):
    dump({"emb.weight": Hostile(tmp_path / "ran")}, tmp_path / "m.pth")
    with pytest.raises(InputError, match=r"holds code \(\w+\.mkdir\).*not run") as refusal:
        reference.load(tmp_path / "m.pth")
    assert not (tmp_path / "ran").exists()
    assert "weights_only" not in str(refusal.value)


DEEP_EMBED = {"blocks.0.ffn.s_emb.weight": torch.ones(131, 16), "blocks.0.ffn.s1": torch.ones(64, 4)}
DEA = {"blocks.0.qkv.qq.weight": torch.ones(8, 64), "blocks.0.qkv.k1": torch.ones(64, 4)}
LORA = {"blocks.0.att.key.lora_A": torch.ones(2, 64), "blocks.0.att.key.lora_B": torch.ones(64, 2)}


def without(*names):
    return lambda weights: {key: value for key, value in weights.items() if not key.startswith(names)}


def replacing(name, value):
    return lambda weights: weights | {name: value}


@pytest.mark.parametrize(
    ("version", "edit", "message"),
    [
        ("4", lambda _: {"conv1.weight": torch.ones(2)}, "not an RWKV checkpoint.*conv1.weight"),
        ("4", lambda _: [torch.ones(2)], "holds a list"),
        ("4", lambda weights: weights | {"more": dict(weights)}, "'more' is not a plain tensor"),
        ("4", without("blocks.1.att.key"), "lacks blocks.1.att.key.weight"),
        ("4", without("blocks.0."), "lacks blocks.0.ln0.weight and"),
        ("7", without("blocks.0.att.r_k", "blocks.1.att.r_k"), "RWKV-7 but lacks blocks.0.att.r_k"),
        ("4", replacing("emb.weight", torch.ones(131, 63)), r"emb.weight has shape \(131, 63\).*\(131, 64\)"),
        ("6", replacing("blocks.1.att.time_maa_w2", torch.ones(4, 8, 64)), r"w2 has shape.*\(5, 8, 64\)"),
        ("4", replacing("ln_out.bias", torch.tensor(1.0)), r"ln_out.bias has shape \(\)"),
        ("4", replacing("head.weight", torch.ones(131, 64, dtype=torch.uint8)), "head.weight is torch.uint8"),
        ("6", replacing("blocks.0.att.time_state", torch.ones(4, 16, 16)), "lacks blocks.1.att.time_state"),
        (
            "4",
            replacing("blocks.0.att.time_state", torch.ones(4, 16, 16)),
            "time_state, which RWKV-4 does not",
        ),
        ("4", replacing("head_q.weight", torch.ones(4, 64)), "holds head_q.weight.*could change the result"),
        ("4", lambda weights: {"a": weights, "b": dict(weights)}, "several sets of weights: a, b"),
        ("4", lambda weights: weights | {f"m.{k}": v for k, v in weights.items()}, "holds m.emb.weight and"),
        ("4", lambda w: {f"m.{k}": v for k, v in w.items()} | w, "both m.emb.weight and emb.weight"),
        ("4", lambda weights: {"model": weights, "extra": LORA}, "LoRA adapter"),
        (
            "4",
            lambda weights: weights | {"_strategy": "cuda fp16i8"},
            "converted for the strategy 'cuda fp16i8'",
        ),
    ],
)
def test_bad_contents(tmp_path, version, edit, message):
    with pytest.raises(InputError, match=message):
        reference.load(write(edit(tensors(version)), tmp_path / "m.pth"))


@pytest.mark.parametrize("suffix", [".pth", ".safetensors"])
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda _: LORA, "lora_A, from a LoRA adapter.*Merge it"),
        (lambda weights: weights | LORA, "a LoRA adapter"),
        (lambda _: {"base_model.model.rwkv.blocks.0.attention.key.lora_A.weight": torch.ones(2)}, "a LoRA"),
        (lambda _: {"blocks.0.att.time_state": torch.ones(4, 16, 16)}, "is a state file.*merge"),
        (lambda _: {"blocks.0.att.key.lora.0": torch.ones(2, 64)}, "a LoRA adapter"),
        (lambda weights: weights | DEEP_EMBED, "is RWKV-7a.*crosscheck watch.*RWKV_DE_VERSION=1"),
        (lambda weights: weights | DEEP_EMBED | DEA, "is RWKV-7b.*qq.weight.*crosscheck watch"),
        (
            lambda _: {"head.weight": torch.ones(2, dtype=torch.uint8), "head.weight_mx": torch.ones(2)},
            "a strategy",
        ),
        (
            lambda _: {"head.weight": torch.ones(2, dtype=torch.int8), "head.SCB": torch.ones(2)},
            "is quantised",
        ),
        (
            lambda weights: {k.replace("time_maa", "time_mix"): v for k, v in weights.items()},
            "partly.*web-rwkv",
        ),
    ],
)
def test_what_is_not_a_whole_model_is_named(tmp_path, suffix, edit, message):
    with pytest.raises(InputError, match=message):
        reference.load(write(edit(tensors("6")), tmp_path / f"m{suffix}"))


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["cpu fp32", "cpu fp32i8"])
def test_a_file_that_the_rwkv_package_converted(tmp_path, strategy):
    script = "import sys, rwkv.model as m; m.RWKV('m.pth', sys.argv[1], convert_and_save_and_exit='out.pth')"
    write(tensors(), tmp_path / "m.pth")
    subprocess.run([sys.executable, "-c", script, strategy], cwd=tmp_path, check=True, capture_output=True)
    with pytest.raises(InputError, match=f"already converted for the strategy '{strategy}'"):
        reference.load(tmp_path / "out.pth")


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "is empty"),
        (b"some notes", "not a checkpoint"),
        (
            b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 338\n",
            "LFS pointer.*git lfs pull",
        ),
        (b"<html>no</html>", "an HTML page"),
        (b"\xef\xbb\xbf\r\n<!DOCTYPE html>", "an HTML page"),
        (b"Entry not found", "a server's error"),
        (b'{"error":"Invalid credentials"}', "a server's error"),
        (b'<?xml version="1.0"?><Error><Code>AccessDenied', "a server's error"),
        (b"GGUF\x03\0\0\0{\0\0\0", "cut off or damaged"),
        ((0x67676D66).to_bytes(4, "little") + b"e\0\0\0", "rwkv.cpp"),
        (gzip.compress(b"weights", mtime=0), "compressed archive"),
        (bytes(100), "unfinished download"),
    ],
)
def test_other_files(tmp_path, contents, message):
    (tmp_path / "m.pth").write_bytes(contents)
    with pytest.raises(InputError, match=message):
        reference.load(tmp_path / "m.pth")


def test_missing_sources(tmp_path):
    with pytest.raises(InputError, match="Did you mean rwkv4-169m"):
        reference.load("rwkv4-196m")
    with pytest.raises(InputError, match="is a folder"):
        reference.load(tmp_path)


def test_nan_in_a_checkpoint_is_not_blamed_on_a_backend(tmp_path):
    weights = tensors()
    weights["blocks.1.ffn.key.weight"][5, 5] = torch.nan
    with pytest.raises(InputError, match=r"blocks\.1\.ffn\.key\.weight holds NaN"):
        fingerprint(reference.load(write(weights, tmp_path / "m.pth")))


def test_a_torch_that_cannot_use_this_numpy_is_diagnosed(monkeypatch):
    def broken(_):
        raise RuntimeError("Numpy is not available")

    monkeypatch.setattr(torch, "from_numpy", broken)
    monkeypatch.setattr(np, "__version__", "2.1.0")
    with pytest.raises(InputError, match=r"cannot work with NumPy 2\.1\.0.*pip install 'numpy<2'"):
        import_torch()


def test_torch_versions(monkeypatch, tmp_path):
    path = write(tensors(), tmp_path / "m.pth")
    monkeypatch.setattr(torch, "__version__", "2.0.0a0+git1234")
    with pytest.warns(UserWarning, match="hostile"):
        reference.load(path)
    monkeypatch.setattr(torch, "__version__", "1.13.1")
    with pytest.raises(InputError, match=r"needs torch>=2\.0"):
        import_torch()
