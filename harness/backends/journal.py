"""Keeps the calls that each check made on an engine, so that they can be made again."""

import functools
from collections import defaultdict
from typing import Any, cast

from harness.backends.base import Engine
from harness.core.results import Finding

EngineCall = tuple[str, tuple[Any, ...]]
"""A method's name, and its arguments."""

_MOST_STEPS = 1024
"""For one check. No search for an op gets further than this within its budget."""


class Journal:
    """Stands between the checks and an engine."""

    def __init__(self) -> None:
        self.steps: dict[str | Finding | None, list[EngineCall]] = defaultdict(list)
        """By check, or for an op probe by its finding."""
        self.check: str | None = None

    def wrap(self, engine: Engine) -> Engine:
        self._engine = engine
        return cast(Engine, self)

    def __getattr__(self, method: str) -> Any:
        return functools.partial(self.call, method)

    def call(self, method: str, *args: Any) -> Any:
        if method in ("forward", "choose", "time") and len(self.steps[self.check]) < _MOST_STEPS:
            self.steps[self.check].append((method, args))
        return getattr(self._engine, method)(*args)
