"""Completes a watched program's results once it is over: how it died, and a repro of the root cause."""

import pickle
import signal
from dataclasses import replace
from pathlib import Path

from harness.backends import TORCH_BACKEND
from harness.core import Finding, Results, Run, load_results, printable, save_results, with_verdict
from harness.faults import Plant
from harness.ops import FAILED_CALL_FILE, PENDING_CALL_FILE, OpError, OpVerdict, last_call
from harness.repro import ReproJob, with_repro


def finish(
    folder: Path, plant: Plant | None, seconds: float, ended_by: signal.Signals | None = None
) -> Results:
    results = load_results(folder)
    # The system sends SIGKILL when memory runs out, which is not the fault of the op that was running.
    killed = ended_by is not None and ended_by.name == "SIGKILL"
    try:
        saved = folder / FAILED_CALL_FILE
        kept = pickle.loads(saved.read_bytes()) if saved.exists() else None
        op_call = last_call(folder / PENDING_CALL_FILE) if ended_by and not killed else None
    finally:
        for name in (FAILED_CALL_FILE, PENDING_CALL_FILE):
            (folder / name).unlink(missing_ok=True)
    if ended_by:
        seen, message = None, f"The script was ended by {ended_by.name}."
        if killed:
            message += " The system does that when memory runs out, and watching takes more of it."
        if op_call:
            wrong = OpError("crash", f"ended the process: it was ended by {ended_by.name}.")
            seen = OpVerdict(op_call.op, op_call.device, op_call.dtype, wrong)
            message = f"{seen.op} in {seen.dtype} {wrong.text}"
        crash = Finding("crash", "error", message, op=seen.op if seen else None, check="ops")
        if seen and not any(run.errors for run in results.runs):
            kept = (crash, seen, op_call)
        save_results(results := _with_crash(results, seen, crash), folder)
    if kept and seconds:
        finding, seen, op_call = kept
        job = ReproJob(folder, results.environment, seconds, plant)
        runs = [
            with_repro(run, finding, seen, op_call, job) if run.device == seen.device else run
            for run in results.runs
        ]
        save_results(results := replace(results, runs=tuple(runs)), folder)
    return results


def _with_crash(results: Results, seen: OpVerdict | None, finding: Finding) -> Results:
    device = seen.device if seen else results.runs[-1].device if results.runs else "cpu"
    blank = Run(
        TORCH_BACKEND.name, device, seen.dtype if seen else "fp32", "eager", "crash", truth="torch fp64"
    )
    run = next((run for run in results.runs if run.device == device), blank)
    run = with_verdict(replace(run, findings=(*run.findings, finding), checks={"ops": "fail"}), "crash")
    return replace(
        results, runs=(*(each for each in results.runs if each.device != device), run), complete=False
    )


def brief(results: Results, folder: Path) -> str:
    """What `harness.watch` prints."""
    ops = [each for run in results.runs for each in run.ops]
    not_checked = sum(each.cases for each in ops if each.status == "unchecked")
    lines = [f"{sum(each.cases for each in ops) - not_checked:,} ops judged, and {not_checked:,} not."]
    for run in results.runs:
        lines += [f"{run.device}: {run.verdict}{' (simulated)' * run.simulated}."]
        lines += [f"{each.kind} ({each.severity}): {each.message}" for each in run.findings[:1]]
        lines += [f"Repro: {folder / each.repro}" for each in run.findings if each.repro]
    return "\n".join(
        f"crosscheck: {printable(line)}" for line in [*lines, f"Results: {folder / 'results.json'}"]
    )
