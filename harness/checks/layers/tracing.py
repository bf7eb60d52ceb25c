"""Judges a trace window by window, wherever it came from: own error, drift, and the logits as a whole."""

import numpy as np

from harness.checks.base import LONGEST_CALL
from harness.checks.layers.drift import Drift
from harness.checks.layers.replay import LayerReplay
from harness.checks.layers.series import bucket_size, figure
from harness.checks.layers.window import Window
from harness.checks.logits.judge import LogitJudge, LogitVerdict, distances
from harness.core import Layer, LayerReport, Site
from harness.numerics import OWN_ERROR_LIMIT, Arithmetic, Shortcut, layer_of
from reference import Array, Model, initial_state

TRACE_BYTES = 1 << 29
"""About how much of a trace is held before it is judged."""


def window_size(model: Model) -> int:
    per_layer = 32 * model.width + 2 * model.sizes["ffn"] + initial_state(model)[0].wkv.size
    return int(np.clip(TRACE_BYTES // (4 * (model.layers * per_layer + 4 * model.vocab)), 8, LONGEST_CALL))


class TraceJudge:
    def __init__(self, model: Model, arithmetic: Arithmetic, positions: int, name: str) -> None:
        """`name` is that of the traced run's own logits in `logits`."""
        self._model, self._positions, self._name = model, positions, name
        self.replay = LayerReplay(model, arithmetic, positions)
        self.drift = Drift(model, arithmetic, positions)
        self.logits = LogitJudge(model, arithmetic, self.drift)
        self.shows_sites: bool | None = None

    def judge_steps(self, window: Window) -> None:
        if self.shows_sites is None:
            self.shows_sites = set(window.sites) != {"head"}
        if self.shows_sites:
            self.replay.judge(window)

    def advance(self, window: Window, shortcuts: frozenset[Shortcut]) -> Array:
        """Runs the reference freely on the window's tokens, and returns its logits."""
        self.drift.window = window
        exact, _ = self.logits.advance(window.tokens, shortcuts)
        del self.drift.window
        hidden = np.flatnonzero(~window.shown("head")).tolist()
        self.logits.record(self._name, distances(window.sites.get("head", exact), exact, hidden))
        return exact

    def decides(self) -> bool:
        """Whether own error, by itself, is sharp enough for a pass."""
        return bool(self.shows_sites) and not (self.replay.unseen and self.replay.not_judged)

    def coverage(self) -> str | None:
        replay, compared = self.replay, self.drift.top_tokens_compared
        if self.shows_sites and not replay.unseen:
            return None
        if any(layer_of(site) is not None and site != "blocks.0.ln0" for site in replay.own_error):
            sites = len(replay.unseen | set(replay.own_error))
            share = (replay.judged + replay.not_judged) / (sites * self._positions)
            words = (
                f"{len(replay.own_error)} of {sites} sites were shown, which is {share:.1%} of all steps. "
                "Other steps are judged together with the next one shown, which is coarser."
            )
            if replay.not_judged:
                words += f" {replay.not_judged:,} of those shown could not be judged."
        else:
            words = (
                "Only logits were shown, so no step or layer can be named, and an error passes unless it is "
                "well beyond the rounding of the whole model."
            )
        if compared < self._positions:
            words += f" Logits were compared at {compared:,} of {self._positions:,} positions."
        return words

    def report(self, logits: LogitVerdict, repeat_identical: bool) -> LayerReport:
        replay, drift = self.replay, self.drift
        judged = {site: error for site, error in replay.own_error.items() if not np.isnan(error)}
        worst = max(judged, key=judged.__getitem__, default=None)
        return LayerReport(
            positions=self._positions,
            positions_per_bucket=bucket_size(self._positions),
            steps_judged=replay.judged,
            steps_not_judged=replay.not_judged,
            own_error=figure(judged[worst]) if worst else None,
            own_error_site=worst,
            own_error_limit=OWN_ERROR_LIMIT,
            untraced_drift_ratio=figure(logits.ratio),
            repeat_identical=repeat_identical,
            top_token_agreement=drift.top_tokens_agreeing / max(1, drift.top_tokens_compared),
            logit_drift=drift.logits.series(),
            kl_divergence=drift.divergence.series(),
            layers=tuple(
                Layer(
                    replay.by_layer[layer, False].series(),
                    replay.by_layer[layer, True].series(),
                    drift.residual[layer].series(),
                    drift.state[layer].series(),
                )
                for layer in range(self._model.layers)
            ),
            sites=tuple(
                Site(site, figure(error), figure(replay.largest[site]))
                for site, error in replay.own_error.items()
            ),
            logits_omitted=drift.top_tokens_compared < self._positions,
        )
