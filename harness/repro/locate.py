"""Finds the op or the kernel launch behind a run's root cause, by repeating the run's calls."""

import contextlib
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from harness.backends import Candidate, EngineCall, Host, SavedLaunch, backend_named
from harness.core import EngineFailure, Finding, Run
from harness.ops import OpError, OpVerdict
from harness.repro.bundle import ReproJob, new_worker, with_repro
from harness.repro.kernel import with_kernel_repro
from harness.repro.known import as_known
from harness.repro.script import HANG_SECONDS
from harness.saved_calls import OpCall, last_call

_NOT_FROM_ONE_OP = ("overflow", "suspiciously_fast", "build_error")
_CAUSED_BY_THE_DTYPE = ("ln0_in_checkpoint_dtype", "logits_too_noisy")
_CAUSED_BY_THE_FILES = ("wrong_conversion", "wrong_tokens", "ruined_by_quantising", "ruined_by_setting")


def root_cause(run: Run) -> Finding | None:
    """The finding to make a repro for: an error in the backend, or an unsupported op."""
    backend = backend_named(run.engine)
    for finding in run.findings if backend.repro else ():
        if finding.kind == "build_error" and backend.repro == "kernel_launch":
            return finding
        if finding.severity == "error":
            not_the_backend = finding.code in (*_CAUSED_BY_THE_DTYPE, *_CAUSED_BY_THE_FILES)
            has_no_op = finding.kind in _NOT_FROM_ONE_OP or not_the_backend
            return None if has_no_op else finding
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
        if finding.kind == "build_error":
            return with_kernel_repro(run, finding, None, job)
        launch = finding.site and _find_launch(finding, candidate, steps, timeout, job)
        return with_kernel_repro(run, finding, launch, job) if launch else run
    if not steps:  # It failed before any call, while the model was loading.
        return run
    if candidate.mode == "jit":  # TorchScript calls the same ops as eager mode, but it may fuse some.
        candidate = replace(candidate, mode="eager")
    verdict, op_call = _find_op(candidate, steps, timeout, job) or (None, None)
    if verdict and op_call:
        known = as_known(finding, run, verdict, op_call, job.known, job.environment.torch)
        run = run.with_changed(finding, known_bug=known.known_bug, message=known.message)
        return with_repro(run, known, verdict, op_call, job)
    why = "its operands cannot be saved" if verdict else "no single op was wrong when the run was repeated"
    note = f"There is no repro, because {why}."
    return run.with_changed(finding, message=f"{finding.message} {note}")


def _first_wrong_op(host: Host, call: EngineCall, pending: Path) -> tuple[OpVerdict, OpCall | None] | None:
    from harness.repro import in_worker  # It imports torch, which the parent process must not.

    return in_worker.first_wrong_op(lambda: call.method(host, *call.args), pending)


def _find_op(
    candidate: Candidate, steps: Sequence[EngineCall], timeout: float, job: ReproJob
) -> tuple[OpVerdict, OpCall | None] | None:
    if candidate.mode != "compile":
        timeout = min(timeout, HANG_SECONDS)
    with tempfile.TemporaryDirectory() as folder:
        pending_file = Path(folder, "pending-call")
        try:
            with new_worker(candidate, timeout, job) as call:
                deadline = time.monotonic() + job.search_seconds
                for step in steps:
                    if wrong_op := call(_first_wrong_op, step, pending_file):
                        return wrong_op
                    if time.monotonic() > deadline:
                        break
        except EngineFailure as failure:
            if op_call := last_call(pending_file):
                detail = f"During the call, the process {failure.detail}"
                wrong = OpError("timeout" if failure.verdict == "timeout" else "crash", detail)
                return OpVerdict(op_call.op, op_call.device, op_call.dtype, wrong), op_call
    return None


def _find_launch(
    finding: Finding, candidate: Candidate, steps: Sequence[EngineCall], timeout: float, job: ReproJob
) -> SavedLaunch | None:
    row = finding.position
    assert row is not None
    traced_calls = [step.args for step in steps if step.method is Host.forward and step.args[2]]
    with contextlib.suppress(EngineFailure), new_worker(candidate, timeout, job) as call:
        for stream, tokens, _ in traced_calls:
            if row < len(tokens):
                return call(Host.launch_of, stream, tokens, finding.site, row)
            call(Host.forward, stream, tokens, True)
            row -= len(tokens)
    return None
