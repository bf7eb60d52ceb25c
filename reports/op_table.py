"""The op probes' results: one table for each device."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich.table import Table
from rich.text import Text

from harness.core.results import OpResult, Run
from reports.output import STYLES, plain, table_of
from reports.words import Standing

OP_WORDS = {
    "wrong": Standing("✗", "WRONG", "bad"),
    "known": Standing("!", "wrong (known bug)", "doubt"),
    "unsupported": Standing("–", "unsupported", "doubt"),
    "fallback": Standing("–", "falls back to the CPU", "doubt"),
    "unchecked": Standing("–", "unchecked", "doubt"),
    "right": Standing("✓", "right", "good"),
}
"""The worst first."""
_DTYPE_ORDER = {"fp32": 0, "fp16": 1, "bf16": 2}


def op_status(result: OpResult) -> str:
    if result.status == "wrong" and result.known_bug:
        return "known"
    return result.status if result.status in OP_WORDS else "unchecked"


@dataclass(frozen=True)
class OpTable:
    dtypes: list[str]
    rows: list[tuple[list[Standing | None], list[str]]]
    """Ops with the same status in every dtype share a row."""
    remarks: list[OpResult]


def op_table(results: Sequence[OpResult]) -> OpTable:
    dtypes = sorted({each.dtype for each in results}, key=lambda each: (_DTYPE_ORDER.get(each, 3), each))
    ranks = {status: rank for rank, status in enumerate(OP_WORDS)}
    worst_first = sorted(results, key=lambda each: ranks[op_status(each)])
    # Under `watch`, an op has a result for each status that its calls had. The worst must show.
    statuses = {(each.op, each.dtype): op_status(each) for each in reversed(worst_first)}
    rows: dict[tuple[str | None, ...], list[str]] = {}
    for op in dict.fromkeys(each.op for each in worst_first):
        rows.setdefault(tuple(statuses.get((op, dtype)) for dtype in dtypes), []).append(op)
    cells = [([OP_WORDS[each] if each else None for each in row], ops) for row, ops in rows.items()]
    return OpTable(dtypes, cells, [each for each in worst_first if each.detail])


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
