"""Reads the nodes that llama.cpp's worker recorded, and gathers the verdicts on them in order."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from harness.backends import GgmlInference, ModuleOp, SavedNode, recorded_nodes
from harness.checks.layers.module_ops import ModuleOps
from harness.checks.layers.node_tally import NodeTally
from harness.core import EngineFailure, Finding
from harness.ggml import CheckedNode, Node, NodeChecker, label_of_node, layer_of_node
from harness.numerics import OWN_ERROR_LIMIT
from harness.ops import OpError
from harness.workloads import GgufModel


@dataclass
class _Entry:
    name: str
    label: str
    layer: int | None
    in_cache: bool
    is_input: bool
    node: Node | None
    """Kept until it is known not to be the first wrong one."""
    checked: CheckedNode | None = None


class NodeVerdicts:
    """Products with weights wait for `flush`, so that each weight is dequantised once for many calls."""

    def __init__(self, model: GgufModel, engine: GgmlInference, positions: int, prompt_length: int) -> None:
        self._model, self._checker = model, NodeChecker(model.weights, model.only_dtype)
        self._backend, (self._library, self._device) = engine.kernels()[-1].backend, engine.ggml_names()
        self._pending: list[tuple[range, list[_Entry]]] = []
        """The positions and the nodes of each call."""
        self._positions_read = 0
        self._running: _Entry | None = None
        self._changed_input: Finding | None = None
        self.ops = ModuleOps(lambda call: call.layer, positions, prompt_length, "node")
        self.tally = NodeTally(self._backend, model.only_dtype)
        self.own_error, self.own_error_site = 0.0, ""
        self.saved: SavedNode | None = None

    def read(self, path: Path, tokens: int, observe: Callable[[Node], None]) -> None:
        """Takes the file of one call."""
        entries: list[_Entry] = []
        positions, layer, is_input = range(self._positions_read, self._positions_read + tokens), None, True
        self._pending.append((positions, entries))
        self._positions_read = positions.stop
        for node in recorded_nodes(path):
            layer, is_input = layer_of_node(node, layer), is_input and node.kernels.backend != self._backend
            entry = _Entry(
                node.name, label_of_node(node, layer), layer, node.result.kind == "cache", is_input, node
            )
            if node.result.data is None:
                self._running = entry
                return
            entries.append(entry)
            observe(node)
            if not self._checker.batch_of(node):
                self._settle(entry, self._checker.check(node, tokens))

    def located(self, failure: EngineFailure) -> EngineFailure:
        """At the node that never finished, if there is one."""
        if not (entry := self._running) or not entry.node or failure.verdict == "unsupported":
            return failure
        self.flush()
        self._save(
            entry.node, OpError("timeout" if failure.verdict == "timeout" else "crash", failure.detail)
        )
        return replace(failure, site=entry.name, op=f"ggml.{entry.node.op}", layer=entry.layer)

    def _settle(self, entry: _Entry, checked: CheckedNode) -> None:
        assert entry.node
        entry.checked = checked
        if not entry.node.changed_input and (self.saved or not checked.verdict.wrong):
            entry.node = None

    def flush(self) -> None:
        batches: dict[Hashable, list[_Entry]] = defaultdict(list)
        for _, entries in self._pending:
            for entry in entries:
                if entry.node and not entry.checked:
                    batches[self._checker.batch_of(entry.node)].append(entry)
        for batch in batches.values():
            nodes = [entry.node for entry in batch if entry.node]
            for entry, checked in zip(batch, self._checker.check_batch(nodes), strict=True):
                self._settle(entry, checked)
        for positions, entries in self._pending:
            for entry in entries:
                self._add(entry, positions)
        self._pending = []

    def _add(self, entry: _Entry, positions: range) -> None:
        assert entry.checked
        verdict, node = entry.checked.verdict, entry.node
        if node and node.changed_input and not (self._changed_input or self.ops.has_error):
            message = (
                f"{entry.label}, token {positions[0]}: its input {node.changed_input} changed after "
                "it was computed. An earlier node wrote outside its own result, or two tensors overlap."
            )
            self._changed_input = Finding(
                "mismatch", "error", message, entry.layer, entry.name, positions[0], code="stray_write"
            )
        own_error = verdict.measured.own_error or 0.0
        if verdict.wrong and verdict.is_backend_error:
            own_error = own_error if own_error > OWN_ERROR_LIMIT else np.inf
            if node and not self._changed_input:
                self._save(node, verdict.wrong)
        if own_error > self.own_error:
            self.own_error, self.own_error_site = own_error, entry.name
        call = ModuleOp(verdict, entry.name, entry.in_cache, layer=entry.layer, label=entry.label)
        self.ops.add([call], positions.start, len(positions))
        self.tally.add(entry.name, entry.checked, entry.is_input)

    def _save(self, node: Node, error: OpError) -> None:
        if not self.saved:
            sources = tuple(x and x.with_weights(self._model.weights) for x in node.sources)
            device = "CPU" if node.kernels.backend == "cpu" else self._device
            self.saved = SavedNode(replace(node, sources=sources), error, self._library, device)

    def findings(self) -> list[Finding]:
        self.flush()
        first = [self._changed_input] if self._changed_input else []
        return first + self.ops.findings(after_overflow=bool(first)) + self.tally.findings()
