"""The user's own mlx-lm, on MLX's GPU or CPU device."""

from harness.backends.base import Backend, Engine
from harness.core import first_sentence
from reference import InputError


def _engine() -> Engine:
    try:
        import mlx.core
        import mlx_lm
    except ImportError as error:
        raise InputError(
            f"mlx-lm cannot be imported ({first_sentence(str(error))}). "
            'In Crosscheck\'s folder, run: pip install ".[mlx]"'
        ) from error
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
