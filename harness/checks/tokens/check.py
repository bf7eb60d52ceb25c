"""Generates on the device, greedy and sampled, and checks each token before it is fed back."""

from collections.abc import Iterator

import numpy as np

from harness.checks.base import LONGEST_CALL, CheckContext, CheckResult, ForwardCall, chunks, windows
from harness.checks.kinds import logit_judges
from harness.checks.logits.judge import LogitJudge
from harness.checks.tokens.biased import BiasedSampler
from harness.checks.tokens.known import KnownDraws
from harness.checks.tokens.stuck import StuckSampler
from harness.checks.tokens.texts import pieces, written_by_reference
from harness.core import EngineFailure, Finding, Generation, Sampling, status_of
from harness.numerics import Plausibility, TokenIds, apply_filters, thresholds, why_invalid
from reference import Array, Floats


def check_tokens(context: CheckContext) -> CheckResult:
    findings: list[Finding] = []
    generations = []
    failure, decided, wrong = None, True, False
    generators = [_Generator(context, sampling) for sampling in (None, context.sampling)]
    finished = _generated_ahead(context, generators)
    new_judge = logit_judges(context, list(finished.values()))
    for generator in generators:
        judge = new_judge()
        for calls in windows(finished.get(generator, generator.calls()), LONGEST_CALL):
            generator.check_window(judge, calls)
        findings += generator.findings(judge, known_wrong=context.known_wrong or wrong)
        generations.append(generator.generation())
        decided &= generator.logits_correct is not None and not generator.failure
        wrong |= generator.logits_correct is False
        if failure := generator.failure:
            break
    status = "fail" if wrong else status_of(findings, decided)
    return CheckResult(status, tuple(findings), failure, generations=tuple(generations))


def _generated_ahead(
    context: CheckContext, generators: list["_Generator"]
) -> dict["_Generator", list[ForwardCall]]:
    """Short generations all run before any is checked, so that the reference can read them in one batch."""
    finished = {}
    fit = len(generators) * (len(context.prompt) + context.tokens) <= LONGEST_CALL
    for generator in generators if fit else ():
        finished[generator] = list(generator.calls())
        if generator.failure:
            break
    return finished


class _Generator:
    """One generation. Positions count from the start of the prompt."""

    def __init__(self, context: CheckContext, sampling: Sampling | None) -> None:
        self.context, self.sampling = context, sampling
        self.name = "sampled" if sampling else "greedy"
        self.title = f"{self.name.capitalize()} generation"
        self.plausibility = Plausibility()
        self.seeds = np.random.default_rng([context.seed, 2])
        self.generated: list[int] = []
        self.positions_checked = 0
        self.tokens_checked = np.zeros(context.model.vocab, bool)
        self.invalid: tuple[int, str] | None = None
        self.logits_finite = True
        self.implausible_at: int | None = None
        self.logits_correct: bool | None = None
        self.failure: EngineFailure | None = None
        self.top_p_first = context.arithmetic.sampler == "library_top_p_first"
        self.stuck = self.known = self.biased = None
        if sampling:
            self.stuck = StuckSampler(context, self.name, sampling)
            self.known = KnownDraws(context, self.name, sampling)
            self.biased = BiasedSampler(context, self.name, sampling, self.known)
        self.excused: set[int] = set()
        """The positions where a known bug picked the token. It is fed back, as a program would do."""
        self.ruled_out: list[int] = []
        self.expected: list[int] = []
        """The reference's own greedy tokens, up to the first that differs."""

    @property
    def position(self) -> int:
        return len(self.context.prompt) + len(self.generated)

    def _progress(self, phase: str) -> None:
        share = (bool(self.sampling) + len(self.generated) / self.context.tokens) / 2
        self.context.progress(f"{self.name} {phase} at token {self.position}", share)

    def calls(self) -> Iterator[ForwardCall]:
        """Stops at an invalid token, or when the engine fails."""
        context, engine = self.context, self.context.engine
        *earlier, tokens = chunks(context.prompt, LONGEST_CALL)
        occurred = np.zeros(context.model.vocab, bool)
        occurred[list(context.prompt)] = True
        try:
            for chunk in earlier:
                self._progress("prefill")
                yield ForwardCall(chunk, engine.forward(self.name, chunk, False))
            while len(self.generated) < context.tokens:
                self._progress("decode" if self.generated else "prefill")
                output, previous = engine.forward(self.name, tokens, False), np.flatnonzero(occurred)
                token = self._choose(output.logits[-1], previous)
                yield ForwardCall(tokens, output, token)
                if token is None:
                    return
                if self.stuck and self.biased:
                    self.stuck.ask_again(output.logits[-1], previous, self.position - 1)
                    self.biased.ask_again(output.logits[-1], previous, self.position - 1)
                tokens, occurred[token] = [token], True
        except EngineFailure as failure:
            self.failure = failure

    def _choose(self, logits: Floats, previous: TokenIds) -> int | None:
        """Returns None if the device gives no valid token."""
        self.logits_finite = bool(np.isfinite(logits).all())
        if self.sampling and not self.logits_finite:
            return None  # `multinomial` would raise or abort, and the crash would hide the cause.
        self._progress("choice")
        seed = int(self.seeds.integers(1 << 31))
        try:
            token = self.context.engine.choose(self.name, self.sampling, previous, seed)
            is_known = self.known and self.known.excuses([token], logits, previous, self.position)
        except EngineFailure as failure:
            self.failure = failure
            return None
        if is_known:
            self.excused.add(self.position)
        elif reason := why_invalid(token, logits, self.sampling, previous, self.top_p_first):
            self.invalid = (token, reason)
            return None
        self.generated.append(token)
        return token

    def check_window(self, judge: LogitJudge, calls: list[ForwardCall]) -> None:
        logits, exact, tolerance = judge.add_calls(self.title, calls)
        row = -1
        for call in calls:
            row += len(call.tokens)
            self.positions_checked += len(call.tokens)
            self.tokens_checked[list(call.tokens)] = True
            if call.chosen is not None:
                # The reference's logits, moved toward the engine's as far as the tolerance allows.
                nearest = np.clip(logits[row], exact[row] - tolerance[row], exact[row] + tolerance[row])
                self._check_token(call.chosen, np.where(np.isnan(nearest), exact[row], nearest))
                agrees = not self.expected or self.expected[-1] == self.generated[len(self.expected) - 1]
                if agrees and not self.sampling:
                    self.expected.append(int(exact[row].argmax()))

    def _check_token(self, token: int, logits: Array) -> None:
        allowed = logits[token] == logits.max()
        if self.positions_checked in self.excused:
            allowed = False
        elif self.sampling:
            previous = np.flatnonzero(self.tokens_checked)
            filtered = apply_filters(logits, self.sampling, previous, self.top_p_first)
            allowed = filtered.possible[token]
            if self.implausible_at is None:
                self.plausibility.add(token, filtered)
                self.implausible_at = None if self.plausibility.plausible else self.positions_checked
        if not allowed:
            self.ruled_out.append(self.positions_checked - len(self.context.prompt))

    def findings(self, judge: LogitJudge, known_wrong: bool) -> list[Finding]:
        if not self.positions_checked:
            return []
        verdict = judge.judge(self.title, thorough=not known_wrong)
        self.logits_correct = verdict.correct
        inherited = known_wrong and verdict.correct is False
        findings = [verdict.finding] if verdict.finding and not inherited else []

        if self.invalid and (self.logits_finite or not inherited):
            token, reason = self.invalid
            cause = " The logits were correct, so the bug is in the sampler's ops." if verdict.correct else ""
            cause += self.known.why_not_known if self.known else ""
            message = f"{self.title}, token {self.position}: id {token} {reason}. Generation stopped.{cause}"
            findings.append(Finding("invalid_token", "error", message, position=self.position))
        redrawn = list(self.stuck.findings) if self.stuck else []
        if self.biased and not self.invalid and not _has_error(redrawn):
            redrawn += self.biased.findings()
        findings += redrawn + (self.known.findings() if self.known else [])
        explained = (self.context.known_wrong and inherited) or _has_error(redrawn)
        if self.implausible_at is not None and not explained:
            cause = " The logits were correct, so the sampler is biased." if verdict.correct else ""
            message = (
                f"{self.title}, token {self.implausible_at}: the text is implausible. At most 1 in "
                f"{1 / thresholds.FALSE_ALARM_RATE:,.0f} correct runs would pick tokens this unlikely.{cause}"
            )
            findings.append(Finding("invalid_token", "error", message, position=self.implausible_at))
        return findings

    def generation(self) -> Generation:
        context, decode, expected = self.context, self.context.decode, self.expected
        is_wrong = self.ruled_out or self.invalid or self.logits_correct is not True
        if decode and is_wrong and not self.sampling and expected != self.generated:
            expected = written_by_reference(context, expected)
        return Generation(
            sampling=self.sampling,
            tokens=tuple(self.generated),
            text=decode(self.generated) if decode else None,
            invalid_token=self.invalid[0] if self.invalid else None,
            plausible=self.implausible_at is None if self.sampling and self.generated else None,
            pieces=pieces(decode, self.generated) if decode else (),
            bad=tuple(self.ruled_out),
            reference_tokens=tuple(expected),
            reference_text=decode(expected) if decode and expected else None,
        )


def _has_error(findings: list[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)
