"""The engines. Each is imported only inside a worker."""

ENGINES = {
    "torch": "harness._engines.pytorch.engine:TorchEngine",
    "opencl": "harness._engines.opencl.engine:OpenCLEngine",
}


def engine_for(device: str) -> str:
    """The engine that a device implies."""
    return "opencl" if device.partition(":")[0] == "opencl" else "torch"
