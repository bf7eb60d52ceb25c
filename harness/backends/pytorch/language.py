"""A language model from transformers on a torch device. While it is traced, every op is checked."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from harness.backends.base import CheckedOps, ModuleOp, TracedOps
from harness.backends.pytorch.devices import read_back
from harness.capture import OnVerdict, Watch, watching
from harness.core import FORMATS, Finding, rare_collections
from harness.modules import DTYPES, Callsite, ModuleTally, Undecided, explain_overflow
from harness.numerics import Arithmetic, Shortcut
from harness.ops import OpError, OpVerdict
from harness.saved_calls import OpCall
from harness.torch_runtime import has_tf32
from harness.workloads import LanguageSource
from harness.workloads.language import Stream, cache_rows, load_module, read_tokens, recording_rows
from reference import Floats

_CHANGED_WEIGHT = OpError(
    "stray_write", "Its weight changed during this call or a later one, though no op should write to it."
)


class LanguageNetwork:
    def __init__(self, source: LanguageSource, seed: int, device: torch.device, dtype: str) -> None:
        self._module = load_module(source, seed, DTYPES[dtype]).to(device)
        self._tally, self._stack = ModuleTally(), contextlib.ExitStack()
        self._watch: Watch | None = None
        self._calls: list[tuple[int, list[ModuleOp | None]]] = []
        self._unmeasured: dict[tuple[str, str], ModuleOp] = {}
        self._errors: set[tuple[str, str]] = set()
        """Their ops and codes."""
        self.arithmetic = Arithmetic(FORMATS[dtype], frozenset(), frozenset(), has_tf32=has_tf32(device))

    def new_state(self) -> Stream:
        return Stream()

    def forward(self, tokens: Sequence[int], stream: Stream, sites: Any = None) -> Tensor:
        return read_tokens(self._module, tokens, stream)

    def trace(self, tokens: Sequence[int], stream: Stream) -> tuple[Tensor, dict[str, Floats], TracedOps]:
        """Returns the logits and the modules' outputs. The watch stays open until `checked_ops`."""
        outputs: dict[str, Floats] = {}

        def record_output(name: str, y: Tensor) -> None:
            with _disable_current_modes():
                outputs[name] = read_back(y).reshape(len(tokens), -1).copy()

        if not (watch := self._watch):
            self._stack.enter_context(rare_collections())
            watch = self._watch = self._stack.enter_context(
                watching(self._record, defer=self._defer, owns_weights=True)
            )
        self._calls.append((len(tokens), []))
        known_errors = len(self._errors)
        watch.tokens, watch.stopped = len(tokens), False
        try:
            with recording_rows(self._module, len(tokens), record_output) as repeated:
                logits = read_tokens(self._module, tokens, stream)
        except BaseException:
            self._end_watch()
            del self._calls[-1]  # The exception is its finding.
            raise
        watch.stopped = True
        with _disable_current_modes():
            cache = {layer: read_back(rows) for layer, rows in cache_rows(stream, len(tokens)).items()}
        outputs = {name: rows for name, rows in outputs.items() if name not in repeated}
        return logits, outputs, TracedOps(cache, len(self._errors) > known_errors)

    def _record(self, verdict: OpVerdict, capture_call: Callable[[], OpCall] | None) -> None:
        self._calls[-1][1].append(self._module_op(verdict, Callsite.here()))

    def _defer(self, usual: OpVerdict) -> OnVerdict:
        """Keeps the running op's place in the order, for its verdict."""
        callsite, ops = Callsite.here(), self._calls[-1][1]
        self._tally.meet(callsite)
        place = len(ops)
        ops.append(None)

        def record(verdict: OpVerdict, capture_call: Callable[[], OpCall] | None) -> None:
            ops[place] = self._module_op(verdict, callsite)

        return record

    def _module_op(self, verdict: OpVerdict, callsite: Callsite) -> ModuleOp:
        if verdict.not_checked == "weight_changed":  # Only the device can have written to it.
            verdict = replace(verdict, wrong=_CHANGED_WEIGHT, not_checked=None)
        self._tally.add(verdict, callsite)
        if not (verdict.wrong or verdict.not_checked or verdict.measured.own_error is not None):
            # Half of all ops are views. Equal ones are sent to the parent as one object.
            if (key := (verdict.op, verdict.dtype)) not in self._unmeasured:
                self._unmeasured[key] = ModuleOp(verdict, None, False)
            return self._unmeasured[key]
        if verdict.wrong and verdict.wrong.severity == "error":
            self._errors.add((verdict.op, verdict.wrong.code))
        in_cache = bool(callsite.lines) and callsite.lines[0][0].endswith("cache_utils.py")
        line = next(filter(None, callsite.own_and_library_line()), None) if verdict.wrong else None
        return ModuleOp(verdict, callsite.module_path(), in_cache, line)

    def _end_watch(self) -> None:
        self._watch = None
        self._stack.close()

    def checked_ops(self) -> CheckedOps:
        self._end_watch()
        calls = tuple((length, tuple(filter(None, ops))) for length, ops in self._calls)
        self._calls = []
        return CheckedOps(calls, self._tally.modules())

    def explain_overflow(self, tokens: Sequence[int], shortcuts: frozenset[Shortcut]) -> Finding | None:
        inputs = {"input_ids": torch.tensor([list(tokens)]).to(self._module.device), "use_cache": False}
        try:
            return explain_overflow(self._module, (), inputs, shortcuts, len(tokens))
        except Undecided:  # The logits are checked next.
            return None
