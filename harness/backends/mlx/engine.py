"""Runs a model with the user's mlx-lm, behind the `Engine` interface."""

import os
import re
import time
from collections.abc import Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from harness.backends.base import Candidate, Ceilings, ForwardOutput, Survey
from harness.backends.mlx import ceilings, rwkv
from harness.backends.mlx.arrays import DTYPES, read_back
from harness.backends.mlx.loading import from_mlx_lm, load_folder
from harness.backends.mlx.recording import module_rows, recording
from harness.core import FORMATS, Device, EngineFailure, Sampling, Setting, first_sentence
from harness.numerics import Arithmetic, Shortcut, TokenIds
from harness.workloads import LanguageSource
from reference import InputError, Model, suggestion

_DEVICES = {"gpu": mx.gpu, "cpu": mx.cpu}
_OTHER_NAMES = dict.fromkeys(("mps", "metal", "cuda"), "gpu")
_NO_GPU = "This build of MLX finds no GPU. It needs Apple silicon, or its CUDA build."
_TF32 = "MLX_ENABLE_TF32"
"""On by default. It affects fp32 matmuls and attention on CUDA, and on Apple's GPUs from the M5 on."""
_TF32_NOTE = (
    "By default, MLX cuts fp32 operands to TF32 on an M5 or later, and on CUDA. That was switched off here, "
    "since it hides errors. To run as your program does, add --allow-tf32."
)


class MlxEngine:
    model: Any
    """mlx-lm's module."""

    def __init__(self) -> None:
        self._caches: dict[str, Any] = {}
        self._last_logits: dict[str, Any] = {}

    def survey(self, named: Sequence[str]) -> Survey:
        for name in named:
            if name not in _DEVICES:
                guess = suggestion(_OTHER_NAMES.get(name.partition(":")[0], name), _DEVICES)
                raise InputError(f"MLX has no device {name!r}.{guess} It takes gpu and cpu.")
        present = tuple(name for name, device in _DEVICES.items() if mx.is_available(device))
        absent = () if "gpu" in present else (Device("gpu", False, reason=_NO_GPU, engine="mlx"),)
        return Survey({name: metadata.version(name) for name in ("mlx", "mlx-lm")}, present, absent)

    def start(self, candidate: Candidate) -> Device:
        self._candidate, name = candidate, candidate.device
        if name not in _DEVICES:
            return Device(name, False, reason="MLX has only the devices gpu and cpu.", engine="mlx")
        if not mx.is_available(_DEVICES[name]):
            return Device(name, False, reason=_NO_GPU, engine="mlx")
        os.environ[_TF32] = str(int(candidate.allow_tf32))
        mx.set_default_device(_DEVICES[name])
        mx.eval(mx.ones(2) + 1)
        if name == "cpu":
            return Device(name, True, "MLX's CPU backend", type="CPU", engine="mlx")
        driver = "Metal" if mx.metal.is_available() else "CUDA"
        info = getattr(mx, "device_info", None) or mx.metal.device_info
        return Device(name, True, str(info().get("device_name", name)), driver, type="GPU", engine="mlx")

    def load(self, model: Model) -> Arithmetic:
        self.model, arithmetic = rwkv.load(model, self._candidate.dtype)
        return self._declared(arithmetic)

    def load_language_model(self, source: LanguageSource, seed: int) -> Arithmetic:
        self.model = load_folder(Path(source.place), self._candidate.dtype, source.trust_remote_code)
        return self._declared(Arithmetic(FORMATS[self._candidate.dtype], frozenset(), frozenset()))

    def _declared(self, arithmetic: Arithmetic) -> Arithmetic:
        candidate, on_gpu = self._candidate, self._candidate.device == "gpu"
        notes = (_TF32_NOTE,) if on_gpu and candidate.dtype == "fp32" and not candidate.allow_tf32 else ()
        return replace(
            arithmetic, sampler="library_top_p_first", has_tf32=on_gpu, notes=(*arithmetic.notes, *notes)
        )

    def settings(self) -> dict[str, Setting]:
        return {name: value for name, value in sorted(os.environ.items()) if name.startswith("MLX_")}

    def shortcuts(self) -> frozenset[Shortcut]:
        return frozenset({"TF32"} if self._candidate.allow_tf32 and self._candidate.device == "gpu" else ())

    def _launch(self, stream: str, tokens: Sequence[int]) -> Any:
        """Builds the graph of one call. MLX computes nothing until it is evaluated."""
        if stream not in self._caches:
            self._caches[stream] = from_mlx_lm("models.cache").make_prompt_cache(self.model)
        return self.model(mx.array([list(tokens)]), cache=self._caches[stream])

    def _finish(self, stream: str, logits: Any) -> ForwardOutput:
        mx.eval(logits)
        self._last_logits[stream] = logits
        return ForwardOutput(read_back(logits)[0], self.shortcuts())

    def forward(self, stream: str, tokens: Sequence[int], trace: bool) -> ForwardOutput:
        if not trace:
            return self._finish(stream, self._launch(stream, tokens))
        with rwkv.recording_sites(self.model, len(tokens)) as sites:
            output = self._finish(stream, self._launch(stream, tokens))
        return replace(output, sites=sites)

    def trace_modules(self, stream: str, tokens: Sequence[int]) -> ForwardOutput:
        with recording(self.model) as seen:
            logits = self._launch(stream, tokens)
        return replace(self._finish(stream, logits), sites=module_rows(seen, len(tokens)))

    def choose(self, stream: str, sampling: Sampling | None, history: TokenIds, seed: int) -> int:
        """Follows `generate_step`, but in fp32: its 16-bit log-probabilities make unequal logits tie."""
        mx.random.seed(seed)
        library = from_mlx_lm("sample_utils")
        scores, sampler = self._last_logits[stream][:, -1].astype(mx.float32), library.make_sampler()
        if sampling:
            for step in library.make_logits_processors(
                repetition_penalty=float(sampling.repetition_penalty), repetition_context_size=len(history)
            ):
                scores = step(mx.array(np.asarray(history, np.int32)), scores)
            top_k = sampling.top_k if sampling.top_k < scores.size else 0
            sampler = library.make_sampler(sampling.temperature, sampling.top_p, top_k=top_k)
        return int(sampler(scores - mx.logsumexp(scores, keepdims=True)).item())

    def time(self, stream: str, calls: Sequence[Sequence[int]]) -> ForwardOutput:
        mx.synchronize()
        logits, launching = [], 0.0
        start = time.perf_counter()
        for tokens in calls:
            begun = time.perf_counter()
            logits.append(self._launch(stream, tokens))
            launching += time.perf_counter() - begun
            mx.eval(logits[-1])
        seconds = time.perf_counter() - start
        values = np.concatenate([read_back(part)[0] for part in logits])
        return ForwardOutput(values, self.shortcuts(), seconds=seconds, launch_seconds=launching)

    def ceilings(self, working_set: int) -> Ceilings:
        return ceilings.measure(DTYPES[self._candidate.dtype], working_set)

    def explain(self, error: Exception) -> EngineFailure:
        text = str(error)
        if isinstance(error, MemoryError) or re.search(r"(?i)malloc\]|(insufficient|out of) memory", text):
            return EngineFailure.out_of_memory()
        if "[Compile::eval_cpu]" in text:
            return EngineFailure.unsupported(
                "needs a C++ compiler for mx.compile, and that failed. "
                "Install g++, or set MLX_DISABLE_COMPILE=1."
            )
        if re.search(
            r"\bNYI\b|(?i:not (yet )?(implemented|supported))|has no \w+ implementation|only supports", text
        ):
            return EngineFailure.unsupported(f"lacks an op that this model needs: {first_sentence(text)}")
        return EngineFailure.raised(f"{type(error).__name__}: {first_sentence(text)}")
