"""Goes from a run's root cause to the op behind it, by making the run's calls again with every op judged."""

import contextlib
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from harness.backends import Candidate, EngineCall, EnginePool, backend_named
from harness.core import EngineFailure, Finding, Run
from harness.ops import OpCall, OpError, OpVerdict, last_call
from harness.repro import kernel, remote
from harness.repro.bundle import ReproJob, with_repro
from harness.repro.script import HANG_SECONDS

_WITH_NO_OP = ("overflow", "suspiciously_fast", "build_error")
_SEARCHES = 2
"""Budgets that the search for the op may take."""


def root_cause(run: Run) -> Finding | None:
    """The finding that deserves a repro: an error of the backend's, or a refusal."""
    backend = backend_named(run.engine)
    for finding in run.findings if backend.repro else ():
        if finding.kind == "build_error" and backend.repro == "kernel_launch":
            return finding
        if finding.severity == "error":
            return (
                None if finding.kind in _WITH_NO_OP or finding.code == "ln0_in_checkpoint_dtype" else finding
            )
        if finding.kind == "unsupported_op" and finding.code != "fallback" and backend.probes_ops:
            return finding
    return None


def make_repro(
    run: Run,
    finding: Finding,
    candidate: Candidate,
    steps: Sequence[EngineCall],
    timeout: float,
    job: ReproJob,
) -> Run:
    if backend_named(run.engine).repro == "kernel_launch":
        return kernel.explain(run, finding, candidate, steps, timeout, job)
    if not steps:  # It failed before any call, as the model was loading.
        return run
    # TorchScript hides no op from the dispatcher that eager mode shows, but it may fuse some.
    found = _search(
        replace(candidate, mode="eager") if candidate.mode == "jit" else candidate, steps, timeout, job
    )
    if found is None or found[1] is None:
        note = f"{finding.message} Watching the ops showed no wrong one, so there is no repro."
        return run.with_changed(finding, message=note)
    return with_repro(run, finding, *found, job)  # type: ignore[arg-type]


def _search(
    candidate: Candidate, steps: Sequence[EngineCall], timeout: float, job: ReproJob
) -> tuple[OpVerdict, OpCall | None] | None:
    with (
        contextlib.closing(
            EnginePool(timeout if candidate.mode == "compile" else min(timeout, HANG_SECONDS), reuse=True)
        ) as pool,
        tempfile.TemporaryDirectory() as folder,
    ):
        pending_call = Path(folder, "trail")
        try:
            with pool.worker(candidate.engine) as worker:
                host = worker.host()
                if not host.start(candidate).available:
                    return None
                if job.model:
                    host.load(*job.model, job.plant)
                else:
                    host.plant(job.plant)
                deadline = time.monotonic() + _SEARCHES * job.seconds
                for call in steps:
                    if found := worker.call(remote.first_wrong_op, call, pending_call):
                        return found
                    if time.monotonic() > deadline:
                        break
        except EngineFailure as failure:
            if op_call := last_call(pending_call):
                wrong = OpError(
                    "timeout" if failure.verdict == "timeout" else "crash",
                    f"was under way when the process {failure.detail}",
                )
                return OpVerdict(op_call.op, op_call.device, op_call.dtype, wrong), op_call
    return None
