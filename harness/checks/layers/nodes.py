"""The layer check for llama.cpp. The worker records every node of ggml's graph, and they are checked here."""

import re
import tempfile
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import numpy as np

from harness.backends import ForwardOutput, GgmlInference, ModuleOp, SavedNode, joined, recorded_nodes
from harness.checks.base import LONGEST_CALL, CheckContext, CheckResult, ForwardCall, chunks
from harness.checks.layers.drift import relative
from harness.checks.layers.findings import makes_logits_wrong
from harness.checks.layers.logit_drift import LogitDrift
from harness.checks.layers.module_ops import ModuleOps
from harness.checks.layers.node_tally import NodeTally
from harness.checks.layers.runs import FIRST, LayerCheck
from harness.checks.layers.series import Worst, bucket_size, figure
from harness.checks.layers.tracing import TRACE_BYTES
from harness.checks.logits.base import distances
from harness.checks.logits.ggml import GgufLogits
from harness.checks.logits.judge import LogitJudge, LogitVerdict
from harness.core import EngineFailure, Finding, Layer, LayerReport, errors_first, status_of
from harness.numerics import OWN_ERROR_LIMIT, Shortcut
from harness.ops import NOT_BACKEND_ERRORS, OpError
from harness.ops.ggml import CheckedNode, Node, NodeChecker
from harness.workloads import GgufModel
from reference import Array, Floats

LARGE_BATCH = 72
"""Backends switch to other kernels at up to 64 tokens. This also leaves their last tile partly empty."""
_LAYER = re.compile(r"^blk\.(\d+)\.|^cache_\w+_l(\d+)|^[\w.]+-(\d+)\b")
_LAYER_OUTPUT = re.compile(r"l_out-(\d+)")
_BETWEEN_NODES = (
    "No node was wrong on its own inputs. Look for a bad copy to the device, or overwritten memory."
)


@dataclass
class _Entry:
    name: str
    label: str
    layer: int | None
    in_cache: bool
    is_input: bool
    node: Node | None
    """Kept until it has been found to be right."""
    checked: CheckedNode | None = None


class NodeCheck(LayerCheck):
    def __init__(self, context: CheckContext, model: GgufModel) -> None:
        is_short = len(context.prompt) < LARGE_BATCH
        rng = np.random.default_rng([context.seed, 6])
        super().__init__(context, rng.integers(model.vocab, size=LARGE_BATCH * is_short).tolist())
        self.model, self.engine = model, cast(GgmlInference, context.engine)
        operands = sum(sum(x.shape[-2:]) for x in model.weights.values() if len(x.shape) > 1)
        per_token = 4 * (operands + 16 * model.vocab)
        self.window_size = int(np.clip(TRACE_BYTES // per_token, LARGE_BATCH, LONGEST_CALL))

        self.checker = NodeChecker(model.weights, model.dtype)
        self.backend, self.names = self.engine.kernels()[-1].backend, self.engine.ggml_names()
        self.ops = ModuleOps(lambda call: call.layer, self.positions, len(context.prompt), "node")
        self.tally = NodeTally(self.backend, model.dtype)
        self.reference = GgufLogits(model, self.engine, self._compare_layer)
        self.logits = LogitJudge(model, context.arithmetic, self.reference)
        self.logit_drift = LogitDrift(self.positions)
        self.drift: dict[int, Worst] = defaultdict(lambda: Worst(self.positions))
        self.layer_outputs: dict[str, list[Floats]] = defaultdict(list)
        self.pending: list[tuple[range, list[_Entry]]] = []
        """The positions and nodes of each call in this window."""
        self.traced = 0
        self.worst: tuple[float, str] = (0.0, "")
        self.saved: SavedNode | None = None
        self.changed_input: Finding | None = None

    def prefill(self) -> list[Sequence[int]]:
        """As llama.cpp's own programs read a prompt, in as few calls as possible."""
        return chunks(self.context.prompt, self.window_size)

    def _check_window(self, calls: list[ForwardCall]) -> None:
        try:
            super()._check_window(calls)
        except EngineFailure as failure:  # The reference asks the engine for its graph.
            self.failure = failure

    def trace(self, tokens: Sequence[int]) -> ForwardOutput:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "nodes")
            try:
                output = self.engine.trace_nodes("traced", tokens, path)
            except EngineFailure as failure:
                if not (running := self._read(path, len(tokens))) or failure.verdict == "unsupported":
                    raise
                self._flush()
                assert running.node
                code = "timeout" if failure.verdict == "timeout" else "crash"
                self._save(running.node, OpError(code, failure.detail))  # type: ignore[arg-type]
                raise replace(
                    failure, site=running.name, op=f"ggml.{running.node.op}", layer=running.layer
                ) from None
            self._read(path, len(tokens))
        return output

    def _read(self, path: Path, tokens: int) -> _Entry | None:
        """Checks one call's nodes, except those that wait for `_flush`. Returns one that never finished."""
        entries: list[_Entry] = []
        self.pending.append((positions := range(self.traced, self.traced + tokens), entries))
        self.traced, layer, is_input = positions.stop, None, True
        for node in recorded_nodes(path):
            layer, is_input = _layer_of(node, layer), is_input and node.kernels.backend != self.backend
            entry = _Entry(node.name, _label(node, layer), layer, node.result.kind == "cache", is_input, node)
            if node.result.data is None:
                return entry
            entries.append(entry)
            if _LAYER_OUTPUT.fullmatch(node.name):
                self.layer_outputs[node.name].append(node.result.host().values().reshape(tokens, -1))
            if not self.checker.batch_of(node):
                self._settle(entry, self.checker.check(node, tokens))
        return None

    def _settle(self, entry: _Entry, checked: CheckedNode) -> None:
        """Of the wrong nodes, only one that may be the first keeps its data."""
        assert entry.node
        entry.checked = checked
        if not entry.node.changed_input and (self.saved or not checked.verdict.wrong):
            entry.node = None

    def _flush(self) -> None:
        batches: dict[Hashable, list[_Entry]] = defaultdict(list)
        for _, entries in self.pending:
            for entry in entries:
                if entry.node and not entry.checked:
                    batches[self.checker.batch_of(entry.node)].append(entry)
        for batch in batches.values():
            nodes = [entry.node for entry in batch if entry.node]
            for entry, checked in zip(batch, self.checker.check_batch(nodes), strict=True):
                self._settle(entry, checked)
        for positions, entries in self.pending:
            for entry in entries:
                self._add(entry, positions)
        self.pending = []

    def _add(self, entry: _Entry, positions: range) -> None:
        assert entry.checked
        verdict, node = entry.checked.verdict, entry.node
        if node and node.changed_input and not (self.changed_input or self.ops.has_error):
            message = (
                f"{entry.label}, token {positions[0]}: its input {node.changed_input} changed after "
                "it was computed. An earlier node wrote outside its own result, or two tensors overlap."
            )
            self.changed_input = Finding(
                "mismatch", "error", message, entry.layer, entry.name, positions[0], code="stray_write"
            )
        if node and verdict.wrong and verdict.wrong.code not in NOT_BACKEND_ERRORS and not self.changed_input:
            self._save(node, verdict.wrong)
        call = ModuleOp(verdict, entry.name, entry.in_cache, layer=entry.layer, label=entry.label)
        self.ops.add([call], positions.start, len(positions))
        self.tally.add(entry.name, entry.checked, entry.is_input)
        is_wrong = verdict.wrong and verdict.wrong.code not in NOT_BACKEND_ERRORS
        own_error = verdict.measured.own_error or 0.0
        self.worst = max(
            self.worst,
            (np.inf if is_wrong and own_error <= OWN_ERROR_LIMIT else own_error, entry.name),
            key=lambda pair: pair[0],
        )

    def _save(self, node: Node, error: OpError) -> None:
        if not self.saved:
            sources = tuple(x and x.with_weights(self.model.weights) for x in node.sources)
            library, device = self.names
            on_cpu = node.kernels.backend == "cpu"
            self.saved = SavedNode(
                replace(node, sources=sources), error, library, "CPU" if on_cpu else device
            )

    def judge_steps(self, calls: list[ForwardCall]) -> None:
        self.calls = calls
        self._flush()

    def _compare_layer(self, node: Node, exact: Array) -> None:
        if (match := _LAYER_OUTPUT.fullmatch(node.name)) and (
            parts := self.layer_outputs.pop(node.name, None)
        ):
            actual = np.concatenate(parts)
            if actual.size == exact.size:
                self.drift[int(match[1])].add(
                    self.positions_checked, relative(actual, exact.reshape(actual.shape))
                )

    def advance(self, shortcuts: frozenset[Shortcut]) -> Array:
        actual = joined([call.output for call in self.calls]).logits
        exact, _ = self.logits.advance([token for call in self.calls for token in call.tokens], shortcuts)
        exact = self.logits.aligned(exact, actual)
        self.layer_outputs.clear()
        self.logits.record(FIRST, distances(actual, exact))
        self.logit_drift.add(self.positions_checked, actual, exact)
        return exact

    def findings(self) -> list[Finding]:
        self._flush()
        if not self.failure and not self.tally.on_device:
            self.failure = EngineFailure.unsupported(
                "ran none of this model's nodes: llama.cpp left them all to the CPU."
            )
        findings = [self.changed_input] if self.changed_input else []
        findings += self.ops.findings(after_overflow=bool(findings))
        if not self.failure and not any(map(makes_logits_wrong, findings)):
            first = self.logits.judge(FIRST)
            if first.correct is False and (finding := first.finding):
                hint = "" if finding.site or self.ops.count(checked=False) else f" {_BETWEEN_NODES}"
                findings.append(replace(finding, message=finding.message + hint))
        return list(errors_first(findings + self.tally.findings()))

    def run(self) -> CheckResult:
        return replace(super().run(), node=self.saved, ops=self.tally.results())

    def result(self, findings: tuple[Finding, ...], untraced: LogitVerdict) -> CheckResult:
        ops, blank = self.ops, Worst(self.positions).series()
        report = LayerReport(
            positions=self.positions,
            positions_per_bucket=bucket_size(self.positions),
            steps_judged=ops.count(checked=True),
            steps_not_judged=ops.count(checked=False),
            own_error=figure(self.worst[0]),
            own_error_site=self.worst[1],
            own_error_limit=OWN_ERROR_LIMIT,
            untraced_drift_ratio=figure(untraced.ratio),
            repeat_identical=self.first_difference is None,
            top_token_agreement=self.logit_drift.top_token_agreement,
            logit_drift=self.logit_drift.drift.series(),
            kl_divergence=self.logit_drift.divergence.series(),
            layers=tuple(
                Layer(
                    ops.by_layer[n, False].series(),
                    ops.by_layer[n, True].series(),
                    self.drift[n].series(),
                    blank,
                )
                for n in range(self.model.layers)
            ),
            sites=(),
        )
        notes = (*self.tally.notes(), *self.reference.notes())
        status = status_of(findings, decided=True)
        return CheckResult(status, findings, layers=report, coverage=self.tally.coverage(), notes=notes)


def _layer_of(node: Node, previous: int | None) -> int | None:
    """Most nodes of RWKV have no name of their own. Such a node is in the layer of the one before it."""
    weights = [x.owner for x in node.sources if x and x.kind == "weight"]
    if any(not name.startswith(("blk.", "rope_")) for name in weights) or node.name.startswith("result_"):
        return None
    caches = [x.owner for x in (node.result, *node.sources) if x and x.kind == "cache"]
    match = next(filter(None, map(_LAYER.match, (*weights, *caches, node.name))), None)
    return int(match[match.lastindex or 0]) if match else previous


def _label(node: Node, layer: int | None) -> str:
    weight = next((f"weight {x.owner}, {x.type}" for x in node.sources if x and x.kind == "weight"), None)
    where = weight or (None if layer is None or node.name.endswith(f"-{layer}") else f"layer {layer}")
    return f"{node.name} ({where})" if where else node.name
