"""Prepares a generated text and the reference's text, for a report to show side by side."""

from collections.abc import Callable, Sequence
from typing import cast

from harness.backends import GgmlInference
from harness.checks.base import LONGEST_CALL, CheckContext, chunks
from harness.checks.logits.ggml import GgufSequence
from harness.workloads import GgufModel, LanguageModel
from reference import Array, forward

_MOST_TOKENS = 256
_MOST_WEIGHT_READS = 4e9
"""The reference reads all weights for each token that it writes, so a large model's text is cut short."""
_DEQUANTISING_COST = 8
_LONGEST_CHARACTER = 4


def written_by_reference(context: CheckContext, start: list[int]) -> list[int]:
    """Generates greedily after `start`, the tokens that the reference has already picked."""
    reads = context.model.parameters * (_DEQUANTISING_COST if isinstance(context.model, GgufModel) else 1)
    wanted = min(context.tokens, _MOST_TOKENS, len(start) + int(_MOST_WEIGHT_READS // reads))
    written, pending, read = list(start), [*context.prompt, *start], _reader(context)
    while len(written) < wanted:
        for chunk in chunks(pending, LONGEST_CALL):
            logits = read(chunk)
        pending = [int(logits[-1].argmax())]
        written += pending
    return written


def _reader(context: CheckContext) -> Callable[[Sequence[int]], Array]:
    """Each call goes on from the one before, and returns the logits."""
    if isinstance(model := context.model, GgufModel):
        return GgufSequence(model, cast(GgmlInference, context.engine)).read
    if isinstance(model, LanguageModel):
        from harness.checks.logits.language import Pass  # It imports torch.
        from harness.modules import Fp64Model

        return Pass(Fp64Model(model.module)).read
    state = None

    def read(tokens: Sequence[int]) -> Array:
        nonlocal state
        logits, state = forward(model, tokens, state)
        return logits

    return read


def pieces(decode: Callable[[Sequence[int]], str], tokens: Sequence[int]) -> tuple[str, ...]:
    """The text of each token. A character that spans several tokens belongs to the last of them."""
    parts: list[str] = []
    start = 0
    for end in range(1, len(tokens) + 1):
        text = decode(tokens[start:end])
        unfinished = text.endswith("\ufffd") and end < len(tokens) and end - start < _LONGEST_CHARACTER
        parts.append("" if unfinished else text)
        start = start if unfinished else end
    return tuple(parts)
