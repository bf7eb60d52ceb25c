"""How much memory do large models take, and do time and memory grow as expected on long runs?

python benchmarks/scale.py file            # writes 15 GB in the temporary folder
python benchmarks/scale.py whole MODEL...
python benchmarks/scale.py long MODEL      # all checks, with nearly every token generated
python benchmarks/scale.py prompt MODEL    # the layer check, with seven eighths in the prompt
"""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from measuring import COMMAND, measure

import reference
from harness import load_results

FP16_ON_CPU = ["--device", "cpu", "--dtype", "fp16"]


def save_bf16(source: str, path: Path) -> None:
    """A tile at a time, which the safetensors library cannot do."""
    tensors, header, offset = reference.load(source).tensors, {}, 0
    for name, tensor in tensors.items():
        header[name] = {
            "dtype": "BF16",
            "shape": tensor.shape,
            "data_offsets": [offset, offset + 2 * tensor.size],
        }
        offset += 2 * tensor.size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors.values():
            for tile in tensor.tiles():
                file.write((tile.view(np.uint32) >> 16).astype(np.uint16))


def file(folder: Path) -> None:
    save_bf16("rwkv4-7b", path := folder / "model.safetensors")
    script = "import sys, reference; reference.forward(reference.load(sys.argv[1]), range(32))"
    done = measure([sys.executable, "-c", script, path], memory=True)
    print(f"rwkv4-7b in bf16, 32 tokens: {done.anonymous_bytes / 1e9:.2f} GB, {done.seconds:.0f} s")


def whole(folder: Path, *models: str) -> None:
    for model in models:
        done = measure([*COMMAND, "run", "--model", model, *FP16_ON_CPU, "--out", folder], memory=True)
        (run,) = load_results(folder).runs
        weight_bytes = 2 * run.model.parameters
        print(
            f"{model}: {run.verdict}, {len(run.findings)} findings, own error {run.layers.own_error}, "
            f"{done.seconds:.0f} s, {done.anonymous_bytes / 1e9:.2f} GB, "
            f"of which the weights are {weight_bytes / 1e9:.2f} GB",
            flush=True,
        )


def long(folder: Path, model: str, mostly_prompt: bool = False) -> None:
    for tokens in (1024, 10240):
        prompt = tokens * 7 // 8 if mostly_prompt else tokens // 64
        sizes = ["--prompt-tokens", prompt, "--tokens", tokens - prompt]
        if mostly_prompt:
            sizes += ["--checks", "layers"]
        done = measure(
            [*COMMAND, "run", "--model", model, *FP16_ON_CPU, *sizes, "--out", folder], memory=True
        )
        (run,) = load_results(folder).runs
        print(
            f"{model}, {tokens:,} tokens: {run.verdict}, {len(run.findings)} findings, own error "
            f"{run.layers.own_error}, {run.seconds:.1f} s, {done.anonymous_bytes / 1e9:.2f} GB",
            flush=True,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        parts = {"file": file, "whole": whole, "long": long, "prompt": partial(long, mostly_prompt=True)}
        parts[sys.argv[1]](Path(temporary), *sys.argv[2:])
