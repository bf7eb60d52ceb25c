"""Turns the faults of a replay into findings: the root cause first, and nothing that only inherits."""

import math
from collections.abc import Iterable

from harness.backends import BadWrite
from harness.checks.layers.replay import SiteError
from harness.checks.layers.series import figure
from harness.checks.logits.judge import FLUSH_ADVICE, WIDER_RANGE
from harness.core import Code, Finding, Kind
from harness.numerics import OWN_ERROR_LIMIT, Arithmetic, Cause, layer_of

_KINDS: dict[Cause, Kind] = {"mismatch": "mismatch", "non_finite": "non_finite", "overflow": "overflow"}

_CODES: dict[Cause, Code] = {"checkpoint_dtype": "ln0_in_checkpoint_dtype", "fp16 flushing": "fp16_flushing"}


def site_findings(faults: Iterable[SiteError], arithmetic: Arithmetic, prompt_length: int) -> list[Finding]:
    def minor(fault: SiteError) -> bool:
        return fault.excess.allowed or fault.excess.cause == "checkpoint_dtype"

    ordered = sorted(
        faults, key=lambda each: (each.excess.allowed, minor(each), each.call, each.order, each.position)
    )
    errors = [fault for fault in ordered if not minor(fault)]

    # Cheaper arithmetic is one cause however many sites it touches; any other fault stands alone.
    groups: dict[tuple[Cause, bool, str, BadWrite | None], list[SiteError]] = {}
    for fault in ordered:
        cause = fault.excess.cause
        if not _inherits(fault, errors):
            key = (cause, fault.excess.allowed, fault.site if cause in _KINDS else "", fault.bad_write)
            groups.setdefault(key, []).append(fault)
    return [
        _finding(
            group[0], len(group) - 1, arithmetic, prompt_length, first=not _follows_an_error(group[0], errors)
        )
        for group in groups.values()
    ]


def _inherits(fault: SiteError, errors: list[SiteError]) -> bool:
    """An earlier error can push a value out of range. And the recurrence's output is made along with the
    state, so where a state was stored wrongly, there is no telling which value the output was made from."""
    if fault.excess.cause == "overflow":
        return _follows_an_error(fault, errors)
    state = fault.site.removesuffix("wkv") + "state"
    return not fault.bad_write and any(
        (other.site, other.position) == (state, fault.position) for other in errors
    )


def _follows_an_error(fault: SiteError, errors: list[SiteError]) -> bool:
    """Whether a wrong value could have reached this step."""
    return any(other.order < fault.order and other.position <= fault.position for other in errors)


def _finding(
    fault: SiteError, other_sites: int, arithmetic: Arithmetic, prompt_length: int, first: bool
) -> Finding:
    excess = fault.excess
    phase = "prefill" if fault.position < prompt_length else "decode"
    what = _describe_bad_write(fault.bad_write) if fault.bad_write else _describe(fault, arithmetic, first)
    message = f"{fault.site}, token {fault.position}: {what}"
    if other_sites:
        message += f" The same goes for {other_sites} more sites."
    return Finding(
        kind=_KINDS.get(excess.cause, "precision"),
        severity="warning" if excess.allowed else "error",
        message=message,
        layer=layer_of(fault.site),
        site=fault.site,
        position=fault.position,
        phase=phase,
        own_error=figure(excess.own_error),
        code=_CODES.get(excess.cause),
        element=None if fault.bad_write else excess.element,
        expected=excess.exact if math.isfinite(excess.exact) else None,
        tolerance=figure(OWN_ERROR_LIMIT * abs(excess.got - excess.exact) / excess.own_error),
    )


def _describe_bad_write(bad_write: BadWrite) -> str:
    elements = f"{bad_write.count:,} element{'s' if bad_write.count > 1 else ''}"
    if bad_write.how == "unwritten":
        return f"the step left {elements} unwritten, from element {bad_write.element}. Suspect its grid."
    return f"the step wrote {elements} {bad_write.how} of its buffer. Suspect a missing bounds check."


def _describe(fault: SiteError, arithmetic: Arithmetic, first: bool) -> str:
    excess, dtype = fault.excess, arithmetic.site_format(fault.site)
    element = f"element {excess.element} is {excess.got:.7g} and should be {excess.exact:.7g}"
    inputs = (
        "Its inputs were correct." if first else "It is judged on its own inputs, so this is a fault too."
    )
    if excess.bridged:
        inputs = "The fault is in this step, or in an unseen one since the last site shown."
    if excess.cause == "overflow":
        return f"a value or weight is beyond the range of {dtype.name}: {element}. {WIDER_RANGE}"
    if excess.cause == "non_finite":
        return f"finite inputs gave a result that is not finite: {element}. {inputs}"

    times = f"{excess.own_error:,.0f}" if 10 <= excess.own_error < 1e9 else f"{excess.own_error:.2g}"
    size = f"error is {times} × what {dtype.name} rounding allows."
    if excess.cause == "fp16 flushing":
        return f"{size} {FLUSH_ADVICE}"
    if excess.cause == "checkpoint_dtype" and arithmetic.stored:
        return (
            f"{size} The engine normalises the embedding in the checkpoint's own {arithmetic.stored.name}. "
            "That is too small to cause gibberish. To avoid it, save the checkpoint in fp32."
        )
    if excess.cause != "mismatch":
        if excess.allowed:
            return f"{size} It is within the error of {excess.cause}, which the backend's flags allowed."
        return f"{size} It has the size and spread of {excess.cause}, though no flag allowed that."

    if excess.gain is not None:
        detail = f"The result is {excess.gain:.5g} × what it should be"
    else:
        detail = f"{excess.elements_out} of {excess.elements} elements are off; {element}"
    tokens = "this token only" if excess.count == 1 else f"{excess.count} tokens"
    return f"{size} {inputs} {detail}. Seen at {tokens}."


def spoils_logits(finding: Finding) -> bool:
    """Later checks would only find such an error again. They allow for ln0's dtype, and so stay sharp."""
    kinds = ("mismatch", "precision", "non_finite", "overflow", "nondeterministic")
    return finding.severity == "error" and finding.kind in kinds and finding.code != "ln0_in_checkpoint_dtype"
