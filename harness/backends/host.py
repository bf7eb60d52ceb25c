"""The methods that the parent process can call in a worker."""

import contextlib
import functools
import uuid
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from harness.backends.base import (
    Candidate,
    Ceilings,
    CheckedOps,
    ForwardOutput,
    GgmlInference,
    LanguageInference,
    SavedLaunch,
    Survey,
)
from harness.backends.llama_cpp.engine import LlamaCppEngine
from harness.backends.registry import backend_named
from harness.core import Device, EngineFailure, Finding, Sampling, Setting
from harness.faults import Plant
from harness.ggml import Kernels, Node, NodeTensor
from harness.mlx_ops import MlxVerdict, OpChecker
from harness.numerics import Arithmetic, TokenIds
from harness.ops import OpVerdict
from harness.process import Pool
from harness.simulated_device import install_simulated_device
from harness.sweep import Answer, Call, Case, KnownBug, Row
from harness.torch_runtime import SIM_DEVICE
from harness.workloads import LanguageSource, ModelSource, load_model
from reference import InputError

if TYPE_CHECKING:
    from harness.sweep.opinfo import OpInfoRunner

_load_model = functools.lru_cache(1)(load_model)


class Host:
    """Wraps a worker's engine. Faults and the simulated device are set up here, hidden from the engine."""

    def __init__(self, name: str) -> None:
        self._backend = backend_named(name)
        try:
            self.engine = self._backend.make_engine()
        except InputError as error:
            raise EngineFailure.unavailable(str(error)) from error
        self._planted = contextlib.ExitStack()

    def survey(self, named: Sequence[str], llama_cpp: str | None = None) -> Survey:
        if self._backend.runs_gguf:
            cast(LlamaCppEngine, self.engine).use_build(llama_cpp)
            return self.engine.survey(named)
        return self.engine.survey([name for name in named if name != SIM_DEVICE])

    def start(self, candidate: Candidate) -> Device:
        self._planted.close()
        self._mode, self._device = candidate.mode, candidate.device
        self._kinds_checked: set[tuple[bool, bool]] = set()
        self._graph_verdicts: tuple[int, OpVerdict | None] = (0, None)
        self.engine = self._backend.make_engine()
        if candidate.device != SIM_DEVICE:
            return self.engine.start(candidate)
        try:
            install_simulated_device(candidate.simulate_as, candidate.mode)
        except NotImplementedError as reason:
            return Device(candidate.device, False, reason=str(reason), simulated=True)
        return replace(self.engine.start(candidate), simulated=True)

    def plant(self, plant: Plant | None, model: tuple[ModelSource, int] | None = None) -> None:
        """`model` is a source and a seed. Some faults need its weights to recognise their site."""
        if plant:
            self._planted.enter_context(plant.apply(_load_model(*model) if model else None))

    def load(self, source: ModelSource, seed: int, plant: Plant | None = None) -> Arithmetic:
        if self._mode not in self._backend.modes:
            raise EngineFailure.unsupported(f"has no {self._mode} mode. Leave out --mode.")
        self.plant(plant, (source, seed))
        if isinstance(source, LanguageSource):
            return cast(Any, self.engine).load_language_model(source, seed)
        return self.engine.load(_load_model(source, seed))

    def settings(self) -> dict[str, Setting]:
        return self.engine.settings()

    def forward(self, stream: str, tokens: Sequence[int], trace: bool) -> ForwardOutput:
        """Compiled graphs are checked in the first call of each kind, since that call compiles them."""
        kind = (trace, len(tokens) == 1)
        if self._mode != "compile" or kind in self._kinds_checked:
            return self.engine.forward(stream, tokens, trace)
        from harness.capture import FirstFailure, checking_graphs

        self._kinds_checked.add(kind)
        with checking_graphs((observer := FirstFailure(keeps_call=False)).record):
            output = self.engine.forward(stream, tokens, trace)
        checked, wrong = self._graph_verdicts
        self._graph_verdicts = (
            checked + observer.checked,
            wrong or (observer.failure and observer.failure[0]),
        )
        return output

    def trace_modules(self, stream: str, tokens: Sequence[int]) -> ForwardOutput:
        return cast(LanguageInference, self.engine).trace_modules(stream, tokens)

    def checked_ops(self) -> CheckedOps:
        return cast(LanguageInference, self.engine).checked_ops()

    def explain_overflow(self, tokens: Sequence[int]) -> Finding | None:
        return cast(LanguageInference, self.engine).explain_overflow(tokens)

    def mlx_checker(self, module: str | None = None) -> OpChecker:
        """For a backend whose `repro` is an MLX op, as the next one is."""
        return OpChecker(cast(Any, self.engine).model, module, self._device)

    def first_wrong_op(self, calls: Sequence[Sequence[int]], module: str | None) -> MlxVerdict:
        """Makes these calls on a fresh cache, and checks the ops inside the MLX module with this path."""
        checker, stream, start = self.mlx_checker(module), uuid.uuid4().hex, 0
        for tokens in calls:
            positions = range(start, start := start + len(tokens))
            checker.run(functools.partial(self.engine.forward, stream, tokens, False), positions)
        return checker.verdict

    def read_text(
        self, llama_cpp: str | None, path: Path, text: str | None
    ) -> tuple[list[int], dict[int, bytes]]:
        """For a backend that `runs_gguf`, as the next five are."""
        (engine := cast(LlamaCppEngine, self.engine)).use_build(llama_cpp)
        return engine.read_text(path, text)

    def trace_nodes(self, stream: str, tokens: Sequence[int], path: Path) -> ForwardOutput:
        return cast(GgmlInference, self.engine).trace_nodes(stream, tokens, path)

    def graph(self, stream: str, tokens: Sequence[int]) -> list[Node]:
        return cast(GgmlInference, self.engine).graph(stream, tokens)

    def kernels(self) -> tuple[Kernels, ...]:
        return cast(GgmlInference, self.engine).kernels()

    def run_on_cpu(self, node: Node) -> NodeTensor:
        return cast(GgmlInference, self.engine).run_on_cpu(node)

    def ggml_names(self) -> tuple[Path, str]:
        return cast(GgmlInference, self.engine).ggml_names()

    def graph_verdicts(self) -> tuple[int, OpVerdict | None]:
        """How many calls of compiled graphs were checked, and the first that was wrong."""
        return self._graph_verdicts

    def choose(self, stream: str, sampling: Sampling | None, history: TokenIds, seed: int) -> int:
        return self.engine.choose(stream, sampling, history, seed)

    def time(self, stream: str, calls: Sequence[Sequence[int]]) -> ForwardOutput:
        return self.engine.time(stream, calls)

    def ceilings(self, working_set: int) -> Ceilings:
        return self.engine.ceilings(working_set)

    def torch_version(self) -> str:
        """Unlike `survey`, this touches no other device's driver, which might crash."""
        import torch

        return str(torch.__version__)

    def call_op(self, call: Call) -> Answer:
        """For a backend that `probes_ops`."""
        return cast(Any, self.engine).call_op(call)

    def _opinfo(self) -> "OpInfoRunner":
        from harness.sweep.opinfo import OpInfoRunner

        return OpInfoRunner(self._device, self._mode == "compile")

    def sweep_rows(self, dtypes: Sequence[str]) -> list[tuple[str, str]]:
        """The pairs of op and dtype in PyTorch's test databases, for a backend that `probes_ops`."""
        return self._opinfo().rows(dtypes)

    def sweep_samples(self, op: str, dtype: str, seed: int) -> int:
        return len(self._opinfo().samples(op, dtype, seed))

    def check_case(
        self, op: str, dtype: str, case: Case, known: Sequence[KnownBug], crash_record: Path
    ) -> Row:
        return self._opinfo().check(op, dtype, case, known, crash_record)

    def run_case(self, op: str, dtype: str, case: Case) -> None:
        """Runs the case without checking it, for a caller that watches the ops itself."""
        self._opinfo().prepared(op, dtype, case).run()

    def launch_of(self, stream: str, tokens: Sequence[int], site: str, row: int) -> SavedLaunch:
        """For a backend whose `repro` is a kernel launch."""
        return cast(Any, self.engine).launch_of(stream, tokens, site, row)

    def explain(self, error: Exception) -> EngineFailure:
        return self.engine.explain(error)


class EnginePool(Pool[Host]):
    """Workers, by the name of their backend."""

    host_type = Host
