"""Keeps Crosscheck's top-level packages from clashing with a user's modules of the same names."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

ROOT = Path(__file__).parents[2]


def forget(*packages: str) -> dict[str, ModuleType]:
    """Takes the packages out of `sys.modules`. Code that has imported them keeps working."""
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] in packages}


@contextlib.contextmanager
def our_reference() -> Iterator[None]:
    """Imports in this block get Crosscheck's `reference`, and a program's own module of that name is kept."""
    file = getattr(sys.modules.get("reference"), "__file__", None)
    if file and Path(file).parent == ROOT / "reference":
        yield
        return
    theirs = forget("reference")
    sys.path.insert(0, str(ROOT))
    try:
        import reference  # noqa: F401
    finally:
        sys.path.remove(str(ROOT))
    try:
        yield
    finally:
        forget("reference")
        sys.modules.update(theirs)


def input_error(message: str) -> Exception:
    """For this package, which cannot import `reference` at the top of a file."""
    from reference import InputError

    return InputError(message)
