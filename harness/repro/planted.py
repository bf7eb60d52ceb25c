"""Runs a plain script with a fault planted beneath it, or with the simulated device, in its children too."""

import contextlib
import os
import pickle
import pkgutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from harness.faults.catalogue import Plant
from harness.workloads.workload import ModelSource, load_model

_HOOK = """\
import sys
sys.path.insert(0, {root!r})
from harness.repro.planted import plant
sys.path.remove({root!r})
kept = plant({settings!r})
"""


@contextlib.contextmanager
def environment(
    plant: Plant | None, model: tuple[ModelSource, int] | None, simulate: bool
) -> Iterator[dict[str, str]]:
    if not plant and not simulate:
        yield dict(os.environ)
        return
    with tempfile.TemporaryDirectory() as folder:
        hook = _HOOK.format(
            root=str(Path(__file__).parents[2]), settings=pickle.dumps((plant, model, simulate))
        )
        Path(folder, "sitecustomize.py").write_text(hook, encoding="utf-8")
        path = os.pathsep.join(filter(None, (folder, os.environ.get("PYTHONPATH"))))
        yield os.environ | {"PYTHONPATH": path}


def plant(settings: bytes) -> contextlib.ExitStack:
    """The result is returned only to be kept alive."""
    fault, model, simulate = pickle.loads(settings)
    stack = contextlib.ExitStack()
    if simulate:
        from harness.backends.simulated.device import install

        install()
    if fault:
        stack.enter_context(
            pkgutil.resolve_name(fault.location)(load_model(*model) if model else None, fault.site)
        )
    for name in [name for name in sys.modules if name.split(".")[0] == "reference"]:
        del sys.modules[name]
    return stack
