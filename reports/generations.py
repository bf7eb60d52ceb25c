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
class Shown:
    spans: list[Span]
    reference: str | None
    ids: bool
    parts_at: int | None
    """The first token that is not the reference's."""


def show(generation: Generation) -> Shown:
    bad, count = set(generation.bad), len(generation.tokens)
    # Older results have the text, but not each token's share of it.
    whole = generation.text is not None and not generation.pieces and not bad
    ids = not generation.pieces and not whole
    first = min(bad, default=0)
    start = first - _CONTEXT if first >= _TOKENS_SHOWN else 0
    if whole:
        spans = [Span(clipped(generation.text or "", _LONGEST_SPAN))]
    else:
        pieces = [f"{token} " for token in generation.tokens] if ids else generation.pieces
        window = list(enumerate(pieces))[start : start + _TOKENS_SHOWN]
        spans = [Span(f"… ({start:,} tokens) … ")] * bool(start)
        for marked, group in itertools.groupby(window, lambda each: each[0] in bad):
            spans.append(Span(clipped("".join(piece for _, piece in group), _LONGEST_SPAN), marked))
        spans += [Span(" …")] * (start + _TOKENS_SHOWN < count)
    if generation.invalid_token is not None:
        spans.append(Span(f"[id {generation.invalid_token}]", True))

    if generation.sampling:  # The reference's text is greedy, so a sample differs from it by chance.
        return Shown(spans, None, ids, None)
    theirs, reference = generation.reference_tokens, generation.reference_text
    if theirs and (ids or reference is None):
        reference = " ".join(map(str, theirs[:_TOKENS_SHOWN])) + " …" * (len(theirs) > _TOKENS_SHOWN)
    pairs = enumerate(zip(generation.tokens, theirs, strict=False))
    parts_at = next((index for index, (ours, its) in pairs if ours != its), None)
    return Shown(spans, reference and clipped(reference, _LONGEST_SPAN), ids, parts_at)
