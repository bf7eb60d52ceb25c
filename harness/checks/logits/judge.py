"""Compares a run's logits with those of the reference on the same tokens."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from harness.backends import joined
from harness.checks.base import ForwardCall
from harness.checks.logits.cache import shared
from harness.checks.logits.simulation import Simulation
from harness.checks.logits.steps import ExactSteps
from harness.core import Finding
from harness.numerics import SIMULATIONS, Arithmetic, Shortcut, layer_of, thresholds
from reference import Array, Floats, Model, State, initial_state, run

WIDER_RANGE = "This is a limit of the dtype, not a bug in the backend. Use bf16 or fp32."
FLUSH_ADVICE = "This backend flushes fp16 subnormals to zero. If small values matter, use bf16 or fp32."


@dataclass(frozen=True)
class LogitVerdict:
    correct: bool | None
    """None if rounding alone changes the logits too much for them to be checked."""
    ratio: float
    """The worst distance from the reference, as a multiple of the simulated drift."""
    finding: Finding | None = None


def distances(logits: Array | Floats, exact: Array | Floats, hidden: Sequence[int] = ()) -> Array:
    """For each position, the RMS and the largest difference. Both are infinite if a value is not finite."""
    with np.errstate(all="ignore"):
        differences = (np.subtract(*rows, dtype=np.float64) for rows in zip(logits, exact, strict=True))
        both = np.array([(np.sqrt(np.einsum("i,i", d, d) / len(d)), np.abs(d).max()) for d in differences])
    both[list(hidden)] = 0
    return np.where(np.isnan(both), np.inf, both)


class LogitJudge:
    """Checks any number of named runs on one sequence of tokens, a window at a time."""

    def __init__(self, model: Model, arithmetic: Arithmetic, exact: ExactSteps | None = None) -> None:
        self._model, self._arithmetic = model, arithmetic
        self._exact = exact or ExactSteps(model, arithmetic)
        self._cacheable = exact is None
        self._state: State | None = None
        self._simulation = Simulation(model, arithmetic, draw=0)
        self._draws = 1
        self._windows: list[tuple[Sequence[int], frozenset[Shortcut]]] = []
        self._simulated: list[Array] = []
        self._spreads: list[Array] = []
        self._distances: dict[str, list[Array]] = defaultdict(list)

    def advance(self, tokens: Sequence[int], shortcuts: frozenset[Shortcut]) -> tuple[Array, Array]:
        """Returns the reference's logits, and for each position the tolerance of a single logit."""
        model, first = self._model, not self._windows

        def compute() -> tuple[Array, State, Array]:
            logits, state = run(self._exact, tokens, self._state)
            return logits, state, np.array([row.std() for row in logits])

        def simulate() -> tuple[Array, Simulation]:
            simulation = self._simulation.copy()
            return distances(simulation.advance(tokens, shortcuts), exact), simulation

        # Only the first window is worth caching. A simulation holds a state and about as much noise.
        state_bytes = 8 * model.layers * (initial_state(model)[0].wkv.size + 32 * model.width)
        key = (tuple(tokens), self._exact.arithmetic.rescale_every)
        size = 8 * len(tokens) * model.vocab + state_bytes
        cached = first and self._cacheable
        exact, self._state, spreads = shared(model, key, compute, size) if cached else compute()
        rounding = (key, replace(self._arithmetic, notes=(), sampler="built_in"), shortcuts)
        simulated, self._simulation = shared(model, rounding, simulate, state_bytes) if first else simulate()
        self._windows.append((tokens, shortcuts))
        self._simulated.append(simulated)
        self._spreads.append(spreads)
        return exact, thresholds.DRIFT_LIMIT * _pooled(simulated)[:, 1]

    def record(self, name: str, errors: Array) -> None:
        """Takes the `distances` of the latest window."""
        self._distances[name].append(errors)

    def add_calls(self, name: str, calls: Sequence[ForwardCall]) -> tuple[Floats, Array, Array]:
        """Advances and records, for a single run. Returns its logits, and then what `advance` returns."""
        output = joined([call.output for call in calls])
        exact, tolerance = self.advance([token for call in calls for token in call.tokens], output.shortcuts)
        self.record(name, distances(output.logits, exact, output.hidden))
        return output.logits, exact, tolerance

    def judge(self, name: str, thorough: bool = True) -> LogitVerdict:
        """`name` starts the finding's message. `thorough` runs more simulations before a narrow failure."""
        errors, simulated = np.concatenate(self._distances[name]), np.concatenate(self._simulated)
        ratios, limit = _ratios(errors, simulated), thresholds.DRIFT_LIMIT
        while thorough and self._draws < SIMULATIONS and limit < ratios.max() < thresholds.CERTAIN_DRIFT:
            simulated = np.maximum(simulated, self._simulate_again())
            self._simulated, ratios = [simulated], _ratios(errors, simulated)
        worst, tolerances = float(ratios.max()), limit * _pooled(simulated)

        if worst > limit:
            return LogitVerdict(False, worst, self._wrong(name, errors, ratios, tolerances))
        if np.median(tolerances[:, 0] - thresholds.DECISIVE_SHARE * np.concatenate(self._spreads)) > 0:
            text = (
                f"Normal {self._arithmetic.dtype.name} rounding changes this model's logits so much that a "
                "run cannot be checked by its logits alone. Use a more precise dtype."
            )
            return LogitVerdict(None, worst, Finding("precision", "warning", text, code="logits_too_noisy"))
        flushes = any("fp16 flushing" in shortcuts for _, shortcuts in self._windows)
        warning = Finding("precision", "warning", FLUSH_ADVICE, code="fp16_flushing")
        return LogitVerdict(True, worst, warning if flushes else None)

    def _simulate_again(self) -> Array:
        simulation = Simulation(self._model, self._arithmetic, self._draws)
        self._draws += 1
        state, parts = None, []
        for tokens, shortcuts in self._windows:
            exact, state = run(ExactSteps(self._model, self._arithmetic), tokens, state)
            parts.append(distances(simulation.advance(tokens, shortcuts), exact))
        return np.concatenate(parts)

    def _wrong(self, name: str, errors: Array, ratios: Array, tolerances: Array) -> Finding:
        """Describes the first position that is out of tolerance."""
        position = int((ratios.max(-1) > thresholds.DRIFT_LIMIT).argmax())
        dtype, overflow = self._arithmetic.dtype.name, self._simulation.overflow
        if overflow and overflow[0] <= position:
            token, site = overflow
            text = f"{site}, token {token}: the correct value is too large for {dtype}. {WIDER_RANGE}"
            return Finding("overflow", "error", text, layer_of(site), site, token, code="reference_overflow")
        if not np.isfinite(ratios[position]).all():
            text = f"{name}, token {position}: the logits hold NaN or infinity, but the reference's do not."
            return Finding("non_finite", "error", text, position=position)
        measure = int(ratios[position].argmax())
        text = (
            f"{name}, token {position}: the logits are wrong in {dtype}. They differ from the reference by "
            f"{errors[position, measure]:.3g} {('on average (RMS)', 'at the worst logit')[measure]}, "
            f"and rounding explains at most {tolerances[position, measure]:.3g}."
        )
        return Finding("mismatch", "error", text, position=position)


def _pooled(simulated: Array) -> Array:
    """Raises each position's simulated drift to at least the run's RMS drift."""
    return np.maximum(simulated, np.sqrt(np.square(simulated).mean(0))) + np.finfo(np.float32).tiny


def _ratios(errors: Array, simulated: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return np.nan_to_num(errors / _pooled(simulated), nan=np.inf, posinf=np.inf)
