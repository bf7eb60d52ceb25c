"""Measures RWKV-7 in mlx-lm, on MLX's CPU build.

python benchmarks/rwkv_in_mlx.py formats [MODEL]        # the verdict in each dtype, and with 8 and 4 bits
python benchmarks/rwkv_in_mlx.py context TEXT [MODEL]   # what a 16-bit state costs, for a byte-level model
python benchmarks/rwkv_in_mlx.py gains [MODEL]          # the smallest gain caught in a product or the decay
"""

import contextlib
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))

from helpers import make_context
from mlx.core import float32
from mlx_rwkv import converted, like_metal, spoiled, spoiled_recurrence

import reference
from harness.checks import CHECKS
from harness.checks.layers.departures import NarrowRecurrence, cost_of
from harness.core import FORMATS
from harness.numerics import shares

FORMS = [("fp32", 0), ("fp16", 0), ("bf16", 0), ("fp16", 8), ("fp16", 4), ("bf16", 8), ("bf16", 4)]
GAINS = [step * 10.0**power for power in range(-6, 0) for step in (1, 2, 5)]
PROMPT = list(b"The rain had stopped, and")


def forms(name: str) -> Iterator[tuple[str, reference.Model, str]]:
    model = reference.load(name)
    for dtype, bits in FORMS:
        with tempfile.TemporaryDirectory() as folder:
            with contextlib.redirect_stdout(None):
                form = converted(Path(folder), model, dtype, bits) if bits else model
            yield f"{dtype}, {bits} bits" if bits else dtype, form, dtype


def formats(name: str = "rwkv7-text") -> None:
    for label, model, dtype in forms(name):
        for kernels in (contextlib.nullcontext, like_metal):
            with kernels():
                result = CHECKS["layers"](make_context(model, dtype, prompt=PROMPT, tokens=24, engine="mlx"))
            layers, how = result.layers, "like Metal" if kernels is like_metal else "cpu"
            figures = f"own error {layers.own_error}, drift {max(layers.logit_drift)}"
            print(f"{label}, {how}: {result.status}, {figures}", *(x.message for x in result.findings))


def context(text: str, name: str = "rwkv7-text") -> None:
    model, tokens = reference.load(name), list(b" ".join(Path(text).read_bytes().split())[:2048])
    exact = reference.forward(model, tokens)[0]
    for dtype in ("fp16", "bf16"):
        drift = shares(
            make_context(model, dtype, engine="mlx").engine.forward("", tokens, False).logits, exact
        )
        cost = cost_of(NarrowRecurrence(model, FORMATS[dtype]), model, tokens)
        for end in (128, 512, 2048):
            whole, part = (np.median(x[end // 2 : end]) for x in (drift, cost))
            print(f"{dtype}, tokens {end // 2} to {end}: MLX {whole:.2%}, state and decay alone {part:.2%}")


def gains(name: str = "rwkv7-text") -> None:
    def caught(model: reference.Model, dtype: str, place: str, gain: float) -> bool:
        checked = make_context(model, dtype, prompt=PROMPT, tokens=8, engine="mlx")
        product = spoiled(checked.engine.model.layers[-1].ffn.value, lambda y: y.astype(float32) * (1 + gain))
        decay = spoiled_recurrence(
            lambda w, k, state: ((w.astype(float32) * (1 - gain)).astype(w.dtype), k, state)
        )
        with product if place == "product" else decay:
            return CHECKS["layers"](checked).status == "fail"

    for label, model, dtype in forms(name):
        for place in ("product",) if "bits" in label else ("product", "decay"):
            tried = (gain for gain in GAINS if gain > FORMATS[dtype].roundoff)
            print(
                label,
                place,
                next((gain for gain in tried if caught(model, dtype, place, gain)), None),
                flush=True,
            )


if __name__ == "__main__":
    {"formats": formats, "context": context, "gains": gains}[sys.argv[1]](*sys.argv[2:])
