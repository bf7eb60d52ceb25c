"""The logits of a transformers model in fp64, and how far rounding moves them. This imports torch."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from harness.checks.base import LONGEST_CALL, ForwardCall
from harness.checks.logits.base import distances
from harness.checks.logits.sequences import SequenceLogits, Window, as_windows
from harness.core import EngineFailure, Format, first_sentence
from harness.modules import Fp64Model, SimulatedModel
from harness.numerics import Shortcut
from harness.workloads import LanguageModel
from harness.workloads.language import Stream, read_batch
from reference import Array

Observer = Callable[["Pass", int], contextlib.AbstractContextManager[Any]]
"""Takes the exact pass, and how many tokens it reads inside the block."""
_MOST_PADDING = 1.25
"""The longest sequence in a batch, as a multiple of the shortest."""


class Pass:
    """One sequence of tokens through the model, with its cache."""

    def __init__(self, model: Fp64Model) -> None:
        self.model, self.stream = model, Stream()
        self.scores: list[Tensor] = []

    def read(self, tokens: Sequence[int]) -> Array:
        return self.read_batch([tokens])[0]

    def read_batch(self, batch: Sequence[Sequence[int]]) -> Array:
        def call(**inputs: Any) -> Any:
            output = self.model(**inputs)
            self.scores += self.model.scores
            return output

        self.scores = []
        try:
            return read_batch(self.model.module, batch, self.stream, call).numpy()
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
        return self.simulate_batch([tokens], shortcuts, observer)[0]

    def simulate_batch(
        self, batch: Sequence[Sequence[int]], shortcuts: frozenset[Shortcut], observer: Observer | None = None
    ) -> list[tuple[Array, Array]]:
        """Short sequences are padded at their ends, which changes nothing before that in a causal model."""
        length = max(map(len, batch))
        padded = [[*tokens, *tokens[: length - len(tokens)]] for tokens in batch]
        with observer(self._exact, length) if observer else contextlib.nullcontext():
            exact = self._exact.read_batch(padded)
        self._model.allow(shortcuts, self._exact.scores)
        self._model.overflow = None  # It may be another sequence's.
        simulated, self.overflow = self._simulated.read_batch(padded), self._model.overflow
        return [
            (logits[: len(tokens)], distances(rounded[: len(tokens)], logits[: len(tokens)]))
            for tokens, logits, rounded in zip(batch, exact, simulated, strict=True)
        ]


class LanguageReference:
    """Makes the reference's logits for any number of sequences, from one copy of the model."""

    def __init__(self, model: LanguageModel, dtype: Format) -> None:
        self._exact = Fp64Model(model.module)
        original_context = model.settings.get("original_max_position_embeddings")
        self._longest_padded = original_context or model.context or LONGEST_CALL
        """Beyond this length, padding could change the rotary factors of the tokens before it."""
        self._simulated = functools.lru_cache(1)(functools.partial(SimulatedModel, model.module, dtype))
        self._precomputed: dict[Window, tuple[Array, Array]] = {}

    def _begin(self, draw: int) -> _Passes:
        return _Passes(self._exact, self._simulated(draw))

    def logits(self, observer: Observer | None = None) -> SequenceLogits:
        return SequenceLogits(self._begin, observer, precomputed=self._precomputed)

    def read_ahead(self, sequences: Sequence[Sequence[ForwardCall]]) -> None:
        """Reads whole sequences in a batch, so that each weight is widened once for all of them."""
        batch = _batch_from([x for x in as_windows(sequences) if len(x[0]) <= self._longest_padded])
        if not batch:
            return
        passes = self._begin(0)
        with contextlib.suppress(Exception):  # The model may refuse a batch. Any other error will recur.
            results = passes.simulate_batch([tokens for tokens, _ in batch], batch[0][1])
            if not passes.overflow:  # Otherwise each is read alone, to find the one that overflows.
                self._precomputed.update(zip(batch, results, strict=True))


def _batch_from(sequences: Sequence[Window]) -> list[Window]:
    """The shortest ones, as long as they need little padding and have the same shortcuts."""
    batch: list[Window] = []
    for tokens, shortcuts in sequences:
        shortest, allowed = batch[0] if batch else (tokens, shortcuts)
        fits = len(tokens) <= _MOST_PADDING * len(shortest) and (len(batch) + 1) * len(tokens) <= LONGEST_CALL
        if fits and shortcuts == allowed:
            batch.append((tokens, shortcuts))
    return batch
