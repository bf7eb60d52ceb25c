"""What a backend declares, and the interface of its engine. The data types cross the pipe to the worker."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import numpy as np

from harness.core import DEFAULT_MODELS, Device, EngineFailure, Run, Sampling, Setting
from harness.numerics import Arithmetic, Shortcut, TokenIds
from reference import Floats, Model

CEILING_BYTES = 1 << 29
"""The largest working set of a bandwidth probe. It is beyond any cache, so a larger one reads no faster."""
SIM_DEVICE = "sim"


@dataclass(frozen=True)
class Backend:
    """What one value of `--engine` can do. Other code reads these fields, and never tests the name."""

    name: str
    make_engine: "Callable[[], Engine]"
    """Called in a worker, which alone imports the library. Raises `InputError` if that is missing."""
    library: str | None = None
    """`torch` or `pyopencl`, if its ops run on that. Faults are planted in the library."""
    built_in: bool = False
    """Whether it is Crosscheck's own RWKV, which runs unless the user names another engine."""
    devices: tuple[str, ...] = ("cpu",)
    """The usual ones, which are reported as absent if the engine cannot be imported."""
    device_type: str | None = None
    """If given, the engine runs only on devices called `TYPE[:N]`, and naming one selects it."""
    modes: tuple[str, ...] = ("eager",)
    choose_mode: Callable[[str | None], str | None] = lambda given: given
    """Takes `--mode`. Returning None means eager."""
    default_models: tuple[str, ...] = DEFAULT_MODELS
    probes_ops: bool = False
    """Whether its engine has `call_op`."""
    repro: Literal["torch_op", "kernel_launch"] | None = None
    takes_strategy: bool = False
    reads_whole_checkpoint: bool = False
    runs_model: bool = True
    """False if it only reads what another program computed."""
    subject: str = "The port"
    """With `advice`, what a report says after a wrong result."""
    advice: str = "Compare the port's code with the reference, starting from the place named above."
    describe: Callable[[Sequence[Run]], Iterable[str]] = lambda runs: ()
    """Lines for the summary about its runs, where the device's name does not say enough."""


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
    versions: dict[str, str]
    """Of the libraries that the engine runs on, by name."""
    devices: tuple[str, ...]
    """The devices to try."""
    absent: tuple[Device, ...] = ()


class Inference(Protocol):
    """A loaded model, as the checks use it.

    A stream is one sequence of tokens with a state of its own. It begins when it is first named.
    """

    def forward(self, stream: str, tokens: Sequence[int], trace: bool) -> ForwardOutput:
        """One call: the logits of every token, and if traced, the sites that the engine can show."""

    def choose(self, stream: str, sampling: Sampling | None, seen: TokenIds, seed: int) -> int:
        """Picks the next token on the device, greedily if `sampling` is None. It is not fed back."""

    def time(self, stream: str, calls: Sequence[Sequence[int]]) -> ForwardOutput:
        """Makes the calls untraced, and waits for each before the next."""

    def ceilings(self, working_set: int) -> Ceilings: ...


class Engine(Inference, Protocol):
    """Runs a model on a device, inside a worker."""

    def survey(self, named: Sequence[str]) -> Survey:
        """Lists the devices. Raises `InputError` if one of `named` can be no device at all."""

    def start(self, candidate: Candidate) -> Device:
        """Sets the backend's flags and runs a trial op."""

    def load(self, model: Model) -> Arithmetic: ...

    def settings(self) -> dict[str, Setting]: ...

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


def require_room(needed: int, room: int, where: str) -> None:
    if needed > room:
        raise EngineFailure.unsupported(
            f"needs about {needed / 1e9:,.1f} GB of {where}, and there is {room / 1e9:,.1f} GB. "
            "Free some, or try a smaller model or dtype.",
        )
