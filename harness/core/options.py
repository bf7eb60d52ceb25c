"""The options that the command line and the suites share. It imports little, so `--help` is quick."""

from typing import Any

from harness.core.results import Sampling

DEFAULT_MODELS = ("rwkv7-text", "rwkv4-wide")
"""The newest architecture, and a real width and vocabulary, which many backend bugs need."""
DEFAULT_DTYPES = ("fp32", "fp16")
DEFAULT_TOKENS = 24
DEFAULT_TIMEOUT = 300.0
MODES = ("eager", "jit", "compile")
MOST_TOKENS = 1_000_000
DEFAULT_REPRO_SECONDS = 20.0
MOST_REPRO_SECONDS = 86_400


def _option(metavar: str, text: str, **more: Any) -> dict[str, Any]:
    default = f" (default: {more['default']})" if "default" in more else ""
    return {"metavar": metavar, "help": text + default, **more}


OPTIONS: dict[str, dict[str, Any]] = {
    "--model": _option(
        "NAME_OR_PATH",
        f"a preset, a checkpoint, a model's folder or a hub id; repeatable "
        f"(default: {' and '.join(DEFAULT_MODELS)})",
        action="append",
    ),
    "--device": _option(
        "D",
        "cpu, cuda[:N], mps, opencl[:N], sim or another torch device; repeatable (default: all present)",
        action="append",
    ),
    "--dtype": _option("T", "fp32, fp16 or bf16; repeatable (default: fp32 and fp16)", action="append"),
    "--mode": _option("M", "eager, jit or compile (default: eager; for the rwkv package, what it would do)"),
    "--engine": _option(
        "E", "torch, opencl, rwkv, transformers or module:Class (default: the one that each device implies)"
    ),
    "--strategy": _option(
        "S", "for the rwkv package, as in 'cuda fp16 *10 -> cpu fp32'; repeatable", action="append"
    ),
    "--prompt": _option("TEXT", "the text to start from"),
    "--prompt-file": _option("F", "a text file that holds the prompt"),
    "--prompt-tokens": _option("N", f"start from N seeded random tokens, at most {MOST_TOKENS:,}", type=int),
    "--tokenizer": _option("NAME_OR_PATH", "bytes, world, 20b, a tokenizer's file or its folder"),
    "--tokens": _option(
        "N", f"tokens to generate, at most {MOST_TOKENS:,}", type=int, default=DEFAULT_TOKENS
    ),
    "--seed": _option("N", "seeds presets, random prompts and sampling", type=int, default=0),
    "--temperature": _option("X", "of the sampled generation", type=float, default=Sampling.temperature),
    "--top-k": _option("N", "0 turns it off", type=int, default=Sampling.top_k),
    "--top-p": _option("X", "1 turns it off", type=float, default=Sampling.top_p),
    "--repetition-penalty": _option("X", "1 turns it off", type=float, default=Sampling.repetition_penalty),
    "--checks": _option(
        "LIST", "of layers, tokens, speed and ops (default: all in the suites; in run, all but ops)"
    ),
    "--probes": _option(
        "DEPTH", "quick, or deep for 12 times as many cases of each op probe", default="quick"
    ),
    "--known-bugs": _option("F", "a JSON file of more known upstream bugs; repeatable", action="append"),
    "--strict": {"action": "store_true", "help": "make a known upstream bug an error"},
    "--allow-tf32": {"action": "store_true", "help": "let fp32 products use TF32"},
    "--allow-reduced-sums": {"action": "store_true", "help": "let CUDA sum 16-bit products in 16 bits"},
    "--opencl-kernels": _option("SHAPE", "cpu, gpu, or auto to go by the device's type", default="auto"),
    "--opencl-half": _option(
        "HOW", "storage, native, or auto for native where it is offered", default="auto"
    ),
    "--opencl-fast-math": {"action": "store_true", "help": "build the kernels with -cl-fast-relaxed-math"},
    "--fault": _option("NAME", "plant one of `crosscheck faults`, to see what a failure looks like"),
    "--timeout": _option(
        "SECONDS", "the longest wait for one call on the device", type=float, default=DEFAULT_TIMEOUT
    ),
}

SELFTEST_OPTIONS: dict[str, dict[str, Any]] = {
    "--device": _option("D", "the torch device to plant faults on, and to run as it is", default="cpu"),
    "--faults": _option("LIST", "all, none, or a comma-separated choice", default="all"),
    "--honest-runs": _option("N", "each takes the next seed, and the next variant", type=int, default=50),
    "--no-probes": {"action": "store_true", "help": "leave the op probes out of the honest runs"},
    "--model": _option(
        "NAME_OR_PATH", "a model for a quarter of the honest runs; repeatable", action="append"
    ),
    "--seed": _option("N", "of the faults' runs, and of the first honest run", type=int, default=0),
}

_ONE_MODEL = {
    "--model": _option("NAME_OR_PATH", "the checkpoint or preset", required=True),
    "--seed": _option("N", "seeds presets and random prompts", type=int, default=0),
    "--group-norm-eps": _option("X", "of RWKV-5 to 7 (default: the model's own, usually 64e-5)", type=float),
}

COMPARE_OPTIONS: dict[str, dict[str, Any]] = _ONE_MODEL | {
    "--dtype": _option("T", "what the port computes in (default: what the trace says, or else fp32)"),
    "--allow-tf32": OPTIONS["--allow-tf32"],
}

TRACE_OPTIONS: dict[str, dict[str, Any]] = _ONE_MODEL | {
    flag: OPTIONS[flag] for flag in ("--prompt", "--prompt-file", "--prompt-tokens", "--tokenizer")
}

REPRO_OPTION = _option(
    "N", "the time to spend shrinking a repro; 0 makes none", type=float, default=DEFAULT_REPRO_SECONDS
)
SIMULATE_OPTION: dict[str, Any] = {"action": "store_true", "help": "give torch the simulated device, sim"}
