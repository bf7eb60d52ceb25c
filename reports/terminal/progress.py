"""Shows how far a matrix has come, and the time left: bars on a terminal, and a few lines in a log."""

from collections.abc import Callable

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column

from harness.core import Finding, printable

LONG_SECONDS = 30.0
"""No estimate is shown before this: start-up would distort it, and a short matrix needs none."""
LOG_SECONDS = 60.0
"""A log gets a line this often, so that a long run does not look like a hang."""
_REDRAW_SECONDS = 0.1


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
        self._worked: set[int] = set()
        """The runs that did any work. Those of an absent device would make the estimate too short."""
        self._all = self.add_task("all runs", total=runs, phase="")
        self._one = self.add_task("", total=1, phase="")
        self._start = self._logged = self.get_time()
        self._drawn = (0.0, "")

    def begin(self, label: str) -> Callable[[str, float], None]:
        self._begun += 1
        left = self._time_left(0.0)
        self._log(f"Run {self._begun} of {self._runs}: {label}{left}")
        self.update(self._all, phase=f"{self._begun} of {self._runs}{left}")
        self.reset(self._one, description=printable(label), phase="")
        return self._advance

    def announce(self, error: Finding) -> None:
        self.console.print(printable(f"  First error: {error.message}"), markup=False, soft_wrap=True)

    def _log(self, line: str) -> None:
        self._logged = self.get_time()
        if self.disable:
            self.console.print(printable(line), markup=False, soft_wrap=True)

    def _time_left(self, share: float) -> str:
        elapsed, done = self.get_time() - self._start, len(self._worked - {self._begun}) + share
        to_do = self._runs - self._begun + 1 - share
        if elapsed < LONG_SECONDS or done <= 0 or to_do <= 0:
            return ""
        return f", about {_duration(elapsed * to_do / done)} left"

    def _advance(self, phase: str, share: float) -> None:
        self._worked.add(self._begun)
        now, left = self.get_time(), self._time_left(share)
        done = self._begun - 1 + share
        self.update(self._all, completed=done, phase=f"{self._begun} of {self._runs}{left}")
        self.update(self._one, completed=share, phase=printable(phase))
        if now - self._logged >= LOG_SECONDS:
            self._log(f"  {share:.0%} of run {self._begun}: {phase}{left}")
        drawn_at, drawn_phase = self._drawn
        if now - drawn_at > _REDRAW_SECONDS or phase.split()[0] != drawn_phase:
            self._drawn = (now, phase.split()[0])
            self.refresh()


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, round(seconds / 5)) * 5} s"
    return f"{seconds / 60:.0f} min" if seconds < 2 * 3600 else f"{seconds / 3600:.1f} h"
