"""The repro for a finding on MLX: the first op that went wrong, on its real inputs."""

import contextlib
import functools
import itertools
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from harness.backends import Candidate, EngineCall, Host
from harness.core import EngineFailure, Finding, Run
from harness.mlx_ops import FUSED, MlxVerdict, WrongOp
from harness.ops import OpError
from harness.repro.bundle import OP_NOTE, Draft, ReproJob, new_worker, with_bundle
from harness.repro.mlx_script import script_of, smaller_cases

_FUSED_NOTE = " Each step of `f` is right without `mx.compile`."


def with_mlx_repro(
    run: Run,
    finding: Finding,
    candidate: Candidate,
    steps: Sequence[EngineCall],
    timeout: float,
    job: ReproJob,
    known: WrongOp | None,
) -> Run:
    """`known` is the wrong op that a check has found already, if any."""
    is_known = known and known.verdict.op == finding.op
    verdict = MlxVerdict(known) if is_known else _search(finding, candidate, steps, timeout, job)
    if verdict.wrong and (drafts := _drafts(verdict.wrong, candidate, job)):
        return with_bundle(run, finding, verdict.wrong.verdict.op, drafts, job)
    note = f"There is no repro, because {_why_none(verdict)}."
    op = verdict.wrong.verdict.op if verdict.wrong else finding.op
    return run.with_changed(finding, op=op, message=f"{finding.message} {note}")


def _why_none(verdict: MlxVerdict) -> str:
    if verdict.wrong:
        return "a script that makes this one call could not show the error"
    why = f"none of the {verdict.checked:,} MLX ops that were checked one at a time was wrong"
    if verdict.not_checked:
        return f"{why}. These could not be checked: {', '.join(verdict.not_checked)}"
    return why


def _drafts(wrong: WrongOp, candidate: Candidate, job: ReproJob) -> list[Draft]:
    verdict, error = wrong.verdict, wrong.verdict.wrong
    assert error
    note = OP_NOTE if wrong.element is not None and error.own_error else ""
    note += _FUSED_NOTE * (verdict.op == FUSED)
    description, drafts = f"`{verdict.op}` {error.text}", []
    scripts = (script_of(case, candidate.allow_tf32) for case in (*smaller_cases(wrong), wrong))
    for script, data in filter(None, scripts):
        # MLX's CPU lacks some of the GPU's kernels, and its 16-bit steps may be beyond the GPU's tolerance.
        control = script if job.plant and verdict.device == "cpu" else None
        drafts.append(Draft(verdict.headline, description, note, script, data, {}, control, "mlx_issue.md"))
    return drafts


def _replay(host: Host, step: EngineCall, counter: Path, fatal: tuple[int, OpError] | None) -> MlxVerdict:
    """Runs in a worker, and writes the number of each op to `counter`. The op `fatal[0]` is not run."""
    checker, numbers = host.mlx_checker(), itertools.count()
    with counter.open("wb", buffering=0) as file:

        def before_op() -> OpError | None:
            file.seek(0)
            file.write(b"%12d" % (number := next(numbers)))
            return fatal[1] if fatal and number == fatal[0] else None

        checker.before_op = before_op
        checker.run(functools.partial(step.method, host, *step.args))
    return checker.verdict


def _search(
    finding: Finding, candidate: Candidate, steps: Sequence[EngineCall], timeout: float, job: ReproJob
) -> MlxVerdict:
    """Makes a check's calls again. If the worker dies as the run's did, another stops before that op."""
    verdicts = [MlxVerdict()]
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(EngineFailure):
        (counter := Path(folder, "op-number")).touch()
        try:
            with new_worker(candidate, timeout, job) as call:
                deadline = time.monotonic() + job.search_seconds
                for step in steps:
                    verdicts.append(call(_replay, step, counter, None))
                    if verdicts[-1].wrong or time.monotonic() > deadline:
                        break
        except EngineFailure as failure:
            if failure.kind == finding.kind and (number := counter.read_text()):
                detail = f"During the call, the process {failure.detail}"
                error = OpError("timeout" if failure.verdict == "timeout" else "crash", detail)
                with new_worker(candidate, timeout, job) as call:
                    for step in steps[: len(verdicts) - 1]:
                        call(step.method, *step.args)
                    return call(_replay, steps[len(verdicts) - 1], counter, (int(number), error))
    not_checked = {op: reason for verdict in verdicts for op, reason in verdict.not_checked.items()}
    return MlxVerdict(verdicts[-1].wrong, sum(verdict.checked for verdict in verdicts), not_checked)
