"""What every check is given, and what it returns."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from harness.backends import ForwardOutput, Inference, SavedNode
from harness.core import (
    EngineFailure,
    Finding,
    Generation,
    LayerReport,
    Module,
    OpResult,
    Quantisation,
    Sampling,
    Speed,
    Status,
)
from harness.numerics import Arithmetic
from harness.sweep import KnownBug
from reference import Model

LONGEST_CALL = 256
"""The most tokens in one prefill call or one pass of the reference, so that memory use stays bounded."""

Progress = Callable[[str, float], None]
"""Takes the current phase and the share of the work that is done. A crash is reported in the last phase."""


class ProgressDisplay(Protocol):
    """Shows the runs of a command, one after another."""

    def begin(self, label: str) -> Progress: ...

    def announce(self, error: Finding) -> None:
        """Shows the first error of the run that began last."""


ShowProgress = Callable[[int], contextlib.AbstractContextManager[ProgressDisplay]]
"""Takes the number of runs."""


@dataclass(frozen=True)
class CheckContext:
    engine: Inference
    """The engine under test, with the model already loaded. Its methods may raise `EngineFailure`."""
    model: Model
    arithmetic: Arithmetic
    prompt: tuple[int, ...]
    tokens: int
    """How many tokens to generate after the prompt."""
    seed: int
    sampling: Sampling
    decode: Callable[[Sequence[int]], str] | None
    progress: Progress
    known_wrong: bool = False
    """Whether an earlier check found an error in the forward pass. If so, do not report wrong logits."""
    known_bugs: Sequence[KnownBug] = ()
    """Those of this device and torch. There are none if a fault is planted."""
    strict: bool = False
    """Whether a known bug is an error."""
    full: bool = False
    announce: Callable[[Iterable[Finding]], None] = lambda findings: None
    """Shows the run's first error at once, if it is among these. The check must still return it."""


@dataclass(frozen=True)
class CheckResult:
    status: Status
    """Use `status_of(findings, decided)`. A check reports a failure as a finding of severity `error`."""
    findings: tuple[Finding, ...] = ()
    failure: EngineFailure | None = None
    """What stopped the check early. Everything that ran before it has been checked."""
    layers: LayerReport | None = None
    generations: tuple[Generation, ...] = ()
    speed: Speed | None = None
    coverage: str | None = None
    modules: tuple[Module, ...] = ()
    ops: tuple[OpResult, ...] = ()
    """For a model whose ops are checked one by one: all of them, if any call was left out."""
    notes: tuple[str, ...] = ()
    node: SavedNode | None = None
    quantisation: Quantisation | None = None


@dataclass(frozen=True)
class ForwardCall:
    tokens: Sequence[int]
    output: ForwardOutput
    chosen: int | None = None
    """The valid token that the device picked from this call's last logits, if any."""


def chunks(tokens: Sequence[int], size: int) -> list[Sequence[int]]:
    return [tokens[start : start + size] for start in range(0, len(tokens), size)]


def windows(calls: Iterable[ForwardCall], size: int) -> Iterator[list[ForwardCall]]:
    """Groups calls until they hold `size` tokens."""
    window, held = [], 0
    for call in calls:
        window.append(call)
        held += len(call.tokens)
        if held >= size:
            yield window
            window, held = [], 0
    if window:
        yield window
