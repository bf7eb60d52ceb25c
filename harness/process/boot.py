"""The script that every Python process of ours starts with: a worker, or the hook in a user's program.

It imports the parent's own copy of Crosscheck, whatever the current folder holds, and calls one function.
"""

import pickle
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any


def boot_command(function: Callable[..., Any] | str, *args: Any) -> list[str]:
    """Python's arguments for a process that exits with what `function(*args)` returns.

    A function that this process should not import is given by its name, as `module:function`.
    """
    return [__file__, pickle.dumps((function, args)).hex()]


def boot_hook(
    folder: Path, function: Callable[..., Any] | str, *args: Any, follow: bool = False, library: str = "torch"
) -> None:
    """Writes a `sitecustomize.py`, for processes that have `folder` first in their PYTHONPATH.

    Each enters the context `function(*args)` when it imports `library`, and leaves it at exit.
    See `hook.py`.
    """
    script, settings = (
        Path(__file__).with_name("hook.py"),
        (str(folder), boot_command(function, *args)[1], follow, library),
    )
    text = f"import runpy\nrunpy.run_path({str(script)!r})['start']{settings!r}\n"
    (folder / "sitecustomize.py").write_text(text, encoding="utf-8")


def boot(call: str) -> Any:
    sys.path.insert(0, str(Path(__file__).parents[2]))
    for package in ("harness", "reference"):
        __import__(package)
    del sys.path[0]
    function, args = pickle.loads(bytes.fromhex(call))
    return (pkgutil.resolve_name(function) if isinstance(function, str) else function)(*args)


if __name__ == "__main__":
    sys.path[:] = [entry for entry in sys.path if Path(entry) != Path(__file__).resolve().parent]
    sys.exit(boot(sys.argv.pop(1)))
