"""Keeps Crosscheck's top-level packages from clashing with a user's modules of the same names."""

import contextlib
import importlib.util
import sys
from collections.abc import Iterator
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

ROOT = Path(__file__).parents[2]


class _SetAside(Loader):
    """Keeps our packages between two blocks, and gives them to whoever would otherwise import them again.

    A second import would make ops and classes that `is` and `isinstance` do not recognise.
    """

    def __init__(self) -> None:
        self._modules: dict[str, dict[str, ModuleType]] = {}

    def keep(self, package: str) -> None:
        if package in (modules := forget(package)):  # Its import may have failed.
            self._modules[package] = modules
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def restore(self, package: str) -> None:
        sys.modules.update(self._modules.pop(package, {}))

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not (modules := self._modules.pop(name, None)):
            return None
        try:  # Meanwhile this finder does not know the package.
            spec = importlib.util.find_spec(name)
        finally:
            self._modules[name] = modules
        if spec and _is_ours(name, spec.origin):
            spec.loader = self
        return spec

    def exec_module(self, module: ModuleType) -> None:
        self.restore(module.__name__)


_set_aside = _SetAside()


def _is_ours(package: str, file: str | None) -> bool:
    return bool(file and Path(file).parent == ROOT / package)


def forget(*packages: str) -> dict[str, ModuleType]:
    """Takes the packages out of `sys.modules`. Code that has imported them keeps working."""
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] in packages}


def our_reference() -> contextlib.AbstractContextManager[None]:
    return our_packages("reference")


@contextlib.contextmanager
def our_packages(*packages: str) -> Iterator[None]:
    """Imports in this block get Crosscheck's packages. A program's own modules of those names are kept."""
    missing = [
        name for name in packages if not _is_ours(name, getattr(sys.modules.get(name), "__file__", None))
    ]
    if not missing:
        yield
        return
    theirs = forget(*missing)
    for package in missing:
        _set_aside.restore(package)
    try:
        sys.path.insert(0, str(ROOT))
        try:
            for package in missing:
                importlib.import_module(package)
        finally:
            sys.path.remove(str(ROOT))
        yield
    finally:
        for package in missing:
            _set_aside.keep(package)
        sys.modules.update(theirs)


def input_error(message: str) -> Exception:
    """For this package, which cannot import `reference` at the top of a file."""
    from reference import InputError

    return InputError(message)
