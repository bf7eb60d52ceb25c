"""Writes a history's page, summary and tables, and prints the end of `crosscheck nightly`."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

from rich.console import Console
from rich.text import Text

from harness.core import save_text
from harness.history import RUNS, Review, latest_nights, latest_results
from reports.files.html import MOST_BYTES
from reports.files.junit import to_junit
from reports.files.rendering import render_within
from reports.files.table import to_csv
from reports.files.write import JUNIT, PAGE, SUMMARY, TABLE, to_markdown
from reports.history.view import HistoryView
from reports.terminal import runs
from reports.terminal.output import Terminal, plain, print_paragraphs, styled
from reports.view import make_view

_MOST_TRENDS = 48
"""Each takes about a fifth of a second to draw."""
_MOST_PRINTED = 12


def _current(review: Review) -> HistoryView:
    """Each machine's last night, since machines need not report together."""
    ends = [(track, track.points[-1]) for track in review.tracks]
    last = dict(sorted((track.machine, point.night) for track, point in ends))
    points = [
        (track, point)
        for track, point in ends
        if point.night == last[track.machine] and (track.current or point.dropped)
    ]
    return HistoryView(review, points, {len(review.nights) - 1, *(point.night for _, point in points)})


def write_history(review: Review, folder: Path, machines: Collection[str] = ()) -> None:
    """The summary's table and the JUnit hold the last night, and the latest night of each of `machines`."""
    history, last = _current(review), len(review.nights) - 1
    every_latest = latest_nights(review, range(last + 1)).items()
    latest = {machine: night for machine, night in every_latest if night == last or machine in machines}
    view = make_view(latest_results(review, latest))

    def link(night: int) -> str | None:
        page = f"{RUNS}/{review.nights[night].name}/{PAGE}"
        return quote(page) if (folder / page).exists() else None

    def values(most: int) -> dict[str, object]:
        from reports.history.trends import trends  # Not at the top: matplotlib takes half a second to import.

        charts = [(track, trends(track, history.dates)) for track, _ in history.by_urgency[:most]]
        return {"history": history, "link": link, "trends": charts}

    save_text(render_within(MOST_BYTES, "history.html", _MOST_TRENDS, values), folder / PAGE)
    nights = sorted({last, *latest.values()})
    save_text(to_markdown("history.md", history=history, view=view, nights=nights), folder / SUMMARY)
    save_text(to_junit(view), folder / JUNIT)
    save_text(to_csv(results for night in review.nights for results in night.results), folder / TABLE)


def print_night(console: Console, review: Review, latest: Mapping[str, int], page: Path) -> None:
    """`latest` gives the night to show of each machine."""
    nights = sorted(set(latest.values()))
    points = [pair for night in nights for pair in review.on(night) if latest.get(pair[0].machine) == night]
    view = make_view(latest_results(review, latest))
    ending = [*_changes(HistoryView(review, points, nights)), *runs.limits(view), plain(f"Report: {page}")]
    print_paragraphs(console, runs.run_table(view, console.width), runs.legend(view), ending)
    for problem in review.damaged:
        Terminal(stderr=True).print(plain(f"crosscheck: warning: {problem}"), soft_wrap=True)


def _changes(history: HistoryView) -> Iterator[Text]:
    yield styled(history.headline, end=".")
    yield from (plain(line, "yellow") for line in history.problems)
    for item in history.events[:_MOST_PRINTED]:
        since = item.event.since
        date = "" if since == item.night else f"{item.preposition} {history.dates[since]}"
        heading = replace(item.badge, words=item.badge.words.capitalize())
        yield styled(heading, end=f"{date}: ") + plain(", ".join(item.labels))
        yield from (plain(f"  {line}") for line in (item.event.message, item.changed) if line)
    if len(history.events) > _MOST_PRINTED:
        yield plain(f"{len(history.events) - _MOST_PRINTED} more are in the report.")
    if history.changed:
        yield plain(history.changed)
    if history.retire_option:
        yield plain(f"If it was removed on purpose, add this option for one night: {history.retire_option}")
