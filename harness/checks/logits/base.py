"""What the logit check needs from a model's reference."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from harness.numerics import Shortcut
from reference import Array, Floats


class ReferenceLogits(Protocol):
    """Runs the reference on one sequence of tokens, a window at a time: exactly, and with rounding."""

    @property
    def overflow(self) -> tuple[int, str] | None:
        """The first position and site where a value was too large for the dtype."""

    def advance(self, tokens: Sequence[int], shortcuts: frozenset[Shortcut]) -> tuple[Array, Array, Array]:
        """Returns the logits, the spread of each position's, and the `distances` of a simulation."""

    def simulate_again(self, draw: int) -> Array:
        """The `distances` of another simulation of all the windows."""


@np.errstate(all="ignore")
def shifted(exact: Array | Floats, logits: Array | Floats) -> Array:
    """Adds to each position the constant that brings it nearest to `logits`. No probability changes."""
    shifts = logits.mean(-1, np.float64, keepdims=True) - exact.mean(-1, np.float64, keepdims=True)
    return np.add(exact, np.where(np.isfinite(shifts), shifts, 0))


def distances(logits: Array | Floats, exact: Array | Floats, hidden: Sequence[int] = ()) -> Array:
    """For each position, the RMS and the largest difference. Both are infinite if a value is not finite."""
    with np.errstate(all="ignore"):
        differences = (np.subtract(*rows, dtype=np.float64) for rows in zip(logits, exact, strict=True))
        both = np.array([(np.sqrt(np.einsum("i,i", d, d) / len(d)), np.abs(d).max()) for d in differences])
    both[list(hidden)] = 0
    return np.where(np.isnan(both), np.inf, both)
