"""What the checks need from an engine. Everything here crosses the pipe to the worker."""

import re
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from harness._formats import FP32, Format
from harness._results import Device, Kind, Sampling, Setting, Verdict
from reference._model import Model
from reference._tensors import Floats

Shortcut = Literal["TF32", "bf16 products", "16-bit sums", "fast-math", "fp16 flushing"]
"""Cheaper arithmetic. A backend's flag allows all but the last, which is how some hardware works."""

Ids = Sequence[int] | NDArray[np.intp]
"""A long run's are an array, which costs nearly nothing to pass."""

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
class Arithmetic:
    """What an engine promises about its rounding. It is declared, never measured from a run."""

    dtype: Format
    wide_sites: frozenset[str]
    """Sites of a block that are kept in fp32 whatever the dtype."""
    wide_weights: frozenset[str]
    fused: bool = False
    """Whether a step may get its inputs unrounded, and not as they were recorded."""
    rescale_every: int = 0
    narrow_functions: bool = False
    """Whether `exp` and `tanh` are computed in the dtype itself, and not in fp32 and then rounded."""
    narrow_recurrence: bool = False
    """Whether the recurrence rounds the operands of its products to the dtype, though the state is fp32."""
    stages: tuple[Format, ...] = ()
    """Where they differ, the dtype of each block and then of the head. `dtype` is the coarsest."""
    quantised: frozenset[int] = frozenset()
    """The places in `stages` whose matrices are `i8`."""
    stored: Format | None = None
    """The checkpoint's own format, if the engine computes `ln0` and rescales weights in that."""
    sampler: Literal["ours", "theirs", "top-p first", "host"] = "ours"
    """The third is an outside one too. It cuts by top-p, then by top-k, and only then applies temperature."""
    notes: tuple[str, ...] = ()

    def _stage(self, name: str) -> int:
        layer = layer_of(name)
        return layer if layer is not None else 0 if name.startswith("emb") else len(self.stages) - 1

    def dtype_at(self, name: str) -> Format:
        """For a site or a tensor."""
        return self.stages[self._stage(name)] if self.stages else self.dtype

    def quantises(self, tensor: str) -> bool:
        return self._stage(tensor) in self.quantised and tensor.endswith(".weight") and tensor != "emb.weight"

    def site_format(self, site: str) -> Format:
        if within_block(site) in self.wide_sites:
            return FP32
        if self.stages and site.endswith("ffn.residual"):  # It is seen only once the next stage has cast it.
            return min(self.stages[self._stage(site) :][:2], key=lambda each: each.digits)
        return self.dtype_at(site)

    def weight_format(self, tensor: str) -> Format:
        return FP32 if within_block(tensor) in self.wide_weights else self.dtype_at(tensor)


def layer_of(name: str) -> int | None:
    match = re.match(r"blocks\.(\d+)\.", name)
    return int(match[1]) if match else None


def within_block(name: str) -> str:
    return name.split(".", 2)[2] if name.startswith("blocks.") else name


@dataclass(frozen=True)
class Breach:
    """A step wrote outside its buffer, or left part of it unwritten."""

    site: str
    how: Literal["past the end", "before the start", "unwritten"]
    row: int
    """The position within the call."""
    element: int
    """The first one: in its row if unwritten, and otherwise counted from the buffer's edge."""
    count: int


@dataclass(frozen=True)
class Output:
    logits: Floats
    shortcuts: frozenset[Shortcut]
    """What the backend's flags allowed while this ran, whoever set them, and whether it flushes."""
    sites: dict[str, Floats] = field(default_factory=dict)
    seconds: float = 0.0
    breaches: tuple[Breach, ...] = ()
    launch_seconds: float | None = None
    """The part of `seconds` before any waiting for the device, which is all that a careless timer sees."""
    late_seconds: float = 0.0
    """The part spent on work that was still going on after the device said that it had finished."""
    hidden: tuple[int, ...] = ()
    """Rows of `logits` that are only padding, since the engine gives a call's last position alone."""


@dataclass(frozen=True)
class Launched:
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


@dataclass(eq=False)
class EngineFailure(Exception):
    """The candidate could not go on. This is a verdict on it, not a fault in Crosscheck."""

    verdict: Verdict
    kind: Kind
    detail: str
    op: str | None = None
    files: dict[str, str] = field(default_factory=dict)
    """Evidence to save with the results, by name."""
    cause: Literal["exception", "out_of_memory"] | None = None
    """For a crash that the process survived."""

    def __str__(self) -> str:
        return self.detail

    def __reduce__(self) -> tuple[Any, ...]:
        return EngineFailure, astuple(self)

    @staticmethod
    def raised(description: str) -> "EngineFailure":
        return EngineFailure("crash", "crash", f"raised {description}", cause="exception")

    @staticmethod
    def out_of_memory() -> "EngineFailure":
        detail = "ran out of memory. Free some, or try a smaller model or dtype."
        return EngineFailure("crash", "crash", detail, cause="out_of_memory")

    @staticmethod
    def unsupported(detail: str, op: str | None = None) -> "EngineFailure":
        return EngineFailure("unsupported", "unsupported_op", detail, op)

    @staticmethod
    def unavailable(reason: str) -> "EngineFailure":
        return EngineFailure("unavailable", "crash", reason)


class Engine(Protocol):
    """A stream is one sequence of tokens with a state of its own. It begins when first named."""

    def survey(self, named: Sequence[str]) -> Survey:
        """Lists the devices. Raises `InputError` if one of `named` can be no device at all."""

    def start(self, candidate: Candidate) -> Device:
        """Sets the backend's flags and runs a trial op."""

    def load(self, model: Model) -> Arithmetic: ...

    def settings(self) -> dict[str, Setting]: ...

    def forward(self, stream: str, tokens: Sequence[int], trace: bool) -> Output:
        """One call: the logits of every token, and if traced, the sites that the engine can show."""

    def choose(self, stream: str, sampling: Sampling | None, seen: Ids, seed: int) -> int:
        """Picks the next token on the device, greedily if `sampling` is None. It is not fed back."""

    def time(self, stream: str, calls: Sequence[Sequence[int]]) -> Output:
        """Makes the calls untraced, and waits for each before the next."""

    def ceilings(self, working_set: int) -> Ceilings: ...

    def explain(self, error: Exception) -> EngineFailure:
        """The verdict on an exception that one of the other methods raised."""
