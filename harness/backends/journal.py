"""Keeps the calls that each check made on an engine, so that a repro can make them again."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from harness.backends.base import ForwardOutput, SavedNode
from harness.backends.host import Host
from harness.core import Finding, Sampling
from harness.mlx_ops import MlxVerdict, WrongOp
from harness.numerics import TokenIds

_MOST_CALLS = 1024
"""The limit for one check. The search for a wrong op runs out of time before it replays this many."""


@dataclass(frozen=True)
class EngineCall:
    method: Callable[..., Any]
    """A method of `Host`."""
    args: tuple[Any, ...]


class Journal:
    """Passes the checks' calls on to a worker's host, and records them."""

    host: Host

    def __init__(self) -> None:
        self.calls: dict[str | Finding | None, list[EngineCall]] = defaultdict(list)
        """By check, or for an op probe by its finding."""
        self.check: str | None = None
        self.node: SavedNode | None = None
        """The first ggml node that went wrong. Its repro needs no earlier call."""
        self.mlx_op: WrongOp | None = None
        """The first MLX op that was found wrong, likewise."""

    def _record(self, method: Callable[..., Any], *args: Any) -> None:
        if len(self.calls[self.check]) < _MOST_CALLS:
            self.calls[self.check].append(EngineCall(method, args))

    def forward(self, stream: str, tokens: Sequence[int], trace: bool) -> ForwardOutput:
        self._record(Host.forward, stream, tokens, trace)
        return self.host.forward(stream, tokens, trace)

    def trace_modules(self, stream: str, tokens: Sequence[int]) -> ForwardOutput:
        self._record(Host.forward, stream, tokens, False)  # The search for a wrong op checks every op itself.
        return self.host.trace_modules(stream, tokens)

    def first_wrong_op(self, calls: Sequence[Sequence[int]], module: str | None) -> MlxVerdict:
        verdict = self.host.first_wrong_op(calls, module)
        self.mlx_op = self.mlx_op or verdict.wrong
        return verdict

    def choose(self, stream: str, sampling: Sampling | None, history: TokenIds, seed: int) -> int:
        self._record(Host.choose, stream, sampling, history, seed)
        return self.host.choose(stream, sampling, history, seed)

    def time(self, stream: str, calls: Sequence[Sequence[int]]) -> ForwardOutput:
        self._record(Host.time, stream, calls)
        return self.host.time(stream, calls)

    def __getattr__(self, method: str) -> Any:
        """No repro needs the host's other methods, so they are not recorded."""
        return getattr(self.host, method) if hasattr(Host, method) else object.__getattribute__(self, method)
