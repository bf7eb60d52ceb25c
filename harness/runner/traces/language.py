"""Writes and checks the trace of a transformers model, whose sites are its modules. This imports torch."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.backends import ForwardOutput
from harness.checks import CheckResult, ForwardCall, Progress
from harness.checks.ports import PortCheck, site_reader, window_for
from harness.core import FORMATS, Finding, Format
from harness.numerics import OWN_ERROR_LIMIT, Shortcut
from harness.original import INPUT, LOGITS
from harness.runner.traces.files import Trace
from harness.runner.traces.truth import require_small_enough
from harness.runner.traces.variants import MAY_BE_ROUNDING
from harness.workloads import BlockwiseModel
from reference import Floats, InputError, suggestion

_NAME = "The trace"
_CAUSES = (
    "A trace cannot show whether the cause is the port's code, its weights, their "
    "quantisation or its backend."
)
_ALL_SITES = "`crosscheck trace` writes a file with all of them."


def original_sites(model: BlockwiseModel, tokens: Sequence[int]) -> dict[str, Floats]:
    """Every site at every position, computed in fp64 and then rounded to fp32."""
    read, parts = site_reader(model, np.float32), list[dict[str, Floats]]()
    for call in model.calls_for(tokens, window_for(model)):
        parts.append(read(call))
        require_small_enough(sum(rows[0].nbytes for rows in parts[0].values()), len(tokens))
    widths = [{site: rows.shape[1] for site, rows in part.items()} for part in parts]
    sites = (site for site, width in widths[0].items() if all(x.get(site) == width for x in widths))
    return {site: np.concatenate([part[site] for part in parts]) for site in sites}


def as_rows(model: BlockwiseModel, name: str, values: NDArray[Any], positions: int) -> Floats:
    """The width of a row is checked once the model has run."""
    paths = [path for path, _ in model.module.named_modules() if path]
    if name != "head" and name.removesuffix(INPUT) not in paths:
        raise InputError(f"{name!r} is not a module of this model.{suggestion(name, paths)} {_ALL_SITES}")
    axes = [size for size in values.shape if size != 1]
    is_one_value_each = values.shape[-2:] == (positions, 1)
    rows = positions if is_one_value_each or (len(axes) > 1 and axes[0] == positions) else 1
    if not values.size or (name == "head" and values.size != rows * model.vocab):
        raise _wrong_shape(LOGITS if name == "head" else name, positions)
    with np.errstate(over="ignore"):
        return np.asarray(values, np.float32).reshape(rows, -1)


def _wrong_shape(site: str, positions: int) -> InputError:
    return InputError(
        f"{site} does not have the shape of that site in this model, or the model has "
        "no value there for each "
        f"token. Save {positions:,} rows, with the tokens as the first axis, or only "
        f"the last row. {_ALL_SITES}"
    )


def compare_language(
    trace: Trace, model: BlockwiseModel, dtype: Format, shortcuts: frozenset[Shortcut], progress: Progress
) -> CheckResult:
    trace, notes = trace.with_enough_digits(lambda site: dtype)
    tokens = trace.tokens
    if model.context and len(tokens) > model.context:
        raise InputError(
            f"The trace has {len(tokens):,} tokens, but the model reads at most {model.context:,}."
        )
    port = PortCheck(model, dtype, len(tokens), names_are_guessed=False)
    calls = [
        _call(trace, start, start + port.window_size, shortcuts)
        for start in range(0, len(tokens), port.window_size)
    ]
    for number, call in enumerate(calls):
        progress("checking the trace", number / len(calls))
        port.judge_steps([call])
        port.advance(_NAME, [call], shortcuts)
    known = {"head", *port.blocks.steps, *port.blocks.repeated}
    if unread := [site for site in trace.sites if site not in known]:
        raise _wrong_shape(unread[0], len(tokens))

    findings: list[Finding] = []
    if wrong := port.blocks.wrong_steps():
        progress("looking for the cause of a failure", 1.0)
        hint = _CAUSES if wrong[0].variant else _lower_precision(model, dtype, calls[0], port) or _CAUSES
        findings.append(port.blocks.finding(wrong, "the trace", "the original", hint))
    elif finding := port.logits.judge(_NAME).finding:
        findings.append(finding)
    result = port.result(findings)
    return replace(result, notes=(*notes, *result.notes))


def _call(trace: Trace, start: int, end: int, shortcuts: frozenset[Shortcut]) -> ForwardCall:
    tokens, total = trace.tokens[start:end], len(trace.tokens)
    sites = {
        site: rows[start:end] if len(rows) == total else rows
        for site, rows in trace.sites.items()
        if len(rows) == total or end >= total
    }
    logits = sites.pop("head", trace.sites["head"][:0])
    padding = np.zeros((len(tokens) - len(logits), logits.shape[1]), np.float32)
    padded = np.concatenate([padding, logits]) if len(padding) else logits
    return ForwardCall(tokens, ForwardOutput(padded, shortcuts, sites, hidden=tuple(range(len(padding)))))


def _lower_precision(model: BlockwiseModel, dtype: Format, call: ForwardCall, port: PortCheck) -> str | None:
    """Only a hint, and only if the first step that rounds is already wrong, at most tokens."""
    wrong = port.blocks.wrong_steps()[0]
    if np.median(wrong.step.own_errors) <= OWN_ERROR_LIMIT:
        return None
    if wrong.position >= len(call.tokens) or wrong.step.site not in list(port.blocks.steps)[:3]:
        return None
    for lower in (other for other in FORMATS.values() if other.digits < dtype.digits):
        (again := PortCheck(model, lower, len(call.tokens), names_are_guessed=False)).judge_steps([call])
        if not again.blocks.wrong_steps():
            return MAY_BE_ROUNDING.format(lower.name)
    return None
