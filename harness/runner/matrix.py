"""Runs every model on every device in every dtype, saving the results after each run."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from harness.backends.devices import survey_devices
from harness.backends.journal import Journal
from harness.backends.rwkv_package.strategies import with_strategy
from harness.checks.base import Progress
from harness.checks.speed import flag_fast_and_wrong
from harness.core.environment import describe_environment
from harness.core.results import SCHEMA_VERSION, Results, Run
from harness.core.storage import save_results, writing_results
from harness.process.pool import Pool
from harness.repro import locate
from harness.repro.bundle import ReproJob
from harness.runner.request import OPS, Request
from harness.runner.run import PlannedRun, run_case
from harness.workloads.workload import Workload


@dataclass(frozen=True)
class MatrixPlan:
    cases: tuple[PlannedRun, ...]
    blank: Results


def open_pool(request: Request, started: Pool | None = None) -> Pool:
    pool = started or Pool(request.timeout)
    pool.runs = max(1, len(request.workloads)) * len(request.strategies or request.dtypes)
    return pool


def make_plan(request: Request, pool: Pool) -> MatrixPlan:
    surveys = {
        engine: survey_devices(pool, engine, [name for name, its in request.devices.items() if its == engine])
        for engine in request.engines
    }
    absent = tuple(device for found in surveys.values() for device in found.absent)
    reasons = {device.device: device.reason for device in absent}
    devices = request.devices or {
        device: engine
        for engine, found in surveys.items()
        # A torch that cannot be used, or the only engine finding nothing, must show as a run.
        for device in found.devices or ([found.absent[0].device] if engine == request.engines[0] else [])
    }
    candidates = [
        (workload, replace(request.settings, device=device, dtype=dtype, engine=engine))
        for device, engine in devices.items()
        for workload in _workloads(request, device, engine)
        for dtype in request.dtypes
    ]
    if request.strategies:
        candidates = [
            (workload, with_strategy(request.settings, strategy, workload.model.version))
            for strategy in request.strategies
            for workload in request.workloads
        ]
    cases = tuple(PlannedRun(workload, each, reasons.get(each.device)) for workload, each in candidates)
    versions = {engine: found.version for engine, found in surveys.items()}
    for found in surveys.values():
        versions |= found.libraries
    environment = describe_environment(versions, request.seed)
    return MatrixPlan(
        cases, Results(SCHEMA_VERSION, environment, (), False, () if request.devices else absent)
    )


def _workloads(request: Request, device: str, engine: str) -> list[Workload | None]:
    """None stands for the op probes. Another engine gets them only to say that it has none."""
    asked_for = request.ops_named and (device in request.devices or "torch" not in request.engines)
    probed = OPS in request.checks and (engine == "torch" or asked_for)
    return [*(request.workloads if request.model_checks else ()), *[None] * probed]


def run_matrix(
    request: Request, plan: MatrixPlan, pool: Pool, out: Path, watch: Callable[[PlannedRun], Progress]
) -> Iterator[Results]:
    """Yields the results so far after each run, once they are saved."""
    runs: list[Run] = []
    unavailable: dict[str, str | None] = {}

    def saved() -> Results:
        results = replace(plan.blank, runs=tuple(runs), complete=len(runs) == len(plan.cases))
        with writing_results():
            save_results(results, out)
        return results

    for case in plan.cases:
        case = replace(case, absent_because=case.absent_because or unavailable.get(case.candidate.device))
        journal, progress = Journal(), watch(case)
        runs.append(run := run_case(request, case, pool, out, free_log(out), progress, journal))
        if run.verdict == "unavailable" and not run.strategy:
            unavailable[run.device] = run.reason
        runs = [flag_fast_and_wrong(each, runs) for each in runs]
        yield saved()

        # Another model would only show the same fault again, so a device gets one repro for each dtype.
        done = any(
            each.repro
            for other in runs
            if (other.device, other.dtype) == (run.device, run.dtype)
            for each in other.findings
        )
        if request.repro_seconds and not done and (finding := locate.root_cause(runs[-1])):
            progress("making a repro", 1.0)
            model = (case.workload.source, request.seed) if case.workload else None
            job = ReproJob(out, plan.blank.environment, request.repro_seconds, request.plant, model)
            steps = journal.steps[finding.check if case.workload else finding]
            runs[-1] = locate.explain(runs[-1], finding, case.candidate, steps, request.timeout, job)
            yield saved()


def free_log(out: Path) -> str:
    return next(
        f"logs/{number}.log" for number in itertools.count(1) if not any(out.glob(f"logs/{number}.*"))
    )
