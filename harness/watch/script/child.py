"""The process in which `crosscheck watch` runs a script."""

import contextlib
import faulthandler
import os
import pickle
import pkgutil
import signal
import sys
import threading
import traceback
import types
from pathlib import Path

from harness.backends.simulated import device as simulated
from harness.faults.catalogue import Plant
from harness.ops.aten.mode import watching
from harness.watch.session import Session


def main(settings: str, script: str, arguments: list[str]) -> int:
    """Returns the script's exit status."""
    folder: Path
    plant: Plant | None
    folder, fault, plant, simulate = pickle.loads(bytes.fromhex(settings))
    faulthandler.enable()
    if simulate:
        simulated.install()
    planter = pkgutil.resolve_name(plant.location) if plant else None
    session = Session(folder, fault, pending_call=True)
    session.save(complete=False)

    # The script starts as it would under plain Python, free to have modules with the names of ours.
    home = Path(script).resolve().parent
    theirs = {"reference"}
    if (
        any((home / name).exists() for name in ("harness.py", "harness/__init__.py"))
        and home != Path(__file__).parents[3]
    ):
        theirs.add("harness")
    for name in [name for name in sys.modules if name.split(".")[0] in theirs]:
        del sys.modules[name]
    sys.argv = [script, *arguments]
    sys.path.insert(0, str(home))

    status = 130
    try:
        with watching(
            session, lambda: planter(None, plant.site) if planter and plant else contextlib.nullcontext()
        ):
            status = _run(script)
            threading._shutdown()  # type: ignore[attr-defined]  # Waits for threads, as Python does at exit.
    except KeyboardInterrupt:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        session.save(complete=False)
        sys.stdout.flush()
        os._exit(130)
    session.save(complete=status == 0)
    return status


def _run(script: str) -> int:
    try:
        module = sys.modules["__main__"] = types.ModuleType("__main__")
        module.__file__ = path = str(Path(script).absolute())
        exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), module.__dict__)
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except Exception as error:
        trace = error.__traceback__
        while trace and trace.tb_frame.f_globals.get("__name__") != "__main__":
            trace = trace.tb_next
        traceback.print_exception(type(error), error, trace)
        return 1
    return 0
