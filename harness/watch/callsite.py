"""Where in the user's program an op was called."""

import sys
import sysconfig
from pathlib import Path
from types import FrameType

import torch

_HIDDEN = tuple(str(Path(file).parent) + "/" for file in (torch.__file__, Path(__file__).parent))
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


def _frames() -> list[FrameType]:
    """The innermost first."""
    frames, frame = [], sys._getframe()
    while frame := frame.f_back:  # type: ignore[assignment]
        frames.append(frame)
    return frames


def _short(frame: FrameType) -> str:
    """Returns file:line. Results get shared, so the path never includes a home folder."""
    path = Path(frame.f_code.co_filename)
    if "site-packages" in path.parts:
        path = Path(*path.parts[path.parts.index("site-packages") + 1 :])
    elif path.is_absolute():
        in_cwd = path.is_relative_to(Path.cwd()) and Path.cwd() != Path(path.anchor)
        path = path.relative_to(Path.cwd()) if in_cwd else Path(path.name)
    return f"{path}:{frame.f_lineno}"


def lines() -> tuple[str | None, str | None]:
    """The innermost line of the user's own code, and the innermost line of a library that it called."""
    library = None
    for frame in _frames():
        file = frame.f_code.co_filename
        if file.replace("\\", "/").startswith((*_HIDDEN, "<")):
            continue
        if "-packages" in file:
            library = library or _short(frame)
        elif not file.startswith(_LIBRARIES):
            return _short(frame), library
    return None, library


def module_path() -> str | None:
    """The innermost running module's path in the outermost one that contains it, such as `h.3.mlp.c_fc`."""
    callers = (frame.f_locals.get("self") for frame in _frames() if frame.f_code.co_name == "_call_impl")
    running = [caller for caller in callers if isinstance(caller, torch.nn.Module)]
    for outer in reversed(running):
        for name, module in outer.named_modules():
            if module is running[0]:
                return name or type(module).__name__
    return None
