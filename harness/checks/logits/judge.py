"""Compares a run's logits with those of the reference on the same tokens."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.backends import joined
from harness.checks.base import ForwardCall
from harness.checks.logits.base import ReferenceLogits, distances, shifted
from harness.checks.logits.ggml import GgufLogits
from harness.core import Finding, Format
from harness.numerics import SIMULATIONS, Shortcut, judge_drift, layer_of, thresholds
from reference import Array, Floats

WIDER_RANGE = "This is a limit of the dtype, not a bug in the backend. Use bf16 or fp32."
_WIDER_CACHE = "This is not a bug in the backend. In llama.cpp, try --cache-type-k bf16 --cache-type-v bf16."
FLUSH_ADVICE = "This backend flushes fp16 subnormals to zero. If small values matter, use bf16 or fp32."


@dataclass(frozen=True)
class LogitVerdict:
    correct: bool | None
    """None if rounding alone changes the logits too much for them to be checked."""
    ratio: float
    """The worst distance from the reference, as a multiple of the simulated drift."""
    finding: Finding | None = None


class LogitJudge:
    """Checks any number of named runs on one sequence of tokens, a window at a time."""

    def __init__(self, reference: ReferenceLogits, dtype: Format) -> None:
        self.reference, self._dtype = reference, dtype.name
        self._draws, self._flushes = 1, False
        self._ruin = reference.ruin if isinstance(reference, GgufLogits) else None
        self._simulated: list[Array] = []
        self._spreads: list[Array] = []
        self._distances: dict[str, list[Array]] = defaultdict(list)

    def advance(self, tokens: Sequence[int], shortcuts: frozenset[Shortcut]) -> tuple[Array, Array]:
        """Returns the reference's logits, and for each position the tolerance of a single logit."""
        exact, spreads, simulated = self.reference.advance(tokens, shortcuts)
        self._flushes |= "fp16 flushing" in shortcuts
        self._simulated.append(simulated)
        self._spreads.append(spreads)
        return exact, thresholds.DRIFT_LIMIT * _pooled(simulated)[:, 1]

    def aligned(self, exact: Any, logits: Floats) -> Array:
        """What to compare these logits with. In a quantised model, most of the noise is in their mean."""
        return shifted(exact, logits) if self.reference.is_quantised else exact

    def record(self, name: str, errors: Array) -> None:
        """Takes the `distances` of the latest window."""
        self._distances[name].append(errors)

    def recorded(self, name: str) -> Array:
        return np.concatenate(self._distances[name])

    def shares(self, name: str) -> Array:
        """The RMS error at each position, as a share of the standard deviation of the reference's logits."""
        errors, spreads = self.recorded(name)[:, 0], np.concatenate(self._spreads)
        return errors / np.maximum(spreads[: len(errors)], np.finfo(np.float32).tiny)

    @np.errstate(all="ignore")
    def add_calls(
        self, name: str, calls: Sequence[ForwardCall], shortcuts: frozenset[Shortcut] | None = None
    ) -> tuple[Floats, Array, Array]:
        """Advances and records, for a single run. Returns its logits, and then what `advance` returns."""
        output = joined([call.output for call in calls])
        tokens = [token for call in calls for token in call.tokens]
        exact, tolerance = self.advance(tokens, output.shortcuts if shortcuts is None else shortcuts)
        if self._ruin:
            self._ruin.keep(calls, exact)
        exact = self.aligned(exact, output.logits)
        self.record(name, distances(output.logits, exact, output.hidden))
        return output.logits, exact, tolerance

    def judge(self, name: str, thorough: bool = True) -> LogitVerdict:
        """`name` starts the finding's message. `thorough` is for a run that is not yet known to be wrong:
        more simulations are run before a narrow failure, and the dtype may be blamed."""
        errors = self.recorded(name)
        verdict = judge_drift(errors, self._usual_drifts(thorough), np.concatenate(self._spreads))
        worst = float(verdict.ratios.max())
        if verdict.correct is False:
            return LogitVerdict(False, worst, self._wrong(name, errors, verdict.ratios, verdict.limits))
        if self._ruin and (ruin := self._ruin.finding(self.shares(name), explains=thorough)):
            return LogitVerdict(False if ruin.severity == "error" else None, worst, ruin)
        if verdict.correct is None:
            may_blame_dtype = thorough and not self.reference.is_quantised
            return LogitVerdict(None, worst, self._too_noisy(name, may_blame_dtype))
        warning = Finding("precision", "warning", FLUSH_ADVICE, code="fp16_flushing")
        return LogitVerdict(True, worst, warning if self._flushes else None)

    def _usual_drifts(self, thorough: bool) -> Iterator[Array]:
        """The worst of the simulations so far, and then again after each further one."""
        yield _pooled(simulated := np.concatenate(self._simulated))
        while thorough and self._draws < SIMULATIONS:
            simulated = np.maximum(simulated, self.reference.simulate_again(self._draws))
            self._simulated, self._draws = [simulated], self._draws + 1
            yield _pooled(simulated)

    def _too_noisy(self, name: str, may_blame_dtype: bool) -> Finding:
        """Rounding may ruin the logits. If it did so at most positions, that is an error of the dtype."""
        dtype, shares = self._dtype, self.shares(name)
        shares = shares[shares > 0]  # 0 if not recorded.
        if may_blame_dtype and len(shares) and (share := np.median(shares)) > thresholds.DECISIVE_SHARE:
            text = (
                f"{dtype} ruins this model's output: the logits are off by {share:.0%} of their standard "
                "deviation. Normal rounding can cause that much. Use a more precise dtype."
            )
            return Finding("precision", "error", text, code="logits_too_noisy")
        text = (
            f"Normal {dtype} rounding changes this model's logits so much that a "
            "run cannot be checked by its logits alone. Use a more precise dtype."
        )
        if self._ruin:
            text = (
                "llama.cpp's normal rounding may change this model's logits so much that a run cannot be "
                "checked by its logits alone. Use a more precise cache or file, or --flash-attn off."
            )
        return Finding("precision", "warning", text, code="logits_too_noisy")

    def _wrong(self, name: str, errors: Array, ratios: Array, tolerances: Array) -> Finding:
        """Describes the first position that is out of tolerance."""
        position = int((ratios.max(-1) > thresholds.DRIFT_LIMIT).argmax())
        dtype, overflow = self._dtype, self.reference.overflow
        if overflow and overflow[0] <= position:
            token, site = overflow
            dtype, advice = ("fp16", _WIDER_CACHE) if self.reference.is_quantised else (dtype, WIDER_RANGE)
            text = f"{site}, token {token}: the correct value is too large for {dtype}. {advice}"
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
