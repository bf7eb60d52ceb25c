"""The script that every Python process of ours starts with: a worker, a watched script, or a planted fault.

It imports the parent's own copy of Crosscheck, whatever the current folder holds, and calls one function.
"""

import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any


def boot_command(function: Callable[..., Any], *args: Any) -> list[str]:
    """Python's arguments for a process that exits with what `function(*args)` returns."""
    return [__file__, pickle.dumps((function, args)).hex()]


def boot_hook(function: Callable[..., Any], *args: Any) -> str:
    """The text of a `sitecustomize.py` that calls `function(*args)`, and keeps its result alive."""
    script, call = boot_command(function, *args)
    return f"import runpy\nkept = runpy.run_path({script!r})['boot']({call!r})\n"


def boot(call: str) -> Any:
    sys.path.insert(0, str(Path(__file__).parents[2]))
    for package in ("harness", "reference"):
        __import__(package)
    del sys.path[0]
    function, args = pickle.loads(bytes.fromhex(call))
    return function(*args)


if __name__ == "__main__":
    sys.path[:] = [entry for entry in sys.path if Path(entry) != Path(__file__).resolve().parent]
    sys.exit(boot(sys.argv.pop(1)))
