"""Makes a failing case as simple as a time budget allows, while it keeps failing in the same way."""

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
"""A shrunk case must keep this own error, or half of the original if that is less, so it clearly fails."""
_REPEATS = (300, 10_000)
_GRAPH_TIME_FACTOR = 4
"""A graph gets this many times the budget, because every attempt compiles it."""


class Shrinker:
    """Must be closed."""

    def __init__(
        self, verdict: OpVerdict, seconds: float, plant: Plant | None, model: tuple[ModelSource, int] | None
    ) -> None:
        assert verdict.wrong
        self._original, self.wrong = verdict, verdict.wrong
        self._least_error = min(_CLEAR_ERROR, (verdict.wrong.own_error or 0) / 2)
        self._seconds, self._plant, self._model = seconds, plant, model
        self._pool = EnginePool(max(120.0, seconds), reuse=True)
        self._needs_fresh = False

    def close(self) -> None:
        self._pool.close()

    def shrink(self, op_call: OpCall) -> list[tuple[OpCall, OpError]]:
        """The smallest case, then the original, each with its error. Empty if it did not fail again."""
        op_call = simplify.filled_in(op_call)
        if self.wrong.code == "timeout":
            return [(op_call, self.wrong)]  # Every attempt would wait for the whole timeout.
        is_graph = op_call.returned is not None
        self._deadline = time.monotonic() + self._seconds * (_GRAPH_TIME_FACTOR if is_graph else 1)
        first = op_call if is_graph else self._confirm(op_call)
        if first is None:
            return []
        original = (first, self.wrong)
        best, previous = self._cut(first) if is_graph else first, None
        while best is not previous:
            previous = best
            for simplifications in simplify.GRAPH_PASSES if is_graph else simplify.PASSES:
                while simpler := self._first_failing(_no_more_data(best, simplifications(best))):
                    best = simpler
        return [original] if best is first else [(best, self.wrong), original]

    def _confirm(self, op_call: OpCall) -> OpCall | None:
        """Finds what the bug needs besides the call: nothing, an earlier call, or many repeats."""
        options = [op_call]
        if self.wrong.code != "impossible_result":
            options += [replace(op_call, earlier="first"), replace(op_call, earlier="all")]
        for option in options + [replace(op_call, repeats=count) for count in _REPEATS]:
            if self._fails(option):
                # If the bug affects only a process's first call, every attempt needs a new process.
                if self.wrong.code != "crash" and option.repeats == 1:
                    self._needs_fresh = not self._fails(option)
                return option
            if time.monotonic() > self._deadline:
                break
        return None

    def _cut(self, graph: OpCall) -> OpCall:
        """Keeps what the wrong result depends on, and then halves that from the front and from the back."""

        graph = self._failing_part(graph, 0, len(graph.nodes) - 1) or graph
        step = len(graph.nodes) // 2
        while step and time.monotonic() < self._deadline:
            last = len(graph.nodes) - 1
            part = self._failing_part(graph, step, last)
            part = part or self._failing_part(graph, 0, last - step, graph.nodes[last - step].name)
            graph = part or graph
            step = min(step, len(graph.nodes) // 2) if part else step // 2
        return graph

    def _failing_part(self, graph: OpCall, first: int, last: int, target: str | None = None) -> OpCall | None:
        target = target or [*(graph.returned or ()), *graph.input_names][self.wrong.result]
        try:
            part: OpCall = self._ask(remote.cut, graph, target, first, last)
        except EngineFailure:
            return None
        is_smaller = len(part.nodes) < len(graph.nodes) or len(part.inputs) < len(graph.inputs)
        return self._first_failing([part]) if is_smaller else None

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
            verdict: OpVerdict | None = self._ask(remote.attempt, op_call)
        except EngineFailure as failure:
            return failure.verdict == self.wrong.code == "crash" and failure.cause != "exception"
        if not verdict or verdict.op != self._original.op or not (wrong := verdict.wrong):
            return False
        if (wrong.code, wrong.exception) != (self.wrong.code, self.wrong.exception):
            return False
        if wrong.own_error is not None and wrong.own_error < self._least_error:
            return False
        self.wrong = wrong
        return True

    def _ask(self, function: Callable[..., Any], *args: Any) -> Any:
        with self._pool.worker(TORCH_BACKEND.name) as worker:
            if not worker.host().start(Candidate(self._original.device, "fp32")).available:
                raise EngineFailure.unavailable("")
            worker.host().plant(self._plant, self._model)
            return worker.call(function, *args)


def _no_more_data(best: OpCall, options: Iterable[OpCall]) -> Iterable[OpCall]:
    """Drops options that move more inputs to the data file. A simpler layout can spread out the values."""
    return (option for option in options if len(parts_of(option).data) <= len(parts_of(best).data))
