"""A stretch of a traced run, of which an engine may show any part, and the equations following it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from harness.backends import ForwardOutput
from harness.checks.logits.steps import RoundedWeights
from harness.numerics import Mask, Shortcut
from reference import Array, Floats, Recurrence


@dataclass(frozen=True)
class Window:
    """Every array has one entry per position."""

    tokens: Sequence[int]
    sites: Mapping[str, Floats]
    calls: Sequence[int]
    flags: Sequence[frozenset[Shortcut]]
    gaps: Mapping[str, Mask] = field(default_factory=dict)
    """For a site that is shown at some positions only, the others."""

    def shown(self, site: str) -> Mask:
        return ~self.gaps[site] if site in self.gaps else np.full(len(self.tokens), site in self.sites)

    def whole(self, site: str) -> bool:
        return site in self.sites and site not in self.gaps

    def recorded(self, site: str, shape: tuple[int, ...]) -> Array:
        return self.sites[site].astype(np.float64).reshape(shape)

    def filled(self, site: str, computed: Array) -> Array:
        """What was recorded, and `computed` wherever nothing was."""
        if site not in self.sites:
            return computed
        values = self.recorded(site, computed.shape)
        if site in self.gaps:
            values[self.gaps[site]] = computed[self.gaps[site]]
        return values


@dataclass(frozen=True)
class TracedCall:
    number: int
    tokens: Sequence[int]
    output: ForwardOutput


def gather(calls: Sequence[TracedCall]) -> Window:
    """Takes the sites out of the calls. One that has a single row stands for its call's last position."""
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
        calls=[call.number for call in calls for _ in call.tokens],
        flags=[call.output.shortcuts for call in calls for _ in call.tokens],
        gaps=gaps,
    )


class StepsFromTrace(RoundedWeights):
    """The equations, put back on the candidate's own values wherever `window` shows them."""

    window: Window

    def states(self, recurrence: Recurrence, state: Array, *inputs: Array) -> tuple[Array, Array]:
        """The state before and after each position."""
        site = self.name("att.state")
        after = self.window.filled(site, np.broadcast_to(state, (len(inputs[0]), *state.shape)))
        if not self.window.whole(site):
            after = np.array(after) if site not in self.window.sites else after
            for position in np.flatnonzero(~self.window.shown(site)):
                earlier = after[position - 1] if position else state
                after[position] = self.unseen_state(recurrence, earlier, [x[position] for x in inputs])
        return np.concatenate([state[None], after[:-1]]), after

    def unseen_state(self, recurrence: Recurrence, state: Array, inputs: Sequence[Array]) -> Array:
        return recurrence.update(state, *inputs)
