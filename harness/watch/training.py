"""Follows a program's training: its step, and the line of the forward pass behind each autograd node."""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import cachetools
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from harness.call_log import IN_BACKWARD, Phase
from harness.capture import autograd_node, next_node_number
from harness.modules import Callsite, in_nested_backward, running_functions

_KEPT_NODES = 1 << 17
_KEPT_PASSES = 1 << 14
"""Far more than the checkpoints of one step, each of which may start a pass."""
_NODES_PER_OP = 4
"""An in-place op on a view makes a few more nodes after it has run."""


class Place(NamedTuple):
    callsite: Callsite
    """In a backward pass, that of the forward op."""
    phase: Phase
    step: int | None
    ticket: int
    """Counts up as the program runs."""

    @property
    def backward(self) -> bool:
        return self.phase in IN_BACKWARD

    @property
    def when(self) -> str | None:
        """The pass and the step, in words."""
        if self.backward:
            return f"in the backward pass of step {self.step}"
        return f"in step {self.step}" if self.step else None


class Training:
    def __init__(self) -> None:
        self._origins: cachetools.FIFOCache[int, Callsite] = cachetools.FIFOCache(_KEPT_NODES)
        self._recomputed: cachetools.FIFOCache[int, Callsite] = cachetools.FIFOCache(_KEPT_NODES)
        """For the nodes that are made in a backward pass. On a GPU, its thread numbers them from 0 again."""
        self._is_nested: cachetools.FIFOCache[int, bool] = cachetools.FIFOCache(_KEPT_PASSES)
        """By backward pass."""
        self._callsites: weakref.WeakValueDictionary[Any, Callsite] = weakref.WeakValueDictionary()
        self._thread = threading.local()
        self._steps: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._passes, self._in_optimizer, self._has_stepped = 0, False, False
        self._tickets = itertools.count()

    @contextlib.contextmanager
    def counting_steps(self) -> Iterator[None]:
        def count(optimizer: Any, *_: Any) -> None:
            self._steps[optimizer] = self._steps.get(optimizer, 0) + 1
            self._in_optimizer, self._has_stepped = False, True

        def begin(*_: Any) -> None:
            self._in_optimizer = True

        with register_optimizer_step_pre_hook(begin), register_optimizer_step_post_hook(count):
            yield

    def note_op(self) -> Place:
        """Returns the place of the op that is running. Its node was made just before, so a new one is its."""
        if (current := torch._C._current_graph_task_id()) >= 0 and current not in self._is_nested:
            self._is_nested[current] = is_nested = in_nested_backward()
            self._passes += not (is_nested and self._passes)
        node = autograd_node()
        here = (
            Callsite.here() if node is None else self._in_backward(node, self._is_nested.get(current, False))
        )
        if (number := next_node_number()) != (before := getattr(self._thread, "next_node", -1)):
            self._thread.next_node = number
            origins = self._origins if node is None else self._recomputed
            shared = self._callsites.setdefault((here.lines, *map(id, here.modules)), here)
            # Nested checkpoints have each made a node before their first op.
            own = min(number - before, running_functions() or 1) if number - before > 1 else 1
            origins.update(dict.fromkeys(range(number - own, number), shared))
        # Until an optimizer has stepped, backward passes stand in for steps.
        step = max(self._steps.values()) + 1 if self._has_stepped and self._steps else self._passes or None
        phase: Phase = "optimizer" if self._in_optimizer and not here.modules else "forward"
        if node is not None:
            phase = "recomputation" if here.checkpoint and torch.is_grad_enabled() else "backward"
        place = self._thread.latest = Place(here, phase, step, next(self._tickets))
        return place

    def latest_place(self) -> Place:
        """Of this thread. Each is given only once."""
        return vars(self._thread).pop("latest", None) or self.note_op()

    def _in_backward(self, node: Any, is_nested: bool) -> Callsite:
        if not (forward := self._origin_of(node, is_nested)):
            return Callsite.here()
        inner = Callsite.in_backward()
        is_recomputed = inner.modules or (inner.lines and torch.is_grad_enabled())
        return inner.recomputing(forward) if is_recomputed else forward

    def _origin_of(self, node: Any, is_nested: bool) -> Callsite | None:
        if not hasattr(node, "_sequence_nr"):
            return None
        tables = (self._recomputed, self._origins) if is_nested else (self._origins, self._recomputed)
        numbers = range(node._sequence_nr(), node._sequence_nr() - _NODES_PER_OP, -1)
        return next((table[x] for x in numbers for table in tables if x in table), None)
