"""What every check is given, and what it returns."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from harness.backends.base import Engine
from harness.core.failures import EngineFailure
from harness.core.results import Finding, Generation, LayerReport, Sampling, Speed, Status
from harness.numerics.declared import Arithmetic
from reference.model import Model

LONGEST_CALL = 256
"""Tokens in one prefill call, and in one pass of the reference, so that memory does not grow with a run."""

Progress = Callable[[str, float], None]
"""Told the phase and the share of the work that is done. A crash is blamed on the phase last named."""


@dataclass(frozen=True)
class CheckContext:
    engine: Engine
    model: Model
    arithmetic: Arithmetic
    prompt: tuple[int, ...]
    tokens: int
    seed: int
    sampling: Sampling
    decode: Callable[[Sequence[int]], str] | None
    progress: Progress
    known_wrong: bool = False
    """An earlier check found a fault in the forward pass. Wrong logits then only inherit from it."""


@dataclass(frozen=True)
class CheckResult:
    status: Status
    findings: tuple[Finding, ...] = ()
    failure: EngineFailure | None = None
    """What cut the check short. All that ran before it has been judged."""
    layers: LayerReport | None = None
    generations: tuple[Generation, ...] = ()
    speed: Speed | None = None
    coverage: str | None = None


def status_of(findings: Sequence[Finding], decided: bool) -> Status:
    if any(finding.severity == "error" for finding in findings):
        return "fail"
    return "pass" if decided else "unchecked"


def chunks(tokens: Sequence[int], size: int) -> list[Sequence[int]]:
    return [tokens[start : start + size] for start in range(0, len(tokens), size)]


class _HasTokens(Protocol):
    @property
    def tokens(self) -> Sequence[int]: ...


_T = TypeVar("_T", bound=_HasTokens)


def windows(calls: Iterator[_T], size: int) -> Iterator[list[_T]]:
    """Groups calls until they hold `size` tokens."""
    window: list[_T] = []
    held = 0
    for call in calls:
        window.append(call)
        held += len(call.tokens)
        if held >= size:
            yield window
            window, held = [], 0
    if window:
        yield window
