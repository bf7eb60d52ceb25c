"""What the planted things share. Each is a function from the model and a site to a context manager."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch._dynamo  # A dispatch mode's first op imports it, and that would count as a hang.
from torch.utils._python_dispatch import TorchDispatchMode

from reference import Model

Planter = Callable[[Model | None, str | None], AbstractContextManager[Any]]
"""The model is None under the op probes."""


class Intercepting(TorchDispatchMode):
    """Calls `replacement(op, *args, **kwargs)` in place of the ATen ops with these names."""

    def __init__(self, replacement: Callable[..., Any], *ops: str) -> None:
        super().__init__()
        self._replacement, self._ops = replacement, frozenset(ops)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._ops and func.overloadpacket.__name__ not in self._ops:
            return func(*args, **(kwargs or {}))
        return self._replacement(func, *args, **(kwargs or {}))


def replacing(*ops: str) -> Callable[[Callable[..., Any]], Planter]:
    """For a replacement that keeps no state. With no op named, it replaces all."""
    return lambda replacement: lambda model, site: Intercepting(replacement, *ops)


def is_dense(x: torch.Tensor) -> bool:
    return x.is_contiguous() or x.transpose(-1, -2).is_contiguous()
