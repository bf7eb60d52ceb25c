"""Finds a sampler that always picks the top token, by calling it repeatedly on the same logits.

A correct sampler soon picks another token, so this costs a draw or two. One generation is too short a test.
"""

import math
from dataclasses import replace

import numpy as np

from harness.checks.base import CheckContext
from harness.core import Finding, Sampling, Severity
from harness.numerics import DRAW_ALARM_RATE, TokenIds, apply_filters, thresholds
from reference import Floats


class StuckSampler:
    def __init__(self, context: CheckContext, stream: str, sampling: Sampling) -> None:
        self._context, self._stream = context, stream
        self._seeds = np.random.default_rng([context.seed, 5])
        self._settings: dict[Sampling, Severity] = {sampling: "error"}
        # A library's sampler is also tested with top_p=1. The user did not ask for that, so it only warns.
        if context.arithmetic.sampler in ("library", "library_top_p_first"):
            self._settings.setdefault(replace(sampling, top_p=1.0), "warning")
        self._asked = dict.fromkeys(self._settings, 0)
        self.findings: list[Finding] = []

    def ask_again(self, logits: Floats, previous: TokenIds, position: int) -> None:
        top_p_first, most = (
            self._context.arithmetic.sampler == "library_top_p_first",
            thresholds.STUCK_POSITIONS,
        )
        for sampling, severity in self._settings.items():
            if self._asked[sampling] >= most:
                continue
            filtered = apply_filters(logits, sampling, previous, top_p_first)
            top = int(filtered.weights.argmax())
            if (chance := 1 / filtered.least_mass) > thresholds.STUCK_TOP_PROBABILITY:
                continue
            self._asked[sampling] += 1
            draws = math.ceil(math.log(DRAW_ALARM_RATE / most) / math.log(chance))
            seeds = self._seeds.integers(1 << 31, size=draws).tolist()
            if all(
                self._context.engine.choose(self._stream, sampling, previous, seed) == top for seed in seeds
            ):
                self._asked[sampling] = most
                self.findings.append(_finding(sampling, severity, position, draws, chance))


def _finding(sampling: Sampling, severity: Severity, position: int, draws: int, chance: float) -> Finding:
    advice = " Use a top_p a little below 1, such as 0.999." if sampling.top_p == 1 else ""
    if severity == "warning":
        advice = " This setting was only an extra test. The generated text did not use it."
    message = (
        f"Sampled generation, token {position}: with top_p={sampling.top_p:.4g} the sampler turns greedy. "
        f"It picked the top token {draws} times in a row, though its probability is {chance:.0%}.{advice}"
    )
    return Finding("invalid_token", severity, message, position=position, code="stuck_sampler")
