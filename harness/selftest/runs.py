"""Runs the ordinary checks with a fault or a variant planted, and scores what they say."""

import contextlib
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from harness.backends import Candidate, EnginePool, backend_for, backend_named, survey_devices
from harness.checks import ProbeSettings, Progress
from harness.core import EngineFailure, Run, RunOptions
from harness.faults import Fault, Plant
from harness.runner import ALL_CHECKS, OPS, PlannedRun, Request, free_log, run_case
from harness.selftest import mlx, rivals, variants
from harness.selftest.results import Score, ScoredRun
from harness.selftest.training import score_training
from harness.sweep import load_known_bugs
from harness.workloads import LanguageSource, Workload, require_transformers, with_random_prompt
from reference import InputError

PROMPT_TOKENS, TOKENS = 9, 8
TIMEOUT = 120.0
_HANG_TIMEOUT = 10.0
"""The timeout for the one fault that is known never to return."""


@dataclass(frozen=True)
class SelfTestRunner:
    pool: EnginePool
    device: str
    folder: Path
    simulate_as: str | None = None

    def fault(self, fault: Fault, dtype: str, seed: int, progress: Progress) -> ScoredRun:
        if fault.recipe:
            return self.training(fault.recipe, seed, progress, fault)
        if fault.library == "mlx":
            return self._fault_in_mlx(fault, dtype, seed, progress)
        device = fault.device or self.device
        candidate = Candidate(device, dtype, engine=backend_for(device).name, **fault.opencl_options)
        workload = with_random_prompt(fault.model, seed, PROMPT_TOKENS)
        self.pool.timeout = _HANG_TIMEOUT if fault.shows_as == ("timeout",) else TIMEOUT
        run, other_rules = self._check(workload, candidate, fault.plant, seed, progress)
        if fault.op and _fault_outcome(fault, run) in ("missed", "wrong kind"):
            # A probe's cases depend on the seed alone, so a run of all the probes would say the same.
            rows = frozenset({(fault.op, dtype), (fault.op, "int64")})
            probed = self._run(PlannedRun(None, candidate), fault.plant, seed, progress, rows=rows)
            run = run if _fault_outcome(fault, probed) == "missed" else probed
        scored = _scored_run(fault.name, workload.info.name, run, _fault_outcome(fault, run), other_rules)
        return replace(scored, expected_site=fault.site)

    def _fault_in_mlx(self, fault: Fault, dtype: str, seed: int, progress: Progress) -> ScoredRun:
        """On MLX's own default device. The result's device is `mlx`, since torch has a `cpu` too."""
        survey = survey_devices(self.pool, backend := backend_named(fault.library))
        blank = ScoredRun(fault.name, fault.preset, backend.name, dtype, seed, "not run")
        if not survey.devices:
            return replace(blank, reason=survey.absent[0].reason)
        options = RunOptions(prompt_tokens=PROMPT_TOKENS, tokens=TOKENS, seed=seed)
        with tempfile.TemporaryDirectory() as spare:
            try:
                workload = mlx.workload_for(fault, dtype, options, self.pool, Path(spare))
            except (InputError, EngineFailure) as error:
                return replace(blank, reason=f"{fault.preset} cannot be prepared for MLX: {error}")
            candidate = Candidate(survey.devices[0], dtype, engine=backend.name)
            run = self._run(PlannedRun(workload, candidate), fault.plant, seed, progress)
        scored = _scored_run(fault.name, workload.info.name, run, _fault_outcome(fault, run), {})
        return replace(scored, device=backend.name, expected_site=fault.site)

    def correct(self, seed: int, models: Sequence[str], progress: Progress) -> ScoredRun:
        variant, dtype, source = variants.draw(seed, models)
        workload = with_random_prompt(source, seed, PROMPT_TOKENS)
        run, other_rules = self._check(
            workload, variant.candidate(self.device, dtype), variant.plant, seed, progress
        )
        return _scored_run(variant.name, workload.info.name, run, _correct_outcome(run), other_rules)

    def transformer(
        self, source: LanguageSource, dtype: str, seed: int, progress: Progress, fault: Fault | None = None
    ) -> ScoredRun:
        name = f"{fault.name}, in a transformer" if fault else "a model from transformers"
        try:
            require_transformers(source.place)
        except InputError as error:
            return ScoredRun(name, source.place, self.device, dtype, seed, "not run", reason=str(error))
        workload, plant = with_random_prompt(source, seed, PROMPT_TOKENS), fault.plant if fault else None
        run, other_rules = self._check(workload, Candidate(self.device, dtype), plant, seed, progress)
        outcome = _fault_outcome(fault, run) if fault else _correct_outcome(run)
        scored = _scored_run(name, workload.info.name, run, outcome, other_rules)
        return replace(scored, expected_site=fault.site if fault else None)

    def correct_ops(self, dtype: str, seed: int, progress: Progress) -> ScoredRun:
        run = self._run(PlannedRun(None, Candidate(self.device, dtype)), None, seed, progress)
        return _scored_run("the op probes", OPS, run, _correct_outcome(run), {})

    def training(self, recipe: str, seed: int, progress: Progress, fault: Fault | None = None) -> ScoredRun:
        progress("training", 0.0)
        return score_training(self.pool, self.device, seed, recipe, fault, self.simulate_as)

    def _check(
        self, workload: Workload, candidate: Candidate, plant: Plant | None, seed: int, progress: Progress
    ) -> tuple[Run, dict[str, bool]]:
        recorder = rivals.LogitRecorder()
        run = self._run(PlannedRun(workload, candidate), plant, seed, progress, recorder)
        self.pool.timeout = TIMEOUT
        # Every rule notices a crash or an unsupported op.
        if run.verdict in ("crash", "timeout", "unsupported") or not recorder.tokens:
            return run, dict.fromkeys(rivals.RULES, True)
        # An old torch cannot make the fp16 run that the other rules compare with.
        with contextlib.suppress(EngineFailure):
            return run, rivals.failed_rules(recorder, workload, candidate.dtype, seed, self.pool)
        return run, {}

    def _run(
        self,
        case: PlannedRun,
        plant: Plant | None,
        seed: int,
        progress: Progress,
        recorder: rivals.LogitRecorder | None = None,
        rows: frozenset[tuple[str, str]] = frozenset(),
    ) -> Run:
        case = replace(case, candidate=replace(case.candidate, simulate_as=self.simulate_as))
        options = RunOptions(tokens=TOKENS, seed=seed)
        probing = ProbeSettings(known=load_known_bugs(()), rows=rows)
        request = Request(options, case.candidate, (case.candidate.dtype,), ALL_CHECKS, plant, probing)
        return run_case(request, case, self.pool, self.folder, free_log(self.folder), progress, recorder)


def _fault_outcome(fault: Fault, run: Run) -> Score:
    kinds = [finding.kind for finding in run.findings if not finding.known_bug]
    if kinds[:1] == [fault.shows_as[0]] and set(kinds) >= set(fault.shows_as):
        # A fault beneath MLX must not pass for a wrong conversion.
        return (
            "wrong kind" if fault.mlx_op and fault.site and run.findings[0].op != fault.mlx_op else "caught"
        )
    if run.verdict in ("unavailable", "unsupported") and not run.errors:
        return "not run"
    return "wrong kind" if run.errors else "missed"


def _correct_outcome(run: Run) -> Score:
    """Scores a run with no fault. A warning on speed is a false alarm; on precision or a known bug, not."""
    if run.errors or any(finding.kind == "suspiciously_fast" for finding in run.findings):
        return "false alarm"
    return "passed" if run.verdict == "pass" else "not run"


def _scored_run(name: str, model: str, run: Run, outcome: Score, other_rules: dict[str, bool]) -> ScoredRun:
    ranked = sorted(run.findings, key=lambda finding: (finding.severity != "error", bool(finding.known_bug)))
    cheaper_arithmetic = any(finding.kind == "precision" for finding in ranked)
    return ScoredRun(
        name,
        model,
        run.device,
        run.dtype,
        run.seed or 0,
        outcome,
        run.simulated,
        finding=ranked[0] if ranked else None,
        reason=run.reason if outcome == "not run" else None,
        own_error=run.layers.own_error if run.layers and not cheaper_arithmetic else None,
        rivals={} if outcome == "not run" else other_rules,
    )
