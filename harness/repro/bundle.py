"""Writes `repro.py` and `issue.md`, once the script fails in a fresh process and passes on the CPU."""

import contextlib
import itertools
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from harness.backends import Candidate, EnginePool, backend_named
from harness.core import EngineFailure, Environment, Finding, Run, writing_results
from harness.faults import Plant
from harness.ops import GRAPH, OpError, OpVerdict
from harness.repro import planted
from harness.repro.script import (
    COMPILED,
    DATA_FILE,
    EXPECTED_LABEL,
    HANG_SECONDS,
    can_show,
    from_template,
    script_of,
)
from harness.repro.shrink import Shrinker
from harness.repro.title import title_of
from harness.saved_calls import OpCall
from harness.sweep import KnownBug
from harness.torch_runtime import SIM_DEVICE
from harness.workloads import ModelSource

IN_REPRO_VARIABLE = "CROSSCHECK_IN_REPRO"
"""Set while a repro is tried. If that imports code that calls `check_kernel`, it must try no repro itself."""
_SCRIPT_SECONDS = 240 + HANG_SECONDS
OP_NOTE = (
    "The expected value was computed in fp64 on the CPU, from the same inputs. "
    "The tolerance is several times the error that rounding can cause in this op."
)
_GRAPH_NOTE = "Crosscheck compared with eager fp64 on the CPU. The script compares with plain eager mode."
_PATH = re.compile(r"(?<![\w:/.~])(?:[A-Z]:|~)?(?:[/\\][\w.@+-]+(?: [\w.@+-]+(?=[/\\]))?){2,}")

_Outcome = Literal["verified", "fails", "does not fail", "fails on the CPU too"]
"""A script that is `verified` also passed on the CPU. One that only `fails` was not run there."""
_PROBLEMS: dict[_Outcome, str] = {
    "does not fail": "did not fail in a fresh process. The bug may need earlier calls, or a kernel or "
    "setting that only the original program has.",
    "fails on the CPU too": "also fails on the CPU, with no fault planted. Either the CPU is wrong too, or "
    "the script's check is too strict.",
}


@dataclass(frozen=True)
class ReproJob:
    folder: Path
    environment: Environment
    seconds: float
    plant: Plant | None = None
    model: tuple[ModelSource, int] | None = None
    """The model that the fault is planted in, with its seed."""
    known: tuple[KnownBug, ...] = ()

    @property
    def search_seconds(self) -> float:
        """The search for the wrong op may take twice the budget for shrinking."""
        return 2 * self.seconds


@dataclass(frozen=True)
class Draft:
    title: str
    description: str
    reference_note: str
    script: str
    data: dict[str, Any]
    files: dict[str, str]
    cpu_script: str | None = None
    """The same script for the CPU, if that can serve as a correct backend."""
    template: str = "issue.md"


@contextlib.contextmanager
def new_worker(candidate: Candidate, timeout: float, job: ReproJob) -> Iterator[Callable[..., Any]]:
    """Yields the `call` method of a worker that is set up as the run's was."""
    with contextlib.closing(EnginePool(timeout, reuse=True)) as pool, pool.worker(candidate.engine) as worker:
        host = worker.host()
        if not host.start(candidate).available:
            raise EngineFailure.unavailable("")
        if job.model:
            host.load(*job.model, job.plant)
        else:
            host.plant(job.plant)
        yield worker.call


def with_repro(run: Run, finding: Finding, verdict: OpVerdict, op_call: OpCall, job: ReproJob) -> Run:
    """Shrinks the failing call, writes its bundle, and sets the finding's `op` and `repro`."""
    assert verdict.wrong
    if not can_show(op_call, verdict.wrong):
        note = "There is no repro, because a script that makes this one call could not show the error."
        return run.with_changed(finding, op=verdict.op, message=f"{finding.message} {note}")
    with contextlib.closing(
        Shrinker(verdict, job.seconds, job.plant, job.model, run.simulated_as)
    ) as shrinker:
        cases = shrinker.shrink(op_call)

    def draft(case: OpCall, wrong: OpError) -> Draft:
        note = OP_NOTE if wrong.code in ("wrong_values", "not_finite") else ""
        if verdict.op == GRAPH:
            note = _GRAPH_NOTE
        script, data = script_of(case, wrong, verdict.headline)
        on_cpu = script_of(replace(case, device="cpu"), wrong, verdict.headline)[0]
        title, description = title_of(replace(verdict, wrong=wrong), case), f"`{verdict.op}` {wrong.text}"
        return Draft(title, description, note, script, data, {}, on_cpu if shrinker.cpu_is_correct else None)

    return with_bundle(run, finding, verdict.op, itertools.starmap(draft, cases), job)


def with_bundle(run: Run, finding: Finding, op: str, drafts: Iterable[Draft], job: ReproJob) -> Run:
    """Keeps the first draft that reproduces, or else the last. A known bug gets no `issue.md`."""
    with writing_results():
        folder = _new_folder(job.folder / "repro")
    for draft in drafts:
        _write(folder, draft.script, draft)
        output, outcome = _verify(folder, draft, job, run)
        if outcome not in _PROBLEMS:
            break
    if op == GRAPH and outcome not in _PROBLEMS:
        draft = _with_aot_eager(draft, job, run)
    if job.plant or not finding.known_bug:
        with writing_results():
            (folder / "issue.md").write_text(_issue(draft, output, outcome, run, job), encoding="utf-8")

    script = (folder / "repro.py").relative_to(job.folder).as_posix()
    if outcome not in _PROBLEMS:
        return run.with_changed(finding, op=op, repro=script)
    message = f"{finding.message} The saved script makes the same call, but it {_PROBLEMS[outcome]}"
    return run.with_changed(finding, op=op, message=message, files=(*finding.files, script))


def _new_folder(parent: Path) -> Path:
    """Under pytest-xdist, several processes take numbers at once."""
    parent.mkdir(parents=True, exist_ok=True)
    number = 1
    while True:
        with contextlib.suppress(FileExistsError):
            (folder := parent / str(number)).mkdir()
            return folder
        number += 1


def _write(folder: Path, script: str, draft: Draft) -> None:
    with writing_results():
        (folder / DATA_FILE).unlink(missing_ok=True)
        if draft.data:
            np.savez_compressed(folder / DATA_FILE, **draft.data)
        for name, text in {"repro.py": script, **draft.files}.items():
            (folder / name).write_text(text, encoding="utf-8")


def _verify(folder: Path, draft: Draft, job: ReproJob, run: Run) -> tuple[str, _Outcome]:
    """Also returns what the script printed on the failing device."""
    status, output = _run_on_device(folder, job, run)
    if status != 1:
        return output, "does not fail"
    if draft.cpu_script is None:
        return output, "fails"
    with tempfile.TemporaryDirectory() as spare:
        _write(Path(spare), draft.cpu_script, draft)
        status, _ = _run_script(Path(spare), None)
    return output, "verified" if status == 0 else "fails on the CPU too"


def _with_aot_eager(draft: Draft, job: ReproJob, run: Run) -> Draft:
    """Runs a graph's script again without Inductor, which tells PyTorch's developers where to look."""
    with tempfile.TemporaryDirectory() as spare:
        _write(Path(spare), draft.script.replace(COMPILED, 'torch.compile(f, backend="aot_eager")'), draft)
        status, _ = _run_on_device(Path(spare), job, run)
    result = "is correct" if status == 0 else "fails too" if status == 1 else "could not be tried"
    return replace(draft, title=f"{draft.title} (aot_eager {result})")


def _run_on_device(folder: Path, job: ReproJob, run: Run) -> tuple[int | None, str]:
    """The status is None if the script did not reach its comparison: a traceback gives status 1 too."""
    with planted.environment(job.plant, job.model, run.device == SIM_DEVICE, run.simulated_as) as variables:
        status, output = _run_script(folder, variables)
    return status if EXPECTED_LABEL in output else None, output


def _run_script(folder: Path, variables: dict[str, str] | None) -> tuple[int | None, str]:
    try:
        done = subprocess.run(
            [sys.executable, "repro.py"],
            cwd=folder,
            env={**(os.environ if variables is None else variables), IN_REPRO_VARIABLE: "1"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_SCRIPT_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return None, "(The script timed out.)"
    if output := done.stdout.strip():
        return done.returncode, output
    return None, done.stderr.strip()[-2000:]


def _control_note(outcome: _Outcome, run: Run) -> str:
    if outcome == "verified":
        return f"The same script exits 0 on the CPU{', without the planted fault' if run.fault else ''}."
    if outcome != "fails":
        return ""
    reason = ", because the CPU itself gives the wrong result" if run.device in ("cpu", SIM_DEVICE) else ""
    return f"The script was not run on a correct backend{'' if run.fault else reason}."


def _issue(draft: Draft, output: str, outcome: _Outcome, run: Run, job: ReproJob) -> str:
    caveats = {
        f"This script {_PROBLEMS.get(outcome)}": outcome in _PROBLEMS,
        f"The fault {run.fault} was planted, so this is not a real bug. Do not file it.": run.fault
        is not None,
        "The device was simulated. Do not file this.": run.simulated,
        f"The script needs {DATA_FILE}. It may contain model weights and activations.": bool(draft.data),
    }
    environment, backend = job.environment, backend_named(run.engine)
    libraries = (run.engine,) if backend.runs_gguf else ("mlx", "mlx-lm") if backend.library == "mlx" else ()
    versions = {
        "PyTorch": environment.torch,
        "pyopencl": environment.pyopencl if backend.library == "pyopencl" else None,
        **{name: environment.libraries.get(name) for name in libraries},
        "NumPy": environment.numpy,
        "Python": environment.python,
        "OS": environment.os,
        "Processor": f"{environment.chip} ({environment.chip_arch})",
        "Process": f"{environment.process_arch}{' under Rosetta' if environment.rosetta else ''}",
        "Device": ", ".join(filter(None, (run.device, run.device_name, run.platform, run.driver))),
        **environment.variables,
    }
    text = from_template(
        draft.template,
        title=draft.title,
        caveats="".join(f"> {caveat}\n\n" for caveat, applies in caveats.items() if applies),
        description=draft.description,
        model=run.model and f"{run.model.name} ({run.model.architecture or 'RWKV'}), in {run.dtype}",
        script=draft.script,
        output=output.replace("```", "'''"),
        notes=f"{_control_note(outcome, run)} {draft.reference_note}".strip(),
        versions="\n".join(f"{name}: {value}" for name, value in versions.items() if value),
    )
    return re.sub(r"\n{3,}###", "\n\n###", without_paths(text))


def without_paths(text: str) -> str:
    """A driver's or torch's message may contain any path. This keeps only its last part."""
    for home in (repr(str(Path.home()))[1:-1], str(Path.home()), Path.home().as_posix()):
        text = text.replace(home, "~") if len(home) > 1 else text
    return _PATH.sub(lambda path: re.split(r"[/\\]", path[0])[-1], text)
