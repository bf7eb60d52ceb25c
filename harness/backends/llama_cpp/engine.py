"""Runs a GGUF file in the user's own build of llama.cpp."""

import contextlib
import functools
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from harness.backends.base import Candidate, Ceilings, ForwardOutput, Survey
from harness.backends.llama_cpp import ceilings
from harness.backends.llama_cpp.build import NAME, Build, library_path
from harness.backends.llama_cpp.ggml import Operand, SingleNodes, UnreadableBuild
from harness.backends.llama_cpp.llama import (
    MOST_TOKENS,
    Context,
    LlamaModel,
    prove_layouts,
    threads,
    unknown_layout,
)
from harness.backends.llama_cpp.tracing import GraphReader, Recorder
from harness.core import FP32, Device, EngineFailure, Sampling, Setting, first_sentence
from harness.ggml import (
    Kernels,
    LlamaSettings,
    Node,
    NodeTensor,
    choices_for,
    variable_notes,
    why_unsupported,
)
from harness.numerics import Arithmetic, TokenIds
from harness.workloads import GgufModel
from reference import InputError, Model, suggestion

_DEVICE_TYPES = ("cpu", "vulkan", "metal", "cuda", "opencl")
_TORCH_NAMES = {"mps": "metal"}


@functools.cache
def _open(path: Path) -> Build:
    build = Build(path)
    prove_layouts(build.ggml)
    return build


class _Streams:
    """A context holds a cache and its own buffers, so only the latest few streams keep theirs."""

    def __init__(self, make: Callable[[], Context], most: int) -> None:
        self._make, self._most = make, most
        self._contexts: dict[str, Context] = {}
        self._ended: set[str] = set()

    def __getitem__(self, stream: str) -> Context:
        if stream in self._ended:
            raise KeyError(stream)
        context = self._contexts.pop(stream, None)
        if not context and len(self._contexts) == self._most:
            self._ended.add(oldest := next(iter(self._contexts)))
            (context := self._contexts.pop(oldest)).clear()
        self._contexts[stream] = context or self._make()
        return self._contexts[stream]


class LlamaCppEngine:
    def use_build(self, folder: str | None) -> None:
        self._build = _open(library_path(folder))

    def survey(self, named: Sequence[str]) -> Survey:
        present = self._build.devices
        for name in named:
            if name not in present and not re.fullmatch(rf"({'|'.join(_DEVICE_TYPES)})(:\d+)?", name):
                guess = suggestion(_TORCH_NAMES.get(name, name), _DEVICE_TYPES)
                raise InputError(
                    f"{NAME} has no device {name!r}.{guess} It takes cpu, vulkan[:N], metal, cuda[:N] and "
                    f"opencl[:N]. This build has {', '.join(present)}."
                )
        return Survey({NAME: self._build.version}, tuple(present))

    def start(self, candidate: Candidate) -> Device:
        self.use_build(candidate.llama_cpp)
        build, self._candidate = self._build, candidate
        if candidate.device in build.devices:
            self._device = build.devices[candidate.device]
            return self._device.device
        reason = f"{NAME} {build.version} finds only {', '.join(build.devices) or 'no device'}."
        if "ggml_vulkan" in "".join(build.log) and candidate.device.startswith("vulkan"):
            reason += " Check the Vulkan driver. A software driver needs GGML_VK_VISIBLE_DEVICES=0."
        else:
            reason += " Name a build that has this backend with --llama-cpp DIR."
        return Device(candidate.device, False, reason=reason, engine=NAME)

    def read_text(self, path: Path, text: str | None) -> tuple[list[int], dict[int, bytes]]:
        """The text's tokens, and the bytes of every token. With no text, it only loads the model."""
        model = LlamaModel(self._build, path, None, repacks=False)
        return ([], {}) if text is None else (model.encode(text), model.pieces())

    def load(self, model: Model) -> Arithmetic:
        assert isinstance(model, GgufModel)
        build, device, self._gguf = self._build, self._device, model
        self._model = self._loaded(model.path)
        # The checks add tokens of their own.
        length = self._length = max(self._candidate.positions, MOST_TOKENS) + MOST_TOKENS
        settings = self._settings = LlamaSettings.chosen_by(self._candidate)
        observed = (build.ggml, model.weights, build.devices["cpu"].kernels, device.kernels)
        self._recorder, self._reader = Recorder(*observed), GraphReader(*observed)
        self._inspect_graph()
        # With `auto`, the CPU may decide otherwise than the device did.
        as_run = replace(settings, flash_attn="off") if self._uses_flash is False else settings
        self._untraced = _Streams(lambda: Context(self._model, length, settings), 2)
        self._traced = _Streams(lambda: Context(self._model, length, settings, self._recorder.callback), 1)
        self._graphs = _Streams(lambda: Context(self._model_on_cpu, length, as_run, self._reader.callback), 1)
        self._trials: dict[str, Context] = {}
        self._trial_memory = contextlib.ExitStack()
        notes = tuple(variable_notes(self._candidate))
        if self._uses_flash is None and (flags := settings.flags(LlamaSettings())):
            notes += (f"This model has no attention, so {flags} changes nothing.",)
        # Its tolerances come from each node's own types. The dtype only names the run in messages.
        dtype = replace(FP32, name=model.only_dtype)
        return Arithmetic(dtype, frozenset(), frozenset(), sampler="library", notes=notes)

    def _loaded(self, path: Path) -> LlamaModel:
        device = self._device
        return LlamaModel(self._build, path, device.handle if device.kernels.backend != "cpu" else None)

    def _inspect_graph(self) -> None:
        """Sees which kernels will run, and that llama.cpp has taken the settings."""
        own, settings = self._device.kernels, self._settings
        # A device may take an op in decode and leave it to the CPU in prefill.
        counts = (1,) if own.backend == "cpu" else (MOST_TOKENS // 2, 1)
        with contextlib.closing(
            Context(self._model, MOST_TOKENS, settings, self._reader.callback)
        ) as context:
            nodes = [node for count in counts for node in self._reader.read(context, [0] * count)]
        for node in nodes:
            if why := why_unsupported(node):
                raise EngineFailure.unsupported(why, f"ggml.{node.op}")
        self._kernels = (*{x.kernels for x in nodes if x.kernels != own and choices_for(x)[-1]}, own)
        ops = {node.op for node in nodes}
        self._uses_flash = "FLASH_ATTN_EXT" in ops if ops & {"FLASH_ATTN_EXT", "SOFT_MAX"} else None
        # Older builds keep a recurrent state under the same names, in F32.
        caches = (node.result for node in nodes if node.result.kind == "cache")
        keys = {x.type.lower() for x in caches if x.owner.startswith("cache_k_")} - {"f32"}
        if (keys and settings.cache_type_k not in keys) or (
            self._uses_flash and settings.flash_attn == "off"
        ):
            raise unknown_layout("llama_context_params")

    @functools.cached_property
    def _model_on_cpu(self) -> LlamaModel:
        if self._device.kernels.backend == "cpu":
            return self._model
        return LlamaModel(self._build, self._gguf.path, None, repacks=False)

    def settings(self) -> dict[str, Setting]:
        return {"threads": threads(), **asdict(self._settings), "flash_attn_used": self._uses_flash}

    def forward(self, stream: str, tokens: Sequence[int], trace: bool) -> ForwardOutput:
        """A stream's name may end in options, as in "trial: --flash-attn off". It then runs with those."""
        flags = stream.partition(": ")[2]
        context = self._trial_context(stream, flags) if flags else self._untraced[stream]
        return ForwardOutput(context.decode(tokens).copy(), frozenset())

    def _trial_context(self, stream: str, flags: str) -> Context:
        """`--model` must come last. Only the latest trial is kept."""
        if stream not in self._trials:
            self._trials.clear()
            self._trial_memory.close()
            options, _, path = flags.partition("--model ")
            model = self._model
            if path:
                model = self._trial_memory.enter_context(contextlib.closing(self._loaded(Path(path))))
            context = Context(model, self._length, self._settings.with_flags(options))
            self._trials[stream] = self._trial_memory.enter_context(contextlib.closing(context))
        return self._trials[stream]

    def trace_nodes(self, stream: str, tokens: Sequence[int], path: Path) -> ForwardOutput:
        return ForwardOutput(self._recorder.record(self._traced[stream], tokens, path).copy(), frozenset())

    def graph(self, stream: str, tokens: Sequence[int]) -> list[Node]:
        return self._reader.read(self._graphs[stream], tokens)

    def kernels(self) -> tuple[Kernels, ...]:
        return self._kernels

    def run_on_cpu(self, node: Node) -> NodeTensor:
        sources = [operand_of(x)._replace(buffer="") if x else None for x in node.sources]
        nodes = SingleNodes(
            self._build.ggml, "CPU", node.ggml_op, node.params, sources, operand_of(node.result)
        )
        with contextlib.closing(nodes):
            nodes.compute(threads())
            return replace(node.result, data=nodes.result())

    def ggml_names(self) -> tuple[Path, str]:
        """The library, and its own name for the device."""
        return self._build.ggml.path, self._device.ggml_name

    def choose(self, stream: str, sampling: Sampling | None, history: TokenIds, seed: int) -> int:
        return self._untraced[stream].sample(sampling, history, seed)

    def time(self, stream: str, calls: Sequence[Sequence[int]]) -> ForwardOutput:
        context, logits, seconds = self._untraced[stream], [], 0.0
        for tokens in calls:
            start = time.perf_counter()
            output = context.decode(tokens)
            seconds += time.perf_counter() - start
            logits.append(output.copy())
        return ForwardOutput(np.concatenate(logits), frozenset(), seconds=seconds)

    def ceilings(self, working_set: int) -> Ceilings:
        graph = self._reader.read(self._graphs[f"ceilings {time.monotonic()}"], [0])
        used = [node.source(0) for node in graph[:-1] if node.op.startswith("MUL_MAT")]
        largest = max((x for x in used if x.kind == "weight"), key=lambda x: x.owner_size)
        buffer = largest.buffer if self._device.kernels.backend == "cpu" else ""
        matrix = self._gguf.weights[largest.owner]
        return ceilings.measure(self._build.ggml, self._device.ggml_name, matrix, buffer, working_set)

    def explain(self, error: Exception) -> EngineFailure:
        if isinstance(error, UnreadableBuild):
            return EngineFailure.unsupported(
                f"cannot be checked with this build of {NAME}: {error}. "
                "Use a working build, b5649 (June 2025) or later. If yours is later, upgrade Crosscheck."
            )
        if isinstance(error, MemoryError):
            return EngineFailure.out_of_memory()
        if isinstance(error, OSError):
            return EngineFailure.unsupported(
                f"could not be traced: {error.strerror}. Free some space, or set TMPDIR to another folder."
            )
        return EngineFailure.raised(f"{type(error).__name__}: {first_sentence(str(error))}")


def operand_of(x: NodeTensor) -> Operand:
    return Operand(x.type, x.shape[::-1], x.strides[::-1], x.data, x.buffer if x.kind == "weight" else "")
