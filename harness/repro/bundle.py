"""Writes `repro.py` and `issue.md`, and runs the script in a fresh process before it is offered."""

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
from harness.core import Code, Environment, Finding, Run, writing_results
from harness.faults import Plant
from harness.ops import GRAPH, OpCall, OpVerdict
from harness.repro import planted, simplify
from harness.repro.script import DATA_FILE, EXPECTED_LABEL, HANG_SECONDS, script_of
from harness.repro.shrink import Shrinker
from harness.workloads import ModelSource

_SCRIPT_SECONDS = 240 + HANG_SECONDS
_WRONG = "gives wrong values"
_TITLES: dict[Code, str] = {
    "not_finite": "gives NaN or infinity",
    "stray_write": "writes outside its view",
    "impossible_result": "gives an impossible result",
    "biased_draws": "is biased",
    "bad_call_accepted": "accepts an index out of range",
    "unsupported": "is not supported",
    "raised": "raises an error",
    "crash": "ends the process",
    "timeout": "hangs",
}
_BY_TORCH = (
    "The expected value is from the same op in fp64 on the CPU, which is second best to a reference outside "
    "torch. The tolerance is four times the error that rounding can cause there."
)
_BY_EAGER = "The graph was judged against eager fp64 on the CPU. The script compares with plain eager mode."


@dataclass(frozen=True)
class ReproJob:
    folder: Path
    environment: Environment
    seconds: float
    plant: Plant | None = None
    model: tuple[ModelSource, int] | None = None
    """What the fault is planted in, with its seed."""


@dataclass(frozen=True)
class Draft:
    title: str
    reason: str
    truth: str
    script: str
    data: dict[str, Any]
    files: dict[str, str]


def with_repro(run: Run, finding: Finding, seen: OpVerdict, op_call: OpCall, job: ReproJob) -> Run:
    """Gives the run's `finding` its `op` and a bundle."""
    assert seen.wrong
    with contextlib.closing(Shrinker(seen, job.seconds, job.plant, job.model)) as shrinker:
        cases = shrinker.shrink(op_call) or [(simplify.filled_in(op_call), seen.wrong)]

    def drafts() -> Iterable[Draft]:
        for case, wrong in cases:
            title = f"{seen.op} {_TITLES.get(wrong.code, _WRONG)} on {seen.device} in {seen.dtype}"
            truth = (
                _BY_EAGER
                if seen.op == GRAPH
                else _BY_TORCH
                if wrong.code in ("wrong_values", "not_finite")
                else ""
            )
            yield Draft(title, f"`{seen.op}` {wrong.text}", truth, *script_of(case, wrong, title), {})

    return with_bundle(run, finding, seen.op, drafts(), job)


def with_bundle(run: Run, finding: Finding, op: str, drafts: Iterable[Draft], job: ReproJob) -> Run:
    """Keeps the first draft that reproduces, or else the last."""
    folder = next(
        path for number in itertools.count(1) if not (path := job.folder / f"repro/{number}").exists()
    )
    for draft in drafts:
        with writing_results():
            folder.mkdir(parents=True, exist_ok=True)
            (folder / DATA_FILE).unlink(missing_ok=True)
            if draft.data:
                np.savez_compressed(folder / DATA_FILE, **draft.data)
            for name, text in {"repro.py": draft.script, **draft.files}.items():
                (folder / name).write_text(text, encoding="utf-8")
        output, reproduces = _try_out(folder, job, run.device == SIM_DEVICE)
        if reproduces:
            break
    with writing_results():
        (folder / "issue.md").write_text(_issue(draft, output, reproduces, run, job), encoding="utf-8")

    script = (folder / "repro.py").relative_to(job.folder).as_posix()
    if reproduces:
        return run.with_changed(finding, op=op, repro=script)
    note = "This did not fail when run alone. The saved script has the original inputs."
    return run.with_changed(
        finding, op=op, message=f"{finding.message} {note}", files=(*finding.files, script)
    )


def _try_out(folder: Path, job: ReproJob, simulate: bool) -> tuple[str, bool]:
    """A traceback exits with 1 too, so the script must also have printed its comparison."""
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
            return "Nothing: it did not end.", False
    return done.stdout.strip() or done.stderr.strip()[
        -2000:
    ], done.returncode == 1 and EXPECTED_LABEL in done.stdout


def _issue(draft: Draft, output: str, reproduces: bool, run: Run, job: ReproJob) -> str:
    caveats = {
        "This script did not fail in a fresh process. The fault may need earlier calls.": not reproduces,
        f"The fault {run.fault} was planted, so this is no real bug. Do not file it.": run.fault is not None,
        "The device was simulated. Do not file this.": run.simulated,
        f"The script needs {DATA_FILE}, which may hold a model's weights and activations.": bool(draft.data),
    }
    about = job.environment
    versions = {
        "PyTorch": about.torch,
        "pyopencl": about.pyopencl if backend_named(run.engine).library == "pyopencl" else None,
        "NumPy": about.numpy,
        "Python": about.python,
        "OS": about.os,
        "Processor": f"{about.chip} ({about.chip_arch})",
        "Process": f"{about.process_arch}{' under Rosetta' if about.rosetta else ''}",
        "Device": ", ".join(filter(None, (run.device, run.device_name, run.platform, run.driver))),
        **about.variables,
    }
    text = string.Template(Path(__file__).with_name("issue.md").read_text(encoding="utf-8")).substitute(
        title=draft.title,
        caveats="".join(f"> {caveat}\n\n" for caveat, holds in caveats.items() if holds),
        reason=draft.reason,
        script=draft.script,
        output=output.replace("```", "'''"),
        truth=draft.truth,
        versions="\n".join(f"{name}: {value}" for name, value in versions.items() if value),
    )
    # A driver's or torch's message may name any path.
    for home in (repr(str(Path.home()))[1:-1], str(Path.home()), Path.home().as_posix()):
        text = text.replace(home, "~") if len(home) > 1 else text
    text = re.sub(
        r"(?<![\w:/.~])(?:[A-Z]:|~)?(?:[/\\][\w.@+-]+(?: [\w.@+-]+(?=[/\\]))?){2,}",
        lambda path: re.split(r"[/\\]", path[0])[-1],
        text,
    )
    return re.sub(r"\n{3,}###", "\n\n###", text)
