"""One run: one model on one candidate, in a worker of its own, through the chosen checks."""

import time
from dataclasses import dataclass, replace
from pathlib import Path

from harness._checks import CHECKS
from harness._checks.base import Outcome, Progress, Trial
from harness._engines.base import Candidate, EngineFailure
from harness._request import Request
from harness._results import Finding, Run, Severity, Verdict
from harness._store import writing_results
from harness._subjects import Subject
from harness._worker.client import Worker
from harness._worker.pool import Pool

_FORWARD_KINDS = ("mismatch", "precision", "non_finite", "overflow", "nondeterministic")
"""Errors of these kinds make the logits wrong, so later checks would only find them again."""


@dataclass(frozen=True)
class Case:
    subject: Subject
    candidate: Candidate
    absent_because: str | None = None


def run_case(request: Request, case: Case, pool: Pool, folder: Path, log: str, progress: Progress) -> Run:
    """What the worker prints is kept in `log`, which is relative to `folder`. Evidence goes beside it."""
    runner = _Runner(request, case, progress, log)
    if case.absent_because:
        return replace(runner.run, verdict="unavailable", reason=case.absent_because)
    start = time.monotonic()
    with pool.worker(case.candidate.engine) as worker:
        try:
            runner.work(worker)
        except EngineFailure as failure:
            runner.stop(failure, None)
        except MemoryError:
            detail = (
                "could not be judged: the reference ran out of memory. Free some, or try a smaller model."
            )
            runner.stop(EngineFailure("crash", "crash", detail), None)
        finally:
            if output := worker.output():
                runner.files[log] = output
            for name, contents in runner.files.items():
                with writing_results():
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    (folder / name).write_bytes(contents)
    return replace(runner.finish(), log=log if output else None, seconds=round(time.monotonic() - start, 2))


class _Runner:
    def __init__(self, request: Request, case: Case, progress: Progress, log: str) -> None:
        self.request, self.case, self.progress, self.log = request, case, progress, log
        self.files: dict[str, bytes] = {}
        self.phase = "start-up"
        self.checks_done = 0
        self.stopped: Verdict | None = None
        candidate, subject = case.candidate, case.subject
        self.run = Run(
            candidate.engine,
            candidate.device,
            candidate.dtype,
            candidate.mode,
            verdict="unavailable",
            model=subject.info,
            checks=dict.fromkeys(request.checks, "unchecked"),
            fault=request.fault,
            seed=request.seed,
            prompt=subject.prompt_text,
            prompt_tokens=len(subject.prompt),
            tokens=request.tokens,
        )

    def enter(self, phase: str, share: float = 0.0) -> None:
        self.phase = phase
        self.progress(phase, (self.checks_done + share) / len(self.request.checks))

    def work(self, worker: Worker) -> None:
        request, subject = self.request, self.case.subject
        self.enter("start-up")
        engine = worker.engine()
        self.enter("trial op")
        device = engine.start(self.case.candidate)
        if not device.available:
            raise EngineFailure("unavailable", "crash", device.reason or "")
        self.run = replace(
            self.run,
            device_name=device.name,
            driver=device.driver,
            platform=device.platform,
            device_type=device.type,
        )
        self.enter("model loading")
        arithmetic = worker.call("load_from", subject.source, request.seed)
        self.run = replace(self.run, flags=engine.flags())

        decode = subject.tokenizer.decode if subject.tokenizer else None
        trial = Trial(
            engine,
            subject.model,
            arithmetic,
            subject.prompt,
            request.tokens,
            request.seed,
            request.sampling,
            decode,
            self.enter,
        )
        for name in request.checks:
            known_wrong = any(finding.kind in _FORWARD_KINDS for finding in self.run.errors)
            outcome = CHECKS[name](replace(trial, known_wrong=known_wrong))
            self._add(name, outcome)
            self.checks_done += 1
            if outcome.failure:
                self.stop(outcome.failure, name)
                # After a refusal the worker is sound, and the next check may not need what was refused.
                if outcome.failure.verdict != "unsupported":
                    return

    def _add(self, name: str, outcome: Outcome) -> None:
        run = self.run
        self.run = replace(
            run,
            checks=run.checks | {name: outcome.status},
            layers=outcome.layers or run.layers,
            generations=outcome.generations or run.generations,
            speed=outcome.speed or run.speed,
        )
        for finding in outcome.findings:
            if not any(finding.message in earlier.message for earlier in self.run.findings):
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
        if not any(earlier.message.endswith(failure.detail) for earlier in run.findings):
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

    def finish(self) -> Run:
        run = replace(
            self.run, findings=tuple(sorted(self.run.findings, key=lambda f: f.severity != "error"))
        )
        if self.stopped and self.stopped != "unsupported":
            return replace(run, verdict=self.stopped)
        if run.errors:
            return replace(run, verdict="fail")
        if self.stopped or "pass" not in run.checks.values():
            return replace(run, verdict="unsupported", reason=run.reason or "No check could reach a verdict.")
        return replace(run, verdict="pass")
