"""Runs every model on every device in every dtype, saving the results after each run."""

import contextlib
import itertools
import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

from harness.backends import (
    Candidate,
    EnginePool,
    Journal,
    backend_named,
    survey_devices,
    versions_in,
    with_strategy,
)
from harness.checks import ProgressDisplay, ShowProgress, flag_fast_and_wrong
from harness.core import (
    FORMATS,
    SCHEMA_VERSION,
    EngineFailure,
    Finding,
    Results,
    Run,
    SavedResults,
    describe_environment,
    save_or_rescue,
    save_results,
    writing_results,
)
from harness.repro import ReproJob, make_repro, root_cause, with_mlx_repro, with_node_repro
from harness.runner.request import OPS, Request, require_ops
from harness.runner.run import SWEPT_OPS, PlannedRun, run_case
from harness.sweep import PROBES, PROGRESS_FOLDER
from harness.workloads import Workload
from reference import InputError

_MOST_REPROS = 5
"""For the probes of one device and dtype. A broken device may fail them all, and each repro takes a while."""


@dataclass(frozen=True)
class MatrixPlan:
    cases: tuple[PlannedRun, ...]
    blank: Results
    """With no runs yet."""


def make_plan(request: Request, pool: EnginePool) -> MatrixPlan:
    options, first = request.options, request.backends[0].name
    strategies = dict.fromkeys(options.strategy)
    pool.runs = max(1, len(request.workloads)) * len(strategies or request.dtypes)
    surveys = {}
    for backend in request.backends:
        named = [device for device, engine in request.devices.items() if engine == backend.name]
        surveys[backend.name] = survey_devices(pool, backend, named, options.llama_cpp)
    absent = tuple(device for survey in surveys.values() for device in survey.absent)
    if strategies:
        settings = replace(request.settings, engine=first)
        pairs: list[tuple[Workload | None, Candidate]] = [
            (workload, with_strategy(settings, strategy, workload.model.version))
            for strategy in strategies
            for workload in request.workloads
        ]
    else:
        # If the first backend finds no device, as when torch is broken, that must show as a run.
        present = dict.fromkeys(surveys[first].devices or [surveys[first].absent[0].device], first)
        present |= {device: engine for engine, survey in surveys.items() for device in survey.devices}
        positions = max((len(x.prompt) for x in request.workloads), default=0) + options.tokens
        pairs = [
            (
                workload,
                replace(request.settings, device=device, dtype=dtype, engine=engine, positions=positions),
            )
            for device, engine in (request.devices or present).items()
            for workload in _workloads(request, device, engine)
            for dtype in request.dtypes_of(workload)
        ]
    reasons = {device.device: device.reason for device in absent}
    cases = tuple(
        PlannedRun(workload, candidate, reasons.get(candidate.device)) for workload, candidate in pairs
    )
    versions = versions_in(surveys.values())
    versions |= {name: metadata.version(name) for x in request.workloads if (name := x.model.library)}
    environment = describe_environment(versions, options.seed, options.machine)
    blank = Results(SCHEMA_VERSION, environment, (), False, () if request.devices else absent)
    return MatrixPlan(cases, blank)


def _workloads(request: Request, device: str, engine: str) -> list[Workload | None]:
    """None stands for the op probes. Another engine gets them only to say that it has none."""
    alone = not any(backend.probes_ops for backend in request.backends)
    asked_for = request.ops_named and (device in request.devices or alone)
    workloads: list[Workload | None] = [
        workload
        for workload in (request.workloads if request.model_checks else ())
        if workload.model.kind in backend_named(engine).model_kinds
    ]
    if OPS in request.checks and (backend_named(engine).probes_ops or asked_for):
        workloads.append(None)
    return workloads


def run_matrix(
    request: Request, folder: Callable[[], Path], show: ShowProgress, pool: EnginePool | None = None
) -> Iterator[SavedResults]:
    """Yields the results so far, first with no runs. `folder` is called once the devices are known."""
    with closing(pool := pool or EnginePool(request.options.timeout)):
        plan, out = make_plan(request, pool), folder()
        with writing_results():
            save_results(plan.blank, out)
        yield plan.blank, out
        with _resumable(out), show(len(plan.cases)) as display:
            for runs in _run_all(request, plan, pool, out, display):
                results = replace(plan.blank, runs=tuple(runs), complete=len(runs) == len(plan.cases))
                try:
                    save_or_rescue(results, out)
                except InputError:
                    yield results, out
                    raise
                yield results, out


@contextlib.contextmanager
def _resumable(out: Path) -> Iterator[None]:
    """A finished matrix leaves no progress behind, so the next one in that folder checks everything."""
    try:
        yield
    except KeyboardInterrupt:
        if (out / PROGRESS_FOLDER).exists():
            warnings.warn(f"To go on with the sweep, give the same command with --out {out}", stacklevel=1)
        raise
    shutil.rmtree(out / PROGRESS_FOLDER, ignore_errors=True)


def _run_all(
    request: Request, plan: MatrixPlan, pool: EnginePool, out: Path, display: ProgressDisplay
) -> Iterator[list[Run]]:
    """Yields the runs so far after each one, and again once it has a repro."""
    runs: list[Run] = []
    unavailable: dict[str, str | None] = {}
    options = request.options
    for case in plan.cases:
        case = replace(case, absent_because=case.absent_because or unavailable.get(case.candidate.device))
        journal, progress = Journal(), display.begin(" ".join(case.label))
        log, unfinished = free_log(out), out / PROGRESS_FOLDER
        runs.append(
            run := run_case(request, case, pool, out, log, progress, journal, unfinished, display.announce)
        )
        if run.verdict == "unavailable" and not run.strategy:
            unavailable[run.device] = run.reason
        runs = [flag_fast_and_wrong(other, runs) for other in runs]
        yield runs
        if not case.workload and request.probing.sweeps:
            for error in probe_errors(runs[-1]) if options.repro_seconds else ():
                progress(f"making a repro for {error.probe}", 1.0)
                runs[-1] = repro_of(runs[-1], error, request, plan, case, journal, out)
                yield runs
            continue
        # Another model would only show the same bug again, so a device gets one repro for each dtype.
        alike = [other for other in runs if (other.device, other.dtype) == (run.device, run.dtype)]
        has_repro = any(finding.repro for other in alike for finding in other.findings)
        if options.repro_seconds and not has_repro and (finding := root_cause(runs[-1])):
            progress("making a repro", 1.0)
            runs[-1] = repro_of(runs[-1], finding, request, plan, case, journal, out)
            yield runs


def probed_rows(request: Request, case: PlannedRun, pool: EnginePool) -> list[tuple[str, str]]:
    """The pairs of op and dtype that a run of the probes will have. For a sweep, it asks a worker."""
    probing, candidate = request.probing, case.candidate
    dtypes = request.probed_dtypes(candidate.dtype)
    rows = [(probe.op, dtype) for dtype in dtypes for probe in PROBES if dtype in probe.dtypes]
    if not probing.runs_built_in(candidate.mode):
        rows = []
    if probing.sweeps:
        try:
            with pool.worker(candidate.engine) as worker:
                if not (host := worker.host()).start(candidate).available:
                    raise EngineFailure.unavailable("")
                swept = host.sweep_rows(list(FORMATS))
        except EngineFailure:  # The run will say why.
            return [*filter(lambda row: probing.selects(*row), rows), (SWEPT_OPS, candidate.dtype)]
        require_ops(probing.ops, (op for op, _ in swept))
        rows += probing.swept_rows(swept, candidate.dtype)
    return [row for row in dict.fromkeys(rows) if probing.selects(*row)]


def probe_errors(run: Run) -> list[Finding]:
    """Those that get a repro: the first of each op and dtype."""
    firsts: dict[tuple[str | None, str | None], Finding] = {}
    for error in run.errors:
        if error.probe:
            firsts.setdefault((error.probe, error.dtype), error)
    return list(firsts.values())[: _MOST_REPROS * (4 if run.probe_depth == "all" else 1)]


def repro_of(
    run: Run,
    finding: Finding,
    request: Request,
    plan: MatrixPlan,
    case: PlannedRun,
    journal: Journal,
    out: Path,
) -> Run:
    """Returns the run with a repro of `finding`, made from the calls in `journal`."""
    options, known = request.options, tuple(request.probing.known)
    model = (case.workload.source, options.seed) if case.workload else None
    job = ReproJob(out, plan.blank.environment, options.repro_seconds, request.plant, model, known)
    if backend_named(run.engine).repro == "ggml_node":
        return with_node_repro(run, finding, journal.node, job) if journal.node else run
    calls = journal.calls[finding.check if case.workload else finding]
    if backend_named(run.engine).repro == "mlx_op":
        return with_mlx_repro(run, finding, case.candidate, calls, options.timeout, job, journal.mlx_op)
    return make_repro(run, finding, case.candidate, calls, options.timeout, job)


def free_log(out: Path) -> str:
    return next(
        f"logs/{number}.log" for number in itertools.count(1) if not any(out.glob(f"logs/{number}.*"))
    )
