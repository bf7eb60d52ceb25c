"""An observer that keeps the first wrong op."""

from collections.abc import Callable

from harness.ops.op_call import OpCall
from harness.ops.verdicts import NOT_BACKEND_ERRORS, OpVerdict


class FirstFailure:
    """Keeps the first op that the backend got wrong."""

    def __init__(self, keeps_case: bool = True) -> None:
        self._keeps_case = keeps_case
        self.found: tuple[OpVerdict, OpCall | None] | None = None
        self.judged = 0

    def saw(self, seen: OpVerdict, op_call: Callable[[], OpCall] | None) -> None:
        self.judged += not seen.not_checked
        if not self.found and seen.wrong and seen.wrong.code not in NOT_BACKEND_ERRORS:
            self.found = (seen, op_call() if op_call and self._keeps_case else None)
