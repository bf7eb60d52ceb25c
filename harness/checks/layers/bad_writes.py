"""Places what an engine's guard zones and poison showed among the faults that the replay found."""

from collections.abc import Iterable, Sequence

from harness.backends import BadWrite
from harness.checks.layers.replay import SiteError
from harness.numerics import OutOfTolerance


class BadWrites:
    def __init__(self) -> None:
        self._first: dict[tuple[str, str], tuple[BadWrite, int, int]] = {}

    def add(self, bad_writes: Iterable[BadWrite], call: int, start: int) -> None:
        for bad_write in bad_writes:
            self._first.setdefault((bad_write.site, bad_write.how), (bad_write, call, start + bad_write.row))

    def among(self, faults: Iterable[SiteError], sites: Sequence[str]) -> list[SiteError]:
        """A breach explains whatever else is wrong at its site in that call: poison is NaN, and a write
        past the end of one position's row lands in the next."""
        own = [
            SiteError(
                bad_write.site,
                sites.index(bad_write.site),
                call,
                position,
                OutOfTolerance("mismatch"),
                bad_write=bad_write,
            )
            for bad_write, call, position in self._first.values()
        ]
        explained = {(fault.site, fault.call) for fault in own}
        return own + [fault for fault in faults if (fault.site, fault.call) not in explained]
