"""Recomputes every step in fp64 from the engine's own recorded inputs, so that no error is inherited."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from harness import numerics
from harness.backends import BadWrite
from harness.checks.layers.series import Worst
from harness.checks.layers.unrecorded import UnrecordedSteps
from harness.checks.layers.window import StepsFromTrace, Window
from harness.numerics import OWN_ERROR_LIMIT, Arithmetic, Cause, OutOfTolerance, thresholds
from harness.workloads import outline
from reference import Array, Model, Op, Recurrence, largest_weight


@dataclass(frozen=True)
class SiteError:
    site: str
    order: int
    """The site's index in the forward pass."""
    call: int
    position: int
    detail: OutOfTolerance
    op: Op | None = None
    bad_write: BadWrite | None = None
    """Given instead of `op` if it is the cause. `detail` then only says that this is a mismatch."""


class LayerReplay(StepsFromTrace):
    def __init__(self, model: Model, arithmetic: Arithmetic, positions: int) -> None:
        super().__init__(model, arithmetic)
        self.errors: dict[tuple[str, Cause, bool], SiteError] = {}
        self.own_error: dict[str, float] = {}
        self.largest: dict[str, float] = {}
        self.ops: dict[str, Op] = {}
        """The kind of step at each site that was checked."""
        self.by_layer: dict[tuple[int | None, bool], Worst] = defaultdict(lambda: Worst(positions))
        """Keyed by layer, and by whether it is the state's own error."""
        self.checked = self.not_checked = self._start = 0
        self.unrecorded: set[str] = set()
        """The sites that were not recorded at one or more positions."""
        self._unusable_from: dict[str, int] = {}
        self._sites = list(outline(model))
        self._unrecorded_steps: UnrecordedSteps | None = None

    def check(self, window: Window) -> None:
        self.unrecorded |= {site for site in self._sites if not window.fully_recorded(site)}
        if self.unrecorded and not self._unrecorded_steps:
            self._unrecorded_steps = UnrecordedSteps(self.model, self.arithmetic, self.state)
        self._inherited = self._unrecorded_steps.inherited(window) if self._unrecorded_steps else {}
        if isinstance(table := self.model.tensors["emb.weight"], numerics.Quantised):
            self._inherited["emb"] = table.error[list(window.tokens)]
        self._order, self._usable_until = 0, np.inf
        self._overflowed = np.zeros(len(window.tokens), bool)
        self.follow(window)
        self._start += len(window.tokens)

    def compute(self, site: str, op: Op, *args: Any) -> Array:
        if site not in self.window.sites:
            exact = op(*args)
            sizes = np.maximum(_largest_by_position(exact), largest_weight(self.model, site))
            self._overflowed |= sizes > self.arithmetic.site_format(site).largest
            self._order += 1
            return exact
        exact, tolerance = numerics.with_tolerance(self.rounding(site), op, *args)
        got = self.window.filled(site, exact)
        self._check_site(site, op, args, exact, tolerance, got, got)
        return got

    def recorded_state(self, site: str, recurrence: Recurrence, args: tuple[Array, ...], got: Array) -> None:
        following = recurrence.update(*args)
        exact, rescaled = (recurrence.comparable(state, following) for state in (following, got))
        tolerance = numerics.tolerance(self.rounding(site), recurrence.update, exact, *args)
        self._check_site(site, recurrence.update, args, exact, tolerance, rescaled, got)

    def _check_site(
        self, site: str, op: Op, args: tuple[Any, ...], exact: Array, tolerance: Array, got: Array, raw: Array
    ) -> None:
        # NaN and huge values spread to every later step and position, so those cannot be checked.
        self._usable_until = min(self._usable_until, self._unusable_from.get(site, np.inf))
        usable = self._start + np.arange(len(got)) < self._usable_until
        sizes, window = _largest_by_position(raw), self.window
        rounding, recorded, inherited = self.rounding(site), window.recorded(site), self._inherited.get(site)
        step = numerics.Comparison(
            exact,
            got,
            rounding,
            lambda r: numerics.tolerance(r, op, exact, *args),
            lower_bounds=[tolerance],
            shortcuts=numerics.shortcuts_in(rounding, op),
            finite=np.isfinite(sizes),
            inherited=inherited,
            as_stored=self.as_stored(site),
            recompute=lambda nudge: op(*(nudge(x) if isinstance(x, np.ndarray) else x for x in args)),
            allowed_bias=lambda: rounding.product(args[0].shape[-1]),
        )
        overflowed = self._overflowed | (largest_weight(self.model, site) > rounding.out.largest)
        own, details = numerics.judge(step, window.flags, recorded & usable, overflowed)
        if inherited is not None:
            # If the tolerance is so wide that garbage would pass, the step counts as not checked.
            too_wide = OWN_ERROR_LIMIT * inherited > thresholds.DECISIVE_SHARE * sizes
            own[too_wide & (own <= OWN_ERROR_LIMIT)] = np.nan

        unusable = (own > OWN_ERROR_LIMIT) & ~(sizes < thresholds.HUGE_VALUE)
        if unusable.any():
            row = int(unusable.argmax())
            self._usable_until = self._unusable_from[site] = self._start + row
            own[row + 1 :] = np.nan
            details = [replace(detail, count=1) for detail in details if detail.row <= row]
        for detail in details:
            row = detail.row
            error = SiteError(site, self._order, window.calls[row], self._start + row, detail, op)
            if first := self.errors.get(key := (site, detail.cause, detail.allowed)):
                error = replace(first, detail=replace(first.detail, count=first.detail.count + detail.count))
            self.errors[key] = error

        checked = int((~np.isnan(own)).sum())
        self.checked += checked
        if checked:
            self.ops[site] = op
        self.not_checked += int(recorded.sum()) - checked
        self.own_error[site] = np.fmax.reduce(own, initial=self.own_error.get(site, np.nan))
        self.largest[site] = np.max(sizes, initial=self.largest.get(site, 0.0))
        self.by_layer[numerics.layer_of(site), site.endswith("att.state")].add(self._start, own)
        self._order += 1


def _largest_by_position(values: Array) -> Array:
    rows = values.reshape(len(values), -1)
    return np.abs(np.maximum(rows.max(-1), -rows.min(-1)))
