"""What a worker can be asked to do."""

import contextlib
import functools
import pkgutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.backends import simulated
from harness.backends.base import Candidate, Engine, ForwardOutput, Survey
from harness.backends.registry import engine_class
from harness.core.failures import EngineFailure
from harness.core.results import Device
from harness.faults.catalogue import Plant
from harness.numerics.declared import Arithmetic
from harness.ops.verdicts import OpVerdict
from harness.workloads.workload import ModelSource, load_model
from reference import InputError


class Host:
    """Adds to an engine what it must not know of, and the calls whose arguments cannot cross a pipe."""

    engine: Engine | None = None

    def open(self, engine: str) -> None:
        try:
            self._new_engine = engine_class(engine)
        except InputError as error:
            raise EngineFailure.unavailable(str(error)) from error
        self.engine = self._new_engine()
        self._planted = contextlib.ExitStack()

    def survey(self, named: Sequence[str]) -> Survey:
        assert self.engine
        return self.engine.survey([name for name in named if name != simulated.SIM_DEVICE])

    def start(self, candidate: Candidate) -> Device:
        self._planted.close()
        self._compiles = candidate.mode == "compile"
        self._kinds_checked: set[tuple[bool, bool]] = set()
        self._graph_verdicts: tuple[int, OpVerdict | None] = (0, None)
        self.engine = engine = self._new_engine()
        if candidate.device != simulated.SIM_DEVICE:
            return engine.start(candidate)
        from harness.backends.simulated import device

        if reason := device.why_impossible(candidate.mode):
            return Device(candidate.device, False, reason=reason, simulated=True)
        device.install()
        return replace(engine.start(candidate), simulated=True)

    def plant(self, plant: Plant | None, model: tuple[ModelSource, int] | None) -> None:
        """Some faults know their place by a model's weights."""
        if plant:
            planter = pkgutil.resolve_name(plant.location)
            self._planted.enter_context(planter(_model(*model) if model else None, plant.site))

    def load_from(self, source: ModelSource, seed: int, plant: Plant | None) -> Arithmetic:
        assert self.engine
        self.plant(plant, (source, seed))
        return self.engine.load(_model(source, seed))

    def forward(self, stream: str, tokens: Sequence[int], trace: bool) -> ForwardOutput:
        """Compiled graphs are checked in the first call of each kind, which is where they are made."""
        assert self.engine
        kind = (trace, len(tokens) == 1)
        if not self._compiles or kind in self._kinds_checked:
            return self.engine.forward(stream, tokens, trace)
        from harness.ops.aten import graphs
        from harness.ops.aten.first_failure import FirstFailure

        self._kinds_checked.add(kind)
        with graphs.checking((first_failure := FirstFailure(keeps_case=False)).saw):
            output = self.engine.forward(stream, tokens, trace)
        judged, wrong = self._graph_verdicts
        self._graph_verdicts = (
            judged + first_failure.judged,
            wrong or (first_failure.found and first_failure.found[0]),
        )
        return output

    def graph_verdicts(self) -> tuple[int, OpVerdict | None]:
        """How many calls of compiled graphs were judged, and the first that was wrong."""
        return self._graph_verdicts

    def in_lab(self, function: str, *args: Any) -> Any:
        from harness.repro import in_worker

        return getattr(in_worker, function)(*args)

    def watched(self, pending_call: Path, method: str, args: tuple[Any, ...]) -> Any:
        return self.in_lab(
            "first_wrong_op", functools.partial(getattr(self.engine, method), *args), pending_call
        )


_model = functools.lru_cache(1)(load_model)
