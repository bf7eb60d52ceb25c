import numpy as np
import pytest
from helpers import TINY, VERSIONS, arrays, from_arrays, small

import reference
from reference.model import fingerprint

TOKENS = list(range(3, 99, 4))


@pytest.mark.parametrize(
    ("name", "layers", "width", "vocab", "billions"),
    [
        ("rwkv4-169m", 12, 768, 50277, 0.169),
        ("rwkv4-430m", 24, 1024, 50277, 0.430),
        ("rwkv4-1b5", 24, 2048, 50277, 1.515),
        ("rwkv4-3b", 32, 2560, 50277, 2.985),
        ("rwkv4-7b", 32, 4096, 50277, 7.393),
        ("rwkv4-14b", 40, 5120, 50277, 14.149),
        ("rwkv7-0.1b", 12, 768, 65536, 0.191),
        ("rwkv7-1.5b", 24, 2048, 65536, 1.527),
    ],
)
def test_public_shapes(name, layers, width, vocab, billions):
    model = reference.load(name)
    assert (model.layers, model.width, model.vocab) == (layers, width, vocab)
    assert round(sum(tensor.size for tensor in model.tensors.values()) / 1e9, 3) == billions


def test_weights_depend_on_the_seed_alone():
    assert fingerprint(reference.load("rwkv7-tiny")) == "15a8f8cf20f6cce1"
    assert fingerprint(reference.load("RWKV7-Tiny", seed=1)) != "15a8f8cf20f6cce1"


def test_rows_are_the_same_however_they_are_read():
    tensor = reference.load("rwkv4-169m").tensors["blocks.3.ffn.key.weight"]
    np.testing.assert_array_equal(np.concatenate(list(tensor.tiles())), tensor.read())
    np.testing.assert_array_equal(tensor.rows(1001, 1003), tensor.read()[1001:1003])


@pytest.mark.parametrize("version", VERSIONS)
def test_every_tensor_moves_the_logits(version):
    weights = arrays(small(version))
    exact, _ = reference.forward(from_arrays(weights), TOKENS)
    for name, values in weights.items():
        moved, _ = reference.forward(from_arrays(weights | {name: np.roll(values, 1)}), TOKENS)
        assert np.abs(moved - exact).max() > 1e-3, name


@pytest.mark.parametrize("name", TINY)
def test_well_conditioned_and_peaked(name):
    weights = arrays(reference.load(name))
    exact, _ = reference.forward(from_arrays(weights), TOKENS)
    embedding = weights["emb.weight"]
    nudged = embedding * (1 + 1e-4 * np.random.default_rng(0).standard_normal(embedding.shape, np.float32))
    moved, _ = reference.forward(from_arrays(weights | {"emb.weight": nudged}), TOKENS)
    assert np.linalg.norm(moved - exact) / np.linalg.norm(exact) < 5e-4
    top = 1 / np.exp(exact - exact.max(1, keepdims=True)).sum(1)
    assert 0.15 < np.median(top) < 0.9


def test_traits_that_strain_a_backend():
    weights = arrays(reference.load("rwkv4-tiny"))
    horizons = 1 / np.exp(weights["blocks.0.att.time_decay"])
    assert horizons.min() < 1
    assert horizons.max() > 1000
    gains = weights["blocks.0.ln0.weight"]
    assert 1 <= (gains > 3 * np.median(gains)).sum() <= 3
    assert len(weights["head.weight"]) % 2 == 1
