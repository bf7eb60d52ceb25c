"""The speed check: tokens a second, valid only if the timed outputs were right and the figure is possible."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from harness.backends import Ceilings, ForwardOutput, joined
from harness.checks.base import LONGEST_CALL, CheckContext, CheckResult, chunks, windows
from harness.checks.logits.judge import LogitJudge, LogitVerdict, distances
from harness.core import FORMATS, EngineFailure, Finding, Run, Speed, status_of
from harness.numerics import (
    ABOVE_LATENCY,
    CEILING_MARGIN,
    LATE_SHARE,
    LEAST_GROWTH,
    MUCH_FASTER,
    SPEED_ATTEMPTS,
)

REPEATS = 3
SHORTEST_PREFILL = 24
DECODE_TOKENS = 8
_GROWTH_CALLS = (2, 8)
_GROWTH_CALL_SIZES = {"prefill": 2, "decode": 1}
_TITLE = "Timed run"
_OUTPUTS = {
    True: "Its outputs look right, so suspect the timer or a cache.",
    False: "Its outputs are wrong.",
    None: "Its outputs could not be judged.",
}


@dataclass(frozen=True)
class _Timed:
    tokens: Sequence[int]
    output: ForwardOutput


def check_speed(context: CheckContext) -> CheckResult:
    timer = _Timer(context)
    try:
        speed, suspicions = timer.measure()
    except EngineFailure as failure:
        return CheckResult("unchecked", failure=failure)
    judgement = timer.judge()

    wrong = judgement.right is False
    findings = [judgement.finding] if judgement.finding and not (wrong and context.known_wrong) else []
    for suspicion in suspicions:
        message = f"{suspicion} {_OUTPUTS[judgement.right]}"
        findings.append(Finding("suspiciously_fast", "error" if wrong else "warning", message))

    doubts = {
        "the timed run's outputs were wrong": wrong,
        "the backend computes this model wrongly": context.known_wrong,
        "it is suspiciously fast": bool(suspicions),
        "the timed run's outputs could not be judged": judgement.right is None,
        "no probe of the device's ceiling gave right results": not (
            speed.prefill_ceiling_tok_s and speed.decode_ceiling_tok_s
        ),
    }
    because = next((reason for reason, holds in doubts.items() if holds), None)
    only_a_warning = bool(suspicions and judgement.right) and not context.known_wrong
    status = "fail" if wrong else status_of(findings, decided=because is None or only_a_warning)
    return CheckResult(
        status, tuple(findings), speed=replace(speed, valid=because is None, invalid_because=because)
    )


class _Timer:
    """Every timed call continues one stream, on fresh tokens, and all are judged once the timing is over."""

    def __init__(self, context: CheckContext) -> None:
        self.context = context
        self.rng = np.random.default_rng([context.seed, 3])
        self.timed: list[_Timed] = []
        self.prefill_tokens = int(np.clip(len(context.prompt), SHORTEST_PREFILL, LONGEST_CALL))
        read = {name: each.size for name, each in context.model.tensors.items() if name != "emb.weight"}
        self.weights, self.head = sum(read.values()), read["head.weight"]
        arithmetic = context.arithmetic
        self.bytes = sum(
            size * (1 if arithmetic.quantises(name) else arithmetic.dtype_at(name).size)
            for name, size in read.items()
        )

    def _time(self, calls: int, size: int) -> ForwardOutput:
        tokens = self.rng.integers(self.context.model.vocab, size=calls * size).tolist()
        output = self.context.engine.time("timed", chunks(tokens, size))
        self.timed.append(_Timed(tokens, output))
        return output

    def measure(self) -> tuple[Speed, list[str]]:
        context = self.context
        context.progress("warm-up", 0.0)
        self._time(1, self.prefill_tokens)
        self._time(3, 1)
        best = Ceilings(0.0, 0.0)
        for _ in range(SPEED_ATTEMPTS):
            prefill, decode = [], []
            for repeat in range(REPEATS):
                context.progress("timed prefill", 0.1 + 0.4 * repeat / REPEATS)
                prefill.append(self._time(1, self.prefill_tokens))
                context.progress("timed decode", 0.1 + 0.4 * (repeat + 0.5) / REPEATS)
                decode.append(self._time(DECODE_TOKENS, 1))
            suspicions = self._lack_of_growth() + _early_synchronize(decode)
            context.progress("measuring the device's ceilings", 0.6)
            seen = context.engine.ceilings(self.bytes)
            best = Ceilings(
                max(best.bytes_per_second, seen.bytes_per_second),
                max(best.operations_per_second, seen.operations_per_second),
            )
            speed = self._speed(prefill, decode, best)
            suspicions += _above_ceilings(speed)
            if not suspicions:
                break
        return speed, suspicions

    def _lack_of_growth(self) -> list[str]:
        """More calls, not longer ones: on a GPU a longer call can honestly cost no more."""
        suspicions = []
        few, many = _GROWTH_CALLS
        for part, size in _GROWTH_CALL_SIZES.items():
            self.context.progress(f"timed {part}", 0.5)
            short, long = self._time(few, size).seconds, self._time(many, size).seconds
            if short > ABOVE_LATENCY and long < LEAST_GROWTH * short:
                suspicions.append(
                    f"The time of {part} does not grow with the work: {few} calls took {short * 1e3:.3g} ms "
                    f"and {many} took {long * 1e3:.3g} ms."
                )
        return suspicions

    def _speed(
        self, prefills: list[ForwardOutput], decodes: list[ForwardOutput], ceilings: Ceilings
    ) -> Speed:
        prefill, decode = ([_rate(each, each.seconds) for each in part] for part in (prefills, decodes))
        per_token = self.weights - self.head * len(prefills[0].hidden) / self.prefill_tokens
        return Speed(
            prefill_tok_s=statistics.median(prefill),
            decode_tok_s=statistics.median(decode),
            valid=False,
            prefill_range=(min(prefill), max(prefill)),
            decode_range=(min(decode), max(decode)),
            prefill_ceiling_tok_s=ceilings.operations_per_second / (2 * per_token) or None,
            decode_ceiling_tok_s=ceilings.bytes_per_second / self.bytes or None,
            prefill_tokens=self.prefill_tokens,
            decode_tokens=DECODE_TOKENS,
            repeats=REPEATS,
            prefill_unsynchronised_tok_s=_unsynchronised(prefills),
            decode_unsynchronised_tok_s=_unsynchronised(decodes),
        )

    def judge(self) -> LogitVerdict:
        self.context.progress("judging the timed outputs", 0.7)
        judge = LogitJudge(self.context.model, self.context.arithmetic)
        for calls in windows(iter(self.timed), LONGEST_CALL):
            output = joined([call.output for call in calls])
            exact, _ = judge.advance([token for call in calls for token in call.tokens], output.shortcuts)
            judge.record(_TITLE, distances(output.logits, exact, output.hidden))
        return judge.judge(_TITLE, thorough=not self.context.known_wrong)


def _rate(output: ForwardOutput, seconds: float) -> float:
    return len(output.logits) / max(seconds, 1e-9)


def _unsynchronised(outputs: list[ForwardOutput]) -> float | None:
    rates = [_rate(each, each.launch_seconds) for each in outputs if each.launch_seconds is not None]
    return statistics.median(rates) if rates else None


def _early_synchronize(decodes: list[ForwardOutput]) -> list[str]:
    if any(each.late_seconds < max(ABOVE_LATENCY, LATE_SHARE * each.seconds) for each in decodes):
        return []
    true = statistics.median(_rate(each, each.seconds) for each in decodes)
    claimed = statistics.median(_rate(each, each.seconds - each.late_seconds) for each in decodes)
    return [
        f"synchronize returns before the device has finished: a timer that trusts it would claim "
        f"{claimed:,.0f} tokens/s of decode, where reading the result back shows {true:,.0f}."
    ]


def _above_ceilings(speed: Speed) -> list[str]:
    claims = (
        ("Prefill", speed.prefill_tok_s, speed.prefill_ceiling_tok_s, "arithmetic"),
        ("Decode", speed.decode_tok_s, speed.decode_ceiling_tok_s, "memory bandwidth"),
    )
    return [
        f"{part} at {rate:,.0f} tokens/s is {rate / ceiling:.1f} × what the device's {limit} allows."
        for part, rate, ceiling, limit in claims
        if rate and ceiling and rate > CEILING_MARGIN * ceiling
    ]


def flag_fast_and_wrong(run: Run, others: Sequence[Run]) -> Run:
    """Compares a wrong run with right runs of the same work, in a dtype at least as wide."""
    rate = run.speed.decode_tok_s if run.speed and run.checks.get("speed") == "fail" else None
    if not rate or any(finding.kind == "suspiciously_fast" for finding in run.findings):
        return run
    peers = [
        (other.speed.decode_tok_s, other.dtype)
        for other in others
        if other.speed and other.speed.valid and other.speed.decode_tok_s
        if (other.model, other.engine, other.device, other.mode)
        == (run.model, run.engine, run.device, run.mode)
        if not any(
            "->" in strategy or "i8" in strategy for strategy in (other.strategy or "", run.strategy or "")
        )
        if FORMATS[other.dtype].size >= FORMATS[run.dtype].size
    ]
    if not peers or rate <= MUCH_FASTER * max(peers)[0]:
        return run
    fastest, dtype = max(peers)
    message = (
        f"Decode is {rate / fastest:.1f} × as fast as the right {dtype} run on this device, "
        "and its outputs are wrong: work is being skipped."
    )
    return replace(
        run, findings=(*run.findings, Finding("suspiciously_fast", "error", message, check="speed"))
    )
