"""Places what an engine's guard zones and poison showed among the faults that the replay found."""

from collections.abc import Iterable, Sequence

from harness.backends.base import Breach
from harness.checks.layers.replay import Fault
from harness.numerics.diagnosis import Excess


class Breaches:
    def __init__(self) -> None:
        self._first: dict[tuple[str, str], tuple[Breach, int, int]] = {}

    def add(self, breaches: Iterable[Breach], call: int, start: int) -> None:
        for breach in breaches:
            self._first.setdefault((breach.site, breach.how), (breach, call, start + breach.row))

    def among(self, faults: Iterable[Fault], sites: Sequence[str]) -> list[Fault]:
        """A breach explains whatever else is wrong at its site in that call: poison is NaN, and a write
        past the end of one position's row lands in the next."""
        own = [
            Fault(breach.site, sites.index(breach.site), call, position, Excess("mismatch"), breach)
            for breach, call, position in self._first.values()
        ]
        explained = {(fault.site, fault.call) for fault in own}
        return own + [fault for fault in faults if (fault.site, fault.call) not in explained]
