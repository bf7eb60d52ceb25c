"""The interface that every backend implements.

To add a backend:

1. Make a folder beside this file. `pytorch/` and `opencl/` are examples.
2. In its `engine.py`, write a class with the methods of `Engine`. It runs in a worker process, so its
   arguments and results must be picklable.
3. In its `__init__.py`, declare a `Backend`. Import the library only inside `make_engine`.
4. Add that to `BACKENDS` in `registry.py`. `--engine NAME` now runs it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np

from harness.core import (
    DEFAULT_MODELS,
    FORMATS,
    Device,
    EngineFailure,
    Finding,
    Module,
    Run,
    Sampling,
    Setting,
)
from harness.ggml import Kernels, Node, NodeTensor
from harness.numerics import Arithmetic, Shortcut, TokenIds
from harness.ops import OpError, OpVerdict
from harness.torch_runtime import SIM_DEVICE
from reference import Floats, Model

CEILING_BYTES = 1 << 29
"""The most that a bandwidth measurement reads. No cache is this large, so more would give the same rate."""
CEILING_SECONDS = 0.004
"""A measurement that takes this long is not dominated by launch latency."""


@dataclass(frozen=True)
class Backend:
    """What one value of `--engine` can do. Other code reads these fields, and never compares the name."""

    name: str
    make_engine: Callable[[], Engine]
    """Called in a worker. Raises `InputError` if the library is missing."""
    library: str | None = None
    """`torch` or `pyopencl`, if its ops run on one of them. Faults are planted in the library."""
    built_in: bool = False
    """True for Crosscheck's own RWKV engines, which run unless the user names another."""
    devices: tuple[str, ...] = ("cpu",)
    """The usual devices. They are reported as absent if the engine cannot be imported."""
    device_type: str | None = None
    """If set, the engine runs only on devices called `TYPE[:N]`, and naming such a device selects it."""
    dtypes: tuple[str, ...] = tuple(FORMATS)
    modes: tuple[str, ...] = ("eager",)
    choose_mode: Callable[[str | None], str | None] = lambda given: given
    """Takes the value of `--mode`, if any, and returns the mode to run in. None means eager."""
    default_models: tuple[str, ...] = DEFAULT_MODELS
    probes_ops: bool = False
    """Whether the engine has a `call_op` method, which the op probes need."""
    repro: Literal["torch_op", "kernel_launch", "ggml_node", "mlx_op"] | None = None
    """What a repro script runs. For `kernel_launch`, the engine needs a `launch_of` method."""
    model_kinds: tuple[str, ...] = ("rwkv",)
    """The values of `Model.kind` that it runs. For `language`, it has the methods of `LanguageInference`."""
    runs_gguf: bool = False
    """Whether it runs GGUF files, and nothing else. It then has the methods of `GgmlInference`."""
    takes_strategy: bool = False
    reads_whole_checkpoint: bool = False
    """Whether loading holds all the weights in host memory at once."""
    runs_model: bool = True
    """False if it only reads what another program computed."""
    subject: str = "The port"
    """After a wrong result, a report says "SUBJECT gave a wrong result. ADVICE"."""
    advice: str = "Compare the port's code with the reference, starting from the place named above."
    describe: Callable[[Sequence[Run]], Iterable[str]] = lambda runs: ()
    """Returns extra lines for the summary, if the device's name does not say what was checked."""


class Inference(Protocol):
    """The part of an engine that the checks use, once a model is loaded.

    A stream is one sequence of tokens with its own RWKV state. A new name starts a new stream.
    """

    def forward(self, stream: str, tokens: Sequence[int], trace: bool) -> ForwardOutput:
        """Returns the logits of every token. With `trace`, it also returns the sites that it can record."""

    def choose(self, stream: str, sampling: Sampling | None, history: TokenIds, seed: int) -> int:
        """Picks the next token on the device, greedily if `sampling` is None. The state does not change."""

    def time(self, stream: str, calls: Sequence[Sequence[int]]) -> ForwardOutput:
        """Times untraced forward calls, and waits for the device after every one."""

    def ceilings(self, working_set: int) -> Ceilings:
        """Measures the device's peak rates, on about `working_set` bytes."""


class LanguageInference(Inference, Protocol):
    """What an engine adds for a language model that is not RWKV."""

    def trace_modules(self, stream: str, tokens: Sequence[int]) -> ForwardOutput:
        """Like `forward`, and checks every op. Its `sites` are the modules' outputs, by path."""

    def checked_ops(self) -> CheckedOps:
        """Ends a series of traced calls, whose ops are checked together. Call it before any other method."""

    def explain_overflow(self, tokens: Sequence[int]) -> Finding | None:
        """None if no overflow changes the logits of these tokens."""


class GgmlInference(Inference, Protocol):
    """What an engine adds if it runs ggml graphs."""

    def trace_nodes(self, stream: str, tokens: Sequence[int], path: Path) -> ForwardOutput:
        """Like `forward`, and saves every node in a file, for `recorded_nodes`."""

    def graph(self, stream: str, tokens: Sequence[int]) -> list[Node]:
        """The nodes that would give these tokens' logits. None is run, and the device has no part in it."""

    def kernels(self) -> tuple[Kernels, ...]:
        """The device's, after the CPU's if that gets any node in which it may take a shortcut."""

    def run_on_cpu(self, node: Node) -> NodeTensor: ...

    def ggml_names(self) -> tuple[Path, str]:
        """The library, and its own name for the device."""


class Engine(Inference, Protocol):
    """Runs a model on a device. A run calls `start`, `load`, `settings`, and then `Inference`'s methods."""

    def survey(self, named: Sequence[str]) -> Survey:
        """Lists the devices. Raises `InputError` if one of `named` is not a valid device name."""

    def start(self, candidate: Candidate) -> Device:
        """Sets the library's flags, and runs a trial op to see whether the device is available."""

    def load(self, model: Model) -> Arithmetic:
        """Uploads the weights. Returns the dtypes that the engine computes in, which set the tolerances."""

    def settings(self) -> dict[str, Setting]:
        """The flags in effect. They are stored with the results."""

    def explain(self, error: Exception) -> EngineFailure:
        """Turns an exception from one of the other methods into a verdict and a message."""


@dataclass(frozen=True)
class Candidate:
    """One configuration to check."""

    device: str
    dtype: str
    mode: str = "eager"
    engine: str = "torch"
    allow_tf32: bool = False
    allow_reduced_sums: bool = False
    kernels: str = "auto"
    """`kernels`, `half` and `fast_math` are for OpenCL."""
    half: str = "auto"
    fast_math: bool = False
    strategy: str | None = None
    """For the `rwkv` package. `device` and `dtype` are then those of the strategy's main stage."""
    simulate_as: str | None = None
    """Other devices than the simulated one ignore it."""
    llama_cpp: str | None = None
    cache_type_k: str | None = None
    """`cache_type_k`, `cache_type_v` and `flash_attn` are llama.cpp's options. None keeps its default."""
    cache_type_v: str | None = None
    flash_attn: str | None = None
    positions: int = 0
    """The most tokens in one stream, for an engine that allocates its cache in advance."""

    @property
    def simulated_as(self) -> str | None:
        return self.simulate_as if self.device == SIM_DEVICE else None


@dataclass(frozen=True)
class Survey:
    versions: dict[str, str]
    """The version of every library that the engine runs on, by name."""
    devices: tuple[str, ...]
    """The devices to try."""
    absent: tuple[Device, ...] = ()


@dataclass(frozen=True)
class ForwardOutput:
    logits: Floats
    shortcuts: frozenset[Shortcut]
    """The cheaper arithmetic in effect during the call: what any flag allowed, and fp16 flushing."""
    sites: dict[str, Floats] = field(default_factory=dict)
    seconds: float = 0.0
    bad_writes: tuple[BadWrite, ...] = ()
    launch_seconds: float | None = None
    """The part of `seconds` spent launching work. A timer that does not synchronise sees only this."""
    late_seconds: float = 0.0
    """The part of `seconds` in which the device still worked after it reported that it had finished."""
    hidden: tuple[int, ...] = ()
    """Rows of `logits` that are only padding, because the engine returns just a call's last position."""
    ops: TracedOps | None = None
    fused: bool = False
    """Whether this call joined kernels that a traced call runs one by one. A compiler may then round less."""


@dataclass(frozen=True)
class ModuleOp:
    """One call of an op, with the place in a language model that made it."""

    verdict: OpVerdict
    module: str | None
    in_cache: bool
    line: str | None = None
    """Only if something is wrong."""
    layer: int | None = None
    """Only for a ggml node. `module` is then its name, which may not say the layer."""
    label: str | None = None
    """What a message calls the place, if not `module`."""


@dataclass(frozen=True)
class TracedOps:
    cache: dict[int, Floats]
    """By layer: a row for each of the latest tokens that it holds."""
    has_new_error: bool
    """Whether an op has been found wrong in a new way. A crash would lose that, until `checked_ops`."""


@dataclass(frozen=True)
class CheckedOps:
    calls: tuple[tuple[int, tuple[ModuleOp, ...]], ...]
    """For each traced call: how many tokens it read, and its ops."""
    modules: tuple[Module, ...]
    """The totals of all traced calls so far."""


@dataclass(frozen=True)
class Ceilings:
    """The best rates measured with correct results, or 0 if no result was correct."""

    bytes_per_second: float
    operations_per_second: float


@dataclass(frozen=True)
class BadWrite:
    """A step wrote outside its buffer, or left part of it unwritten."""

    site: str
    how: Literal["past the end", "before the start", "unwritten"]
    row: int
    """The position within the call."""
    element: int
    """The first bad element: its index in the row if unwritten, or else its distance from the buffer."""
    count: int


@dataclass(frozen=True)
class SavedLaunch:
    """One OpenCL step, with all that a repro script needs to launch it again."""

    source: str
    launches: list[tuple[str, tuple[int, ...], tuple[int, ...], list[str | float]]]
    """Each kernel's name, grid, work-group and arguments. A string names a buffer."""
    buffers: dict[str, Any]
    """Their bits before the step, including a guard zone of `guard` bytes at both ends."""
    guard: int
    output: str
    stored: str
    start: int
    """The index in the output buffer at which the wrong position begins."""


@dataclass(frozen=True)
class SavedNode:
    """A ggml node that went wrong, with all that a repro script needs to run it again."""

    node: Node
    """With the data of its weights."""
    error: OpError
    library: Path
    device: str
    """As ggml names it."""


def joined(outputs: Sequence[ForwardOutput]) -> ForwardOutput:
    """Concatenates the logits of several calls, with every shortcut that any of them could take."""
    logits = np.concatenate([output.logits for output in outputs])
    starts = np.cumsum([0, *(len(output.logits) for output in outputs)]).tolist()
    hidden = tuple(starts[number] + row for number, output in enumerate(outputs) for row in output.hidden)
    shortcuts = frozenset().union(*(output.shortcuts for output in outputs))
    return ForwardOutput(logits, shortcuts, hidden=hidden)


def require_free_bytes(needed: int, free: int, resource: str) -> None:
    if needed > free:
        raise EngineFailure.unsupported(
            f"needs about {needed / 1e9:,.1f} GB of {resource}, and there is {free / 1e9:,.1f} GB. "
            "Free some, or try a smaller model or dtype."
        )
