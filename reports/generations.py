"""A generation as the spans that a page shows, with its bad tokens marked."""

import itertools
from dataclasses import dataclass

from harness.core import Generation
from reports.words import clipped

_TOKENS_SHOWN = 300
_CONTEXT = 60
"""Tokens shown before a first bad token that would otherwise be cut off."""
_LONGEST_SPAN = 2000


@dataclass(frozen=True)
class Span:
    text: str
    bad: bool = False


@dataclass(frozen=True)
class Excerpt:
    spans: list[Span]
    reference: str | None
    ids: bool
    """Whether it shows token ids, for lack of text."""
    first_difference: int | None
    """The index of the first token that differs from the reference's."""


def excerpt(generation: Generation) -> Excerpt:
    bad = set(generation.bad)
    # Older results have the text, but not each token's piece of it.
    whole = generation.text is not None and not generation.pieces and not bad
    ids = not generation.pieces and not whole
    first = min(bad, default=0)
    start = first - _CONTEXT if first >= _TOKENS_SHOWN else 0
    if whole:
        spans = [Span(clipped(generation.text or "", _LONGEST_SPAN))]
    else:
        pieces = [f"{token} " for token in generation.tokens] if ids else generation.pieces
        window = list(enumerate(pieces))[start : start + _TOKENS_SHOWN]
        spans = [Span(f"… ({start:,} tokens) … ")] if start else []
        for marked, group in itertools.groupby(window, lambda pair: pair[0] in bad):
            spans.append(Span(clipped("".join(piece for _, piece in group), _LONGEST_SPAN), marked))
        if start + _TOKENS_SHOWN < len(generation.tokens):
            spans.append(Span(" …"))
    if generation.invalid_token is not None:
        spans.append(Span(f"[id {generation.invalid_token}]", True))

    if generation.sampling:  # The reference's text is greedy, so a sample differs from it by chance.
        return Excerpt(spans, None, ids, None)
    tokens, reference = generation.reference_tokens, generation.reference_text
    if tokens and (ids or reference is None):
        reference = " ".join(map(str, tokens[:_TOKENS_SHOWN])) + (" …" if tokens[_TOKENS_SHOWN:] else "")
    pairs = enumerate(zip(generation.tokens, tokens, strict=False))
    difference = next((index for index, (actual, expected) in pairs if actual != expected), None)
    return Excerpt(spans, reference and clipped(reference, _LONGEST_SPAN), ids, difference)
