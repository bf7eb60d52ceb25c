"""Compares a language model's weights and blocks with its original's, and measures the cost of quantising.

The port is computed in fp64 here, from its own files: llama.cpp's graph, or the model that an MLX config
describes. So no backend takes part, and a mistake shows as clearly in 4 bits as in 32.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from harness.checks.base import CheckContext, CheckResult
from harness.checks.layers.language import window_for
from harness.checks.logits.language import Pass
from harness.checks.original.cost import Cost
from harness.checks.original.formats import Port, port_of
from harness.checks.original.ruin import language_ruin
from harness.checks.original.weights import PortWeights
from harness.checks.ports.blocks import BlockCheck, Sites, WrongStep
from harness.core import FP32, EngineFailure, Finding, first_few, status_of
from harness.modules import Fp64Model
from harness.numerics import running_order, thresholds
from harness.original import LOGITS
from harness.workloads import BlockwiseModel
from harness.workloads.language import with_weights
from reference import Model

_CONVERSION = "The conversion is the cause, not the quantisation or the backend."
_ONLY_IN_LONG_TEXTS = re.compile(r"window|layer_types|chunk_size$|factor$|original_max_position")
_SHOWN_SETTINGS = 4


def check_language_port(context: CheckContext, original: Model, tokens: Sequence[int]) -> CheckResult:
    model = cast(BlockwiseModel, original)
    port = port_of(context, model)
    weights = PortWeights(model, port, lambda share: context.progress("comparing the weights", 0.3 * share))
    findings = weights.findings()
    if weights.is_another_model and not weights.may_be_rescaled:
        return CheckResult("fail", tuple(findings))
    blocks = BlockCheck(with_weights(model, weights.of_port), FP32, len(tokens), port.names_are_guessed)
    unquantised, cost = Pass(Fp64Model(model.module)), Cost()
    first_window: tuple[Sequence[int], Sites] | None = None
    done = 0
    try:
        for window in [tokens] if model.recurrent else model.calls_for(tokens, window_for(model) // 2):
            context.progress(f"comparing the blocks at token {done}", 0.3 + 0.7 * done / len(tokens))
            blocks.add(window, sites := port.read(window))
            first_window, done = first_window or (window, sites), done + len(window)
            if weights.may_be_rescaled or (weights.types and not findings and not blocks.wrong_steps()):
                cost.add(sites[LOGITS], unquantised.read(window))
    except EngineFailure as failure:
        return CheckResult(status_of(findings, decided=False), tuple(findings), failure)

    rescaled = []
    if weights.may_be_rescaled and not cost.is_ruinous:
        rescaled, findings = [_rescaled(findings[0], cost)], []
    findings += _block_findings(blocks, weights, port)
    findings.sort(key=lambda x: running_order(x.layer, x.site == weights.embedding))
    is_converted_rightly = not findings
    if is_converted_rightly and first_window and cost.is_ruinous:
        context.progress("trying fewer quantised weights", 0.9)
        findings.append(language_ruin(model, weights, cost, *first_window))
    doubts = [*rescaled, *_not_compared(weights), *blocks.warnings()]
    if is_converted_rightly:
        doubts += _not_reached(model, port, len(tokens))
    return CheckResult(
        status_of(findings, decided=not doubts),
        (*findings, *doubts),
        notes=(*blocks.all_notes(), *port.notes),
        quantisation=cost.result() if is_converted_rightly else None,
    )


def _block_findings(blocks: BlockCheck, weights: PortWeights, port: Port) -> list[Finding]:
    def counts(wrong: WrongStep) -> bool:
        """With a weight that is not the port's own, only an error that quantising cannot cause does."""
        layer = weights.original.layer_of(wrong.step.module)
        if layer in weights.unpaired:
            return bool(np.median(wrong.step.relative) > thresholds.DECISIVE_SHARE)
        return layer not in weights.wrong_layers

    if not (wrong := list(filter(counts, blocks.wrong_steps()))):
        return []
    module = wrong[0].step.module
    settings = [sentence for _, sentence in port.other_settings()][:_SHOWN_SETTINGS]
    hints = [_CONVERSION, *settings, *(() if wrong[0].variant else weights.hints(module))]
    return [
        replace(blocks.finding(wrong, port.noun, "the original", " ".join(hints)), code="wrong_conversion")
    ]


def _rescaled(wrong: Finding, cost: Cost) -> Finding:
    message = (
        f"From {wrong.site} on, both norms and matrices differ from the original's, as they do after AWQ. "
        f"The logits are off by {cost.share:.0%} of their standard deviation. "
        "If no such method was used, the conversion is wrong, or --original is another model."
    )
    return replace(wrong, severity="warning", message=message)


def _not_reached(original: BlockwiseModel, port: Port, tokens: int) -> Iterator[Finding]:
    """A setting that differs, and whose effect starts after these tokens."""
    settings = [sentence for name, sentence in port.other_settings() if _ONLY_IN_LONG_TEXTS.search(name)]
    if settings and tokens <= (span := original.local_span or original.context or tokens):
        message = (
            f"{' '.join(settings[:_SHOWN_SETTINGS])} That changes nothing in these {tokens:,} tokens, but "
            f"it may in a longer text. Convert the model again, or check it with up to {span + 1:,} tokens."
        )
        yield Finding("mismatch", "warning", message, code="wrong_conversion")


def _not_compared(weights: PortWeights) -> Iterator[Finding]:
    if names := [name for names in weights.unpaired.values() for name in names]:
        message = (
            f"Not compared with the original: {first_few(names)}. Crosscheck does not know how these were "
            "converted, so only a gross error in their blocks would show."
        )
        yield Finding("precision", "warning", message)
