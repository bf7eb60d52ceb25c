"""Tests whether a sampled sequence could have come from the reference.

This is a sequential likelihood-ratio test against several models of a faulty sampler. At each token, a
model's ratio is multiplied by the probability that it gives the token, divided by the highest probability
that a correct sampler could give it. For a correct sampler, no ratio grows on average. So by Ville's
inequality, the mean ratio reaches 1/p with probability at most p, however long the sequence is.
"""

import math

import numpy as np

from harness.numerics.sampling import Filtered
from harness.numerics.thresholds import FALSE_ALARM_RATE

_POWERS = (0.0, 0.5, 2.0, 50.0)
"""Faulty samplers within the filtered tokens: uniform, too hot, too cold, greedy. A fifth picks any token."""

_CORRECT_SHARE = 0.1
"""The share of the correct sampler that is mixed into each model, so that one miss does not rule it out."""


class Plausibility:
    def __init__(self) -> None:
        self._log_ratios = np.zeros(len(_POWERS) + 1)
        self.plausible = True

    def add(self, token: int, filtered: Filtered) -> None:
        kept = filtered.weights[filtered.possible]
        weight = max(float(filtered.weights[token]), 1e-300)
        inside = bool(filtered.possible[token])
        powered = [inside * weight**power / (kept**power).sum() for power in _POWERS]
        faulty = np.array([*powered, 1 / len(filtered.weights)])
        chances = (1 - _CORRECT_SHARE) * faulty + _CORRECT_SHARE * inside * weight / kept.sum()
        with np.errstate(divide="ignore"):
            self._log_ratios += np.log(chances) - math.log(weight / filtered.least_mass)
        log_mean = np.logaddexp.reduce(self._log_ratios) - math.log(len(self._log_ratios))
        if log_mean >= -math.log(FALSE_ALARM_RATE):
            self.plausible = False
