"""Follows a program's training: its step, and the line of the forward pass behind each autograd node."""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import cachetools
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from harness.modules import Callsite
from harness.ops.aten import autograd_node

_KEPT_NODES = 1 << 17
_NODES_PER_OP = 4
"""An in-place op on a view makes a few more nodes after it has run."""
_next_node = getattr(torch._C._autograd, "_get_sequence_nr", lambda: 0)
"""Autograd numbers its nodes as it makes them. Old releases do not tell the number."""


class Place(NamedTuple):
    callsite: Callsite
    """In a backward pass, that of the forward op."""
    backward: bool
    step: int | None

    @property
    def when(self) -> str | None:
        """The pass and the step, in words."""
        if self.backward:
            return f"in the backward pass of step {self.step}"
        return f"in step {self.step}" if self.step else None


class Training:
    def __init__(self) -> None:
        self._origins: cachetools.FIFOCache[int, Callsite] = cachetools.FIFOCache(_KEPT_NODES)
        self._callsites: weakref.WeakValueDictionary[Any, Callsite] = weakref.WeakValueDictionary()
        self._thread = threading.local()
        self._steps: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._passes, self._latest_pass = 0, -1

    @contextlib.contextmanager
    def counting_steps(self) -> Iterator[None]:
        def count(optimizer: Any, *_: Any) -> None:
            self._steps[optimizer] = self._steps.get(optimizer, 0) + 1

        with register_optimizer_step_post_hook(count):
            yield

    def note_op(self) -> Place:
        """Returns the place of the op that is running. Its node was made just before, so a new one is its."""
        here = Callsite.here()
        if (number := _next_node()) != getattr(self._thread, "next_node", None):
            self._thread.next_node = number
            self._origins[number - 1] = self._callsites.setdefault((here.lines, *map(id, here.modules)), here)
        if (current := torch._C._current_graph_task_id()) > self._latest_pass:
            self._passes, self._latest_pass = self._passes + 1, current
        return self._place(here)

    def _place(self, callsite: Callsite) -> Place:
        node = autograd_node()
        if node is not None and hasattr(node, "_sequence_nr") and not callsite.modules:
            numbers = range(node._sequence_nr(), node._sequence_nr() - _NODES_PER_OP, -1)
            callsite = next(filter(None, map(self._origins.get, numbers)), callsite)
        # Until an optimizer has stepped, backward passes stand in for steps.
        step = max(self._steps.values()) + 1 if self._steps else self._passes or None
        return Place(callsite, node is not None, step)
