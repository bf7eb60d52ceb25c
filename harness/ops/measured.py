"""What was measured while one call was checked, whether it was right or wrong."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray


def token_axis(shape: Sequence[int], tokens: int) -> int | None:
    """The axis of a language model's tensor that counts the tokens. None if the shape does not tell."""
    axes = [axis for axis, length in enumerate(shape) if length == tokens]
    if axes[-2:] == [len(shape) - 2, len(shape) - 1]:  # Attention scores: queries, then keys.
        axes.pop()
    return axes[0] if len(axes) == 1 else None


@dataclass
class Measured:
    tokens: int | None = None
    """How many tokens a language model is reading, if own error is wanted for each."""
    own_error: float | None = None
    by_token: NDArray[np.float64] | None = None
    """None if the results have no axis of tokens."""
    largest: float | None = None
    """The largest finite magnitude in the first result, without masks."""
    dtype: str | None = None
    """Of that result."""
    axes: tuple[int, ...] = ()
    """For stacked calls: the axes that `by_token` has. The first counts the calls, or a matmul's rows."""

    def add_errors(self, ratios: NDArray[Any], whole: Sequence[int], start: Sequence[int]) -> None:
        """`ratios` are the own errors of the part of a result of shape `whole` that begins at `start`."""
        self.own_error = max(self.own_error or 0.0, float(ratios.max()))
        if not self.tokens or ratios.ndim != len(whole):
            return
        if not (axes := self.axes or [x for x in [token_axis(whole, self.tokens)] if x is not None]):
            return
        if self.by_token is None:
            self.by_token = np.zeros([whole[axis] for axis in axes])
        lengths, start = [ratios.shape[axis] for axis in axes], start or [0] * len(whole)
        worst = np.moveaxis(ratios, axes, range(len(axes))).reshape(*lengths, -1).max(-1)
        part = self.by_token[tuple(slice(start[axis], start[axis] + ratios.shape[axis]) for axis in axes)]
        np.maximum(part, worst, out=part)

    def copy(self) -> "Measured":
        return replace(self, by_token=None if self.by_token is None else self.by_token.copy())

    def add(self, part: "Measured") -> None:
        """Takes the own errors of a part of the same call."""
        if part.own_error is not None:
            self.own_error = max(self.own_error or 0.0, part.own_error)
        if part.by_token is not None:
            self.by_token = np.maximum(part.by_token, 0 if self.by_token is None else self.by_token)
