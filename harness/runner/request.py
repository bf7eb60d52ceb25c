"""Turns the options, as typed, into a checked request. Bad input is refused here, before anything runs."""

import functools
import os
import re
from argparse import Namespace
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from harness.backends.base import Candidate
from harness.backends.capacity import refuse_if_hopeless
from harness.backends.registry import ENGINES, ON_TORCH, OURS, engine_for
from harness.backends.rwkv_package.strategies import named_devices
from harness.checks import CHECKS
from harness.checks.ops import GENERATED_CASES, ProbeSettings
from harness.core.dtypes import FORMATS
from harness.core.options import DEFAULT_DTYPES, DEFAULT_MODELS, MODES, MOST_TOKENS
from harness.core.results import Sampling
from harness.faults.catalogue import Fault, Plant, find_fault
from harness.ops.known_bugs import load_known_bugs
from harness.process.pool import Pool
from harness.workloads.prompts import read_prompt
from harness.workloads.workload import Workload, make_workload
from reference.errors import InputError, one_of

OPS = "ops"
"""The check that needs no model."""

_RWKV_4_MODELS = ("rwkv4-tiny", "rwkv4-wide")
"""The default models for an engine that has no other version."""

_DTYPE_SPELLINGS = {
    **dict.fromkeys(("float32", "float", "single", "f32"), "fp32"),
    **dict.fromkeys(("float16", "half", "f16"), "fp16"),
    **dict.fromkeys(("bfloat16", "bfloat"), "bf16"),
}

_RANGES = {
    "tokens": (1, MOST_TOKENS),
    "prompt_tokens": (1, MOST_TOKENS),
    "seed": (0, 2**63 - 1),
    "temperature": (0.001, 1000),
    "top_k": (0, 2**31 - 1),
    "top_p": (0.001, 1),
    "repetition_penalty": (0.01, 100),
    "timeout": (0.001, 1_000_000),
}


@dataclass(frozen=True)
class Request:
    workloads: tuple[Workload, ...]
    devices: dict[str, str]
    """The named devices, each with its engine. Empty for all that are present."""
    engines: tuple[str, ...]
    dtypes: tuple[str, ...]
    settings: Candidate
    """What all candidates share: each has a device, a dtype and an engine of its own."""
    tokens: int
    seed: int
    sampling: Sampling
    checks: tuple[str, ...]
    ops_named: bool
    """Whether the user asked for the op probes, and did not merely get them by default."""
    fault: str | None
    plant: Plant | None
    probing: ProbeSettings
    timeout: float
    repro_seconds: float = 0.0
    strategies: tuple[str, ...] = ()
    """If given, they take the place of devices and dtypes."""

    @property
    def model_checks(self) -> tuple[str, ...]:
        return tuple(name for name in self.checks if name != OPS)

    def probed_dtypes(self, dtype: str) -> tuple[str, ...]:
        """Integers are probed once for each device, along with the first dtype."""
        return (dtype, "int64") if dtype == self.dtypes[0] else (dtype,)


def build_request(options: Namespace, ops_by_default: bool = False, pool: Pool | None = None) -> Request:
    """With a `pool`, its first worker is started before the models are read."""
    for name, (low, high) in _RANGES.items():
        check_range(f"--{name.replace('_', '-')}", getattr(options, name), low, high)
    engine = _engine(options)
    mode = _mode(options.mode, engine)
    dtypes = _unique(dtype_name(word) for word in _words("--dtype", options.dtype or DEFAULT_DTYPES))
    fault = find_fault(options.fault) if options.fault is not None else None
    names = [device_name(word) for word in _words("--device", options.device or ())]
    if fault and fault.device == "sim":
        if set(names) - {"sim"}:
            raise InputError(
                f"The fault {fault.name} needs the simulated device. Use --device sim, or name none."
            )
        names = ["sim"]
    devices = {name: _engine_of(name, engine) for name in names}
    if fault and mode == "compile":
        raise InputError(
            "Faults sit in torch's dispatcher, which compiled code bypasses. Use another --mode."
        )
    engines = _engines(
        devices, engine, mode == "eager" and (options.checks or "").strip().lower() != OPS, fault
    )
    # Only the probes meet some faults, and planting one should show something.
    checks, ops_named = _checks(options, (ops_by_default or bool(fault and fault.op)) and "torch" in engines)
    settings = Candidate(
        device="",
        dtype="",
        mode=mode,
        allow_tf32=options.allow_tf32,
        allow_reduced_sums=options.allow_reduced_sums,
        kernels=_one_of("--opencl-kernels", options.opencl_kernels, ("auto", "cpu", "gpu")),
        half=_one_of("--opencl-half", options.opencl_half, ("auto", "storage", "native")),
        fast_math=options.opencl_fast_math,
    )
    if fault:
        settings = fault.adapt(settings)

    text = read_prompt(options)
    if engine and engine not in OURS and OPS in checks:
        raise InputError(f"The op probes test torch itself, and not {engine}. Run them without --engine.")
    usual = _RWKV_4_MODELS if engine == "transformers" else DEFAULT_MODELS
    sources = _unique(options.model or (() if checks == {OPS} else usual))
    if pool:
        pool.head_start(engines[0])
    wanted = [
        replace(settings, device=name, dtype=each, engine=devices[name])
        for name in devices
        for each in dtypes
    ]
    vet = functools.partial(refuse_if_hopeless, wanted)
    workloads = tuple(make_workload(source, text, options, vet) for source in sources)
    for workload in workloads:
        if fault and fault.place and fault.needs_the_model:
            _check_projection(fault.place, workload)
    strategies = _unique(options.strategy or ())
    if strategies:
        devices = dict.fromkeys(named_devices(strategies, [each.model.version for each in workloads]), "rwkv")
    return Request(
        workloads=workloads,
        devices=devices,
        dtypes=dtypes,
        engines=engines,
        settings=settings,
        tokens=options.tokens,
        seed=options.seed,
        sampling=Sampling(options.temperature, options.top_k, options.top_p, options.repetition_penalty),
        checks=tuple(name for name in (*CHECKS, OPS) if name in checks),
        ops_named=ops_named,
        fault=options.fault,
        plant=fault.plant if fault else None,
        probing=ProbeSettings(
            _one_of("--probes", options.probes, GENERATED_CASES),
            load_known_bugs(options.known_bugs or ()),
            options.strict,
        ),
        timeout=options.timeout,
        strategies=strategies,
    )


def _engine(options: Namespace) -> str | None:
    engine: str | None = options.engine
    if engine is not None and not re.fullmatch(r".+:\w+", engine):
        engine = _one_of("--engine", engine, (*ENGINES, "module:Class"))
    if not options.strategy:
        return engine
    if engine not in (None, "rwkv"):
        raise InputError(
            "Only --engine rwkv takes a --strategy. For 'mps fp16', use --device mps --dtype fp16."
        )
    if options.device or options.dtype:
        raise InputError("A --strategy names its own devices and dtypes. Leave out --device and --dtype.")
    return "rwkv"


def _mode(given: str | None, engine: str | None) -> str:
    switched_off = "0" in (os.environ.get("RWKV_JIT_ON"), os.environ.get("PYTORCH_JIT"))
    usual = "jit" if engine == "rwkv" and not switched_off else "eager"
    mode = _one_of("--mode", usual if given is None else given, MODES)
    if engine and engine not in OURS and mode not in (modes := MODES[: 1 + (engine == "rwkv")]):
        raise InputError(f"{engine} has no {mode} mode. It takes: {', '.join(modes)}.")
    if engine == "rwkv" and mode == "jit" and os.environ.get("PYTORCH_JIT") == "0":
        raise InputError("TorchScript is switched off. Unset PYTORCH_JIT, or use --mode eager.")
    return mode


def _checks(options: Namespace, ops_by_default: bool) -> tuple[set[str], bool]:
    """The checks, and whether the op probes were asked for."""
    steered = options.probes != "quick" or bool(options.known_bugs)
    if options.checks is None:
        return {*CHECKS, *[OPS] * (ops_by_default or steered or options.strict)}, steered
    checks = {_one_of("--checks", word, (*CHECKS, OPS)) for word in _words("--checks", [options.checks])}
    if steered and OPS not in checks:
        raise InputError("--probes and --known-bugs are for the op probes. Add ops to --checks.")
    return checks, OPS in checks


def check_range(flag: str, value: float | None, low: float, high: float) -> None:
    if value is not None and not low <= value <= high:
        raise InputError(f"{flag} is {value}. Give a number from {low:,} to {high:,}.")


def _unique(values: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(values))


def _words(flag: str, values: Iterable[str]) -> list[str]:
    words = []
    for value in values:
        if not (parts := [word.strip().lower() for word in value.split(",") if word.strip()]):
            raise InputError(f"{flag} is empty. Give it a value, or leave it out.")
        words += parts
    return words


def _one_of(flag: str, word: str, choices: Collection[str]) -> str:
    return one_of(flag, word.lower(), choices)


def dtype_name(word: str) -> str:
    word = word.removeprefix("torch.")
    return _one_of("--dtype", _DTYPE_SPELLINGS.get(word, word), FORMATS)


def device_name(word: str) -> str:
    """Device 0 goes by its bare name. Only torch knows which names exist, so the worker checks spelling."""
    if engine_for(word) == "opencl":
        if not (match := re.fullmatch(r"opencl(?::([0-9]{1,9}))?", word)):
            raise InputError(
                f"{word!r} is not a device. Use opencl or opencl:1; `crosscheck devices` lists them."
            )
        word = f"opencl:{int(match[1] or 0)}"
    return re.sub(r":0$", "", word) or word


def _engine_of(device: str, named: str | None) -> str:
    if named == "opencl" != engine_for(device):
        raise InputError(
            f"The opencl engine cannot run on {device}. Leave out --engine, or use --device opencl."
        )
    return named or engine_for(device)


def _engines(
    devices: dict[str, str], named: str | None, suits_all: bool, fault: Fault | None
) -> tuple[str, ...]:
    """With no device or engine named, all engines that can do what is asked."""
    engines = _unique(devices.values()) or ((named,) if named else ())
    if fault:
        if other := set(engines) - set(ON_TORCH if fault.engine == "torch" else [fault.engine]):
            raise InputError(
                f"That fault sits beneath the {fault.engine} engine, and not {other.pop()}. "
                "Name another fault or another device."
            )
        return engines or (fault.engine,)
    return engines or (OURS if suits_all else ("torch",))


def _check_projection(site: str, workload: Workload) -> None:
    tensor = workload.model.tensors.get(f"{site}.weight")
    if tensor is None or len(tensor.shape) != 2 or site == "emb":
        raise InputError(
            f"{workload.info.name} has no projection {site} to plant the fault in. "
            "Name one, as in --fault projection-gain:blocks.0.att.value."
        )
