"""What does checking cost? Each ratio compares medians, and the two sides take turns.

python benchmarks/check_speed.py [reference] [layers] [default]
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from measuring import COMMAND, measure, save_pth

import reference

ROUNDS = 5

PLAIN_SCRIPT = """
import sys
from rwkv.model import RWKV
model = RWKV(sys.argv[1], "cpu fp32")
logits, state = model.forward(list(range(100, 164)), None)
for _ in range(64):
    logits, state = model.forward([int(logits.argmax())], state)
"""


def medians(*jobs: Callable[[], object]) -> list[float]:
    seconds: list[list[float]] = [[] for _ in jobs]
    for _ in range(ROUNDS):
        for job, times in zip(jobs, seconds, strict=True):
            time.sleep(0.25)  # Lets idle BLAS threads stop spinning.
            start = time.perf_counter()
            job()
            times.append(time.perf_counter() - start)
    return [statistics.median(times) for times in seconds]


def reference_rate() -> None:
    square = np.random.default_rng(0).random((2048, 2048))
    for name in ("rwkv4-169m", "rwkv7-0.1b"):
        model = reference.load(name)
        weights = sum(tensor.size for key, tensor in model.tensors.items() if key != "emb.weight")
        seconds, blas = medians(
            lambda model=model: reference.forward(model, range(256)), lambda: square @ square
        )
        rate, peak = 2 * 256 * weights / seconds / 1e9, 2 * 2048**3 / blas / 1e9
        print(f"{name}: 256 tokens in {seconds:.2f} s, {rate / peak:.0%} of NumPy's {peak:.1f} GFLOP/s")


def layer_check() -> None:
    with tempfile.TemporaryDirectory() as folder:
        save_pth("rwkv4-169m", path := Path(folder, "model.pth"))
        options = "--checks layers --device cpu --dtype fp32 --prompt-tokens 64 --tokens 64"
        checked, plain = medians(
            lambda: measure([*COMMAND, "run", "--model", path, *options.split(), "--out", folder]),
            lambda: measure([sys.executable, "-c", PLAIN_SCRIPT, path]),
        )
    print(f"Layer check: {checked:.1f} s, {checked / plain:.2f} × the plain script's {plain:.1f} s")


def default_run() -> None:
    with tempfile.TemporaryDirectory() as folder:
        helping, running = medians(
            lambda: measure([*COMMAND, "--help"]),
            lambda: measure([*COMMAND, "run", "--device", "cpu,opencl", "--out", folder]),
        )
    print(f"--help: {helping:.2f} s. Default run: {running:.1f} s")


if __name__ == "__main__":
    parts = {"reference": reference_rate, "layers": layer_check, "default": default_run}
    for part in sys.argv[1:] or parts:
        parts[part]()
