"""Which tokens a sampler may pick, in fp64. Ties, and cut-offs within rounding error, may go either way."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from harness.core import Sampling
from harness.numerics.thresholds import SCORE_TIE, TOP_P_SLACK
from reference import Array, Floats

TokenIds = Sequence[int] | NDArray[np.intp]
"""A long run uses an array, which is much cheaper to send to a worker."""


@dataclass(frozen=True)
class Filtered:
    weights: Array
    """Each token's probability before filtering, up to a common factor."""
    possible: NDArray[np.bool_]
    """The tokens that a correct sampler may keep."""
    least_mass: float
    """The smallest total weight that a correct sampler may keep."""


def apply_filters(
    logits: Array | Floats, sampling: Sampling, seen: TokenIds, top_p_first: bool = False
) -> Filtered:
    """Applies the repetition penalty, the temperature, top-k, and then top-p among the top k.

    With `top_p_first`, top-p is applied to all tokens, before the temperature.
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
    with_ties = (ranked >= ranked[kept - 1] - tie).sum()
    least_total, most_total = running[[-1, -1] if top_p_first else [kept - 1, with_ties - 1]]
    slack = TOP_P_SLACK + tie
    most = int((ahead / most_total < sampling.top_p + slack).sum())
    least = max(1, int((ahead / least_total < sampling.top_p - slack).sum()))
    least_mass = np.exp(ranked[:least] - ranked[0]).sum() * np.exp(-2 * tie)
    return Filtered(weights, scores >= ranked[most - 1] - tie, float(least_mass))


def why_invalid(
    token: int, logits: Floats, sampling: Sampling | None, seen: TokenIds, top_p_first: bool = False
) -> str | None:
    """Why a correct sampler cannot pick this token from these logits. None if it can."""
    if not 0 <= token < len(logits):
        return f"is outside the vocabulary, 0 to {len(logits) - 1}"
    if not np.isfinite(logits).all():
        return "was drawn from logits that are not finite"
    if sampling is None:
        best = int(logits.argmax())
        # A top-p-first sampler takes the argmax of probabilities, where close logits can become equal.
        if logits[best] - logits[token] <= SCORE_TIE * top_p_first:
            return None
        return f"has logit {logits[token]:.6g}, but the maximum is {logits[best]:.6g}, at {best}"
    filtered = apply_filters(logits, sampling, seen, top_p_first)
    if not filtered.possible[token]:
        return f"is not among the {int(filtered.possible.sum())} tokens that top-k and top-p leave"
    if filtered.weights[token] == 0:
        return "has probability zero"
    return None
