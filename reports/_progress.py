"""Shows how far a matrix has come: bars on a terminal, and one line for each run in a log."""

from collections.abc import Callable

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column

from harness._safe_text import printable


class MatrixProgress(Progress):
    def __init__(self, console: Console, runs: int) -> None:
        super().__init__(
            TextColumn("{task.description}", markup=False),
            BarColumn(20),
            TimeElapsedColumn(),
            TextColumn("{task.fields[phase]}", markup=False, table_column=Column(no_wrap=True)),
            console=console,
            transient=True,
            # Redrawn only between calls on the device, so that no thread of ours runs while it is timed.
            auto_refresh=False,
            disable=not console.is_terminal,
        )
        self._runs, self._begun = runs, 0
        self._all = self.add_task("all runs", total=runs, phase="")
        self._one = self.add_task("", total=1, phase="")
        self._drawn = (0.0, "")

    def begin(self, label: str) -> Callable[[str, float], None]:
        self._begun += 1
        count = f"{self._begun} of {self._runs}"
        if self.disable:
            self.console.print(printable(f"Run {count}: {label}"), markup=False, soft_wrap=True)
        self.update(self._all, phase=count)
        self.reset(self._one, description=printable(label), phase="")
        return self._advance

    def _advance(self, phase: str, share: float) -> None:
        self.update(self._all, completed=self._begun - 1 + share)
        self.update(self._one, completed=share, phase=phase)
        when, kind = self._drawn
        if self.get_time() - when > 0.1 or phase.split()[0] != kind:
            self._drawn = (self.get_time(), phase.split()[0])
            self.refresh()
