"""What the checks need for a language model in MLX. Each module is compared with transformers' in fp64."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from harness.backends import ForwardOutput
from harness.checks.base import LONGEST_CALL, CheckContext, CheckResult, ForwardCall
from harness.checks.kinds import Reads
from harness.checks.layers.findings import makes_logits_wrong
from harness.checks.layers.language import LANGUAGE
from harness.checks.layers.nodes import LARGE_BATCH
from harness.checks.layers.runs import FIRST, LayerCheck
from harness.checks.layers.series import figure
from harness.checks.logits.judge import LogitVerdict
from harness.checks.ports.blocks import WrongStep
from harness.checks.ports.check import PortCheck
from harness.core import EngineFailure, Finding, errors_first, first_few
from harness.mlx_ops import MlxVerdict, WrongOp
from harness.numerics import Shortcut
from harness.original import INPUT, LOGITS
from harness.workloads import MlxModel, common_path
from harness.workloads.language import embedding_and_head
from reference import Array

_TOKENS_FOR_EACH_EXPERT = 5
"""Metal has another kernel for experts that get at least 4 tokens each."""
_DECODE_CALLS_BY_OP = 2
_NOT_THE_BACKEND = (
    "Every MLX op there was right on its own inputs, so the backend is not the cause. mlx-lm's code for this "
    "model, or its reading of config.json, differs from that of transformers."
)
_ROUNDED_STATE = (
    " It may keep this model's state in 16 bits, as it does Mamba's, where transformers uses fp32. "
    "If so, the run passes with --dtype fp32."
)


class _MlxCheck(LayerCheck):
    def __init__(self, context: CheckContext) -> None:
        model = cast(MlxModel, context.model)
        room = (model.context or np.inf) - len(context.prompt) - context.tokens
        large = np.clip(_TOKENS_FOR_EACH_EXPERT / _active_experts(model), LARGE_BATCH, LONGEST_CALL)
        extra = int(min(large, room)) if len(context.prompt) < 2 * large else 0
        batch = np.random.default_rng([context.seed, 6]).integers(model.vocab, size=extra).tolist()
        super().__init__(replace(context, full=True), model.calls_for(batch, extra)[0] if batch else ())
        self.model, self.engine = model, cast(Any, context.engine)
        self.port = PortCheck(model, context.arithmetic.dtype, self.positions, names_are_guessed=True)
        self.window_size, self.blocks = self.port.window_size, self.port.blocks
        self.calls: list[Sequence[int]] = []
        self.in_transformers = {common_path(path): path for path, _ in model.module.named_modules()}
        self.in_mlx: dict[str, str] = {}
        """By a module's path in transformers."""

    def prefill(self) -> list[Sequence[int]]:
        prompt = self.context.prompt
        longest = min(LONGEST_CALL, -(-2 * len(prompt) // 3))
        return replace(self.model, recurrent=False).calls_for(prompt, longest)

    def trace(self, tokens: Sequence[int]) -> ForwardOutput:
        output: ForwardOutput = self.engine.trace_modules("traced", tokens)
        sites = {}
        for site, rows in output.sites.items():
            path = site.removesuffix(INPUT)
            if own := self.in_transformers.get(common_path(path)):
                self.in_mlx[own] = path
                sites[own + site.removeprefix(path)] = rows
        return replace(output, sites=sites)

    def _check_window(self, calls: list[ForwardCall]) -> None:
        try:
            super()._check_window(calls)
        except EngineFailure as failure:  # The model does not run in fp64.
            self.failure = failure

    def judge_steps(self, calls: list[ForwardCall]) -> None:
        self.calls += [call.tokens for call in calls]
        self.port.judge_steps(calls)
        self.logits = self.port.logits

    def advance(self, calls: list[ForwardCall], shortcuts: frozenset[Shortcut]) -> Array:
        return self.port.advance(FIRST, calls, shortcuts)

    def findings(self) -> list[Finding]:
        wrong = self.blocks.wrong_steps()
        findings = [self._with_cause(wrong)] if wrong else self._ops_of_first_block()
        if not self.failure and not any(map(makes_logits_wrong, findings)):
            first = self.logits.judge(FIRST)
            findings += [first.finding] if first.finding and first.correct is False else []
        return list(errors_first(findings))

    def _check_ops(self, calls: Sequence[Sequence[int]], layer: int | None) -> MlxVerdict | None:
        """Of one block, or of all the model. None if the engine failed."""
        if self.failure:
            return None
        self.context.progress("checking single ops", 0.9)
        try:
            return self.engine.first_wrong_op(calls, self.in_mlx.get(f"{self.model.blocks}.{layer}"))
        except EngineFailure as failure:
            self.failure = failure
            return None

    def _ops_of_first_block(self) -> list[Finding]:
        """An op's tolerance is tighter than a module's, and most kernels serve every block alike."""
        first = len(self.prefill()) + _DECODE_CALLS_BY_OP
        calls = self.calls[:first] + [call for call in self.calls[first:] if len(call) > 1]
        verdict = self._check_ops(calls, 0)
        return [self._op_finding(verdict.wrong)] if verdict and verdict.wrong else []

    def _with_cause(self, wrong: list[WrongStep]) -> Finding:
        ends = np.cumsum([len(call) for call in self.calls])
        calls = self.calls[: int(np.searchsorted(ends, wrong[0].position, "right")) + 1]
        verdict = self._check_ops(calls, self.model.layer_of(wrong[0].step.module))
        cause, is_code = "", False
        if verdict and verdict.imprecise and not wrong[0].variant:
            cause = f"This may be the cause: {self._op_finding(verdict.imprecise).message}"
        elif verdict and verdict.not_checked and not wrong[0].variant:
            cause = (
                "No MLX op there was found wrong, but "
                f"{first_few(list(verdict.not_checked))} was not checked."
            )
        elif verdict:
            cause, is_code = _NOT_THE_BACKEND, True
            if self.model.recurrent and self.context.arithmetic.dtype.size < 4 and not wrong[0].variant:
                cause += _ROUNDED_STATE
        finding = self.blocks.finding(wrong, "MLX", "transformers", cause)
        if verdict and verdict.wrong:
            return replace(self._op_finding(verdict.wrong), other_sites=finding.other_sites)
        return replace(finding, code="wrong_conversion") if is_code and not finding.code else finding

    def _op_finding(self, op: WrongOp) -> Finding:
        error, path = op.verdict.wrong, op.module
        assert error
        while path and common_path(path) not in self.in_transformers:
            path = path.rpartition(".")[0]
        site = self.in_transformers[common_path(path)] or LOGITS
        cause = " Its inputs were correct, so the backend is the cause." if error.is_backend_error else ""
        return Finding(
            error.kind,
            error.severity,
            f"{site}, token {op.position}: {op.verdict.headline}. {error.detail}{cause}",
            layer=self.model.layer_of(site),
            site=site,
            position=op.position,
            op=op.verdict.op,
            own_error=error.own_error and figure(error.own_error),
            code=error.code,
        )

    def result(self, findings: tuple[Finding, ...], untraced: LogitVerdict) -> CheckResult:
        return self.port.result(findings)


def _active_experts(model: MlxModel) -> float:
    """The share of its experts that one token uses."""
    stacks = [shape[0] for name, shape in model.shapes.items() if len(shape) == 3 and "experts" in name]
    config = model.module.config.get_text_config()
    return getattr(config, "num_experts_per_tok", 1) / stacks[0] if stacks else 1.0


def _reads(context: CheckContext, cached_tokens: int) -> Reads:
    """From the files' tensors. An embedding counts only if the head is tied to it."""
    model = cast(MlxModel, context.model)
    embedding, head = (common_path(name or "") for name in embedding_and_head(model.module))
    tensors = {common_path(name): x for name, x in model.tensors.items() if len(x.shape) > 1}
    read = [name for name in tensors if name[0].isdigit()] + [head if head in tensors else embedding]
    shares = {
        name: _active_experts(model) if ".experts." in name else 1.0 for name in read if name in tensors
    }
    size = context.arithmetic.dtype.size
    weights = sum(share * tensors[name].size for name, share in shares.items())
    total = sum(
        share * getattr(tensors[name], "nbytes", size * tensors[name].size) for name, share in shares.items()
    )
    return Reads(int(weights), int(total))


MLX = replace(LANGUAGE, check_layers=lambda context: _MlxCheck(context).run(), reads=_reads, reference_cost=8)
