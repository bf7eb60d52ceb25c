"""The report of a run, as one HTML file that needs no network and no script."""

from collections.abc import Sequence

from markupsafe import Markup

from harness.core import OpResult
from reports import words
from reports.files.evidence import SavedFiles
from reports.files.rendering import render, within
from reports.generations import show
from reports.op_table import OpTable, op_table
from reports.view import ResultsView, RunView

MOST_BYTES = 3_000_000
"""Small enough to attach to an issue or a mail, and to open on a phone."""

_RUNS_IN_FULL = 48
"""Drawing takes about a tenth of a second a run. The others keep their place in the matrix."""
_RUNS_A_CHART = 8
"""More lines than this cannot be told apart."""


def to_html(sheet: ResultsView, evidence: Sequence[SavedFiles]) -> str:
    return within(MOST_BYTES, min(_RUNS_IN_FULL, len(sheet.rows)), lambda room: _page(sheet, evidence, room))


def _page(sheet: ResultsView, evidence: Sequence[SavedFiles], room: int) -> str:
    shown = sheet.by_urgency[:room]
    in_order = sorted(shown, key=lambda row: row.number)
    return render(
        "report.html",
        sheet=sheet,
        shown=shown,
        numbers={row.number for row in shown},
        evidence=evidence,
        show=show,
        op_tables=_op_tables(in_order),
        **_figures(shown, _by_model(in_order)),
    )


def _by_model(rows: Sequence[RunView]) -> dict[tuple[str, str], list[RunView]]:
    models: dict[tuple[str, str], list[RunView]] = {}
    for row in rows:
        if row.run.model:
            models.setdefault((words.model_name(row.run), row.run.model.fingerprint), []).append(row)
    return models


def _figures(shown: Sequence[RunView], models: dict[tuple[str, str], list[RunView]]) -> dict[str, object]:
    if not any(row.run.layers or row.run.speed for row in shown):
        return {"maps": [], "comparisons": [], "speeds": []}
    # Not at the top: matplotlib takes half a second to import.
    from reports.files import canvas, charts, heat_maps

    comparisons = []
    speeds: list[tuple[str, list[charts.Timing], dict[str, Markup | None]]] = []
    for (model, _), rows in models.items():
        traced = [row for row in rows if row.run.layers]
        for start in range(0, len(traced), _RUNS_A_CHART):
            comparisons.append(charts.compare(model, traced[start : start + _RUNS_A_CHART]))
        if timings := charts.timings(rows):
            speeds.append(
                (model, timings, {p: charts.speed_chart(timings, p) for p in ("decode", "prefill")})
            )
    return {
        "maps": [(row, heat_maps.heat_maps(row.run)) for row in shown if row.run.layers],
        "map_steps": heat_maps.STEPS,
        "map_colours": heat_maps.COLOURS,
        "markers": list(canvas.MARKERS.values()),
        "comparisons": comparisons,
        "speeds": speeds,
    }


def _op_tables(rows: Sequence[RunView]) -> dict[str, OpTable]:
    devices: dict[str, list[OpResult]] = {}
    for row in rows:
        if row.run.ops:
            unreal = {
                " (simulated)": row.run.simulated,
                " (virtual GPU)": words.is_virtual(row.run, row.environment),
            }
            name = row.backend + "".join(text for text, holds in unreal.items() if holds)
            devices.setdefault(name, []).extend(row.run.ops)
    return {name: op_table(results) for name, results in devices.items()}
