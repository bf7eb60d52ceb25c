"""Results for the tests of reports and histories, made by editing a stored real run."""

import dataclasses
from dataclasses import replace
from datetime import datetime, timedelta, timezone
from html.parser import HTMLParser

from helpers import SAMPLES

from harness import load_results
from harness.core.results import Device, Quantisation
from harness.core.storage import save_results
from harness.history.changes import review
from harness.history.store import make_entry, make_night

SAMPLE = load_results(SAMPLES / "results-v1.json")
PASSED = SAMPLE.runs[0]
FAILED = replace(
    PASSED,
    verdict="fail",
    findings=SAMPLE.runs[1].findings,
    checks=PASSED.checks | {"layers": "fail"},
    speed=replace(PASSED.speed, valid=False, invalid_because="the timed run's outputs were wrong"),
)
CRASHED = replace(
    PASSED,
    verdict="crash",
    findings=SAMPLE.runs[2].findings,
    layers=None,
    speed=None,
    generations=(),
    settings={},
)
ABSENT = replace(
    CRASHED,
    verdict="unavailable",
    findings=(),
    checks=dict.fromkeys(PASSED.checks, "unchecked"),
    device_name=None,
    reason="There is no such device.",
)
LOGITS_ONLY = replace(
    PASSED,
    model=replace(PASSED.model, preset=True),
    engine="rwkv",
    strategy="cpu fp16i8",
    coverage="Only logits were recorded, so an error under 3% would pass.",
    notes=("It rescales every 6 layers.",),
    quantisation=Quantisation(0.02, 0.001, 0.96),
    layers=replace(PASSED.layers, steps_judged=0, own_error=None, own_error_site=None, layers=(), sites=()),
)


def bare(run):
    """Without what is drawn, for the tests that are not about figures."""
    return replace(run, layers=None, speed=None)


def results(*runs, day=0, absent=(), complete=True, **environment):
    """Day 0 is 2026-03-01."""
    started = (datetime(2026, 3, 1, 2, tzinfo=timezone.utc) + timedelta(days=day)).isoformat()
    return replace(
        SAMPLE,
        environment=replace(SAMPLE.environment, **{"started": started} | environment),
        runs=runs,
        complete=complete,
        absent_devices=tuple(Device(name, False, reason="It was not found.") for name in absent),
    )


def stored(folder, contents):
    folder.mkdir(parents=True)
    save_results(contents, folder)
    return folder


def reviewed(*nights, retire=None):
    """A night is one machine's results, or a list of them. `retire` gives names by night."""
    groups = [night if isinstance(night, list) else [night] for night in nights]
    entries = [[make_entry(sent, bool(sent.absent_devices)) for sent in group] for group in groups]
    return review([make_night(night, (retire or {}).get(index, ())) for index, night in enumerate(entries)])


def changes(history):
    """The kinds of event on each night that has any."""
    by_night = {
        night: sorted(event.kind for _, point in history.on(night) for event in point.events)
        for night in range(len(history.nights))
    }
    return {night: kinds for night, kinds in by_night.items() if kinds}


def everywhere(value, change):
    """Applies `change` to every number and text in a result."""
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if field.init]
        return replace(value, **{name: everywhere(getattr(value, name), change) for name in names})
    if isinstance(value, tuple):
        return tuple(everywhere(item, change) for item in value)
    if isinstance(value, dict):
        return {everywhere(key, change): everywhere(item, change) for key, item in value.items()}
    return change(value)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self._parts, self._hidden = [], [], False
        self.feed(html)
        self.text = " ".join("".join(self._parts).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        self._hidden = tag == "style"

    def handle_data(self, data):
        if not self._hidden:
            self._parts.append(data)


def page(folder):
    return Page((folder / "index.html").read_text(encoding="utf-8"))
