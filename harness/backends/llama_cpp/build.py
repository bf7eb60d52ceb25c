"""Finds the user's build of llama.cpp, and says what it is and which devices it has."""

import contextlib
import ctypes
import ctypes.util
import os
import re
import shutil
import sys
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from harness.backends.llama_cpp.ggml import CPU, Library, find_library
from harness.core import Device, EngineFailure, command_output, expanded
from harness.ops.ggml import Kernels
from reference import InputError

NAME = "llama.cpp"
_SHARED = "Install it (brew install llama.cpp, or from conda-forge), or build it with -DBUILD_SHARED_LIBS=ON."
_LOG = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)
_BACKEND_NAMES = {"mtl": "metal", "rocm": "cuda", "musa": "cuda"}
"""ROCm's and MUSA's kernels are CUDA's."""
_NOT_DEVICES = ("blas", "zendnn", "zdnn")
"""They take over some of the CPU's nodes."""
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
    def _printed(self) -> set[str]:
        return set()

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
        said = re.search(r"version: (\d+ \(\w+\))", (program and command_output(program, "--version")) or "")
        return f"b{said[1]}" if said else f"of unknown number (ggml {commit or 'unknown'})"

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
            kernels = Kernels(
                backend, "fp16: 0" not in features, "int dot: 0 | matrix cores: none" not in features
            )
            if is_cpu:
                kernels = Kernels(backend, fp16="FP16_VA = 1" in ggml("s llama_print_system_info"))
            device = Device(
                f"{backend}:{index}" if index else backend,
                True,
                description,
                ", ".join(filter(None, (_vulkan_driver(description) if features else None, features)))
                or None,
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


def _vulkan_driver(device_name: str) -> str | None:
    """ggml does not log the driver's version, so Vulkan is asked. Its specification fixes the offsets."""
    with contextlib.suppress(OSError, AttributeError):
        vulkan = ctypes.CDLL(
            {"win32": "vulkan-1.dll", "darwin": "libvulkan.1.dylib"}.get(sys.platform, "libvulkan.so.1")
        )
        application, creation = (ctypes.c_uint64 * 6)(), (ctypes.c_uint64 * 8)(1)
        application[5], creation[3] = (1 << 22 | 2 << 12) << 32, ctypes.addressof(application)  # Version 1.2.
        instance, count, devices = ctypes.c_void_p(), ctypes.c_uint32(64), (ctypes.c_void_p * 64)()
        if vulkan.vkCreateInstance(creation, None, ctypes.byref(instance)):
            return None
        vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), devices)
        drivers = {}
        for device in devices[: count.value]:
            driver = (ctypes.c_uint64 * 128)(1000196000)
            properties = (ctypes.c_uint64 * 256)(1000059001, ctypes.addressof(driver))
            vulkan.vkGetPhysicalDeviceProperties2(ctypes.c_void_p(device), properties)
            name, maker, version = (
                ctypes.string_at(ctypes.addressof(struct) + offset).decode(errors="replace")
                for struct, offset in ((properties, 36), (driver, 20), (driver, 276))
            )
            drivers[name.strip()] = f"{maker} {version}"
        vulkan.vkDestroyInstance(instance, None)
        return drivers.get(device_name)
    return None
