"""What names a language model that is not RWKV, and what is known about it once it is loaded."""

import importlib.util
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from reference import InputError, Model, Tensor
from reference.loading import import_torch

_SIZES = {"vocab_size": 300, "hidden_size": 64, "num_hidden_layers": 2}
_ATTENTION = {**_SIZES, "num_attention_heads": 4, "max_position_embeddings": 1024}
_LLAMA = {**_ATTENTION, "intermediate_size": 176, "num_key_value_heads": 2, "head_dim": 16}

LANGUAGE_PRESETS: dict[str, tuple[str, dict[str, Any]]] = {
    "opt-tiny": ("opt", {**_ATTENTION, "ffn_dim": 176, "word_embed_proj_dim": 64}),
    "gpt2-tiny": ("gpt2", _ATTENTION),
    "gpt-neox-tiny": ("gpt_neox", {**_ATTENTION, "intermediate_size": 176}),
    "llama-tiny": ("llama", _LLAMA),
    "qwen3-tiny": ("qwen3", _LLAMA),
    "gemma2-tiny": ("gemma2", {**_LLAMA, "sliding_window": 12, "query_pre_attn_scalar": 16}),
    "phi3-tiny": ("phi3", _LLAMA),
    "mixtral-tiny": ("mixtral", {**_LLAMA, "num_local_experts": 6, "num_experts_per_tok": 2}),
    "mamba-tiny": ("mamba", _SIZES),
}
"""Seeded models with random weights: each one's `model_type`, and the settings of its config."""


@dataclass(frozen=True)
class LanguageSource:
    place: str
    """A folder, or one of `LANGUAGE_PRESETS`."""
    trust_remote_code: bool = False


@dataclass(frozen=True)
class MlxSource(LanguageSource):
    """A folder that mlx-lm is to run: a transformers model, or an MLX conversion."""


Weights = Callable[[int | None], Mapping[str, Tensor]]
"""Takes a block's number, or None for what is outside the blocks. Gives those weights, by full name."""


@dataclass(frozen=True, eq=False)
class LanguageModel(Model):
    """`version` is its `model_type`. `tensors` are its parameters, by their names in transformers."""

    kind = "language"
    library = "transformers"

    module: Any = field(default=None, repr=False)
    """On the CPU, in the checkpoint's own dtype."""
    blocks: str = ""
    """The path of its list of layers."""
    recurrent: bool = False
    """Whether its cache holds a state, as Mamba's does. That goes on only one token at a time."""

    @property
    def settings(self) -> dict[str, Any]:
        """Its config, with the rotary settings among the others."""
        settings = self.module.config.get_text_config().to_dict()
        return settings | (settings.pop("rope_parameters", None) or {})

    @property
    def local_span(self) -> int | None:
        """The number of tokens after which its attention changes, as with a sliding window."""
        settings = self.settings
        is_local = {"sliding_attention", "chunked_attention"}.intersection
        spans = [settings.get("original_max_position_embeddings")] if "long_factor" in settings else []
        if not settings.get("layer_types") or is_local(settings["layer_types"]):
            spans += [settings.get("sliding_window"), settings.get("attention_chunk_size")]
        return max((x for x in spans if x and x < (self.context or x + 1)), default=None)

    def calls_for(self, tokens: Sequence[int], longest: int) -> list[Sequence[int]]:
        """A call's length is none of the model's own sizes, so that a tensor's shape shows its tokens."""
        config = self.module.config.get_text_config().to_dict()
        sizes = {value for key, value in config.items() if type(value) is int and "token_id" not in key}
        calls, start = list[Sequence[int]](), 0
        while start < len(tokens):
            most = 1 if calls and self.recurrent else min(longest, len(tokens) - start)
            calls.append(tokens[start : start + next((n for n in range(most, 1, -1) if n not in sizes), 1)])
            start += len(calls[-1])
        return calls

    def layer_of(self, module: str) -> int | None:
        number = module.removeprefix(f"{self.blocks}.").partition(".")[0]
        return int(number) if module.startswith(f"{self.blocks}.") and number.isdigit() else None


@dataclass(frozen=True, eq=False)
class BlockwiseModel(LanguageModel):
    """Its `module` holds the weights of a block only while that block runs."""

    weights: Weights = field(default=lambda layer: {}, repr=False)
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict, repr=False)
    """Of all the weights that `module` needs."""


@dataclass(frozen=True, eq=False)
class MlxModel(BlockwiseModel):
    """`module` is what transformers computes with the folder's own config and dequantised weights.

    `tensors` has the names in the folder's files.
    """

    kind = "mlx"

    stored_dtype: str | None = None
    """Only for a conversion: the dtype of its activations, unless the user names another."""


def require_transformers(name: object) -> None:
    if importlib.util.find_spec("transformers") is None:
        raise InputError(f"{name} is not RWKV, so it needs transformers. Run: pip install transformers")
    import_torch()
