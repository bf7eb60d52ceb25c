"""Small GGUF files with random weights, in the architectures that llama.cpp's users run most."""

import gguf
import numpy as np
from helpers import small

from reference.loading import write_gguf

VOCAB = 320


def _blocks(rng, kind, shape, spread):
    """Any bytes are valid levels and sub-scales. The fp16 scales then give the weights their `spread`."""
    values, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(256, size=(np.prod(shape) // values, size), dtype=np.uint8)
    place = {"Q2_K": size - 4, "Q3_K": size - 2, "Q6_K": size - 2}.get(kind.name, 0)
    # A block with a minimum has a second scale, and this ratio centres its weights.
    scales = np.array({"Q2_K": [1, 1.5], "Q4_K": [1, 7.5], "Q5_K": [1, 15.5]}.get(kind.name, [1]))

    def scaled(factor):
        blocks[:, place : place + 2 * len(scales)] = (factor * scales).astype(np.float16).view(np.uint8)
        return blocks.reshape(*shape[:-1], -1)

    return scaled(spread / gguf.dequantize(scaled(1), kind).std())


def quantised(rng, type_name, shape, spread):
    kind = gguf.GGMLQuantizationType[type_name]
    try:
        return gguf.quantize(rng.normal(0, spread, shape).astype(np.float32), kind)
    except NotImplementedError:
        return _blocks(rng, kind, shape, spread)


def write_transformer(
    path,
    architecture="llama",
    types=("F32",),
    width=64,
    head=32,
    layers=2,
    experts=0,
    settings=(),
    change=None,
):
    """The matrices take each of `types` in turn. `change` takes each tensor's name and edits its values."""
    rng, writer = np.random.default_rng(0), gguf.GGUFWriter(path, architecture)
    heads, ffn, kinds = 4, 2 * width, iter(types * 1000)
    attention = heads * head
    sizes = {
        "context_length": 4096,
        "embedding_length": width,
        "block_count": layers,
        "feed_forward_length": ffn,
        "vocab_size": VOCAB,
        "attention.head_count": heads,
        "attention.head_count_kv": heads // 2,
        "attention.key_length": head,
        "attention.value_length": head,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    if architecture.startswith("gemma"):
        sizes["attention.sliding_window"] = 12
    if experts:
        sizes |= {"expert_count": experts, "expert_used_count": 2, "expert_feed_forward_length": ffn}
    for key, value in (sizes | dict(settings)).items():
        add = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
        add.get(type(value), writer.add_array)(f"{architecture}.{key}", value)
    writer.add_tokenizer_model("no_vocab")

    def add(name, values, type_name="F32"):
        writer.add_tensor(name, values, raw_dtype=gguf.GGMLQuantizationType[type_name])

    def matrix(name, *shape, gain=1.0, type_name=None):
        type_name = type_name or next(kinds)
        values = quantised(rng, type_name, shape, gain / shape[-1] ** 0.5)
        if change:
            kind = gguf.GGMLQuantizationType[type_name]
            change(f"{name}.weight", values := gguf.dequantize(values, kind).copy())
            values = gguf.quantize(values, kind)
        add(f"{name}.weight", values, type_name)

    def vector(name, length, low=0.7, high=1.3):
        values = rng.uniform(low, high, length).astype(np.float32)
        if change:
            change(name, values)
        add(name, values)

    def delta_net(block):
        """With the sizes of `_DELTA_NET`."""
        for name, rows in {"attn_qkv": 256, "attn_gate": 128, "ssm_beta": 4, "ssm_alpha": 4}.items():
            matrix(f"{block}.{name}", rows, width)
        matrix(f"{block}.ssm_conv1d", 256, 4, type_name="F32")
        matrix(f"{block}.ssm_out", width, 128, gain=0.5)
        vector(f"{block}.ssm_dt.bias", 4)
        vector(f"{block}.ssm_a", 4, -0.5, -0.01)
        vector(f"{block}.ssm_norm.weight", 32)

    def self_attention(block):
        for name, rows in {
            "q": attention * (1 + is_hybrid),
            "k": attention // 2,
            "v": attention // 2,
        }.items():
            matrix(f"{block}.attn_{name}", rows, width)
            if architecture.startswith("qwen2"):
                vector(f"{block}.attn_{name}.bias", rows, -0.5, 0.5)
            if architecture.startswith(("qwen3", "gemma3")) and name != "v":
                vector(f"{block}.attn_{name}_norm.weight", head)
        matrix(f"{block}.attn_output", width, attention, gain=0.5)

    is_gemma, is_hybrid = architecture.startswith("gemma"), architecture == "qwen35"
    matrix("token_embd", VOCAB, width, gain=2 if is_gemma else width**0.5)
    vector("output_norm.weight", width)
    if not is_gemma:
        matrix("output", VOCAB, width, gain=3)
    for block in (f"blk.{layer}" for layer in range(layers)):
        norms = ["attn_norm", "post_attention_norm" if is_hybrid else "ffn_norm"]
        norms += ["post_attention_norm", "post_ffw_norm"] if architecture in ("gemma2", "gemma3") else []
        for name in norms:
            vector(f"{block}.{name}.weight", width)
        (delta_net if is_hybrid and block == "blk.0" else self_attention)(block)
        if experts:
            matrix(f"{block}.ffn_gate_inp", experts, width, gain=2, type_name="F32")
        each, ending = ((experts,), "_exps") if experts else ((), "")
        matrix(f"{block}.ffn_gate{ending}", *each, ffn, width)
        matrix(f"{block}.ffn_up{ending}", *each, ffn, width)
        matrix(f"{block}.ffn_down{ending}", *each, width, ffn, gain=0.5)
    return _saved(writer, path)


def write_mamba(path, width=64, state=16, rank=4):
    """Its SSM_SCAN has no reference in Crosscheck."""
    rng, writer, inner = np.random.default_rng(0), gguf.GGUFWriter(path, "mamba"), 2 * width
    sizes = {"context_length": 4096, "embedding_length": width, "block_count": 1, "vocab_size": VOCAB}
    sizes |= {"feed_forward_length": 0, "attention.head_count": 0, "ssm.conv_kernel": 4}
    for key, size in (
        sizes | {"ssm.inner_size": inner, "ssm.state_size": state, "ssm.time_step_rank": rank}
    ).items():
        writer.add_uint32(f"mamba.{key}", size)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("no_vocab")
    shapes = {"token_embd.weight": (VOCAB, width), "output_norm.weight": (width,)}
    block = {
        "attn_norm.weight": (width,),
        "ssm_in.weight": (2 * inner, width),
        "ssm_out.weight": (width, inner),
    }
    block |= {
        "ssm_conv1d.weight": (inner, 4),
        "ssm_x.weight": (rank + 2 * state, inner),
        "ssm_a": (inner, state),
    }
    block |= {
        "ssm_dt.weight": (inner, rank),
        **dict.fromkeys(("ssm_conv1d.bias", "ssm_dt.bias", "ssm_d"), (inner,)),
    }
    for name, shape in (shapes | {f"blk.0.{name}": shape for name, shape in block.items()}).items():
        values = rng.normal(0, shape[-1] ** -0.5, shape) + ("norm" in name) - 2 * name.endswith("ssm_a")
        writer.add_tensor(name, values.astype(np.float32))
    return _saved(writer, path)


def _saved(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


_YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 64}
_DELTA_NET = {
    **{"ssm.conv_kernel": 4, "ssm.inner_size": 128, "ssm.state_size": 32, "ssm.time_step_rank": 4},
    **{"ssm.group_count": 2, "full_attention_interval": 2},
    **{"rope.dimension_sections": [3, 3, 2, 0], "rope.dimension_count": 16},
}
_WIDE = {"width": 256, "head": 64, "layers": 1}
FAMILIES = {
    "llama": {"types": ("F16", "F32", "BF16"), "settings": _YARN},
    "legacy quants": {"types": ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0")},
    "K quants": {"types": ("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"), **_WIDE},
    "odd heads": {"types": ("F16",), "head": 20},
    "mixtral": {"experts": 6},
    "qwen2": {"architecture": "qwen2", "types": ("F16",), "head": 16},
    "qwen2vl": {
        "architecture": "qwen2vl",
        "width": 128,
        "settings": {"rope.dimension_sections": [4, 6, 6, 0]},
    },
    "qwen3": {"architecture": "qwen3", "types": ("Q8_0",)},
    "qwen3moe": {"architecture": "qwen3moe", "types": ("Q8_0", "Q4_0"), "experts": 8},
    "qwen35": {"architecture": "qwen35", "types": ("F16",), "settings": _DELTA_NET},
    "gemma": {"architecture": "gemma", "types": ("F16",)},
    "gemma2": {"architecture": "gemma2", "settings": {"attn_logit_softcapping": 5.0}},
    "gemma3": {"architecture": "gemma3", "types": ("Q8_0",), "layers": 6},
}
"""Arguments of `write_transformer`. Vulkan has no flash attention for odd heads, so they get a softmax."""


def _large_key_bias(name, x):
    """In the slowest rotary pair, so it adds nearly the same to every score. Layer 1 has none."""
    if name.endswith("attn_k.bias") and not name.startswith("blk.1."):
        x[63::64] = 400
    x *= 6 if "attn_output" in name else 1


def _large_value_channel(name, x):
    """The output projection ignores it."""
    if name == "blk.1.attn_v.bias":
        x[::64] = 400
    if name == "blk.1.attn_output.weight":
        x *= 10
        x[:, ::64] = 0


def _large_mean_value(name, x):
    """Attention is even, and the output projection removes the mean. A long sum in fp16 loses the rest."""
    x *= {"blk.0.attn_q.weight": 0.01, "blk.0.attn_q.bias": 0, "blk.0.attn_output.weight": 50}.get(name, 1)
    if name == "blk.0.attn_v.bias":
        x += np.resize([150, 50], len(x))
    if name == "blk.0.attn_output.weight":
        x[:, 1::2] = -3 * x[:, ::2]


def _large_activation(name, x):
    """The products ignore it, but it sets the scale of its block of 8-bit activations."""
    if name == "blk.1.ffn_norm.weight":
        x[::32] = 1000
    if name in ("blk.1.ffn_gate.weight", "blk.1.ffn_up.weight"):
        x *= 3
        x[:, ::32] = 0


_QWEN = {"architecture": "qwen2", "width": 256, "head": 64, "settings": {"rope.freq_base": 1e6}}
FRAGILE = {
    "keys": {**_QWEN, "layers": 3, "change": _large_key_bias},
    "values": {**_QWEN, "change": _large_value_channel},
    "sums": {**_QWEN, "layers": 1, "change": _large_mean_value},
    "activations": {"types": ("Q8_0",), "change": _large_activation},
}
"""Models that some of ggml's normal arithmetic ruins."""


def write_model(folder, name, dtype="fp32"):
    """One of `FAMILIES` or `FRAGILE`, or an RWKV version. Vulkan's RWKV kernels need heads of 64."""
    path = folder / f"{name}.gguf"
    if arguments := (FAMILIES | FRAGILE).get(name):
        return write_transformer(path, **arguments)
    write_gguf(small(name, width=128, vocab=VOCAB, head=64, ranks=(32, 24, 16, 40)), path, dtype)
    return path
