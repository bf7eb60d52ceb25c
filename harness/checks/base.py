"""What every check is given, and what it returns."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from harness.backends import Inference
from harness.core import EngineFailure, Finding, Generation, LayerReport, Sampling, Speed, Status
from harness.numerics import Arithmetic
from reference import Model

LONGEST_CALL = 256
"""Tokens in one prefill call, and in one pass of the reference, so that memory does not grow with a run."""

Progress = Callable[[str, float], None]
"""Told the phase and the share of the work that is done. A crash is blamed on the phase last named."""


class ProgressDisplay(Protocol):
    """Shows the runs of a command, one after another."""

    def begin(self, label: str) -> Progress: ...


ShowProgress = Callable[[int], contextlib.AbstractContextManager[ProgressDisplay]]
"""Takes the number of runs."""


@dataclass(frozen=True)
class CheckContext:
    engine: Inference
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
