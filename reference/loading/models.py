"""Turns a name, a path or a hub id into a model."""

import math
import os
from dataclasses import replace
from pathlib import Path

from reference.errors import InputError
from reference.loading import config as configs
from reference.loading.assembly import assemble
from reference.loading.files import Contents, read_file
from reference.loading.folders import CONFIG, STANDARD_WEIGHTS, read_weights, weights_in
from reference.loading.gguf_files import is_gguf, read_gguf
from reference.loading.gguf_rwkv import rwkv_from_gguf
from reference.loading.layouts import BLINKDL, FLA, TRANSFORMERS, translate
from reference.loading.mlx_files import is_mlx_folder, read_mlx
from reference.loading.presets import PRESETS, make_tensors
from reference.loading.sources import TRAINED, is_preset, locate
from reference.loading.web_rwkv import unconverted
from reference.model import Model
from reference.tensors import Stored


def load(source: str | os.PathLike[str], *, group_norm_eps: float | None = None, seed: int = 0) -> Model:
    """Loads a preset, a checkpoint (whose suffix may be left off), a model's folder, or a model on the hub.

    `group_norm_eps` replaces the model's own, which is 64e-5 unless its layout or config has another.
    `seed` picks an untrained preset's weights. Raises `InputError` if the source is not a usable RWKV model.
    """
    if group_norm_eps is not None and not 0 < group_norm_eps < math.inf:
        raise InputError(f"group_norm_eps is {group_norm_eps}. Give a positive number, such as 1e-5.")
    if not is_preset(source):
        return _from_disk(locate(source).path, group_norm_eps)
    name = str(source).lower()
    tensors = read_file(TRAINED[name]).tensors if name in TRAINED else make_tensors(PRESETS[name], seed)
    return assemble(name, tensors, group_norm_eps)


def _from_disk(path: Path, group_norm_eps: float | None) -> Model:
    weights = weights_in(path) if path.is_dir() else path
    if is_gguf(weights):
        return rwkv_from_gguf(read_gguf(weights), group_norm_eps)
    standard = weights.name in STANDARD_WEIGHTS
    # Read the config first: it gives a clearer error for another architecture or for quantised weights.
    config = _config_beside(weights) if standard and path.is_dir() else None
    from_mlx = standard and is_mlx_folder(weights.parent)
    contents = Contents(read_mlx(weights.parent)) if from_mlx else read_weights(weights)
    layout, tensors = translate(path, contents.tensors)
    renamed = tensors.keys() != contents.tensors.keys()
    if config is None:
        # BlinkDL's own checkpoints have no config, so a config beside one belongs to another model.
        config = _config_beside(weights) if layout != BLINKDL or (standard and renamed) else configs.NO_CONFIG

    stored = {key: x for key, x in tensors.items() if isinstance(x, Stored)}
    original = unconverted(path, stored, contents.safetensors) if layout == BLINKDL and not from_mlx else None
    model = assemble(str(path), configs.completed(config, original or tensors))
    configs.check_sizes(config, model)
    if layout == TRANSFORMERS:
        configs.warn_if_rescaled(config, model)
    plain = contents.bare_pickle and not renamed and not original and weights.suffix == ".pth"
    preferred = next((name for name in STANDARD_WEIGHTS if weights.with_name(name).is_file()), None)
    kind = (layout, model.version, config.settings.get("model_type"))
    native = weights.name == preferred and (
        (kind == (TRANSFORMERS, "4", "rwkv") and "rwkv.embeddings.weight" in contents.tensors)
        or kind == (FLA, "7", "rwkv7")
    )
    return replace(
        model,
        group_norm_eps=group_norm_eps or configs.group_norm_eps(config, layout, model),
        file=weights.absolute() if plain else None,
        folder=weights.parent.absolute() if native else None,
    )


def _config_beside(weights: Path) -> configs.Config:
    path = weights.with_name(CONFIG)
    return configs.read_config(path) if os.path.lexists(path) else configs.NO_CONFIG
