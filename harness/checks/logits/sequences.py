"""The reference's logits for a model with a cache, whose timed runs may be several sequences."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from harness.checks.base import ForwardCall
from harness.numerics import Shortcut
from reference import Array

Window = tuple[tuple[int, ...], frozenset[Shortcut]]
"""Tokens that are read at once, and the shortcuts that the engine took on them."""
Precomputed = Mapping[Window, tuple[Array, Array]]
"""What `simulate` returns in the first draw, for some whole sequences in which nothing overflows."""


class SimulatedSequence(Protocol):
    """Reads one sequence of tokens, in fp64 and with simulated rounding."""

    @property
    def overflow(self) -> str | None:
        """The first site where a value was too large for the dtype."""

    def simulate(
        self, tokens: Sequence[int], shortcuts: frozenset[Shortcut], observer: Any
    ) -> tuple[Array, Array]:
        """Returns the logits of the next tokens, and the `distances` of the simulation."""


class SequenceLogits:
    def __init__(
        self,
        begin: Callable[[int], SimulatedSequence],
        observer: Any = None,
        is_quantised: bool = False,
        precomputed: Precomputed | None = None,
    ) -> None:
        """`begin` takes the number of a draw. `observer` sees the first draw's pass in fp64."""
        self._begin, self._observer, self.is_quantised = begin, observer, is_quantised
        self._precomputed = precomputed or {}
        self._windows: list[list[Window]] = []
        """By sequence."""
        self.overflow: tuple[int, str] | None = None
        self.restart()

    def restart(self) -> None:
        """The next window begins a new sequence."""
        self.sequence = self._begin(0)
        self._windows.append([])

    def advance(self, tokens: Sequence[int], shortcuts: frozenset[Shortcut]) -> tuple[Array, Array, Array]:
        start = sum(len(earlier) for windows in self._windows for earlier, _ in windows)
        (windows := self._windows[-1]).append((tuple(tokens), shortcuts))
        precomputed = self._precomputed.get(windows[0])
        assert not (precomputed and windows[1:]), "A precomputed sequence has no cache to go on from."
        exact, simulated = precomputed or self.sequence.simulate(tokens, shortcuts, self._observer)
        if not self.overflow and (site := self.sequence.overflow):
            self.overflow = (start, site)
        return exact, np.array([row.std() for row in exact]), simulated

    def simulate_again(self, draw: int) -> Array:
        parts = []
        for windows in self._windows:
            sequence = self._begin(draw)
            parts += [sequence.simulate(*window, None)[1] for window in windows]
        return np.concatenate(parts)


def as_windows(sequences: Iterable[Sequence[ForwardCall]]) -> list[Window]:
    """Each different sequence as one window, the shortest first."""
    windows = dict.fromkeys(
        (
            tuple(token for call in calls for token in call.tokens),
            frozenset[Shortcut]().union(*(call.output.shortcuts for call in calls)),
        )
        for calls in sequences
        if calls
    )
    return sorted(windows, key=lambda window: len(window[0]))
