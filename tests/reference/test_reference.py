import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import CHECKPOINTS, ROOT, TINY, VERSIONS, arrays, small
from hypothesis import given
from strategies import models, split_tokens

import reference


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_published_logits(checkpoints, name):
    published = json.loads((checkpoints / "expected-logits.json").read_text())[f"{name}.safetensors"]
    model = reference.load(checkpoints / f"{name}.safetensors", group_norm_eps=published["group_norm_eps"])
    logits, _ = reference.forward(model, published["tokens"])
    assert logits.dtype == np.float64
    assert logits.shape == (3, 256)
    assert model.version == name.removeprefix("rwkv")
    np.testing.assert_allclose(logits[-1], published["last_logits"], rtol=0, atol=1e-5)


TOKENS = [7, 300, 41, 41, 508, 0, 99, 123, 5, 77, 210, 18]

# The package reads its switches at import and turns TF32 on, so it gets a process of its own.
PACKAGE = f"""
import sys, numpy
from rwkv.model import RWKV
for path in sys.argv[1:]:
    model = RWKV(path, "cpu fp32")
    first, state = model.forward({TOKENS[:8]}, None, full_output=True)
    rows = [first.numpy()]
    for token in {TOKENS[8:]}:
        logits, state = model.forward([token], state)
        rows.append(logits.numpy())
    numpy.save(path + ".npy", numpy.vstack(rows))
"""


@pytest.mark.parametrize("names", [TINY[:-1], TINY[-1:]], ids=["4 to 6", "7"])
def test_the_rwkv_package_agrees(tmp_path, names):
    for name in names:
        weights = {key: torch.from_numpy(value) for key, value in arrays(reference.load(name)).items()}
        torch.save(weights, tmp_path / f"{name}.pth")
    switches = {"RWKV_JIT_ON": "0", "RWKV_CUDA_ON": "0", "RWKV_V7_ON": str(int("rwkv7-tiny" in names))}
    subprocess.run(
        [sys.executable, "-c", PACKAGE, *names], cwd=tmp_path, env=os.environ | switches, check=True
    )
    for name in names:
        expected, _ = reference.forward(reference.load(name), TOKENS)
        np.testing.assert_allclose(
            np.load(tmp_path / f"{name}.npy"), expected, rtol=0, atol=5e-5, err_msg=name
        )


def test_transformers_agrees():
    from transformers import RwkvConfig, RwkvForCausalLM

    model = reference.load("rwkv4-tiny")
    config = RwkvConfig(vocab_size=509, hidden_size=96, num_hidden_layers=8, rescale_every=0)
    hf_model = RwkvForCausalLM(config).eval()
    renames = {"emb.": "embeddings.", "ln0": "pre_ln", ".att.": ".attention.", ".ffn.": ".feed_forward."}
    renames |= {"mix_k": "mix_key", "mix_v": "mix_value", "mix_r": "mix_receptance"}
    weights = {}
    for name, values in arrays(model).items():
        for old, new in renames.items():
            name = name.replace(old, new)
        tensor = torch.from_numpy(values.reshape(1, 1, -1) if "time_mix" in name else values)
        weights[name if name == "head.weight" else f"rwkv.{name}"] = tensor
    hf_model.load_state_dict(weights)
    with torch.no_grad():
        logits = hf_model(torch.tensor([TOKENS])).logits[0]
    np.testing.assert_allclose(logits, reference.forward(model, TOKENS)[0], rtol=0, atol=5e-5)


@given(models(), split_tokens())
def test_any_split_gives_the_same_logits_and_state(model, chunks):
    chunks = [[token % model.vocab for token in chunk] for chunk in chunks]
    whole, final = reference.forward(model, [token for chunk in chunks for token in chunk])
    parts, state = [], None
    for chunk in chunks:
        logits, state = reference.forward(model, chunk, state=state)
        parts.append(logits)
    assert np.isfinite(whole).all()
    np.testing.assert_allclose(np.concatenate(parts), whole, rtol=1e-9, atol=1e-9)
    for got, expected in zip(state, final, strict=True):
        for pair in zip(got, expected, strict=True):
            np.testing.assert_allclose(*pair, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("version", VERSIONS)
def test_a_state_can_be_used_twice(version):
    model = small(version)
    _, state = reference.forward(model, [1, 2])
    first, _ = reference.forward(model, np.array([3, 4]), state)
    np.testing.assert_array_equal(reference.forward(model, [3, 4], state)[0], first)
    assert not np.allclose(reference.forward(model, [3, 4])[0], first)


@pytest.mark.parametrize(
    ("tokens", "message"),
    [([], "no tokens"), ([-1], "Token -1"), ([131], "0 to 130"), ([1.5], "integer"), ("hi", "Encode text")],
)
def test_bad_tokens(tokens, message):
    with pytest.raises(reference.InputError, match=message):
        reference.forward(small("4"), tokens)


def test_another_models_state_is_refused():
    _, state = reference.forward(small("4"), [1])
    with pytest.raises(reference.InputError, match="does not fit"):
        reference.forward(small("7"), [1], state)


def test_the_reference_runs_without_torch_or_the_harness():
    script = (
        "import sys, reference; reference.forward(reference.load('rwkv7-tiny'), [1]); print(*sys.modules)"
    )
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert not {"torch", "harness"} & set(loaded.stdout.split())


def test_the_example_runs():
    done = subprocess.run(
        [sys.executable, ROOT / "examples" / "next_token.py"], capture_output=True, text=True
    )
    logits, _ = reference.forward(reference.load("rwkv7-tiny"), [34, 105, 110])
    assert int(done.stdout.split()[0]) == logits[-1].argmax()
