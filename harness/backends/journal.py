"""Keeps the calls that each check made on an engine, so that a repro can make them again."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from harness.backends.base import Ceilings, ForwardOutput
from harness.backends.host import Host
from harness.core import Finding, Sampling
from harness.numerics import TokenIds

_MOST_CALLS = 1024
"""For one check. No search for an op gets further than this within its time."""


@dataclass(frozen=True)
class EngineCall:
    method: Callable[..., Any]
    """One of `Host`'s."""
    args: tuple[Any, ...]


class Journal:
    """Stands between the checks and a worker's host."""

    host: Host

    def __init__(self) -> None:
        self.calls: dict[str | Finding | None, list[EngineCall]] = defaultdict(list)
        """By check, or for an op probe by its finding."""
        self.check: str | None = None

    def _keep(self, method: Callable[..., Any], *args: Any) -> None:
        if len(self.calls[self.check]) < _MOST_CALLS:
            self.calls[self.check].append(EngineCall(method, args))

    def forward(self, stream: str, tokens: Sequence[int], trace: bool) -> ForwardOutput:
        self._keep(Host.forward, stream, tokens, trace)
        return self.host.forward(stream, tokens, trace)

    def choose(self, stream: str, sampling: Sampling | None, seen: TokenIds, seed: int) -> int:
        self._keep(Host.choose, stream, sampling, seen, seed)
        return self.host.choose(stream, sampling, seen, seed)

    def time(self, stream: str, calls: Sequence[Sequence[int]]) -> ForwardOutput:
        self._keep(Host.time, stream, calls)
        return self.host.time(stream, calls)

    def ceilings(self, working_set: int) -> Ceilings:
        return self.host.ceilings(working_set)
