"""Runs the script with one interpreter, and tells a wrong result from a release that cannot run it."""

import contextlib
import re
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

import psutil

from harness.core import first_sentence
from harness.process import crash_of, kill_descendants
from harness.repro.bisect.record import Outcome
from harness.torch_runtime import explain_torch_error

_LAUNCH = """\
import sys
raised, folder, *sys.argv = sys.argv[1:]
sys.path[:] = [folder, *filter(None, sys.path)]
import pathlib, runpy, traceback
try:
    runpy.run_path(sys.argv[0], run_name="__main__")
except Exception as error:
    text, line = f"{type(error).__name__}: {error}", traceback.extract_tb(error.__traceback__)[-1].line or ""
    if isinstance(error, (IndexError, ValueError)) and "argv" in line:
        text = "TypeError: The script needs an argument, and bisect gives it none."
    pathlib.Path(raised).write_text(text, "utf-8", "replace")
    raise
"""
"""Saves the exception that ends the script. Its output may also hold tracebacks that it has handled."""
_CAUGHT = re.compile(r"^observed: (\w+)\(['\"](.*)['\"]\)$", re.M)
"""What our repro of an op that raises prints."""
_CHILD_RAISED = re.compile(r"^observed: status 1$", re.M)
"""What our repro of a crash prints if its child ended in an exception instead."""
_LAST_EXCEPTION = re.compile(r".*^Traceback .*?^(?:\w+\.)*(\w+(?:: .*|$))", re.M | re.S)
_USAGE = re.compile(r"usage:.*", re.I)
_CANNOT_RUN = (
    *("ImportError", "ModuleNotFoundError", "AttributeError", "TypeError", "NotImplementedError"),
    *("SyntaxError", "IndentationError", "NameError", "FileNotFoundError", "PermissionError", "MemoryError"),
)
"""Python exits with 1 after these too, but they mean that the script never reached its answer."""
_MISSING = re.compile(
    r"not compiled with|not linked with support|Found no NVIDIA driver|No CUDA GPUs|driver .* too old"
    r"|device type at start of device string|Numpy is not available|no kernel image is available"
    r"|operator \S+ does not exist|cannot open shared object file|Library not loaded|DLL load failed"
    # The call does not fit this release's op. `torch.ops` and TorchScript raise RuntimeError for that.
    r"|is missing value for argument|Unknown keyword argument|expected at most \d+ argument"
    r"|takes \d+ positional argument|specified both as positional and keyword|Expected a value of type"
    r"|Unknown builtin op|Keyword argument \w+ unknown|Argument \w+ not provided"
    r"|to match any schema|Arguments for call are not valid|object has no attribute"
    # torch.compile wraps Python's own errors.
    r"|unexpected keyword argument|missing \d+ required \S+ argument|invalid combination of arguments"
    # The release lacks this value of an argument.
    r"|Invalid backend:|Unrecognized mode=|Unexpected optimization option|argument must be either"
    r"|expected \w+ to be one of"
)


def outcome_of(
    python: Path, script: Path, variables: Mapping[str, str], timeout: float
) -> tuple[Outcome, str | None]:
    """With the reason for a skip, or the exception behind a wrong result."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        printed, errors, raised = (Path(folder, name) for name in ("printed", "errors", "raised"))
        raised.touch()
        command: list[str | Path] = [
            python,
            "-c",
            _LAUNCH,
            raised,
            script.resolve().parent,
            script.absolute(),
        ]
        status = _status_of(command, variables, printed, errors, timeout)
        stdout, stderr, exception = (file.read_text("utf-8", "replace") for file in (printed, errors, raised))
    if status is None:
        return "skipped", f"It did not end in {timeout:g} s. If it is only slow, raise --timeout."
    if status not in (0, 1):
        crash = crash_of(status)
        return "skipped", f"It was ended by {crash.name}." if crash else f"It exited with status {status}."
    # For a repro of an unsupported op, that op's absence is the bug.
    absence_is_the_bug = b" is not supported on " in script.read_bytes().partition(b"\n")[0]
    if not exception and not absence_is_the_bug and (caught := _CAUGHT.search(stdout)):
        exception = f"{caught[1]}: {caught[2]}"
    if not exception and _CHILD_RAISED.search(stdout) and (in_child := _LAST_EXCEPTION.match(stderr)):
        exception = in_child[1]
    if status and not exception and (usage := _USAGE.match(stdout or stderr)):
        return "skipped", f"It needs an argument, and bisect gives it none: {usage[0][:200]}"
    kind, _, message = exception.partition(": ")
    detail = f"{kind}: {first_sentence(message)[:200]}".removesuffix(": ") or None
    if exception and _cannot_run(kind, message):
        return "skipped", detail
    return ("wrong", detail) if status else ("right", None)


def _status_of(
    command: list[str | Path], variables: Mapping[str, str], printed: Path, errors: Path, timeout: float
) -> int | None:
    """None after a hang. The output goes to a file, since a child of the script could hold a pipe open."""
    with printed.open("wb") as file, errors.open("wb") as other:
        pipes = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": other}
        with psutil.Popen(command, env=variables, **pipes) as process:
            try:
                return process.wait(timeout)
            except psutil.TimeoutExpired:
                return None
            finally:
                with contextlib.suppress(psutil.Error):
                    kill_descendants(process)
                    process.kill()


def _cannot_run(kind: str, message: str) -> bool:
    if kind in _CANNOT_RUN or _MISSING.search(message):
        return True
    failure = explain_torch_error(RuntimeError(f"{kind}: {message}"))
    return kind != "AssertionError" and (failure.verdict == "unsupported" or failure.cause == "out_of_memory")
