"""Where in the user's program an op was called."""

import functools
import itertools
import sys
import sysconfig
import threading
import traceback
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Literal

import torch
from torch.autograd.function import BackwardCFunction
from torch.utils.weak import WeakIdKeyDictionary

_HIDDEN = (Path(torch.__file__).parent, Path(__file__).parents[1], Path(__file__).parents[2] / "crosscheck")
_CALL, _WRAPPER = "_call_impl", "_wrapped_call_impl"
"""The function that calls a module, and the one that usually calls that."""
_CHECKPOINT = "checkpoint"
"""The function that runs a part of a model, and runs it again in the backward pass."""
_BACKWARD = (torch.autograd.backward.__code__, torch.autograd.grad.__code__)
_KEY = "crosscheck callsite"
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


class _Dispatch(threading.local):
    caller: FrameType | None = None
    """The frame that called the dispatch mode, while that runs. Walking the mode's own frames is slow."""


dispatch = _Dispatch()


@dataclass(unsafe_hash=True)  # A frozen one takes three times as long to make.
class Callsite:
    """It is quick to make, and turned into text only for a finding."""

    lines: tuple[tuple[str, int], ...]
    """Files and line numbers, the innermost first."""
    modules: tuple["weakref.ref[torch.nn.Module]", ...]
    """Those that were running, the innermost first."""
    checkpoint: "Callsite | None" = None
    """Where the innermost activation checkpoint around it was called."""

    @staticmethod
    def here() -> "Callsite":
        return Callsite._from(dispatch.caller or sys._getframe(1))

    @staticmethod
    def _from(frame: FrameType | None) -> "Callsite":
        """What is outside a module's call stays the same during it, so it is kept in that call's frame."""
        lines: list[tuple[str, int]] = []
        while frame:
            code = frame.f_code
            if code.co_name == _CALL:
                # The wrapper has the same module, and its few variables are much quicker to read.
                is_wrapped = (caller := frame.f_back) and caller.f_code.co_name == _WRAPPER
                variables = (caller if caller and is_wrapped else frame).f_locals
                if not (outer := variables.get(_KEY)) and (module := _called_module(variables)):
                    outer = Callsite._from(frame.f_back)
                    outer = variables[_KEY] = Callsite(
                        outer.lines, (module, *outer.modules), outer.checkpoint
                    )
                if outer:
                    return Callsite((*lines, *outer.lines), outer.modules, outer.checkpoint)
            elif code.co_name == _CHECKPOINT and _owner(code.co_filename) != "user":
                outer = Callsite._from(frame.f_back)
                return Callsite((*lines, *outer.lines), outer.modules, outer)
            if _owner(file := code.co_filename):
                lines.append((file, frame.f_lineno))
            frame = frame.f_back
        return Callsite(tuple(lines), ())

    @staticmethod
    def in_backward() -> "Callsite":
        """Only what the innermost backward pass has called. A GPU's autograd thread has no more than that."""
        frames = traceback.walk_stack(sys._getframe(1))
        return Callsite._of(list(itertools.takewhile(lambda x: x[0].f_code not in _BACKWARD, frames)))

    @staticmethod
    def of_exception(error: BaseException) -> "Callsite":
        return Callsite._of(list(traceback.walk_tb(error.__traceback__))[::-1])

    @staticmethod
    def _of(frames: list[tuple[FrameType, int]]) -> "Callsite":
        lines = [(frame.f_code.co_filename, line) for frame, line in frames]
        modules = filter(None, (_called_module(x.f_locals) for x, _ in frames if x.f_code.co_name == _CALL))
        return Callsite(tuple(line for line in lines if _owner(line[0])), tuple(modules))

    def recomputing(self, forward: "Callsite") -> "Callsite":
        """The whole callsite of an op that a checkpoint runs again. `forward` is from its first run."""
        outer = forward.checkpoint or forward
        return Callsite((*self.lines, *outer.lines), (*self.modules, *outer.modules), outer)

    def own_lines(self) -> list[tuple[str, int]]:
        """Those of the user's own code."""
        return [line for line in self.lines if _owner(line[0]) == "user"]

    def own_and_library_line(self) -> tuple[str | None, str | None]:
        """The innermost line of the user's own code, and the innermost line of a library that it called."""
        library = None
        for file, number in self.lines:
            if _owner(file) == "user":
                return f"{short_path(file)}:{number}", library
            library = library or f"{short_path(file)}:{number}"
        return None, library

    @property
    def module(self) -> torch.nn.Module | None:
        """The innermost one."""
        return next(iter(self._running()), None)

    def _running(self) -> list[torch.nn.Module]:
        """A helper that no module owns, as in `nn.Softmax()(x)`, counts as part of its caller."""
        running = [module for reference in self.modules if (module := reference()) is not None]
        while len(running) > 1 and not (running[0]._parameters or running[0]._modules):
            if any(path_in(outer, running[0]) is not None for outer in reversed(running[1:])):
                break
            del running[0]
        return running

    def module_path(self) -> str | None:
        """The innermost module's path in the outermost one that contains it, such as `h.3.mlp.c_fc`."""
        if (known := _module_paths.get(id(self.modules))) is None:  # A module's ops share that tuple.
            if len(_module_paths) >= _KEPT_PATHS:
                _module_paths.clear()
            key = tuple(map(id, self.modules))
            path = (_module_paths.get(key) or (self._find_path(),))[0]
            known = _module_paths[key] = _module_paths[id(self.modules)] = path, self.modules
        return known[0]

    def _find_path(self) -> str | None:
        running = self._running()
        for outer in reversed(running):
            if (name := path_in(outer, running[0])) is not None:
                return name or type(outer).__name__
        return None


def in_nested_backward() -> bool:
    """Whether a `Function`'s backward started this backward pass, as reentrant checkpointing does."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return BackwardCFunction.apply.__code__ in itertools.dropwhile(lambda code: code not in _BACKWARD, codes)


def running_functions() -> int:
    """How many `autograd.Function`s are in their forward, one inside another."""
    apply = torch.autograd.Function.apply.__code__
    return sum(frame.f_code is apply for frame, _ in traceback.walk_stack(sys._getframe(1)))


def _called_module(variables: Mapping[str, object]) -> "weakref.ref[torch.nn.Module] | None":
    return weakref.ref(module) if isinstance(module := variables.get("self"), torch.nn.Module) else None


_KEPT_PATHS = 1 << 15
_module_paths: dict[tuple[int, ...] | int, tuple[str | None, object]] = {}
"""A path is asked for at every op. Each entry keeps its weak references, so that their ids are not reused."""
_paths = WeakIdKeyDictionary()
"""For each outer module, the path of each module in it."""


def path_in(outer: torch.nn.Module, module: torch.nn.Module) -> str | None:
    if module not in (paths := _paths.get(outer, ())):
        paths = _paths[outer] = paths or WeakIdKeyDictionary()
        paths[module] = None
        for name, inner in outer.named_modules():
            paths[inner] = name
    return paths[module]


@functools.lru_cache(4096)
def _owner(file: str) -> Literal["user", "library"] | None:
    """Compares paths, not text: on Windows one file has many spellings, in slashes and in case."""
    path = Path(file)
    if file.startswith("<") or any(map(path.is_relative_to, _HIDDEN)):
        return None
    if "-packages" in file:
        return "library"
    return None if any(map(path.is_relative_to, _LIBRARIES)) else "user"


def short_path(file: str) -> str:
    """Results get shared, so the path never includes a home folder."""
    return _short_path(file, Path.cwd())


@functools.lru_cache(4096)
def _short_path(file: str, cwd: Path) -> str:
    path = Path(file)
    if "site-packages" in path.parts:
        path = Path(*path.parts[path.parts.index("site-packages") + 1 :])
    elif path.is_absolute():
        in_cwd = path.is_relative_to(cwd) and cwd != Path(path.anchor)
        path = path.relative_to(cwd) if in_cwd else Path(path.name)
    return path.as_posix()
