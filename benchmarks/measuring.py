"""What the speed and scale benchmarks share."""

import contextlib
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

COMMAND = [sys.executable, "-m", "crosscheck"]


@dataclass(frozen=True)
class Measured:
    seconds: float
    anonymous_bytes: int
    """The peak of the process and its children together. Mapped files do not count."""
    output: str


def measure(command: Sequence[object], memory: bool = False) -> Measured:
    """Raises if the command fails. Memory is sampled every 50 ms, on Linux."""
    start, peak = time.perf_counter(), 0
    process = psutil.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    )
    while memory and process.poll() is None:
        with contextlib.suppress(psutil.Error, OSError, IndexError):
            peak = max(
                peak, sum(_anonymous(member.pid) for member in (process, *process.children(recursive=True)))
            )
        time.sleep(0.05)
    output = process.communicate()[0]
    if process.returncode:
        raise RuntimeError(f"{command} exited with {process.returncode}:\n{output}")
    return Measured(time.perf_counter() - start, peak, output)


def _anonymous(pid: int) -> int:
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().split("RssAnon:")[1].split()[0])


def save_pth(source: str, path: Path) -> None:
    import torch

    import reference

    tensors = reference.load(source).tensors
    torch.save({name: torch.tensor(tensor.read()) for name, tensor in tensors.items()}, path)
