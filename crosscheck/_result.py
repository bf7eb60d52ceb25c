"""What the Python API gives back."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from crosscheck._not_checked import not_checked
from harness.core import (
    ExitStatus,
    Finding,
    Results,
    Verdict,
    errors_first,
    exit_status,
    expanded,
    load_results,
    merged_modules,
    our_packages,
    writing_results,
)

if TYPE_CHECKING:
    import pandas

_MODULE_COLUMNS = {
    "type": "object",
    "calls": "int64",
    "own_error": "float64",
    "largest_value": "float64",
    "dtype": "object",
    "headroom": "float64",
    "drift": "float64",
    "wrong_calls": "int64",
    "unchecked_calls": "int64",
    "quantising_error": "float64",
}
_NOT_CHECKED_COLUMNS = {"op": "object", "reason": "object", "calls": "Int64"}


@dataclass(frozen=True)
class _Contents:
    results: Results
    folder: Path
    text: str
    html: str


class Result:
    """What a check found. It prints as a summary, and a notebook shows it as HTML."""

    def __init__(self) -> None:
        self._contents: _Contents | None = None

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> "Result":
        """Reads `results.json` in the folder, and writes the reports beside it."""
        result = cls()
        result._read(expanded(folder).absolute())
        return result

    def _read(self, folder: Path) -> None:
        results = load_results(folder / "results.json")
        # All is rendered now: later, these names may be the program's own modules again.
        with our_packages("reference", "reports"):
            from reports.files import to_notebook, write_reports
            from reports.terminal import diagnosis

            try:
                with writing_results():
                    write_reports([(results, folder)], folder)
            finally:
                text, html = diagnosis(results, folder), to_notebook(results, folder)
                self._contents = _Contents(results, folder, text, html)

    @property
    def _ready(self) -> _Contents:
        if not self._contents:
            raise RuntimeError("The result is not ready. Read it after the `with` block has ended.")
        return self._contents

    @property
    def verdict(self) -> Verdict:
        """`pass` only where the command would exit with 0. With no error and no pass, `unsupported`."""
        results = self._ready.results
        if failed := next((run for run in results.runs if run.failed), None):
            return failed.verdict
        if exit_status([results]) == ExitStatus.OK:
            return "pass"
        return "unavailable" if {run.verdict for run in results.runs} == {"unavailable"} else "unsupported"

    @property
    def findings(self) -> tuple[Finding, ...]:
        """Of every device, errors first."""
        return errors_first(finding for run in self._ready.results.runs for finding in run.findings)

    @property
    def folder(self) -> Path:
        """It holds `results.json`, the reports and any repro."""
        return self._ready.folder

    @property
    def modules(self) -> "pandas.DataFrame":
        """Indexed by module path. A module that ran on several devices has one row for them all."""
        import pandas

        modules = merged_modules(module for run in self._ready.results.runs for module in run.modules)
        rows = [[getattr(module, column) for column in _MODULE_COLUMNS] for module in modules]
        index = pandas.Index([module.name for module in modules], name="module", dtype=object)
        return pandas.DataFrame(rows, index, list(_MODULE_COLUMNS), dtype=object).astype(_MODULE_COLUMNS)

    @property
    def not_checked(self) -> "pandas.DataFrame":
        """What was left out, as `op`, `reason` and `calls`. It is empty only if everything was checked."""
        import pandas

        rows = not_checked(self._ready.results)
        return pandas.DataFrame(rows, columns=list(_NOT_CHECKED_COLUMNS), dtype=object).astype(
            _NOT_CHECKED_COLUMNS
        )

    def __repr__(self) -> str:
        return (
            self._contents.text if self._contents else "<crosscheck.Result: not ready until its block ends>"
        )

    def _repr_html_(self) -> str | None:
        return self._contents.html if self._contents else None
