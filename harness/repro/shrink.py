"""Makes a failing case as simple as a time budget allows, while it keeps failing in the same way."""

import contextlib
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from harness.backends import TORCH_BACKEND, Candidate, EnginePool
from harness.core import EngineFailure
from harness.faults import Plant
from harness.ops import OpCall, OpError, OpVerdict
from harness.repro import remote, simplify
from harness.repro.script import parts_of
from harness.workloads import ModelSource

_CLEAR_ERROR = 16.0
"""A case is not shrunk to below this own error, or to below half of what it had, so that it stays plain."""
_REPEATS = (300, 10_000)
_COMPILING = 4
"""A graph gets this many budgets, since every try of one is a compilation."""


class Shrinker:
    """Must be closed."""

    def __init__(
        self, seen: OpVerdict, seconds: float, plant: Plant | None, model: tuple[ModelSource, int] | None
    ) -> None:
        assert seen.wrong
        self._seen, self.wrong = seen, seen.wrong
        self._least_error = min(_CLEAR_ERROR, (seen.wrong.own_error or 0) / 2)
        self._seconds, self._plant, self._model = seconds, plant, model
        self._pool = EnginePool(max(120.0, seconds), reuse=True)
        self._needs_fresh = False

    def close(self) -> None:
        self._pool.close()

    def shrink(self, op_call: OpCall) -> list[tuple[OpCall, OpError]]:
        """The smallest case and then the first, each with its verdict. Empty if none failed again."""
        op_call = simplify.filled_in(op_call)
        if self.wrong.code == "timeout":
            return [(op_call, self.wrong)]  # Every try would cost a whole wait.
        self._deadline = time.monotonic() + self._seconds * (1 if op_call.returned is None else _COMPILING)
        first = self._confirm(op_call) if op_call.returned is None else op_call
        if first is None:
            return []
        unshrunk, best = (first, self.wrong), first
        if first.returned is not None:
            best = self._cut(first)
        progressing = True
        while progressing:
            progressing = False
            for simpler in simplify.PASSES[: 1 if best.returned is not None else None]:
                while (found := self._first_failing(_no_more_data(best, simpler(best)))) is not None:
                    best, progressing = found, True
        return [(best, self.wrong), unshrunk] if best is not first else [unshrunk]

    def _confirm(self, op_call: OpCall) -> OpCall | None:
        """Finds what the fault needs around the call: nothing, an earlier call, or many tries."""
        options = [op_call, replace(op_call, earlier="first"), replace(op_call, earlier="all")]
        if self.wrong.code == "impossible_result":
            del options[1:]
        for option in options + [replace(op_call, repeats=count) for count in _REPEATS]:
            if self._fails(option):
                # A fault of the first call alone is gone the second time. Each try then needs a new process.
                self._needs_fresh = (
                    self.wrong.code != "crash" and option.repeats == 1 and not self._fails(option)
                )
                return option
            if time.monotonic() > self._deadline:
                break
        return None

    def _cut(self, graph: OpCall) -> OpCall:
        """Keeps what the wrong result depends on, and then halves that from the front and from the back."""

        def part(of: OpCall, first: int, last: int, target: str | None = None) -> list[OpCall]:
            results = [*(of.returned or ()), *(f"x{number}" for number in range(len(of.inputs)))]
            with contextlib.suppress(EngineFailure):
                smaller: OpCall = self._ask(remote.cut, of, target or results[self.wrong.result], first, last)
                return (
                    [smaller]
                    if len(smaller.nodes) < len(of.nodes) or len(smaller.inputs) < len(of.inputs)
                    else []
                )
            return []

        graph = self._first_failing(part(graph, 0, len(graph.nodes) - 1)) or graph
        step = len(graph.nodes) // 2
        while step and time.monotonic() < self._deadline:
            last = len(graph.nodes) - 1
            found = self._first_failing(part(graph, step, last))
            found = found or self._first_failing(part(graph, 0, last - step, graph.nodes[last - step].name))
            graph = found or graph
            step = min(step, len(graph.nodes) // 2) if found else step // 2
        return graph

    def _first_failing(self, options: Iterable[OpCall]) -> OpCall | None:
        for option in options:
            if time.monotonic() > self._deadline:
                break
            if self._fails(option):
                return option
        return None

    def _fails(self, op_call: OpCall) -> bool:
        if self._needs_fresh:
            self._pool.close()
        try:
            seen: OpVerdict | None = self._ask(remote.attempt, op_call)
        except EngineFailure as failure:
            return failure.verdict == self.wrong.code == "crash" and failure.cause != "exception"
        if not seen or not seen.wrong or (seen.op, seen.wrong.code) != (self._seen.op, self.wrong.code):
            return False
        if seen.wrong.own_error is not None and seen.wrong.own_error < self._least_error:
            return False
        if seen.wrong.exception != self.wrong.exception:
            return False
        self.wrong = seen.wrong
        return True

    def _ask(self, function: Callable[..., Any], *args: Any) -> Any:
        with self._pool.worker(TORCH_BACKEND.name) as worker:
            if not worker.host().start(Candidate(self._seen.device, "fp32")).available:
                raise EngineFailure.unavailable("")
            worker.host().plant(self._plant, self._model)
            return worker.call(function, *args)


def _no_more_data(best: OpCall, options: Iterable[OpCall]) -> Iterable[OpCall]:
    """A plainer layout can scatter the few values that could be written out."""
    return (each for each in options if len(parts_of(each).data) <= len(parts_of(best).data))
