"""What `crosscheck compare` and `crosscheck trace` do."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from types import ModuleType

import reference
from harness.backends import TRACE_BACKEND
from harness.checks import Progress, ShowProgress
from harness.core import (
    FORMATS,
    SCHEMA_VERSION,
    EngineFailure,
    ModelInfo,
    Results,
    Run,
    RunOptions,
    SavedResults,
    Setting,
    describe_environment,
    with_verdict,
)
from harness.numerics import Shortcut
from harness.runner.request import dtype_name
from harness.runner.traces.comparison import compare_rwkv
from harness.runner.traces.files import SUFFIXES, Trace, read_trace, write_trace
from harness.runner.traces.truth import reference_sites
from harness.workloads import (
    BlockwiseModel,
    LanguageSource,
    as_rows,
    find_model,
    make_workload,
    outline,
    read_prompt,
    with_random_prompt,
)
from reference import InputError, Model

_TOO_NOISY = "Normal rounding moves the logits so far that an error would not show. Save some sites too."


def compare_trace(
    path: Path, options: RunOptions, eps: float | None, folder: Callable[[], Path], show: ShowProgress
) -> SavedResults:
    """Returns the results, and the folder to save them in. `folder` is called once the trace has been read.

    `eps` replaces the model's GroupNorm eps.
    """
    given, dtype = (
        options.model[0],
        next((dtype_name(word.strip().lower()) for word in options.dtype if word), None),
    )
    if isinstance(find_model(given, options.trust_remote_code)[0], LanguageSource):
        workload = make_workload(given, None, replace(options, prompt_tokens=1, tokens=0), use="blockwise")
    else:
        workload = with_random_prompt(given, options.seed, 1)
    trace = read_for(path, model := _with_eps(workload.model, options, eps))
    dtype, out = dtype or trace.likely_dtype(), folder()
    with show(1) as display, _as_input_error(given):
        run = compare(trace, model, workload.info, dtype, options.allow_tf32, display.begin(str(path)))
    environment = describe_environment({x: metadata.version(x) for x in (model.library,) if x}, options.seed)
    return Results(SCHEMA_VERSION, environment, (replace(run, trace=path.name),)), out


def read_for(path: Path, model: Model) -> Trace:
    if isinstance(model, BlockwiseModel):
        return read_trace(path, model, functools.partial(_language().as_rows, model))
    return read_trace(path, model, functools.partial(as_rows, outline(model)))


def compare(
    trace: Trace, model: Model, info: ModelInfo, dtype: str, allow_tf32: bool, progress: Progress
) -> Run:
    start, settings = time.monotonic(), dict[str, Setting]()
    shortcuts: frozenset[Shortcut] = frozenset(["TF32"] if allow_tf32 else [])
    if isinstance(model, BlockwiseModel):
        result = _language().compare_language(trace, model, FORMATS[dtype], shortcuts, progress)
    else:
        result, settings = compare_rwkv(trace, model, dtype, shortcuts, progress)
    run = Run(
        engine=TRACE_BACKEND.name,
        device=TRACE_BACKEND.name,
        dtype=dtype,
        mode="eager",
        verdict="unsupported",
        findings=tuple(replace(finding, check="layers", phase=None) for finding in result.findings),
        model=info,
        reason=_TOO_NOISY if result.status == "unchecked" else None,
        checks={"layers": result.status},
        settings=settings | {"allow_tf32": allow_tf32},
        prompt_tokens=len(trace.tokens),
        tokens=0,
        layers=result.layers,
        seconds=round(time.monotonic() - start, 2),
        truth="torch fp64" if model.library else Run.truth,
        coverage=result.coverage,
        notes=result.notes,
        modules=result.modules,
    )
    return with_verdict(run)


def _language() -> ModuleType:
    from harness.runner.traces import language  # It imports torch.

    return language


def save_reference_trace(path: Path, options: RunOptions, eps: float | None) -> tuple[int, int]:
    """Returns how many sites and positions the file holds."""
    if path.suffix not in SUFFIXES:
        raise InputError(f"{path} does not say which format to write. End it in {' or '.join(SUFFIXES)}.")
    workload = make_workload(
        options.model[0], read_prompt(options), replace(options, tokens=0), use="blockwise"
    )
    if isinstance(model := _with_eps(workload.model, options, eps), BlockwiseModel):
        with _as_input_error(options.model[0]):
            sites = _language().original_sites(model, workload.prompt)
    else:
        sites = reference_sites(model, workload.prompt)
    write_trace(path, workload.prompt, sites)
    return len(sites), len(workload.prompt)


def _with_eps(model: Model, options: RunOptions, eps: float | None) -> Model:
    if eps is not None and model.library:
        raise InputError(f"--group-norm-eps is only for RWKV. Leave it out for {options.model[0]}.")
    return model if eps is None else reference.load(options.model[0], group_norm_eps=eps, seed=options.seed)


@contextlib.contextmanager
def _as_input_error(model: str) -> Iterator[None]:
    """No engine runs here, so a failure means that the model cannot serve as the reference."""
    try:
        yield
    except EngineFailure as failure:
        raise InputError(f"{model} {failure.detail}") from failure
