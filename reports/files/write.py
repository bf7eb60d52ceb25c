"""Writes a report in every format."""

from collections.abc import Sequence
from pathlib import Path

from harness.core import Results, copy_evidence, save_text
from reports.files.evidence import SavedFiles
from reports.files.html import to_html
from reports.files.junit import to_junit
from reports.files.rendering import render_within
from reports.files.table import to_csv
from reports.view import make_view

PAGE, SUMMARY, TABLE, JUNIT = FILES = ("index.html", "summary.md", "results.csv", "junit.xml")

MOST_SUMMARY_BYTES = 65_000
"""GitHub refuses a job summary over 1 MiB, and a comment over 65,536 characters. This fits both."""
_SUMMARY_ROWS = 64


def write_reports(sources: Sequence[tuple[Results, Path]], out: Path) -> None:
    """Each source is a matrix's results, with the folder that its logs and repros are in.

    Files from outside `out` are copied into it, so that it can be moved. Raises `OSError` on a full disk.
    """
    out.mkdir(parents=True, exist_ok=True)
    view = make_view([results for results, _ in sources])
    discard_reports(out)
    # The small files first, for a disk that is nearly full.
    save_text(to_junit(view), out / JUNIT)
    save_text(to_csv(view.results), out / TABLE)
    save_text(to_markdown("summary.md", view=view), out / SUMMARY)
    evidence = []
    for number, (results, folder) in enumerate(sources, 1):
        if not folder.resolve().is_relative_to(out.resolve()):
            copy_evidence(results.runs, folder, folder := out / "evidence" / str(number))
        evidence.append(SavedFiles(folder, out))
    save_text(to_html(view, evidence), out / PAGE)


def to_markdown(template: str, **values: object) -> str:
    return render_within(MOST_SUMMARY_BYTES, template, _SUMMARY_ROWS, lambda _: values)


def discard_reports(out: Path) -> None:
    """If this run is killed, an earlier run's report must not be mistaken for its report."""
    for name in FILES:
        (out / name).unlink(missing_ok=True)
