"""Turns the faults of a replay into findings: the root cause first, and nothing that only inherits."""

import math
from collections.abc import Iterable

from harness.backends import BadWrite
from harness.checks.layers.causes import CauseGroup, group_by_cause
from harness.checks.layers.replay import SiteError
from harness.checks.layers.series import figure
from harness.checks.logits.judge import FLUSH_ADVICE, WIDER_RANGE
from harness.core import Code, Finding, Kind, counted, describe_wrong_values, first_few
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

    return [
        _finding(group, arithmetic, prompt_length, first=not _follows_an_error(group.first, errors))
        for group in group_by_cause([fault for fault in ordered if not _inherits(fault, errors)])
    ]


def _inherits(fault: SiteError, errors: list[SiteError]) -> bool:
    """An earlier error can push a value out of range. And the recurrence's output is made along with the
    state, so where a state was stored wrongly, there is no telling which value the output was made from."""
    if fault.excess.cause == "overflow":
        return _follows_an_error(fault, errors)
    if fault.excess.allowed and any(other.site == fault.site for other in errors):
        return True  # At some tokens, that site's error is small enough to pass for cheaper arithmetic.
    state = fault.site.removesuffix("wkv") + "state"
    return not fault.bad_write and any(
        (other.site, other.position) == (state, fault.position) for other in errors
    )


def _follows_an_error(fault: SiteError, errors: list[SiteError]) -> bool:
    """Whether a wrong value could have reached this step."""
    return any(other.order < fault.order and other.position <= fault.position for other in errors)


def _finding(group: CauseGroup, arithmetic: Arithmetic, prompt_length: int, first: bool) -> Finding:
    fault, excess = group.first, group.first.excess
    phase = "prefill" if fault.position < prompt_length else "decode"
    what = _describe_bad_write(fault.bad_write) if fault.bad_write else _describe(fault, arithmetic, first)
    message = f"{fault.site}, token {fault.position}: {what}"
    if others := group.other_sites:
        message += f" Also seen at {counted(len(others), 'other site')}: {first_few(others)}."
        if group.shared_op:
            message += f" All of these use {group.shared_op}."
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
        other_sites=others,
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
    excess, dtype = fault.excess, arithmetic.site_format(fault.site).name
    values = describe_wrong_values(
        excess.elements_out, excess.elements, excess.exact, excess.got, excess.gain
    )
    if excess.bridged:
        inputs = "The error is in this step, or in one before it that the engine does not record."
    elif first:
        inputs = "Its inputs were correct."
    else:
        inputs = "This is a separate error: the step was checked on the inputs that it really had."
    if excess.cause == "overflow":
        return f"a value or weight is too large for {dtype}. {values} {WIDER_RANGE}"
    if excess.cause == "non_finite":
        return f"finite inputs gave NaN or infinity in {dtype}. {values} {inputs}"
    if excess.cause == "mismatch":
        tokens = "this token only" if excess.count == 1 else f"{excess.count:,} tokens"
        return f"the result is wrong in {dtype}, at {tokens}. {values} {inputs}"
    if excess.cause == "fp16 flushing":
        why = FLUSH_ADVICE
    elif excess.cause == "checkpoint_dtype" and arithmetic.stored:
        why = (
            f"The engine normalises the embedding in the checkpoint's own dtype, {arithmetic.stored.name}. "
            "That error is too small to cause gibberish. To avoid it, save the checkpoint in fp32."
        )
    elif excess.allowed:
        why = f"That is normal for {excess.cause}, which the backend's flags allowed."
    else:
        why = f"The error looks like {excess.cause}, but no flag allowed that."
    return f"the result is less precise than {dtype} should be. {values} {why}"


def spoils_logits(finding: Finding) -> bool:
    """Later checks would only find such an error again. They allow for ln0's dtype, and so stay sharp."""
    kinds = ("mismatch", "precision", "non_finite", "overflow", "nondeterministic")
    return finding.severity == "error" and finding.kind in kinds and finding.code != "ln0_in_checkpoint_dtype"
