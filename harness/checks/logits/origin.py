"""Finds the node at which allowed rounding becomes a large error, in a run whose nodes are all correct."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from harness.backends import GgmlInference, recorded_nodes
from harness.core import FORMATS
from harness.ggml import LAYER_OUTPUT, GraphPasses, Node, layer_of_node
from harness.workloads import GgufModel
from reference import Array

_USUAL_GROWTH = 3.0
"""A node may pass on this multiple of its inputs' relative error. A product of two inputs doubles it."""
_COMPARABLE = 0.25
"""Nodes that add this share of the largest added error count as origins too."""


@dataclass(frozen=True)
class Origin:
    node: Node
    layer: int | None
    added: float
    """The part of its result's relative error that its inputs' errors do not explain."""
    attention: Node | None = None
    """The layer's attention, if that has run. A small error there may become large only at this node."""


@dataclass(frozen=True)
class _Recorded:
    path: Path

    def __iter__(self) -> Iterator[Node]:
        return recorded_nodes(self.path)


def _is_attention(node: Node) -> bool:
    return node.op == "FLASH_ATTN_EXT" or node.name.startswith("kq_soft_max")


def find_origins(
    model: GgufModel, engine: GgmlInference, stream: str, calls: Sequence[Sequence[int]]
) -> list[Origin]:
    """The nodes of the last call that add the most error, in order. They all have the first one's op.

    Each layer is computed in fp64 from llama.cpp's own input to it, with a cache that is not rounded. So an
    error in one layer does not hide the same error in the next.
    """
    passes = GraphPasses(model.weights, engine.run_on_cpu, (), 0)
    origins: list[Origin] = []
    errors: dict[int, float] = {}

    def restart_layer(node: Node, exact: Array) -> None:
        if LAYER_OUTPUT.fullmatch(node.name):
            exact[...] = node.result.host().values()
            errors.pop(node.result.owner_id, None)

    def measure(node: Node, exact: Array) -> None:
        if node.result.kind != "cache" and node.result.dtype in FORMATS:
            known = np.isfinite(exact)
            difference = np.linalg.norm((node.result.host().values() - exact)[known])
            error = float(difference / (np.linalg.norm(exact[known]) or 1))
            inherited = max((errors.get(x.owner_id, 0.0) for x in node.sources if x), default=0.0)
            errors[node.result.owner_id] = error
            last = origins[-1] if origins else Origin(node, None, 0.0)
            layer = layer_of_node(node, last.layer)
            sources = tuple(x and replace(x, data=None) for x in node.sources)
            blank = replace(node, sources=sources, result=replace(node.result, data=None))
            attention = blank if _is_attention(node) else last.attention if layer == last.layer else None
            origins.append(Origin(blank, layer, min(error, 1) - _USUAL_GROWTH * inherited, attention))
        restart_layer(node, exact)

    with tempfile.TemporaryDirectory() as folder:
        for number, tokens in enumerate(calls, 1):
            engine.trace_nodes(stream, tokens, path := Path(folder, "nodes"))
            passes.run(_Recorded(path), measure if number == len(calls) else restart_layer)
    largest = max(origins, key=lambda origin: origin.added)
    return [
        x for x in origins if x.node.op == largest.node.op and x.added >= _COMPARABLE * largest.added
    ] or [largest]
