"""A run's modules: the table of them, and which deserve a look first."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from harness.core import Module
from reports import words
from reports.view import RunView

_EMPTY = "-"
_LONGEST_NAME = 200
_NOTES = {
    "own error": "Own error: the worst op's error on its own inputs, as a multiple of normal rounding error.",
    "headroom": "Headroom: how many times the largest value fits into the dtype. Below 1×, it overflowed.",
    "drift": "Drift: the relative difference between the module's output and fp64's (1e-03 is 0.1%).",
    "quantising": "Quantising: the module's error against the original's, on the same input.",
}


def _figure(value: float | None, unit: str = "") -> str:
    return _EMPTY if value is None else words.figure(value) + unit


_COLUMNS: dict[str, Callable[[Module], str]] = {
    "module": lambda module: words.clipped(module.name, _LONGEST_NAME) or "(the model)",
    "type": lambda module: words.clipped(module.type, _LONGEST_NAME) or _EMPTY,
    "calls": lambda module: f"{module.calls:,}",
    "own error": lambda module: "wrong" if _beyond_measure(module) else _figure(module.own_error),
    "largest value": lambda module: _figure(module.largest_value),
    "dtype": lambda module: module.dtype or _EMPTY,
    "headroom": lambda module: _figure(module.headroom, "×"),
    "drift": lambda module: _EMPTY if module.drift is None else f"{module.drift:.0e}",
    "quantising": lambda module: (
        _EMPTY if module.quantising_error is None else f"{module.quantising_error:.1%}"
    ),
    "wrong calls": lambda module: f"{module.wrong_calls:,}" if module.wrong_calls else _EMPTY,
    "not checked": lambda module: f"{module.unchecked_calls:,}" if module.unchecked_calls else _EMPTY,
}


@dataclass(frozen=True)
class ModuleTable:
    columns: list[str]
    """Without those that are empty in every row."""
    rows: list[tuple[list[str], bool]]
    """The cells, and whether the module was wrong or overflowed."""
    total: int

    @property
    def legend(self) -> list[str]:
        return [note for column, note in _NOTES.items() if column in self.columns]

    @property
    def extent(self) -> str:
        if len(self.rows) == self.total:
            return ""
        return f"The {len(self.rows):,} worst of {self.total:,} modules. results.json has them all."


def module_table(modules: Sequence[Module], most: int) -> ModuleTable:
    """In the model's order. If there are too many, it takes the worst by each measure in turn."""
    rankings = (by_own_error(modules), by_headroom(modules), by_drift(modules), by_quantising(modules))
    in_turn = itertools.chain(*itertools.zip_longest(*rankings), modules)
    chosen = set(itertools.islice(dict.fromkeys(id(module) for module in in_turn if module), most))
    shown = [module for module in modules if id(module) in chosen]
    cells = {column: list(map(cell, shown)) for column, cell in _COLUMNS.items()}
    columns = [column for column in cells if set(cells[column]) - {_EMPTY}]
    rows = [([cells[name][row] for name in columns], _is_bad(module)) for row, module in enumerate(shown)]
    return ModuleTable(columns, rows, len(modules))


def _beyond_measure(module: Module) -> bool:
    return module.own_error is None and module.wrong_calls > 0


def _is_bad(module: Module) -> bool:
    return module.wrong_calls > 0 or (module.headroom is not None and module.headroom < 1)


def by_own_error(modules: Sequence[Module]) -> list[Module]:
    measured = [module for module in modules if module.own_error or module.wrong_calls]
    return sorted(measured, key=lambda x: (not x.wrong_calls, not _beyond_measure(x), -(x.own_error or 0)))


def by_headroom(modules: Sequence[Module]) -> list[Module]:
    return sorted((x for x in modules if x.headroom is not None), key=lambda x: x.headroom or 0)


def by_drift(modules: Sequence[Module]) -> list[Module]:
    return sorted((x for x in modules if x.drift), key=lambda x: -(x.drift or 0))


def by_quantising(modules: Sequence[Module]) -> list[Module]:
    return sorted((x for x in modules if x.quantising_error), key=lambda x: -(x.quantising_error or 0))


def extremes(rows: Sequence[RunView]) -> Iterator[str]:
    """Of all the runs: the module with the least headroom in 16 bits, and the one that drifts most."""
    name = _COLUMNS["module"]
    in_16_bits = [row for row in rows if row.run.dtype in ("fp16", "bf16")]
    if tightest := [(x, row) for row in in_16_bits for x in by_headroom(row.run.modules)[:1]]:
        module, row = min(tightest, key=lambda pair: pair[0].headroom or 0)
        room = f"{_figure(module.headroom, '×')} in {module.dtype}"
        value = _figure(module.largest_value)
        yield f"Least headroom: {room}, at {name(module)} (largest value {value}), in {row.label}."
    # A drift that is not finite is not stored, so there the largest one would mislead.
    finite = [row for row in rows if not {x.kind for x in row.run.errors} & {"overflow", "non_finite"}]
    if furthest := [(x, row) for row in finite for x in by_drift(row.run.modules)[:1]]:
        module, row = max(furthest, key=lambda pair: pair[0].drift or 0)
        yield f"Largest drift: {_COLUMNS['drift'](module)}, at {name(module)}, in {row.label}."
