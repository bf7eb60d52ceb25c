"""Loads a folder with mlx-lm's own loader."""

import importlib
import inspect
from importlib import metadata
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map_with_path

from harness.backends.mlx.arrays import DTYPES, is_float
from harness.core import EngineFailure, first_sentence
from reference.loading import CONFIG, read_json


def from_mlx_lm(module: str) -> Any:
    try:
        return importlib.import_module(f"mlx_lm.{module}")
    except Exception as error:  # A transformers that does not fit it can raise nearly anything.
        raise EngineFailure.unavailable(
            f"mlx_lm.{module} cannot be imported ({type(error).__name__}: {first_sentence(str(error))}). "
            "Run: pip install -U mlx-lm"
        ) from error


def load_folder(folder: Path, dtype: str, trust_remote_code: bool = False) -> Any:
    # Older releases run this file without asking.
    if (file := read_json(folder / CONFIG).get("model_file")) and not trust_remote_code:
        raise EngineFailure.unsupported(
            f"cannot load this model without running {file}, which came with it. "
            "Read that code. If you trust it, add --trust-remote-code."
        )
    load_model = from_mlx_lm("utils").load_model
    asks = "trust_remote_code" in inspect.signature(load_model).parameters
    try:
        model, _ = load_model(folder, lazy=True, **({"trust_remote_code": trust_remote_code} if asks else {}))
    except MemoryError:
        raise
    except Exception as error:  # Each model's code raises its own kinds.
        cause = f"{type(error).__name__}: {first_sentence(' '.join(str(error).split()))}"
        raise EngineFailure.unsupported(
            f"cannot run this model, since mlx-lm {metadata.version('mlx-lm')} does not load it ({cause}). "
            "It needs a config.json and model*.safetensors of an architecture that it has. "
            "A newer release may have more: pip install -U mlx-lm"
        ) from error
    return in_dtype(model, dtype)


def in_dtype(model: Any, dtype: str) -> Any:
    """Casts what `mlx_lm.convert --dtype` would. That includes the scales of quantised weights."""
    casts = getattr(model, "cast_predicate", lambda path: True)

    def cast(path: str, x: Any) -> Any:
        return x.astype(DTYPES[dtype]) if is_float(x) and casts(path) else x

    model.update(tree_map_with_path(cast, model.parameters()))
    mx.eval(model.parameters())
    return model
