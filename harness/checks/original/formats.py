"""What each kind of port gives the comparison: its tensors' names, its settings, and its values in fp64."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol, cast

import cachetools
import numpy as np

from harness.backends import GgmlInference
from harness.checks.base import CheckContext
from harness.checks.logits.ggml import GgufSequence
from harness.checks.ports.blocks import site_reader
from harness.core import first_few
from harness.ggml import LAYER_OUTPUT, Node
from harness.original import INPUT, LOGITS
from harness.workloads import BlockwiseModel, GgufModel, MlxModel, common_path, names_in_gguf, names_in_mlx
from reference import Array, Tensor
from reference.loading import read_gguf

_RECENT_NODES = 64
"""A projection reads a result that is at most this many nodes old."""
_GGUF_SETTINGS = {
    "rope.freq_base": "rope_theta",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "expert_used_count": "num_experts_per_tok",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "block_count": "num_hidden_layers",
}
"""GGUF's names, and those in a transformers config."""
_NOT_IN_THE_RESULT = re.compile(r"^_|dtype|quantization|version|token_id|use_cache|^architectures")


class Port(Protocol):
    noun: str
    tensors: Mapping[str, Tensor]
    names: dict[str, tuple[str, ...]]
    """For each weight of the original, the `tensors` that hold it."""
    names_are_guessed: bool

    @property
    def notes(self) -> tuple[str, ...]: ...

    def layer_of(self, tensor: str) -> int | None: ...

    def read(self, tokens: Sequence[int]) -> dict[str, Array]:
        """The next tokens' sites, by their names in the original."""

    def other_settings(self) -> Iterator[tuple[str, str]]:
        """Each setting that is not the original's: its name in transformers, and a sentence."""


def port_of(context: CheckContext, original: BlockwiseModel) -> Port:
    if isinstance(context.model, GgufModel):
        return _GgufPort(context.model, cast(GgmlInference, context.engine), original)
    return _MlxPort(cast(MlxModel, context.model), original)


class _GgufPort:
    """Its sites are the input of each projection, which is found by its weight, and each block's result."""

    noun, names_are_guessed = "the GGUF file", True

    def __init__(self, model: GgufModel, engine: GgmlInference, original: BlockwiseModel) -> None:
        self._model, self._original, self._sequence = model, original, GgufSequence(model, engine)
        self.tensors = model.tensors
        self.names = names_in_gguf(original.shapes, model.tensors, model.version, original.layers)
        self._modules = {
            parts[0]: name.removesuffix(".weight")
            for name, parts in self.names.items()
            if name.endswith(".weight")
        }

    @property
    def notes(self) -> tuple[str, ...]:
        ops = sorted(self._sequence.left_to_cpu)
        return (f"The comparison relies on llama.cpp's own CPU kernels for {first_few(ops)}.",) if ops else ()

    def layer_of(self, tensor: str) -> int | None:
        return int(match[1]) if (match := re.match(r"blk\.(\d+)\.", tensor)) else None

    def read(self, tokens: Sequence[int]) -> dict[str, Array]:
        parts: dict[str, list[Array]] = {}
        recent: cachetools.LRUCache[int, Array] = cachetools.LRUCache(_RECENT_NODES)
        blocks = self._original.blocks

        def keep(site: str, values: Array) -> None:
            parts.setdefault(site, []).append(values.flatten())

        def observe(node: Node, values: Array) -> None:
            if node.op == "MUL_MAT" and (module := self._modules.get(node.source(0).owner)):
                x = node.source(1)
                if x.is_contiguous and x.owner_size == np.prod(x.shape) and x.owner_id in recent:
                    keep(module + INPUT, recent.pop(x.owner_id))
            elif node.op in ("RMS_NORM", "NORM") and not parts and node.source(0).owner_id in recent:
                keep(f"{blocks}.0{INPUT}", recent[node.source(0).owner_id])
            elif match := LAYER_OUTPUT.fullmatch(node.name):
                keep(f"{blocks}.{match[1]}", values)
            if node.result.kind == "activation" and node.result.is_contiguous:
                recent[node.result.owner_id] = values

        logits = self._sequence.read(tokens, observe)
        sites = {site: np.concatenate(values) for site, values in parts.items()}
        whole = {site: x.reshape(len(tokens), -1) for site, x in sites.items() if x.size % len(tokens) == 0}
        return whole | {LOGITS: logits}

    def other_settings(self) -> Iterator[tuple[str, str]]:
        file, settings = read_gguf(self._model.path), self._original.settings
        for key, name in _GGUF_SETTINGS.items():
            own, wanted = file.metadata.get(f"{file.architecture}.{key}"), settings.get(name)
            if (
                isinstance(own, (int, float))
                and isinstance(wanted, (int, float))
                and not np.isclose(own, wanted, atol=0)
            ):
                yield name, f"The file's {key} is {own:g}, but the original's {name} is {wanted:g}."
            elif own is None and name == "sliding_window" and wanted and wanted == self._original.local_span:
                yield name, f"The file has no {key}, but the original's {name} is {wanted:g}."
        if factors := settings.get("long_factor"):
            held = self.tensors.get("rope_factors_long.weight")
            if not held or held.size != len(factors) or not np.allclose(held.read(), factors):
                yield "long_factor", "The file's rope_factors_long is not the original's long_factor."


class _MlxPort:
    noun, names_are_guessed = "the conversion", False
    notes: tuple[str, ...] = ()

    def __init__(self, model: MlxModel, original: BlockwiseModel) -> None:
        self._model, self._original, self._read = model, original, site_reader(model)
        self.tensors = model.tensors
        self.names = names_in_mlx(original.shapes, model.tensors)

    def layer_of(self, tensor: str) -> int | None:
        first = common_path(tensor).partition(".")[0]
        return int(first) if first.isdigit() else None

    def read(self, tokens: Sequence[int]) -> dict[str, Array]:
        return self._read(tokens)

    def other_settings(self) -> Iterator[tuple[str, str]]:
        own, wanted = self._model.settings, self._original.settings
        for key in wanted | own:
            if (x := own.get(key)) != (y := wanted.get(key)) and not _NOT_IN_THE_RESULT.search(key):
                yield key, f"Its config has {key} = {x!s:.60}, but the original's has {y!s:.60}."
