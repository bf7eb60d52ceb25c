"""Scripts or compiles a stage, as `--mode` asks."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from harness.core import EngineFailure

Stage = Callable[..., Any]

_GRAPHS_PER_STAGE = 64
"""A stage is compiled for prefill and decode, traced and untraced, and first and later layers."""


def prepare(stage: Stage, mode: str, by_position: bool = True) -> Stage:
    """`by_position` says that the first axis of the stage's first argument is the position."""
    if mode == "jit":
        if not hasattr(torch.jit, "script"):
            detail = f"has no jit mode: torch {torch.__version__} has dropped TorchScript. Use --mode eager."
            raise EngineFailure("unsupported", "build_error", detail)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            scripted = torch.jit.script(stage)
        if scripted is stage:
            raise _switched_off("TorchScript", "PYTORCH_JIT")
        return scripted
    if mode == "compile":
        return _compiled(stage, by_position)
    return stage


def _switched_off(what: str, variables: str) -> EngineFailure:
    detail = f"would run in eager mode, as {what} is switched off. Unset {variables}, or use --mode eager."
    return EngineFailure("unsupported", "build_error", detail)


def _compiled(stage: Stage, by_position: bool) -> Stage:
    import torch._dynamo as dynamo

    # Otherwise torch may silently fall back to eager mode, and the compiler would not be checked.
    dynamo.config.cache_size_limit = max(dynamo.config.cache_size_limit, _GRAPHS_PER_STAGE)
    dynamo.config.suppress_errors = False
    compiled = torch.compile(stage, fullgraph=True)
    if compiled is stage or getattr(dynamo.config, "disable", False):
        raise _switched_off("torch.compile", "TORCHDYNAMO_DISABLE and TORCH_COMPILE_DISABLE")
    mark_dynamic = getattr(dynamo, "maybe_mark_dynamic", None)
    if not by_position or mark_dynamic is None:
        return compiled

    @functools.wraps(stage)
    def for_any_length(x: torch.Tensor, *args: Any) -> Any:
        if len(x) > 1:
            mark_dynamic(x, 0)
        return compiled(x, *args)

    return for_any_length
