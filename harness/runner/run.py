"""One run: a model's checks or the op probes, on one candidate, in a worker of its own."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any

from harness.backends import (
    SHARING_MEMORY,
    Candidate,
    EnginePool,
    Host,
    Journal,
    backend_named,
    host_bytes,
    host_room,
    require_room,
)
from harness.checks import (
    CHECKS,
    CheckContext,
    CheckResult,
    Prober,
    Progress,
    quantisation_cost,
    spoils_logits,
)
from harness.core import EngineFailure, Finding, Run, Severity, Verdict, status_of, with_verdict
from harness.numerics import as_quantised
from harness.ops import KINDS, OpVerdict
from harness.runner.request import OPS, Request
from harness.workloads import Workload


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
) -> Run:
    """What the worker prints is kept in `log`, which is relative to `folder`. Evidence goes beside it."""
    runner = _Runner(request, case, pool, progress, log, journal or Journal())
    if case.absent_because:
        return with_verdict(replace(runner.run, reason=case.absent_because), "unavailable")
    start = time.monotonic()
    try:
        if case.workload:
            runner.check_model(case.workload)
        else:
            runner.probe_ops()
    except EngineFailure as failure:
        runner.stop(failure, None)
    except MemoryError:
        detail = "could not be judged: the reference ran out of memory. Free some, or try a smaller model."
        runner.stop(EngineFailure("crash", "crash", detail), None)
    finally:
        # On a full disk the verdict matters more than its evidence. Saving the results reports the cause.
        for name, contents in list(runner.files.items()):
            try:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(contents)
            except OSError as error:
                del runner.files[name]
                note = f"{name} could not be saved: {error.strerror}."
                runner.run = replace(runner.run, notes=(*runner.run.notes, note))
    seconds = round(time.monotonic() - start, 2)
    return replace(
        with_verdict(runner.run, runner.stopped), log=log if log in runner.files else None, seconds=seconds
    )


class _Runner:
    def __init__(
        self,
        request: Request,
        case: PlannedRun,
        pool: EnginePool,
        progress: Progress,
        log: str,
        journal: Journal,
    ) -> None:
        self.journal = journal
        self.request, self.case, self.pool, self.progress, self.log = request, case, pool, progress, log
        self.files: dict[str, bytes] = {}
        self.phase = "start-up"
        self.checks_done = 0
        self.failures: list[tuple[Any, ...]] = []
        self.stopped: Verdict | None = None
        candidate, workload = case.candidate, case.workload
        self.run = Run(
            candidate.engine,
            candidate.device,
            candidate.dtype,
            candidate.mode if workload else "eager",
            verdict="unavailable",
            checks=dict.fromkeys(request.model_checks if workload else (OPS,), "unchecked"),
            fault=request.fault,
            seed=request.seed,
            strategy=candidate.strategy,
        )
        if workload:
            self.run = replace(
                self.run,
                model=workload.info,
                prompt=workload.prompt_text,
                prompt_tokens=len(workload.prompt),
                tokens=request.tokens,
            )
        else:
            probing = request.probing
            self.run = replace(
                self.run,
                probe_depth=probing.depth,
                strict=probing.strict,
                probed_rows=len(probing.rows) or None,
            )

    def enter(self, phase: str, share: float = 0.0) -> None:
        self.phase = phase
        self.progress(phase, (self.checks_done + share) / len(self.run.checks))

    @contextlib.contextmanager
    def _started(self) -> Iterator[Host]:
        with self.pool.worker(self.case.candidate.engine) as worker:
            try:
                self.enter("start-up")
                host = worker.host()
                self.enter("trial op")
                device = host.start(self.case.candidate)
                if not device.available:
                    raise EngineFailure.unavailable(device.reason or "")
                self.run = replace(
                    self.run,
                    device_name=device.name,
                    driver=device.driver,
                    platform=device.platform,
                    device_type=device.type,
                    simulated=device.simulated,
                )
                yield host
            finally:
                if output := worker.take_output():
                    self.files[self.log] = self.files.get(self.log, b"") + output

    def check_model(self, workload: Workload) -> None:
        request = self.request
        with self._started() as host:
            self.enter("model loading")
            run = self.run
            shares = run.device.partition(":")[0] in SHARING_MEMORY or run.device_type == "CPU"
            require_room(host_bytes(workload.model, self.case.candidate, shares), host_room(), "memory")
            arithmetic = host.load(workload.source, request.seed, request.plant)
            self.journal.host = host
            self.run = replace(self.run, settings=host.settings(), notes=arithmetic.notes)
            model = as_quantised(workload.model, arithmetic)
            if model is not workload.model:
                cost = quantisation_cost(workload.model, model, workload.prompt)
                self.run = replace(self.run, quantisation=cost)
            decode = workload.tokenizer.decode if workload.tokenizer else None
            context = CheckContext(
                self.journal,
                model,
                arithmetic,
                workload.prompt,
                request.tokens,
                request.seed,
                request.sampling,
                decode,
                self.enter,
            )
            for name in request.model_checks:
                known_wrong = any(map(spoils_logits, self.run.findings))
                self.journal.check = name
                outcome = CHECKS[name](replace(context, known_wrong=known_wrong))
                self._add(name, outcome)
                if self.case.candidate.mode == "compile" and not outcome.failure:
                    self._add_graphs(name, *host.graph_verdicts())
                self.checks_done += 1
                if outcome.failure:
                    self.stop(outcome.failure, name)
                    # After a refusal the worker is sound, and the next check may not need what was refused.
                    if outcome.failure.verdict != "unsupported":
                        return

    def _add_graphs(self, check: str, judged: int, seen: OpVerdict | None) -> None:
        self.run = run = replace(self.run, graph_calls_checked=judged)
        if seen and seen.wrong and not any(each.op == seen.op for each in run.findings):
            kind = KINDS.get(seen.wrong.code, "mismatch")
            finding = Finding(kind, "error", f"{seen.op} {seen.wrong.text}", op=seen.op, check=check)
            self.run = replace(run, findings=(*run.findings, finding), checks=run.checks | {check: "fail"})

    def probe_ops(self) -> None:
        request, candidate = self.request, self.case.candidate
        if not backend_named(candidate.engine).probes_ops:
            raise EngineFailure.unsupported("has no torch ops to probe. Leave out the ops check.")

        @contextlib.contextmanager
        def connect() -> Iterator[Host]:
            with self._started() as host:
                host.plant(request.plant)
                yield host

        prober = Prober(connect, candidate.device, request.probing, request.seed)
        try:
            prober.run(request.probed_dtypes(candidate.dtype), self.enter)
        finally:
            self.run = replace(self.run, ops=prober.results(), findings=tuple(prober.findings()))
            self.journal.calls.update(prober.calls)
        decided = any((each.dtype, each.status) == (candidate.dtype, "right") for each in self.run.ops)
        status = status_of(self.run.findings, decided)
        self.run = replace(self.run, checks={OPS: status})

    def _add(self, name: str, outcome: CheckResult) -> None:
        run = self.run
        self.run = replace(
            run,
            checks=run.checks | {name: outcome.status},
            layers=outcome.layers or run.layers,
            generations=outcome.generations or run.generations,
            speed=outcome.speed or run.speed,
            coverage=outcome.coverage or run.coverage,
        )
        for finding in outcome.findings:
            if not any(_repeats(finding, earlier) for earlier in self.run.findings):
                self.run = replace(self.run, findings=(*self.run.findings, replace(finding, check=name)))

    def stop(self, failure: EngineFailure, check: str | None) -> None:
        self.stopped = failure.verdict
        run = self.run
        if failure.verdict == "unavailable":
            self.run = replace(run, reason=failure.detail)
            return
        refused = failure.verdict == "unsupported"
        if check and run.checks[check] != "fail":
            run = replace(run, checks=run.checks | {check: "unsupported" if refused else "fail"})
        message = f"In {self.phase}, {run.device} {run.dtype} {failure.detail}"
        if astuple(failure) not in self.failures:  # Each check may meet the same refusal.
            self.failures.append(astuple(failure))
            severity: Severity = "warning" if refused else "error"
            stem = self.log.removesuffix(".log")
            files = {f"{stem}.{name}": text.encode(errors="replace") for name, text in failure.files.items()}
            self.files |= files
            finding = Finding(
                failure.kind,
                severity,
                message,
                op=failure.op,
                check=check,
                phase=self.phase,
                files=tuple(files),
            )
            run = replace(run, findings=(*run.findings, finding), reason=message)
        self.run = run


def _repeats(finding: Finding, earlier: Finding) -> bool:
    """A cause that lies in the dtype or the hardware shows in every check, and is reported once."""
    same_place = finding.site is None or (finding.site, finding.position) == (earlier.site, earlier.position)
    return (
        bool(finding.code)
        and (finding.code, finding.severity) == (earlier.code, earlier.severity)
        and same_place
    )
