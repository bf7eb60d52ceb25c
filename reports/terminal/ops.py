"""The op probes' results: one table for each device."""

from collections import Counter
from collections.abc import Iterator, Sequence

from rich.table import Table
from rich.text import Text

from harness.core import OpResult, Run
from reports.op_table import OP_WORDS, op_status, op_table
from reports.terminal.output import STYLES, plain, table_of


def _by_device(runs: Sequence[Run]) -> dict[str, list[OpResult]]:
    devices: dict[str, list[OpResult]] = {}
    for run in runs:
        if run.ops:
            devices.setdefault(run.device + " (simulated)" * run.simulated, []).extend(run.ops)
    return devices


def op_tables(runs: Sequence[Run]) -> Iterator[Table]:
    for device, results in _by_device(runs).items():
        ops = op_table(results)
        table = table_of(*ops.dtypes, f"ops on {device}")
        for row, names in ops.rows:
            cells = (plain(each.words, STYLES[each.tone]) if each else "-" for each in row)
            table.add_row(*cells, plain(", ".join(names)))
        yield table


def op_counts(runs: Sequence[Run]) -> Iterator[Text]:
    for device, results in _by_device(runs).items():
        counts = Counter(map(op_status, results))
        order = sorted(OP_WORDS, key=lambda status: status != "right")
        parts = ", ".join(f"{counts[each]} {OP_WORDS[each].words.lower()}" for each in order if counts[each])
        yield plain(f"Ops on {device}, in {sum(each.cases for each in results):,} calls: {parts}.")
