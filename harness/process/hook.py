"""What the `sitecustomize.py` of `boot_hook` does, in a user's script and each Python process below it.

Nothing is checked or loaded before the program's own `import torch`, so the variables that it sets first
take effect, for torch and for NumPy.

The process may be any interpreter, and it may never use torch. So this file is run by its path, and needs
only the standard library until the process imports torch.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import importlib.util
import itertools
import os
import runpy
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

_HERE = Path(__file__).parent
_ROOT = _HERE.parents[1]


def start(folder: str, call: str, follow: bool, library: str = "torch") -> None:
    """`folder` holds the `sitecustomize.py`. If `follow`, the process also writes to the log there.

    `library` is the module to wait for, in place of torch.
    """
    sys.path[:] = [entry for entry in sys.path if Path(entry) != Path(folder)]
    log = runpy.run_path(str(_HERE / "process_log.py"))["ProcessLog"](folder) if follow else None
    script_call = log.take_script_call() if log else None  # Before another watch's hook runs.
    try:
        if theirs := PathFinder.find_spec("sitecustomize"):
            assert theirs.loader
            module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(theirs)
            theirs.loader.exec_module(module)
    finally:
        _arm(call, log, script_call, library)


def _arm(call: str, log: Any, script_call: str | None, library: str) -> None:
    stack, threads = contextlib.ExitStack(), None
    first_pid, first_path = os.getpid(), list(sys.path)
    if log:
        if not log.join(stack):
            return
        older_threads = runpy.run_path(str(_HERE / "older_threads.py"))["OlderThreads"]
        threads = older_threads(functools.partial(log.write, "failed"))

    def enter() -> None:
        own_call = script_call if os.getpid() == first_pid else None  # A fork of the script is a child.
        try:
            with _our_names(first_path):
                stack.enter_context(runpy.run_path(str(_HERE / "boot.py"))["boot"](own_call or call))
        except Exception as error:  # A child's `import torch` must still work.
            problem = f"Crosscheck could not start in it ({type(error).__name__}: {error})"
            if not log:
                print(f"crosscheck: nothing is planted in this process: {problem}.", file=sys.stderr)
            elif own_call:
                log.stop_script(problem)
            else:
                log.write("failed", problem)
        if threads:
            threads.share_modes()

    def at_exit() -> None:
        with stack:
            if threads:
                threads.before_end()
            if log and finder.waiting and "torch._C" in sys.modules:
                log.write("failed", "it imported torch in a way that Crosscheck did not notice")

    finder = _AfterImport(library, enter, threads.not_waiting if threads else contextlib.nullcontext)
    atexit.register(at_exit)  # The first to be registered runs last.
    if library in sys.modules:
        finder.waiting = False
        enter()
    else:
        sys.meta_path.insert(0, finder)


class _AfterImport:
    """An import finder that calls `then` once `library` is first imported. Both run in `during()`."""

    def __init__(self, library: str, then: Callable[[], None], during: Callable[[], Any]) -> None:
        self._library, self._then, self._during, self.waiting = library, then, during, True

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._library or not self.waiting:
            return None
        self.waiting = False
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.waiting = True  # A library may look for torch, and not import it.
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_then_call(module: ModuleType) -> None:
                with self._during():
                    execute(module)
                    if self.waiting and module.__name__ == name:
                        self.waiting = False
                        self._then()

            spec.loader.exec_module = execute_then_call  # type: ignore[method-assign]
        return spec


@contextlib.contextmanager
def _our_names(first_path: list[str]) -> Iterator[None]:
    """In the block, no file of the program hides Crosscheck or a library. After it, the program has its own.

    `first_path` is `sys.path` from before Python added the script's folder.
    """

    def take(package: str) -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == package}

    def is_theirs(package: str) -> bool:
        spec = sys.modules[package].__spec__ if package in sys.modules else PathFinder.find_spec(package)
        ours = _ROOT / package / "__init__.py"
        if package not in sys.modules and not (spec and spec.origin):
            return package == "reference"  # The program may yet add a folder to `sys.path`.
        return not (spec and spec.origin and Path(spec.origin).resolve() == ours.resolve())

    theirs = {package: take(package) for package in ("harness", "reference") if is_theirs(package)}
    path, loaded = list(sys.path), set(sys.modules)
    added = [entry for entry in path if entry not in first_path]
    sys.path[:] = ours_first = [entry for entry in path if entry in first_path] + added
    try:
        yield
    finally:
        # Another thread may have added entries since, at either end.
        before = list(itertools.takewhile(lambda entry: entry not in ours_first, sys.path))
        sys.path[:] = before + path + [entry for entry in sys.path if entry not in before + path]
        for package in [name for name in set(sys.modules) - loaded if "." not in name]:
            spec = PathFinder.find_spec(package, added) and PathFinder.find_spec(package)
            if spec and spec.origin not in (None, getattr(sys.modules[package], "__file__", spec.origin)):
                take(package)
        for package, modules in theirs.items():
            take(package)
            sys.modules.update(modules)
