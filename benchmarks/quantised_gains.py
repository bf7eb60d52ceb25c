"""Prints the smallest gain that is caught in each quantised product.

python benchmarks/quantised_gains.py [dot-products.npz]
"""

import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import bitsandbytes as bnb
import numpy as np
import torch
from torch import randn

from harness import capture
from harness.faults.base import Intercepting
from harness.ops import HostTensor, OpVerdict, RecordedCall
from harness.ops.calls import check_call

GAINS = [digit * 10.0**power for power in range(-7, 0) for digit in (1, 2, 3, 5)]
CARDS = {"Ada": "cuda 8.9", "H100": "cuda 9.0", "B200": "cuda 10.0"}
ROWS, TERMS, OUTPUTS = 32, 1024, 256
ops = torch.ops.quantized


def smallest(fails: Callable[[float], bool]) -> str:
    if fails(0):
        return "it fails with no gain"
    return next((f"{gain:.0e}" for gain in GAINS if fails(gain)), "none")


def under_watch(op: str, work: Callable[[], Any], gain: float) -> bool:
    def larger(func: Any, *args: Any, **kwargs: Any) -> Any:
        if op == "linear":  # The gain comes before the rounding to 8 bits.
            x, (weight, _) = args[0], ops.linear_unpack(args[1])
            y = x.dequantize() @ weight.dequantize().T * (1 + gain)
            return torch.quantize_per_tensor(y, args[2], args[3], torch.quint8)
        y = func(*args, **kwargs)
        if isinstance(y, torch.Tensor) and y.element_size() == 2:  # As if it came before that rounding.
            noise = (
                (torch.rand(y.shape) - 0.5) * torch.finfo(y.dtype).eps * y.float().abs().log2().floor().exp2()
            )
            return ((y.float() + noise) * (1 + gain)).to(y.dtype)
        return y * (1 + gain)

    seen: list[OpVerdict] = []
    torch.manual_seed(0)
    with Intercepting(larger, op), capture.watching(lambda verdict, _: seen.append(verdict)):
        work()
    return any(verdict.is_backend_error for verdict in seen if verdict.op.endswith(f".{op}"))


def packed() -> Any:
    return ops.linear_prepack(torch.quantize_per_tensor(randn(OUTPUTS, TERMS), 0.1, 0, torch.qint8))


def static() -> None:
    ops.linear(torch.quantize_per_tensor(randn(ROWS, TERMS), 0.06, 64, torch.quint8), packed(), 1.0, 128)


def in_4_bits(dtype: torch.dtype) -> None:
    weight, state = bnb.functional.quantize_4bit(randn(OUTPUTS, TERMS), quant_type="nf4")
    bnb.matmul_4bit(randn(ROWS, TERMS, dtype=dtype), weight, state)


def in_8_bits(dtype: torch.dtype) -> None:
    (x, rows, _), (w, columns, _) = (
        bnb.functional.int8_vectorwise_quant(randn(n, TERMS)) for n in (ROWS, OUTPUTS)
    )
    torch.ops.bitsandbytes.int8_scaled_mm(x, w, rows, columns, None, dtype)


def in_float8(dtype: torch.dtype) -> None:
    x, w = (randn(n, TERMS).to(torch.float8_e4m3fn) for n in (ROWS, OUTPUTS))
    torch._scaled_mm(x, w.T, torch.ones(()), torch.ones(()), out_dtype=dtype)


def on_a_card(recorded: Any, card: str, dtype: str, gain: float) -> bool:
    """The card's results are the diagonal of a matmul. The rest of that is exact."""
    a, b, c, d = (recorded[f"{card}/{dtype}/{part}"][:500].astype(np.float64) for part in "abcd")
    y, one = a @ b.T + c, HostTensor(np.ones(1, np.float32), "fp32")
    np.fill_diagonal(y, d * (1 + gain))
    name = "float8_e4m3fn" if dtype == "E4M3" else "float8_e5m2"
    args = {"self": HostTensor(a, name), "mat2": HostTensor(b.T, name), "scale_a": one, "scale_b": one}
    options = {"bias": HostTensor(c, "fp32"), "use_fast_accum": False}
    return bool(
        check_call(
            RecordedCall("_scaled_mm", args | options, {0: HostTensor(y, "fp32")}, processor=CARDS[card])
        )
    )


def main() -> None:
    warnings.simplefilter("ignore")
    print("linear", smallest(partial(under_watch, "linear", static)))
    dynamic = partial(
        under_watch, "linear_dynamic", lambda: ops.linear_dynamic(randn(ROWS, TERMS), packed(), True)
    )
    print("linear_dynamic", smallest(dynamic))
    for op, work in (("gemm_4bit", in_4_bits), ("int8_scaled_mm", in_8_bits), ("_scaled_mm", in_float8)):
        for dtype in (torch.float32, torch.float16, torch.bfloat16):
            print(op, dtype, smallest(partial(under_watch, op, partial(work, dtype))))
    for recorded in map(np.load, sys.argv[1:]):
        for card in CARDS:
            for name in ("E4M3", "E5M2"):
                print(card, name, smallest(partial(on_a_card, recorded, card, name)))


if __name__ == "__main__":
    main()
