"""The settings in a `config.json` that change a model's result. Each is applied, or refused by name."""

import math
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from reference.errors import InputError
from reference.loading.folders import read_json
from reference.loading.layouts import FLA
from reference.model import Model
from reference.ops import LAYER_NORM_EPS
from reference.shapes import RESIDUAL_WRITERS
from reference.tensors import Stored, Tensor

_MODEL_TYPES = ("rwkv", "rwkv4", "rwkv5", "rwkv6", "rwkv7")

_EPS_KEYS = ("layer_norm_epsilon", "layer_norm_eps", "norm_eps")
_FIXED: dict[str, tuple[object, str]] = {
    **dict.fromkeys(_EPS_KEYS, (LAYER_NORM_EPS, "a LayerNorm eps of 1e-5")),
    "hidden_act": ("sqrelu", "a squared ReLU in the channel mix"),
    "norm_first": (True, "a LayerNorm after the embedding"),
    "embedding_layer_norm_fused": (False, "a LayerNorm that is not folded into the embedding"),
    "attn": (None, "no softmax attention layers"),
    "quantization_config": (None, "weights that are not quantised, or that MLX quantised"),
    "quantize_activations": (False, "activations that are not quantised"),
}
"""The only value of each setting that the reference and the engines support, and what it means."""

_HALVED = (0.35, 0.7)
"""Within a factor of √2 of a half, and so nearer to a half than to no change."""
_MATCHING = "Give the config that was saved with these weights."


@dataclass(frozen=True)
class Config:
    path: Path | None
    settings: Mapping[str, Any]

    def number(self, key: str) -> float | None:
        value = self.settings.get(key)
        if value is not None and (type(value) not in (int, float) or not 0 < value < math.inf):
            raise InputError(f"{self.path} sets {key} to {value!r}. It must be a positive number.")
        return value


NO_CONFIG = Config(None, {})


def is_rwkv(config: Path) -> bool:
    return (read_json(config).get("model_type") or "rwkv") in _MODEL_TYPES


def read_config(path: Path) -> Config:
    """Makes every check that needs no weights, so that an unsupported model is not downloaded first."""
    settings = read_json(path)
    if not is_rwkv(path):
        raise InputError(
            f"{path} describes a {settings['model_type']!r} model, and this needs RWKV-4 to 7. Check another "
            "language model with `crosscheck run --model`, or any script with `crosscheck watch`."
        )
    fixed = dict(_FIXED)
    if isinstance(settings.get("quantization"), dict):  # MLX writes both keys.
        del fixed["quantization_config"]
    if "expand_k" in settings:
        fixed["expand_k"] = (settings.get("expand_v", 1), "keys as wide as values")
    if isinstance(widths := settings.get("value_dim"), int | list) and "hidden_size" in settings:
        width = settings["hidden_size"]
        same = [width] * len(widths) if isinstance(widths, list) else width
        fixed["value_dim"] = (same, "values as wide as keys")
    for key, (wanted, meaning) in fixed.items():
        if settings.get(key) not in (None, wanted):
            shown = "" if isinstance(settings[key], dict | list) else f" to {settings[key]!r}"
            raise InputError(
                f"{path} sets {key}{shown}, which changes the result. Crosscheck computes only RWKV with "
                f"{meaning}. Give such a model, or check this one's script with `crosscheck watch`."
            )
    return Config(path, settings)


def completed(config: Config, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Adds the tensors that a setting implies: a tied head, and zero biases."""
    whole, path = dict(tensors), config.path
    embedding = tensors.get("emb.weight") if config.settings.get("tie_word_embeddings") else None
    if embedding and not _equal(whole.setdefault("head.weight", embedding), embedding):
        raise InputError(
            f"{path} sets tie_word_embeddings, but the head and the embedding differ, and releases "
            "of transformers disagree on which to use. Set it to false, or remove the head."
        )
    if config.settings.get("norm_bias") is False:
        for key, scale in tensors.items():
            if norm := re.fullmatch(r"(blocks\.\d+\.ln[012]|ln_out)\.weight", key):
                bias, zeros = f"{norm[1]}.bias", Stored(np.zeros(scale.shape, np.float32))
                if not _equal(whole.setdefault(bias, zeros), zeros):
                    raise InputError(f"{path} sets norm_bias to false, but there is a {bias}. {_MATCHING}")
    return whole


def _equal(one: Tensor, other: Tensor) -> bool:
    if one is other:
        return True
    if one.shape != other.shape or not one.shape or not one.size:
        return False
    return all(np.array_equal(a, b) for a, b in zip(one.tiles(), other.tiles(), strict=True))


def check_sizes(config: Config, model: Model) -> None:
    """transformers builds the model from the config, and drops any layers that the config leaves out."""
    sizes = {"num_hidden_layers": model.layers, "hidden_size": model.width, "vocab_size": model.vocab}
    if "head" in model.sizes:
        sizes |= dict.fromkeys(("head_size", "head_dim"), model.sizes["head"])
    for key, size in sizes.items():
        if (value := config.number(key)) not in (None, size):
            raise InputError(f"{config.path} sets {key} to {value}, but the weights have {size}. {_MATCHING}")


def group_norm_eps(config: Config, layout: str, model: Model) -> float:
    """The eps that the model's own code would use."""
    if model.version == "4":
        return model.group_norm_eps
    if stated := config.number("group_norm_eps") or config.number("group_norm_epsilon"):
        return stated
    if divisor := config.number("head_size_divisor"):
        return LAYER_NORM_EPS * divisor**2
    if model.version == "7" and (layout == FLA or "norm_eps" in config.settings):
        return LAYER_NORM_EPS * model.sizes["head"]
    if layout == FLA:
        return LAYER_NORM_EPS
    if config.path and model.version.startswith("5"):
        warnings.warn(
            f"{config.path} has no head_size_divisor, so GroupNorm's eps is taken as 64e-5, as in the rwkv "
            'package. Some RWKV-5 repositories\' code uses 1e-5: for that, add "head_size_divisor": 1.',
            stacklevel=1,
        )
    return model.group_norm_eps


def warn_if_rescaled(config: Config, model: Model) -> None:
    """transformers halves some weights in place when it first runs, and does not record that if they are
    then saved. It loads such a file without correcting it, and so does the reference."""
    every = config.settings.get("rescale_every", 6)
    if type(every) is not int or not 0 < every < model.layers:
        return

    def halves(layer: int, tensor: str) -> bool:
        before, after = (_median_size(model.tensors[f"blocks.{n}.{tensor}"]) for n in (layer - 1, layer))
        return _HALVED[0] * before < after < _HALVED[1] * before

    if all(halves(layer, name) for layer in range(every, model.layers, every) for name in RESIDUAL_WRITERS):
        warnings.warn(
            f"{model.name} seems to have been saved already rescaled: att.output and ffn.value halve every "
            f"{every} layers (rescale_every). It is checked as is, but may give bad text on any device. "
            "Save it before it first runs, or after model.train() and one more forward pass.",
            stacklevel=1,
        )


def _median_size(tensor: Tensor) -> float:
    return float(np.median(np.abs(next(tensor.tiles()))))
