"""What the checks need for a GGUF file. In its layer check, the worker records every node of ggml's graph."""

import math
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from harness.backends import ForwardOutput, GgmlInference
from harness.checks.base import LONGEST_CALL, CheckContext, CheckResult, ForwardCall, chunks
from harness.checks.kinds import ModelKind, Reads, Sequences
from harness.checks.layers.findings import makes_logits_wrong
from harness.checks.layers.node_verdicts import NodeVerdicts
from harness.checks.layers.report import RunDrift, relative
from harness.checks.layers.runs import FIRST, HIDDEN, UNTRACED, LayerCheck
from harness.checks.layers.series import figure
from harness.checks.layers.tracing import TRACE_BYTES
from harness.checks.logits.ggml import GgufLogits, GgufSequence
from harness.checks.logits.judge import LogitJudge, LogitVerdict
from harness.core import EngineFailure, Finding, Status, errors_first, first_few, status_of
from harness.ggml import LAYER_OUTPUT, LlamaSettings, Node
from harness.numerics import judge_drift, thresholds
from harness.workloads import GgufModel
from reference import Array, Floats

LARGE_BATCH = 72
"""Backends switch to other kernels at up to 64 tokens. This also leaves their last tile partly empty."""
_SMALL_BATCH = 8
"""A short message in a long chat takes other kernels than prefill and decode do. In the CPU's flash
attention, one thread then sums over the whole context in fp16."""
_ATTENTION_OVERFLOW = ("not_finite", "ggml.FLASH_ATTN_EXT")
"""A finding's code and op. Other settings may well avoid it, so they are tried."""
_BETWEEN_NODES = (
    "No node was wrong on its own inputs. Look for a bad copy to the device, or overwritten memory."
)


class _NodeCheck(LayerCheck):
    def __init__(self, context: CheckContext) -> None:
        model = cast(GgufModel, context.model)
        room = (model.context or math.inf) - len(context.prompt) - context.tokens
        extra = int(min(LARGE_BATCH, room)) if len(context.prompt) < LARGE_BATCH else 0
        rng = np.random.default_rng([context.seed, 6])
        # Untraced runs take little time beside checking every node.
        super().__init__(replace(context, full=True), rng.integers(model.vocab, size=extra).tolist())
        self.model, self.engine = model, cast(GgmlInference, context.engine)
        operands = sum(sum(x.shape[-2:]) for x in model.weights.values() if len(x.shape) > 1)
        per_token = 4 * (operands + 16 * model.vocab)
        self.window_size = int(np.clip(TRACE_BYTES // per_token, LARGE_BATCH, LONGEST_CALL))

        self.nodes = NodeVerdicts(model, self.engine, self.positions, len(context.prompt))
        self.reference = GgufLogits(context, self._compare_layer)
        self.logits = LogitJudge(self.reference, context.arithmetic.dtype)
        self.drift = RunDrift(model.layers, self.positions)
        self.layer_outputs: dict[int, list[Floats]] = defaultdict(list)
        """By layer: a row for each token that the reference has yet to read."""
        self.compared: dict[int, int] = defaultdict(int)

    def prefill(self) -> list[Sequence[int]]:
        """In as few calls as possible, as llama.cpp's programs do. But a long prompt ends in a small one."""
        prompt = self.context.prompt
        if len(prompt) < LARGE_BATCH + _SMALL_BATCH:
            return chunks(prompt, self.window_size)
        return [*chunks(prompt[:-_SMALL_BATCH], self.window_size), prompt[-_SMALL_BATCH:]]

    def run(self) -> CheckResult:
        return replace(super().run(), node=self.nodes.saved, ops=self.nodes.tally.results())

    def trace(self, tokens: Sequence[int]) -> ForwardOutput:
        def keep_layer_output(node: Node) -> None:
            if match := LAYER_OUTPUT.fullmatch(node.name):
                self.layer_outputs[int(match[1])] += list(
                    node.result.host().values().reshape(len(tokens), -1)
                )

        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "nodes")
            try:
                output = self.engine.trace_nodes("traced", tokens, path)
            except EngineFailure as failure:
                self.nodes.read(path, len(tokens), keep_layer_output)
                raise self.nodes.located(failure) from None
            self.nodes.read(path, len(tokens), keep_layer_output)
        return output

    def _check_window(self, calls: list[ForwardCall]) -> None:
        try:
            super()._check_window(calls)
        except EngineFailure as failure:  # The reference asks the engine for its graph.
            self.failure = failure

    def judge_steps(self, calls: list[ForwardCall]) -> None:
        self.nodes.flush()

    def _compare_layer(self, node: Node, exact: Array) -> None:
        if (match := LAYER_OUTPUT.fullmatch(node.name)) and (
            rows := self.layer_outputs[layer := int(match[1])]
        ):
            count = exact.size // len(rows[0])
            actual, rows[:count] = np.array(rows[:count]), []
            if actual.size == exact.size:
                drift = relative(actual, exact.reshape(actual.shape))
                self.drift.outputs[layer].add(self.compared[layer], drift)
                self.compared[layer] += count

    def findings(self) -> list[Finding]:
        findings = self.nodes.findings()
        if not self.failure and not self.nodes.tally.on_device:
            detail = "ran none of this model's nodes: llama.cpp left them all to the CPU."
            self.failure = EngineFailure.unsupported(detail)
        if not self.failure and not any(map(makes_logits_wrong, findings)):
            first = self.logits.judge(FIRST)
            if (finding := first.finding) and (first.correct is False or finding.code == "ruined_by_setting"):
                hint = "" if finding.code or self.nodes.ops.not_checked else f" {_BETWEEN_NODES}"
                findings.append(replace(finding, message=finding.message + hint))
        findings = list(errors_first(findings))
        if not self.failure and findings and (findings[0].code, findings[0].op) == _ATTENTION_OVERFLOW:
            findings[0] = self._with_remedy(findings[0])
        return findings

    def _with_remedy(self, finding: Finding) -> Finding:
        if not ((shares := self.logits.shares(FIRST)) > thresholds.DECISIVE_SHARE).any():
            return finding
        return replace(finding, message=f"{finding.message} {self.reference.ruin.remedy(shares).advice}")

    def _untraced_findings(self, untraced: LogitVerdict) -> list[Finding]:
        """A setting is not blamed for ruin that the traced run, with the same setting, is far from."""
        ruin = untraced.finding
        if not ruin or ruin.code != "ruined_by_setting":
            return super()._untraced_findings(untraced)
        doubt = self.compare_with_traced(None)
        return [doubt if doubt and doubt.severity == "error" else ruin]

    def compare_with_traced(self, result: CheckResult | None) -> Finding | None:
        """Untraced runs may fuse nodes, so their bits may differ. But every node of the traced run was right,
        so its drift is a tighter measure than the simulation's."""
        traced, untraced = (self.logits.recorded(name)[:, 0] for name in (FIRST, UNTRACED))
        read = len(self.context.prompt)
        generated = read + self.context.tokens
        # Each uses other kernels.
        phases = {
            "prefill": slice(read),
            "decode": slice(read, generated),
            "a large batch": slice(generated, None),
        }
        verdicts = {
            phase: judge_drift(np.median(untraced[rows]), [np.median(traced[rows])])
            for phase, rows in phases.items()
            if len(traced[rows]) >= thresholds.FEWEST_POSITIONS
        }
        # An error in any phase comes before a warning.
        for phase, verdict in sorted(verdicts.items(), key=lambda pair: pair[1].correct is not False):
            if (ratio := verdict.ratios.item()) > thresholds.SUSPICIOUS_DRIFT:
                message = f"In {phase}, the untraced run drifts {ratio:.2g} times as far as the traced run."
                if verdict.correct is False:
                    return Finding("mismatch", "error", f"{message} {HIDDEN}")
                return Finding("precision", "warning", f"{message} A fused kernel may be slightly wrong.")
        return None

    def result(self, findings: tuple[Finding, ...], untraced: LogitVerdict) -> CheckResult:
        nodes, findings = self.nodes, tuple(dict.fromkeys(findings))  # Several runs may show the same ruin.
        report = self.drift.report(nodes.ops, nodes.own_error_site, figure(nodes.own_error), sites=())
        status = status_of(findings, decided=all(x.code != "ruined_by_setting" for x in findings))
        notes = (*self._cost_of_settings(status), *nodes.tally.notes())
        if ops := sorted(cast(GgufSequence, self.reference.sequence).left_to_cpu):
            notes += (f"The reference's logits rely on llama.cpp's own CPU kernels for {first_few(ops)}.",)
        return CheckResult(status, findings, layers=report, coverage=nodes.tally.coverage(), notes=notes)

    def _cost_of_settings(self, status: Status) -> Iterator[str]:
        flags = LlamaSettings.recorded_in(cast(Any, self.engine).settings()).flags(LlamaSettings())
        if flags and status == "pass":
            shares = self.logits.shares(FIRST)
            yield (
                f"With {flags}, the logits are off by {np.median(shares):.1%} of their standard deviation, "
                f"and at most by {shares.max():.1%}. That is the cost of all rounding, and no error."
            )


def _reads(context: CheckContext, cached_tokens: int) -> Reads:
    """An embedding counts only if the head is tied to it."""
    model = cast(GgufModel, context.model)
    read = {name: x for name, x in model.weights.items() if len(x.shape) > 1 and "_embd" not in name}
    read.setdefault("output.weight", model.weights["token_embd.weight"])
    shares = {name: model.active_experts if "_exps" in name else 1 for name in read}
    weights = sum(shares[name] * x.size for name, x in read.items())
    total = sum(shares[name] * x.data.size for name, x in read.items())
    return Reads(int(weights), int(total), grows=not model.rwkv)


def _logits(context: CheckContext, sequences: Sequences) -> Callable[[], GgufLogits]:
    precomputed = GgufSequence.read_ahead(context, sequences)
    return lambda: GgufLogits(context, precomputed=precomputed)


GGUF = ModelKind(
    check_layers=lambda context: _NodeCheck(context).run(),
    logits=_logits,
    reader=lambda model, engine: GgufSequence(model, engine).read,
    reads=_reads,
    reference_cost=8,  # It dequantises the weights.
)
