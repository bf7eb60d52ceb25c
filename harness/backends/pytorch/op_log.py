"""Keeps the verdicts on a traced model's ops in the order of the ops, though queued ones come later."""

import functools
from collections.abc import Callable
from dataclasses import replace

from harness.backends.base import CheckedOps, ModuleOp
from harness.capture import OnVerdict
from harness.modules import Callsite, ModuleTally
from harness.ops import OpError, OpVerdict
from harness.saved_calls import OpCall

_CHANGED_WEIGHT = OpError(
    "stray_write", "Its weight changed during this call or a later one, though no op should write to it."
)
_Ops = list[ModuleOp | None]


class OpLog:
    def __init__(self) -> None:
        self._tally = ModuleTally()
        self._calls: list[tuple[int, _Ops]] = []
        self._unmeasured: dict[tuple[str, str], ModuleOp] = {}
        self.errors: set[tuple[str, str]] = set()
        """Their ops and codes."""

    def begin_call(self, tokens: int) -> None:
        self._calls.append((tokens, []))

    def drop_call(self) -> None:
        del self._calls[-1]

    def record(self, verdict: OpVerdict, capture_call: Callable[[], OpCall] | None) -> None:
        self._calls[-1][1].append(self._module_op(verdict, Callsite.here()))

    def defer(self, usual: OpVerdict) -> OnVerdict:
        """Keeps the running op's place in the order, for its verdict."""
        callsite, ops = Callsite.here(), self._calls[-1][1]
        self._tally.meet(callsite)
        ops.append(None)
        return functools.partial(self._record_at, ops, len(ops) - 1, callsite)

    def _record_at(self, ops: _Ops, place: int, callsite: Callsite, verdict: OpVerdict, _: object) -> None:
        ops[place] = self._module_op(verdict, callsite)

    def _module_op(self, verdict: OpVerdict, callsite: Callsite) -> ModuleOp:
        if verdict.not_checked == "weight_changed":  # Only the device can have written to it.
            verdict = replace(verdict, wrong=_CHANGED_WEIGHT, not_checked=None)
        self._tally.add(verdict, callsite)
        if not (verdict.wrong or verdict.not_checked or verdict.measured.own_error is not None):
            # Half of all ops are views. Equal ones are sent to the parent as one object.
            if (key := (verdict.op, verdict.dtype)) not in self._unmeasured:
                self._unmeasured[key] = ModuleOp(verdict, None, False)
            return self._unmeasured[key]
        if verdict.wrong and verdict.wrong.severity == "error":
            self.errors.add((verdict.op, verdict.wrong.code))
        in_cache = bool(callsite.lines) and callsite.lines[0][0].endswith("cache_utils.py")
        line = next(filter(None, callsite.own_and_library_line()), None) if verdict.wrong else None
        return ModuleOp(verdict, callsite.module_path(), in_cache, line)

    def take(self) -> CheckedOps:
        """The calls since the last time."""
        calls = tuple((length, tuple(filter(None, ops))) for length, ops in self._calls)
        self._calls = []
        return CheckedOps(calls, self._tally.modules())
