"""What a history says: its page, its summary, and the lines that end `crosscheck nightly`."""

import dataclasses
import shlex
import typing
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from urllib.parse import quote

from rich.console import Console
from rich.text import Text

from harness.core import save_text, unsettled
from harness.history import (
    FAILURES,
    RUNS,
    UNSETTLED,
    WARNINGS,
    Change,
    Event,
    Point,
    Review,
    Track,
    latest_nights,
    latest_results,
    moment,
)
from reports import words
from reports.files.html import MOST_BYTES
from reports.files.junit import to_junit
from reports.files.rendering import render, within
from reports.files.table import to_csv
from reports.files.write import JUNIT, MOST_SUMMARY_BYTES, PAGE, SUMMARY, SUMMARY_ROWS, TABLE
from reports.terminal.output import STYLES, Terminal, plain
from reports.terminal.summary import merged_table
from reports.view import make_view
from reports.words import Badge

_ORDER = typing.get_args(Change)
_STRIP_NIGHTS = 14
_MOST_TRENDS = 48
"""Each takes about a fifth of a second to draw."""
_MOST_PRINTED = 12


@dataclass(frozen=True)
class Item:
    """One piece of news, with all the configurations that share it."""

    night: int
    event: Event
    labels: list[str]

    @property
    def standing(self) -> Badge:
        news = self.event.news
        if news in FAILURES:
            return Badge("✗", news.upper(), "bad")
        if news == "fixed":
            return Badge("✓", news, "good")
        return Badge("!" if news in (*WARNINGS, UNSETTLED) else "–", news, "doubt")

    @property
    def preposition(self) -> str:
        """What leads from the news to the date on which it began."""
        if self.event.news == UNSETTLED:
            return ", failing since"
        return " on" if self.event.since == self.night else " since"


@dataclass(frozen=True)
class HistoryView:
    """The history, as seen from `points`: one for each configuration that matters now."""

    review: Review
    points: Sequence[tuple[Track, Point]]
    nights: Collection[int]
    """Those of the points, and any that matters though it has none."""

    @cached_property
    def dates(self) -> list[str]:
        """In UTC. With the time only where one date has several nights."""
        moments = [moment(night.started) for night in self.review.nights]
        for form in ("%Y-%m-%d", "%Y-%m-%d %H:%M", "%Y-%m-%d %H:%M:%S"):
            if len(set(dates := [f"{each:{form}}" for each in moments])) == len(dates):
                break
        days = Counter(each.date() for each in moments)
        return [date if days[at.date()] > 1 else date[:10] for date, at in zip(dates, moments, strict=True)]

    @cached_property
    def _labels(self) -> dict[int, str]:
        tracks = self.review.tracks
        ran = [
            next((each for each in reversed(track.points) if each.place), track.points[-1])
            for track in tracks
        ]
        # Versions change along a track, and so cannot name it.
        differences = words.differences(
            [
                (dataclasses.replace(each.run, fault=None), dataclasses.replace(each.environment, torch=None))
                for each in ran
            ]
        )
        several = len({track.machine for track in tracks}) > 1
        return {
            id(track): f"{track.machine}: " * several + words.label(point.run) + f" [{more}]" * bool(more)
            for track, point, more in zip(tracks, ran, differences, strict=True)
        }

    def label(self, track: Track) -> str:
        return self._labels[id(track)]

    def standing(self, point: Point) -> Badge:
        if point.state == "gone":
            return Badge("✗", "GONE", "bad")
        if point.place is None:
            return Badge("–", "not run", "doubt")
        return words.standing(
            dataclasses.replace(point.run, findings=point.run.findings + point.findings), point.environment
        )

    def _items(self, points: Sequence[tuple[Track, Point]]) -> list[Item]:
        groups: dict[tuple[int, Event], list[str]] = {}
        for track, point in points:
            for event in point.events:
                groups.setdefault((point.night, event), []).append(self.label(track))
        return [Item(night, event, labels) for (night, event), labels in groups.items()]

    @cached_property
    def news(self) -> list[Item]:
        return sorted(self._items(self.points), key=lambda item: _ORDER.index(item.event.news))

    @cached_property
    def log(self) -> list[Item]:
        """Every change, the latest first."""
        items = self._items([(track, point) for track in self.review.tracks for point in track.points])
        changes = [
            item for item in items if item.event.news not in ("still failing", UNSETTLED, "unconfirmed")
        ]
        return sorted(changes, key=lambda item: (-item.night, _ORDER.index(item.event.news)))

    @property
    def changed(self) -> list[str]:
        several = len({track.machine for track, _ in self.points}) > 1
        lines = (
            f"{track.machine}: " * several + line for track, point in self.points for line in point.changed
        )
        return list(dict.fromkeys(lines))

    @property
    def retire_option(self) -> str | None:
        """For the first device that is gone, or its whole machine if that sent nothing."""
        for track, point in self.points:
            if point.state == "gone":
                sent = any(each.place for other, each in self.points if other.machine == track.machine)
                return shlex.join(["--retire", track.machine + f"/{point.run.device}" * sent])
        return None

    @property
    def silent(self) -> dict[str, str]:
        """Each machine that has stopped reporting, with its last date."""
        return {track.machine: self.dates[point.night] for track, point in self.points if track.silent}

    @property
    def not_started(self) -> list[str]:
        return [
            f"The night of {self.dates[night]} could not start: {why}"
            for night in sorted(self.nights)
            if (why := self.review.nights[night].not_started)
        ]

    @cached_property
    def headline(self) -> Badge:
        counts: Counter[str] = Counter()
        for _, point in self.points:
            counts.update({event.news for event in point.events})
        dropped = [
            point for _, point in self.points if point.events and point.events[0].news == "no longer run"
        ]
        told = [f"{counts[news]} {news}" for news in _ORDER if counts[news] and news != "unconfirmed"]
        if failing := sum(bool(unsettled(point.findings)) for point in dropped):
            told[-1] += f" ({failing} {'was' if failing == 1 else 'were'} failing)"
        if self.not_started:
            told.append("a night could not start")
        if any(counts[news] for news in FAILURES):
            return Badge("✗", ", ".join(told), "bad")
        expected = [
            (track, point) for track, point in self.points if not any(point is each for each in dropped)
        ]
        passed = sum(self.standing(point).tone == "good" and not track.silent for track, point in expected)
        if not any(point.run.verdict == "pass" for _, point in expected):
            return Badge("–", ", ".join(["Nothing could be checked", *told]), "doubt")
        if passed < len(expected):
            told.append(f"{len(expected) - passed} of {len(expected)} without a full verdict")
        entries = [entry for night in self.nights for entry in self.review.nights[night].entries]
        if not self.not_started and not all(entry.results.complete for entry in entries):
            told.append("cut short")
        if told and told != [f"{counts['fixed']} fixed"]:
            none = "No new failure" if failing or counts[UNSETTLED] else "No failure"
            return Badge("!", f"{none}, but {', '.join(told)}", "doubt")
        whole = f"All {passed} configurations pass" if passed > 1 else "The configuration passes"
        return Badge("✓", ", ".join([whole, *told]), "good")


def _latest(review: Review) -> HistoryView:
    """Each machine's last night, since machines need not report together."""
    last: dict[str, int] = {}
    for track in review.tracks:
        last[track.machine] = max(last.get(track.machine, 0), track.points[-1].night)
    points = [
        (track, point)
        for track in review.tracks
        if (point := track.points[-1]).night == last[track.machine]
        if track.current or (point.events and point.events[0].news == "no longer run")
    ]
    return HistoryView(review, points, {len(review.nights) - 1, *(point.night for _, point in points)})


def write_history(review: Review, history: Path, machines: Collection[str] = ()) -> None:
    """The summary's table and the JUnit hold the last night, and the latest of each of `machines`."""
    view, last = _latest(review), len(review.nights) - 1
    latest = {
        machine: night
        for machine, night in latest_nights(review, range(last + 1)).items()
        if night == last or machine in machines
    }
    sheet = make_view(latest_results(review, latest))

    def link(night: int) -> str | None:
        page = f"{RUNS}/{review.nights[night].name}/{PAGE}"
        return quote(page) if (history / page).exists() else None

    def page(room: int) -> str:
        from reports.history.trends import trends  # Not at the top: matplotlib takes half a second to import.

        urgent = sorted(
            view.points, key=lambda each: (view.standing(each[1]).tone != "bad", not each[1].events)
        )
        return render(
            "history.html",
            view=view,
            urgent=urgent,
            room=room,
            link=link,
            strip_nights=_STRIP_NIGHTS,
            trends=[(track, point, trends(track, view.dates)) for track, point in urgent[:room]],
        )

    def summary(room: int) -> str:
        return render(
            "history.md", view=view, sheet=sheet, room=room, nights=sorted({last, *latest.values()})
        )

    save_text(within(MOST_BYTES, _MOST_TRENDS, page), history / PAGE)
    save_text(within(MOST_SUMMARY_BYTES, SUMMARY_ROWS, summary), history / SUMMARY)
    save_text(to_junit(sheet), history / JUNIT)
    save_text(to_csv(entry.results for night in review.nights for entry in night.entries), history / TABLE)


def print_night(console: Console, review: Review, latest: Mapping[str, int], page: Path) -> None:
    """`latest` gives the night to show of each machine."""
    nights = sorted(set(latest.values()))
    points = [each for night in nights for each in review.on(night) if latest.get(each[0].machine) == night]
    view = HistoryView(review, points, nights)
    console.print(merged_table(make_view(latest_results(review, latest))), "")
    console.print(*_lines(view), plain(f"Report: {page}"), sep="\n", soft_wrap=True)
    for problem in review.damaged:
        Terminal(stderr=True).print(plain(f"crosscheck: warning: {problem}"), soft_wrap=True)


def _lines(view: HistoryView) -> Iterator[Text]:
    yield plain(f"{view.headline.words}.", STYLES[view.headline.tone])
    yield from (plain(line, "yellow") for line in view.not_started)
    for item in view.news[:_MOST_PRINTED]:
        event = item.event
        since = f"{item.preposition} {view.dates[event.since]}" * (event.since != item.night)
        yield plain(f"{event.news.capitalize()}{since}: ", STYLES[item.standing.tone]) + plain(
            ", ".join(item.labels)
        )
        yield plain(f"  {event.message}")
        if event.news != "no longer run":
            yield plain(f"  Changed that night: {'; '.join(event.changed) or 'nothing that is recorded'}.")
    if len(view.news) > _MOST_PRINTED:
        yield plain(f"{len(view.news) - _MOST_PRINTED} more are in the report.")
    if view.changed and not view.news:
        yield plain(f"Changed since the last night: {'; '.join(view.changed)}.")
    if view.retire_option:
        yield plain(f"If it is gone for good, add this for one night: {view.retire_option}")
    for why in dict.fromkeys(
        point.run.reason for _, point in view.points if point.state == "unchecked" and not point.events
    ):
        yield from [plain(f"Not checked: {why}", "yellow")] * bool(why)
    coverages = (point.run.coverage for _, point in view.points if point.run.verdict == "pass")
    yield from (plain(each, "yellow") for each in dict.fromkeys(coverages) if each)
