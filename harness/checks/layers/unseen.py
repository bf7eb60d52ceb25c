"""Bridges the steps that an engine does not show.

A site that follows unseen steps inherits their rounding. To learn how much, the equations run between the
shown sites once exactly, and a few times with each unseen step off by about its own allowance.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from harness.checks.layers.window import StepsFromTrace, Window
from harness.numerics import BRIDGE_DRAWS, Arithmetic, Rounding, taking_all, tolerance, with_tolerance
from reference import Array, Model, Op, Recurrence, State, ops, run

_SiteCallback = Callable[[str, Array, Recurrence | None], None]


class UnseenSteps:
    def __init__(self, model: Model, arithmetic: Arithmetic, state: State | None) -> None:
        self._exact = _NoisyPass(model, arithmetic, state, None)
        self._draws = [_NoisyPass(model, arithmetic, state, draw) for draw in range(BRIDGE_DRAWS)]

    def inherited(self, window: Window) -> dict[str, Array]:
        """For each shown site and position, the largest error that unseen steps may pass on to it."""
        exact: dict[str, Array] = {}
        worst: dict[str, Array] = {}

        def compare(site: str, y: Array, recurrence: Recurrence | None) -> None:
            truth = exact[site]
            if recurrence:
                y, truth = recurrence.comparable(y, truth), recurrence.comparable(truth, truth)
            apart = np.nan_to_num(np.abs(y - truth).reshape(len(y), -1).max(-1), posinf=0.0)
            worst[site] = np.maximum(worst.get(site, 0.0), apart)

        self._exact.follow(window, lambda site, y, _: exact.update({site: y}))
        for draw in self._draws:
            draw.follow(window, compare)
        # A few draws can all be lucky, so no position is held to less than the typical one.
        return {site: np.maximum(each, np.median(each[window.shown(site)])) for site, each in worst.items()}


class _NoisyPass(StepsFromTrace):
    def __init__(self, model: Model, arithmetic: Arithmetic, state: State | None, draw: int | None) -> None:
        super().__init__(model, arithmetic)
        self._rng = None if draw is None else np.random.default_rng([draw, 4])
        self._noise: dict[str, Array] = {}
        self._state = state
        self._recorded: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()

    def follow(self, window: Window, report: _SiteCallback) -> None:
        """Reports what each shown site's step gives, before the recorded value takes its place."""
        self.window, self._report = window, report
        self._shortcuts = frozenset().union(*window.flags)
        _, self._state = run(self, window.tokens, self._state)
        del self.window, self._report

    def compute(self, site: str, op: Op, *args: Any) -> Array:
        window = self.window
        if op is ops.linear and window.whole(site) and id(args[0]) in self._recorded:
            # It inherits nothing, and products are what costs time.
            return self._remembered(window.recorded(site, (len(args[0]), -1)))
        noisy = self._rng and op is not ops.copy and not window.whole(site)
        y, allowed = with_tolerance(self._rounding(site, op), op, *args) if noisy else (op(*args), None)
        if site in window.sites:
            self._report(site, y, None)
        if window.whole(site):
            return self._remembered(window.filled(site, y))
        if allowed is not None:
            y = y + allowed * self._noise_at(site, y.shape[1:])
        return window.filled(site, y)

    def _remembered(self, values: Array) -> Array:
        self._recorded[id(values)] = values
        return values

    def scan(self, recurrence: Recurrence, state: Array, *inputs: Array) -> tuple[Array, Array]:
        before, after = self.states(recurrence, state, *inputs)
        if (site := self.name("att.state")) in self.window.sites:
            self._report(site, recurrence.update(before, *inputs), recurrence)
        wkv = self("att.wkv", recurrence.read, before, after, *inputs)
        return wkv.reshape(len(wkv), -1), after[-1].copy()

    def unseen_state(self, recurrence: Recurrence, state: Array, inputs: Sequence[Array]) -> Array:
        following = recurrence.update(state, *inputs)
        if self._rng:
            y = recurrence.comparable(following, following)
            site, op = self.name("att.state"), recurrence.update
            allowed = tolerance(self._rounding(site, op), op, y, state, *inputs)
            following[: len(y)] += allowed * self._noise_at(site, y.shape)
        return following

    def _rounding(self, site: str, op: Op) -> Rounding:
        return taking_all(self.rounding(site), op, self._shortcuts)

    def _noise_at(self, site: str, shape: tuple[int, ...]) -> Array:
        """The same at every position, as real errors on a constant decay are. The state adds those up."""
        assert self._rng
        if site not in self._noise:
            self._noise[site] = self._rng.uniform(0.5, 1, shape) * self._rng.choice((-1, 1), shape)
        return self._noise[site]
