"""Follows one configuration's errors and speeds over the nights, and says when one has really changed."""

import math
import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence

from harness.core import Environment, Run, Speed, is_virtual, peak
from harness.history import noise
from harness.history.records import Change

Trend = tuple[Change, str, int]
"""What changed, a message, and the night on which it began."""

_IF_IT_LASTS = "It becomes a warning if it lasts."
_UNUSUAL_LOAD = "The load from other programs may explain it, so this night is not judged."
_BUSY = "Its share of the ceiling and the software are the same, so the machine's load is the likely cause."


class Trends:
    """Compares nights with the same hardware and settings. Versions may differ, to show their effect."""

    def __init__(self) -> None:
        self._levels: dict[Hashable, noise.Level] = {}
        self._shares: dict[Hashable, dict[int, float]] = defaultdict(dict)
        """Of the ceiling, by night."""

    def add(
        self, night: int, run: Run, host: Environment, changed: Mapping[int, Sequence[str]]
    ) -> Iterator[Trend]:
        """`changed` says how each night's environment differed from the one before."""
        hardware = (host.chip, host.cpu_count, host.process_arch, run.device_name, run.platform)
        self._night = night
        self._setup = (hardware, frozenset(run.settings.items()), frozenset(host.variables.items()))
        if run.speed and run.speed.valid and not run.simulated and not is_virtual(run, host):
            for part in ("prefill", "decode"):
                yield from self._speed(part, run.speed, changed)
        if run.layers:
            yield from self._error("Own error", noise.OWN_ERROR, run.layers.own_error)
            yield from self._error("Drift", noise.DRIFT, peak(run, run.layers.logit_drift))

    def _shift(
        self, name: Hashable, rule: noise.Rule, *values: float | None, load: float | None = None
    ) -> noise.Shift | None:
        """`values` are the measurement, and then any repeats of it."""
        usable = [value for value in values if value and 0 < value < math.inf]
        if len(usable) < len(values):
            return None
        level = self._levels.setdefault((name, self._setup), noise.Level(rule))
        return level.add(noise.Sample(self._night, usable[0], min(usable), max(usable), load))

    def _error(self, name: str, rule: noise.Rule, value: float | None) -> Iterator[Trend]:
        if (shift := self._shift(name, rule, value)) and shift.now >= shift.before:
            message = f"{name} went from {_figure(shift.before)} to {_figure(shift.now)}. {_noise(shift)}"
            yield _trend("error_grew", message, shift)

    def _speed(self, part: str, speed: Speed, changed: Mapping[int, Sequence[str]]) -> Iterator[Trend]:
        """A busy machine lowers the ceiling too, so the share of that decides.

        Tokens per second are followed as well. They can be steadier than the ceiling, and a slower kernel or
        device can lower both. Their change counts if the share moved too, if it came with new software, or if
        it is too large for a busy machine.
        """
        rate, ceiling = getattr(speed, f"{part}_tok_s"), getattr(speed, f"{part}_ceiling_tok_s")
        rates, rule, name = [rate, *(getattr(speed, f"{part}_range") or ())], noise.SPEED, (part, speed.full)
        if rate and speed.full:
            rates, rule = [max(rates)], noise.BEST_SPEED
        absolute, share = self._shift(name, rule, *rates, load=speed.other_load), None
        shares = self._shares[name, self._setup]
        if rate and ceiling:
            shares[self._night] = rates[0] / ceiling
            share = self._shift((*name, "share"), rule, *(x / ceiling for x in rates), load=speed.other_load)
        subject = f"{part.capitalize()}{' at its best' if speed.full else ''}"
        # The share is reported rather than the rate, unless only the rate's change has lasted.
        if absolute and (not share or (absolute.confirmed and not share.confirmed)):
            change = f"went from {_figure(absolute.before)} to {_figure(absolute.now)} tokens/s"
            message = f"{subject} {change}. {_noise(absolute)}"
            if (
                not ceiling
                or changed[absolute.since]
                or _is_beyond_load(absolute)
                or _moved_too(shares, absolute)
            ):
                yield _speed_trend(message, absolute)
                if absolute.confirmed:  # So that the share does not report it again.
                    self._levels.pop(((*name, "share"), self._setup), None)
                return
            if not share:
                yield "unconfirmed", f"{message} {_BUSY}", absolute.since
        if share:
            before, now = (f"{_figure(100 * value)}%" for value in (share.before, share.now))
            change = f"went from {before} to {now} of the device's ceiling, at {_figure(rates[0])} tokens/s"
            yield _speed_trend(f"{subject} {change}. {_noise(share)}", share)
            if share.confirmed and not (absolute and absolute.confirmed):
                self._levels.pop((name, self._setup), None)


def _is_beyond_load(shift: noise.Shift) -> bool:
    return max(shift.now / shift.before, shift.before / shift.now) >= noise.BEYOND_LOAD


def _moved_too(shares: Mapping[int, float], shift: noise.Shift) -> bool:
    """Whether the share of the ceiling changed in the same direction, by more than clocks explain."""
    before = [share for night, share in shares.items() if night < shift.since][-shift.nights :]
    since = [share for night, share in shares.items() if night >= shift.since]
    if not before or not since:
        return True
    factor = statistics.median(since) / statistics.median(before)
    return (factor if shift.now > shift.before else 1 / factor) >= noise.SPEED.least_factor


def _speed_trend(message: str, shift: noise.Shift) -> Trend:
    if shift.confirmed and shift.now >= shift.before:
        message += " The outputs were correct, but check that no work is being skipped."
    return _trend("faster" if shift.now >= shift.before else "slower", message, shift)


def _trend(kind: Change, message: str, shift: noise.Shift) -> Trend:
    if shift.confirmed:
        return kind, message, shift.since
    return "unconfirmed", f"{message} {_UNUSUAL_LOAD if shift.unusual_load else _IF_IT_LASTS}", shift.since


def _noise(shift: noise.Shift) -> str:
    return f"The noise over {shift.nights} comparable nights explains a factor of {shift.noise:.2f} at most."


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
