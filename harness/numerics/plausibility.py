"""Whether a sampled sequence could have come from the reference.

Several rival accounts of the sampler bet against the honest one, token by token. Each multiplies its stake
by the probability that it gave the token, over the most that an honest sampler could have given it. Against
an honest sampler no stake grows on average, so by Ville's inequality the mean stake ever reaches 1/p with
probability at most p, however long the sequence.
"""

import math

import numpy as np

from harness.numerics.sampling import Filtered
from harness.numerics.thresholds import FALSE_ALARM_RATE

_POWERS = (0.0, 0.5, 2.0, 50.0)
"""Rivals that keep to the filtered set: uniform, too hot, too cold and greedy. One more picks any token."""

_HEDGE = 0.1
"""The share of each bet that goes on the honest account, so that one miss does not end a rival."""


class Plausibility:
    def __init__(self) -> None:
        self._log_stakes = np.zeros(len(_POWERS) + 1)
        self.plausible = True

    def add(self, token: int, filtered: Filtered) -> None:
        kept = filtered.weights[filtered.possible]
        weight = max(float(filtered.weights[token]), 1e-300)
        inside = bool(filtered.possible[token])
        rivals = np.array([inside * weight**power / (kept**power).sum() for power in _POWERS])
        rivals = np.append(rivals, 1 / len(filtered.weights))
        bets = (1 - _HEDGE) * rivals + _HEDGE * inside * weight / kept.sum()
        with np.errstate(divide="ignore"):
            self._log_stakes += np.log(bets) - math.log(weight / filtered.least_mass)
        mean_stake = np.logaddexp.reduce(self._log_stakes) - math.log(len(self._log_stakes))
        if mean_stake >= -math.log(FALSE_ALARM_RATE):
            self.plausible = False
