"""Follows one configuration from night to night, and records what changed."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import get_args

from harness.backends import backend_named
from harness.core import FAILING, Environment, Finding, Run, counted, first_few
from harness.history.failure import OpenFailure
from harness.history.identity import WORK_FIELDS, RunAndEnvironment
from harness.history.records import Caution, Change, Event, Failure, Night, NightStatus, Point
from harness.history.trends import Trends

_MOST_NAMED = 8
_OP_STATES = {"right": "correct", "fallback": "on the CPU", "unsupported": "unsupported", "wrong": "wrong"}
_NOT_CONFIRMED = "This was failing, and is not known to be fixed."


def _facts(run: Run, host: Environment) -> dict[str, object]:
    """Leaves out what a run that never started could not record, so that it does not count as a change."""
    device = {"device": run.device_name, "driver": run.driver, "platform": run.platform}
    library = backend_named(run.engine).library or "torch"
    return {
        library: host.versions.get(library),
        **host.libraries,
        **{name: value for name, value in device.items() if value},
        "OS": host.os,
        "processor": host.chip,
        "cores": host.cpu_count,
        "process": host.process_arch,
        "Python": host.python,
        "NumPy": host.numpy,
        "Crosscheck": host.crosscheck,
        "variables": " ".join(map("=".join, sorted(host.variables.items()))) or None,
        **({} if run.verdict == "unavailable" else {"planted fault": run.fault}),
        **run.settings,
    }


def _passes(run: Run) -> set[str]:
    checks = {f"the {name} check" for name, status in run.checks.items() if status == "pass"}
    return checks | {f"{result.op} in {result.dtype}" for result in run.ops if result.status == "right"}


def _op_states(run: Run) -> dict[str, str]:
    """Of each op that ran, in words. Under `watch` an op has several results, and the worst counts."""
    states = {}
    for status, words in _OP_STATES.items():
        for result in (result for result in run.ops if result.status == status):
            states[f"{result.op} in {result.dtype}"] = "a known bug" if result.known_bug else words
    return states


def _findings(events: Sequence[Event], run: Run) -> Iterator[Finding]:
    for event in events:
        if event.kind == "fix_not_confirmed":
            yield Finding("regression", "warning", event.message, code="fix_not_confirmed")
        elif event.kind in get_args(Caution):
            yield Finding("regression", "warning", event.message)
        elif event.kind in get_args(Failure) and run.verdict not in FAILING:  # A failed run has its own.
            yield Finding("regression", "error", event.message)


class Tracker:
    def __init__(self, nights: Sequence[Night], latest: RunAndEnvironment) -> None:
        self.latest = latest
        """Its latest real run, with the last sampling and settings that were recorded."""
        self._nights = nights
        self.points: list[Point] = []
        self.current = True
        self.retired = False
        self.discovered = False
        self.last_present: Run | None = None
        self._last_pass: Point | None = None
        self._failure: OpenFailure | None = None
        self._gone_since: int | None = None
        self._gpu: str | None = None
        self._facts: dict[str, object] = {}
        self._facts_when_present: dict[str, object] = {}
        self._changed: dict[int, tuple[str, ...]] = {}
        self._trends = Trends()

    def observe(self, night: int, run: Run, host: Environment, place: tuple[int, int] | None) -> None:
        state, message = self._status(run)
        facts = _facts(run, host)
        # What changed while a device was gone shows its effect only once it is back.
        before = self._facts if state == "gone" else self._facts | self._facts_when_present
        self._changed[night] = tuple(
            f"{name} {_text(before[name])} → {_text(value)}"
            for name, value in facts.items()
            if before.get(name, value) != value
        )
        self._facts |= facts
        if state != "gone":
            self._facts_when_present |= facts
        if place:
            last = self.latest[0]
            self.latest = (
                replace(run, sampling=run.sampling or last.sampling, settings=run.settings or last.settings),
                host,
            )
        events = tuple(self._verdict_events(night, run, state, message))
        if state == "pass":
            events += (*self._lost_passes(night, run), *self._shifts(night, run, host))
        if not any(event.kind == "fixed" for event in events):
            events += tuple(self._changed_ops(night, run, state))
        findings = tuple(_findings(events, run))
        self.points.append(Point(night, state, run, host, place, self._changed[night], events, findings))
        if state == "pass":
            self._last_pass = self.points[-1]
        if run.verdict != "unavailable" and state != "gone":
            self.last_present = run
        if run.device_type == "GPU":
            self._gpu = run.device_name
        self.current, self.retired = True, False

    def miss(self, night: int, host: Environment, reason: str, gone: bool) -> None:
        """Records a night with no run: its device is `gone`, or else the run was not started."""
        last = self.points[-1].run
        kept = ("model", "strategy", "seed", "prompt_tokens", "tokens", *WORK_FIELDS)
        run = Run(last.engine, last.device, last.dtype, last.mode, "unavailable", reason=reason)
        run = replace(run, **{name: getattr(last, name) for name in kept})
        run = replace(run, checks=dict.fromkeys(last.checks, "unchecked"))
        if gone:
            return self.observe(night, run, host, None)
        since, message = self._failing_since(), f"{_NOT_CONFIRMED} {reason}"
        events = () if since is None else (self._event("fix_not_confirmed", message, since),)
        findings = tuple(_findings(events, run))
        self.points.append(Point(night, "unchecked", run, host, None, (), events, findings))

    def drop(self, night: int, host: Environment) -> None:
        """Records that it was left out on purpose. If it was failing, that must not look like a fix."""
        self.miss(night, host, "It was left out of the matrix.", gone=False)
        point = self.points[-1]
        message = point.findings[0].message if point.findings else point.run.reason or ""
        self.points[-1] = replace(point, events=(Event("dropped", message, night, ()),))
        self.current = False

    def retire(self) -> None:
        self.current, self.retired = False, True
        self.last_present = self._last_pass = self._failure = self._gone_since = self._gpu = None

    def _failing_since(self) -> int | None:
        return self._failure.since if self._failure else self._gone_since

    def _event(self, kind: Change, message: str, since: int) -> Event:
        return Event(kind, message, since, self._changed[since])

    def _status(self, run: Run) -> tuple[NightStatus, str]:
        if run.verdict == "unavailable" and self.last_present:
            return "gone", f"{run.device} was available before, and is gone. {run.reason or ''}".strip()
        # OpenCL numbers the devices that it finds, so a CPU can get the name of a GPU that is gone.
        if self._gpu and run.device_type not in (None, "GPU"):
            return "gone", f"The GPU {self._gpu} is gone: {run.device} is now {run.device_name}."
        if run.verdict in FAILING:
            return "fail", run.findings[0].message if run.findings else run.reason or run.verdict
        if run.verdict == "unsupported" and self._last_pass:
            return "fail", f"This passed before, and is now unsupported. {run.reason or ''}".strip()
        if self._failure and (reason := self._failure.why_not_fixed(run)):
            return "unchecked", f"{_NOT_CONFIRMED} {reason}"
        return "pass" if run.verdict == "pass" else "unchecked", ""

    def _verdict_events(self, night: int, run: Run, state: NightStatus, message: str) -> Iterator[Event]:
        since = self._failing_since()
        if state == "gone":
            if self._gone_since is None or since is None:
                self._gone_since = night
                yield self._event("gone", message, night)
            else:
                yield self._event("still_failing", message, since)
            return
        self._gone_since = None
        if state == "fail":
            kind: Change = "still_failing" if self._failure else "newly_failing"
            self._failure = self._failure or OpenFailure(night)
            self._failure.add(run)
            yield self._event(kind, message, self._failure.since)
        elif state == "unchecked" and self._failure:
            yield self._event("fix_not_confirmed", message, self._failure.since)
        elif state == "pass" and since is not None:
            failed = sum(point.night >= since and point.state in ("fail", "gone") for point in self.points)
            self._failure = None
            yield self._event("fixed", f"This passes again after {counted(failed, 'failed night')}.", night)

    def _lost_passes(self, night: int, run: Run) -> Iterator[Event]:
        """A run can pass with a known bug or a missing op that it did not have before."""
        if self._last_pass and (lost := sorted(_passes(self._last_pass.run) - _passes(run))):
            date, names = self._nights[self._last_pass.night].started[:10], first_few(lost, _MOST_NAMED)
            message = f"Passed on {date}: {names}. Not checked, unsupported or a known bug in this run."
            yield self._event("fewer_passes", message, night)

    def _changed_ops(self, night: int, run: Run, state: NightStatus) -> Iterator[Event]:
        """A run's verdict stays the same when one more op breaks, or when a known bug is fixed."""
        earlier = next((point.run for point in reversed(self.points) if point.run.ops), None)
        before, changed = _op_states(earlier) if earlier else {}, defaultdict(list)
        for name, now in _op_states(run).items():
            # A pass that is lost has an event of its own.
            if before.get(name, now) != now and (state, before[name]) != ("pass", "correct"):
                changed[now].append(name)
        if changed:
            parts = (f"Now {now}: {first_few(names, _MOST_NAMED)}." for now, names in changed.items())
            yield self._event("ops_changed", " ".join(parts), night)

    def _shifts(self, night: int, run: Run, host: Environment) -> Iterator[Event]:
        for kind, message, since in self._trends.add(night, run, host, self._changed):
            yield self._event(kind, message, since)


def _text(value: object) -> str:
    return "none" if value is None else str(value)
