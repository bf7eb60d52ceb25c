"""Separates a real change in a measurement from noise. It works on logarithms, since changes are factors."""

import math
import statistics
from dataclasses import dataclass, replace

BASELINE_NIGHTS = 20
"""The baseline is the first nights at a level, not the latest. A moving one would hide a slow change."""

SIGMAS = 4.0
FEW_NIGHTS = 15.0
"""The limit is `SIGMAS + FEW_NIGHTS / n` spreads, since a spread from few nights may be far too small. That
is 7 at five nights, near Student's t for one alarm in 500."""

SEEN_BEFORE = 3
"""A shared machine has two speeds, busy and idle, and a median's spread ignores the rarer one. So a value
that has appeared briefly before must last this many times as long."""

_MAD_TO_SIGMA = 1.4826
_RANGE_TO_SIGMA = 1.69
"""These convert the median deviation, and the range of three repeats, to sigma for normal noise."""


@dataclass(frozen=True)
class Rule:
    least_nights: int
    least_factor: float
    """No smaller change is flagged, however steady the baseline was."""
    sudden_factor: float
    """A change this large is flagged on its first night."""
    nights_to_confirm: int
    sigmas: float = SIGMAS
    alike_within: float | None = None
    """A value within this factor of an earlier one has appeared before. The default is `least_factor`."""
    stray_nights: int = 0
    """This many of the most extreme nights on each side do not count as an appearance."""


SPEED = Rule(least_nights=5, least_factor=1.2, sudden_factor=4.0, nights_to_confirm=3)
"""Clocks and temperature move a speed by a tenth or more. Another job on the machine can halve it for a
whole night, which a baseline of idle nights cannot show. So a smaller change must last to be flagged."""

BEST_SPEED = replace(SPEED, sigmas=2.5, alike_within=1.1, stray_nights=1)
"""For the best of many single calls, which other jobs seldom slow. All three nights must be beyond the limit,
so each needs fewer spreads."""

BEYOND_LOAD = 4.0
"""Load does not slow both a model and its ceiling by this factor."""

LOAD_MARGIN = 0.5
"""In cores. A small model's threads wait for each other at every op, so one core that is taken can slow it
tenfold, and leave the ceiling as it was. Load this far beyond the baseline's can explain any change."""

OWN_ERROR = Rule(least_nights=3, least_factor=1.5, sudden_factor=1.5, nights_to_confirm=1)
DRIFT = Rule(least_nights=3, least_factor=2.0, sudden_factor=2.0, nights_to_confirm=1)
"""Load does not change an error, and the same kernels repeat it exactly. Summing in another order rounds
differently, which moves the worst own error by tens of percent, and drift by more."""


@dataclass(frozen=True)
class Sample:
    night: int
    value: float
    low: float
    high: float
    """The extremes of that night's repeats."""
    load: float | None = None


@dataclass(frozen=True)
class Shift:
    before: float
    now: float
    noise: float
    """The largest factor that noise explains."""
    nights: int
    """The size of the baseline."""
    since: int
    confirmed: bool
    unusual_load: bool = False


class Level:
    """One measurement of one configuration on one piece of hardware."""

    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._baseline: list[Sample] = []
        self._beyond: list[Sample] = []
        self._outliers: list[Sample] = []
        """Nights beyond the band that did not last."""
        self._unusual: list[Sample] = []
        """The latest nights, if their load explains why they were beyond it."""

    def add(self, sample: Sample) -> Shift | None:
        """A confirmed shift starts a new baseline, so it is reported once."""
        rule, baseline = self._rule, self._baseline
        if len(baseline) < rule.least_nights:
            baseline.append(sample)
            return None
        centre, allowed = self._band()
        # Even the repeat nearest to the baseline must be beyond it.
        factor = max(sample.low / centre, centre / sample.high)
        if factor <= allowed:
            # Nights beyond the band that did not last were noise too.
            baseline += [*self._beyond, sample][: max(0, BASELINE_NIGHTS - len(baseline))]
            self._outliers += self._beyond
            self._beyond, self._unusual = [], []
            return None
        if self._load_explains(sample, centre):
            self._unusual.append(sample)
            if len(self._unusual) >= rule.least_nights:  # The new load has lasted.
                self._baseline, self._beyond, self._outliers, self._unusual = self._unusual, [], [], []
            return Shift(centre, sample.value, allowed, len(baseline), sample.night, False, unusual_load=True)
        same_side = [old for old in self._beyond if (old.value > centre) == (sample.value > centre)]
        self._beyond = beyond = [*same_side, sample]
        earlier = sorted(old.value for old in {*baseline, *self._outliers})
        alike = rule.alike_within or rule.least_factor
        if earlier[rule.stray_nights] / alike <= sample.value <= earlier[-1 - rule.stray_nights] * alike:
            confirmed = len(beyond) >= SEEN_BEFORE * rule.nights_to_confirm
        else:
            confirmed = factor >= rule.sudden_factor or len(beyond) >= rule.nights_to_confirm
        if confirmed:
            self._baseline, self._beyond, self._outliers = beyond, [], []
        return Shift(centre, sample.value, allowed, len(baseline), beyond[0].night, confirmed)

    def _load_explains(self, speed: Sample, centre: float) -> bool:
        loads = [old.load for old in self._baseline if old.load is not None]
        if not loads or speed.load is None:
            return False
        if speed.value < centre:
            return speed.load > max(loads) + LOAD_MARGIN
        return speed.load < min(loads) - LOAD_MARGIN

    def _band(self) -> tuple[float, float]:
        logs = [math.log(sample.value) for sample in self._baseline]
        centre = statistics.median(logs)
        between = _MAD_TO_SIGMA * statistics.median(abs(log - centre) for log in logs)
        ranges = (math.log(sample.high) - math.log(sample.low) for sample in self._baseline)
        within = statistics.median(ranges) / _RANGE_TO_SIGMA
        width = (self._rule.sigmas + FEW_NIGHTS / len(logs)) * max(between, within)
        return math.exp(centre), max(self._rule.least_factor, math.exp(min(width, math.log(1e100))))
