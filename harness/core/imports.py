"""Keeps Crosscheck's top-level packages from clashing with a user's modules of the same names."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

ROOT = Path(__file__).parents[2]
_set_aside: dict[str, dict[str, ModuleType]] = {}
"""The modules of our packages between two blocks. A second import would give ops and classes that `is` and
`isinstance` do not recognise."""


def forget(*packages: str) -> dict[str, ModuleType]:
    """Takes the packages out of `sys.modules`. Code that has imported them keeps working."""
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] in packages}


def our_reference() -> contextlib.AbstractContextManager[None]:
    return our_packages("reference")


@contextlib.contextmanager
def our_packages(*packages: str) -> Iterator[None]:
    """Imports in this block get Crosscheck's packages. A program's own modules of those names are kept."""
    files = {package: getattr(sys.modules.get(package), "__file__", None) for package in packages}
    missing = [
        package for package, file in files.items() if not (file and Path(file).parent == ROOT / package)
    ]
    if not missing:
        yield
        return
    theirs = forget(*missing)
    for package in missing:
        sys.modules.update(_set_aside.pop(package, {}))
    try:
        sys.path.insert(0, str(ROOT))
        try:
            for package in missing:
                importlib.import_module(package)
        finally:
            sys.path.remove(str(ROOT))
        yield
    finally:
        _set_aside.update({package: forget(package) for package in missing})
        sys.modules.update(theirs)


def input_error(message: str) -> Exception:
    """For this package, which cannot import `reference` at the top of a file."""
    from reference import InputError

    return InputError(message)
