"""One run: a model's checks or the op probes, on one candidate, in a worker of its own."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, astuple, dataclass, field, replace
from importlib import metadata
from pathlib import Path
from typing import Any, cast

from harness.backends import (
    Candidate,
    EngineCall,
    EnginePool,
    Host,
    Journal,
    backend_named,
    free_host_bytes,
    host_bytes,
    require_free_bytes,
    shares_host_memory,
)
from harness.checks import (
    CHECKS,
    CheckContext,
    CheckResult,
    OpsSetup,
    Progress,
    check_original,
    makes_logits_wrong,
    quantising_cost,
)
from harness.core import (
    FORMATS,
    EngineFailure,
    Finding,
    OpResult,
    Run,
    Verdict,
    counted,
    own_version,
    status_of,
    with_verdict,
)
from harness.ggml import LlamaSettings
from harness.numerics import Arithmetic, as_quantised
from harness.ops import OpVerdict
from harness.runner.gguf import as_gguf, eps_note
from harness.runner.request import OPS, ORIGINAL, Request, require_ops
from harness.sweep import Connection, SavedRows, Subject, findings_of, run_subjects, scorecard
from harness.workloads import GgufSource, LanguageModel, Workload, as_run_in
from reference import InputError, Model

SWEPT_OPS = "OpInfo"
"""The one row of a sweep that could not start."""


@dataclass(frozen=True)
class PlannedRun:
    workload: Workload | None
    """None for the op probes."""
    candidate: Candidate
    absent_because: str | None = None

    @property
    def label(self) -> tuple[str, str, str]:
        name, candidate = self.workload.info.name if self.workload else OPS, self.candidate
        if candidate.strategy:
            return name, candidate.engine, candidate.strategy
        return name, candidate.device, candidate.dtype


def run_case(
    request: Request,
    case: PlannedRun,
    pool: EnginePool,
    folder: Path,
    log: str,
    progress: Progress,
    journal: Journal | None = None,
    unfinished: Path | None = None,
    announce: Callable[[Finding], None] | None = None,
) -> Run:
    """What the worker prints is saved in `log`, which is relative to `folder`. Other files go beside it.

    A sweep saves its progress in the folder `unfinished`, and goes on from what it finds there.
    `announce` is given the first error in a model, as soon as that is certain.
    """
    run = _blank_run(request, case)
    if case.absent_because:
        return with_verdict(replace(run, reason=case.absent_because), "unavailable")
    runner = _Runner(request, case.candidate, pool, progress, log, journal or Journal(), run, announce)
    start = time.monotonic()
    try:
        if case.workload:
            runner.check_model(case.workload)
        else:
            runner.probe_ops(unfinished)
    except EngineFailure as failure:
        runner.stop(failure, None)
    except MemoryError:
        detail = "could not be checked: the reference ran out of memory. Free some, or try a smaller model."
        runner.stop(EngineFailure("crash", "crash", detail), None)
    finally:
        runner.save_files(folder)
    runner.update(log=log if log in runner.files else None, seconds=round(time.monotonic() - start, 2))
    return with_verdict(runner.run, runner.stopped)


def _blank_run(request: Request, case: PlannedRun) -> Run:
    candidate, workload, options, probing = case.candidate, case.workload, request.options, request.probing
    run = Run(candidate.engine, candidate.device, candidate.dtype, "eager", "unavailable")
    run = replace(run, fault=options.fault, seed=options.seed, strategy=candidate.strategy)
    run = replace(run, simulated_as=candidate.simulated_as)
    if not workload:
        run = replace(run, checks={OPS: "unchecked"})
        shard = "/".join(map(str, probing.shard)) if options.shard else None
        run = replace(run, probed_rows=len(probing.rows) or len(probing.ops) or None, shard=shard)
        mode = "compile" if probing.sweeps and candidate.mode == "compile" else "eager"
        return replace(run, probe_depth=probing.depth, strict=probing.strict, mode=mode)
    run = replace(
        run, mode=candidate.mode, model=workload.info, checks=dict.fromkeys(request.model_checks, "unchecked")
    )
    if backend_named(candidate.engine).runs_gguf:  # They tell a run that crashes early from others.
        run = replace(run, settings=asdict(LlamaSettings.chosen_by(candidate)))
    run = replace(run, original=Path(workload.original.name).name if workload.original else None)
    return replace(
        run, prompt=workload.prompt_text, prompt_tokens=len(workload.prompt), tokens=options.tokens
    )


@dataclass
class _Runner:
    request: Request
    candidate: Candidate
    pool: EnginePool
    progress: Progress
    log: str
    journal: Journal
    run: Run
    on_first_error: Callable[[Finding], None] | None
    files: dict[str, bytes] = field(default_factory=dict)
    failures: list[tuple[Any, ...]] = field(default_factory=list)
    phase: str = "start-up"
    checks_done: int = 0
    stopped: Verdict | None = None
    layer_of: Callable[[str], int | None] | None = None
    """For a model whose sites are its modules."""

    def update(self, **fields: Any) -> None:
        self.run = replace(self.run, **fields)

    def save_files(self, folder: Path) -> None:
        """On a full disk the verdict matters more than the logs, so this raises nothing."""
        for name, contents in list(self.files.items()):
            try:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(contents)
            except OSError as error:
                del self.files[name]
                self.update(notes=(*self.run.notes, f"{name} could not be saved: {error.strerror}."))

    def enter(self, phase: str, share: float = 0.0) -> None:
        self.phase = phase
        self.progress(phase, (self.checks_done + share) / len(self.run.checks))

    def announce(self, findings: Iterable[Finding]) -> None:
        if self.on_first_error and (error := next((x for x in findings if x.severity == "error"), None)):
            self.on_first_error(error)
            self.on_first_error = None

    @contextlib.contextmanager
    def _started(self, quiet: bool = False) -> Iterator[Host]:
        """`quiet` shows no progress, for a worker that starts in the middle of a run."""
        enter = (lambda phase: None) if quiet else self.enter
        with self.pool.worker(self.candidate.engine) as worker:
            try:
                enter("start-up")
                host = worker.host()
                enter("trial op")
                device = host.start(self.candidate)
                if not device.available:
                    raise EngineFailure.unavailable(device.reason or "")
                self.update(device_name=device.name, driver=device.driver, platform=device.platform)
                self.update(device_type=device.type, simulated=device.simulated)
                yield host
            finally:
                if output := worker.take_output():
                    self.files[self.log] = self.files.get(self.log, b"") + output

    def check_model(self, workload: Workload) -> None:
        request, options = self.request, self.request.options
        if workload.model.library:
            self.layer_of = cast(LanguageModel, workload.model).layer_of
            self.update(truth="torch fp64")
        with self._started() as host, contextlib.ExitStack() as stack:
            self.enter("model loading")
            run = self.run
            shares = shares_host_memory(run.device, run.device_type)
            require_free_bytes(
                host_bytes(workload.model, self.candidate, shares), free_host_bytes(), "memory"
            )
            model, arithmetic, ruin = self._load(host, workload, stack)
            self.journal.host = host
            decode = workload.tokenizer.decode if workload.tokenizer else None
            generation = (workload.prompt, options.tokens, options.seed, options.sampling)
            library = backend_named(run.engine).library
            torch = host.torch_version() if library == "torch" and not options.fault else None
            known = [bug for bug in request.probing.known if bug.is_on(run.device, torch)]
            context = CheckContext(self.journal, model, arithmetic, *generation, decode, self.enter)
            context = replace(context, known_bugs=known, strict=request.probing.strict, full=options.full)
            context = replace(context, announce=self.announce)
            for name in request.model_checks:
                # The other checks compare a port with its own weights, whatever its original has.
                own = (
                    x for x in self.run.findings if x.check != ORIGINAL and x.code != "ruined_by_quantising"
                )
                known_wrong = any(map(makes_logits_wrong, own))
                self.journal.check = name
                if name == ORIGINAL and workload.original:
                    port = model if backend_named(run.engine).runs_gguf else workload.model
                    result = check_original(replace(context, model=port), workload.original)
                else:
                    result = CHECKS[name](replace(context, known_wrong=known_wrong))
                if ruin and not self.checks_done:
                    result = replace(result, status="fail", findings=(*result.findings, *ruin))
                self._add(name, result)
                self.announce(self.run.findings)
                if self.candidate.mode == "compile" and not result.failure:
                    self._add_graphs(name, *host.graph_verdicts())
                self.checks_done += 1
                if result.failure:
                    self.stop(result.failure, name)
                    # After an unsupported op the worker still works, and the next check may not need that op.
                    if result.failure.verdict != "unsupported":
                        return

    def _load(
        self, host: Host, workload: Workload, stack: contextlib.ExitStack
    ) -> tuple[Model, Arithmetic, tuple[Finding, ...]]:
        """Returns the model that the engine really runs, and a finding if quantising it here has ruined it.

        A file that the model needs lasts until `stack` closes.
        """
        original, seed = workload.model, self.request.options.seed
        model: Model
        if backend_named(self.candidate.engine).runs_gguf:
            model = gguf = stack.enter_context(as_gguf(workload, self.candidate.dtype))
            try:
                arithmetic, notes = host.load(GgufSource(gguf.path), seed), eps_note(original)
            except InputError as error:  # A user's own file was tried before any run.
                raise EngineFailure.unsupported(f"cannot run this model: {error}") from error
            is_changed = gguf is not original and (notes or gguf.only_dtype != "fp32")
            quantised = gguf.rwkv if is_changed else None
            notes += arithmetic.notes
            self.update(truth=self.run.truth if gguf.rwkv else "its ggml graph in NumPy fp64")
        else:
            arithmetic = host.load(workload.source, seed, self.request.plant)
            model, notes = as_quantised(as_run_in(workload, arithmetic.dtype), arithmetic), arithmetic.notes
            quantised = model if arithmetic.quantised else None
        self.update(settings=host.settings(), notes=notes)
        if quantised and not workload.original:
            name = "i8" if arithmetic.quantised else self.candidate.dtype
            cost = quantising_cost(original, quantised, workload.prompt, name, 4 if name == "q4_0" else 8)
            self.update(quantisation=cost.quantisation)
            return model, arithmetic, cost.findings
        return model, arithmetic, ()

    def _add_graphs(self, check: str, checked: int, graph: OpVerdict | None) -> None:
        self.update(graph_calls_checked=checked)
        if graph and graph.wrong and not any(finding.op == graph.op for finding in self.run.findings):
            finding = Finding(
                graph.wrong.kind,
                "error",
                f"{graph.headline}. {graph.wrong.detail}",
                op=graph.op,
            )
            self._add(check, CheckResult("fail", (finding,)))

    def probe_ops(self, unfinished: Path | None) -> None:
        request, candidate = self.request, self.candidate
        if not backend_named(candidate.engine).probes_ops:
            raise EngineFailure.unsupported("has no torch ops to probe. Leave out the ops check.")

        @contextlib.contextmanager
        def connect() -> Iterator[Host]:
            with self._started(quiet=self.phase.startswith("sweeping")) as host:
                host.plant(request.plant)
                yield host

        probing, compiled = request.probing, self.run.mode == "compile"
        setup = OpsSetup(candidate.device, probing, request.options.seed, request.plant, compiled)
        subjects: list[Subject[Host]] = []
        try:
            if probing.runs_built_in(candidate.mode):
                subjects += setup.probes(request.probed_dtypes(candidate.dtype))
                share = 0.01 if probing.sweeps else 1
                run_subjects(subjects, Connection(connect), lambda at, done: self.enter(at, share * done))
            if probing.sweeps:
                with contextlib.closing(Connection(connect)) as worker:
                    self._sweep(subjects, setup, worker, unfinished)
        finally:
            replays = dict(findings_of(subjects, probing.strict))
            self.update(ops=(*scorecard(subjects), *self.run.ops), findings=tuple(replays))
            self.journal.calls.update({finding: [EngineCall(*call)] for finding, call in replays.items()})
        decided = any((op.dtype, op.status) == (candidate.dtype, "right") for op in self.run.ops)
        self.update(checks={OPS: status_of(self.run.findings, decided)})

    def _sweep(
        self, subjects: list[Subject[Host]], setup: OpsSetup, worker: Connection[Host], folder: Path | None
    ) -> None:
        request, probing, dtype = self.request, self.request.probing, self.candidate.dtype
        try:
            available = worker.host().sweep_rows(list(FORMATS))
        except EngineFailure as failure:
            if failure.verdict != "unsupported":
                raise
            why = f"torch {failure.detail.rstrip('.')}"
            left_out = OpResult(SWEPT_OPS, dtype, "unchecked", 1, why, reason="internal_error")
            return self.update(ops=(left_out,), notes=(f"The sweep did not run: {why}.",))
        require_ops(probing.ops, (op for op, _ in available))
        versions = (metadata.version("torch"), own_version())
        device = (self.candidate, self.run.device_name, self.run.driver)
        work = (probing.depth, probing.known, request.options.seed, request.options.fault)
        saved = SavedRows(folder, versions, device, work) if folder else None
        subjects += (entries := setup.opinfo_entries(probing.swept_rows(available, dtype)))
        jobs = 1 if probing.depth == "huge" else probing.jobs
        if resumed := run_subjects(entries, worker, self.enter, jobs, saved):
            self.update(notes=(f"{counted(resumed, 'op')} had run before an interruption.",))

    def _add(self, check: str, result: CheckResult) -> None:
        measured = {
            name: getattr(result, name)
            for name in ("layers", "generations", "speed", "coverage", "modules", "ops", "quantisation")
        }
        self.update(**{name: value for name, value in measured.items() if value})
        self.update(checks=self.run.checks | {check: result.status}, notes=(*self.run.notes, *result.notes))
        self.journal.node = self.journal.node or result.node
        for finding in result.findings:
            if not any(_repeats(finding, earlier) for earlier in self.run.findings):
                self.update(findings=(*self.run.findings, replace(finding, check=check)))

    def stop(self, failure: EngineFailure, check: str | None) -> None:
        self.stopped, run = failure.verdict, self.run
        if failure.verdict == "unavailable":
            self.update(reason=failure.detail)
            return
        refused = failure.verdict == "unsupported"
        if check and run.checks[check] != "fail":
            self.update(checks=run.checks | {check: "unsupported" if refused else "fail"})
        if astuple(failure) in self.failures:  # Several checks may need the same unsupported op.
            return
        self.failures.append(astuple(failure))
        stem = self.log.removesuffix(".log")
        files = {f"{stem}.{name}": text.encode(errors="replace") for name, text in failure.files.items()}
        self.files |= files
        message = f"In {self.phase}, {run.device} {run.dtype} {failure.detail}"
        site = failure.site if self.layer_of or backend_named(run.engine).runs_gguf else None
        if site:
            message = f"{site}{f', {failure.op}' if failure.op else ''}: {message}"
        finding = Finding(failure.kind, "warning" if refused else "error", message, op=failure.op)
        if site:
            finding = replace(
                finding, site=site, layer=self.layer_of(site) if self.layer_of else failure.layer
            )
        finding = replace(finding, check=check, phase=self.phase, files=tuple(files))
        self.update(findings=(*run.findings, finding), reason=message)


def _repeats(finding: Finding, earlier: Finding) -> bool:
    """A cause that lies in the dtype or the hardware shows in every check, and is reported once."""
    if (
        not finding.code
        or earlier.check == ORIGINAL
        or (finding.code, finding.severity) != (earlier.code, earlier.severity)
    ):
        return False
    return finding.site is None or (finding.site, finding.position) == (earlier.site, earlier.position)
