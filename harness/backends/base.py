"""What the checks need from an engine. Everything here crosses the pipe to the worker."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import numpy as np

from harness.core.failures import EngineFailure
from harness.core.results import Device, Sampling, Setting
from harness.numerics.declared import Arithmetic, Shortcut
from harness.numerics.sampling import TokenIds
from reference.model import Model
from reference.tensors import Floats

CEILING_BYTES = 1 << 29
"""The largest working set of a bandwidth probe. It is beyond any cache, so a larger one reads no faster."""


@dataclass(frozen=True)
class Candidate:
    device: str
    dtype: str
    mode: str = "eager"
    engine: str = "torch"
    allow_tf32: bool = False
    allow_reduced_sums: bool = False
    kernels: str = "auto"
    """This and the next two are OpenCL's."""
    half: str = "auto"
    fast_math: bool = False
    strategy: str | None = None
    """The `rwkv` package's. `device` and `dtype` are then those of its main stage."""


@dataclass(frozen=True)
class BadWrite:
    """A step wrote outside its buffer, or left part of it unwritten."""

    site: str
    how: Literal["past the end", "before the start", "unwritten"]
    row: int
    """The position within the call."""
    element: int
    """The first one: in its row if unwritten, and otherwise counted from the buffer's edge."""
    count: int


@dataclass(frozen=True)
class ForwardOutput:
    logits: Floats
    shortcuts: frozenset[Shortcut]
    """What the backend's flags allowed while this ran, whoever set them, and whether it flushes."""
    sites: dict[str, Floats] = field(default_factory=dict)
    seconds: float = 0.0
    bad_writes: tuple[BadWrite, ...] = ()
    launch_seconds: float | None = None
    """The part of `seconds` before any waiting for the device, which is all that a careless timer sees."""
    late_seconds: float = 0.0
    """The part spent on work that was still going on after the device said that it had finished."""
    hidden: tuple[int, ...] = ()
    """Rows of `logits` that are only padding, since the engine gives a call's last position alone."""


@dataclass(frozen=True)
class SavedLaunch:
    """One OpenCL step, ready to be launched again somewhere else."""

    source: str
    launches: list[tuple[str, tuple[int, ...], tuple[int, ...], list[str | float]]]
    """Each kernel's name, grid, work-group and arguments. A string names a buffer."""
    buffers: dict[str, Any]
    """Their bits before the step, guards and all."""
    guard: int
    output: str
    stored: str
    start: int
    """Where in the output the position in question begins."""


@dataclass(frozen=True)
class Ceilings:
    """The best rates seen with right results; 0 where no probe was right."""

    bytes_per_second: float
    operations_per_second: float


@dataclass(frozen=True)
class Survey:
    version: str | None
    devices: tuple[str, ...]
    """Those worth a trial."""
    absent: tuple[Device, ...]
    libraries: dict[str, str] = field(default_factory=dict)
    """The versions of what else the engine rests on."""


class Engine(Protocol):
    """A stream is one sequence of tokens with a state of its own. It begins when first named."""

    def survey(self, named: Sequence[str]) -> Survey:
        """Lists the devices. Raises `InputError` if one of `named` can be no device at all."""

    def start(self, candidate: Candidate) -> Device:
        """Sets the backend's flags and runs a trial op."""

    def load(self, model: Model) -> Arithmetic: ...

    def settings(self) -> dict[str, Setting]: ...

    def forward(self, stream: str, tokens: Sequence[int], trace: bool) -> ForwardOutput:
        """One call: the logits of every token, and if traced, the sites that the engine can show."""

    def choose(self, stream: str, sampling: Sampling | None, seen: TokenIds, seed: int) -> int:
        """Picks the next token on the device, greedily if `sampling` is None. It is not fed back."""

    def time(self, stream: str, calls: Sequence[Sequence[int]]) -> ForwardOutput:
        """Makes the calls untraced, and waits for each before the next."""

    def ceilings(self, working_set: int) -> Ceilings: ...

    def explain(self, error: Exception) -> EngineFailure:
        """The verdict on an exception that one of the other methods raised."""


def joined(outputs: Sequence[ForwardOutput]) -> ForwardOutput:
    """The logits of several calls as one, with every shortcut that any of them could take."""
    logits = np.concatenate([output.logits for output in outputs])
    starts = itertools.accumulate((len(output.logits) for output in outputs), initial=0)
    hidden = tuple(
        start + row for start, output in zip(starts, outputs, strict=False) for row in output.hidden
    )
    return ForwardOutput(logits, frozenset().union(*(output.shortcuts for output in outputs)), hidden=hidden)
