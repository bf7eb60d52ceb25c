"""The engines. Each is imported only inside a worker."""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any

ENGINES = {
    "torch": "harness.backends.pytorch.engine:TorchEngine",
    "opencl": "harness.backends.opencl.engine:OpenCLEngine",
    "rwkv": "harness.backends.rwkv_package.engine:PackageEngine",
    "transformers": "harness.backends.hugging_face.engine:TransformersEngine",
}
"""Any other name is a user's own `module:Class`."""

OURS = ("torch", "opencl")
"""Those that run unless another is named."""

ON_TORCH = ("torch", "rwkv", "transformers")
"""Those whose ops can be watched, and have faults planted beneath them."""


def engine_class(name: str) -> Callable[[], Any]:
    if name in ENGINES:
        return pkgutil.resolve_name(ENGINES[name])
    return functools.partial(pkgutil.resolve_name("harness.backends.custom.engine:CustomEngine"), name)


def engine_for(device: str) -> str:
    """The engine that a device implies."""
    return "opencl" if device.partition(":")[0] == "opencl" else "torch"
