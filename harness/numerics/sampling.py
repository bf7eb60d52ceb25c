"""Which tokens a sampler may pick, in fp64. The order of ties and a cut within rounding are left open."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from harness.core import Sampling
from harness.numerics.thresholds import SCORE_TIE, TOP_P_SLACK
from reference import Array, Floats

TokenIds = Sequence[int] | NDArray[np.intp]
"""A long run's are an array, which costs nearly nothing to pass."""


@dataclass(frozen=True)
class Filtered:
    weights: Array
    """Each token's probability before filtering, up to a common factor."""
    possible: NDArray[np.bool_]
    """The tokens that some honest sampler keeps."""
    least_mass: float
    """The weight that every honest sampler keeps, at least."""


def apply_filters(
    logits: Array | Floats, sampling: Sampling, seen: TokenIds, top_p_first: bool = False
) -> Filtered:
    """The penalty, the temperature, top-k, and then top-p among what top-k kept.

    With `top_p_first`, top-p is among all tokens, and before the temperature.
    """
    scores = logits.astype(np.float64)
    penalty, ids = sampling.repetition_penalty, np.asarray(seen, np.intp)
    scores[ids] *= np.where(scores[ids] > 0, 1 / penalty, penalty)
    scores /= sampling.temperature
    weights = np.exp(scores - scores.max())

    ranked = -np.sort(-scores)
    kept = min(sampling.top_k or len(ranked), len(ranked))
    tie = SCORE_TIE * np.abs(ranked[[0, kept - 1]]).max()
    shares = np.exp((ranked - ranked[0]) * (sampling.temperature if top_p_first else 1))
    running = np.cumsum(shares)
    ahead = (running - shares)[:kept]
    # Some samplers keep every token that ties with the last of the top k.
    least_total, most_total = running[
        [-1, -1] if top_p_first else [kept - 1, (ranked >= ranked[kept - 1] - tie).sum() - 1]
    ]
    slack = TOP_P_SLACK + tie
    most = int((ahead / most_total < sampling.top_p + slack).sum())
    least = max(1, int((ahead / least_total < sampling.top_p - slack).sum()))
    least_mass = np.exp(ranked[:least] - ranked[0]).sum() * np.exp(-2 * tie)
    return Filtered(weights, scores >= ranked[most - 1] - tie, float(least_mass))


def objection(
    token: int, logits: Floats, sampling: Sampling | None, seen: TokenIds, top_p_first: bool = False
) -> str | None:
    """Why the token cannot have come from these logits, if it cannot."""
    if not 0 <= token < len(logits):
        return f"is outside the vocabulary, 0 to {len(logits) - 1}"
    if not np.isfinite(logits).all():
        return "was drawn from logits that are not finite"
    if sampling is None:
        best = int(logits.argmax())
        # That sampler is greedy on probabilities, where near logits can round to one value.
        if logits[best] - logits[token] <= SCORE_TIE * top_p_first:
            return None
        return f"has logit {logits[token]:.6g}, but the maximum is {logits[best]:.6g}, at {best}"
    filtered = apply_filters(logits, sampling, seen, top_p_first)
    if not filtered.possible[token]:
        return f"is not among the {int(filtered.possible.sum())} tokens that top-k and top-p leave"
    if filtered.weights[token] == 0:
        return "has probability zero"
    return None
