"""What the faults share."""

from collections.abc import Callable
from typing import Any

import torch._dynamo  # noqa: F401 - A dispatch mode's first op imports it, and that would count as a hang.
from torch.utils._python_dispatch import TorchDispatchMode

from reference._model import Model

Compute = Callable[[], Any]


class Planted(TorchDispatchMode):
    def __init__(self, model: Model, site: str | None) -> None:
        super().__init__()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.run(func.overloadpacket.__name__, args, lambda: func(*args, **(kwargs or {})))

    def run(self, op: str, args: tuple[Any, ...], compute: Compute) -> Any:
        raise NotImplementedError
