"""Small mlx-lm models with random weights, and a replay of tokens under the op checker."""

import importlib

import numpy as np

from harness.mlx_ops import OpChecker, intercepting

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

    checker, cache, start = OpChecker(model, module, device), make_prompt_cache(model), 0
    for length in lengths:
        tokens = mx.array(np.random.default_rng([seed, start]).integers(0, 200, (1, length)))
        checker.run(lambda x=tokens: mx.eval(model(x, cache=cache)), range(start, start := start + length))
    return checker.verdict


SAMPLES = """
    x + y; x - y; 2.5 - x; x * y; x / y; 0.3 / x; -x; abs(x); x * 0.7978845608; mx.square(x); x**3; p**1.7
    mx.exp(x); mx.tanh(x); mx.sigmoid(x); mx.erf(x); mx.sqrt(p); mx.rsqrt(p); mx.reciprocal(p); mx.sin(x)
    mx.cos(x); mx.tan(x); mx.log(p); mx.log2(p); mx.log10(p); mx.log1p(p); mx.expm1(x); mx.logaddexp(x, 0)
    mx.maximum(x, y); mx.minimum(x, 0.3); mx.clip(x, -0.3, None); mx.where(x > 0, x, y); mx.floor(x)
    mx.ceil(x)
    mx.sign(x); x < y; x <= y; x > 0.1; x >= y; x == y; x != y; mx.isnan(x); mx.isinf(x); ~(x > 0); ~ids
    mx.logical_and(x > 0, y > 0); mx.logical_or(x > 0, y > 0); mx.logical_not(x > 0); ids & 1; ids | 2
    ids ^ 3
    ids << 2; ids >> 1; ids // 2; ids % 2; ids * 0.5; ids + 1
    x.sum(-1); mx.sum(p, (0, 2), True); p.mean(-1); x.var(-1); mx.linalg.norm(x, axis=-1, keepdims=True)
    x.max(-1); mx.min(x); mx.any(x > 2, -1); mx.all(x > -2, -1); mx.logsumexp(x, -1)
    mx.cumsum(x[..., :9], -1)
    mx.cumsum(p, 1, reverse=True, inclusive=False); mx.softmax(x, -1, precise=True); mx.softmax(x, axis=1)
    mx.argmax(x, -1); x.argmin(); mx.argsort(x); mx.argsort(ids, axis=None)
    mx.argpartition(x, kth=3, axis=-1)
    mx.argpartition(x, -2, 1); mx.sort(x, 1); mx.topk(x, 3)
    mx.fast.rms_norm(x, y[0, 0], 1e-5); mx.fast.rms_norm(x, None, 1e-6)
    mx.fast.layer_norm(x, None, None, 1e-5)
    mx.fast.layer_norm(x, y[0, 0], y[0, 1], 1e-5)
    x @ w[0].T; x[0, 0] @ w[0].T; x[:, None] @ w.swapaxes(1, 2); mx.addmm(w[0, :, 0], x, w[0].T, 0.5, 2)
    mx.conv1d(x, w[0, :, :3, None], padding=2, groups=64); mx.conv1d(x, w.swapaxes(0, 1), 2, 1, 2)
    mx.dequantize(*q4, 32, 4); mx.dequantize(*q8, bits=8); mx.quantized_matmul(x, *at(q8, 0), bits=8)
    mx.quantized_matmul(x[:, None], *q4, group_size=32); mx.quantized_matmul(x, *at(q4, 1), False, 32)
    mx.gather_qmm(x[:, :, None, None], *q4, rhs_indices=ids, group_size=32)
    mx.gather_qmm(x, *q8, ids[0, :4, 0] % 2, ids[1, :4, 1], bits=8)
    mx.gather_mm(wide(x[:, :, None, None]), wide(w).swapaxes(1, 2), rhs_indices=ids)
    mx.fast.rope(q, 16, traditional=False, base=1e4, scale=1.0, offset=0)
    mx.fast.rope(q, 8, traditional=True, base=1e6, scale=0.25, offset=mx.array([40, 3]))
    mx.fast.rope(q, 16, traditional=False, base=None, scale=1.0, offset=7, freqs=wide(p[0, 0, :8]) + 1)
    attend(q, k, v, scale=0.25); attend(q[:, :, 2:], k, v, scale=0.25, mask="causal")
    attend(q, k, v, scale=0.25, mask=y[0, :, :6] > -1, sinks=y[0, 0, :4])
    attend(q, k, v, scale=0.25, mask=y[0, :, :6]); attend(q, k, v, scale=0.25, mask="causal", window_size=3)
    w[0][ids]; x[..., 1:, ::2]; x[:, -1]; mx.take(x, ids, 1); mx.take_along_axis(x, ids); x.reshape(4, -1)
    mx.reshape(q, (-1, 8)); x.flatten(0, -2); mx.unflatten(x, -1, (8, 8)); x[:1].squeeze(0)
    mx.expand_dims(x, (0, 2))
    mx.broadcast_to(x, (2, *x.shape)); mx.repeat(x, 2, 1); mx.tile(x, (1, 2, 1)); mx.roll(x, 1, 1); mx.tril(x)
    mx.triu(x, 1); mx.split(x, [8, 40], -1); x.astype(mx.bfloat16); ids.astype(x.dtype); mx.contiguous(x)
    mx.stop_gradient(x); mx.concatenate([x, y], axis=1); mx.stack([x, y]); mx.pad(x, [(0, 0), (2, 0), (0, 1)])
    mx.zeros((2, 3), x.dtype); mx.ones(4); mx.zeros_like(x); mx.ones_like(x); mx.full((2, 3), 0.1, x.dtype)
    mx.arange(3, 9); written(x, y); mx.put_along_axis(x, ids[..., :1], y[..., :1], axis=-1)
"""
SAMPLES = [call.strip() for line in SAMPLES.strip().splitlines() for call in line.split(";")]
"""A call of each op that has a reference."""


def operands(dtype="fp32", seed=0, size=1.0):
    """The names that `SAMPLES` use."""
    import mlx.core as mx

    rng = np.random.default_rng(seed)
    shapes = {"x": (2, 6, 64), "y": (2, 6, 64), "w": (4, 64, 64), "q": (2, 4, 6, 16), "k": (2, 2, 6, 16)}
    names = {
        name: mx.array(size * rng.standard_normal(shape)).astype(getattr(mx, DTYPES[dtype]))
        for name, shape in (shapes | {"v": shapes["k"]}).items()
    }

    def written(x, y):
        x = mx.array(x)
        x[..., 2:3, :] = y[..., :1, :]
        return x

    return names | {
        "mx": mx,
        "p": mx.abs(names["y"]) + 0.01,
        "ids": mx.array(rng.integers(0, 4, (2, 6, 2))),
        "q4": mx.quantize(names["w"], 32, 4),
        "q8": mx.quantize(names["w"], 64, 8),
        "at": lambda arrays, index: [x[index] for x in arrays],
        "wide": lambda x: x.astype(mx.float32),
        "attend": lambda *args, **kwargs: mx.fast.scaled_dot_product_attention(*args, **kwargs),
        "written": written,
    }


def verdict_of(action, device="cpu"):
    from mlx import nn

    (checker := OpChecker(nn.Identity(), None, device)).run(action)
    return checker.verdict


def last_op_of(sample, names):
    seen = []

    def note(invocation, *args, **kwargs):
        seen.append(invocation.op)
        return invocation.run(*args, **kwargs)

    with intercepting(note):
        eval(sample, names)
    return seen[-1]


def changing(op, change):
    """In the block, the op's result `y` becomes `change(y)`."""
    busy = []

    def handle(invocation, *args, **kwargs):
        y = invocation.run(*args, **kwargs)
        if busy:
            return y
        busy.append(op)
        if y is None:
            args[0][...] = change(args[0])
        y = [*y[:-1], change(y[-1])] if isinstance(y, list) else y if y is None else change(y)
        busy.clear()
        return y

    return intercepting(handle, {op})


def one_wrong_value(y):
    import mlx.core as mx

    values = np.array(y)
    if values.dtype.kind == "f":
        at = np.argmax(np.abs(values))
        values.flat[at] = values.flat[at] * 1.001 or 1e-3
    else:
        values.flat[-1] = not values.flat[-1]
    return mx.array(values)
