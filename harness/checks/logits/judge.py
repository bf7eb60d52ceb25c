"""Judges runs that show only logits, against the reference fed the same tokens."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from harness.checks.logits.cache import shared
from harness.checks.logits.simulation import Simulation
from harness.checks.logits.steps import ExactSteps
from harness.core import Finding
from harness.numerics import (
    BEYOND_LUCK,
    DECISIVE_SHARE,
    DRIFT_LIMIT,
    SIMULATIONS,
    Arithmetic,
    Shortcut,
    layer_of,
)
from reference import Array, Floats, Model, State, initial_state, run

WIDER_RANGE = "The dtype is at fault, not the backend: use bf16 or fp32."

FLUSH_ADVICE = "This backend flushes fp16 subnormals to zero. If small values matter, use bf16 or fp32."


@dataclass(frozen=True)
class LogitVerdict:
    right: bool | None
    """None if rounding alone moves the logits too far to tell."""
    ratio: float
    """The worst distance from the reference, as a multiple of the simulated drift."""
    finding: Finding | None = None


def distances(logits: Array | Floats, exact: Array | Floats, hidden: Sequence[int] = ()) -> Array:
    """For each position, the RMS and the largest difference: infinite if anything is not finite."""
    with np.errstate(all="ignore"):
        differences = (np.subtract(*rows, dtype=np.float64) for rows in zip(logits, exact, strict=True))
        both = np.array(
            [(np.sqrt(np.einsum("i,i", row, row) / len(row)), np.abs(row).max()) for row in differences]
        )
    both[list(hidden)] = 0
    return np.where(np.isnan(both), np.inf, both)


class LogitJudge:
    """Follows one sequence of tokens, a window at a time, for any number of named runs on it."""

    def __init__(self, model: Model, arithmetic: Arithmetic, exact: ExactSteps | None = None) -> None:
        self._model, self._arithmetic = model, arithmetic
        self._exact = exact or ExactSteps(model, arithmetic)
        self._watched = exact is not None
        self._state: State | None = None
        self._simulation = Simulation(model, arithmetic, draw=0)
        self._draws = 1
        self._windows: list[tuple[Sequence[int], frozenset[Shortcut]]] = []
        self._simulated: list[Array] = []
        self._spreads: list[Array] = []
        self._distances: dict[str, list[Array]] = defaultdict(list)

    def advance(self, tokens: Sequence[int], shortcuts: frozenset[Shortcut]) -> tuple[Array, Array]:
        """Returns the true logits, and for each position how far any one of them may honestly be off."""
        model, first = self._model, not self._windows

        def truth() -> tuple[Array, State, Array]:
            logits, state = run(self._exact, tokens, self._state)
            return logits, state, np.array([row.std() for row in logits])

        def simulate() -> tuple[Array, Simulation]:
            simulation = self._simulation.copy()
            return distances(simulation.advance(tokens, shortcuts), exact), simulation

        # Only a stream's start is worth keeping. A simulation holds a state and about as much noise.
        state_bytes = 8 * model.layers * (initial_state(model)[0].wkv.size + 32 * model.width)
        key = (tuple(tokens), self._exact.arithmetic.rescale_every)
        size = 8 * len(tokens) * model.vocab + state_bytes
        exact, self._state, spreads = (
            shared(model, key, truth, size) if first and not self._watched else truth()
        )
        rounding = (key, replace(self._arithmetic, notes=(), sampler="ours"), shortcuts)
        simulated, self._simulation = shared(model, rounding, simulate, state_bytes) if first else simulate()
        self._windows.append((tokens, shortcuts))
        self._simulated.append(simulated)
        self._spreads.append(spreads)
        return exact, DRIFT_LIMIT * _pooled(simulated)[:, 1]

    def record(self, name: str, apart: Array) -> None:
        """Takes the `distances` of the latest window."""
        self._distances[name].append(apart)

    def judge(self, name: str, thorough: bool = True) -> LogitVerdict:
        """`name` starts the finding's message. A run that is known to be wrong needs no `thorough` look."""
        apart = np.concatenate(self._distances[name])
        simulated = np.concatenate(self._simulated)
        while (
            thorough
            and self._draws < SIMULATIONS
            and DRIFT_LIMIT < _ratios(apart, simulated).max() < BEYOND_LUCK
        ):
            simulated = np.maximum(simulated, self._simulate_again())
            self._simulated = [simulated]
        ratios = _ratios(apart, simulated)
        worst = float(ratios.max())

        if worst > DRIFT_LIMIT:
            position = int((ratios > DRIFT_LIMIT).argmax())
            return LogitVerdict(False, worst, self._wrong(name, position, float(ratios[position])))
        allowed = DRIFT_LIMIT * _pooled(simulated)[:, 0]
        if np.median(allowed - DECISIVE_SHARE * np.concatenate(self._spreads)) > 0:
            return LogitVerdict(None, worst, self._undecided())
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

    def _undecided(self) -> Finding:
        message = (
            f"Honest {self._arithmetic.dtype.name} rounding moves this model's logits so far that runs which "
            "show only logits cannot be judged. Use a dtype with more digits."
        )
        return Finding("precision", "warning", message, code="logits_too_noisy")

    def _wrong(self, name: str, position: int, ratio: float) -> Finding:
        dtype = self._arithmetic.dtype.name
        overflow = self._simulation.overflow
        if overflow and overflow[0] <= position:
            position, site = overflow
            message = f"{site}, token {position}: the reference is beyond the range of {dtype}. {WIDER_RANGE}"
            return Finding(
                "overflow", "error", message, layer_of(site), site, position, code="reference_overflow"
            )
        if not np.isfinite(ratio):
            message = f"{name}, token {position}: the logits are not finite, though the reference's are."
            return Finding("non_finite", "error", message, position=position)
        message = (
            f"{name}, token {position}: the logits are {ratio:.3g} × as far from the reference as "
            f"simulated {dtype} rounding takes them; the limit is {DRIFT_LIMIT:g} ×."
        )
        return Finding("mismatch", "error", message, position=position)


def _pooled(simulated: Array) -> Array:
    """No position is held to less than the run's typical drift."""
    return np.maximum(simulated, np.sqrt(np.square(simulated).mean(0))) + np.finfo(np.float32).tiny


def _ratios(apart: Array, simulated: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return np.nan_to_num((apart / _pooled(simulated)).max(-1), nan=np.inf, posinf=np.inf)
