"""Measures the comparison of ports with their originals.

    python benchmarks/ports.py PART...

correct   seeded Llama, Qwen, Gemma and mixture-of-experts models, as GGUF files and in MLX
real      the same for SmolLM2-135M-Instruct, which it downloads
mistakes  each mistake in a conversion, in a Q4_K_M file
smallest  the smallest error that is caught at each quantisation
memory    the peak memory of `compare`, for originals with 4 and 16 blocks
"""

import argparse
import contextlib
import functools
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SUPPORT = Path(__file__).parents[1] / "tests/support"
sys.path.insert(0, str(SUPPORT))

import conversions  # noqa: E402
from ggml_builds import BUILD  # noqa: E402
from huggingface_hub import snapshot_download  # noqa: E402

from harness.backends import Candidate, EnginePool, Host  # noqa: E402
from harness.checks import CheckContext, kind_of  # noqa: E402
from harness.core import Sampling  # noqa: E402
from harness.workloads import MlxSource, load_model  # noqa: E402

GGUF_TYPES, MLX_DTYPES, MLX_BITS = ("F16", "Q8_0", "Q4_K_M"), ("fp32", "fp16", "bf16"), (8, 4)
GAINS = [digit * 10.0**power for power in range(-7, 0) for digit in (1, 2, 5)]


class Measurements:
    def __init__(self, folder, pool):
        self.folder, self.run = folder, functools.partial(conversions.run_port, pool=pool)

    def original(self, kind):
        place = self.folder / kind
        return place if place.exists() else conversions.original(place, kind)

    def in_gguf(self, original, kind, mistake=None, checks=""):
        path = Path(tempfile.mkdtemp(dir=self.folder), "model.gguf")
        run = self.run(
            conversions.to_gguf(original, path, mistake, kind, BUILD),
            original,
            checks=checks,
            llama_cpp=str(BUILD),
        )
        path.unlink()
        return run

    def converted(self, original, bits):
        return conversions.to_mlx(original, Path(tempfile.mkdtemp(dir=self.folder), "mlx"), bits)

    def every_port(self, name, original):
        runs = {f"GGUF {x}": lambda x=x: self.in_gguf(original, x, checks="layers") for x in GGUF_TYPES}
        runs |= {
            f"MLX {x}": lambda x=x: self.run(original, original, dtype=(x,), engine="mlx") for x in MLX_DTYPES
        }
        runs |= {
            f"MLX {x} bits": lambda x=x: self.run(self.converted(original, x), original, engine="mlx")
            for x in MLX_BITS
        }
        for port, check in runs.items():
            start, run = time.monotonic(), check()
            own_error = run.layers and run.layers.own_error
            cost = f"{run.quantisation.error_share:.1%}" if run.quantisation else "-"
            verdict = "partly checked" if run.partly_checked else run.verdict
            print(
                f"{name}, {port}: {verdict}, own error {own_error}, cost {cost}, "
                f"{time.monotonic() - start:.0f} s"
            )
            for finding in run.findings:
                print(f"    {finding.severity}: {finding.message}")

    def correct(self):
        for kind in conversions.KINDS:
            self.every_port(kind, self.original(kind))

    def real(self):
        wanted = ["*.json", "*.txt", "model.safetensors"]
        self.every_port(
            "SmolLM2", snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=wanted)
        )

    def mistakes(self):
        named = 0
        for name, (kind, mistake, layer, module) in conversions.MISTAKES.items():
            errors = self.in_gguf(self.original(kind), "Q4_K_M", mistake).errors
            is_named = bool(errors) and errors[0].layer == layer and errors[0].site.endswith(module)
            named += is_named
            print(f"{name}: {errors[0].site if errors else 'MISSED'}{'' if is_named else ', NOT THE PLACE'}")
        print(f"{named} of {len(conversions.MISTAKES)} were named at the first place that has them.")

    def smallest(self):
        original, weight = self.original("llama"), "model.layers.1.mlp.up_proj.weight"

        def scaled(kind, gain):
            return self.in_gguf(
                original, kind, conversions.changing("blk.1.ffn_up.weight", lambda x: x * (1 + gain))
            )

        def other_base(kind, gain):
            return self.in_gguf(original, kind, conversions.setting(rope__freq_base=5e5 * (1 + gain)))

        def scaled_in_mlx(bits, gain):
            def change(tensors):
                tensors.update({name: x.float() for name, x in tensors.items()})
                tensors[weight] *= 1 + gain

            changed = conversions.with_changed_weights(
                original, Path(tempfile.mkdtemp(dir=self.folder), "x"), change
            )
            return self.run(self.converted(changed, bits), original, checks="", engine="mlx")

        for kind in GGUF_TYPES:
            print(f"GGUF {kind}, one weight scaled: {_smallest(functools.partial(scaled, kind))}")
            print(f"GGUF {kind}, the rotary base: {_smallest(functools.partial(other_base, kind))}")
        for bits in MLX_BITS:
            print(f"MLX {bits} bits, one weight scaled: {_smallest(functools.partial(scaled_in_mlx, bits))}")
        ports = [(dtype, original, dtype) for dtype in MLX_DTYPES]
        ports += [(f"{bits} bits", self.converted(original, bits), "bf16") for bits in MLX_BITS]
        for name, folder, dtype in ports:
            print(
                f"MLX {name}, one module's result: {_smallest(functools.partial(_with_gain, folder, dtype))}"
            )

    def memory(self):
        for layers in (4, 16):
            sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32}
            model = conversions.original(
                self.folder / f"wide-{layers}", "llama", num_hidden_layers=layers, **sizes
            )
            trace, command = self.folder / f"wide-{layers}.npz", [sys.executable, "-m", "crosscheck"]
            subprocess.run([*command, "trace", trace, "--model", model], check=True, capture_output=True)
            # A child's peak starts at its parent's size, so a small process starts the one that is measured.
            measure = (
                "import resource, subprocess, sys; subprocess.run(sys.argv[1:], "
                "check=True, capture_output=True); "
                "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
            )
            compare = [*command, "compare", trace, "--model", model, "--out", self.folder / f"out-{layers}"]
            start, peak = (
                time.monotonic(),
                int(subprocess.check_output([sys.executable, "-c", measure, *compare])),
            )
            size = (model / "model.safetensors").stat().st_size
            print(
                f"{layers} blocks, {size / 1e9:.2f} GB: peak {peak / 1e6:.2f} GB, "
                f"{time.monotonic() - start:.0f} s"
            )


def _with_gain(folder, dtype, gain):
    """The layer check in this process, with one module of the second block slightly wrong."""
    import mlx.core as mx

    source, host = MlxSource(str(folder)), Host("mlx")
    host.start(Candidate("cpu", dtype, engine="mlx"))
    arithmetic, model = host.load(source, 0), load_model(source, 0)
    module = host.engine.model.layers[1].mlp.up_proj
    right = type(module)

    def wrong(self, x):
        return (right.__call__(self, x).astype(mx.float32) * (1 + gain)).astype(x.dtype)

    module.__class__ = type(right.__name__, (right,), {"__call__": wrong})
    context = CheckContext(host, model, arithmetic, tuple(range(20)), 2, 0, Sampling(), None, lambda *_: None)
    return kind_of(model).check_layers(context)


def _smallest(check):
    """Searches `GAINS` by halves."""
    low, high = 0, len(GAINS)
    while low < high:
        middle = (low + high) // 2
        is_caught = any(finding.severity == "error" for finding in check(GAINS[middle]).findings)
        low, high = (low, middle) if is_caught else (middle + 1, high)
    return f"{100 * GAINS[low]:.2g}%" if low < len(GAINS) else "none"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=("correct", "real", "mistakes", "smallest", "memory"))
    parts = parser.parse_args().parts
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(EnginePool(900, reuse=True)) as pool:
        for part in parts:
            getattr(Measurements(Path(folder), pool), part)()


if __name__ == "__main__":
    main()
