"""Lists the sites of a model and their shapes, without running its matmuls."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from reference import Array, Floats, InputError, Model, Op, Recurrence, Steps, ops, run, suggestion


@dataclass(frozen=True)
class Outline:
    shape: tuple[int, ...]
    """For one position."""
    reads: str | None
    """For a matmul or a norm, the site that is its input."""


def outline(model: Model) -> dict[str, Outline]:
    """Every site, in the order of the forward pass."""
    steps = _Outlining(model)
    run(steps, [0], None)
    return steps.sites


def as_rows(sites: Mapping[str, Outline], name: str, values: Any, positions: int) -> Floats:
    """Reshapes a recorded site to one flat row for each position, or one row for the last position only."""
    if name not in sites:
        raise InputError(
            f"{name!r} is not a site of this model.{suggestion(name, sites)} "
            "`crosscheck trace` writes a file with all of them."
        )
    shape = sites[name].shape
    size = int(np.prod(shape))
    with np.errstate(over="ignore"):
        array = np.array(values, np.float32)
    # Equal sizes are not enough: (width, positions) must not be accepted as (positions, width).
    rows = array.size // size
    axes = [n for n in array.shape if n != 1]
    if array.size not in (size, positions * size) or (rows > 1 and axes[0] != rows):
        raise InputError(
            f"{'logits' if name == 'head' else name} has shape {array.shape}. For {positions} tokens "
            f"it must be {(positions, *shape)}, or {shape} for the last position alone."
        )
    return array.reshape(rows, size)


class _Outlining(Steps):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.sites: dict[str, Outline] = {}
        self._outputs: dict[int, tuple[str, Array]] = {}

    def compute(self, site: str, op: Op, *args: Any) -> Array:
        matrix = self.model.tensors.get(f"{site}.weight") if op is ops.linear else None
        y = np.zeros((1, matrix.shape[0])) if matrix else np.array(op(*args))
        source = self._outputs.get(id(args[0])) if op in (ops.linear, ops.norm) else None
        self.sites[site] = Outline(y.shape[1:], source[0] if source else None)
        self._outputs[id(y)] = (site, y)
        return y

    def scan(self, recurrence: Recurrence, state: Array, *inputs: Array) -> tuple[Array, Array]:
        self.sites[self.name("att.state")] = Outline(state.shape, None)
        return self("att.wkv", ops.copy, np.zeros((1, self.model.sizes["att"]))), state
