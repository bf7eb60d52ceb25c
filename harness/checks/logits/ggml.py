"""The logits of a GGUF model in fp64, and how far ggml's arithmetic moves them."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from harness.backends import GgmlInference
from harness.checks.base import LONGEST_CALL, CheckContext, chunks
from harness.checks.logits.base import distances, shifted
from harness.checks.logits.ruin import Ruin
from harness.checks.logits.sequences import SequenceLogits
from harness.checks.logits.steps import ExactSteps
from harness.core import EngineFailure
from harness.ggml import GraphPasses, Node, NodeTensor
from harness.numerics import Shortcut, usual_arithmetic
from harness.workloads import GgufModel
from reference import Array, State, run

Observer = Callable[[Node, Array], None]
"""Takes each node, and its result in fp64."""

_stream_numbers = itertools.count()


class GgufSequence:
    """One sequence of tokens. With a `draw`, rounding is simulated too.

    RWKV has Crosscheck's own reference. Any other model is what llama.cpp's graph computes in fp64.
    """

    def __init__(self, model: GgufModel, engine: GgmlInference, draw: int | None = None) -> None:
        self._model, self._engine, self._stream = model, engine, f"reference {next(_stream_numbers)}"
        kernels = () if draw is None else engine.kernels()
        self._passes = GraphPasses(model.weights, self._on_cpu, kernels, draw or 0)
        self._state: State | None = None
        self.left_to_cpu: set[str] = set()

    def _on_cpu(self, node: Node) -> NodeTensor:
        self.left_to_cpu.add(f"ggml.{node.op}")
        return self._engine.run_on_cpu(node)

    def _graph(self, tokens: Sequence[int], observe: Observer | None) -> list[Array]:
        graphs = (self._engine.graph(self._stream, part) for part in chunks(tokens, LONGEST_CALL))
        parts = [[y.ravel() for y in self._passes.run(nodes, observe)] for nodes in graphs]
        results = [np.concatenate(ys) for ys in zip(*parts, strict=True)]
        if results[0].size != len(tokens) * self._model.vocab:
            raise EngineFailure.unsupported(
                "could not be checked: the model's graph does not end in its logits."
            )
        return [y.reshape(len(tokens), -1) for y in results]

    def _own_reference(self, tokens: Sequence[int]) -> Array | None:
        if not (rwkv := self._model.rwkv):
            return None
        arithmetic = replace(usual_arithmetic(rwkv.version, "fp32"), rescale_every=self._model.rescale_every)
        logits, self._state = run(ExactSteps(rwkv, arithmetic), tokens, self._state)
        return logits

    def read(self, tokens: Sequence[int], observer: Observer | None = None) -> Array:
        """The logits in fp64. The cache is never rounded here, whatever its type is in llama.cpp."""
        own = self._own_reference(tokens)
        from_graph = self._graph(tokens, observer) if observer or own is None else []
        return from_graph[0] if own is None else own

    @property
    def overflow(self) -> str | None:
        return self._passes.overflow

    def simulate(
        self, tokens: Sequence[int], shortcuts: frozenset[Shortcut], observer: Observer | None
    ) -> tuple[Array, Array]:
        (exact, simulated), own = self._graph(tokens, observer), self._own_reference(tokens)
        return exact if own is None else own, distances(simulated, shifted(exact, simulated))


class GgufLogits(SequenceLogits):
    def __init__(self, context: CheckContext, observer: Observer | None = None) -> None:
        model, engine = cast(GgufModel, context.model), cast(GgmlInference, context.engine)
        self.ruin = Ruin(context)
        super().__init__(lambda draw: GgufSequence(model, engine, draw), observer, is_quantised=True)

    def restart(self) -> None:
        super().restart()
        self.ruin.restart()
