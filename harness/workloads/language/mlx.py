"""A folder for mlx-lm, as a transformers model with the same config and the same values in its weights."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path

import numpy as np

from harness.core import Format, first_few
from harness.numerics import stored_format, with_scales_in
from harness.workloads.language.blockwise import (
    embedding_and_head,
    load_blockwise,
    with_weights,
    without_weights,
)
from harness.workloads.language.loading import check_config
from harness.workloads.language_model import BlockwiseModel, MlxModel, MlxSource
from harness.workloads.port_names import is_for_text, names_in_mlx
from reference import InputError, Stored, Tensor
from reference.loading import CONFIG, MlxQuantised, is_mlx_folder, read_mlx

_KEPT_BYTES = 3 << 28
"""The checks of tokens and speed run the model many times, and transformers is slow to load a block."""
_NORMS_WITH_ONE_ADDED = ("Qwen3NextRMSNorm", "Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm")
"""These multiply by 1 + weight in transformers. MLX adds the 1 when it converts them."""


def load_mlx_model(source: MlxSource, dtype: Format | None = None) -> MlxModel:
    """With a `dtype`, the scales of quantised weights are rounded to it."""
    if not is_mlx_folder(source.place):
        return _as_mlx(load_blockwise(source, 0, _KEPT_BYTES), None)
    check_config(Path(source.place, CONFIG), source.trust_remote_code, for_mlx=True)
    model, tensors = without_weights(source), read_mlx(source.place)
    names = names_in_mlx(model.shapes, tensors)
    embedding, head = embedding_and_head(model.module)
    if head and head not in names and embedding in names and _is_tied(model):
        names[head] = names[embedding]
    if missing := [x for x, _ in model.module.named_parameters() if x not in names and is_for_text(x)]:
        raise InputError(
            f"{source.place} has no tensor that Crosscheck recognises as {first_few(missing)}. If mlx-lm "
            "cannot load it either, convert it again. Otherwise give the folder that it was converted from."
        )

    def held(tensor: Tensor) -> Tensor:
        return with_scales_in(tensor, dtype) if dtype and isinstance(tensor, MlxQuantised) else tensor

    def weights(layer: int | None) -> Mapping[str, Tensor]:
        return {
            name: _in_transformers(model, name, [held(tensors[part]) for part in parts])
            for name, parts in names.items()
            if model.layer_of(name) == layer
        }

    dtypes = Counter(stored_format(x).name for x in tensors.values() if isinstance(x, Stored))
    usual = max(dtypes, key=dtypes.__getitem__, default=None)
    return _as_mlx(with_weights(replace(model, tensors=tensors), weights), usual)


def _is_tied(model: BlockwiseModel) -> bool:
    configs = (model.module.config, model.module.config.get_text_config())
    return any(getattr(config, "tie_word_embeddings", False) for config in configs)


def _as_mlx(model: BlockwiseModel, dtype: str | None) -> MlxModel:
    return MlxModel(**{x.name: getattr(model, x.name) for x in fields(BlockwiseModel)}, stored_dtype=dtype)


def _in_transformers(model: BlockwiseModel, name: str, parts: list[Tensor]) -> Tensor:
    """Undoes what mlx-lm does to a weight when it converts it."""
    shape, owner = model.shapes[name], type(model.module.get_submodule(name.rpartition(".")[0])).__name__
    tensor = parts[0]
    if len(parts) > 1:
        tensor = Stored(np.concatenate([part.read() for part in parts], -min(2, len(shape))))
    if owner in ("Conv1D", "Conv1d") and len(shape) > 1:
        tensor = Stored(tensor.read().swapaxes(-1, -2))
    elif owner in _NORMS_WITH_ONE_ADDED:
        tensor = Stored(tensor.read() - np.float32(1))
    if tensor.shape != (shape or (1,)):
        raise InputError(
            f"{model.name}: {name} has the shape {tensor.shape}, but its config.json implies {shape}. "
            "Convert it again, or give the folder that it was converted from."
        )
    return tensor
