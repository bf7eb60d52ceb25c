"""What the outside torch engines share: they differ from ours in the network and the sampler alone."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import metadata
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.backends.base import Survey
from harness.backends.outside.recorder import SiteRecorder
from harness.backends.pytorch import devices
from harness.backends.pytorch.engine import TorchEngine
from harness.numerics import Arithmetic
from harness.workloads import outline
from reference import Model, Stored


def as_stored(model: Model) -> dict[str, Tensor]:
    """The weights in the checkpoint's own dtype, which is what an engine's user would give it."""
    tensors = {}
    for name, tensor in model.tensors.items():
        values = np.array(tensor.array if isinstance(tensor, Stored) else tensor.read(), order="C")
        bf16 = values.dtype == np.uint16
        tensors[name] = (
            torch.from_numpy(values.view(np.int16)).view(torch.bfloat16) if bf16 else torch.from_numpy(values)
        )
    return tensors


@dataclass
class Carried:
    state: Any = None


class OutsideNetwork(ABC):
    def __init__(self, model: Model, arithmetic: Arithmetic, weights: Mapping[str, Tensor]) -> None:
        self.model, self.arithmetic, self._weights = model, arithmetic, weights
        self._outline = outline(model)

    @abstractmethod
    def call(self, tokens: list[int], state: Any) -> tuple[Tensor, Any]:
        """All logits, and the next state. The first state is None."""

    @abstractmethod
    def recurrent_state(self, state: Any, layer: int) -> Tensor: ...

    def new_state(self) -> Carried:
        return Carried()

    def forward(
        self, tokens: Sequence[int], carried: Carried, sites: dict[str, Tensor] | None = None
    ) -> Tensor:
        if sites is None:
            logits, carried.state = self.call(list(tokens), carried.state)
            return logits.reshape(len(tokens), -1)
        with SiteRecorder(self._weights, self._outline, self.arithmetic) as observer:
            logits, carried.state = self.call(list(tokens), carried.state)
        sites.update({site: value.reshape(len(tokens), -1) for site, value in observer.sites.items()})
        for layer in range(self.model.layers):
            sites[f"blocks.{layer}.att.state"] = self.recurrent_state(carried.state, layer)[None].clone()
        return logits.reshape(len(tokens), -1)


class OutsideEngine(TorchEngine):
    package: str

    def survey(self, named: Sequence[str]) -> Survey:
        found = devices.survey(named)
        return replace(found, versions={self.package: metadata.version(self.package)} | found.versions)

    def _reduced_sums_note(self) -> tuple[str, ...]:
        """Left on, that switch would excuse an error of any size in a wide bf16 product."""
        candidate = self._candidate
        if self._device.type != "cuda" or candidate.dtype == "fp32" or candidate.allow_reduced_sums:
            return ()
        return (
            "By default torch lets CUDA sum 16-bit products in 16 bits. That was switched off here, since it "
            "would hide faults. To run as your program does, add --allow-reduced-sums.",
        )
