"""Faults that give wrong answers without a word."""

from typing import Any

import numpy as np
import torch

from harness._engines.pytorch.devices import read_back
from harness._faults.base import Compute, Planted
from reference._model import Model


class ProjectionGain(Planted):
    """One projection comes out 1% too large. The dispatcher sees no names, so it goes by the weights."""

    def __init__(self, model: Model, site: str | None) -> None:
        super().__init__(model, site)
        weight = model._tensors[f"{site}.weight"]
        self.shape = weight.shape[::-1]
        self.first_row = weight.rows(0, 1)[0].astype(np.float64)
        self.matches: dict[int, bool] = {}

    def run(self, op: str, args: tuple[Any, ...], compute: Compute) -> Any:
        return compute() * 1.01 if op == "mm" and self._is_target(args[1]) else compute()

    def _is_target(self, matrix: torch.Tensor) -> bool:
        if matrix.shape != self.shape:
            return False
        if matrix.data_ptr() not in self.matches:
            row = read_back(matrix[:, 0]).astype(np.float64)
            # By direction, since rounding and rescaling change the values.
            lengths = np.linalg.norm(row) * np.linalg.norm(self.first_row)
            self.matches[matrix.data_ptr()] = bool(row @ self.first_row > 0.98 * lengths)
        return self.matches[matrix.data_ptr()]


class StaleBuffers(Planted):
    """A product is computed once for each shape, and then handed back again: very fast, and gibberish."""

    def __init__(self, model: Model, site: str | None) -> None:
        super().__init__(model, site)
        self.buffers: dict[tuple[Any, ...], torch.Tensor] = {}

    def run(self, op: str, args: tuple[Any, ...], compute: Compute) -> Any:
        if op != "mm":
            return compute()
        key = (args[0].shape, args[1].shape, args[1].stride(), args[1].dtype)
        if key not in self.buffers:
            self.buffers[key] = compute()
        return self.buffers[key].clone()


class Int64MinToken(Planted):
    """The selection ops return the lowest int64, as MPS did on Intel Macs in torch 2.0."""

    def run(self, op: str, args: tuple[Any, ...], compute: Compute) -> Any:
        result = compute()
        return torch.full_like(result, -(2**63)) if op in ("argmax", "multinomial") else result
