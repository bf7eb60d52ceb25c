"""Judges a port's recorded calls: each step on the port's own values, and the logits of the whole run."""

import functools
from collections.abc import Sequence

import numpy as np

from harness.backends import joined
from harness.checks.base import CheckResult, ForwardCall
from harness.checks.layers.language import window_for
from harness.checks.layers.module_drift import ModuleDrift
from harness.checks.layers.report import RunDrift
from harness.checks.logits.judge import LogitJudge
from harness.checks.logits.language import LanguageReference
from harness.checks.ports.blocks import BlockCheck
from harness.core import Finding, Format, status_of
from harness.numerics import Shortcut
from harness.original import LOGITS
from harness.workloads import BlockwiseModel
from reference import Array


class PortCheck:
    def __init__(self, model: BlockwiseModel, dtype: Format, positions: int, names_are_guessed: bool) -> None:
        self._model, self._dtype, self._positions_read = model, dtype, 0
        self.window_size = positions if model.recurrent else window_for(model)
        self.blocks = BlockCheck(model, dtype, positions, names_are_guessed)
        self.drift = RunDrift(model.layers, positions)
        self._module_drift = ModuleDrift(model, self.drift)

    def judge_steps(self, calls: list[ForwardCall]) -> None:
        """Takes the next window. Its sites have the original's names."""
        outputs, whole = [call.output for call in calls], joined([call.output for call in calls])
        sites = {
            site: np.concatenate([output.sites[site] for output in outputs])
            for site, rows in outputs[0].sites.items()
            if all(
                site in output.sites and output.sites[site].shape[1] == rows.shape[1] for output in outputs
            )
        }
        if len(logits := whole.logits[len(whole.hidden) :]):
            sites[LOGITS] = logits
        self._module_drift.calls = calls
        self.blocks.add([token for call in calls for token in call.tokens], sites, whole.shortcuts)

    @functools.cached_property
    def logits(self) -> LogitJudge:
        """Made after the first window, which shows the GELU that the port uses."""
        reference = LanguageReference(self._model, self._dtype)
        return LogitJudge(reference.logits(self._module_drift.comparing), self._dtype)

    def advance(self, name: str, calls: list[ForwardCall], shortcuts: frozenset[Shortcut]) -> Array:
        """Runs the original by itself on that window, and returns its logits."""
        actual, exact, _ = self.logits.add_calls(name, calls, shortcuts)
        known = np.arange(len(exact)) >= sum(len(call.output.hidden) for call in calls)
        self.drift.add_logits(self._positions_read, actual, exact, known)
        self._positions_read += len(exact)
        return exact

    def result(self, findings: Sequence[Finding]) -> CheckResult:
        blocks = self.blocks
        return CheckResult(
            status_of(findings, decided=not blocks.undecided),
            (*findings, *blocks.warnings()),
            layers=self.drift.report(blocks, *blocks.worst(), blocks.sites()),
            modules=blocks.modules(self._module_drift.worst),
            coverage=blocks.coverage(),
            notes=blocks.all_notes(),
        )
