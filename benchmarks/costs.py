"""What does checking cost? Run it with nothing else running.

    python benchmarks/costs.py PART...

models     the default `run` on three language models, beside a script that only loads and generates
watch      `watch` on generating and on training, beside the same calls unwatched
growth     the default `run` on seeded Llamas of 1.2B and 6.7B in bf16. It writes 16 GB
commands   every command, on a small and a large input
functions  every public function, likewise

The plain and the checked side take turns, and a ratio compares their medians. `--rounds` sets how often.
"""

import argparse
import collections
import contextlib
import copy
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from measuring import COMMAND, measure

ROOT = Path(__file__).parents[1]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMAS = {
    "1.2B": {"sizes": (2048, 8192, 16, 32, 8, 128256), "tied": True},
    "6.7B": {"sizes": (4096, 11008, 32, 32, 32, 32000), "tied": False},
}
"""The shapes of Llama 3.2 1B and Llama 2 7B."""
TORCH_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
GENERATE = """
import sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=getattr(torch, sys.argv[2]))
inputs = AutoTokenizer.from_pretrained(sys.argv[1])("The rain had stopped, and", return_tensors="pt")
model.generate(**inputs, min_new_tokens=24, max_new_tokens=24, do_sample=False)
"""
TRAIN = """
import sys, torch
width, steps = map(int, sys.argv[1:])
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Conv2d(3, width, 3), torch.nn.BatchNorm2d(width), torch.nn.ReLU(),
    torch.nn.Conv2d(width, width, 3, 2), torch.nn.ReLU(), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
for _ in range(steps):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(torch.randn(8, 3, 32, 32)), torch.randint(width, (8,))).backward()
    optimizer.step()
"""


def seeded_llama(name, folder):
    """In bf16, as such models are published. It is written a block at a time, with SmolLM2's tokenizer."""
    import torch
    import transformers
    from safetensors.torch import save_file

    keys = (
        "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
    )
    settings = dict(zip(keys.split(), LLAMAS[name]["sizes"], strict=True))
    config = transformers.LlamaConfig(**settings, tie_word_embeddings=LLAMAS[name]["tied"], dtype="bfloat16")
    config.save_pretrained(folder := folder / f"llama-{name}")
    transformers.AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    with torch.device("meta"):
        shapes = {key: x.shape for key, x in transformers.LlamaForCausalLM(config).named_parameters()}
    files = {key: f"{'-'.join(key.split('.')[:3])}.safetensors" for key in shapes}
    torch.manual_seed(0)
    for file in dict.fromkeys(files.values()):
        own = {key: shape for key, shape in shapes.items() if files[key] == file}
        weights = {key: torch.randn(x) / 50 if len(x) > 1 else torch.ones(x) for key, x in own.items()}
        save_file({key: x.bfloat16() for key, x in weights.items()}, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    os.sync()
    return folder


def run_and_print_engine_time(arguments):
    """The engine's own calls load, run, sample and time the model. Tracing counts as a plain run does."""
    from crosscheck._cli import main
    from harness.process.worker import Worker

    seconds, call = collections.Counter(), Worker.call

    def timed(worker, function, *args, **named):
        start = time.perf_counter()
        try:
            return call(worker, function, *args, **named)
        finally:
            calls = 2 if (function.__name__, *args[:1]) == ("forward", "untraced") else 1
            seconds[function.__name__] += calls * (time.perf_counter() - start)

    Worker.call = timed
    status = main(arguments)
    print(sum(seconds[name] for name in ("load", "forward", "choose", "time", "ceilings")))
    return status


def compare_with_generating(model, dtype, folder, rounds):
    plain = [sys.executable, "-c", GENERATE, model, TORCH_DTYPES[dtype]]
    options = [f"--model={model}", f"--dtype={dtype}", "--device=cpu", f"--out={folder / 'out'}"]
    checked = [sys.executable, __file__, "run", *options]
    sides = list(
        zip(*([measure(x, memory=True) for x in (plain, checked)] for _ in range(rounds)), strict=True)
    )
    before, after = (statistics.median(x.seconds for x in side) for side in sides)
    least, most = (max(x.anonymous_bytes for x in side) / 1e9 for side in sides)
    outside = statistics.median(x.seconds - float(x.output.split()[-1]) for x in sides[1])
    print(
        f"{Path(model).name} in {dtype}: {after:.1f} s, {after / before:.1f} × the plain {before:.1f} s;",
        f"{outside:.1f} s outside the engine; {most - least:.2f} GB beyond the plain {least:.2f} GB",
        flush=True,
    )


def models(folder, rounds):
    for model, dtype in (
        (SMOL, "fp16"),
        ("openai-community/gpt2", "fp32"),
        (seeded_llama("1.2B", folder), "fp16"),
    ):
        compare_with_generating(model, dtype, folder, rounds)


def growth(folder, rounds):
    for name in LLAMAS:
        compare_with_generating(seeded_llama(name, folder), "bf16", folder, rounds)


def watch(folder, rounds):
    import watch_speed

    watch_speed.compare("watch, SmolLM2 generating", watch_speed.warm(watch_speed.generating()), rounds)
    watch_speed.compare("watch, two training steps", watch_speed.warm(watch_speed.training(2)), rounds)
    watch_speed.compare("watch, a step of GPT-2", watch_speed.warm(watch_speed.fine_tuning()), rounds)


def show(title, checked, plain, rounds):
    """Each side is a function. `plain` may be None."""

    def seconds_of(work):
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    sides = zip(*([seconds_of(x) for x in (checked, plain) if x] for _ in range(rounds)), strict=True)
    after, *before = map(statistics.median, sides)
    ratio = f", {after / before[0]:,.1f} × the plain {before[0]:.3g} s" if before else ""
    print(f"{title}: {after:.3g} s{ratio}", flush=True)


def commands(folder, rounds):
    from huggingface_hub import snapshot_download

    sys.path.insert(0, str(ROOT / "tests/support"))
    import conversions
    from ggml_builds import BUILD

    def timed(line, plain=None):
        title = line.replace(str(BUILD), "BUILD").replace(SMOL, "SmolLM2").replace(f"{ROOT}/", "")
        program = (
            [sys.executable, "-m", *line.split()] if line.startswith("pytest") else [*COMMAND, *line.split()]
        )
        show(title, lambda: measure(program), plain and (lambda: measure(plain)), rounds)

    smol = Path(snapshot_download(SMOL, allow_patterns=["*.json", "*.safetensors", "*.txt"]))
    conversions.to_gguf(smol, folder / "smol.gguf", None, "Q4_K_M", BUILD)
    conversions.to_mlx(smol, folder / "smol-mlx", 4)
    (folder / "train.py").write_text(TRAIN)
    os.chdir(folder)
    for line in ("--help", "faults", "devices", "run --device cpu --out small"):
        timed(line)
    timed("run --device cpu --model rwkv7-0.1b --dtype fp32 --out large")
    timed("run --device cpu --checks ops --dtype fp32")
    timed(f"pytest {ROOT}/suites --device cpu -p no:cacheprovider")
    timed("report small large --out merged")
    timed("nightly --history history --device cpu --model rwkv7-tiny")
    for sizes in ("8 2", "128 20"):
        plain = [sys.executable, "train.py", *sizes.split()]
        for command in ("watch", "watch --record --out a", "watch --record --out b", "plant none"):
            timed(f"{command} train.py {sizes}", plain)
        timed("diff a b")
    for model in ("rwkv7-tiny", "rwkv7-0.1b", SMOL):
        timed(f"trace trace.safetensors --model {model}")
        timed(f"compare trace.safetensors --model {model}")
        Path("trace.safetensors").unlink()
    for model in ("rwkv7-tiny", "rwkv7-0.1b"):
        timed(f"export --model {model} --out {model}.safetensors")
    in_llama_cpp = [BUILD / "bin/llama-simple", "-m", "smol.gguf", "-n", "24", "The rain had stopped, and"]
    timed(f"run --device cpu --llama-cpp {BUILD} --model smol.gguf", in_llama_cpp)
    timed(f"run --device cpu --llama-cpp {BUILD} --model smol.gguf --original {SMOL} --checks layers")
    in_mlx = [sys.executable, "-m", "mlx_lm", "generate", "--model", "smol-mlx", "--max-tokens", "24"]
    timed("run --device cpu --engine mlx --model smol-mlx", [*in_mlx, "--ignore-chat-template"])
    timed("selftest --faults stale-buffers --correct-runs 1 --no-probes")
    timed("qualify --device cpu")


def functions(folder, rounds):
    import torch
    import torch.nn.functional as F
    import transformers
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    import crosscheck
    import harness
    import reference
    import reports

    def timed(title, checked, plain=None):
        def quietly():
            with contextlib.redirect_stderr(None):
                result = checked()
            assert getattr(result, "verdict", "pass") == "pass", result

        if plain:
            plain()
        show(title, quietly, plain, rounds)

    def in_block(block, work):
        with block(out=folder / "out") as result:
            work()
        return result

    def bag_gradient(indices):
        weight, ids = (
            torch.randn(indices, 64, requires_grad=True),
            torch.randint(indices, (indices // 45, 45)),
        )
        return lambda: torch.autograd.grad(F.embedding_bag(ids, weight).square().sum(), weight)

    def stacking(count, size):
        parts = list(torch.randn(count, size))
        return lambda: torch.stack(parts)

    def product(rows, terms, columns):
        x, weight = torch.randn(rows, terms), torch.randn(columns, terms)
        return lambda: F.linear(x, weight)

    def attention_gradient(tokens):
        x, grad = torch.randn(3, 1, 8, tokens, 64, requires_grad=True), torch.randn(1, 8, tokens, 64)
        return lambda: torch.autograd.grad(F.scaled_dot_product_attention(*x, is_causal=True), x, grad)

    def fused_step(size):
        weight = torch.randn(size, requires_grad=True)
        weight.grad = torch.randn(size)
        return torch.optim.AdamW([weight], fused=True).step

    in_block(crosscheck.watch, stacking(2, 2))  # It imports what every check needs.
    works = {f"embedding_bag and its gradient, {n:,} indices": bag_gradient(n) for n in (13_500, 135_000)}
    sizes = ((1_000, 100), (10_000, 100), (10, 400_000), (10, 4_000_000))
    works |= {f"stack, {count:,} × {size:,}": stacking(count, size) for count, size in sizes}
    works |= {f"a matmul of {x}": product(*x) for x in ((128, 11_008, 4_096), (4_096, 50_257, 768))}
    works |= {f"causal attention and its gradient, {n:,} tokens": attention_gradient(n) for n in (512, 4_096)}
    works |= {f"fused AdamW, {n:,} weights": fused_step(n) for n in (1_000_000, 30_000_000)}
    for title, work in works.items():
        timed(f"watch(), {title}", lambda work=work: in_block(crosscheck.watch, work), work)

    torch.set_grad_enabled(False)
    small = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 8))
    resnet = transformers.AutoModel.from_pretrained("microsoft/resnet-50")
    smol = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    cases = {
        "a small network": (small, torch.randn(8, 64)),
        "ResNet-50 on one image": (resnet, torch.randn(1, 3, 224, 224)),
        "SmolLM2 on 64 tokens": (smol, torch.randint(1000, (1, 64))),
    }
    for title, (model, x) in cases.items():

        def plain(model=model, x=x):
            return model(x)

        timed(f"assert_correct(), {title}", lambda: in_block(crosscheck.assert_correct, plain), plain)
        timed(
            f"check_model, {title}",
            lambda m=model, x=x: crosscheck.check_model(m, x, out=folder / "m"),
            plain,
        )
        if model is not resnet:
            quantize_(quantised := copy.deepcopy(model), Int8WeightOnlyConfig())
            timed(
                f"check_model(original=), {title}",
                lambda q=quantised, m=model, x=x: crosscheck.check_model(q, x, original=m, out=folder / "q"),
                plain,
            )

    def norm(x):
        return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()

    def kernel(x):
        return F.rms_norm(x, x.shape[-1:], eps=1e-6)

    for shape in ((8, 64), (2048, 4096)):
        x = torch.randn(shape)
        timed(
            f"check_kernel, RMSNorm on {shape}",
            lambda x=x: crosscheck.check_kernel(kernel, norm, x, out=folder / "k"),
        )
    crosscheck.register_reference(torch.nn.RMSNorm, lambda module, x: norm(x) * module.weight)
    for shape in ((8, 64), (2048, 4096)):

        def call(layer=torch.nn.RMSNorm(shape[1], 1e-6), x=torch.randn(shape)):  # noqa: B008
            return layer(x)

        timed(f"a registered reference, RMSNorm on {shape}", lambda: in_block(crosscheck.watch, call), call)
    for name, tokens in (("rwkv7-tiny", 24), ("rwkv7-0.1b", 256)):
        timed(
            f"reference.load and forward, {name} on {tokens} tokens",
            lambda name=name, tokens=tokens: reference.forward(reference.load(name), range(tokens)),
        )
    timed("Result.load, SmolLM2's modules", lambda: crosscheck.Result.load(folder / "m"))
    timed(
        "load_results and dataframe, the same",
        lambda: reports.dataframe(harness.load_results(folder / "m")).shape,
    )


if __name__ == "__main__":
    if sys.argv[1:2] == ["run"]:
        sys.exit(run_and_print_engine_time(sys.argv[1:]))
    parts = {part.__name__: part for part in (models, watch, growth, commands, functions)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--rounds", type=int, default=1)
    parsed = parser.parse_args()
    for name in parsed.parts:
        with tempfile.TemporaryDirectory() as temporary:
            parts[name](Path(temporary), parsed.rounds)
            os.chdir(ROOT)
