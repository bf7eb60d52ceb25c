"""Runs every model on every device in every dtype, saving the results after each run."""

import contextlib
import itertools
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from harness.backends import EnginePool, Journal, backend_named, survey_devices, versions_in, with_strategy
from harness.checks import ProgressDisplay, ShowProgress, flag_fast_and_wrong
from harness.core import (
    RESULTS_FILE,
    SCHEMA_VERSION,
    NotSaved,
    Results,
    Run,
    SavedResults,
    describe_environment,
    save_results,
    writing_results,
)
from harness.repro import ReproJob, make_repro, root_cause
from harness.runner.request import OPS, Request
from harness.runner.run import PlannedRun, run_case
from harness.workloads import Workload
from reference import InputError


@dataclass(frozen=True)
class MatrixPlan:
    cases: tuple[PlannedRun, ...]
    blank: Results


def make_plan(request: Request, pool: EnginePool) -> MatrixPlan:
    pool.runs = max(1, len(request.workloads)) * len(request.strategies or request.dtypes)
    surveys = {
        backend.name: survey_devices(
            pool, backend, [device for device, engine in request.devices.items() if engine == backend.name]
        )
        for backend in request.backends
    }
    absent = tuple(device for found in surveys.values() for device in found.absent)
    reasons = {device.device: device.reason for device in absent}
    devices = request.devices or {
        device: engine
        for engine, found in surveys.items()
        # A torch that cannot be used, or the only engine finding nothing, must show as a run.
        for device in found.devices
        or ([found.absent[0].device] if engine == request.backends[0].name else [])
    }
    candidates = [
        (workload, replace(request.settings, device=device, dtype=dtype, engine=engine))
        for device, engine in devices.items()
        for workload in _workloads(request, device, engine)
        for dtype in request.dtypes
    ]
    if request.strategies:
        candidates = [
            (
                workload,
                with_strategy(
                    replace(request.settings, engine=request.backends[0].name),
                    strategy,
                    workload.model.version,
                ),
            )
            for strategy in request.strategies
            for workload in request.workloads
        ]
    cases = tuple(PlannedRun(workload, each, reasons.get(each.device)) for workload, each in candidates)
    environment = describe_environment(versions_in(surveys.values()), request.seed, request.machine)
    return MatrixPlan(
        cases, Results(SCHEMA_VERSION, environment, (), False, () if request.devices else absent)
    )


def _workloads(request: Request, device: str, engine: str) -> list[Workload | None]:
    """None stands for the op probes. Another engine gets them only to say that it has none."""
    alone = not any(backend.probes_ops for backend in request.backends)
    asked_for = request.ops_named and (device in request.devices or alone)
    workloads: list[Workload | None] = list(request.workloads) if request.model_checks else []
    if OPS in request.checks and (backend_named(engine).probes_ops or asked_for):
        workloads.append(None)
    return workloads


def run_matrix(
    request: Request, folder: Callable[[], Path], show: ShowProgress, pool: EnginePool | None = None
) -> Iterator[SavedResults]:
    """Yields the results so far, first with no runs. `folder` is called once the devices are known."""
    with closing(pool := pool or EnginePool(request.timeout)):
        plan, out = make_plan(request, pool), folder()
        with writing_results():
            save_results(plan.blank, out)
        yield plan.blank, out
        try:
            with show(len(plan.cases)) as display:
                for results in _run_all(request, plan, pool, out, display):
                    yield results, out
        except InputError as error:
            if not isinstance(error.__cause__, NotSaved):
                raise
            yield error.__cause__.results, out
            raise InputError(f"{error} {_save_elsewhere(error.__cause__.results, out)}") from error


def _save_elsewhere(results: Results, out: Path) -> str:
    """The temporary folder is often on another disk."""
    with contextlib.suppress(OSError):
        spare = Path(tempfile.mkdtemp(prefix="crosscheck-"))
        save_results(results, spare)
        return f"All finished runs are saved in {spare / RESULTS_FILE}."
    return f"The last run is only in the summary. Those before it are in {out / RESULTS_FILE}."


def _run_all(
    request: Request, plan: MatrixPlan, pool: EnginePool, out: Path, display: ProgressDisplay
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
        journal, progress = Journal(), display.begin(" ".join(case.label))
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
        if request.repro_seconds and not done and (finding := root_cause(runs[-1])):
            progress("making a repro", 1.0)
            model = (case.workload.source, request.seed) if case.workload else None
            job = ReproJob(out, plan.blank.environment, request.repro_seconds, request.plant, model)
            steps = journal.calls[finding.check if case.workload else finding]
            runs[-1] = make_repro(runs[-1], finding, case.candidate, steps, request.timeout, job)
            yield saved()


def free_log(out: Path) -> str:
    return next(
        f"logs/{number}.log" for number in itertools.count(1) if not any(out.glob(f"logs/{number}.*"))
    )
