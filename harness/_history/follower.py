"""Follows one configuration from night to night, and says what is new."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from harness._history import noise
from harness._history.results import FAILURES, WARNINGS, Event, News, Point, State, worst
from harness._results import Environment, Finding, Run

_FAILED = ("fail", "crash", "timeout")
_COUNTERS = ("graph_calls_judged",)
"""Among a run's flags, but no setting."""
_SPEEDS = ("Prefill", "Decode")
_RULES = {**dict.fromkeys(_SPEEDS, noise.SPEED), "Own error": noise.OWN_ERROR, "Drift": noise.DRIFT}
_MOST_NAMED = 8


def work_of(run: Run) -> Hashable:
    """What was asked of the device. A pass on other work says nothing of an earlier failure.

    A planted fault is left out, as it stands for a change in the backend.
    """
    model = run.model and (run.model.name, run.model.fingerprint)
    asked = (run.prompt, run.prompt_tokens, run.tokens, run.seed, tuple(sorted(run.checks)))
    return model, run.dtype, run.mode, run.strategy, run.truth, asked


def _settings(run: Run) -> dict[str, object]:
    return {name: value for name, value in run.flags.items() if name not in _COUNTERS}


def _facts(run: Run, about: Environment) -> dict[str, object]:
    """A run that never started knows nothing of its device, which is not a change in it."""
    device = {"device": run.device_name, "driver": run.driver, "platform": run.platform}
    return {
        **({"pyopencl": about.pyopencl} if run.engine == "opencl" else {"torch": about.torch}),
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
        **_settings(run),
    }


def _samples(night: int, run: Run) -> Iterator[tuple[str, noise.Sample]]:
    figures: dict[str, tuple[float | None, Sequence[float] | None]] = {}
    if run.speed and run.speed.valid and not run.simulated:
        figures["Prefill"] = (run.speed.prefill_tok_s, run.speed.prefill_range)
        figures["Decode"] = (run.speed.decode_tok_s, run.speed.decode_range)
    if run.layers:
        figures["Own error"] = (run.layers.own_error, None)
        figures["Drift"] = (worst(run.layers.logit_drift), None)
    for name, (value, repeats) in figures.items():
        if value and all(0 < each < math.inf for each in (value, *(repeats or ()))):
            yield name, noise.Sample(night, value, min(repeats or [value]), max(repeats or [value]))


def _right(run: Run) -> set[str]:
    checks = {f"the {name} check" for name, status in run.checks.items() if status == "pass"}
    return checks | {f"{each.op} in {each.dtype}" for each in run.ops if each.status == "right"}


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


class Follower:
    def __init__(self) -> None:
        self.points: list[Point] = []
        self.current = True
        self.retired = False
        self.discovered = False
        self.last_present: Run | None = None
        self._passed: Run | None = None
        self._failing_since: int | None = None
        self._failed_checks: set[str] = set()
        self._gpu: str | None = None
        self._facts: dict[str, object] = {}
        self._changed: dict[int, tuple[str, ...]] = {}
        self._levels: dict[Hashable, noise.Level] = {}

    def observe(self, night: int, run: Run, about: Environment, place: tuple[int, int] | None) -> None:
        facts = _facts(run, about)
        self._changed[night] = tuple(
            f"{name} {_word(self._facts[name])} → {_word(value)}"
            for name, value in facts.items()
            if self._facts.get(name, value) != value
        )
        self._facts |= facts
        state, message = self._judge(run)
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
            if each.news in WARNINGS or (each.news in FAILURES and run.verdict not in _FAILED)
        )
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
        )
        if gone:
            self.observe(night, run, about, None)
        else:
            self.points.append(Point(night, "unchecked", run, about, None))

    def drop(self, night: int, about: Environment) -> None:
        """It was left out on purpose. If it was failing, that must not look like a fix."""
        failing = " It was failing, and is not known to be fixed." * (self._failing_since is not None)
        self.miss(night, about, f"It was left out of the matrix.{failing}", gone=False)
        event = Event("no longer run", self.points[-1].run.reason or "", night, ())
        self.points[-1] = replace(self.points[-1], events=(event,))
        self.current = False

    def retire(self) -> None:
        self.current, self.retired = False, True
        self.last_present = self._passed = self._failing_since = self._gpu = None

    def _judge(self, run: Run) -> tuple[State, str]:
        if run.verdict == "unavailable" and self.last_present:
            return "gone", f"{run.device} was there before, and is gone. {run.reason or ''}".strip()
        # OpenCL numbers the devices that it finds, so a CPU takes the name of a GPU that is gone.
        if self._gpu and run.device_type not in (None, "GPU"):
            return "gone", f"The GPU {self._gpu} is gone: {run.device} is now {run.device_name}."
        if run.verdict in _FAILED:
            return "fail", run.findings[0].message if run.findings else run.reason or run.verdict
        if run.verdict == "unsupported" and self._passed:
            return "fail", f"It passed before, and is now unsupported. {run.reason or ''}".strip()
        # A check that failed and now reaches no verdict is not fixed.
        settled = all(run.checks.get(name) == "pass" for name in self._failed_checks)
        return "pass" if run.verdict == "pass" and settled else "unchecked", ""

    def _verdict_news(self, night: int, run: Run, state: State, message: str) -> Iterator[Event]:
        since = self._failing_since
        if state in ("fail", "gone"):
            newly_gone = state == "gone" and self.points[-1].state != "gone"
            self._failing_since = start = night if since is None else since
            self._failed_checks |= {name for name, status in run.checks.items() if status == "fail"}
            if newly_gone:
                yield Event("gone", message, night, self._changed[night])
            else:
                news: News = "newly failing" if since is None else "still failing"
                yield Event(news, message, start, self._changed[start])
        elif state == "pass" and since is not None:
            failed = sum(each.night >= since and each.state in ("fail", "gone") for each in self.points)
            self._failing_since, self._failed_checks = None, set()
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
        likeness = (hardware, frozenset(_settings(run).items()), frozenset(about.variables.items()))
        for name, sample in _samples(night, run):
            shift = self._levels.setdefault((name, likeness), noise.Level(_RULES[name])).add(sample)
            if not shift or (name not in _SPEEDS and shift.now < shift.before):
                continue
            news: News = (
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
