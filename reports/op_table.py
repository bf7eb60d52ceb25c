"""The op probes' results: one table for each device."""

from collections.abc import Sequence
from dataclasses import dataclass

from harness.core import OpResult
from reports.words import Badge

OP_WORDS = {
    "wrong": Badge("✗", "WRONG", "bad"),
    "known": Badge("!", "wrong (known bug)", "doubt"),
    "unsupported": Badge("–", "unsupported", "doubt"),
    "fallback": Badge("–", "falls back to the CPU", "doubt"),
    "unchecked": Badge("–", "unchecked", "doubt"),
    "right": Badge("✓", "right", "good"),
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
    rows: list[tuple[list[Badge | None], list[str]]]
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
