"""An observer that keeps the first wrong op."""

from collections.abc import Callable
from pathlib import Path

from harness.ops.op_call import Suspect
from harness.ops.pending import Trail
from harness.ops.verdicts import NOT_THE_BACKENDS, Seen


class Lookout:
    """Keeps the first op that the backend got wrong."""

    def __init__(self, trail: Path | None = None, keeps_case: bool = True) -> None:
        self._trail, self._keeps_case = Trail(trail) if trail else None, keeps_case
        self.found: tuple[Seen, Suspect | None] | None = None
        self.judged = 0

    def begins(self, outline: Callable[[], Suspect]) -> None:
        if self._trail:
            self._trail.enter(outline)

    def saw(self, seen: Seen, suspect: Callable[[], Suspect] | None) -> None:
        if self._trail:
            self._trail.leave()
        self.judged += not seen.unjudged
        if not self.found and seen.wrong and seen.wrong.code not in NOT_THE_BACKENDS:
            self.found = (seen, suspect() if suspect and self._keeps_case else None)
