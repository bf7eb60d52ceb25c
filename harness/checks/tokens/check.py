"""The token check: generate on the device, greedy and sampled, and vet each token before it is fed back."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from harness.backends import ForwardOutput, joined
from harness.checks.base import LONGEST_CALL, CheckContext, CheckResult, chunks, windows
from harness.checks.logits.judge import LogitJudge, distances
from harness.checks.tokens.stuck import StuckSampler
from harness.checks.tokens.texts import pieces, written_by_reference
from harness.core import EngineFailure, Finding, Generation, Sampling, status_of
from harness.numerics import FALSE_ALARM_RATE, Plausibility, apply_filters, objection
from reference import Array


@dataclass(frozen=True)
class _ForwardCall:
    tokens: Sequence[int]
    output: ForwardOutput
    chosen: int | None = None
    """The valid token that the device picked from this call's last logits."""


def check_tokens(context: CheckContext) -> CheckResult:
    findings: list[Finding] = []
    generations = []
    failure, decided, wrong = None, True, False
    for sampling in (None, context.sampling):
        writer = _Generator(context, sampling)
        writer.run()
        failure = writer.failure
        findings += writer.findings(known_wrong=context.known_wrong or wrong)
        generations.append(writer.generation())
        decided &= writer.logits_right is not None and not failure
        wrong |= writer.logits_right is False
        if failure:
            break
    return CheckResult(
        "fail" if wrong else status_of(findings, decided), tuple(findings), failure, None, tuple(generations)
    )


class _Generator:
    """One generation. Positions count from the start of the prompt."""

    def __init__(self, context: CheckContext, sampling: Sampling | None) -> None:
        self.context, self.sampling = context, sampling
        self.name = "sampled" if sampling else "greedy"
        self.judge = LogitJudge(context.model, context.arithmetic)
        self.plausibility = Plausibility()
        self.written: list[int] = []
        self.judged = 0
        self.judged_tokens = np.zeros(context.model.vocab, bool)
        self.invalid: tuple[int, str] | None = None
        self.logits_finite = True
        self.implausible_at: int | None = None
        self.logits_right: bool | None = None
        self.failure: EngineFailure | None = None
        self.top_p_first = context.arithmetic.sampler == "top-p first"
        self.stuck = StuckSampler(context, self.name, sampling) if sampling else None
        self.bad: list[int] = []
        self.truth: list[int] = []
        """The reference's own greedy tokens, as far as the first that differs."""

    def run(self) -> None:
        for calls in windows(self._until_failure(), LONGEST_CALL):
            self._judge(calls)

    def _until_failure(self) -> Iterator[_ForwardCall]:
        try:
            yield from self._calls()
        except EngineFailure as failure:
            self.failure = failure

    def _phase(self, doing: str) -> None:
        share = (bool(self.sampling) + len(self.written) / self.context.tokens) / 2
        self.context.progress(
            f"{self.name} {doing} at token {len(self.context.prompt) + len(self.written)}", share
        )

    def _calls(self) -> Iterator[_ForwardCall]:
        context, engine = self.context, self.context.engine
        *earlier, tokens = chunks(context.prompt, LONGEST_CALL)
        for chunk in earlier:
            self._phase("prefill")
            yield _ForwardCall(chunk, engine.forward(self.name, chunk, False))

        seeds = np.random.default_rng([context.seed, 2])
        met = np.zeros(context.model.vocab, bool)
        met[list(context.prompt)] = True
        while len(self.written) < context.tokens:
            self._phase("decode" if self.written else "prefill")
            output = engine.forward(self.name, tokens, False)
            logits = output.logits[-1]
            self.logits_finite = bool(np.isfinite(logits).all())
            if self.sampling and not self.logits_finite:
                # `multinomial` would raise or abort, and hide the cause behind a crash.
                yield _ForwardCall(tokens, output)
                return
            self._phase("choice")
            seen = np.flatnonzero(met)
            try:
                token = engine.choose(self.name, self.sampling, seen, int(seeds.integers(1 << 31)))
            except EngineFailure:
                yield _ForwardCall(tokens, output)
                raise
            if reason := objection(token, logits, self.sampling, seen, self.top_p_first):
                self.invalid = (token, reason)
                yield _ForwardCall(tokens, output)
                return
            self.written.append(token)
            yield _ForwardCall(tokens, output, token)
            if self.stuck:
                self.stuck.ask_again(logits, seen, len(context.prompt) + len(self.written) - 1)
            tokens = [token]
            met[token] = True

    def _judge(self, calls: list[_ForwardCall]) -> None:
        output = joined([call.output for call in calls])
        logits = output.logits
        exact, leeway = self.judge.advance(
            [token for call in calls for token in call.tokens], output.shortcuts
        )
        self.judge.record(self._title, distances(logits, exact, output.hidden))
        row = -1
        for call in calls:
            row += len(call.tokens)
            self.judged_tokens[list(call.tokens)] = True
            if call.chosen is not None:
                # The reference's logits, moved toward the candidate's as far as rounding allows.
                honest = np.clip(logits[row], exact[row] - leeway[row], exact[row] + leeway[row])
                self._vet(call.chosen, np.where(np.isnan(honest), exact[row], honest), self.judged + row + 1)
                if not self.sampling and (
                    not self.truth or self.truth[-1] == self.written[len(self.truth) - 1]
                ):
                    self.truth.append(int(exact[row].argmax()))
        self.judged += len(logits)

    def _vet(self, token: int, honest: Array, position: int) -> None:
        allowed = honest[token] == honest.max()
        if self.sampling:
            filtered = apply_filters(
                honest, self.sampling, np.flatnonzero(self.judged_tokens), self.top_p_first
            )
            allowed = filtered.possible[token]
            if self.implausible_at is None:
                self.plausibility.add(token, filtered)
                self.implausible_at = None if self.plausibility.plausible else position
        if not allowed:
            self.bad.append(position - len(self.context.prompt))

    @property
    def _title(self) -> str:
        return f"{self.name.capitalize()} generation"

    def findings(self, known_wrong: bool) -> list[Finding]:
        if not self.judged:
            return []
        judgement = self.judge.judge(self._title, thorough=not known_wrong)
        self.logits_right = judgement.right
        inherited = known_wrong and judgement.right is False
        findings = [judgement.finding] if judgement.finding and not inherited else []

        if self.invalid and (self.logits_finite or not inherited):
            token, reason = self.invalid
            position = len(self.context.prompt) + len(self.written)
            blame = " The logits were right, so the sampler's ops are at fault." if judgement.right else ""
            message = f"{self._title}, token {position}: id {token} {reason}. It was not fed back.{blame}"
            findings.append(Finding("invalid_token", "error", message, position=position))
        stuck = self.stuck.findings if self.stuck else []
        findings += stuck
        explained = (self.context.known_wrong and inherited) or any(
            each.severity == "error" for each in stuck
        )
        if self.implausible_at is not None and not explained:
            blame = " The logits were right, so the sampler is biased." if judgement.right else ""
            message = (
                f"{self._title}, token {self.implausible_at}: the reference finds the text implausible. "
                f"An honest run does this at most once in {1 / FALSE_ALARM_RATE:,.0f}.{blame}"
            )
            findings.append(Finding("invalid_token", "error", message, position=self.implausible_at))
        return findings

    def generation(self) -> Generation:
        context, decode = self.context, self.context.decode
        truth = self.truth
        if decode and truth != self.written:
            truth = written_by_reference(context.model, context.prompt, truth, context.tokens)
        return Generation(
            sampling=self.sampling,
            tokens=tuple(self.written),
            text=decode(self.written) if decode else None,
            invalid_token=self.invalid[0] if self.invalid else None,
            plausible=self.implausible_at is None if self.sampling and self.written else None,
            pieces=pieces(decode, self.written) if decode else (),
            bad=tuple(self.bad),
            reference_tokens=tuple(truth),
            reference_text=decode(truth) if decode and truth else None,
        )
