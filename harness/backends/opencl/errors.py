"""Puts OpenCL's errors and build logs into plain words."""

import re
from collections.abc import Collection

from harness.core import EngineFailure, Verdict

HALF_EXTENSION = "cl_khr_fp16"

_MENTIONS_HALF = re.compile(r"\b(half\d*|_Float16|cl_khr_fp16)\b")
_PRAGMA = re.compile(rf"^\s*#\s*pragma\s+OPENCL\s+EXTENSION\s+{HALF_EXTENSION}\s*:\s*enable", re.M)
_STORAGE_WORKS = "Half storage works without it: use --opencl-half storage, or --dtype fp32."


def _compiler_errors(log: str) -> list[str]:
    """The compiler's errors, without the names of its temporary files."""
    lines = [line for line in log.splitlines() if re.search(r"\berror\b.*:", line, re.I)]
    return [re.sub(r"^.*(\d+:\d+>?|error): +", "", line) for line in lines]


def build_failure(log: str, source: str, extensions: Collection[str], native_half: bool) -> EngineFailure:
    errors = _compiler_errors(log) or [log.strip().partition("\n")[0]]
    half_errors = [line for line in errors if _MENTIONS_HALF.search(line)]
    message = next((line for line in half_errors if "casting" in line), (half_errors or errors)[0])
    verdict: Verdict = "fail"
    if native_half and HALF_EXTENSION not in extensions:
        verdict = "unsupported"
        cause = (
            f"The device lacks the extension {HALF_EXTENSION}, so it cannot compute in half. Adding a pragma "
            f"does not help. {_STORAGE_WORKS}"
        )
    elif half_errors and HALF_EXTENSION in extensions and native_half and not _PRAGMA.search(source):
        cause = (
            f"The device has {HALF_EXTENSION}, but the source does not enable it. "
            f"Add `#pragma OPENCL EXTENSION {HALF_EXTENSION} : enable`. {_STORAGE_WORKS}"
        )
    elif "-cl-fast-relaxed-math" in source.partition("\n")[0]:
        cause = "The driver may fail only under fast-math: leave that out, or use --opencl-half storage."
    elif half_errors and native_half:
        cause = f"The driver offers {HALF_EXTENSION}, but its compiler refuses half. {_STORAGE_WORKS}"
    else:
        cause = "The source is plain OpenCL C 1.2: update the driver, or try the other --opencl-kernels."
    detail = f'could not build its kernels: "{message.strip()[:200]}". {cause}'
    return EngineFailure(verdict, "build_error", detail, files={"build.log": log, "kernels.cl": source})


def why_trial_failed(error: Exception) -> str:
    message = (_compiler_errors(str(error)) or str(error).strip().splitlines() or ["no message"])[0]
    if "unknown target CPU" in str(error):
        return (
            f"A trial kernel failed: this driver is older than the processor ({message}). "
            "Install a newer PoCL, such as your system's pocl-opencl-icd."
        )
    return f"A trial kernel failed: {message}. Update or reinstall the driver."
