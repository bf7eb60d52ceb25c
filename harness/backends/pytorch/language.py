"""A language model from transformers on a torch device. While it is traced, every op is checked."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from harness.backends.base import CheckedOps, TracedOps
from harness.backends.pytorch.devices import read_back
from harness.backends.pytorch.op_log import OpLog
from harness.capture import Watch, switched_off, to_host, watching
from harness.core import FORMATS, Finding, rare_collections
from harness.modules import DTYPES, Undecided, explain_overflow
from harness.numerics import Arithmetic, Shortcut
from harness.torch_runtime import has_tf32
from harness.workloads import LanguageSource
from harness.workloads.language import Stream, cache_rows, load_module, read_tokens, recording_rows
from reference import Floats


class LanguageNetwork:
    def __init__(self, source: LanguageSource, seed: int, device: torch.device, dtype: str) -> None:
        self._module = load_module(source, seed, DTYPES[dtype]).to(device)
        self._log, self._stack = OpLog(), contextlib.ExitStack()
        self._watch: Watch | None = None
        self.arithmetic = Arithmetic(FORMATS[dtype], frozenset(), frozenset(), has_tf32=has_tf32(device))

    def new_state(self) -> Stream:
        return Stream()

    def forward(self, tokens: Sequence[int], stream: Stream, sites: Any = None) -> Tensor:
        return read_tokens(self._module, tokens, stream)

    def trace(self, tokens: Sequence[int], stream: Stream) -> tuple[Tensor, dict[str, Floats], TracedOps]:
        """Returns the logits and the modules' outputs. The watch stays open until `checked_ops`."""
        outputs: dict[str, Floats] = {}

        def record_output(name: str, y: Tensor) -> None:
            # `switched_off` is quicker, but a subclass needs its own dispatch.
            with switched_off("TorchDispatch") if type(y) is Tensor else _disable_current_modes():
                outputs[name] = np.array(to_host(y).values(), np.float32).reshape(len(tokens), -1)

        if not (watch := self._watch):
            self._stack.enter_context(rare_collections())
            watch = self._watch = self._stack.enter_context(
                watching(self._log.record, defer=self._log.defer, owns_weights=True)
            )
        self._log.begin_call(len(tokens))
        known_errors = len(self._log.errors)
        watch.tokens, watch.stopped = len(tokens), False
        try:
            with recording_rows(self._module, len(tokens), record_output) as repeated:
                logits = read_tokens(self._module, tokens, stream)
        except BaseException:
            self._end_watch()
            self._log.drop_call()  # The exception is its finding.
            raise
        watch.stopped = True
        with _disable_current_modes():
            cache = {layer: read_back(rows) for layer, rows in cache_rows(stream, len(tokens)).items()}
        outputs = {name: rows for name, rows in outputs.items() if name not in repeated}
        return logits, outputs, TracedOps(cache, len(self._log.errors) > known_errors)

    def _end_watch(self) -> None:
        self._watch = None
        self._stack.close()

    def checked_ops(self) -> CheckedOps:
        self._end_watch()
        return self._log.take()

    def explain_overflow(self, tokens: Sequence[int], shortcuts: frozenset[Shortcut]) -> Finding | None:
        inputs = {"input_ids": torch.tensor([list(tokens)]).to(self._module.device), "use_cache": False}
        try:
            return explain_overflow(self._module, (), inputs, shortcuts, len(tokens))
        except Undecided:  # The logits are checked next.
            return None
