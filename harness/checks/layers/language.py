"""What the checks need for a transformers model. In its layer check, the worker checks each op it runs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import cast

import numpy as np
from torch import Tensor

from harness.backends import ForwardOutput, LanguageInference
from harness.checks.base import LONGEST_CALL, CheckContext, CheckResult, ForwardCall
from harness.checks.kinds import ModelKind, Reads, Sequences
from harness.checks.layers.findings import makes_logits_wrong
from harness.checks.layers.module_drift import ModuleDrift
from harness.checks.layers.module_ops import ModuleOps
from harness.checks.layers.report import RunDrift
from harness.checks.layers.runs import FIRST, LayerCheck
from harness.checks.layers.series import figure
from harness.checks.layers.tracing import TRACE_BYTES
from harness.checks.logits.base import ReferenceLogits
from harness.checks.logits.judge import LogitJudge, LogitVerdict
from harness.checks.logits.language import LanguageReference, Pass
from harness.core import FP16, EngineFailure, Finding, Module, Site, errors_first, rare_collections, status_of
from harness.modules import NO_WRONG_OP, Fp64Model, beyond_range, do_not_fit, largest_jump
from harness.workloads import LanguageModel
from harness.workloads.language import cache_size

_OUTPUTS_PER_LAYER = 24
"""About how many times a layer's width all its modules' outputs add up to."""


def window_for(model: LanguageModel) -> int:
    """How many tokens' activations are held at once."""
    per_token = 4 * (model.layers * _OUTPUTS_PER_LAYER * model.width + 16 * model.vocab)
    return int(np.clip(TRACE_BYTES // per_token, 8, LONGEST_CALL))


class _LanguageCheck(LayerCheck):
    def __init__(self, context: CheckContext) -> None:
        super().__init__(context)
        model = cast(LanguageModel, context.model)
        self.model, self.engine = model, cast(LanguageInference, context.engine)
        self.window_size = window_for(model)
        self.ops = ModuleOps(
            lambda call: model.layer_of(call.module or ""), self.positions, len(context.prompt)
        )
        self.drift = RunDrift(model.layers, self.positions)
        self.module_drift = ModuleDrift(model, self.drift)
        reference = LanguageReference(model, context.arithmetic.dtype).logits(self.module_drift.comparing)
        self.logits = LogitJudge(reference, context.arithmetic.dtype)
        self.tokens: list[int] = []
        self._ops_checked = 0
        """In tokens."""
        self.modules: tuple[Module, ...] = ()
        dtype, peaks = context.arithmetic.dtype, model.contents[1]
        weights = (
            (name, x) for name, x in model.module.named_parameters() if peaks.get(name, 0) > dtype.largest
        )
        self.too_large = beyond_range(weights, dtype)

    def prefill(self) -> list[Sequence[int]]:
        longest = self.window_size if self.model.recurrent else len(super().prefill()[0])
        return self.model.calls_for(self.context.prompt, longest)

    def trace(self, tokens: Sequence[int]) -> ForwardOutput:
        output = self.engine.trace_modules("traced", tokens)
        self.tokens += tokens
        if output.ops and output.ops.has_new_error:
            self._add_checked_ops()
            self.context.announce(self.ops.findings(after_overflow=bool(self.ops.overflows)))
        return output

    def _add_checked_ops(self) -> None:
        with rare_collections():
            checked = self.engine.checked_ops()
        for length, ops in checked.calls:
            self.ops.add(ops, self._ops_checked, length)
            self._ops_checked += length
        self.modules = checked.modules

    def judge_steps(self, calls: list[ForwardCall]) -> None:
        self.module_drift.calls = calls
        try:
            self._add_checked_ops()
        except EngineFailure as failure:
            self.failure = self.failure or failure

    def findings(self) -> list[Finding]:
        if self.failure:
            return self.ops.findings()
        overflow = self._weights_overflow() or (self._overflow() if self.ops.overflows else None)
        findings = self.ops.findings(after_overflow=bool(overflow))
        if overflow:
            findings = [overflow, *(finding for finding in findings if finding.code != "nan_in_fp64_too")]
        if (
            not any(map(makes_logits_wrong, findings))
            and (first := self.logits.judge(FIRST)).correct is False
        ):
            assert first.finding
            findings.append(self._with_cause(first.finding, findings))
        return list(errors_first(findings))

    def _weights_overflow(self) -> Finding | None:
        """They were cast when they were loaded, which is not traced."""
        if not self.too_large or self.logits.judge(FIRST, thorough=False).correct is not False:
            return None
        if self.ops.has_error and not self.ops.met_infinity:  # The wrong op explains the logits.
            return None
        site, cause = next(iter(self.too_large)), do_not_fit(self.too_large, self.context.arithmetic.dtype)
        message = f"{cause} Use bf16 or fp32."
        return Finding("overflow", "error", message, self.model.layer_of(site), site, code="overflow")

    def _overflow(self) -> Finding | None:
        self.context.progress("trying modules in fp32", 0.9)
        try:
            for end in dict.fromkeys((max(self.ops.overflows[0], self.window_size), self.ops.overflows[-1])):
                if finding := self.engine.explain_overflow(self.tokens[:end]):
                    return replace(finding, layer=self.model.layer_of(finding.site or ""))
                if end >= self.ops.overflows[-1]:
                    break
        except EngineFailure as failure:
            self.failure = failure
        return None

    def _with_cause(self, finding: Finding, warnings: list[Finding]) -> Finding:
        """For logits that are wrong although no op is."""
        if nan := next((other for other in warnings if other.code == "nan_in_fp64_too"), None):
            finding = replace(finding, site=finding.site or nan.site)
        elif finding.kind != "overflow" and self.module_drift.worst:
            site, hint = largest_jump(self.module_drift.worst, self.context.arithmetic.dtype.roundoff)
            finding = replace(finding, message=f"{finding.message} {hint} {NO_WRONG_OP}", site=site)
        return replace(finding, layer=self.model.layer_of(finding.site or ""))

    def result(self, findings: tuple[Finding, ...], untraced: LogitVerdict) -> CheckResult:
        ops, drift = self.ops, self.module_drift
        ran_ops = {module.name for module in self.modules}
        containers = [self._container(name) for name in drift.worst if name not in ran_ops]
        too_large = {name.rpartition(".")[0]: value for name, value in self.too_large.items()}
        modules = tuple(
            replace(
                module,
                drift=figure(drift.worst.get(module.name, np.nan)),
                largest_value=too_large.get(module.name, module.largest_value),
            )
            for module in (*self.modules, *containers)
        )
        measured = [module for module in modules if module.own_error is not None or module.wrong_calls]
        worst = max(measured, key=lambda x: np.inf if x.own_error is None else x.own_error, default=None)
        site, own_error = (worst.name, worst.own_error) if worst else (None, None)
        report = self.drift.report(ops, site, own_error, filter(None, map(self._site, modules)))
        left_out = ops.results() if ops.not_checked else ()
        return CheckResult(
            status_of(findings, decided=True), findings, layers=report, modules=modules, ops=left_out
        )

    def _container(self, name: str) -> Module:
        found = dict(self.model.module.named_modules()).get(name, self.model.module)
        return Module(name, type(found).__name__, 0, None, None, None)

    def _site(self, module: Module) -> Site | None:
        """Its value is one that fp16 would have to hold. A model computes others in fp32 on purpose."""
        of_output = self.module_drift.largest.get(module.name)
        largest = module.largest_value if module.dtype == FP16.name else of_output
        if largest is None or not module.calls:
            return None
        return Site(module.name, module.own_error, figure(largest), self.model.layer_of(module.name))


class _Counting(Fp64Model):
    def product(self, x: Tensor, matrix: Tensor) -> Tensor:
        return x.new_zeros(len(x), matrix.shape[1])


def _reads(context: CheckContext, cached_tokens: int) -> Reads:
    """Counted in a pass, so a tied head counts once, and an embedding or an idle expert not at all."""
    model = cast(LanguageModel, context.model)
    first = Pass(_Counting(model.module))
    first.read([0])
    weights = first.model.weights_multiplied
    cached = cache_size(first.stream) * (1 if model.recurrent else cached_tokens)
    return Reads(weights, (weights + cached) * context.arithmetic.dtype.size)


def _logits(context: CheckContext, sequences: Sequences) -> Callable[[], ReferenceLogits]:
    reference = LanguageReference(cast(LanguageModel, context.model), context.arithmetic.dtype)
    reference.read_ahead(sequences)
    return reference.logits


LANGUAGE = ModelKind(
    check_layers=lambda context: _LanguageCheck(context).run(),
    logits=_logits,
    reader=lambda model, engine: Pass(Fp64Model(model.module)).read,
    reads=_reads,
)
