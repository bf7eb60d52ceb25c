"""Reading MLX conversions in NumPy, against MLX's own dequantiser."""

import json

import numpy as np
import pytest

from reference import InputError, Stored
from reference.loading import MlxQuantised, dequantise_mlx, is_mlx_folder, read_mlx

mx = pytest.importorskip("mlx.core")

AFFINE = [(group, bits, "affine") for bits in (2, 3, 4, 5, 6, 8) for group in (32, 128)]
FLOATS = [(32, 4, "mxfp4"), (32, 8, "mxfp8"), (16, 4, "nvfp4")]


def weights(*shape, dtype=mx.float32):
    rng = np.random.default_rng(0)
    return mx.array(rng.normal(size=shape) * 10 ** rng.uniform(-3, 1, (*shape[:-1], 1))).astype(dtype)


def named(module, parts):
    return {f"{module}.{name}": x for name, x in zip(("weight", "scales", "biases"), parts, strict=False)}


def saved(folder, arrays, quantization=None, name="model.safetensors"):
    mx.save_safetensors(str(folder / name), arrays, {"format": "mlx"})
    (folder / "config.json").write_text(json.dumps({"quantization": quantization} if quantization else {}))
    return folder


def by_mlx(parts, group, bits, mode="affine", **options):
    wide = [x.astype(mx.float32) if mx.issubdtype(x.dtype, mx.floating) else x for x in parts]
    return np.array(mx.dequantize(*wide, group_size=group, bits=bits, mode=mode, dtype=mx.float32, **options))


def assert_same(got, expected):
    """MLX rounds the product and then the sum."""
    assert got.shape == expected.shape
    assert (np.abs(got - expected) <= 2**-22 * np.abs(expected).max(-1, keepdims=True)).all()


@pytest.mark.parametrize("shape", [(7, 256), (3, 5, 128)])
@pytest.mark.parametrize(("group", "bits", "mode"), AFFINE + FLOATS)
def test_every_format_gives_the_values_of_mlx(tmp_path, shape, group, bits, mode):
    parts = mx.quantize(weights(*shape, dtype=mx.bfloat16), group, bits, mode)
    settings = {"group_size": group, "bits": bits, "mode": mode}
    [(name, tensor)] = read_mlx(saved(tmp_path, named("a.b", parts), settings)).items()
    assert (name, tensor.group_size, tensor.bits, tensor.mode) == ("a.b.weight", group, bits, mode)
    assert (tensor.shape, tensor.nbytes) == (shape, sum(x.nbytes for x in parts))
    assert_same(tensor.read(), by_mlx(parts, group, bits, mode))
    assert np.array_equal(tensor.rows(1, 3), tensor.read()[1:3])


def test_plain_arrays_are_dequantised():
    parts = mx.quantize(weights(4, 64, dtype=mx.float16), 32, 3)
    assert_same(dequantise_mlx(*map(np.array, parts), 32, 3, "affine"), by_mlx(parts, 32, 3))


def test_each_expert_has_its_own_global_scale(tmp_path):
    experts = weights(3, 4, 32)
    peaks = mx.abs(experts).max((1, 2))
    parts = [mx.quantize(x, mode="nvfp4", global_scale=peak) for x, peak in zip(experts, peaks, strict=True)]
    arrays = named("e", map(mx.stack, zip(*parts, strict=True))) | {"e.global_scale": peaks}
    tensor = read_mlx(saved(tmp_path, arrays, {"group_size": 16, "bits": 4, "mode": "nvfp4"}))["e.weight"]
    assert_same(tensor.rows(2, 3)[0], by_mlx(parts[2], 16, 4, "nvfp4", global_scale=peaks[2]))


def test_a_layers_own_settings_replace_the_models(tmp_path):
    """All three have 256 bits in a group, or would have with the model's group size."""
    formats = {"usual": (32, 8), "own": (128, 2), "only_bits": (64, 4)}
    parts = {module: mx.quantize(weights(2, 128), *sizes) for module, sizes in formats.items()}
    arrays = {name: x for module in parts for name, x in named(module, parts[module]).items()}
    settings = {"group_size": 32, "bits": 8, "own": {"group_size": 128, "bits": 2}, "only_bits": {"bits": 4}}
    tensors = read_mlx(saved(tmp_path, arrays | {"norm.weight": mx.ones(3, mx.bfloat16)}, settings))
    for module, sizes in formats.items():
        assert isinstance(tensors[f"{module}.weight"], MlxQuantised)
        assert_same(tensors[f"{module}.weight"].read(), by_mlx(parts[module], *sizes))
    assert isinstance(tensors["norm.weight"], Stored)
    assert tensors["norm.weight"].read().tolist() == [1, 1, 1]


def test_a_conversion_is_known_by_its_config_or_its_metadata(tmp_path):
    assert not is_mlx_folder(tmp_path)
    assert is_mlx_folder(saved(tmp_path, {"a": mx.ones(2)}))
    mx.save_safetensors(str(tmp_path / "model.safetensors"), {"a": mx.ones(2)}, {"format": "pt"})
    assert not is_mlx_folder(tmp_path)
    (tmp_path / "config.json").write_text('{"quantization": {"bits": 4}}')
    assert is_mlx_folder(tmp_path)


@pytest.mark.parametrize(
    ("kept", "settings", "message"),
    [
        (3, None, "does not say how"),
        (2, {"group_size": 64, "bits": 4}, "do not fit"),
        (1, {"group_size": 64, "bits": 4}, "do not fit"),
        (3, {"group_size": 48, "bits": 4}, "do not fit"),
        (3, {"group_size": 64, "bits": 4, "a": {"bits": 8}}, "do not fit"),
    ],
)
def test_arrays_that_contradict_the_config_are_refused(tmp_path, kept, settings, message):
    with pytest.raises(InputError, match=message):
        read_mlx(saved(tmp_path, named("a", mx.quantize(weights(2, 64))[:kept]), settings))


def test_missing_and_leftover_files_are_refused(tmp_path):
    with pytest.raises(InputError, match="has no model"):
        read_mlx(tmp_path)
    saved(tmp_path, {"a": mx.ones(2)}, name="model-1.safetensors")
    index = {"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(InputError, match="lacks the shard model-2"):
        read_mlx(tmp_path)
    with pytest.raises(InputError, match="holds a in two files"):
        read_mlx(saved(tmp_path, {"a": mx.ones(2)}))
