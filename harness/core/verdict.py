"""The one rule for a run's verdict, and the one for a command's exit status."""

from collections.abc import Collection, Sequence

from harness.core.results import Run


def exit_status(runs: Sequence[Run], named_devices: Collection[str]) -> int:
    if any(run.verdict in ("fail", "crash", "timeout") for run in runs):
        return 1
    # Right ops do not make up for a model that could not be run.
    deciding = [run for run in runs if run.model] or runs
    checked = {run.device for run in deciding if run.verdict == "pass"}
    # The CPU is unavailable only where torch itself is broken, which no other engine's pass makes up for.
    no_torch = any((run.device, run.verdict) == ("cpu", "unavailable") for run in runs)
    # A strategy is named as a device is, and may span several.
    strategies = {run.strategy for run in runs if run.strategy}
    strategies -= {run.strategy for run in runs if run.verdict == "pass"}
    return 0 if checked and checked.issuperset(named_devices) and not (no_torch or strategies) else 3
