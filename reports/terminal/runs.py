"""The parts that the summaries of `run`, `report`, `watch` and `nightly` share."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from rich.text import Text

from harness.backends import backend_named
from harness.core import Finding, Run, counted, fix_lines
from harness.faults import FAULTS, find_fault
from reports import words
from reports.terminal.output import plain, styled
from reports.view import ResultsView, RunView, cause_of

_MOST_CAUSES = 5
_GAP = 2


def run_table(view: ResultsView, width: int) -> Iterator[Text]:
    """A name or verdict that is too long for its column ends the line. No cell is ever split or cut."""
    columns = ["run", "verdict", *view.columns]
    table = [[plain(column, "bold") for column in columns]]
    table += [[cells[column] for column in columns] for cells in map(_cells, view.rows)]
    widths = [max(cells[index].cell_len for cells in table) + _GAP for index in range(len(columns))]
    for index in (0, 1):
        excess = max(0, sum(widths) - _GAP - width)
        widths[index] = max(widths[index] - excess, len(columns[index]) + _GAP)
    for cells in table:
        line = Text()
        for cell, end in zip(cells, itertools.accumulate(widths), strict=False):
            line += cell
            if line.cell_len + _GAP > end and cell is not cells[-1]:
                yield line
                line = Text()
            line.pad_right(end - line.cell_len)
        line.rstrip()
        yield line


def _cells(row: RunView) -> dict[str, Text]:
    cells = {
        "run": plain(row.label),
        "verdict": styled(row.badge),
        "own error": plain(words.own_error(row.run)),
        "drift": plain(words.drift(row.run)),
    }
    speed = row.run.speed
    for phase in ("prefill", "decode"):
        rate = words.rate(getattr(speed, f"{phase}_tok_s", None))
        cells[phase] = plain(f"({rate})", "strike") if speed and not speed.valid else plain(rate)
    return cells


def legend(view: ResultsView) -> Iterator[Text]:
    yield from (plain(line, "dim") for line in view.legend)
    speeds = [row.run.speed for row in view.rows if row.run.speed]
    if reasons := dict.fromkeys(speed.invalid_because or "unknown" for speed in speeds if not speed.valid):
        yield plain(f"A speed in brackets is not valid: {'; '.join(reasons)}.")


def causes(view: ResultsView, folder: Path | None) -> Iterator[Text]:
    """Prints a cause once, with all the runs that have it. `folder` holds their saved files."""
    ranked = []
    for row in view.by_urgency:
        kinds = [finding.kind for finding in row.run.findings]
        for index, finding in enumerate(row.run.findings):
            # The first finding of each kind says more than the first few of one kind.
            ranked.append(((kinds.index(finding.kind) < index, finding.severity, index), row, finding))
    ranked.sort(key=lambda entry: entry[0])
    groups = [group for _, group in words.grouped((cause_of(entry[2]), entry[1:]) for entry in ranked)]
    for group in groups[:_MOST_CAUSES]:
        labels, first = dict.fromkeys(row.label for row, _ in group), group[0][1]
        style = "bold red" if first.severity == "error" else "yellow"
        yield plain(f"{', '.join(labels)}: {first.kind} ({first.severity})", style)
        same = all(finding.message == first.message for _, finding in group)
        yield plain(f"  {first.message}" if same else f"  In the first of these: {first.message}")
        if folder:
            yield from (plain(f"  {line}") for row, finding in group for line in _files(row, finding, folder))
        if fix := next((finding.fix for _, finding in group if finding.fix), None):
            yield from map(plain, fix_lines(fix))
    if left := sum(map(len, groups[_MOST_CAUSES:])):
        yield plain(f"See results.json for {counted(left, 'more finding')}.")


def _files(row: RunView, finding: Finding, folder: Path) -> Iterator[str]:
    yield from (f"Saved: {folder / name}" for name in finding.files)
    if finding.repro:
        beside = "" if finding.known_bug else ", with a draft issue beside it"
        yield f"Repro of {finding.op}{beside}: {folder / finding.repro}"
        if row.run.fault and backend_named(row.run.engine).repro in ("torch_op", "mlx_op"):
            yield f"It fails only with the fault in place: {_plant_command(row.run, row.run.fault)}"
    if row.run.log and row.run.verdict != "pass" and finding is row.run.findings[0]:
        yield f"The worker's output: {folder / row.run.log}"


def _plant_command(run: Run, fault: str) -> str:
    options = ["--simulate-as", run.simulated_as] if run.simulated_as else ["--simulate"] * run.simulated
    if run.model and fault.partition(":")[0] in FAULTS and find_fault(fault).needs_the_model:
        options += ["--model", run.model.name if run.model.preset else "MODEL", "--seed", str(run.seed or 0)]
    return " ".join(["crosscheck plant", *options, fault, "SCRIPT"])


def limits(view: ResultsView) -> list[Text]:
    caveats = [plain(line, "yellow") for line in view.caveats]
    return [*caveats, plain(view.scope)] if view.scope else caveats


def conclusion(view: ResultsView) -> list[Text]:
    return [styled(view.headline, end="."), *limits(view)]


def where_saved(folder: Path) -> Text:
    if (folder / "index.html").exists():
        return plain(f"Report: {folder / 'index.html'} (results.json is beside it)")
    return plain(f"Results: {folder / 'results.json'}")
