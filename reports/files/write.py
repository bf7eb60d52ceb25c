"""Writes a report in every format."""

from collections.abc import Sequence
from pathlib import Path

from harness.core import Results, copy_evidence, save_text
from reports.files.evidence import SavedFiles
from reports.files.html import to_html
from reports.files.junit import to_junit
from reports.files.rendering import render, within
from reports.files.table import to_csv
from reports.view import ResultsView, make_view

PAGE, SUMMARY, TABLE, JUNIT = FILES = ("index.html", "summary.md", "results.csv", "junit.xml")

MOST_SUMMARY_BYTES = 65_000
"""GitHub refuses a job summary over 1 MiB, and a comment over 65,536 characters. This fits both."""
SUMMARY_ROWS = 64


def write_reports(sources: Sequence[tuple[Results, Path]], out: Path) -> None:
    """Each source is a matrix's results, with the folder that its logs and repros are in.

    Those from outside `out` are copied into it, so that it can be moved. Raises `OSError` if it is full.
    """
    out.mkdir(parents=True, exist_ok=True)
    sheet = make_view([results for results, _ in sources])
    discard_reports(out)
    # The small files first, for a disk that is nearly full.
    save_text(to_junit(sheet), out / JUNIT)
    save_text(to_csv(sheet.results), out / TABLE)
    save_text(to_markdown(sheet), out / SUMMARY)
    evidence = []
    for number, (results, folder) in enumerate(sources, 1):
        if not folder.resolve().is_relative_to(out.resolve()):
            copy_evidence(results.runs, folder, folder := out / "evidence" / str(number))
        evidence.append(SavedFiles(folder, out))
    save_text(to_html(sheet, evidence), out / PAGE)


def to_markdown(sheet: ResultsView) -> str:
    return within(MOST_SUMMARY_BYTES, SUMMARY_ROWS, lambda room: render("summary.md", sheet=sheet, room=room))


def discard_reports(out: Path) -> None:
    """An earlier run's report must not be taken for this run's, should this one be killed."""
    for name in FILES:
        (out / name).unlink(missing_ok=True)
