"""Names each step of a forward pass and supplies its weights.

`Steps` itself only computes. The harness overrides `compute`, `widen`, `scan` and `end_block` to replay,
measure or round the same equations, so the equations need no code for any of that.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from reference import ops
from reference.matrix import Matrix
from reference.model import Model
from reference.tensors import Array, Floats

Op = Callable[..., Array]

_STATES_AT_ONCE = 1 << 16
"""In elements. Small states are read out for several positions in one call."""


@dataclass(frozen=True)
class Recurrence:
    """Both functions take one position, or any number of them along a leading axis."""

    update: Op
    """(state, *inputs) -> the next state"""
    read: Op
    """(state, next state, *inputs) -> the output"""
    comparable: Callable[[Array, Array], Array] = lambda state, _like: state
    """(state, like) -> the state's values, scaled so that they can be compared with those of `like`"""


class Steps:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.layer: int | None = None
        self.first_value: Array = np.empty(0)
        """RWKV-7 mixes the first layer's value into every later layer's."""

    def __call__(self, site: str, op: Op, *args: Any) -> Array:
        return self.compute(self.name(site), op, *args)

    def name(self, local: str) -> str:
        return local if self.layer is None else f"blocks.{self.layer}.{local}"

    @property
    def heads(self) -> int:
        return self.model.sizes["heads"]

    def has(self, tensor: str) -> bool:
        return self.name(tensor) in self.model.tensors

    def weight(self, tensor: str) -> Array:
        name = self.name(tensor)
        return self.widen(name, self.model.tensors[name].read())

    def repeated(self, tensor: str, positions: int) -> Array:
        weight = self.weight(tensor)
        return np.broadcast_to(weight, (positions, *weight.shape))

    def embed(self, tokens: Sequence[int]) -> Array:
        table = self.model.tensors["emb.weight"]
        rows = np.concatenate([table.rows(token, token + 1) for token in tokens])
        return self("emb", ops.copy, self.widen("emb.weight", rows))

    def linear(self, site: str, x: Array) -> Array:
        name = self.name(site + ".weight")
        tensor = self.model.tensors[name]
        outputs, inputs = tensor.shape
        matrix = Matrix(outputs, inputs, lambda start, stop: self.widen(name, tensor.rows(start, stop)))
        return self(site, ops.linear, x, matrix)

    def low_rank(self, site: str, x: Array) -> Array:
        """The small LoRA matrices are stored as (inputs, outputs)."""
        return self(site, ops.linear, x, Matrix.of(self.weight(site).T))

    def mix(self, site: str, start: Array, end: Array) -> Array:
        return self(site, ops.lerp, start, end, self.weight(site))

    def norm(self, site: str, x: Array, groups: int = 1, eps: float = ops.LAYER_NORM_EPS) -> Array:
        weight, bias = self.weight(site + ".weight"), self.weight(site + ".bias")
        return self(site, ops.norm, x, weight, bias, groups, eps)

    def compute(self, site: str, op: Op, *args: Any) -> Array:
        return op(*args)

    def widen(self, tensor: str, values: Floats) -> Array:
        return values.astype(np.float64)

    def scan(self, recurrence: Recurrence, state: Array, *inputs: Array) -> tuple[Array, Array]:
        """Computes `att.state` and `att.wkv`. Returns every position's output and the last state."""
        outputs, positions = [], len(inputs[0])
        step = max(1, _STATES_AT_ONCE // state.size)
        for start in range(0, positions, step):
            rows, states = [x[start : start + step] for x in inputs], [state]
            for position, row in enumerate(zip(*rows, strict=True), start):
                states.append(state := self.next_state(position, recurrence, recurrence.update(state, *row)))
            before, after = (
                part[0][None] if step == 1 else np.stack(part) for part in (states[:-1], states[1:])
            )
            outputs.append(recurrence.read(before, after, *rows))
        return np.concatenate(outputs).reshape(positions, -1), state

    def next_state(self, position: int, recurrence: Recurrence, state: Array) -> Array:
        return state

    def end_block(self, x: Array) -> Array:
        return x
