"""Keeps the first op that the backend computed wrongly."""

from collections.abc import Callable

from harness.ops.op_call import OpCall
from harness.ops.verdicts import NOT_BACKEND_ERRORS, OpVerdict


class FirstFailure:
    def __init__(self, keeps_case: bool = True) -> None:
        self._keeps_case = keeps_case
        self.found: tuple[OpVerdict, OpCall | None] | None = None
        self.judged = 0

    def saw(self, verdict: OpVerdict, capture_call: Callable[[], OpCall] | None) -> None:
        self.judged += not verdict.not_checked
        if not self.found and verdict.wrong and verdict.wrong.code not in NOT_BACKEND_ERRORS:
            self.found = (verdict, capture_call() if capture_call and self._keeps_case else None)
