"""Turns the options, as typed, into a checked request. Bad input is refused here, before anything runs."""

import re
from argparse import Namespace
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from harness._checks import CHECKS
from harness._engines import ENGINES, engine_for
from harness._engines.base import Candidate
from harness._faults import Fault, find_fault
from harness._formats import FORMATS
from harness._options import DEFAULT_DTYPES, DEFAULT_MODELS, MODES, MOST_TOKENS
from harness._results import Sampling
from harness._subjects import Subject, make_subject, read_prompt
from reference._errors import InputError, suggestion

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
    subjects: tuple[Subject, ...]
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
    fault: str | None
    timeout: float


def build_request(options: Namespace) -> Request:
    for name, (low, high) in _RANGES.items():
        value = getattr(options, name)
        if value is not None and not low <= value <= high:
            raise InputError(
                f"--{name.replace('_', '-')} is {value}. Give a number from {low:,} to {high:,}."
            )
    engine = None if options.engine is None else _one_of("--engine", options.engine, ENGINES)
    if options.strategy is not None:
        raise InputError("Neither engine takes a --strategy. For 'mps fp16', use --device mps --dtype fp16.")
    mode = _one_of("--mode", options.mode, MODES)
    dtypes = _unique(_dtype(word) for word in _words("--dtype", options.dtype or DEFAULT_DTYPES))
    names = [_device(word) for word in _words("--device", options.device or ())]
    devices = {name: _engine_of(name, engine) for name in names}
    checks = {_one_of("--checks", word, CHECKS) for word in _words("--checks", [options.checks])}
    fault = find_fault(options.fault) if options.fault is not None else None
    if fault and mode == "compile":
        raise InputError(
            "Faults sit in torch's dispatcher, which compiled code bypasses. Use another --mode."
        )
    engines = _engines(devices, engine, mode, fault)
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

    text = read_prompt(options)
    subjects = tuple(
        make_subject(source, text, options) for source in _unique(options.model or DEFAULT_MODELS)
    )
    for subject in subjects:
        if fault and fault.site:
            _check_projection(fault.site, subject)
    return Request(
        subjects=subjects,
        devices=devices,
        dtypes=dtypes,
        engines=engines,
        settings=settings,
        tokens=options.tokens,
        seed=options.seed,
        sampling=Sampling(options.temperature, options.top_k, options.top_p, options.repetition_penalty),
        checks=tuple(name for name in CHECKS if name in checks),
        fault=options.fault,
        timeout=options.timeout,
    )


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
    if word.lower() not in choices:
        raise InputError(
            f"{flag} cannot be {word!r}.{suggestion(word, choices)} It takes: {', '.join(choices)}."
        )
    return word.lower()


def _dtype(word: str) -> str:
    word = word.removeprefix("torch.")
    return _one_of("--dtype", _DTYPE_SPELLINGS.get(word, word), FORMATS)


def _device(word: str) -> str:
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


def _engines(devices: dict[str, str], named: str | None, mode: str, fault: Fault | None) -> tuple[str, ...]:
    """With no device or engine named, all engines that can take the mode and the fault."""
    engines = _unique(devices.values()) or ((named,) if named else ())
    if fault:
        if other := set(engines) - {fault.engine}:
            raise InputError(
                f"That fault sits beneath the {fault.engine} engine, and not {other.pop()}. "
                "Name another fault or another device."
            )
        return (fault.engine,)
    return engines or (tuple(ENGINES) if mode == "eager" else ("torch",))


def _check_projection(site: str, subject: Subject) -> None:
    tensor = subject.model._tensors.get(f"{site}.weight")
    if tensor is None or len(tensor.shape) != 2 or site == "emb":
        raise InputError(
            f"{subject.info.name} has no projection {site} to plant the fault in. "
            "Name one, as in --fault projection-gain:blocks.0.att.value."
        )
