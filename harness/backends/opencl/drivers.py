"""Loads the OpenCL drivers, leaving out any that would take the process down with it.

The ICD loader opens every driver at once, so one that crashes or hangs would hide all the others. Where
drivers are listed in `.icd` files, they are first tried in a process of their own.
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

_PROBE = """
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
    """The platforms, and for each `.icd` file that gave none, why.

    A driver that fails to load does no harm, so it is looked for only if `explain_missing`.
    """
    files = _icd_files()
    if len(files) < (1 if explain_missing else 2):
        return _platforms(), {}
    together = _probe()
    if isinstance(together, int) and (together >= len(files) or not explain_missing):
        return _platforms(), {}

    with ThreadPoolExecutor() as threads:
        alone = dict(zip(files, threads.map(_probe, files), strict=True))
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
    except cl.Error:  # The loader's way of saying that there are none.
        return []


def _icd_files() -> list[Path]:
    if sys.platform != "linux":
        return []
    chosen = os.environ.get("OCL_ICD_VENDORS") or os.environ.get("OPENCL_VENDOR_PATH")
    usual = ("/etc/OpenCL/vendors", f"{sys.prefix}/etc/OpenCL/vendors")
    places = [*map(Path, [chosen] if chosen else usual[: 1 + Path(sys.prefix, "conda-meta").is_dir()])]
    places.append(Path(cl.__file__).parent / ".libs")
    found = [
        file for place in places for file in (sorted(place.glob("*.icd")) if place.is_dir() else [place])
    ]
    return [file for file in found if file.suffix == ".icd" and file.is_file()]


def _probe(*only: Path) -> int | str:
    """How many platforms there are, or what went wrong."""
    try:
        done = subprocess.run(
            [sys.executable, "-c", _PROBE, *map(str, only)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=LOAD_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return f"hung for {LOAD_SECONDS:g} s as it loaded"
    count = done.stdout.rpartition("\nplatforms:")[2].strip()
    return int(count) if done.returncode == 0 and count.isdigit() else "crashed as it loaded"
