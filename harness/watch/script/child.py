"""The process in which `crosscheck watch` runs a script."""

import atexit
import contextlib
import faulthandler
import importlib.util
import os
import runpy
import signal
import sys
import threading
import traceback
import types
from pathlib import Path

from harness.backends import install_simulated_device
from harness.core import ROOT, ExitStatus, cannot_write, forget, printable
from harness.watch.finish import give_up_reserve, save_last
from harness.watch.follow import following, planter
from harness.watch.session import Session
from harness.watch.setup import Setup


def main(folder: Path, children: Path, setup: Setup, is_module: bool) -> int:
    """Runs the script or module in `sys.argv`, and returns its exit status."""
    faulthandler.enable()
    try:
        if setup.simulate:
            install_simulated_device(setup.simulate_as)
        return _watch(folder, children, setup, is_module)
    except NotImplementedError as error:  # This torch cannot have the simulated device.
        print(f"crosscheck: {error}", file=sys.stderr)
        return ExitStatus.BAD_INPUT
    except OSError as error:  # The script's own exceptions never get here.
        with contextlib.suppress(OSError):
            give_up_reserve(folder)
        print(f"crosscheck: {printable(cannot_write(error))}", file=sys.stderr)
        return ExitStatus.BAD_INPUT


def _watch(folder: Path, children: Path, setup: Setup, is_module: bool) -> int:
    apply_fault = planter(setup.plant)
    session = Session(folder, setup.fault, setup.outside, setup.time_budget)
    session.running_call.move_to(folder)

    # Start the script as plain Python would. Its modules may have the same names as Crosscheck's.
    del sys.argv[0]
    script = sys.argv[0]
    home = Path.cwd() if is_module else Path(script).resolve().parent
    sys.path.insert(0, str(home))
    forget("reference")
    if home != ROOT and any((home / name).exists() for name in ("harness.py", "harness/__init__.py")):
        forget("harness")
    if is_module and not _exists(script.partition(".")[0]):
        print(
            f"crosscheck: there is no module {script!r}. Give a name that `python -m` takes.", file=sys.stderr
        )
        return ExitStatus.BAD_INPUT
    session.save(complete=False)

    try:
        with following(session, children), session.watching(apply_fault):
            status = _run(script, is_module)
            # As Python does at exit: waits for threads, and then calls the handlers.
            threading._shutdown()  # type: ignore[attr-defined]
            atexit._run_exitfuncs()
    except KeyboardInterrupt:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        with contextlib.suppress(OSError):  # The parent reports it.
            if not session.in_child:
                save_last(folder, lambda: session.save(complete=False))
            sys.stdout.flush()
        os._exit(ExitStatus.INTERRUPTED)
    if not session.in_child:  # A fork may run to the end of the script too.
        save_last(folder, lambda: session.save(complete=status == 0))
    return status


def _exists(package: str) -> bool:
    return bool(package) and (package in sys.modules or importlib.util.find_spec(package) is not None)


def _run(script: str, is_module: bool) -> int:
    try:
        module = sys.modules["__main__"] = types.ModuleType("__main__")
        if is_module:
            sys.argv[0] = "-m"
            runpy._run_module_as_main(script)  # type: ignore[attr-defined]  # What `python -m` calls.
        else:
            module.__file__ = path = str(Path(script).absolute())
            exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), module.__dict__)
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except Exception as error:
        trace = error.__traceback__
        while trace and trace.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            trace = trace.tb_next
        traceback.print_exception(type(error), error, trace)
        return 1
    return 0
