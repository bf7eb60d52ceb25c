"""Small mlx-lm models with random weights, and a replay of tokens under the op checker."""

import importlib

import numpy as np

_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 211,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e4,
    "max_position_embeddings": 512,
    "tie_word_embeddings": True,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "norm_eps": 1e-5,
    **{f"{name}_low_rank_dim": 32 for name in ("a", "v", "gate", "decay")},
}
DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


def small_model(kind, dtype="fp32", bits=None, seed=0, mode="affine", **sizes):
    import mlx.core as mx
    from mlx import nn
    from mlx.utils import tree_map

    file = importlib.import_module(f"mlx_lm.models.{kind}")
    mx.random.seed(seed)
    model = file.Model(file.ModelArgs.from_dict({"model_type": kind, **_SIZES, **sizes}))
    noisy = tree_map(lambda x: x + 0.1 * mx.random.normal(x.shape), model.parameters())
    model.update(tree_map(lambda x: x.astype(getattr(mx, DTYPES[dtype])), noisy))
    if bits:
        nn.quantize(model, 16 if mode == "nvfp4" else 32, bits, mode=mode)
    model.eval()
    mx.eval(model.parameters())
    return model


def checked(model, lengths=(5, 1), module=None, device="cpu", seed=0):
    """The verdict on calls of so many random tokens."""
    import mlx.core as mx
    from mlx_lm.models.cache import make_prompt_cache

    from harness.mlx_ops import OpChecker

    checker, cache, start = OpChecker(model, module, device), make_prompt_cache(model), 0
    for length in lengths:
        tokens = mx.array(np.random.default_rng([seed, start]).integers(0, 200, (1, length)))
        checker.run(lambda x=tokens: mx.eval(model(x, cache=cache)), range(start, start := start + length))
    return checker.verdict
