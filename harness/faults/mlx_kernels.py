"""Faults in MLX's kernels. Each replaces one of MLX's Python functions, below all that checks look at."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx

from harness.mlx_ops import FUSED, Invocation, intercepting

_Run = Callable[..., Any]
_Planter = Callable[[Any, str | None], contextlib.AbstractContextManager[Any]]
_TILE = 64
_MANY_ROWS = 64
"""From some tens of rows on, Metal has other kernels."""


def _replacing(op: str) -> Callable[[Callable[..., Any]], _Planter]:
    """Calls `replacement(run, *args, **kwargs)` in place of the op.

    A compiled function keeps the true op, since MLX would cache its trace beyond the end of the fault.
    """

    def planter(replacement: Callable[..., Any]) -> _Planter:
        @contextlib.contextmanager
        def plant(model: Any, site: str | None) -> Iterator[None]:
            running: list[Invocation] = []

            def handle(invocation: Invocation, /, *args: Any, **kwargs: Any) -> Any:
                is_replaced = invocation.op == op and not running
                running.append(invocation)
                try:
                    if is_replaced:
                        return replacement(invocation.run, *args, **kwargs)
                    return invocation.run(*args, **kwargs)
                finally:
                    running.pop()

            with intercepting(handle, {op, FUSED}):
                yield

        return plant

    return planter


def _before(x: Any, end: int) -> Any:
    """Zeroes the last axis from `end` on."""
    return mx.where(mx.arange(x.shape[-1]) < end, x, 0)


def _rows(x: Any) -> int:
    return x.size // x.shape[-1]


@_replacing("mx.quantized_matmul")
def mlx_qmm_skips_last_tile(run: _Run, *args: Any, **kwargs: Any) -> Any:
    y = run(*args, **kwargs)
    return _before(y, y.shape[-1] // _TILE * _TILE)


@_replacing("mx.quantized_matmul")
def mlx_qmm_large_batch(run: _Run, x: Any, *args: Any, **kwargs: Any) -> Any:
    return run(_before(x, x.shape[-1] - 16) if _rows(x) >= _MANY_ROWS else x, *args, **kwargs)


@_replacing("mx.matmul")
def mlx_matmul_large_batch(run: _Run, a: Any, b: Any, **kwargs: Any) -> Any:
    y = run(a, b, **kwargs)
    if b.ndim != 2 or a.ndim < 2 or a.shape[-2] < _MANY_ROWS:
        return y
    return y[..., mx.arange(a.shape[-2]) % (a.shape[-2] // 32 * 32), :]


@_replacing("mx.matmul")
def mlx_matmul_gain(run: _Run, *args: Any, **kwargs: Any) -> Any:
    y = run(*args, **kwargs)
    return (y.astype(mx.float32) * 1.01).astype(y.dtype)


@_replacing("mx.matmul")
def mlx_matmul_in_fp16(run: _Run, a: Any, b: Any, **kwargs: Any) -> Any:
    return run(
        *(x.astype(mx.float16).astype(x.dtype) if x.dtype == mx.float32 else x for x in (a, b)), **kwargs
    )


@_replacing("mx.gather_mm")
def mlx_sorted_gather_stride(run: _Run, a: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("sorted_indices") and a.ndim == 3:
        a = mx.contiguous(mx.as_strided(mx.contiguous(a), a.shape, (1, 1, 1)))
    return run(a, *args, **kwargs)


@_replacing("mx.fast.rope")
def mlx_rope_first_head(run: _Run, x: Any, *args: Any, **kwargs: Any) -> Any:
    y = run(x, *args, **kwargs)
    return mx.concatenate([y[:, :1], x[:, 1:]], 1) if x.shape[-2] == 1 and x.ndim == 4 else y


@_replacing("mx.fast.rope")
def mlx_rope_offset(run: _Run, *args: Any, offset: Any, **kwargs: Any) -> Any:
    return run(*args, offset=offset - (offset > 0), **kwargs)


@_replacing("mx.fast.scaled_dot_product_attention")
def mlx_causal_mask_ahead(run: _Run, q: Any, k: Any, *args: Any, mask: Any = None, **kwargs: Any) -> Any:
    if isinstance(mask, str):
        mask = mx.tri(q.shape[-2], k.shape[-2], k.shape[-2] - q.shape[-2] + 1, mx.bool_)
    return run(q, k, *args, mask=mask, **kwargs)


@_replacing("mx.fast.scaled_dot_product_attention")
def mlx_decode_wrong_kv_head(run: _Run, q: Any, k: Any, v: Any, **kwargs: Any) -> Any:
    if q.shape[-2] == 1:
        k, v = (mx.tile(x, (1, q.shape[1] // x.shape[1], 1, 1)) for x in (k, v))
    return run(q, k, v, **kwargs)


@_replacing("mx.fast.rms_norm")
def mlx_norm_sums_in_bf16(run: _Run, x: Any, weight: Any, eps: float, **kwargs: Any) -> Any:
    wide = x.astype(mx.float32)
    total = mx.cumsum(mx.square(wide).astype(mx.bfloat16), -1)[..., -1:].astype(mx.float32)
    y = (wide * mx.rsqrt(total / x.shape[-1] + eps)).astype(x.dtype)
    return y if weight is None else y * weight


@_replacing("mx.array.__setitem__")
def mlx_stale_cache_start(run: _Run, x: Any, index: Any, value: Any) -> Any:
    match index:
        case (*outer, slice(start=int(start), stop=int(stop)), last) if stop - 1 == start > 0:
            index = (*outer, slice(start - 1, start), last)
    return run(x, index, value)


def _is_compiling(run: _Run) -> bool:
    """MLX has no way to ask. A compiled function's body runs only once."""
    calls: list[None] = []
    probe = mx.compile(lambda: calls.append(None))
    run(probe), run(probe)
    return len(calls) == 1


@_replacing(FUSED)
def mlx_fused_kernel_mixed_up(run: _Run, *args: Any, **kwargs: Any) -> Any:
    """It computes the wrong kernel's result step by step, so that no wrong trace is cached."""
    if not _is_compiling(run):
        return run(*args, **kwargs)
    mx.disable_compile()
    try:
        with intercepting(lambda sigmoid, x: sigmoid.run(1.702 * x), {"mx.sigmoid"}):
            return run(*args, **kwargs)
    finally:
        mx.enable_compile()


@_replacing("mx.argmax")
def mlx_argmax_first_block(run: _Run, x: Any, *args: Any, **kwargs: Any) -> Any:
    return run(x[..., :_TILE], *args, **kwargs)


@_replacing("mx.fast.rope")
def mlx_missing_kernel(run: _Run, x: Any, *args: Any, **kwargs: Any) -> Any:
    if x.shape[-2] == 1:
        print("planted fault: unable to load a kernel", file=sys.stderr)
        os.abort()
    return run(x, *args, **kwargs)
