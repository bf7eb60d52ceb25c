"""How far a traced run's logits are from the reference's, for a check that has no site for them."""

import numpy as np

from harness.checks.layers.drift import divergence, relative
from harness.checks.layers.series import Worst
from reference import Array, Floats, by_rows


class LogitDrift:
    def __init__(self, positions: int) -> None:
        self.drift, self.divergence = Worst(positions), Worst(positions)
        self._positions, self._agreeing = positions, 0

    @np.errstate(all="ignore")
    def add(self, start: int, actual: Floats, exact: Array) -> None:
        self.drift.add(start, by_rows(relative, actual, exact))
        self.divergence.add(start, by_rows(divergence, actual.astype(np.float64), exact))
        self._agreeing += int(((actual.argmax(-1) == exact.argmax(-1)) & np.isfinite(actual).all(-1)).sum())

    @property
    def top_token_agreement(self) -> float:
        return self._agreeing / self._positions
