"""The speed check: tokens per second. A speed is valid only if it is possible and its outputs are correct."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import astuple, replace
from typing import Any, cast

import numpy as np

from harness.backends import Ceilings, ForwardOutput
from harness.checks.base import LONGEST_CALL, CheckContext, CheckResult, ForwardCall, chunks, windows
from harness.checks.kinds import kind_of, logit_judges
from harness.core import FORMATS, EngineFailure, Finding, Run, Speed, status_of
from harness.numerics import thresholds
from harness.process import measuring_load

REPEATS = 3
SHORTEST_PREFILL = 24
DECODE_TOKENS = 8
_FULL_ROUNDS, _FULL_SECONDS = 12, 3.0
"""`--full` adds rounds of timings until it reaches either limit. Only the model's calls count as seconds."""
_GROWTH_CALLS = (2, 8)
_GROWTH_CALL_SIZES = {"prefill": 2, "decode": 1}
_TITLE = "Timed run"
_OUTPUTS = {
    True: "The outputs are correct, so the cause may be the timer or a cache.",
    False: "The outputs are wrong.",
    None: "The outputs could not be checked.",
}


def check_speed(context: CheckContext) -> CheckResult:
    timer, load = _Timer(context), measuring_load()
    try:
        speed, suspicions = timer.measure()
    except EngineFailure as failure:
        return CheckResult("unchecked", failure=failure)
    speed = replace(speed, other_load=round(load(), 2))
    context.progress("checking the timed outputs", 0.7)
    judge = logit_judges(context, timer.streams)()
    for number, stream in enumerate(timer.streams):
        if number:
            cast(Any, judge.reference).restart()
        for calls in windows(stream, LONGEST_CALL):
            judge.add_calls(_TITLE, calls)
    verdict = judge.judge(_TITLE, thorough=not context.known_wrong)

    wrong = verdict.correct is False
    findings = [verdict.finding] if verdict.finding and not (wrong and context.known_wrong) else []
    for suspicion in suspicions:
        message = f"{suspicion} {_OUTPUTS[verdict.correct]}"
        findings.append(Finding("suspiciously_fast", "error" if wrong else "warning", message))

    ceilings = (speed.prefill_ceiling_tok_s, speed.decode_ceiling_tok_s)
    doubts = {
        "the timed run's outputs were wrong": wrong,
        "an earlier check found this model's output wrong": context.known_wrong,
        "it is suspiciously fast": bool(suspicions),
        "the timed run's outputs could not be checked": verdict.correct is None,
        "the device's maximum speed is unknown, since no test of it gave correct results": not all(ceilings),
    }
    because = next((reason for reason, holds in doubts.items() if holds), None)
    only_a_warning = bool(suspicions and verdict.correct) and not context.known_wrong
    status = "fail" if wrong else status_of(findings, decided=because is None or only_a_warning)
    speed = replace(speed, valid=because is None, invalid_because=because)
    return CheckResult(status, tuple(findings), speed=speed)


class _Timer:
    """Every timed call has new tokens, and is kept so that it can be checked later.

    RWKV's all continue one stream. Another model slows down as its cache grows, so each prefill starts anew.
    """

    def __init__(self, context: CheckContext) -> None:
        self.context = context
        self.rng = np.random.default_rng([context.seed, 3])
        self.streams: list[list[ForwardCall]] = [[]]
        self.prefill_tokens = int(np.clip(len(context.prompt), SHORTEST_PREFILL, LONGEST_CALL))
        self.best = Ceilings(0.0, 0.0)
        longest = context.model.context or math.inf
        fitting = int(min(self.prefill_tokens, max(1, longest - DECODE_TOKENS)))
        self.reads = kind_of(context.model).reads(context, min(fitting, SHORTEST_PREFILL))
        self.longest_stream = longest if self.reads.grows else None
        self.prefill_tokens = fitting if self.reads.grows else self.prefill_tokens

    def _time(self, calls: int, size: int) -> ForwardOutput:
        length = sum(len(call.tokens) for call in self.streams[-1])
        is_prefill = calls == 1 and size == self.prefill_tokens
        if length and self.longest_stream and (is_prefill or length + calls * size > self.longest_stream):
            self.streams.append([])
        tokens = self.rng.integers(self.context.model.vocab, size=calls * size).tolist()
        output = self.context.engine.time(f"timed {len(self.streams)}", chunks(tokens, size))
        self.streams[-1].append(ForwardCall(tokens, output))
        return output

    def measure(self) -> tuple[Speed, list[str]]:
        context = self.context
        context.progress("warm-up", 0.0)
        self._time(1, self.prefill_tokens)
        self._time(3, 1)
        for _ in range(thresholds.SPEED_ATTEMPTS):
            prefill, decode = [], []
            for repeat in range(REPEATS):
                context.progress("timed prefill", 0.1 + 0.4 * repeat / REPEATS)
                prefill.append(self._time(1, self.prefill_tokens))
                context.progress("timed decode", 0.1 + 0.4 * (repeat + 0.5) / REPEATS)
                decode.append(self._time(DECODE_TOKENS, 1))
            suspicions = self._lack_of_growth() + _early_synchronize(decode)
            context.progress("measuring the device's maximum speed", 0.6)
            self._measure_ceilings()
            speed = self._speed(prefill, decode)
            suspicions += _above_ceilings(speed)
            if not suspicions:
                break
        if context.full and not suspicions:
            more_prefills, more_decodes = self._more_rounds()
            speed = replace(
                self._speed(prefill, decode),
                prefill_range=_range(prefill + more_prefills),
                decode_range=_range(decode + more_decodes),
                full=True,
            )
        return speed, suspicions

    def _measure_ceilings(self) -> None:
        ceilings = self.context.engine.ceilings(self.reads.bytes)
        self.best = Ceilings(*map(max, astuple(self.best), astuple(ceilings)))

    def _more_rounds(self) -> tuple[list[ForwardOutput], list[ForwardOutput]]:
        """A ceiling is the best of many short timings, so a history compares it with the best single call.

        They take turns, so that other jobs on the machine disturb both alike.
        """
        prefill, decode = [], []
        for _ in range(_FULL_ROUNDS):
            self.context.progress("timed prefill", 0.6)
            prefill.append(self._time(1, self.prefill_tokens))
            self.context.progress("timed decode", 0.6)
            decode += [self._time(1, 1) for _ in range(DECODE_TOKENS)]
            self.context.progress("measuring the device's maximum speed", 0.6)
            self._measure_ceilings()
            if sum(call.seconds for call in prefill + decode) > _FULL_SECONDS:
                break
        return prefill, decode

    def _lack_of_growth(self) -> list[str]:
        """Uses more calls, not longer ones, since on a GPU a longer call can really take no more time."""
        suspicions = []
        few, many = _GROWTH_CALLS
        for part, size in _GROWTH_CALL_SIZES.items():
            self.context.progress(f"timed {part}", 0.5)
            short, long = self._time(few, size).seconds, self._time(many, size).seconds
            if short > thresholds.ABOVE_LATENCY and long < thresholds.LEAST_GROWTH * short:
                suspicions.append(
                    f"The time of {part} does not grow with the work: {few} calls took {short * 1e3:.3g} ms "
                    f"and {many} took {long * 1e3:.3g} ms."
                )
        return suspicions

    def _speed(self, prefills: list[ForwardOutput], decodes: list[ForwardOutput]) -> Speed:
        prefill, decode = ([_rate(call, call.seconds) for call in calls] for calls in (prefills, decodes))
        per_token = self.reads.weights - self.reads.head * len(prefills[0].hidden) / self.prefill_tokens
        return Speed(
            prefill_tok_s=statistics.median(prefill),
            decode_tok_s=statistics.median(decode),
            valid=False,
            prefill_range=_range(prefills),
            decode_range=_range(decodes),
            prefill_ceiling_tok_s=self.best.operations_per_second / (2 * per_token) or None,
            decode_ceiling_tok_s=self.best.bytes_per_second / self.reads.bytes or None,
            prefill_tokens=self.prefill_tokens,
            decode_tokens=DECODE_TOKENS,
            repeats=REPEATS,
            prefill_unsynchronised_tok_s=_unsynchronised(prefills),
            decode_unsynchronised_tok_s=_unsynchronised(decodes),
        )


def _rate(output: ForwardOutput, seconds: float) -> float:
    return len(output.logits) / max(seconds, 1e-9)


def _range(outputs: list[ForwardOutput]) -> tuple[float, float]:
    rates = [_rate(call, call.seconds) for call in outputs]
    return min(rates), max(rates)


def _unsynchronised(outputs: list[ForwardOutput]) -> float | None:
    rates = [_rate(call, call.launch_seconds) for call in outputs if call.launch_seconds is not None]
    return statistics.median(rates) if rates else None


def _early_synchronize(decodes: list[ForwardOutput]) -> list[str]:
    latency, share = thresholds.ABOVE_LATENCY, thresholds.LATE_SHARE
    if any(call.late_seconds < max(latency, share * call.seconds) for call in decodes):
        return []
    actual = statistics.median(_rate(call, call.seconds) for call in decodes)
    apparent = statistics.median(_rate(call, call.seconds - call.late_seconds) for call in decodes)
    return [
        f"synchronize returns before the device has finished. Timed with it, decode seems to run at "
        f"{apparent:,.0f} tokens/s. Timed until the result is read back, it runs at {actual:,.0f}."
    ]


def _above_ceilings(speed: Speed) -> list[str]:
    claims = (
        ("Prefill", speed.prefill_tok_s, speed.prefill_ceiling_tok_s, "compute speed"),
        ("Decode", speed.decode_tok_s, speed.decode_ceiling_tok_s, "memory bandwidth"),
    )
    return [
        f"{part} at {rate:,.0f} tokens/s is {rate / ceiling:.1f} times what the device's {limit} allows."
        for part, rate, ceiling, limit in claims
        if rate and ceiling and rate > thresholds.CEILING_MARGIN * ceiling
    ]


def flag_fast_and_wrong(run: Run, others: Sequence[Run]) -> Run:
    """Adds a finding if a wrong run is much faster than correct runs of the same work in as wide a dtype."""
    rate = run.speed.decode_tok_s if run.speed and run.checks.get("speed") == "fail" else None
    if not rate or any(finding.kind == "suspiciously_fast" for finding in run.findings):
        return run
    peers = [
        (other.speed.decode_tok_s, other.dtype)
        for other in others
        if other.speed and other.speed.valid and other.speed.decode_tok_s
        if all(getattr(other, key) == getattr(run, key) for key in ("model", "engine", "device", "mode"))
        if not any(mark in (r.strategy or "") for r in (run, other) for mark in ("->", "i8"))
        if {other.dtype, run.dtype} <= FORMATS.keys() and FORMATS[other.dtype].size >= FORMATS[run.dtype].size
    ]
    if not peers or rate <= thresholds.MUCH_FASTER * max(peers)[0]:
        return run
    fastest, dtype = max(peers)
    message = (
        f"Decode is {rate / fastest:.1f} times as fast as the correct {dtype} run on this device, "
        "and its outputs are wrong. Some work is being skipped."
    )
    finding = Finding("suspiciously_fast", "error", message, check="speed")
    return replace(run, findings=(*run.findings, finding))
