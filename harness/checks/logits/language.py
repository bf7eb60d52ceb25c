"""The logits of a transformers model in fp64, and how far rounding moves them. This imports torch."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from harness.checks.base import LONGEST_CALL, ForwardCall
from harness.checks.logits.base import distances
from harness.checks.logits.sequences import SequenceLogits
from harness.core import EngineFailure, Format, first_sentence
from harness.modules import Fp64Model, SimulatedModel
from harness.numerics import Shortcut
from harness.workloads import LanguageModel
from harness.workloads.language import Stream, read_batch
from reference import Array

Observer = Callable[["Pass", int], contextlib.AbstractContextManager[Any]]
"""Takes the exact pass, and how many tokens it reads inside the block."""
_Sequence = tuple[tuple[int, ...], frozenset[Shortcut]]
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
    def __init__(
        self, exact: Fp64Model, simulated: SimulatedModel, precomputed: dict[_Sequence, tuple[Array, Array]]
    ) -> None:
        """`precomputed` has what `simulate` returns for some whole sequences."""
        self._exact, self._simulated, self._model = Pass(exact), Pass(simulated), simulated
        self._precomputed, self._is_finished = precomputed, False
        self.overflow: str | None = None

    def simulate(
        self, tokens: Sequence[int], shortcuts: frozenset[Shortcut], observer: Observer | None
    ) -> tuple[Array, Array]:
        assert not self._is_finished, "A sequence that was read in a batch has no cache to go on from."
        precomputed = self._precomputed.get((tuple(tokens), shortcuts))
        if precomputed and not self._exact.stream.length:
            self._is_finished = True
            return precomputed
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
        self._precomputed: dict[_Sequence, tuple[Array, Array]] = {}

    def _begin(self, draw: int) -> _Passes:
        return _Passes(self._exact, self._simulated(draw), {} if draw else self._precomputed)

    def logits(self, observer: Observer | None = None) -> SequenceLogits:
        return SequenceLogits(self._begin, observer)

    def read_ahead(self, sequences: Sequence[Sequence[ForwardCall]]) -> None:
        """Reads whole sequences in a batch, so that each weight is widened once for all of them."""
        unique = dict.fromkeys(map(_sequence_of, filter(None, sequences)))
        batch = _batch_from([x for x in unique if len(x[0]) <= self._longest_padded])
        if not batch:
            return
        passes = self._begin(0)
        with contextlib.suppress(Exception):  # The model may refuse a batch. Any other error will recur.
            results = passes.simulate_batch([tokens for tokens, _ in batch], batch[0][1])
            if not passes.overflow:  # Otherwise each is read alone, to find the one that overflows.
                self._precomputed.update(zip(batch, results, strict=True))


def _sequence_of(calls: Sequence[ForwardCall]) -> _Sequence:
    tokens = tuple(token for call in calls for token in call.tokens)
    return tokens, frozenset[Shortcut]().union(*(call.output.shortcuts for call in calls))


def _batch_from(sequences: Sequence[_Sequence]) -> list[_Sequence]:
    """The shortest ones, as long as they need little padding and have the same shortcuts."""
    batch: list[_Sequence] = []
    for tokens, shortcuts in sorted(sequences, key=lambda sequence: len(sequence[0])):
        shortest, allowed = batch[0] if batch else (tokens, shortcuts)
        fits = len(tokens) <= _MOST_PADDING * len(shortest) and (len(batch) + 1) * len(tokens) <= LONGEST_CALL
        if fits and shortcuts == allowed:
            batch.append((tokens, shortcuts))
    return batch
