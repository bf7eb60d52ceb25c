"""Asks Vulkan for a driver's version, which ggml does not log."""

import contextlib
import ctypes
import sys


def driver_of(device_name: str) -> str | None:
    """Vulkan's specification fixes the numbers of these structs, and the offsets in them."""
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
