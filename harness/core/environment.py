"""Describes the machine, without importing torch."""

import os
import platform
import re
import subprocess
from collections.abc import Mapping
from datetime import datetime, timezone
from importlib import metadata
from pathlib import Path

from harness.core.results import Environment

_VARIABLES = (
    "CUBLAS_WORKSPACE_CONFIG",
    "CUDA_LAUNCH_BLOCKING",
    "CUDA_VISIBLE_DEVICES",
    "GGML_CUDA_DISABLE_FUSION",
    "GGML_CUDA_DISABLE_GRAPHS",
    "GGML_METAL_FUSION_DISABLE",
    "GGML_VK_DISABLE_COOPMAT",
    "GGML_VK_DISABLE_COOPMAT2",
    "GGML_VK_DISABLE_F16",
    "GGML_VK_DISABLE_FUSION",
    "GGML_VK_DISABLE_INTEGER_DOT_PRODUCT",
    "GGML_VK_VISIBLE_DEVICES",
    "HSA_OVERRIDE_GFX_VERSION",
    "LLAMA_ARG_CACHE_TYPE_K",
    "LLAMA_ARG_CACHE_TYPE_V",
    "LLAMA_ARG_FLASH_ATTN",
    "LLAMA_ATTN_ROT_DISABLE",
    "MKL_NUM_THREADS",
    "NVIDIA_TF32_OVERRIDE",
    "OMP_NUM_THREADS",
    "POCL_DEVICES",
    "POCL_MAX_PTHREAD_COUNT",
    "PYOPENCL_BUILD_OPTIONS",
    "PYTORCH_ENABLE_MPS_FALLBACK",
    "PYTORCH_JIT",
    "PYTORCH_MPS_FAST_MATH",
    "PYTORCH_MPS_HIGH_WATERMARK_RATIO",
    "PYTORCH_MPS_PREFER_METAL",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
)
"""Listed by name: results get shared, and other variables may hold secrets."""


def describe_environment(
    versions: Mapping[str, str], seed: int | None, machine: str | None = None
) -> Environment:
    """`versions` are those of the engines' libraries, by name."""
    import numpy as np

    libraries = dict(versions)
    process_arch = platform.machine()
    rosetta = _sysctl("sysctl.proc_translated") == "1"
    mac = platform.mac_ver()[0]
    return Environment(
        crosscheck=own_version(),
        torch=libraries.pop("torch", None),
        pyopencl=libraries.pop("pyopencl", None),
        libraries=libraries,
        numpy=np.__version__,
        python=platform.python_version(),
        os=f"macOS {_sysctl('kern.osproductversion') or mac}" if mac else platform.platform(),
        chip=chip(),
        chip_arch="arm64" if rosetta else process_arch,
        process_arch=process_arch,
        rosetta=rosetta,
        cpu_count=os.cpu_count(),
        variables={name: os.environ[name] for name in _VARIABLES if name in os.environ},
        seed=seed,
        started=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        # Never the host's name: results get shared.
        machine=(machine or "").strip() or os.environ.get("CROSSCHECK_MACHINE", "").strip() or None,
        # A virtual machine on a Mac gets an emulated GPU. Elsewhere its GPU is usually a real one.
        virtual_gpu=_sysctl("kern.hv_vmm_present") == "1" or (bool(mac) and chip().endswith("(Virtual)")),
    )


def own_version() -> str | None:
    try:
        return metadata.version("rwkv-crosscheck")
    except metadata.PackageNotFoundError:
        return None


def chip() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists() and (model := re.search(r"model name\s*: (.+)", cpuinfo.read_text())):
        return model[1]
    return _sysctl("machdep.cpu.brand_string") or platform.processor() or platform.machine()


def _sysctl(name: str) -> str | None:
    return command_output("/usr/sbin/sysctl", "-n", name) if platform.system() == "Darwin" else None


def command_output(*command: str, with_stderr: bool = False) -> str | None:
    """None if the command is missing, fails or hangs."""
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=20, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return (done.stdout + done.stderr * with_stderr).strip()
