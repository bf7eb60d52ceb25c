"""The logits of a transformers model in fp64, and how far rounding moves them. This imports torch."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from harness.checks.logits.base import distances
from harness.checks.logits.sequences import SequenceLogits
from harness.core import EngineFailure, Format, first_sentence
from harness.modules import Fp64Model, SimulatedModel
from harness.numerics import Shortcut
from harness.workloads import LanguageModel
from harness.workloads.language import Stream, read_tokens
from reference import Array

Observer = Callable[["Pass", int], contextlib.AbstractContextManager[Any]]
"""Takes the exact pass, and how many tokens it reads inside the block."""


class Pass:
    """One sequence of tokens through the model, with its cache."""

    def __init__(self, model: Fp64Model) -> None:
        self.model, self.stream = model, Stream()
        self.scores: list[Tensor] = []

    def read(self, tokens: Sequence[int]) -> Array:
        def call(**inputs: Any) -> Any:
            output = self.model(**inputs)
            self.scores += self.model.scores
            return output

        self.scores = []
        try:
            return read_tokens(self.model.module, tokens, self.stream, call).numpy()
        except (RuntimeError, TypeError, ValueError, IndexError, AttributeError) as error:
            cause = f"{type(error).__name__}: {first_sentence(str(error))}"
            raise EngineFailure.unsupported(
                f"could not be checked: the model does not run in fp64 on the CPU ({cause}). "
                "Check its ops with `crosscheck watch`."
            ) from error


class _Passes:
    def __init__(self, exact: Fp64Model, simulated: SimulatedModel) -> None:
        self._exact, self._simulated, self._model = Pass(exact), Pass(simulated), simulated
        self.overflow: str | None = None

    def simulate(
        self, tokens: Sequence[int], shortcuts: frozenset[Shortcut], observer: Observer | None
    ) -> tuple[Array, Array]:
        with observer(self._exact, len(tokens)) if observer else contextlib.nullcontext():
            logits = self._exact.read(tokens)
        self._model.allow(shortcuts, self._exact.scores)
        simulated, self.overflow = self._simulated.read(tokens), self._model.overflow
        return logits, distances(simulated, logits)


def language_logits(model: LanguageModel, dtype: Format, observer: Observer | None = None) -> SequenceLogits:
    exact = Fp64Model(model.module)
    simulated = functools.lru_cache(1)(functools.partial(SimulatedModel, model.module, dtype))
    return SequenceLogits(lambda draw: _Passes(exact, simulated(draw)), observer)
