"""The op probes' results: one table for each device."""

from collections import Counter
from collections.abc import Iterator, Sequence

from rich.table import Table
from rich.text import Text

from harness._results import OpResult, Run
from reports._output import plain, table_of

_WORDS = {
    "right": ("right", "green"),
    "wrong": ("WRONG", "bold red"),
    "known": ("wrong (known bug)", "yellow"),
    "unsupported": ("unsupported", "yellow"),
    "fallback": ("falls back to the CPU", "yellow"),
    "unchecked": ("unchecked", "yellow"),
}


def _status(result: OpResult) -> str:
    return "known" if result.status == "wrong" and result.known_bug else result.status


def _by_device(runs: Sequence[Run]) -> dict[str, list[OpResult]]:
    devices: dict[str, list[OpResult]] = {}
    for run in runs:
        if run.ops:
            devices.setdefault(run.device + " (simulated)" * run.simulated, []).extend(run.ops)
    return devices


def op_tables(runs: Sequence[Run]) -> Iterator[Table]:
    """Ops with the same results share a row."""
    for device, results in _by_device(runs).items():
        dtypes = sorted({each.dtype for each in results}, key=("fp32", "fp16", "bf16", "int64").index)
        statuses = {(each.op, each.dtype): _status(each) for each in results}
        rows: dict[tuple[str | None, ...], list[str]] = {}
        for op in dict.fromkeys(each.op for each in results):
            rows.setdefault(tuple(statuses.get((op, dtype)) for dtype in dtypes), []).append(op)
        table = table_of(*dtypes, f"ops on {device}")
        for row, ops in sorted(rows.items(), key=lambda item: set(item[0]) <= {"right", None}):
            table.add_row(*(plain(*_WORDS[each]) if each else "-" for each in row), plain(", ".join(ops)))
        yield table


def op_counts(runs: Sequence[Run]) -> Iterator[Text]:
    for device, results in _by_device(runs).items():
        counts = Counter(map(_status, results))
        parts = ", ".join(
            f"{counts[status]} {words.lower()}" for status, (words, _) in _WORDS.items() if counts[status]
        )
        yield plain(f"Ops on {device}, in {sum(each.cases for each in results):,} calls: {parts}.")
