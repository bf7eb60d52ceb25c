"""Writes `repro.py` and `issue.md`, and checks that the script fails in a fresh process."""

import contextlib
import itertools
import re
import string
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from harness.backends import SIM_DEVICE, backend_named
from harness.core import Environment, Finding, Run, writing_results
from harness.faults import Plant
from harness.ops import GRAPH, OpCall, OpError, OpVerdict
from harness.repro import planted, simplify
from harness.repro.script import DATA_FILE, EXPECTED_LABEL, HANG_SECONDS, script_of
from harness.repro.shrink import Shrinker
from harness.workloads import ModelSource

_SCRIPT_SECONDS = 240 + HANG_SECONDS
_OP_NOTE = (
    "The expected value comes from the same op in fp64 on the CPU, so it is not independent of torch. "
    "The tolerance is four times the error that rounding can cause in this op."
)
_GRAPH_NOTE = "Crosscheck compared with eager fp64 on the CPU. The script compares with plain eager mode."
_PATH = re.compile(r"(?<![\w:/.~])(?:[A-Z]:|~)?(?:[/\\][\w.@+-]+(?: [\w.@+-]+(?=[/\\]))?){2,}")


@dataclass(frozen=True)
class ReproJob:
    folder: Path
    environment: Environment
    seconds: float
    plant: Plant | None = None
    model: tuple[ModelSource, int] | None = None
    """The model that the fault is planted in, with its seed."""


@dataclass(frozen=True)
class Draft:
    title: str
    description: str
    reference_note: str
    script: str
    data: dict[str, Any]
    files: dict[str, str]


def with_repro(run: Run, finding: Finding, verdict: OpVerdict, op_call: OpCall, job: ReproJob) -> Run:
    """Shrinks the failing call, writes its bundle, and sets the finding's `op` and `repro`."""
    assert verdict.wrong
    with contextlib.closing(Shrinker(verdict, job.seconds, job.plant, job.model)) as shrinker:
        cases = shrinker.shrink(op_call) or [(simplify.filled_in(op_call), verdict.wrong)]

    def draft(case: OpCall, wrong: OpError) -> Draft:
        note = _OP_NOTE if wrong.code in ("wrong_values", "not_finite") else ""
        if verdict.op == GRAPH:
            note = _GRAPH_NOTE
        title = verdict.headline
        return Draft(title, f"`{verdict.op}` {wrong.text}", note, *script_of(case, wrong, title), {})

    return with_bundle(run, finding, verdict.op, itertools.starmap(draft, cases), job)


def with_bundle(run: Run, finding: Finding, op: str, drafts: Iterable[Draft], job: ReproJob) -> Run:
    """Keeps the first draft that reproduces, or else the last."""
    numbered = (job.folder / f"repro/{number}" for number in itertools.count(1))
    folder = next(path for path in numbered if not path.exists())
    for draft in drafts:
        with writing_results():
            folder.mkdir(parents=True, exist_ok=True)
            (folder / DATA_FILE).unlink(missing_ok=True)
            if draft.data:
                np.savez_compressed(folder / DATA_FILE, **draft.data)
            for name, text in {"repro.py": draft.script, **draft.files}.items():
                (folder / name).write_text(text, encoding="utf-8")
        output, reproduces = _run_script(folder, job, run.device == SIM_DEVICE)
        if reproduces:
            break
    with writing_results():
        (folder / "issue.md").write_text(_issue(draft, output, reproduces, run, job), encoding="utf-8")

    script = (folder / "repro.py").relative_to(job.folder).as_posix()
    if reproduces:
        return run.with_changed(finding, op=op, repro=script)
    advice = "The saved script makes the same call, but does not show the bug. Try a larger --repro-seconds."
    return run.with_changed(
        finding, op=op, message=f"{finding.message} {advice}", files=(*finding.files, script)
    )


def _run_script(folder: Path, job: ReproJob, simulate: bool) -> tuple[str, bool]:
    """Returns its output, and whether it showed the bug. Status 1 is not enough: a traceback gives 1 too."""
    with planted.environment(job.plant, job.model, simulate) as variables:
        try:
            done = subprocess.run(
                [sys.executable, "repro.py"],
                cwd=folder,
                env=variables,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=_SCRIPT_SECONDS,
                check=False,
            )
        except subprocess.TimeoutExpired:
            return "(The script timed out.)", False
    output = done.stdout.strip() or done.stderr.strip()[-2000:]
    return output, done.returncode == 1 and EXPECTED_LABEL in done.stdout


def _issue(draft: Draft, output: str, reproduces: bool, run: Run, job: ReproJob) -> str:
    caveats = {
        "This script did not fail in a fresh process. The bug may need earlier calls.": not reproduces,
        f"The fault {run.fault} was planted, so this is not a real bug. Do not file it.": run.fault
        is not None,
        "The device was simulated. Do not file this.": run.simulated,
        f"The script needs {DATA_FILE}. It may contain model weights and activations.": bool(draft.data),
    }
    environment = job.environment
    versions = {
        "PyTorch": environment.torch,
        "pyopencl": environment.pyopencl if backend_named(run.engine).library == "pyopencl" else None,
        "NumPy": environment.numpy,
        "Python": environment.python,
        "OS": environment.os,
        "Processor": f"{environment.chip} ({environment.chip_arch})",
        "Process": f"{environment.process_arch}{' under Rosetta' if environment.rosetta else ''}",
        "Device": ", ".join(filter(None, (run.device, run.device_name, run.platform, run.driver))),
        **environment.variables,
    }
    text = string.Template(Path(__file__).with_name("issue.md").read_text(encoding="utf-8")).substitute(
        title=draft.title,
        caveats="".join(f"> {caveat}\n\n" for caveat, applies in caveats.items() if applies),
        description=draft.description,
        script=draft.script,
        output=output.replace("```", "'''"),
        reference_note=draft.reference_note,
        versions="\n".join(f"{name}: {value}" for name, value in versions.items() if value),
    )
    # A driver's or torch's message may contain any path. Keep only its last part.
    for home in (repr(str(Path.home()))[1:-1], str(Path.home()), Path.home().as_posix()):
        text = text.replace(home, "~") if len(home) > 1 else text
    text = _PATH.sub(lambda path: re.split(r"[/\\]", path[0])[-1], text)
    return re.sub(r"\n{3,}###", "\n\n###", text)
