"""The layer check's report, for any kind of model. Its drift is for information, and decides no verdict."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Protocol

import numpy as np

from harness.checks.layers.series import Worst, bucket_size
from harness.core import Layer, LayerReport, Site
from harness.numerics import OWN_ERROR_LIMIT, Mask
from reference import Array, Floats, by_rows


class JudgedSteps(Protocol):
    checked: int
    not_checked: int
    by_layer: dict[tuple[int | None, bool], Worst]
    """The own errors by layer, and by whether they are the state's."""


class RunDrift:
    """How far a traced run is from the reference at each position, as a relative RMS error."""

    def __init__(self, layers: int, positions: int) -> None:
        self._layers, self._positions = layers, positions
        self.outputs: dict[int | None, Worst] = defaultdict(lambda: Worst(positions))
        self.states: dict[int | None, Worst] = defaultdict(lambda: Worst(positions))
        """Both are by layer."""
        self._logits, self._divergence = Worst(positions), Worst(positions)
        self.logits_compared = self._top_tokens_agreeing = 0

    @np.errstate(all="ignore")
    def add_logits(self, start: int, actual: Array | Floats, exact: Array, known: Mask | None = None) -> None:
        """`known` marks the positions at which the engine gave logits, if not all."""
        known = np.ones(len(exact), bool) if known is None else known
        self._logits.add(start, np.where(known, by_rows(relative, actual, exact), np.nan))
        self._divergence.add(start, np.where(known, by_rows(divergence, actual, exact), np.nan))
        agree = (actual.argmax(-1) == exact.argmax(-1)) & np.isfinite(actual).all(-1)
        self._top_tokens_agreeing += int(agree[known].sum())
        self.logits_compared += int(known.sum())

    def report(
        self, steps: JudgedSteps, site: str | None, worst: float | None, sites: Iterable[Site]
    ) -> LayerReport:
        """`worst` is the highest own error, at `site`. `LayerCheck` adds what the untraced runs showed."""
        return LayerReport(
            positions=self._positions,
            positions_per_bucket=bucket_size(self._positions),
            steps_judged=steps.checked,
            steps_not_judged=steps.not_checked,
            own_error=worst,
            own_error_site=site,
            own_error_limit=OWN_ERROR_LIMIT,
            untraced_drift_ratio=None,
            repeat_identical=True,
            top_token_agreement=self._top_tokens_agreeing / max(1, self.logits_compared),
            logit_drift=self._logits.series(),
            kl_divergence=self._divergence.series(),
            layers=tuple(
                Layer(
                    steps.by_layer[layer, False].series(),
                    steps.by_layer[layer, True].series(),
                    self.outputs[layer].series(),
                    self.states[layer].series(),
                )
                for layer in range(self._layers)
            ),
            sites=tuple(sites),
            logits_omitted=self.logits_compared < self._positions,
        )


def divergence(got: Array | Floats, exact: Array) -> Array:
    """The KL divergence at each position, from logits."""
    expected, actual = _log_softmax(exact), _log_softmax(np.asarray(got, np.float64))
    return np.maximum(_or_infinite((np.exp(expected) * (expected - actual)).sum(-1)), 0)


def _log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def relative(got: Array | Floats, exact: Array) -> Array:
    size = np.maximum(np.linalg.norm(exact, axis=-1), np.finfo(np.float64).tiny)
    return _or_infinite(np.linalg.norm(got - exact, axis=-1) / size)


def _or_infinite(values: Array) -> Array:
    return np.where(np.isnan(values), np.inf, values)
