"""Follows one configuration from night to night, and says what is new."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from harness.backends import backend_named
from harness.core import FAILING, Environment, Finding, Run, is_virtual, peak
from harness.history import noise
from harness.history.failure import OpenFailure
from harness.history.identity import WORK_FIELDS, RunAndEnvironment
from harness.history.records import FAILURES, UNSETTLED, WARNINGS, Change, Event, NightStatus, Point

_SPEEDS = ("Prefill", "Decode")
_RULES = {**dict.fromkeys(_SPEEDS, noise.SPEED), "Own error": noise.OWN_ERROR, "Drift": noise.DRIFT}
_MOST_NAMED = 8


def _facts(run: Run, about: Environment) -> dict[str, object]:
    """A run that never started knows nothing of its device, which is not a change in it."""
    device = {"device": run.device_name, "driver": run.driver, "platform": run.platform}
    library = backend_named(run.engine).library or "torch"
    return {
        library: about.versions.get(library),
        **about.libraries,
        **{name: value for name, value in device.items() if value},
        "OS": about.os,
        "processor": about.chip,
        "cores": about.cpu_count,
        "process": about.process_arch,
        "Python": about.python,
        "NumPy": about.numpy,
        "Crosscheck": about.crosscheck,
        "variables": " ".join(f"{name}={value}" for name, value in sorted(about.variables.items())) or None,
        **({} if run.verdict == "unavailable" else {"planted fault": run.fault}),
        **run.settings,
    }


def _samples(night: int, run: Run, about: Environment) -> Iterator[tuple[str, noise.Sample]]:
    figures: dict[str, tuple[float | None, Sequence[float] | None]] = {}
    if run.speed and run.speed.valid and not run.simulated and not is_virtual(run, about):
        figures["Prefill"] = (run.speed.prefill_tok_s, run.speed.prefill_range)
        figures["Decode"] = (run.speed.decode_tok_s, run.speed.decode_range)
    if run.layers:
        figures["Own error"] = (run.layers.own_error, None)
        figures["Drift"] = (peak(run, run.layers.logit_drift), None)
    for name, (value, repeats) in figures.items():
        if value and all(0 < each < math.inf for each in (value, *(repeats or ()))):
            yield name, noise.Sample(night, value, min(repeats or [value]), max(repeats or [value]))


def _right(run: Run) -> set[str]:
    checks = {f"the {name} check" for name, status in run.checks.items() if status == "pass"}
    return checks | {f"{each.op} in {each.dtype}" for each in run.ops if each.status == "right"}


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _unsettled(message: str) -> Finding:
    return Finding("regression", "warning", message, code="fix_not_confirmed")


class Tracker:
    def __init__(self, run: Run, about: Environment) -> None:
        self.last_seen: RunAndEnvironment = (run, about)
        """Its latest run of its own, with the sampling that it is known by."""
        self.points: list[Point] = []
        self.current = True
        self.retired = False
        self.discovered = False
        self.last_present: Run | None = None
        self._passed: Run | None = None
        self._failure: OpenFailure | None = None
        self._gone_since: int | None = None
        self._gpu: str | None = None
        self._facts: dict[str, object] = {}
        self._facts_when_present: dict[str, object] = {}
        self._changed: dict[int, tuple[str, ...]] = {}
        self._levels: dict[Hashable, noise.Level] = {}

    def observe(self, night: int, run: Run, about: Environment, place: tuple[int, int] | None) -> None:
        state, message = self._judge(run)
        facts = _facts(run, about)
        # What changed while a device was gone shows its effect only once it is back.
        before = self._facts if state == "gone" else self._facts | self._facts_when_present
        self._changed[night] = tuple(
            f"{name} {_word(before[name])} → {_word(value)}"
            for name, value in facts.items()
            if before.get(name, value) != value
        )
        self._facts |= facts
        if state != "gone":
            self._facts_when_present |= facts
        if place:
            self.last_seen = (replace(run, sampling=run.sampling or self.last_seen[0].sampling), about)
        events = list(self._verdict_news(night, run, state, message))
        if state == "pass":
            events += self._lost(night, run)
            events += self._shifts(night, run, about)
            self._passed = run
        if run.verdict != "unavailable" and state != "gone":
            self.last_present = run
        if run.device_type == "GPU":
            self._gpu = run.device_name
        self.current, self.retired = True, False
        findings = tuple(
            Finding("regression", "error" if each.news in FAILURES else "warning", each.message)
            for each in events
            # A run that failed by itself has its own findings.
            if each.news in WARNINGS or (each.news in FAILURES and run.verdict not in FAILING)
        ) + tuple(_unsettled(each.message) for each in events if each.news == UNSETTLED)
        self.points.append(
            Point(night, state, run, about, place, self._changed[night], tuple(events), findings)
        )

    def miss(self, night: int, about: Environment, reason: str, gone: bool) -> None:
        """It had no run tonight: its device is `gone`, or else the night was cut short."""
        last = self.points[-1].run
        run = replace(
            Run(last.engine, last.device, last.dtype, last.mode, "unavailable", model=last.model),
            reason=reason,
            checks=dict.fromkeys(last.checks, "unchecked"),
            strategy=last.strategy,
            seed=last.seed,
            prompt_tokens=last.prompt_tokens,
            tokens=last.tokens,
            **{name: getattr(last, name) for name in WORK_FIELDS},
        )
        if gone:
            self.observe(night, run, about, None)
        elif (since := self._troubled_since()) is None:
            self.points.append(Point(night, "unchecked", run, about, None))
        else:
            event = Event(
                UNSETTLED, f"It was failing, and is {UNSETTLED}. {reason}", since, self._changed[since]
            )
            self.points.append(
                Point(night, "unchecked", run, about, None, (), (event,), (_unsettled(event.message),))
            )

    def drop(self, night: int, about: Environment) -> None:
        """It was left out on purpose. If it was failing, that must not look like a fix."""
        self.miss(night, about, "It was left out of the matrix.", gone=False)
        point = self.points[-1]
        message = point.findings[0].message if point.findings else point.run.reason or ""
        self.points[-1] = replace(point, events=(Event("no longer run", message, night, ()),))
        self.current = False

    def retire(self) -> None:
        self.current, self.retired = False, True
        self.last_present = self._passed = self._failure = self._gone_since = self._gpu = None

    def _troubled_since(self) -> int | None:
        return self._failure.since if self._failure else self._gone_since

    def _judge(self, run: Run) -> tuple[NightStatus, str]:
        if run.verdict == "unavailable" and self.last_present:
            return "gone", f"{run.device} was there before, and is gone. {run.reason or ''}".strip()
        # OpenCL numbers the devices that it finds, so a CPU takes the name of a GPU that is gone.
        if self._gpu and run.device_type not in (None, "GPU"):
            return "gone", f"The GPU {self._gpu} is gone: {run.device} is now {run.device_name}."
        if run.verdict in FAILING:
            return "fail", run.findings[0].message if run.findings else run.reason or run.verdict
        if run.verdict == "unsupported" and self._passed:
            return "fail", f"It passed before, and is now unsupported. {run.reason or ''}".strip()
        if self._failure and (doubt := self._failure.doubt(run)):
            return "unchecked", f"It was failing, and is {UNSETTLED}. {doubt}"
        return "pass" if run.verdict == "pass" else "unchecked", ""

    def _verdict_news(self, night: int, run: Run, state: NightStatus, message: str) -> Iterator[Event]:
        since = self._troubled_since()
        if state == "gone":
            if self._gone_since is None or since is None:
                self._gone_since = night
                yield Event("gone", message, night, self._changed[night])
            else:
                yield Event("still failing", message, since, self._changed[since])
            return
        self._gone_since = None
        if state == "fail":
            news: Change = "still failing" if self._failure else "newly failing"
            self._failure = failure = self._failure or OpenFailure(night)
            failure.add(run)
            yield Event(news, message, failure.since, self._changed[failure.since])
        elif state == "unchecked" and self._failure:
            yield Event(UNSETTLED, message, self._failure.since, self._changed[self._failure.since])
        elif state == "pass" and since is not None:
            failed = sum(each.night >= since and each.state in ("fail", "gone") for each in self.points)
            self._failure = None
            message = f"It passes again, after failing on {failed} night{'s' * (failed != 1)}."
            yield Event("fixed", message, night, self._changed[night])

    def _lost(self, night: int, run: Run) -> Iterator[Event]:
        """A run can pass with a known bug or a missing op that it did not have before."""
        if self._passed and (lost := sorted(_right(self._passed) - _right(run))):
            more = f", and {len(lost) - _MOST_NAMED} more" * (len(lost) > _MOST_NAMED)
            message = (
                f"Right at the last pass, and not shown right now: {', '.join(lost[:_MOST_NAMED])}{more}."
            )
            yield Event("fewer right", message, night, self._changed[night])

    def _shifts(self, night: int, run: Run, about: Environment) -> Iterator[Event]:
        """Versions are left out of the likeness: their effect is what a nightly is for."""
        hardware = (about.chip, about.cpu_count, about.process_arch, run.device_name, run.platform)
        likeness = (hardware, frozenset(run.settings.items()), frozenset(about.variables.items()))
        for name, sample in _samples(night, run, about):
            shift = self._levels.setdefault((name, likeness), noise.Level(_RULES[name])).add(sample)
            if not shift or (name not in _SPEEDS and shift.now < shift.before):
                continue
            news: Change = (
                "slower" if shift.now < shift.before else "faster" if name in _SPEEDS else "error grew"
            )
            message = (
                f"{name} went from {_figure(shift.before)} to {_figure(shift.now)}"
                f"{' tokens/s' * (name in _SPEEDS)}. The noise over {shift.nights} comparable nights "
                f"explains a factor of {shift.noise:.2f} at most."
            )
            if not shift.confirmed:
                news, message = "unconfirmed", f"{message} It is flagged only if it lasts."
            elif news == "faster":
                message += " Its outputs were right; check that no work is being skipped."
            yield Event(news, message, shift.since, self._changed[shift.since])


def _word(value: object) -> str:
    return "none" if value is None else str(value)
