"""Finds a sampler that has turned greedy, by asking it again and again on the same logits.

An honest one soon gives another token, so this costs a draw or two. One generation is too short to tell.
"""

import math
from dataclasses import replace

import numpy as np

from harness.checks.base import CheckContext
from harness.core import Finding, Sampling, Severity
from harness.numerics import DRAW_ALARM_RATE, STUCK_POSITIONS, SUREST_TOKEN, TokenIds, apply_filters
from reference import Floats


class StuckSampler:
    def __init__(self, context: CheckContext, stream: str, sampling: Sampling) -> None:
        self._context, self._stream = context, stream
        self._seeds = np.random.default_rng([context.seed, 5])
        self._settings: dict[Sampling, Severity] = {sampling: "error"}
        # An outside sampler is also tried at the edge of top-p. The user's settings do not meet that.
        if context.arithmetic.sampler in ("theirs", "top-p first"):
            self._settings.setdefault(replace(sampling, top_p=1.0), "warning")
        self._asked = dict.fromkeys(self._settings, 0)
        self.findings: list[Finding] = []

    def ask_again(self, logits: Floats, seen: TokenIds, position: int) -> None:
        top_p_first = self._context.arithmetic.sampler == "top-p first"
        for sampling, severity in self._settings.items():
            if self._asked[sampling] >= STUCK_POSITIONS:
                continue
            filtered = apply_filters(logits, sampling, seen, top_p_first)
            top = int(filtered.weights.argmax())
            if (chance := 1 / filtered.least_mass) > SUREST_TOKEN:
                continue
            self._asked[sampling] += 1
            draws = math.ceil(math.log(DRAW_ALARM_RATE / STUCK_POSITIONS) / math.log(chance))
            seeds = self._seeds.integers(1 << 31, size=draws).tolist()
            if all(self._context.engine.choose(self._stream, sampling, seen, seed) == top for seed in seeds):
                self._asked[sampling] = STUCK_POSITIONS
                self.findings.append(_finding(sampling, severity, position, draws, chance))


def _finding(sampling: Sampling, severity: Severity, position: int, draws: int, chance: float) -> Finding:
    advice = " Use a top_p a little below 1, such as 0.999." if sampling.top_p == 1 else ""
    if severity == "warning":
        advice = " That setting was only tried on the side, and this run's text did not use it."
    message = (
        f"Sampled generation, token {position}: with top_p={sampling.top_p:.4g} the sampler turns greedy. "
        f"It gave the top token {draws} times in a row, though that has a chance of {chance:.0%}.{advice}"
    )
    return Finding("invalid_token", severity, message, position=position, code="stuck_sampler")
