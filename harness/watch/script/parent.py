"""Starts the process that runs a watched script, and completes its results."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from harness.core import RESULTS_FILE, ExitStatus, Results, RunOptions, check_range, writing_results
from harness.ops import load_known_bugs
from harness.process import Crash, boot_command, children_with, crash_of, own_variables, run_python
from harness.repro import script_fault
from harness.watch.finish import clear, finish, last_save, prepare
from harness.watch.setup import IN_NEW_PROCESS, TIME_BUDGETS, Setup
from reference import InputError
from reference.loading import import_torch

_MAIN = "harness.watch.script.child:main"
"""By name, since that module imports torch."""


def watch_script(
    script: str,
    arguments: Sequence[str],
    options: RunOptions,
    simulate: bool,
    folder: Callable[[], Path],
    is_module: bool = False,
    time_budget: float | None = None,
) -> tuple[Results, Path, int]:
    """Returns the results, the folder to save them in, and the script's exit status unless it crashed.

    `folder` makes the results folder. It is called only after the arguments have been checked.
    """
    check_range("--time-budget", time_budget, *TIME_BUDGETS)
    fault = script_fault(None if is_module else script, options.fault)
    if fault and fault.needs_the_model:
        raise InputError(f"The fault {fault.name} needs RWKV's own weights. Try --fault op-gain:addmm.")
    known = load_known_bugs(options.known_bugs)
    out, plant = folder(), fault.plant if fault else None
    simulate = simulate or bool(options.simulate_as or (fault and fault.device))
    setup = Setup(options.fault, plant, simulate, options.simulate_as, time_budget=time_budget)
    with contextlib.ExitStack() as stack:
        with writing_results():
            children = stack.enter_context(children_with(IN_NEW_PROCESS, setup))
        command = boot_command(_MAIN, out.absolute(), children.folder, setup, is_module)
        prepare(out)
        status = run_python([*command, script, *arguments], own_variables())
        crash = _how_it_ended(out, status)
        with writing_results():
            results = finish(out, fault, options.repro_seconds, crash, known, options.simulate_as, children)
    runs = tuple(
        replace(run, script=f"-m {script}" if is_module else Path(script).name) for run in results.runs
    )
    return replace(results, runs=runs, complete=results.complete and not status), out, 0 if crash else status


def _how_it_ended(out: Path, status: int) -> Crash | None:
    """Raises if it left no results to complete."""
    saved = last_save(out)
    if saved == "failed":
        clear(out)
        raise InputError(f"The results in {out} are incomplete. Free some space, and watch the script again.")
    if not (out / RESULTS_FILE).exists():
        clear(out)
        if status == ExitStatus.INTERRUPTED:
            raise KeyboardInterrupt
        import_torch()
        raise InputError("Crosscheck could not start watching the script. See the error above.")
    return crash_of(status, chose_status=saved == "done")
