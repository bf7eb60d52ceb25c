"""Turns the options, as typed, into a checked request. Bad input is refused here, before anything runs."""

import functools
import os
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace

from harness.backends import (
    BACKENDS,
    BUILT_IN,
    LLAMA_CPP_BACKEND,
    Backend,
    Candidate,
    EnginePool,
    backend_for,
    backend_named,
    library_path,
    named_devices,
    refuse_if_none_fits,
)
from harness.checks import CHECKS, GENERATED_CASES, ProbeSettings
from harness.core import DEFAULT_DTYPES, FORMATS, MODES, RunOptions, flag_of
from harness.faults import Fault, Plant, find_fault
from harness.ggml import LlamaSettings
from harness.runner.gguf import text_reader
from harness.sweep import PROBES, load_known_bugs
from harness.torch_runtime import SIM_DEVICE
from harness.workloads import (
    MlxModel,
    Use,
    Workload,
    looks_like_transformers,
    make_workload,
    names_gguf,
    read_prompt,
)
from reference import InputError, one_of, suggestion

OPS, ORIGINAL = "ops", "original"
"""The check that needs no model."""
ALL_CHECKS = (*CHECKS, OPS)

_LANGUAGE_IMPORTS = ("harness.backends.pytorch.language", "transformers.modeling_utils")
"""They take several seconds, in this process and in each worker."""
_MOST_JOBS = 8
"""Each worker of a sweep holds about 1 GB."""
_DTYPE_SPELLINGS = {
    **dict.fromkeys(("float32", "float", "single", "f32"), "fp32"),
    **dict.fromkeys(("float16", "half", "f16"), "fp16"),
    **dict.fromkeys(("bfloat16", "bfloat"), "bf16"),
}


@dataclass(frozen=True)
class Request:
    options: RunOptions
    settings: Candidate
    """What all candidates share. Each has a device, a dtype and an engine of its own."""
    dtypes: tuple[str, ...]
    checks: tuple[str, ...]
    plant: Plant | None
    probing: ProbeSettings
    workloads: tuple[Workload, ...] = ()
    devices: dict[str, str] = field(default_factory=dict)
    """The named devices, each with its engine. Empty for all that are present."""
    backends: tuple[Backend, ...] = ()
    ops_named: bool = False
    """Whether the user asked for the op probes, and did not just get them by default."""

    @property
    def model_checks(self) -> tuple[str, ...]:
        return tuple(name for name in self.checks if name != OPS)

    def dtypes_of(self, workload: Workload | None) -> tuple[str, ...]:
        model = workload.model if workload else None
        usual = model.stored_dtype if isinstance(model, MlxModel) and not self.options.dtype else None
        own = (model and model.only_dtype) or usual
        return (own,) if own else self.dtypes

    def probed_dtypes(self, dtype: str) -> tuple[str, ...]:
        """Integers are probed once for each device, along with the first dtype."""
        return (dtype, "int64") if dtype == self.dtypes[0] else (dtype,)


def build_request(
    options: RunOptions, ops_by_default: bool = False, pool: EnginePool | None = None
) -> Request:
    """With a `pool`, its first worker is started before the models are read."""
    backend = _named_backend(options.in_range())
    mode = _mode(options.mode, backend)
    runs_gguf = bool(backend and backend.runs_gguf)
    if runs_gguf:
        LlamaSettings.chosen_by(options)
    elif given := next(iter(LlamaSettings.given_in(options)), None):
        raise InputError(
            f"{flag_of(given)} is only for llama.cpp. Leave it out, or give a GGUF file as --model."
        )
    only_files = runs_gguf and bool(options.model) and all(map(names_gguf, options.model))
    dtypes = _dtypes(options.dtype or DEFAULT_DTYPES, backend, only_files)
    fault = find_fault(options.fault) if options.fault is not None else None
    if fault and fault.training:
        raise InputError(
            f"The fault {fault.name} shows only in training, and these checks train nothing. "
            f"Plant it in a training script: crosscheck watch --fault {fault.name} SCRIPT"
        )
    names = [device_name(word) for word in _words("--device", options.device)]
    if fault and fault.device == SIM_DEVICE:
        if set(names) - {SIM_DEVICE}:
            raise InputError(
                f"The fault {fault.name} needs the simulated device. Use --device sim, or name none."
            )
        names = [SIM_DEVICE]
    if options.simulate_as and not options.strategy:
        names = names or [SIM_DEVICE]
        require_simulated(options.simulate_as, names)
    devices = {name: _backend_on(name, backend).name for name in names}
    if fault and mode == "compile":
        raise InputError("Compiled code bypasses planted faults. Use another --mode.")
    backends = _backends(devices, backend, mode, (options.checks or "").strip().lower() == OPS, fault)
    # Some faults show only in the probes, so planting one of those turns the probes on.
    wants_ops = ops_by_default or bool(fault and fault.op)
    checks, ops_named = _checks(options, wants_ops and any(other.probes_ops for other in backends))
    settings = Candidate(
        device="",
        dtype="",
        mode=mode,
        allow_tf32=options.allow_tf32,
        allow_reduced_sums=options.allow_reduced_sums,
        kernels=_one_of("--opencl-kernels", options.opencl_kernels, ("auto", "cpu", "gpu")),
        half=_one_of("--opencl-half", options.opencl_half, ("auto", "storage", "native")),
        fast_math=options.opencl_fast_math,
        simulate_as=options.simulate_as,
        llama_cpp=options.llama_cpp,
        cache_type_k=options.cache_type_k,
        cache_type_v=options.cache_type_v,
        flash_attn=options.flash_attn,
    )
    if fault:
        settings = replace(settings, **fault.opencl_options)

    text = read_prompt(options)
    if backend and not backend.built_in and OPS in checks:
        others = "--engine, --llama-cpp or a GGUF file" if runs_gguf else "--engine"
        raise InputError(f"The {backend.name} engine has no op probes. Run them without {others}.")
    if options.original is not None:
        _check_original(options, backend, checks)
        checks = (ORIGINAL, *checks)
    sources = _unique(options.model or (() if checks == (OPS,) else backends[0].default_models))
    if pool:
        is_language = "language" in backends[0].model_kinds and any(map(looks_like_transformers, sources))
        pool.head_start(backends[0].name, _LANGUAGE_IMPORTS if is_language else ())
    wanted = [
        replace(settings, device=name, dtype=dtype, engine=devices[name])
        for name in devices
        for dtype in dtypes
    ]
    refuse = functools.partial(refuse_if_none_fits, wanted)
    read_text = text_reader(options, pool) if runs_gguf else None
    use: Use = "mlx" if backend and MlxModel.kind in backend.model_kinds else "whole"
    workloads = tuple(make_workload(source, text, options, refuse, read_text, use) for source in sources)
    if only_files and options.dtype:
        _require_own_dtypes(dtypes, workloads)
    if not (devices or backend):
        kinds = {workload.model.kind for workload in workloads}
        backends = tuple(other for other in backends if kinds & set(other.model_kinds)) or backends
    for workload in workloads:
        if workload.model.library:
            _check_language_model(workload, backends, mode, named=bool(devices or backend))
        if fault and fault.place and fault.needs_the_model:
            _check_projection(fault.place, workload)
    if options.strategy:
        versions = [workload.model.version for workload in workloads]
        devices = dict.fromkeys(named_devices(options.strategy, versions), backends[0].name)
        require_simulated(options.simulate_as, devices, f"--strategy '{SIM_DEVICE} fp16'")
    plant, probing = fault.plant if fault else None, _probing(options)
    return Request(options, settings, dtypes, checks, plant, probing, workloads, devices, backends, ops_named)


def require_simulated(
    simulate_as: str | None, devices: Collection[str], fix: str = f"--device {SIM_DEVICE}"
) -> None:
    if simulate_as and SIM_DEVICE not in devices:
        raise InputError(f"--simulate-as changes only the simulated device. Use {fix}.")


def _named_backend(options: RunOptions) -> Backend | None:
    name = options.engine
    if name is not None and not re.fullmatch(r".+:\w+", name):
        name = _one_of("--engine", name, (*BACKENDS, "module:Class"))
    backend = backend_named(name) if name else None
    if options.llama_cpp is not None:
        if options.strategy or (backend and not backend.runs_gguf):
            raise InputError(
                "--llama-cpp is only for llama.cpp. Leave it out, or leave out the other engine."
            )
        library_path(options.llama_cpp)
    if not options.strategy:
        if not backend and (options.llama_cpp or any(map(names_gguf, options.model))):
            return LLAMA_CPP_BACKEND
        return backend
    taker = next(other for other in BACKENDS.values() if other.takes_strategy)
    if backend and not backend.takes_strategy:
        raise InputError(
            f"Only --engine {taker.name} takes a --strategy. For 'mps fp16', use --device mps --dtype fp16."
        )
    if options.device or options.dtype:
        raise InputError("A --strategy names its own devices and dtypes. Leave out --device and --dtype.")
    return backend or taker


def _check_original(options: RunOptions, backend: Backend | None, checks: Collection[str]) -> None:
    if not options.original or not options.model:
        raise InputError(
            "Give the converted model as --model, and the one that it was made from as --original."
        )
    if not (backend and (backend.runs_gguf or MlxModel.kind in backend.model_kinds)) or OPS in checks:
        raise InputError(
            "--original is for a GGUF file, or for --engine mlx. For a torch model, call "
            "crosscheck.check_model(model, x, original=original). For another port, use crosscheck compare."
        )


def _mode(given: str | None, backend: Backend | None) -> str:
    chosen = backend.choose_mode(given) if backend else given
    mode = _one_of("--mode", "eager" if chosen is None else chosen, MODES)
    if backend and not backend.built_in and mode not in backend.modes:
        raise InputError(f"{backend.name} has no {mode} mode. It takes: {', '.join(backend.modes)}.")
    return mode


def _checks(options: RunOptions, ops_by_default: bool) -> tuple[tuple[str, ...], bool]:
    """The checks in their order, and whether the op probes were asked for."""
    has_probe_options = options.probes != "quick" or any((options.known_bugs, options.op, options.shard))
    if options.checks is None:
        with_ops = ops_by_default or has_probe_options or options.strict
        return ALL_CHECKS if with_ops else tuple(CHECKS), has_probe_options
    named = {_one_of("--checks", word, ALL_CHECKS) for word in _words("--checks", [options.checks])}
    if has_probe_options and OPS not in named:
        raise InputError(
            "--probes, --op, --shard and --known-bugs are for the op probes. Add ops to --checks."
        )
    return tuple(name for name in ALL_CHECKS if name in named), OPS in named


def _probing(options: RunOptions) -> ProbeSettings:
    shard = re.fullmatch(r"(\d+)/(\d+)", "1/1" if options.shard is None else options.shard.strip())
    if not shard or not 1 <= int(shard[1]) <= int(shard[2]):
        raise InputError(f"--shard is {options.shard!r}. Give I/N, with I from 1 to N, as in 1/4.")
    # OpInfo's names have no "torch.", except those that begin with "torch.ops.".
    names = (re.sub(r"^torch\.(?!ops\.)", "", x.strip()) for given in options.op for x in given.split(","))
    settings = ProbeSettings(
        _one_of("--probes", options.probes, GENERATED_CASES),
        load_known_bugs(options.known_bugs),
        options.strict,
        ops=_unique(names),
        shard=(int(shard[1]), int(shard[2])),
        jobs=options.jobs or min(os.cpu_count() or 1, _MOST_JOBS),
    )
    if not settings.sweeps:
        require_ops(settings.ops, (), " PyTorch's other ops need --probes all.")
    return settings


def require_ops(named: Iterable[str], swept: Iterable[str], fix: str = "") -> None:
    known = _unique([*(probe.op for probe in PROBES), *swept])
    for name in named:
        if name not in known:
            endings = [other for other in known if other.endswith(f".{name}") or other.startswith(f"{name}.")]
            guess = f" Did you mean {' or '.join(endings[:4])}?" if endings else suggestion(name, known)
            raise InputError(f"There is no op called {name!r} to probe.{guess}{fix}")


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


def dtype_name(word: str, option: str = "--dtype", choices: Collection[str] = FORMATS) -> str:
    word = word.removeprefix("torch.")
    return _one_of(option, _DTYPE_SPELLINGS.get(word, word), choices)


def _dtypes(given: Iterable[str], backend: Backend | None, only_files: bool) -> tuple[str, ...]:
    """A GGUF file may have any type, so with `only_files` they are checked once those have been read."""
    words, choices = _words("--dtype", given), backend.dtypes if backend else tuple(FORMATS)
    if quantised := [word for word in words if word in LLAMA_CPP_BACKEND.dtypes and word not in choices]:
        raise InputError(
            f"Only llama.cpp runs --dtype {quantised[0]}. Add --engine {LLAMA_CPP_BACKEND.name}."
        )
    return _unique(dtype_name(word, choices=(*choices, *words) if only_files else choices) for word in words)


def _require_own_dtypes(dtypes: Iterable[str], workloads: Iterable[Workload]) -> None:
    own = _unique(x.model.only_dtype for x in workloads if x.model.only_dtype)
    if other := next((dtype for dtype in dtypes if dtype not in own), None):
        raise InputError(
            f"A GGUF file is checked in its own type, here {' and '.join(own)}, and not in {other}. "
            "Leave out --dtype, or make another file with llama-quantize."
        )


def device_name(word: str) -> str:
    """`cuda:0` becomes `cuda`. Only torch knows which names exist, so the worker checks spelling."""
    if kind := backend_for(word).device_type:
        if not (match := re.fullmatch(rf"{kind}(?::([0-9]{{1,9}}))?", word)):
            raise InputError(
                f"{word!r} is not a device. Use {kind} or {kind}:1; `crosscheck devices` lists them."
            )
        word = f"{kind}:{int(match[1] or 0)}"
    return re.sub(r":0$", "", word) or word


def _backend_on(device: str, named: Backend | None) -> Backend:
    if named and named.device_type not in (None, device.partition(":")[0]):
        raise InputError(
            f"The {named.name} engine cannot run on {device}. "
            f"Leave out --engine, or use --device {named.device_type}."
        )
    return named or backend_for(device)


def _backends(
    devices: dict[str, str], named: Backend | None, mode: str, only_ops: bool, fault: Fault | None
) -> tuple[Backend, ...]:
    """With no device or engine named, the built-in backends that can do what is asked."""
    chosen = tuple(map(backend_named, _unique(devices.values()))) or ((named,) if named else ())
    if not fault:
        return chosen or tuple(
            backend for backend in BUILT_IN if mode in backend.modes and (backend.probes_ops or not only_ops)
        )
    for backend in chosen:
        if backend.library != fault.library:
            raise InputError(
                f"That fault is planted in {fault.library}, which the {backend.name} engine does not use. "
                "Name another fault or another device."
            )
    if chosen := chosen or tuple(backend for backend in BUILT_IN if backend.library == fault.library):
        return chosen
    engine = next(backend.name for backend in BACKENDS.values() if backend.library == fault.library)
    raise InputError(f"That fault is planted in {fault.library}. Add --engine {engine}.")


def _check_language_model(workload: Workload, backends: tuple[Backend, ...], mode: str, named: bool) -> None:
    """If no device or engine is `named`, those that run only RWKV leave this model out."""
    name, others = workload.info.name, [x for x in backends if workload.model.kind not in x.model_kinds]
    if others and others[0].runs_gguf:
        raise InputError(
            f"llama.cpp needs {name} as a GGUF file, and Crosscheck writes those only for RWKV. Convert "
            "it with llama.cpp's convert_hf_to_gguf.py, or check it in torch, in a run of its own."
        )
    if others and (named or len(others) == len(backends)):
        raise InputError(
            f"The {others[0].name} engine runs only RWKV, and {name} is not RWKV. Name a torch device, "
            "such as cpu, mps or cuda, and no engine."
        )
    if mode != "eager":
        raise InputError(
            f"{name} is checked in eager mode only. Leave out --mode. To check it compiled, run a script "
            "that compiles it under `crosscheck watch`."
        )


def _check_projection(site: str, workload: Workload) -> None:
    tensor = workload.model.tensors.get(f"{site}.weight")
    if tensor is None or len(tensor.shape) != 2 or site == "emb":
        matrices = [name for name, x in workload.model.tensors.items() if len(x.shape) == 2]
        in_layers = [name for name in matrices if re.search(r"\.\d+\..*\.weight$", name)]
        example = in_layers[-1] if workload.info.architecture and in_layers else "blocks.0.att.value"
        raise InputError(
            f"{workload.info.name} has no projection {site} to plant the fault in. "
            f"Name one, as in --fault projection-gain:{example.removesuffix('.weight')}."
        )
