"""Checks a trace, from an engine or a file, a window at a time: own error, drift and logits."""

import numpy as np

from harness.checks.base import LONGEST_CALL
from harness.checks.layers.drift import Drift
from harness.checks.layers.replay import LayerReplay
from harness.checks.layers.series import bucket_size, figure
from harness.checks.layers.window import Window
from harness.checks.logits.base import distances
from harness.checks.logits.judge import LogitJudge, LogitVerdict
from harness.checks.logits.rwkv import RwkvLogits
from harness.core import Layer, LayerReport, Site
from harness.numerics import OWN_ERROR_LIMIT, Arithmetic, Shortcut, layer_of
from reference import Array, Model, initial_state

TRACE_BYTES = 1 << 29
"""Roughly how much of a trace is kept in memory before it is checked."""


def window_size(model: Model) -> int:
    per_layer = 32 * model.width + 2 * model.sizes["ffn"] + initial_state(model)[0].wkv.size
    return int(np.clip(TRACE_BYTES // (4 * (model.layers * per_layer + 4 * model.vocab)), 8, LONGEST_CALL))


class TraceJudge:
    def __init__(self, model: Model, arithmetic: Arithmetic, positions: int, name: str) -> None:
        """`name` is what the traced run is called in `self.logits`."""
        self._model, self._positions, self._name = model, positions, name
        self.replay = LayerReplay(model, arithmetic, positions)
        self.drift = Drift(model, arithmetic, positions)
        self._reference = RwkvLogits(model, arithmetic, self.drift)
        self.logits = LogitJudge(model, arithmetic, self._reference)
        self.has_sites: bool | None = None

    def judge_steps(self, window: Window) -> None:
        if self.has_sites is None:
            self.has_sites = set(window.sites) != {"head"}
        if self.has_sites:
            self.replay.check(window)

    def advance(self, window: Window, shortcuts: frozenset[Shortcut], untraced: int | None = None) -> Array:
        """Runs the reference on the window's tokens, and returns its logits.

        `untraced` is how many positions the untraced runs have, if they stop early.
        """
        self.drift.window = window
        if self.has_sites and untraced:  # The steps decide for the traced run, so its logits are not judged.
            self._reference.simulated_positions = untraced
            if self.drift.positions >= untraced:
                exact = self._reference.advance_exactly(window.tokens)
            else:
                exact, _ = self.logits.advance(window.tokens, shortcuts)
        else:
            exact, _ = self.logits.advance(window.tokens, shortcuts)
            hidden = np.flatnonzero(~window.recorded("head")).tolist()
            self.logits.record(self._name, distances(window.sites.get("head", exact), exact, hidden))
        del self.drift.window
        return exact

    def decides(self) -> bool:
        """Whether the steps' own errors are enough for a pass, without a verdict on the logits."""
        return bool(self.has_sites) and not (self.replay.unrecorded and self.replay.not_checked)

    def coverage(self) -> str | None:
        """Says what the check could not cover. None if every step was recorded."""
        replay, compared = self.replay, self.drift.top_tokens_compared
        if self.has_sites and not replay.unrecorded:
            return None
        if any(layer_of(site) is not None and site != "blocks.0.ln0" for site in replay.own_error):
            sites = len(replay.unrecorded | set(replay.own_error))
            share = (replay.checked + replay.not_checked) / (sites * self._positions)
            text = (
                f"{len(replay.own_error)} of {sites} sites were recorded ({share:.1%} of all steps). Each "
                "other step is checked together with the next recorded one, so a small error in it can pass."
            )
            if replay.not_checked:
                text += f" {replay.not_checked:,} of the recorded steps could not be checked."
        else:
            text = (
                "Only logits were recorded, so no step or layer can be named as the cause of an error. "
                "An error is found only if it is much larger than the rounding error of the whole model."
            )
        if compared < self._positions:
            text += f" Logits were compared at {compared:,} of {self._positions:,} positions."
        return text

    def report(self, logits: LogitVerdict, repeat_identical: bool) -> LayerReport:
        replay, drift = self.replay, self.drift
        checked = {site: error for site, error in replay.own_error.items() if not np.isnan(error)}
        worst = max(checked, key=checked.__getitem__, default=None)
        return LayerReport(
            positions=self._positions,
            positions_per_bucket=bucket_size(self._positions),
            steps_judged=replay.checked,
            steps_not_judged=replay.not_checked,
            own_error=figure(checked[worst]) if worst else None,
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
