"""Seeded originals, their conversions to GGUF and MLX, and the mistakes that converters make."""

import contextlib
import io
import json
import shutil
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import gguf
import numpy as np
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from harness.backends import EnginePool
from harness.core import RunOptions
from harness.runner import build_request, make_plan, run_case

VOCAB, WIDTH, START, END = 320, 256, 257, 258
_SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "intermediate_size": 2 * WIDTH,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 2048,
    "bos_token_id": START,
    "eos_token_id": END,
    "pad_token_id": None,
}
_GEMMA = {"query_pre_attn_scalar": 64, "sliding_window": 1024}
KINDS = {
    "llama": ("llama", {"rms_norm_eps": 1e-5, "rope_theta": 5e5}),
    "qwen2": ("qwen2", {"rope_theta": 1e6}),
    "qwen3": ("qwen3", {"rope_theta": 1e6}),
    "gemma2": ("gemma2", _GEMMA),
    "gemma3_text": ("gemma3", _GEMMA | {"sliding_window": 20, "num_hidden_layers": 6}),
    "mixtral": ("llama", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen3_moe": (
        "qwen3moe",
        {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": WIDTH, "norm_topk_prob": True},
    ),
}
"""By `model_type`: the architecture in GGUF, and the settings."""


def original(folder, kind, **settings):
    """Saves a seeded model in bf16, with a byte-level tokenizer that adds a start token."""
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.for_model(kind, **_SIZES | KINDS.get(kind, ("", {}))[1] | settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.dim() == 1:
                weight += (0.3 if name.endswith("bias") else 0.1) * torch.randn_like(weight)
            elif "embed" not in name:
                writes = any(part in name for part in ("o_proj", "down_proj"))
                weight.normal_(0, (0.02 if writes else 1) * weight.shape[-1] ** -0.5)
    model.to(torch.bfloat16).save_pretrained(folder)
    # Published configs also have the names from before transformers 5, and mlx-lm reads those.
    saved = json.loads(Path(folder, "config.json").read_text())
    rope = saved.get("rope_parameters") or {}
    older = {"rope_theta": rope.get("full_attention", rope).get("rope_theta")} if rope else {}
    if "num_local_experts" in saved and kind != "mixtral":
        older["num_experts"] = saved["num_local_experts"]
    edit_config(folder, **older)

    words = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "he"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({x: n for n, x in enumerate(words)}, [("h", "e")]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", START)]
    )
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>"
    )
    wrapped.save_pretrained(folder)
    return Path(folder)


def with_vision(folder):
    """Makes a Gemma 3 text model into one that also reads images, with new weights."""
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.Gemma3ForConditionalGeneration(
        transformers.Gemma3Config(text_config=text, vision_config=vision)
    )
    torch.nn.init.ones_(model.model.multi_modal_projector.mm_input_projection_weight)
    model.save_pretrained(folder)
    edit_config(folder, vocab_size=VOCAB)
    return folder


def edit_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def interleaved(weight, heads):
    return weight.reshape(heads, 2, -1, *weight.shape[1:]).swapaxes(1, 2).reshape(weight.shape)


@dataclass
class Conversion:
    """A GGUF file before it is written. A mistake changes it."""

    architecture: str
    tensors: dict
    settings: dict
    start_token: int | None
    pre_tokenizer: str = "gpt-2"
    source: dict = field(default_factory=dict)
    """The tensors as they were before any was rearranged."""


def to_gguf(folder, path, mistake=None, kind=None, build=None):
    """In F16, as llama.cpp's converter lays it out. With a `kind`, the `build`'s llama-quantize then runs."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    config, architecture = model.config, KINDS[model.config.model_type][0]
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    table, source = gguf.get_tensor_name_map(number, config.num_hidden_layers), {}
    for name, weight in model.named_parameters():
        parts = {name if weight.dim() < 3 else f"{name}.weight": weight.detach().float().numpy()}
        if "gate_up_proj" in name:
            halves = np.split(weight.detach().float().numpy(), 2, 1)
            parts = {
                f"{name.replace('gate_up', x)}.weight": y for x, y in zip(("gate", "up"), halves, strict=True)
            }
        source |= {table.get_name(x, try_suffixes=(".weight", ".bias")): y for x, y in parts.items()}
    tensors = {name: x.copy() for name, x in source.items()}
    for name, x in source.items():
        if architecture == "llama" and (".attn_q." in name or ".attn_k." in name):
            tensors[name] = interleaved(x, len(x) // config.head_dim)
        if architecture.startswith("gemma") and name.endswith("norm.weight"):
            tensors[name] = x + 1

    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    settings = {
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.sliding_window": config.sliding_window if architecture.startswith("gemma") else None,
        "rope.freq_base": float(rope["rope_theta"]),
        "expert_count": getattr(config, "num_local_experts", None),
        "expert_used_count": getattr(config, "num_experts_per_tok", None),
        "expert_feed_forward_length": getattr(config, "moe_intermediate_size", None),
        "attn_logit_softcapping": getattr(config, "attn_logit_softcapping", None),
        "final_logit_softcapping": getattr(config, "final_logit_softcapping", None),
    }
    words = json.loads(Path(folder, "tokenizer.json").read_text())
    is_seeded = config.vocab_size == VOCAB
    conversion = Conversion(architecture, tensors, settings, START if is_seeded else None, source=source)
    conversion.pre_tokenizer = "gpt-2" if is_seeded else "smollm"
    if mistake:
        mistake(conversion)
    _write(conversion, words, config, path)
    if kind and kind != "F16":
        quantised = Path(path).with_suffix(".part")
        subprocess.run(
            [Path(build, "bin/llama-quantize"), path, quantised, kind, "1"], check=True, capture_output=True
        )
        quantised.replace(path)
    return Path(path)


def _write(conversion, words, config, path):
    writer = gguf.GGUFWriter(path, conversion.architecture)
    for key, value in conversion.settings.items():
        if value is not None:
            add = writer.add_uint32 if isinstance(value, int) else writer.add_float32
            add(f"{conversion.architecture}.{key}", value)
    special = {token["id"]: token["content"] for token in words["added_tokens"]}
    by_id = {number: word for word, number in words["model"]["vocab"].items()} | special
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(conversion.pre_tokenizer)
    writer.add_token_list([by_id.get(n, f"[PAD{n}]") for n in range(config.vocab_size)])
    writer.add_token_types([3 if n in special else 1 if n in by_id else 5 for n in range(config.vocab_size)])
    writer.add_token_merges([x if isinstance(x, str) else " ".join(x) for x in words["model"]["merges"]])
    writer.add_bos_token_id(conversion.start_token or config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    writer.add_add_bos_token(conversion.start_token is not None)
    for name, x in conversion.tensors.items():
        is_wide = x.ndim == 1 or "ffn_gate_inp" in name
        writer.add_tensor(name, np.ascontiguousarray(x, np.float32 if is_wide else np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def to_mlx(folder, target, bits=None, dtype=None, **options):
    """With mlx-lm's own converter."""
    from mlx_lm.convert import convert

    with contextlib.redirect_stdout(io.StringIO()):
        convert(str(folder), str(target), quantize=bool(bits), q_bits=bits, dtype=dtype, **options)
    return Path(target)


def with_changed_weights(folder, target, change):
    """A copy of a transformers folder. `change` takes its tensors, by name."""
    shutil.copytree(folder, target)
    tensors = load_file(Path(folder, "model.safetensors"))
    change(tensors)
    save_file(
        {x: y.contiguous() for x, y in tensors.items()}, Path(target, "model.safetensors"), {"format": "pt"}
    )
    return Path(target)


def run_port(model, original=None, pool=None, dtype=(), checks="layers", tokens=3, **options):
    """The one run of `crosscheck run` on the CPU, without a repro. With `checks=""`, only `--original`'s."""
    given = RunOptions(
        (str(model),), ("cpu",), dtype=dtype, checks=checks or "layers", tokens=tokens, **options
    )
    given = RunOptions(**vars(given) | {"original": original and str(original)})
    with contextlib.ExitStack() as stack:
        pool = pool or stack.enter_context(contextlib.closing(EnginePool(given.timeout, reuse=True)))
        request = build_request(given, pool=pool)
        request = request if checks else type(request)(**vars(request) | {"checks": ("original",)})
        (case,) = make_plan(request, pool).cases
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        return run_case(request, case, pool, Path(folder), "run.log", lambda *_: None)


def _restore(*endings):
    def mistake(conversion):
        conversion.tensors |= {name: x for name, x in conversion.source.items() if name.endswith(endings)}

    return mistake


def setting(**settings):
    return lambda conversion: conversion.settings.update(
        {x.replace("__", "."): y for x, y in settings.items()}
    )


def changing(name, function):
    return lambda conversion: conversion.tensors.update({name: function(conversion.tensors[name])})


def _swap(first, second):
    def mistake(conversion):
        tensors = conversion.tensors
        tensors[first], tensors[second] = tensors[second], tensors[first]

    return mistake


def _interleave_all(conversion):
    for name, x in conversion.source.items():
        if ".attn_q." in name or ".attn_k." in name:
            conversion.tensors[name] = interleaved(x, len(x) // 64)


def _drop_biases(conversion):
    conversion.tensors = {name: x for name, x in conversion.tensors.items() if not name.endswith("bias")}


def _zero_last_rows(x):
    return np.concatenate([x[:-3], np.zeros_like(x[-3:])])


MISTAKES = {
    # https://github.com/ggml-org/llama.cpp/pull/22611
    "queries and keys not interleaved": ("llama", _restore("attn_q.weight", "attn_k.weight"), 0, "self_attn"),
    # https://github.com/ggml-org/llama.cpp/pull/13260
    "queries and keys interleaved for a model that needs halves": ("qwen2", _interleave_all, 0, "self_attn"),
    # https://github.com/ggml-org/llama.cpp/pull/3364
    "keys interleaved by the queries' number of heads": (
        "llama",
        lambda x: x.tensors.update({"blk.0.attn_k.weight": interleaved(x.source["blk.0.attn_k.weight"], 4)}),
        0,
        "self_attn",
    ),
    # https://github.com/lyogavin/airllm/pull/369
    "default rotary base": ("llama", setting(rope__freq_base=None), 0, "self_attn"),
    # https://github.com/ggml-org/llama.cpp/issues/2373
    "another eps": ("qwen3", setting(attention__layer_norm_rms_epsilon=1e-5), 0, "input_layernorm"),
    # https://github.com/nntrainer/nntrainer/pull/4194
    "gate and up swapped": (
        "llama",
        _swap("blk.1.ffn_gate.weight", "blk.1.ffn_up.weight"),
        1,
        "mlp.gate_proj",
    ),
    # https://github.com/NVIDIA-NeMo/Megatron-Bridge/pull/3162
    "a square weight transposed": (
        "qwen3",
        changing("blk.2.attn_output.weight", np.transpose),
        2,
        "self_attn.o_proj",
    ),
    # https://github.com/sbryngelson/ANEForge/pull/253
    "attention biases left out": ("qwen2", _drop_biases, 0, "self_attn"),
    # https://github.com/pytorch/executorch/pull/19901
    "1 not added to Gemma's norms": ("gemma2", _restore("norm.weight"), 0, "input_layernorm"),
    # https://github.com/labscommunity/cascadia/issues/61
    "Gemma's embedding not scaled": (
        "gemma2",
        changing("token_embd.weight", lambda x: x / 16),
        None,
        "embed_tokens",
    ),
    # https://github.com/ggml-org/llama.cpp/pull/8197
    "another cap on the scores": ("gemma2", setting(attn_logit_softcapping=30.0), 0, "self_attn"),
    # https://github.com/ml-explore/mlx-lm/pull/390
    "another sliding window": ("gemma3_text", setting(attention__sliding_window=21), 0, "self_attn"),
    # https://github.com/pytorch/torchtitan/pull/2177
    "experts in the wrong order": (
        "mixtral",
        changing("blk.1.ffn_down_exps.weight", lambda x: x[[0, 1, 3, 2]]),
        1,
        "mlp.experts.down_proj",
    ),
    "too few experts for each token": ("qwen3_moe", setting(expert_used_count=1), 0, "layers.0"),
    # https://github.com/pegainfer-project/pegainfer/pull/544
    "an untied head left out": ("llama", lambda x: x.tensors.pop("output.weight"), None, "lm_head"),
    "the last rows of the head lost": ("llama", changing("output.weight", _zero_last_rows), None, "lm_head"),
    # https://github.com/ggml-org/llama.cpp/issues/7898
    "the end token as the start token": (
        "llama",
        lambda x: setattr(x, "start_token", END),
        None,
        "tokenizer",
    ),
    "no start token": ("llama", lambda x: setattr(x, "start_token", None), None, "tokenizer"),
}
"""Each with the original's kind, the mistake, and the block and the module that must be named.

A link is to a public report of that kind of mistake, in any port. Only excerpts of those threads were read.
"""
