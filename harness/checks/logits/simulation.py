"""The reference with simulated rounding: how far a correct backend's logits are expected to drift."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from harness.checks.logits.steps import RoundedWeights
from harness.numerics import (
    WITH_FUNCTIONS,
    A,
    Arithmetic,
    Shortcut,
    SimulatedRounding,
    largest_partial_sums,
    round_to,
    taking_all,
    thresholds,
)
from reference import Array, Floats, Model, Op, Recurrence, State, largest_weight, ops, run


class Simulation(RoundedWeights):
    """Rounds every site as the engine does, and adds noise for the roundings inside each step."""

    def __init__(self, model: Model, arithmetic: Arithmetic, draw: int) -> None:
        super().__init__(model, arithmetic)
        self.overflow: tuple[int, str] | None = None
        """The first position and site where a value was too large for the dtype."""
        self._simulated = SimulatedRounding(draw)
        self._state: State | None = None
        self._start = 0

    def advance(self, tokens: Sequence[int], shortcuts: frozenset[Shortcut]) -> Array:
        self._simulated = replace(self._simulated, shortcuts=shortcuts)
        logits, self._state = run(self, tokens, self._state)
        self._start += len(tokens)
        return logits

    def widen(self, tensor: str, values: Floats) -> Array:
        return self._simulated.flushed(super().widen(tensor, values), self.arithmetic.weight_format(tensor))

    def compute(self, site: str, op: Op, *args: Any) -> Array:
        if op is not ops.linear:
            return self._rounded(site, op, op(*args), 0, _centring_error(*args) if op is ops.norm else 0.0)
        x, weight_error = args[0], self.rounding(site).weight_error
        restoring = 0.0 if weight_error is None else np.linalg.norm(x, axis=-1, keepdims=True) * weight_error
        return self._rounded(site, op, op(*args), x.shape[-1], restoring, lambda: largest_partial_sums(*args))

    def scan(self, recurrence: Recurrence, state: Array, *inputs: Array) -> tuple[Array, Array]:
        wkv, state = super().scan(recurrence, state, *inputs)
        terms = state.shape[-1] if state.ndim == 3 else 0
        return self._rounded(self.name("att.wkv"), recurrence.read, wkv, terms), state

    def next_state(self, position: int, recurrence: Recurrence, state: Array) -> Array:
        return round_to(self.arithmetic.site_format(self.name("att.state")), state)

    def _rounded(
        self,
        site: str,
        op: Op,
        y: Array,
        terms: int,
        more: Array | float = 0.0,
        partial_sums: Callable[[], Array | float] = float,
    ) -> Array:
        """`terms` is the length of the step's sums, if it is a matmul. `more` is any further error."""
        r, simulated = self.as_stored(site) or self.rounding(site), self._simulated
        if op is not ops.copy:
            estimated = "fast-math" in simulated.shortcuts and op in WITH_FUNCTIONS
            error = np.abs(y)
            error *= r.u + (thresholds.FAST_MATH_ERROR if estimated else thresholds.EXP_ULPS * A)
            error += more
            if terms:
                size = np.sqrt(np.einsum("ij,ij->i", y, y) / y.shape[1])[:, None]
                cheaper = taking_all(r if op is ops.linear else r.of_fp32(), op, simulated.shortcuts)
                y, of_sums = simulated.product(y, cheaper, terms, size, partial_sums)
                narrow = r.dtype.roundoff if r.narrow_recurrence and op is not ops.linear else 0.0
                error += of_sums + narrow * size
            error *= simulated.noise(site, y.shape[1:])
            y = np.add(error, y, out=error)
        y = simulated.stored(y, r.out)

        rows = y.reshape(len(y), -1)
        beyond = np.maximum(rows.max(-1), -rows.min(-1)) > r.out.largest
        if op is not ops.copy and largest_weight(self.model, site) > r.out.largest:
            beyond[:] = True
        if beyond.any() and (self.overflow is None or self._start + beyond.argmax() < self.overflow[0]):
            self.overflow = (self._start + int(beyond.argmax()), site)
        return y


def _centring_error(x: Array, weight: Array, bias: Array, groups: int, eps: float) -> Array:
    """A norm rounds its mean in fp32, and again when it scales it. That matters if the mean is large."""
    g = x.reshape(len(x), groups, -1)
    scaled_mean = g.mean(-1) / np.sqrt(g.var(-1) + eps)
    return 2 * A * np.abs(scaled_mean.repeat(g.shape[-1], -1).reshape(x.shape) * weight)
