"""Loads the OpenCL drivers, except any that would crash or hang the process.

The ICD loader opens every driver at once, so one that crashes or hangs would hide all the others. Where
drivers are listed in `.icd` files, they are first tried in a separate process.
"""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pyopencl as cl

LOAD_SECONDS = 20.0

_COUNT_PLATFORMS = """
import os, sys
sys.path[:] = [entry for entry in sys.path if entry]
import pyopencl as cl
if sys.argv[1:]:
    os.environ["OCL_ICD_VENDORS"] = sys.argv[1]
    os.environ.pop("PYOPENCL_HOME", None)
try:
    platforms = cl.get_platforms()
except cl.Error:
    platforms = []
for platform in platforms:
    try:
        [device.name for device in platform.get_devices()]
    except cl.Error:
        pass
print("\\nplatforms:", len(platforms), flush=True)
os._exit(0)
"""
"""pyopencl's loader adds the drivers that came in wheels, unless PYOPENCL_HOME is unset."""


def load_platforms(explain_missing: bool) -> tuple[list[cl.Platform], dict[str, str]]:
    """Returns the platforms, and a reason for every `.icd` file that gave no platform.

    A driver that fails to load does no harm, so it is looked for only if `explain_missing`.
    """
    files = _icd_files()
    if len(files) < (1 if explain_missing else 2):
        return _platforms(), {}
    together = _count_platforms()
    if isinstance(together, int) and (together >= len(files) or not explain_missing):
        return _platforms(), {}

    with ThreadPoolExecutor() as threads:
        alone = dict(zip(files, threads.map(_count_platforms, files), strict=True))
    broken = {
        file.name: f"The driver in {file} {outcome or 'did not load'}. Reinstall it, or remove that file."
        for file, outcome in alone.items()
        if isinstance(outcome, str) or not outcome
    }
    if isinstance(together, int):
        return _platforms(), broken
    with tempfile.TemporaryDirectory() as folder:
        for number, file in enumerate(file for file in files if isinstance(alone[file], int)):
            Path(folder, f"{number:03}.icd").symlink_to(file.resolve())
        with mock.patch.dict(os.environ, OCL_ICD_VENDORS=folder):
            os.environ.pop("PYOPENCL_HOME", None)
            return _platforms(), broken


def _platforms() -> list[cl.Platform]:
    try:
        return list(cl.get_platforms())
    except cl.Error:  # The loader raises this if there are no platforms.
        return []


def _icd_files() -> list[Path]:
    if sys.platform != "linux":
        return []
    places = [Path("/etc/OpenCL/vendors")]
    if chosen := os.environ.get("OCL_ICD_VENDORS") or os.environ.get("OPENCL_VENDOR_PATH"):
        places = [Path(chosen)]
    elif Path(sys.prefix, "conda-meta").is_dir():
        places.append(Path(sys.prefix, "etc/OpenCL/vendors"))
    files = []
    for place in (*places, Path(cl.__file__).parent / ".libs"):
        files += sorted(place.glob("*.icd")) if place.is_dir() else [place]
    return [file for file in files if file.suffix == ".icd" and file.is_file()]


def _count_platforms(*only: Path) -> int | str:
    """How many platforms there are, or what went wrong."""
    command = [sys.executable, "-c", _COUNT_PLATFORMS, *map(str, only)]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=LOAD_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"hung for {LOAD_SECONDS:g} s as it loaded"
    count = done.stdout.rpartition("\nplatforms:")[2].strip()
    return int(count) if done.returncode == 0 and count.isdigit() else "crashed as it loaded"
