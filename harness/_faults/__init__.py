"""What `--fault` plants beneath an engine, in torch's dispatcher or a kernel's source. No check knows.

Each is a context manager made from the model and a site, and is imported only inside a worker.
"""

from dataclasses import dataclass, replace

from reference._errors import InputError, suggestion


@dataclass(frozen=True)
class Fault:
    location: str
    site: str | None = None
    """For a fault that sits at a projection: the default, which `NAME:SITE` replaces."""
    engine: str = "torch"


FAULTS = {
    "projection-gain": Fault("harness._faults.values:ProjectionGain", site="blocks.1.ffn.key"),
    "stale-buffers": Fault("harness._faults.values:StaleBuffers"),
    "int64-min-token": Fault("harness._faults.values:Int64MinToken"),
    "no-cumsum": Fault("harness._faults.failures:NoCumsum"),
    "abort": Fault("harness._faults.failures:Abort"),
    "hang": Fault("harness._faults.failures:Hang"),
    "out-of-memory": Fault("harness._faults.failures:OutOfMemory"),
    "no-tail-guard": Fault("harness._faults.kernels:no_tail_guard", engine="opencl"),
    "dropped-tail": Fault("harness._faults.kernels:dropped_tail", engine="opencl"),
}


def find_fault(text: str) -> Fault:
    name, _, site = text.partition(":")
    if name not in FAULTS:
        raise InputError(
            f"There is no fault {name!r}.{suggestion(name, FAULTS)} Use one of: {', '.join(FAULTS)}."
        )
    if site and not FAULTS[name].site:
        raise InputError(f"The fault {name} takes no site. Use --fault {name}.")
    return replace(FAULTS[name], site=site) if site else FAULTS[name]
