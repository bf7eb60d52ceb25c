"""Compares the prompt's tokens, and then the kind of model that the port is."""

from collections.abc import Sequence
from dataclasses import replace

from harness.checks.base import CheckContext, CheckResult
from harness.checks.original.rwkv import check_rwkv_port
from harness.core import Finding, status_of
from harness.workloads import Original

FEWEST_TOKENS = 72
"""A short prompt is continued, since a wrong rotary base shows only between tokens that are far apart."""
_NO_TOKENS = (
    "The tokenizer was not compared with the original's. That needs a text prompt, and both tokenizers."
)
_SHOWN_IDS = 6


def check_original(context: CheckContext, original: Original) -> CheckResult:
    room = min(FEWEST_TOKENS, context.model.context or FEWEST_TOKENS) - len(context.prompt)
    ids = min(context.model.vocab, original.model.vocab)
    tokens = [token % ids for token in (*context.prompt, *(original.passage * FEWEST_TOKENS)[: max(room, 0)])]
    if original.model.kind == "rwkv":
        result = check_rwkv_port(getattr(context.model, "rwkv", context.model), original.model, tokens)
    else:
        from harness.checks.original.language import check_language_port  # It imports torch.

        result = check_language_port(context, original.model, tokens)
    if context.model.vocab < original.used_ids:
        message = (
            f"The port has {context.model.vocab:,} ids, but the original's tokenizer has "
            f"{original.used_ids:,}. It cannot read or write the others, such as a chat's own tokens."
        )
        lost = Finding("mismatch", "warning", message, site="tokenizer", code="wrong_tokens")
        result = replace(result, findings=(*result.findings, lost))
    for number, (text, (own, wanted)) in enumerate(original.ids.items()):
        if own != wanted:
            findings = (_other_tokens(repr(text) if number else "the prompt", own, wanted), *result.findings)
            return replace(result, status=status_of(findings, decided=True), findings=findings)
    return result if original.ids else replace(result, notes=(*result.notes, _NO_TOKENS))


def _other_tokens(text: str, own: Sequence[int], wanted: Sequence[int]) -> Finding:
    position = next(
        (n for n, (x, y) in enumerate(zip(own, wanted, strict=False)) if x != y), min(len(own), len(wanted))
    )
    if own[1:] == wanted:
        how = f"It adds the start token {own[0]}, which the original's does not."
    elif own == wanted[1:]:
        how = f"It leaves out the start token {wanted[0]}."
    elif own[1:] == wanted[1:]:
        how = f"It starts with the token {own[0]}, and the original's with {wanted[0]}."
    else:
        shown = [list(ids[position:][:_SHOWN_IDS]) for ids in (own, wanted)]
        how = f"From token {position} it gives {shown[0]}, and the original's gives {shown[1]}."
    message = (
        f"The port's tokenizer gives other ids for {text} than the original's. {how} "
        "The conversion is the cause, not the quantisation or the backend."
    )
    return Finding("mismatch", "error", message, site="tokenizer", position=position, code="wrong_tokens")
