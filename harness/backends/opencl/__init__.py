"""Crosscheck's own RWKV in OpenCL kernels."""

import os
import warnings
from collections.abc import Iterator, Sequence

from harness.backends.base import Backend, Engine
from harness.core import Run
from reference import InputError


def _engine() -> Engine:
    # pyopencl's own caches need a writable home folder, and hide the build log. Drivers have caches too.
    os.environ.setdefault("PYOPENCL_NO_CACHE", "1")
    try:
        import pyopencl
    except ImportError as error:
        cause = "is not installed" if error.name == "pyopencl" else f"cannot be imported ({error})"
        raise InputError(
            f"OpenCL needs pyopencl, which {cause}. Install it: pip install pyopencl. "
            "On x86-64 Linux, pip install 'pyopencl[pocl]' also installs a CPU driver."
        ) from error
    warnings.simplefilter("ignore", pyopencl.CompilerWarning)  # Some drivers log every build that succeeds.
    from harness.backends.opencl.engine import OpenCLEngine

    return OpenCLEngine()


def _describe(runs: Sequence[Run]) -> Iterator[str]:
    """The name `opencl` does not say whether a GPU was checked, or how fp16 was computed."""
    started = [run for run in runs if "kernels" in run.settings]
    halves = {run.device: run.settings["half"] for run in started if run.settings.get("half")}
    for device, run in {run.device: run for run in started}.items():
        how = [f"{run.settings['kernels']} kernels"]
        if device in halves:
            how.append("native half" if halves[device] == "native" else "half storage")
        if run.settings.get("fast_math"):
            how.append("fast-math")
        yield f"{device} is the {run.device_type} {run.device_name}, driver {run.driver}: {', '.join(how)}."


OPENCL_BACKEND = Backend(
    "opencl",
    _engine,
    library="pyopencl",
    built_in=True,
    devices=("opencl",),
    device_type="opencl",
    repro="kernel_launch",
    subject="The OpenCL device",
    advice="Try another driver or dtype, or other --opencl-kernels, and report the bug.",
    describe=_describe,
)
