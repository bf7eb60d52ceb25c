"""Puts OpenCL's errors and build logs into plain words."""

import re
from collections.abc import Collection

from harness.core import EngineFailure, Verdict

HALF_EXTENSION = "cl_khr_fp16"

_ABOUT_HALF = re.compile(r"\b(half\d*|_Float16|cl_khr_fp16)\b")
_PRAGMA = re.compile(rf"^\s*#\s*pragma\s+OPENCL\s+EXTENSION\s+{HALF_EXTENSION}\s*:\s*enable", re.M)
_NO_MEMORY = re.compile(r"MEM_OBJECT_ALLOCATION_FAILURE|OUT_OF_HOST_MEMORY")
_STORAGE_WORKS = "Half storage works without it: use --opencl-half storage, or --dtype fp32."


def _complaints(log: str) -> list[str]:
    """The compiler's errors, without the names of its temporary files."""
    lines = [line for line in log.splitlines() if re.search(r"\berror\b.*:", line, re.I)]
    return [re.sub(r"^.*(\d+:\d+>?|error): +", "", line) for line in lines]


def build_failure(log: str, source: str, extensions: Collection[str], native_half: bool) -> EngineFailure:
    complaints = _complaints(log) or [log.strip().partition("\n")[0]]
    about_half = [line for line in complaints if _ABOUT_HALF.search(line)]
    said = next((line for line in about_half if "casting" in line), (about_half or complaints)[0])
    verdict: Verdict = "fail"
    if native_half and HALF_EXTENSION not in extensions:
        verdict = "unsupported"
        cause = (
            f"The device lacks the extension {HALF_EXTENSION}, so it cannot compute in half, and no pragma "
            f"changes that. {_STORAGE_WORKS}"
        )
    elif about_half and HALF_EXTENSION in extensions and native_half and not _PRAGMA.search(source):
        cause = (
            f"The device has {HALF_EXTENSION}, but the source does not enable it. "
            f"Add `#pragma OPENCL EXTENSION {HALF_EXTENSION} : enable`. {_STORAGE_WORKS}"
        )
    elif "-cl-fast-relaxed-math" in source.partition("\n")[0]:
        cause = "The driver may fail only under fast-math: leave that out, or use --opencl-half storage."
    elif about_half and native_half:
        cause = f"The driver offers {HALF_EXTENSION}, yet its compiler refuses half. {_STORAGE_WORKS}"
    else:
        cause = "The source is plain OpenCL C 1.2: update the driver, or try the other --opencl-kernels."
    detail = f'could not build its kernels: "{said.strip()[:200]}". {cause}'
    return EngineFailure(verdict, "build_error", detail, files={"build.log": log, "kernels.cl": source})


def why_no_trial(error: Exception) -> str:
    said = (_complaints(str(error)) or str(error).strip().splitlines() or ["no message"])[0]
    if "unknown target CPU" in str(error):
        return (
            f"A trial kernel failed: this driver is older than the processor ({said}). "
            "Install a newer PoCL, such as your system's pocl-opencl-icd."
        )
    return f"A trial kernel failed: {said}. Update or reinstall the driver."


def explain(error: Exception) -> EngineFailure:
    said = str(error).strip().partition("\n")[0]
    if isinstance(error, MemoryError) or _NO_MEMORY.search(said):
        return EngineFailure.out_of_memory()
    return EngineFailure.raised(f"{type(error).__name__}: {said or 'no message'}")
