"""How far each module of a language model, and its cache, moves from the model in fp64."""

import contextlib
from collections.abc import Iterator

import numpy as np
from torch import Tensor

from harness.capture import switched_off
from harness.checks.base import ForwardCall
from harness.checks.layers.report import RunDrift, relative
from harness.checks.logits.language import Pass
from harness.workloads import LanguageModel
from harness.workloads.language import cache_rows, recording_rows


class ModuleDrift:
    def __init__(self, model: LanguageModel, run: RunDrift) -> None:
        self._model, self._run = model, run
        self.calls: list[ForwardCall] = []
        """The traced calls that the reference reads next, all at once."""
        self._start = 0
        self.worst: dict[str, float] = {}
        """By module, in the order in which they finish."""
        self.largest: dict[str, float] = {}
        """Of each module's output on the device."""

    @contextlib.contextmanager
    def comparing(self, exact: Pass, length: int) -> Iterator[None]:
        drifts = {}

        def compare(name: str, y: Tensor) -> None:
            parts = [call.output.sites[name] for call in self.calls if name in call.output.sites]
            if sum(map(len, parts)) == length and all(part.shape[1] * length == y.numel() for part in parts):
                actual = np.concatenate(parts)
                with switched_off("TorchDispatch"), np.errstate(all="ignore"):
                    drifts[name] = relative(actual, y.numpy().reshape(length, -1))
                largest = np.nan_to_num(np.abs(actual).max(), nan=np.inf, posinf=np.inf)
                self.largest[name] = max(self.largest.get(name, 0.0), float(largest))

        with recording_rows(exact.model.module, length, compare) as repeated:
            yield
        for name, drift in drifts.items():
            if name not in repeated:
                self.worst[name] = max(self.worst.get(name, 0.0), float(drift.max()))
                if name == f"{self._model.blocks}.{(layer := self._model.layer_of(name))}":
                    self._run.outputs[layer].add(self._start, drift)
        if all(call.output.ops for call in self.calls):
            self._compare_caches(exact, length)
        self._start, self.calls = self._start + length, []

    @np.errstate(all="ignore")
    def _compare_caches(self, exact: Pass, length: int) -> None:
        for layer, rows in cache_rows(exact.stream, length).items():
            expected, end = rows.numpy(), len(rows) - length
            for call in self.calls:
                assert call.output.ops
                actual, end = call.output.ops.cache.get(layer), end + len(call.tokens)
                if actual is not None and end > 0 and actual.shape[1] == expected.shape[1]:
                    shared = min(end, len(actual))
                    first = self._start + length - len(expected) + end - shared
                    drift = relative(actual[-shared:], expected[end - shared : end])
                    self._run.states[layer].add(first, drift)
