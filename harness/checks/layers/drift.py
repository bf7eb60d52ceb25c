"""How far a whole run moves from the reference. This is reported, but does not affect the verdict."""

from collections import defaultdict
from typing import Any

import numpy as np

from harness.checks.layers.series import Worst
from harness.checks.layers.window import Window
from harness.checks.logits.steps import ExactSteps
from harness.numerics import Arithmetic
from reference import Array, Floats, Model, Op, Recurrence, by_rows


class Drift(ExactSteps):
    """Runs the reference, and compares its values with those in `window`. Drift is a relative RMS error."""

    window: Window

    def __init__(self, model: Model, arithmetic: Arithmetic, positions: int) -> None:
        super().__init__(model, arithmetic)
        self._engine_arithmetic = arithmetic
        self.residual: dict[int | None, Worst] = defaultdict(lambda: Worst(positions))
        self.state: dict[int | None, Worst] = defaultdict(lambda: Worst(positions))
        self.logits, self.divergence = Worst(positions), Worst(positions)
        self.positions = self.top_tokens_agreeing = self.top_tokens_compared = 0

    def compute(self, site: str, op: Op, *args: Any) -> Array:
        exact = op(*args)
        if site.endswith("ffn.residual") and site in self.window.sites:
            layer = self.layer or 0
            scale = self.arithmetic.residual_scale(layer) / self._engine_arithmetic.residual_scale(layer)
            got = self.window.values(site, exact.shape) * scale
            self._add(self.residual[self.layer], site, relative(got, exact))
        elif site == "head":
            got, recorded = self.window.filled(site, exact), self.window.recorded(site)
            self._add(self.logits, site, by_rows(relative, got, exact))
            self._add(self.divergence, site, by_rows(divergence, got, exact))
            agree = (got.argmax(-1) == exact.argmax(-1)) & np.isfinite(got).all(-1)
            self.top_tokens_agreeing += int(agree[recorded].sum())
            self.top_tokens_compared += int(recorded.sum())
            self.positions += len(exact)
        return exact

    def _add(self, worst: Worst, site: str, values: Array) -> None:
        worst.add(self.positions, np.where(self.window.recorded(site), values, np.nan))

    def next_state(self, position: int, recurrence: Recurrence, state: Array) -> Array:
        if self.window.recorded(site := self.name("att.state"))[position]:
            recorded = self.window.sites[site][position].astype(np.float64).reshape(state.shape)
            got, exact = (recurrence.comparable(s, state).reshape(1, -1) for s in (recorded, state))
            self.state[self.layer].add(self.positions + position, relative(got, exact))
        return state


def divergence(got: Array, exact: Array) -> Array:
    """The KL divergence at each position, from logits."""
    expected = _log_softmax(exact)
    return np.maximum(_or_infinite((np.exp(expected) * (expected - _log_softmax(got))).sum(-1)), 0)


def _log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def relative(got: Array | Floats, exact: Array) -> Array:
    size = np.maximum(np.linalg.norm(exact, axis=-1), np.finfo(np.float64).tiny)
    return _or_infinite(np.linalg.norm(got - exact, axis=-1) / size)


def _or_infinite(values: Array) -> Array:
    return np.where(np.isnan(values), np.inf, values)
