"""The options of a run, defined once for the command line, the suites and the nightly's TOML file."""

import typing
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from harness.core.imports import input_error
from harness.core.results import Sampling

DEFAULT_MODELS = ("rwkv7-text", "rwkv4-wide")
"""The newest architecture, and a real width and vocabulary, which many backend bugs need."""
DEFAULT_DTYPES = ("fp32", "fp16")
MODES = ("eager", "jit", "compile")
SIMULATED_DEVICES = ("mps", "cuda")
MOST_TOKENS = 1_000_000
DEFAULT_REPRO_SECONDS = 20.0
_RANGES = {
    "tokens": (1, MOST_TOKENS),
    "prompt_tokens": (1, MOST_TOKENS),
    "seed": (0, 2**63 - 1),
    "temperature": (0.001, 1000),
    "top_k": (0, 2**31 - 1),
    "top_p": (0.001, 1),
    "repetition_penalty": (0.01, 100),
    "timeout": (0.001, 1_000_000),
    "repro_seconds": (0, 86_400),
    "jobs": (1, 256),
}


def _option(default: Any, metavar: str, text: str) -> Any:
    return field(default=default, metadata={"metavar": metavar, "help": text})


def _switch(text: str) -> Any:
    return field(default=False, metadata={"help": text})


@dataclass(frozen=True)
class RunOptions:
    """As the user typed them. Each field is the flag of the same name, and a tuple's flag can be repeated."""

    model: tuple[str, ...] = _option(
        (),
        "NAME_OR_PATH",
        f"RWKV, or a causal language model: a preset, checkpoint, GGUF file, folder or hub id "
        f"(default: {' and '.join(DEFAULT_MODELS)})",
    )
    device: tuple[str, ...] = _option(
        (),
        "D",
        "cpu, cuda[:N], mps, opencl[:N], sim or another torch device; for llama.cpp also vulkan[:N] and "
        "metal; for MLX gpu or cpu (default: all present)",
    )
    simulate_as: str | None = _option(
        None, "D", "mps or cuda: give the simulated device, sim, that device's ops, flags and errors"
    )
    dtype: tuple[str, ...] = _option(
        (), "T", "fp32, fp16 or bf16; for llama.cpp also q8_0 and q4_0 (default: fp32 and fp16)"
    )
    mode: str | None = _option(
        None, "M", "eager, jit or compile (default: eager, or jit for the rwkv package)"
    )
    engine: str | None = _option(
        None,
        "E",
        "torch, opencl, rwkv, transformers, llama.cpp, mlx or module:Class (default: by device and model)",
    )
    strategy: tuple[str, ...] = _option((), "S", "for the rwkv package, as in 'cuda fp16 *10 -> cpu fp32'")
    prompt: str | None = _option(None, "TEXT", "the text to start from")
    prompt_file: str | None = _option(None, "F", "a text file that holds the prompt")
    prompt_tokens: int | None = _option(
        None, "N", f"start from N seeded random tokens, at most {MOST_TOKENS:,}"
    )
    tokenizer: str | None = _option(
        None, "NAME_OR_PATH", "bytes, world, 20b, a tokenizer's file or its folder"
    )
    tokens: int = _option(24, "N", f"tokens to generate, at most {MOST_TOKENS:,}")
    seed: int = _option(0, "N", "seeds presets, random prompts and sampling")
    temperature: float = _option(Sampling.temperature, "X", "for sampling")
    top_k: int = _option(Sampling.top_k, "N", "for sampling; 0 turns it off")
    top_p: float = _option(Sampling.top_p, "X", "for sampling; 1 turns it off")
    repetition_penalty: float = _option(Sampling.repetition_penalty, "X", "for sampling; 1 turns it off")
    checks: str | None = _option(
        None, "LIST", "any of layers,tokens,speed,ops (default: all in the suites; in run, all but ops)"
    )
    probes: str = _option(
        "quick",
        "DEPTH",
        "quick; deep for 12 times as many cases; all for every op that PyTorch tests; huge for a few ops on "
        "over 2^31 elements",
    )
    known_bugs: tuple[str, ...] = _option((), "F", "a JSON file of more known upstream bugs")
    strict: bool = _switch("make a known upstream bug an error")
    allow_tf32: bool = _switch("let fp32 matmuls use TF32")
    allow_reduced_sums: bool = _switch("let CUDA add a 16-bit matmul's partial sums in 16 bits")
    opencl_kernels: str = _option("auto", "SHAPE", "cpu, gpu, or auto to go by the device's type")
    opencl_half: str = _option("auto", "HOW", "storage, native, or auto for native where the device has it")
    opencl_fast_math: bool = _switch("build the kernels with -cl-fast-relaxed-math")
    fault: str | None = _option(
        None, "NAME", "plant one of `crosscheck faults`, to see what a failure looks like"
    )
    timeout: float = _option(300.0, "SECONDS", "the longest wait for one call on the device")
    repro_seconds: float = _option(
        DEFAULT_REPRO_SECONDS, "N", "the time to spend shrinking a repro; 0 makes none"
    )
    machine: str | None = _option(
        None, "NAME", "what reports call this machine (default: $CROSSCHECK_MACHINE, or else its processor)"
    )
    trust_remote_code: bool = _switch("run the Python code that came with a model, if it needs any")
    op: tuple[str, ...] = _option((), "NAME", "probe only this op, such as nn.functional.mse_loss")
    shard: str | None = _option(None, "I/N", "probe only part I of N, as in 1/4")
    jobs: int | None = _option(None, "N", "workers for --probes all (default: one for each core, up to 8)")
    llama_cpp: str | None = _option(
        None,
        "DIR",
        "the build of llama.cpp: its prefix, or the folder of libllama (default: beside llama-cli)",
    )
    full: bool = _switch("repeat every token in the untraced runs, and time more calls, as the nightly does")
    original: str | None = _option(
        None, "NAME_OR_PATH", "the model that a GGUF file or an MLX conversion was made from, to compare with"
    )
    cache_type_k: str | None = _option(None, "T", "the type of llama.cpp's key cache, such as q8_0")
    cache_type_v: str | None = _option(None, "T", "the type of llama.cpp's value cache")
    flash_attn: str | None = _option(None, "HOW", "on, off or auto, for llama.cpp's flash attention")

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.temperature, self.top_k, self.top_p, self.repetition_penalty)

    def in_range(self) -> "RunOptions":
        """Raises `InputError` otherwise. Call it once all overrides have been applied."""
        for name, (low, high) in _RANGES.items():
            check_range(flag_of(name), getattr(self, name), low, high)
        if self.machine is not None and not self.machine.strip():
            raise input_error("--machine is empty. Give it a name, or leave it out.")
        if self.simulate_as not in (None, *SIMULATED_DEVICES):
            raise input_error(
                f"--simulate-as is {self.simulate_as!r}. Give {' or '.join(SIMULATED_DEVICES)}."
            )
        return self


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def check_range(flag: str, value: float | None, low: float, high: float) -> None:
    if value is not None and not low <= value <= high:
        raise input_error(f"{flag} is {value}. Give a number from {low:,} to {high:,}.")


def run_arguments() -> Iterator[tuple[str, dict[str, Any]]]:
    """Each option's name, and its settings for argparse or pytest. One that is not typed parses as None."""
    for option in fields(RunOptions):
        settings, kind = {**option.metadata, "default": None}, (*typing.get_args(option.type), option.type)[0]
        if kind is bool:
            settings["action"] = "store_true"
        elif option.default == ():
            settings |= {"action": "append", "help": f"{settings['help']}; repeatable"}
        else:
            default = "" if option.default is None else f" (default: {option.default})"
            settings |= {"type": kind, "help": f"{settings['help']}{default}"}
        yield option.name, settings


def given_options(parsed: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `RunOptions` that were typed, out of what a parser gave."""
    typed = {name: value for name, _ in run_arguments() if (value := parsed.get(name)) is not None}
    return {name: tuple(value) if isinstance(value, list) else value for name, value in typed.items()}
