"""Finds, numbers, describes and tries out OpenCL devices."""

import functools
import shutil
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyopencl as cl

from harness.backends.base import Survey
from harness.backends.opencl import drivers, errors
from harness.backends.opencl.program import kernel_source
from harness.core import Device

_TYPES = {"GPU": cl.device_type.GPU, "accelerator": cl.device_type.ACCELERATOR, "CPU": cl.device_type.CPU}
_NO_DRIVER = (
    "No OpenCL driver offers a device. Install your GPU vendor's driver, or PoCL for the CPU: "
    "pip install 'pyopencl[pocl]' on x86-64 Linux, or your system's pocl-opencl-icd."
)


def type_of(device: cl.Device) -> str:
    return next((name for name, bit in _TYPES.items() if device.type & bit), "other")


def _rank(device: cl.Device) -> tuple[int, bool, bool, str]:
    try:
        integrated = bool(device.host_unified_memory)
    except cl.Error:  # The query is deprecated.
        integrated = False
    platform = device.platform.name
    return [*_TYPES, "other"].index(type_of(device)), platform.startswith("Portable"), integrated, platform


@functools.cache
def _find(explain_missing: bool = False) -> tuple[list[cl.Device], dict[str, str]]:
    """Sorts GPUs first, so that plain `opencl` names a GPU. A vendor's driver comes before PoCL."""
    platforms, broken = drivers.load_platforms(explain_missing)
    devices: list[cl.Device] = []
    for platform in platforms:
        try:
            listed = platform.get_devices()
        except cl.Error as error:
            broken[platform.name] = f"Its driver could not list devices ({error}). Reinstall the driver."
            continue
        if not listed:
            broken[platform.name] = "This platform has no device."
        devices += listed
    # The loader lists drivers in directory order, which differs between machines.
    devices.sort(key=lambda device: device.driver_version, reverse=True)
    return sorted(devices, key=_rank), broken


def survey(named: Sequence[str]) -> Survey:
    devices, broken = _find(explain_missing=True)
    names = tuple(f"opencl:{index}" if index else "opencl" for index in range(len(devices)))
    absent = [Device(f"opencl ({name})", False, reason=reason) for name, reason in broken.items()]
    if not devices:
        absent.insert(0, Device("opencl", False, reason=" ".join([_NO_DRIVER, *broken.values()])))
    return Survey({"pyopencl": cl.VERSION_TEXT}, names, tuple(absent))


def open_device(name: str) -> tuple[Device, cl.CommandQueue | None]:
    """A device is available if a trial kernel runs on it. The kernel's result is not checked here."""
    devices, _ = _find()
    index = int(name.partition(":")[2] or 0)
    if index >= len(devices):
        numbered = f"The OpenCL devices here are numbered 0 to {len(devices) - 1}. Name one of those."
        return Device(name, False, reason=numbered if devices else _NO_DRIVER), None
    device = devices[index]
    described = Device(
        name,
        True,
        device.name.strip(),
        device.driver_version.strip(),
        index=index,
        platform=device.platform.name.strip(),
        type=type_of(device),
        extensions=tuple(device.extensions.split()),
        simulated=device.platform.name == "Oclgrind",
    )
    # Without a linker, the PoCL wheel aborts at the first launch.
    if "PoCL 3.0" in device.platform.version and not shutil.which("ld"):
        reason = "This driver links its kernels with ld, which is not on the PATH. Install binutils."
        return replace(described, available=False, reason=reason), None
    try:
        queue = cl.CommandQueue(_context(device))
        _run_trial(queue)
    except cl.Error as error:
        others = " `crosscheck devices` lists the other OpenCL devices." if len(devices) > 1 else ""
        return replace(described, available=False, reason=errors.why_trial_failed(error) + others), None
    return described, queue


@functools.cache
def _context(device: cl.Device) -> cl.Context:
    """Cached for the life of the process: on Intel's runtime a queue does not keep its context alive."""
    return cl.Context([device])


def _run_trial(queue: cl.CommandQueue) -> None:
    values = np.ones(4, np.float32)
    buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, hostbuf=values)
    kernel = cl.Kernel(cl.Program(queue.context, kernel_source("trial")).build(), "trial")
    kernel(queue, values.shape, None, buffer)
    cl.enqueue_copy(queue, values, buffer)
