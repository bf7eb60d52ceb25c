"""A window of consecutive tokens from a traced run. The engine may record any part of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from harness.checks.base import ForwardCall
from harness.checks.logits.steps import RoundedWeights
from harness.numerics import Mask, Quantised, Rounding, Shortcut, round_to
from reference import Array, Floats, Recurrence, State, run


@dataclass(frozen=True)
class Window:
    """Every array has one entry per position."""

    tokens: Sequence[int]
    sites: Mapping[str, Floats]
    calls: Sequence[int]
    flags: Sequence[frozenset[Shortcut]]
    gaps: Mapping[str, Mask] = field(default_factory=dict)
    """For each site that is only partly recorded, the positions that are missing."""

    def recorded(self, site: str) -> Mask:
        return ~self.gaps[site] if site in self.gaps else np.full(len(self.tokens), site in self.sites)

    def fully_recorded(self, site: str) -> bool:
        return site in self.sites and site not in self.gaps

    def values(self, site: str, shape: tuple[int, ...]) -> Array:
        return self.sites[site].astype(np.float64).reshape(shape)

    def filled(self, site: str, computed: Array) -> Array:
        """The recorded values, with `computed` at the positions that were not recorded."""
        if site not in self.sites:
            return computed
        values = self.values(site, computed.shape)
        if site in self.gaps:
            values[self.gaps[site]] = computed[self.gaps[site]]
        return values


def gather(calls: Sequence[ForwardCall], first_call: int) -> Window:
    """Moves the sites from the calls into a window. A site with one row is for its call's last position."""
    for call in calls:
        logits = call.output.logits
        call.output.sites["head"] = logits[-1:] if call.output.hidden else logits
    ends = np.cumsum([len(call.tokens) for call in calls])
    sites, gaps = {}, {}
    for name in dict.fromkeys(name for call in calls for name in call.output.sites):
        parts = [(end, call.output.sites.pop(name, None)) for end, call in zip(ends, calls, strict=True)]
        width = next(part[0].size for _, part in parts if part is not None)
        values, missing = np.zeros((ends[-1], width), np.float32), np.ones(ends[-1], bool)
        for end, part in parts:
            if part is not None:
                values[end - len(part) : end] = part.reshape(len(part), -1)
                missing[end - len(part) : end] = False
        sites[name] = values
        if missing.any():
            gaps[name] = missing
    return Window(
        tokens=[token for call in calls for token in call.tokens],
        sites=sites,
        calls=[number for number, call in enumerate(calls, first_call) for _ in call.tokens],
        flags=[call.output.shortcuts for call in calls for _ in call.tokens],
        gaps=gaps,
    )


class StepsFromTrace(RoundedWeights):
    """Runs the equations, but continues from the engine's own value wherever one was recorded."""

    state: State | None = None

    def rounding(self, site: str) -> Rounding:
        rounding, low_rank = super().rounding(site), self.model.tensors.get(site)
        return replace(rounding, weight_error=low_rank.error) if isinstance(low_rank, Quantised) else rounding

    def follow(self, window: Window) -> None:
        self.window = window
        _, self.state = run(self, window.tokens, self.state)
        del self.window

    def scan(self, recurrence: Recurrence, state: Array, *inputs: Array) -> tuple[Array, Array]:
        site = self.name("att.state")
        if self.state is None and self.model.has_tuned_state and site in self.window.sites:
            state = self._as_loaded(site, recurrence, state, inputs)
        after = self.window.filled(site, np.broadcast_to(state, (len(inputs[0]), *state.shape)))
        after = after if site in self.window.sites else np.array(after)
        for position in np.flatnonzero(~self.window.recorded(site)):
            earlier = after[position - 1] if position else state
            after[position] = self.unrecorded_state(recurrence, earlier, [x[position] for x in inputs])
        before = np.concatenate([state[None], after[:-1]])
        if site in self.window.sites:
            self.recorded_state(site, recurrence, (before, *inputs), after)
        wkv = self("att.wkv", recurrence.read, before, after, *inputs)
        return wkv.reshape(len(wkv), -1), after[-1].copy()

    def _as_loaded(self, site: str, recurrence: Recurrence, tuned: Array, inputs: Sequence[Array]) -> Array:
        """An engine may keep a tuned state exact, or round it to the dtype like a weight, as the `rwkv`
        package does. Returns whichever of the two leads nearer to the first state that was recorded."""
        first = int(self.window.recorded(site).argmax())
        recorded = self.window.sites[site][first].reshape(tuned.shape)

        def distance(state: Array) -> float:
            for position in range(first + 1):
                state = recurrence.update(state, *(x[position] for x in inputs))
            return float(np.linalg.norm(state - recorded))

        return min(tuned, round_to(self.arithmetic.dtype_at(site), tuned), key=distance)

    def recorded_state(self, site: str, recurrence: Recurrence, args: tuple[Array, ...], got: Array) -> None:
        """Called with the arguments of the state's update, and the engine's result, for every position."""

    def unrecorded_state(self, recurrence: Recurrence, state: Array, inputs: Sequence[Array]) -> Array:
        return recurrence.update(state, *inputs)
