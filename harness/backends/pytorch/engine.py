"""RWKV on any torch device, behind the `Engine` interface."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch

from harness.backends.base import Candidate, Ceilings, CheckedOps, ForwardOutput, Survey, require_free_bytes
from harness.backends.pytorch import ceilings, devices, flags, probing, sampler
from harness.backends.pytorch.network import TorchNetwork
from harness.backends.pytorch.stages import Recorded
from harness.core import FORMATS, Device, EngineFailure, Finding, Sampling, Setting
from harness.modules import DTYPES, Callsite
from harness.numerics import Arithmetic, Shortcut, TokenIds
from harness.sweep import Answer, Call
from harness.torch_runtime import explain_torch_error, has_tf32
from harness.workloads import LanguageSource
from reference import Model


class _Network(Protocol):
    """`TorchNetwork`, or the network of a third-party package."""

    arithmetic: Arithmetic

    def new_state(self) -> Any: ...

    def forward(self, tokens: Sequence[int], state: Any, sites: Recorded = None, /) -> torch.Tensor: ...


class TorchEngine:
    _network: _Network

    def __init__(self) -> None:
        self._states: dict[str, Any] = {}
        self._last_logits: dict[str, torch.Tensor] = {}

    def survey(self, named: Sequence[str]) -> Survey:
        return devices.survey(named)

    def start(self, candidate: Candidate) -> Device:
        self._candidate = candidate
        self._device = torch.device(candidate.device)
        flags.apply(candidate)
        return devices.try_device(candidate.device)

    def load(self, model: Model) -> Arithmetic:
        if self._device.type == "cuda":
            needed = model.parameters * FORMATS[self._candidate.dtype].size
            require_free_bytes(needed, torch.cuda.mem_get_info(self._device.index)[0], "the GPU's memory")
        self._network = TorchNetwork(model, self._device, self._candidate.dtype, self._candidate.mode)
        return replace(self._network.arithmetic, has_tf32=has_tf32(self._device))

    def load_language_model(self, source: LanguageSource, seed: int) -> Arithmetic:
        from harness.backends.pytorch.language import LanguageNetwork  # It imports transformers.

        self._network = self._language = LanguageNetwork(source, seed, self._device, self._candidate.dtype)
        return self._network.arithmetic

    def trace_modules(self, stream: str, tokens: Sequence[int]) -> ForwardOutput:
        logits, outputs, ops = self._language.trace(tokens, self._state(stream))
        return ForwardOutput(devices.read_back(logits), self._shortcuts(), outputs, ops=ops)

    def checked_ops(self) -> CheckedOps:
        return self._language.checked_ops()

    def explain_overflow(self, tokens: Sequence[int]) -> Finding | None:
        return self._language.explain_overflow(tokens, self._shortcuts())

    def settings(self) -> dict[str, Setting]:
        return flags.current() | {"rescale_every": self._network.arithmetic.rescale_every or None}

    def _state(self, stream: str) -> Any:
        if stream not in self._states:
            self._states[stream] = self._network.new_state()
        return self._states[stream]

    @cached_property
    def _flushes(self) -> bool:
        """Evaluated only after the model's first call, so that its ops do not warm up the device."""
        return self._candidate.dtype == "fp16" and devices.flushes_fp16(self._device)

    def _shortcuts(self) -> frozenset[Shortcut]:
        allowed = flags.shortcuts(self._device, self._candidate)
        return allowed | {"fp16 flushing"} if self._flushes else allowed

    def forward(self, stream: str, tokens: Sequence[int], trace: bool) -> ForwardOutput:
        sites: dict[str, torch.Tensor] = {}
        logits = self._network.forward(tokens, self._state(stream), sites if trace else None)
        self._last_logits[stream] = logits[-1]
        values, shortcuts = devices.read_back(logits), self._shortcuts()
        return ForwardOutput(values, shortcuts, {site: devices.read_back(sites[site]) for site in sites})

    def choose(self, stream: str, sampling: Sampling | None, history: TokenIds, seed: int) -> int:
        torch.manual_seed(seed)
        return sampler.choose(self._last_logits[stream], sampling, history)

    def time(self, stream: str, calls: Sequence[Sequence[int]]) -> ForwardOutput:
        state = self._state(stream)
        devices.wait_for(torch.ones(1).to(self._device) + 1)
        logits, launching, late = [], 0.0, 0.0
        start = time.perf_counter()
        for tokens in calls:
            begun = time.perf_counter()
            logits.append(self._network.forward(tokens, state))
            launching += time.perf_counter() - begun
            late += devices.wait_for(logits[-1])
        seconds = time.perf_counter() - start
        # The device is idle now, so this measures the cost of the read alone.
        late -= len(calls) * devices.wait_for(logits[-1])
        values = np.concatenate([devices.read_back(part) for part in logits])
        return ForwardOutput(
            values, self._shortcuts(), seconds=seconds, launch_seconds=launching, late_seconds=late
        )

    def call_op(self, call: Call) -> Answer:
        """For the op probes."""
        answer = probing.answer(call, self._device)
        shortcuts = flags.shortcuts(self._device, self._candidate)
        return replace(answer, shortcuts=shortcuts, has_tf32=has_tf32(self._device))

    def ceilings(self, working_set: int) -> Ceilings:
        return ceilings.measure(self._device, DTYPES[self._candidate.dtype], working_set)

    def explain(self, error: Exception) -> EngineFailure:
        return replace(explain_torch_error(error), site=Callsite.of_exception(error).module_path())
