"""The user's own mlx-lm, on MLX's GPU or CPU device."""

import importlib.util

from harness.backends.base import Backend, Engine
from harness.core import first_sentence
from reference import InputError

_INSTALL = 'In the folder of Crosscheck, run: pip install ".[mlx]"'


def _engine() -> Engine:
    try:
        import mlx.core
    except ImportError as error:
        raise InputError(f"mlx cannot be imported ({first_sentence(str(error))}). {_INSTALL}") from error
    # It imports transformers, which takes seconds, so that is left until a model is loaded.
    if importlib.util.find_spec("mlx_lm") is None:
        raise InputError(f"mlx-lm is not installed. {_INSTALL}")
    from harness.backends.mlx.engine import MlxEngine

    return MlxEngine()


MLX_BACKEND = Backend(
    "mlx",
    _engine,
    library="mlx",
    devices=("gpu", "cpu"),
    default_models=("rwkv7-text",),
    repro="mlx_op",
    model_kinds=("rwkv", "mlx"),
    subject="MLX or mlx-lm",
    advice="Try the other device (gpu or cpu) or newer releases of mlx and mlx-lm, and report the bug.",
)
