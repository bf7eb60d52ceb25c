"""Which tokens a sampler may pick, in fp64. The order of ties and a cut within rounding are left open."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from harness._checks.thresholds import SCORE_TIE, TOP_P_SLACK
from harness._results import Sampling
from reference._tensors import Array, Floats


@dataclass(frozen=True)
class Filtered:
    weights: Array
    """Each token's probability before filtering, up to a common factor."""
    possible: NDArray[np.bool_]
    """The tokens that some honest sampler keeps."""
    least_mass: float
    """The weight that every honest sampler keeps, at least."""


def apply_filters(logits: Array | Floats, sampling: Sampling, seen: Sequence[int]) -> Filtered:
    """The penalty, the temperature, top-k, and then top-p among what top-k kept."""
    scores = logits.astype(np.float64)
    penalty, ids = sampling.repetition_penalty, list(seen)
    scores[ids] *= np.where(scores[ids] > 0, 1 / penalty, penalty)
    scores /= sampling.temperature
    weights = np.exp(scores - scores.max())

    ranked = -np.sort(-scores)[: sampling.top_k or None]
    ranked_weights = np.exp(ranked - ranked[0])
    running = np.cumsum(ranked_weights)
    ahead = (running - ranked_weights) / running[-1]
    tie = SCORE_TIE * np.abs(ranked[[0, -1]]).max()
    slack = TOP_P_SLACK + tie
    most = int((ahead < sampling.top_p + slack).sum())
    least = max(1, int((ahead < sampling.top_p - slack).sum()))
    return Filtered(weights, scores >= ranked[most - 1] - tie, float(running[least - 1] * np.exp(-2 * tie)))


def objection(token: int, logits: Floats, sampling: Sampling | None, seen: Sequence[int]) -> str | None:
    """Why the token cannot have come from these logits, if it cannot."""
    if not 0 <= token < len(logits):
        return f"is outside the vocabulary, 0 to {len(logits) - 1}"
    if not np.isfinite(logits).all():
        return "was drawn from logits that are not finite"
    if sampling is None:
        best = int(logits.argmax())
        if logits[token] == logits[best]:
            return None
        return f"has logit {logits[token]:.6g}, but the maximum is {logits[best]:.6g}, at {best}"
    filtered = apply_filters(logits, sampling, seen)
    if not filtered.possible[token]:
        return f"is not among the {int(filtered.possible.sum())} tokens that top-k and top-p leave"
    if filtered.weights[token] == 0:
        return "has probability zero"
    return None
