"""Finds the user's build of llama.cpp, and says what it is and which devices it has."""

import ctypes
import os
import re
import shutil
import sys
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from harness.backends.llama_cpp.ggml import CPU, Library, find_library
from harness.backends.llama_cpp.vulkan import driver_of
from harness.core import Device, EngineFailure, command_output, expanded
from harness.ggml import Kernels
from reference import InputError

NAME = "llama.cpp"
_SHARED = "Install it (brew install llama.cpp, or from conda-forge), or build it with -DBUILD_SHARED_LIBS=ON."
_LOG = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)
_BACKEND_NAMES = {"mtl": "metal", "rocm": "cuda", "musa": "cuda"}
"""ROCm's and MUSA's kernels are CUDA's."""
_NOT_DEVICES = ("blas", "zendnn", "zdnn")
"""They take over some of the CPU's nodes."""
_VERSION = re.compile(r"version: (?:\S+ \(build )?(\d+)(?: \(|, commit )(\w+)\)")
"""As in "version: 5649 (cb07e12)", and later "version: 0.4.1-dev (build 11200, commit 87f31d8)"."""
_SOFTWARE_DRIVERS = re.compile("llvmpipe|swiftshader", re.IGNORECASE)


def library_path(given: str | None) -> Path:
    """Raises `InputError` for a wrong --llama-cpp, and `EngineFailure` if the PATH has no usable build."""
    if given is not None:
        folder = expanded(given).absolute()
        if not given or not folder.exists():
            raise InputError(
                f"There is no folder {given!r}. Give --llama-cpp the folder that holds libllama."
            )
        if path := find_library(folder if folder.is_dir() else folder.parent) or _near(folder):
            return path
        raise InputError(
            f"There is no libllama in {given}. Give --llama-cpp an install's prefix, or the folder that "
            "holds that library. A static build has none: build it with -DBUILD_SHARED_LIBS=ON."
        )
    if not (program := shutil.which("llama-cli")):
        raise EngineFailure.unavailable(
            f"llama-cli is not on the PATH. Name your build of llama.cpp with --llama-cpp DIR. {_SHARED}"
        )
    if path := _near(Path(program).resolve()):
        return path
    raise EngineFailure.unsupported(
        "cannot be checked: there is no libllama beside llama-cli, so it may be a static build. Build it "
        "with -DBUILD_SHARED_LIBS=ON, or name the folder of that library with --llama-cpp DIR."
    )


def _near(place: Path) -> Path | None:
    """For a program, or its `bin` folder."""
    folder = place if place.is_dir() else place.parent
    return find_library(folder) or (find_library(folder.parent) if folder.name == "bin" else None)


@dataclass(frozen=True)
class GgmlDevice:
    handle: int
    ggml_name: str
    kernels: Kernels
    device: Device


class Build:
    def __init__(self, path: Path) -> None:
        os.environ.setdefault("GGML_NO_BACKTRACE", "1")  # An abort would start a debugger.
        self.ggml = Library(path)
        self.log: list[str] = []
        self._printed: set[str] = set()
        self._logger = _LOG(self._record)
        self.ggml("- llama_log_set pp", self._logger, None)
        self.devices = {found.device.device: found for found in self._devices()}
        self.ggml("- llama_backend_init")

    def _record(self, level: int, text: bytes, _: object) -> None:
        self.log.append(text.decode(errors="replace"))
        # A context logs a line for each layer, and a long run makes many contexts.
        if self.log[-1] not in self._printed:
            self._printed.add(self.log[-1])
            sys.stderr.write(self.log[-1])

    @cached_property
    def version(self) -> str:
        """conda-forge's builds do not know their own number, but their package does."""
        folder = self.ggml.path.parent
        if package := next((folder.parent / "conda-meta").glob(f"{NAME}-[0-9]*.json"), None):
            return f"b{package.stem.split('-')[1]} (conda-forge)"
        number = re.search(r"\.0\.0\.(\d+)", self.ggml.path.resolve().name)
        commit = self.ggml("s ggml_commit") if self.ggml.has("ggml_commit") else None
        if number:
            return f"b{number[1]} ({commit})"
        program = shutil.which("llama-cli", path=os.pathsep.join(map(str, (folder, folder.parent / "bin"))))
        said = _VERSION.search((program and command_output(program, "--version", with_stderr=True)) or "")
        return f"b{said[1]} ({said[2]})" if said else f"of unknown number (ggml {commit or 'unknown'})"

    def _devices(self) -> list[GgmlDevice]:
        ggml, found, counts = self.ggml, [], Counter[str]()
        for handle in ggml.devices():
            backend = ggml(
                "s ggml_backend_reg_name p", ggml("p ggml_backend_dev_backend_reg p", handle)
            ).lower()
            if (backend := _BACKEND_NAMES.get(backend, backend)) in _NOT_DEVICES:
                continue
            index, description = counts[backend], ggml("s ggml_backend_dev_description p", handle).strip()
            counts[backend] += 1
            is_cpu = ggml("i ggml_backend_dev_type p", handle) == CPU
            features = self._features(index) if backend == "vulkan" else ""
            kernels = Kernels(backend, "fp16: 0" not in features, "int dot: 0" not in features)
            if is_cpu:
                on_arm = "FP16_VA = 1" in (info := ggml("s llama_print_system_info"))
                kernels = Kernels(backend, fp16=on_arm or ("AVX512 = 1" in info and _has_avx512_fp16()))
            device = Device(
                f"{backend}:{index}" if index else backend,
                True,
                description,
                ", ".join(filter(None, (driver_of(description), features))) if features else None,
                platform=f"{NAME} {self.version}",
                type="CPU" if is_cpu or _SOFTWARE_DRIVERS.search(description) else "GPU",
                engine=NAME,
            )
            found.append(GgmlDevice(handle, ggml("s ggml_backend_dev_name p", handle), kernels, device))
        return sorted(found, key=lambda other: other.kernels.backend != "cpu")

    def _features(self, index: int) -> str:
        """What ggml logged about a Vulkan device. That includes the effect of its environment variables."""
        line = re.search(rf"ggml_vulkan: {index} = .*? \| (.*)", "".join(self.log))
        return line[1] if line else ""


def _has_avx512_fp16() -> bool:
    """A native build then sums in fp16, and ggml's system info does not say so."""
    cpuinfo = Path("/proc/cpuinfo")
    return cpuinfo.exists() and "avx512_fp16" in cpuinfo.read_text()
