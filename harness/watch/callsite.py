"""Where in the user's program an op was called."""

import sys
import sysconfig
from pathlib import Path
from types import FrameType

import torch

_NEVER = tuple(str(Path(each).parent) + "/" for each in (torch.__file__, Path(__file__).parent))
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


def _frames() -> list[FrameType]:
    """The innermost first."""
    frames, frame = [], sys._getframe()
    while frame := frame.f_back:  # type: ignore[assignment]
        frames.append(frame)
    return frames


def _short(frame: FrameType) -> str:
    """Results get shared, so no path leads through a home folder."""
    path = Path(frame.f_code.co_filename)
    if "site-packages" in path.parts:
        path = Path(*path.parts[path.parts.index("site-packages") + 1 :])
    elif path.is_absolute():
        path = (
            path.relative_to(Path.cwd())
            if path.is_relative_to(Path.cwd()) and Path.cwd() != Path(path.anchor)
            else Path(path.name)
        )
    return f"{path}:{frame.f_lineno}"


def lines() -> tuple[str | None, str | None]:
    """The innermost line of the user's own code, and that of a library if one lies within it."""
    frames = [
        each
        for each in _frames()
        if not each.f_code.co_filename.replace("\\", "/").startswith((*_NEVER, "<"))
    ]
    frames = [
        each
        for each in frames
        if not each.f_code.co_filename.startswith(_LIBRARIES) or "-packages" in each.f_code.co_filename
    ]
    own = next((each for each in frames if "-packages" not in each.f_code.co_filename), None)
    return (_short(own) if own else None), (_short(frames[0]) if frames and frames[0] is not own else None)


def module_path() -> str | None:
    """As in `transformer.h.3.mlp.c_fc`, from the outermost running module that holds the innermost."""
    running = [
        module
        for frame in _frames()
        if frame.f_code.co_name == "_call_impl"
        and isinstance(module := frame.f_locals.get("self"), torch.nn.Module)
    ]
    for outer in reversed(running):
        for name, module in outer.named_modules():
            if module is running[0]:
                return name or type(module).__name__
    return None
