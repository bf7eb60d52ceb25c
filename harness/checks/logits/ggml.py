"""The logits of a GGUF model in fp64, and how far ggml's arithmetic moves them."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from harness.backends import GgmlInference
from harness.checks.base import LONGEST_CALL, CheckContext, ForwardCall, chunks
from harness.checks.logits.base import distances, shifted
from harness.checks.logits.ruin import Ruin
from harness.checks.logits.sequences import Precomputed, SequenceLogits, as_windows
from harness.checks.logits.steps import ExactSteps
from harness.core import EngineFailure
from harness.ggml import GraphPasses, Node, NodeTensor, Observer
from harness.numerics import Shortcut, usual_arithmetic
from harness.workloads import GgufModel
from reference import Array, State, run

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
        return self._logits(tokens, [self._passes.run(nodes, observe) for nodes in graphs])

    def _logits(self, tokens: Sequence[int], by_graph: list[list[Array]]) -> list[Array]:
        results = [np.concatenate(ys, None) for ys in zip(*by_graph, strict=True)]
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
        return self._compared(tokens, *self._graph(tokens, observer))

    def _compared(self, tokens: Sequence[int], exact: Array, simulated: Array) -> tuple[Array, Array]:
        own = self._own_reference(tokens)
        return exact if own is None else own, distances(simulated, shifted(exact, simulated))

    @staticmethod
    def read_ahead(context: CheckContext, sequences: Sequence[Sequence[ForwardCall]]) -> Precomputed:
        """Reads the shortest sequences side by side, so that each weight is dequantised once for them all."""
        model, engine = cast(GgufModel, context.model), cast(GgmlInference, context.engine)
        windows = as_windows(sequences)
        totals = itertools.accumulate(len(tokens) for tokens, _ in windows)
        batch = {
            x: GgufSequence(model, engine, 0)
            for x, total in zip(windows, totals, strict=True)
            if total <= LONGEST_CALL
        }
        graphs = {x._passes: engine.graph(x._stream, tokens) for (tokens, _), x in batch.items()}
        return {
            window: x._compared(window[0], *x._logits(window[0], [results]))
            for (window, x), results in zip(batch.items(), GraphPasses.run_together(graphs), strict=True)
            if not x.overflow
        }


class GgufLogits(SequenceLogits):
    def __init__(
        self, context: CheckContext, observer: Observer | None = None, precomputed: Precomputed | None = None
    ) -> None:
        model, engine = cast(GgufModel, context.model), cast(GgmlInference, context.engine)
        self.ruin = Ruin(context)
        super().__init__(
            functools.partial(GgufSequence, model, engine),
            observer,
            is_quantised=True,
            precomputed=precomputed,
        )

    def restart(self) -> None:
        super().restart()
        self.ruin.restart()
