"""What the checks need for RWKV. Its layer check replays every recorded site in fp64."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from harness.backends import BadWrite, ForwardOutput
from harness.checks.base import CheckContext, CheckResult, ForwardCall
from harness.checks.kinds import ModelKind, Reads
from harness.checks.layers.departures import departures, with_its_eps
from harness.checks.layers.findings import makes_logits_wrong, site_findings
from harness.checks.layers.nodes import LARGE_BATCH
from harness.checks.layers.replay import SiteError
from harness.checks.layers.runs import FIRST, LayerCheck
from harness.checks.layers.tracing import TraceJudge, window_size
from harness.checks.layers.window import gather
from harness.checks.logits.judge import LogitVerdict
from harness.checks.logits.rwkv import RwkvLogits
from harness.core import Finding, status_of
from harness.numerics import MlxArithmetic, OutOfTolerance, Quantised, Shortcut, as_packed, shares
from reference import Array, Model, forward


class _RwkvCheck(LayerCheck):
    def __init__(self, context: CheckContext, last_call: Sequence[int] = ()) -> None:
        super().__init__(context, last_call)
        self.window_size = window_size(context.model)
        self.steps = TraceJudge(context.model, context.arithmetic, self.positions, FIRST)
        self.logits = self.steps.logits
        self.bad_writes: dict[tuple[str, str], tuple[BadWrite, int, int]] = {}
        """The first of each kind at each site, with its call and position."""
        self.calls_checked = 0

    def trace(self, tokens: Sequence[int]) -> ForwardOutput:
        return self.context.engine.forward("traced", tokens, True)

    def judge_steps(self, calls: list[ForwardCall]) -> None:
        position = self.positions_checked
        for number, call in enumerate(calls, self.calls_checked):
            for write in call.output.bad_writes:
                self.bad_writes.setdefault((write.site, write.how), (write, number, position + write.row))
            position += len(call.tokens)
        self._window = gather(calls, self.calls_checked)
        self.steps.judge_steps(self._window)
        self.calls_checked += len(calls)
        self.context.announce(self._site_findings())

    def advance(self, calls: list[ForwardCall], shortcuts: frozenset[Shortcut]) -> Array:
        window = self._window
        del self._window  # The next one must not be gathered beside it.
        return self.steps.advance(window, shortcuts, self.untraced_positions)

    def findings(self) -> list[Finding]:
        findings = self._site_findings()
        if (
            not self.failure
            and not self.steps.has_sites
            and (first := self.logits.judge(FIRST)).correct is False
        ):
            findings += [first.finding] if first.finding else []
        return findings

    def result(self, findings: tuple[Finding, ...], untraced: LogitVerdict) -> CheckResult:
        # Own error can be enough for a pass even if the logits cannot be checked. A warning then says so.
        status = status_of(findings, decided=self.steps.decides() or untraced.correct is not None)
        return CheckResult(status, findings, layers=self.steps.report(), coverage=self.steps.coverage())

    def _site_findings(self) -> list[Finding]:
        return site_findings(self._site_errors(), self.steps.replay, len(self.context.prompt))

    def _site_errors(self) -> list[SiteError]:
        """A bad write explains any other error at its site in that call: unwritten memory holds NaN, and a
        write past the end of one position's row changes the next row."""
        sites, errors = list(self.steps.replay.own_error), self.steps.replay.errors.values()
        writes = [
            SiteError(bad.site, sites.index(bad.site), call, position, OutOfTolerance("mismatch"), None, bad)
            for bad, call, position in self.bad_writes.values()
        ]
        explained = {(error.site, error.call) for error in writes}
        return writes + [error for error in errors if (error.site, error.call) not in explained]


class _MlxCheck(_RwkvCheck):
    """Adds a large batch, for which Metal has other kernels, and the cost of mlx-lm's departures."""

    def __init__(self, context: CheckContext, arithmetic: MlxArithmetic) -> None:
        self._model, self._arithmetic = as_packed(context.model, arithmetic), arithmetic
        self._tokens: list[int] = []
        self._drifts: list[Array] = []
        batch = (
            np.random.default_rng([context.seed, 6]).integers(self._model.vocab, size=LARGE_BATCH).tolist()
        )
        super().__init__(replace(context, model=with_its_eps(self._model, arithmetic), full=True), batch)

    def advance(self, calls: list[ForwardCall], shortcuts: frozenset[Shortcut]) -> Array:
        exact = super().advance(calls, shortcuts)
        self._tokens += [token for call in calls for token in call.tokens]
        self._drifts.append(shares(np.concatenate([call.output.logits for call in calls]), exact))
        return exact

    def findings(self) -> list[Finding]:
        findings = super().findings()
        if self.failure or any(map(makes_logits_wrong, findings)):
            return findings
        return [
            *departures(self._model, self._arithmetic, self._tokens, np.concatenate(self._drifts)),
            *findings,
        ]


def _check_layers(context: CheckContext) -> CheckResult:
    arithmetic = context.arithmetic
    return (
        _MlxCheck(context, arithmetic) if isinstance(arithmetic, MlxArithmetic) else _RwkvCheck(context)
    ).run()


def _reader(model: Model, engine: object) -> Callable[[Sequence[int]], Array]:
    state = None

    def read(tokens: Sequence[int]) -> Array:
        nonlocal state
        logits, state = forward(model, tokens, state)
        return logits

    return read


def _reads(context: CheckContext, cached_tokens: int) -> Reads:
    arithmetic = context.arithmetic
    read = {
        name: x for name, x in as_packed(context.model, arithmetic).tensors.items() if name != "emb.weight"
    }
    total = sum(
        x.nbytes if isinstance(x, Quantised) else x.size * arithmetic.dtype_at(name).size
        for name, x in read.items()
    )
    return Reads(sum(x.size for x in read.values()), total, read["head.weight"].size, grows=False)


RWKV = ModelKind(
    check_layers=_check_layers,
    logits=lambda context, _: (
        lambda: RwkvLogits(as_packed(context.model, context.arithmetic), context.arithmetic)
    ),
    reader=_reader,
    reads=_reads,
)
