"""How much of the machine other programs are using."""

import contextlib
import time
from collections.abc import Callable

import psutil


def measuring_load() -> Callable[[], float]:
    """Returns a function that gives how many cores other programs have kept busy since now, on average."""
    start, before = time.monotonic(), _seconds_of_others()
    return lambda: max(0.0, _seconds_of_others() - before) / max(time.monotonic() - start, 1e-3)


def _seconds_of_others() -> float:
    times = psutil.cpu_times()._asdict()
    # Linux counts a guest's time twice. What the host of a virtual machine steals counts as load.
    busy = sum(times.values()) - sum(times.get(name, 0) for name in ("idle", "iowait", "guest", "guest_nice"))
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            busy -= sum(process.cpu_times()[:4])
    return busy
