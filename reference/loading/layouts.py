"""Gives a checkpoint's tensors BlinkDL's names and shapes. Nothing is widened, and nothing large is copied.

A tensor that matches no rule keeps its name, so that `assemble` refuses it.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reference.errors import InputError
from reference.tensors import Stored, Tensor, Transposed

BLINKDL, TRANSFORMERS, FLA, VLLM = "BlinkDL", "transformers", "fla", "vllm-rwkv"

_WRAPPER_MODULES = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
"""`torch.compile`, activation checkpointing and FSDP put these anywhere in a name."""
_ATTENTION_MODULE = re.compile(r"(.*?)\b(?:blocks|layers)\.\d+\.(att|attention|attn|linear_attn)\.")

_TRANSFORMERS_NAMES = {
    r"^embeddings\.": "emb.",
    r"\.pre_ln\.": ".ln0.",
    r"\.attention\.": ".att.",
    r"\.feed_forward\.": ".ffn.",
    r"\.time_mix_(?=key$|value$|receptance$|gate$)(.).*": r".time_mix_\1",
}

_COMMON_NAMES = {
    r"^norm\.": "ln_out.",
    r"^lm_head\.": "head.",
    r"^layers\.": "blocks.",
    r"\.g_norm\.": ".ln_x.",
    r"\.r_proj\.": ".receptance.",
    r"\.k_proj\.": ".key.",
    r"\.v_proj\.": ".value.",
    r"\.o_proj\.": ".output.",
}
"""Those that fla and vllm-rwkv share."""

_VLLM_NAMES = _COMMON_NAMES | {
    r"^embed_tokens\.": "emb.",
    r"^embedding_norm\.": "blocks.0.ln0.",
    r"\.input_layernorm\.": ".ln1.",
    r"\.post_attention_layernorm\.": ".ln2.",
    r"\.linear_attn\.": ".att.",
    r"\.mlp\.": ".ffn.",
}

_FLA_NAMES = _COMMON_NAMES | {
    r"^embeddings\.": "emb.",
    r"\.pre_norm\.": ".ln0.",
    r"\.attn_norm\.": ".ln1.",
    r"\.ffn_norm\.": ".ln2.",
    r"\.attn\.": ".att.",
    r"\.g_proj\.": ".gate.",
    # RWKV-7
    r"\.([wav])_lora\.lora\.2\.bias$": r".\g<1>0",
    r"\.([wavg])_lora\.lora\.0\.weight$": r".\g<1>1",
    r"\.([wavg])_lora\.lora\.2\.weight$": r".\g<1>2",
    # RWKV-6
    r"\.w_proj\.linear\.lora\.2\.bias$": ".time_decay",
    r"\.w_proj\.linear\.lora\.0\.weight$": ".time_decay_w1",
    r"\.w_proj\.linear\.lora\.2\.weight$": ".time_decay_w2",
    r"\.x_proj\.0\.mu$": ".time_maa_x",
    r"\.x_proj\.0\.linear\.weight$": ".time_maa_w1",
    r"\.x_proj\.2\.weight$": ".time_maa_w2",
    r"\.bonus$": ".time_faaaa",
    r"\.ffn\.(?=key|receptance)(.)\w+\.mu$": r".ffn.time_maa_\1",
    r"\.linear\.weight$": ".weight",
}

_FLA_STACKS = {"x_x": ("x_", "rwkvag"), "x_bias": ("time_maa_", "rwkvg")}
"""Vectors that fla stacks: the start of their names, and the last letter of each row's."""

_FLA_MIX_ORDER = ["rwkvg".index(letter) for letter in "wkvrg"]

_LAYOUTS = {
    "att": (BLINKDL, {}),
    "attention": (TRANSFORMERS, _TRANSFORMERS_NAMES),
    "attn": (FLA, _FLA_NAMES),
    "linear_attn": (VLLM, _VLLM_NAMES),
}
"""For each name of the attention module, the layout and its renaming rules."""


def translate(name: object, tensors: Mapping[str, Tensor]) -> tuple[str, dict[str, Tensor]]:
    """Returns the original layout, and the tensors in BlinkDL's layout."""
    keys = {key: _WRAPPER_MODULES.sub("", key) for key in tensors}
    block = next(filter(None, map(_ATTENTION_MODULE.match, keys.values())), None)
    # Other architectures have an `attn` or a `linear_attn` too, but no receptance.
    if block is None or ("attn" in block[2] and not any("attn.r_proj." in key for key in keys.values())):
        return BLINKDL, dict(tensors)
    layout, renames = _LAYOUTS[block[2]]

    translated: dict[str, Tensor] = {}
    origins: dict[str, str] = {}
    for origin, key in keys.items():
        key = _renamed(_without_prefix(key, block[1]), renames)
        whole = tensors[origin]
        parts = [(key, Transposed(whole) if key.endswith(("1", "2")) else whole)]
        if isinstance(whole, Stored):
            arrays = _from_fla(key, whole.array) if layout == FLA else [(key, whole.array)]
            parts = [(part, Stored(array)) for part, array in arrays]
        for part, tensor in parts:
            if origins.setdefault(part, origin) != origin:
                raise InputError(
                    f"{name} holds both {origins[part]} and {origin}, which are the same weight. "
                    "Save only one model in the file."
                )
            translated[part] = tensor
    return layout, translated


def _renamed(key: str, renames: Mapping[str, str]) -> str:
    for pattern, replacement in renames.items():
        key = re.sub(pattern, replacement, key)
    return key


def from_fla_name(key: str) -> str:
    """BlinkDL's name for a tensor of fla, or of mlx-lm, which has the same names."""
    return _renamed(key.removeprefix("model."), _FLA_NAMES)


def _without_prefix(key: str, prefix: str) -> str:
    """The head is often outside the innermost module, and so has only the start of the blocks' prefix."""
    for module in prefix.split(".")[:-1]:
        key = key.removeprefix(f"{module}.")
    return key


def _from_fla(key: str, array: NDArray[Any]) -> Iterator[tuple[str, NDArray[Any]]]:
    """An array with an unexpected shape is passed on, so that `assemble` reports it."""
    module, _, last = key.rpartition(".")
    if last in _FLA_STACKS and array.shape[:1] == (len(_FLA_STACKS[last][1]),):
        start, letters = _FLA_STACKS[last]
        yield from ((f"{module}.{start}{letter}", row) for letter, row in zip(letters, array, strict=True))
    elif last in ("k_k", "k_a") or module.endswith("ln_x"):
        yield key, array.reshape(-1)  # mlx-lm saves a row for each head.
    elif array.ndim != 2 or not array.size or not last.endswith(("1", "2")):
        yield key, array
    elif last.startswith("time_maa_w"):
        by_mix = array if last.endswith("1") else array.T
        if len(by_mix) % 5 == 0:
            by_mix = by_mix.reshape(5, -1, by_mix.shape[1])[_FLA_MIX_ORDER]
        yield key, np.vstack(list(by_mix)).T if last.endswith("1") else by_mix
    else:
        yield key, array.T
