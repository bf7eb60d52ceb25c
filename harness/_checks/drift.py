"""How far a free run moves from the free-running reference. This is reported, never judged."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from harness._checks.rounding import residual_scale
from harness._checks.series import Worst
from harness._engines.base import Arithmetic
from reference._model import Model
from reference._steps import Op, Recurrence, Steps
from reference._tensors import Array, Floats


class Drift(Steps):
    """The true reference, which compares itself with `sites` as it runs. Drift is relative, in RMS."""

    def __init__(self, model: Model, arithmetic: Arithmetic, positions: int) -> None:
        super().__init__(model)
        self.arithmetic = arithmetic
        self.sites: Mapping[str, Floats] = {}
        self.residual: dict[int | None, Worst] = defaultdict(lambda: Worst(positions))
        self.state: dict[int | None, Worst] = defaultdict(lambda: Worst(positions))
        self.logits, self.divergence = Worst(positions), Worst(positions)
        self.positions = self.top_tokens_agreeing = 0

    def compute(self, site: str, op: Op, *args: Any) -> Array:
        exact = op(*args)
        if site.endswith("ffn.residual"):
            got = self.sites[site].astype(np.float64) / residual_scale(self.arithmetic, self.layer or 0)
            self.residual[self.layer].add(self.positions, _relative(got, exact))
        elif site == "head":
            got = self.sites[site].astype(np.float64)
            truth = log_softmax(exact)
            divergence = (np.exp(truth) * (truth - log_softmax(got))).sum(-1)
            self.logits.add(self.positions, _relative(got, exact))
            self.divergence.add(self.positions, np.maximum(_or_infinite(divergence), 0))
            agree = (got.argmax(-1) == exact.argmax(-1)) & np.isfinite(got).all(-1)
            self.top_tokens_agreeing += int(agree.sum())
            self.positions += len(exact)
        return exact

    def next_state(self, position: int, recurrence: Recurrence, state: Array) -> Array:
        recorded = self.sites[self.name("att.state")][position].astype(np.float64).reshape(state.shape)
        got, exact = (recurrence.comparable(each, state).reshape(1, -1) for each in (recorded, state))
        self.state[self.layer].add(self.positions + position, _relative(got, exact))
        return state


def log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _relative(got: Array, exact: Array) -> Array:
    size = np.maximum(np.linalg.norm(exact, axis=-1), np.finfo(np.float64).tiny)
    return _or_infinite(np.linalg.norm(got - exact, axis=-1) / size)


def _or_infinite(values: Array) -> Array:
    return np.where(np.isnan(values), np.inf, values)
