"""Runs a ggml graph in NumPy, twice side by side: in fp64, and with a correct backend's rounding.

The first pass is the reference for a model that has no other. The distance between the two says how far
correct logits may drift.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from harness.core import FORMATS
from harness.ggml import products
from harness.ggml.cache import QUANTISED_WRITE, as_cached
from harness.ggml.calls import NodeCall, calls_of
from harness.ggml.node import Kernels, Node, NodeTensor
from harness.ggml.shortcuts import PRODUCTS, choices_for
from harness.numerics import Rounding, Shortcut, SimulatedRounding, thresholds
from harness.ops import HostTensor, NotChecked, RecordedCall, Values, tiles
from harness.ops.calls import tiles_at_once, tolerance
from reference import in_threads
from reference.loading import GgufTensor, block_of

_EXACT, _SIMULATED = 0, 1
Observer = Callable[[Node, Values], None]
"""Takes each node and its exact result. If it changes that, later nodes read the new values."""


class _Product(NamedTuple):
    """A matmul that waits for others with the same weight, since dequantising that is slow."""

    call: NodeCall
    left: Values
    store: Callable[[Values], None]


class GraphPasses:
    """Runs the graphs of one sequence of tokens. It keeps the cache that one graph writes for the next."""

    def __init__(
        self,
        weights: Mapping[str, GgufTensor],
        run_on_cpu: Callable[[Node], NodeTensor],
        kernels: Sequence[Kernels],
        draw: int,
    ) -> None:
        """`run_on_cpu` runs the nodes that have no reference. The second pass simulates the worst rounding of
        any of the `kernels`. If there are none, it is skipped."""
        self._weights, self._run_on_cpu, self._kernels = weights, run_on_cpu, kernels
        self._simulated = SimulatedRounding(draw)
        self._passes = (_EXACT, _SIMULATED) if kernels else (_EXACT,)
        self._memory: dict[int, Values] = {}
        """The memory of each tensor that is not a view, by `owner_id`, with one row for each pass."""
        self._results: list[Values] = []
        """Those of the latest node, one for each pass."""
        self.overflow: str | None = None
        """The first node whose result is too large for its type."""

    def run(self, nodes: Iterable[Node], observe: Observer | None = None) -> list[Values]:
        """Returns the last node's result in each pass. `nodes` is read twice."""
        _run_in_step([self._steps(nodes, observe, freed=("activation",))])
        return self._results

    @staticmethod
    def run_together(graphs: Mapping["GraphPasses", Iterable[Node]]) -> list[list[Values]]:
        """Like `run`, for the last graph of each of several sequences. Each weight is dequantised once."""
        _run_in_step([x._steps(nodes, None, freed=("activation", "cache")) for x, nodes in graphs.items()])
        return [passes._results for passes in graphs]

    def _steps(
        self, nodes: Iterable[Node], observe: Observer | None, freed: Sequence[str]
    ) -> Iterator[list[_Product]]:
        """Yields matmuls for the caller to compute. Tensors of the `freed` kinds end at their last use."""
        last_use = {
            x.owner_id: number
            for number, node in enumerate(nodes)
            for x in (*node.sources, node.result)
            if x and x.kind in freed
        }
        for number, node in enumerate(nodes):
            self._results = [self._view(node.result, which) for which in self._passes]
            if waiting := self._run_node(
                node, self._results, self._simulated.noise(number, node.result.shape[-1:])
            ):
                yield waiting
            if observe:
                observe(node, self._results[_EXACT])
            for x in (*node.sources, node.result):
                if x and last_use.get(x.owner_id) == number:
                    self._memory.pop(x.owner_id, None)

    def _view(self, x: NodeTensor, which: int) -> Values:
        if x.owner_id not in self._memory:
            dtype = np.float64 if x.dtype in FORMATS else np.int64
            self._memory[x.owner_id] = np.zeros((len(self._passes), x.owner_size), dtype)
        memory, (values, size) = self._memory[x.owner_id][which], block_of(x.type)
        offset, *strides = (at // size * values * memory.itemsize for at in (x.offset, *x.strides))
        strides[-1] //= values
        return np.ndarray(x.shape, memory.dtype, memory, offset, strides)

    def _inputs(self, node: Node, which: int) -> list[HostTensor | None]:
        def read(x: NodeTensor) -> HostTensor:
            if x.kind == "weight" or (x.data is not None and x.owner_id not in self._memory):
                return x.with_weights(self._weights).host()
            return HostTensor(self._view(x, which), "fp32" if x.dtype in FORMATS else x.dtype)

        return [read(x) if x else None for x in node.sources]

    def _run_node(self, node: Node, results: list[Values], noise: Values) -> list[_Product]:
        """Fills `results`, or returns the matmuls that will."""
        inputs = [self._inputs(node, which) for which in self._passes]
        shortcuts = frozenset[Shortcut]().union(
            *(choices_for(replace(node, kernels=k))[-1] for k in self._kernels)
        )
        if self._kernels and node.op == "ARGSORT":
            inputs[_SIMULATED] = [_with_close_scores_swapped(node, *(x for (x,) in inputs))]
        try:
            if node.op in PRODUCTS:
                return list(self._products(node, inputs, results, shortcuts, noise))
            for which in self._passes:
                for call in calls_of(node, inputs[which]):
                    if call.reference is QUANTISED_WRITE:
                        y = call.args["x"].wide()
                        y = y if which == _EXACT else as_cached(y, node.result.type)
                    else:
                        y = _evaluate(call, node, *(() if which == _EXACT else (shortcuts, noise)))
                    self._store(node, results[which], call, y, which)
        except NotChecked:
            for which in self._passes:
                results[which][...] = self._on_cpu(node, inputs[which], results[which])
        return []

    def _products(
        self,
        node: Node,
        inputs: list[list[HostTensor | None]],
        results: list[Values],
        shortcuts: frozenset[Shortcut],
        noise: Values,
    ) -> Iterator[_Product]:
        def store(call: NodeCall, x: Values, which: int, y: Values) -> None:
            if which == _SIMULATED:
                y = y + noise * products.simulated_error(x, y, node.source(0).type, shortcuts)
            self._store(node, results[which], call, y, which)

        for which in self._passes:
            for call in calls_of(node, inputs[which]):
                x = call.args["left"].wide()
                x = products.simulated_activations(x, shortcuts) if which == _SIMULATED else x
                yield _Product(call, x, functools.partial(store, call, x, which))

    def _store(self, node: Node, result: Values, call: NodeCall, y: Values, which: int) -> None:
        if which == _SIMULATED and (dtype := FORMATS.get(node.result.dtype)):
            y = self._simulated.stored(y, dtype)
            if not self.overflow and (np.abs(y[np.isfinite(y)]) > dtype.largest).any():
                self.overflow = node.name
        index: Any = ... if call.index is None else call.index
        result[index] = y.reshape(result[index].shape)

    def _on_cpu(self, node: Node, inputs: Sequence[HostTensor | None], before: Values) -> Values:
        def stored(x: NodeTensor, values: Values) -> NodeTensor:
            if x.kind == "weight":
                return x.with_weights(self._weights)
            if x.is_quantised or x.dtype == "bf16":  # NumPy has no such types.
                x = replace(x, type="F32")
            return x.holding(values.astype(x.dtype.replace("fp", "float")))

        pairs = zip(node.sources, inputs, strict=True)
        sources = tuple(stored(x, values.raw) if x and values else None for x, values in pairs)
        result = self._run_on_cpu(replace(node, sources=sources, result=stored(node.result, before)))
        return result.host().values()


@np.errstate(all="ignore")
def _run_in_step(graphs: Sequence[Iterator[list[_Product]]]) -> None:
    """Runs each graph up to its next matmul, and then joins the rows that have the same right operand."""
    for waiting in itertools.zip_longest(*graphs, fillvalue=()):
        groups: dict[Hashable, list[_Product]] = defaultdict(list)
        for product in itertools.chain.from_iterable(waiting):
            right = product.call.args["right"].raw
            groups[right.ctypes.data, right.shape, right.strides, product.left.shape[:-2]].append(product)
        for group in groups.values():
            y = _matmul_with(group[0].call, np.concatenate([x.left for x in group], -2))
            ends = np.cumsum([x.left.shape[-2] for x in group])
            for product, rows in zip(group, np.split(y, ends[:-1], -2), strict=True):
                product.store(rows)


def _matmul_with(call: NodeCall, left: Values) -> Values:
    shape = (*left.shape[:-1], call.args["right"].shape[-2])
    return _evaluate(replace(call, args=call.args | {"left": HostTensor(left, "fp32")}, shape=shape))


def _evaluate(
    call: NodeCall,
    node: Node | None = None,
    shortcuts: frozenset[Shortcut] = frozenset(),
    noise: Values | None = None,
) -> Values:
    """Computes a call in fp64. With `noise`, each value is moved by that multiple of its tolerance."""
    shape = call.shape or (node.result.shape if node and call.index is None else call.args["x"].shape)
    y, reference = np.empty(shape), call.reference
    recorded = RecordedCall(call.op, call.args, {0: HostTensor(y, "fp32")}, shortcuts)
    prepared = reference.prepare(recorded) if reference.prepare else recorded
    waiting = dict(enumerate(tiles(prepared, reference, [0])))

    def compute(number: int) -> None:
        tile, parts = waiting.pop(number)  # Its fp64 values are freed when it is done.
        assert parts[0].got
        part = parts[0].got.raw
        part[...] = tile.y(0).reshape(part.shape)
        if noise is not None and not reference.exact:
            error = tolerance(Rounding(FORMATS["fp32"], FORMATS["fp32"]), tile, 0).reshape(part.shape)
            part += np.nan_to_num(error, posinf=0.0) * noise[: part.shape[-1]]

    in_threads(compute, range(len(waiting)), tiles_at_once(list(waiting.values())))
    return y


def _with_close_scores_swapped(
    node: Node, exact: HostTensor | None, simulated: HostTensor | None
) -> HostTensor:
    """Reverses the order of scores that rounding could swap, which may send a token to another expert."""
    assert exact
    assert simulated
    margin = thresholds.DRIFT_LIMIT * np.sqrt(np.square(simulated.raw - exact.raw).mean(-1, keepdims=True))
    return exact.holding(exact.raw - margin * exact.raw.argsort(-1).argsort(-1))
