"""`crosscheck watch` and `crosscheck plant`, which both run a user's script in a process of its own."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from crosscheck._running import writing_report
from harness.core.options import MOST_REPRO_SECONDS
from harness.core.storage import RESULTS_FILE, output_folder, save_results, writing_results
from harness.faults.catalogue import Fault, find_fault
from harness.repro import planted
from harness.runner.request import check_range
from harness.watch.finish import finish
from harness.workloads.workload import load_model
from reference import InputError
from reference.loading.torch_import import import_torch
from reports.files.write import discard_reports, write_reports
from reports.terminal.output import Terminal
from reports.terminal.watch import print_watch

_BOOT = """
import sys
sys.path[:] = [entry for entry in sys.path if entry]
sys.path.insert(0, sys.argv[1])
from harness.watch.script.child import main
del sys.path[0]
sys.exit(main(sys.argv[2], sys.argv[3], sys.argv[4:]))
"""
_GRACE_SECONDS = 2.0
_LAST_SECONDS = 15.0


def _check_script(script: str) -> None:
    if not Path(script).is_file():
        hint = (
            "Leave out the word python."
            if script.startswith("python")
            else "Give the path of a Python script."
        )
        raise InputError(f"There is no file {script!r}. {hint}")


def _torch_fault(name: str | None) -> Fault | None:
    fault = find_fault(name) if name else None
    if fault and fault.engine != "torch":
        raise InputError(
            f"The fault {fault.name} is in Crosscheck's OpenCL kernels. Use it with `crosscheck run`."
        )
    return fault


def watch(options: Namespace) -> int:
    _check_script(options.script)
    check_range("--repro-seconds", options.repro_seconds, 0, MOST_REPRO_SECONDS)
    fault = _torch_fault(options.fault)
    if fault and fault.needs_the_model:
        raise InputError(f"The fault {fault.name} needs RWKV's own weights. Try --fault op-gain:addmm.")
    out = output_folder(options.out, RESULTS_FILE)
    with writing_results():
        discard_reports(out)
    plant = fault.plant if fault else None
    settings = pickle.dumps(
        (out.absolute(), options.fault, plant, options.simulate or bool(fault and fault.device))
    )
    root = str(Path(__file__).parents[1])
    status = _wait(
        subprocess.Popen(
            [sys.executable, "-c", _BOOT, root, settings.hex(), options.script, *options.arguments]
        )
    )

    if not (out / RESULTS_FILE).exists():
        if status == 130:
            raise KeyboardInterrupt
        import_torch()
        raise InputError("Torch could not be watched, for the reason above.")
    with writing_results():
        results = finish(out, plant, options.repro_seconds, signal.Signals(-status) if status < 0 else None)
        named = (replace(run, script=Path(options.script).name) for run in results.runs)
        save_results(results := replace(results, runs=tuple(named)), out)
    try:
        with writing_report(out):
            write_reports([(results, out)], out)
    finally:
        print_watch(Terminal(stderr=True), results, out, status)
    verdicts = {run.verdict for run in results.runs}
    if status == 130:
        return 130
    return 1 if verdicts & {"fail", "crash"} else 0 if verdicts == {"pass"} and not status else 3


def _wait(process: "subprocess.Popen[bytes]") -> int:
    """What an interruption means is the script's affair. One that did not reach it is passed on."""

    def interrupt(number: int, _: object) -> None:
        if number == signal.SIGTERM or not _in_the_foreground():
            # It may have gone to the whole group, so the script is first given time to end.
            for seconds, how in ((_GRACE_SECONDS, signal.SIGINT), (_LAST_SECONDS, signal.SIGTERM)):
                timer = threading.Timer(seconds, process.send_signal, [how])
                timer.daemon = True
                timer.start()

    handlers = {number: signal.signal(number, interrupt) for number in (signal.SIGINT, signal.SIGTERM)}
    status = process.wait()
    for number, handler in handlers.items():
        signal.signal(number, handler)
    return 130 if status in (-signal.SIGINT, -signal.SIGTERM) else status


def _in_the_foreground() -> bool:
    """A terminal sends its Ctrl-C to the script as well."""
    if sys.platform == "win32":
        return True
    with contextlib.suppress(OSError), Path("/dev/tty").open() as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def plant(options: Namespace) -> int:
    """Passes the script's own exit status on."""
    _check_script(options.script)
    fault = _torch_fault(None if options.fault == "none" else options.fault)
    if fault and fault.needs_the_model and not options.model:
        raise InputError(
            f"The fault {fault.name} knows its place by a model's weights. Give the run's --model."
        )
    model = (options.model, options.seed) if options.model else None
    if model:
        load_model(*model)
    simulate = options.simulate or bool(fault and fault.device)
    with planted.environment(fault.plant if fault else None, model, simulate) as variables:
        status = _wait(subprocess.Popen([sys.executable, options.script, *options.arguments], env=variables))
    return 128 - status if status < 0 else status
