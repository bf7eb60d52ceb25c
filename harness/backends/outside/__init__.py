"""Code shared by the backends for third-party torch packages."""

import importlib.util
import pkgutil
from typing import Any

from harness.backends.base import Backend, Engine
from harness.backends.pytorch import TORCH_BACKEND
from reference import InputError
from reference.loading import import_torch


def outside_backend(package: str, engine: str, **capabilities: Any) -> Backend:
    """`engine` is the `module:Class` that runs the package."""

    def make_engine() -> Engine:
        import_torch()
        if importlib.util.find_spec(package) is None:
            raise InputError(f"The {package} package is not installed. Run: pip install {package}")
        return pkgutil.resolve_name(engine)()

    return Backend(
        package,
        make_engine,
        library="torch",
        devices=TORCH_BACKEND.devices,
        repro="torch_op",
        subject=f"The {package} package, or the backend beneath it,",
        advice="Run the same device with --engine torch. If that passes, suspect the package.",
        **capabilities,
    )
