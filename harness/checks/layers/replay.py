"""Recomputes every step in fp64 from the candidate's own recorded inputs, so that no error is inherited."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from harness.backends import BadWrite
from harness.checks.layers.series import Worst
from harness.checks.layers.unseen import UnseenSteps
from harness.checks.layers.window import StepsFromTrace, Window
from harness.numerics import (
    DECISIVE_SHARE,
    OWN_ERROR_LIMIT,
    WILD_VALUE,
    Arithmetic,
    Cause,
    OutOfTolerance,
    StepValues,
    diagnose,
    layer_of,
    tolerance,
    with_tolerance,
)
from harness.workloads import outline
from reference import Array, Model, Op, Recurrence, State, largest_weight, run


@dataclass(frozen=True)
class SiteError:
    site: str
    order: int
    """The site's place in the forward pass."""
    call: int
    position: int
    excess: OutOfTolerance
    op: Op | None = None
    bad_write: BadWrite | None = None
    """In place of `op`. It is then the cause, and `excess` says only that this is a mismatch."""


class LayerReplay(StepsFromTrace):
    def __init__(self, model: Model, arithmetic: Arithmetic, positions: int) -> None:
        super().__init__(model, arithmetic)
        self.faults: dict[tuple[str, Cause, bool], SiteError] = {}
        self.own_error: dict[str, float] = {}
        self.largest: dict[str, float] = {}
        self.by_layer: dict[tuple[int | None, bool], Worst] = defaultdict(lambda: Worst(positions))
        """Keyed by layer, and by whether it is the state's own error."""
        self.judged = self.not_judged = 0
        self.unseen: set[str] = set()
        """Sites that were not shown, at some position or at all."""
        self._state: State | None = None
        self._start = 0
        self._wrecked_from: dict[str, int] = {}
        self._sites = list(outline(model))
        self._bridge: UnseenSteps | None = None

    def judge(self, window: Window) -> None:
        self.unseen |= {site for site in self._sites if not window.whole(site)}
        if self.unseen and not self._bridge:
            self._bridge = UnseenSteps(self.model, self.arithmetic, self._state)
        self._inherited = self._bridge.inherited(window) if self._bridge else {}
        self.window = window
        self._order = 0
        self._sound_until = np.inf
        self._overflowed = np.zeros(len(window.tokens), bool)
        _, self._state = run(self, window.tokens, self._state)
        self._start += len(window.tokens)
        del self.window

    def compute(self, site: str, op: Op, *args: Any) -> Array:
        if site not in self.window.sites:
            exact = op(*args)
            sizes = np.maximum(
                np.abs(exact).reshape(len(exact), -1).max(-1), largest_weight(self.model, site)
            )
            self._overflowed |= sizes > self.arithmetic.site_format(site).largest
            self._order += 1
            return exact
        exact, allowed = with_tolerance(self.rounding(site), op, *args)
        got = self.window.filled(site, exact)
        self._judge(site, op, args, exact, allowed, got, got)
        return got

    def scan(self, recurrence: Recurrence, state: Array, *inputs: Array) -> tuple[Array, Array]:
        before, after = self.states(recurrence, state, *inputs)
        if (site := self.name("att.state")) in self.window.sites:
            args = (before, *inputs)
            following = recurrence.update(*args)
            exact, got = (recurrence.comparable(each, following) for each in (following, after))
            allowed = tolerance(self.rounding(site), recurrence.update, exact, *args)
            self._judge(site, recurrence.update, args, exact, allowed, got, after)
        wkv = self("att.wkv", recurrence.read, before, after, *inputs)
        return wkv.reshape(len(wkv), -1), after[-1].copy()

    def _judge(
        self, site: str, op: Op, args: tuple[Any, ...], exact: Array, allowed: Array, got: Array, raw: Array
    ) -> None:
        # NaN and wild values spread to every later step and position, where nothing can be judged.
        positions = self._start + np.arange(len(got))
        self._sound_until = min(self._sound_until, self._wrecked_from.get(site, np.inf))
        sizes = np.abs(raw).reshape(len(raw), -1).max(-1)
        rounding, shown, inherited = self.rounding(site), self.window.shown(site), self._inherited.get(site)
        step = StepValues(
            rounding, op, args, exact, got, allowed, np.isfinite(sizes), inherited, self.as_stored(site)
        )
        overflowed = self._overflowed | (largest_weight(self.model, site) > rounding.out.largest)
        own, excesses = diagnose(step, shown & (positions < self._sound_until), self.window.flags, overflowed)
        if inherited is not None:
            # Where garbage would be within bounds, being within them says nothing.
            own[(own <= OWN_ERROR_LIMIT) & (OWN_ERROR_LIMIT * inherited > DECISIVE_SHARE * sizes)] = np.nan

        wrecked = (own > OWN_ERROR_LIMIT) & ~(sizes < WILD_VALUE)
        if wrecked.any():
            row = int(wrecked.argmax())
            self._sound_until = self._wrecked_from[site] = self._start + row
            own[row + 1 :] = np.nan
            excesses = [replace(each, count=1) for each in excesses if each.row <= row]
        for excess in excesses:
            self._add(
                SiteError(
                    site, self._order, self.window.calls[excess.row], self._start + excess.row, excess, op
                )
            )

        judged = int((~np.isnan(own)).sum())
        self.judged += judged
        self.not_judged += int(shown.sum()) - judged
        self.own_error[site] = np.fmax.reduce(own, initial=self.own_error.get(site, np.nan))
        self.largest[site] = np.max(sizes, initial=self.largest.get(site, 0.0))
        self.by_layer[layer_of(site), site.endswith("att.state")].add(self._start, own)
        self._order += 1

    def _add(self, fault: SiteError) -> None:
        key = (fault.site, fault.excess.cause, fault.excess.allowed)
        if first := self.faults.get(key):
            fault = replace(
                first, excess=replace(first.excess, count=first.excess.count + fault.excess.count)
            )
        self.faults[key] = fault
