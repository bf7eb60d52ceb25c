"""What `crosscheck selftest` does: the runs with planted faults, and then those on correct backends."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from harness.backends import BUILT_IN, EnginePool, backend_for, survey_devices, versions_in
from harness.checks import ShowProgress
from harness.core import (
    DEFAULT_DTYPES,
    ExitStatus,
    check_range,
    describe_environment,
    save_json,
    writing_results,
)
from harness.faults import FAULTS, RECIPES, Fault, find_fault
from harness.runner import device_name, require_simulated
from harness.selftest import language
from harness.selftest.results import SELFTEST_FILE, SELFTEST_VERSION, SelfTest
from harness.selftest.runs import TIMEOUT, SelfTestRunner
from harness.torch_runtime import SIM_DEVICE
from harness.workloads import LanguageSource, find_model, load_model
from reference import InputError

_SAMPLED_PER_FAMILY = 2


@dataclass(frozen=True)
class SelfTestOptions:
    device: str | None
    faults: str
    correct_runs: int
    probes: bool
    models: Sequence[str]
    seed: int
    simulate_as: str | None = None
    training: bool = True
    must_train: bool = False
    """Whether every training recipe must run with every call checked."""


def selftest_device(given: str | None, simulate_as: str | None, usual: str | None = "cpu") -> str:
    device = device_name(given.strip().lower()) if given is not None else SIM_DEVICE if simulate_as else usual
    if device is None:
        raise InputError("Name the device, as in --device mps or --device cuda.")
    require_simulated(simulate_as, [device])
    if not backend_for(device).probes_ops:
        raise InputError("--device takes a torch device here. The kernel faults always run on `opencl`.")
    return device


def run_selftest(
    options: SelfTestOptions,
    folder: Callable[[], Path],
    show: ShowProgress,
    report: Callable[[SelfTest, Path], None],
) -> ExitStatus:
    """Runs the self-test. Calls `report` with the results and their file, even after an interrupt."""
    check_range("--correct-runs", options.correct_runs, 0, 1_000_000)
    check_range("--seed", options.seed, 0, 2**62)
    device = selftest_device(options.device, options.simulate_as)
    sources = [find_model(model)[0] for model in options.models]
    for source in sources:
        load_model(source, options.seed)
    rwkv_models = [source for source in sources if isinstance(source, str)]
    other_models = [source for source in sources if isinstance(source, LanguageSource)]
    chosen = _chosen(options.faults)
    planted = [(fault, dtype) for fault in chosen for dtype in fault.dtypes]
    in_transformer = language.faults_among(chosen) if options.faults.strip().lower() == "all" else []
    seeds = range(options.seed, options.seed + options.correct_runs)
    probed = DEFAULT_DTYPES if seeds and options.probes else ()
    recipes = tuple(RECIPES) if seeds and options.training else ()
    others = language.correct_runs(options.seed, other_models) if probed or (seeds and other_models) else []
    with closing(EnginePool(TIMEOUT, reuse=True)) as pool:
        surveys = [
            survey_devices(pool, backend, [device] if backend.probes_ops else []) for backend in BUILT_IN
        ]
        result = SelfTest(SELFTEST_VERSION, describe_environment(versions_in(surveys), options.seed))
        result = replace(result, simulated_as=options.simulate_as)
        runner = SelfTestRunner(pool, device, out := folder(), options.simulate_as)
        try:
            with show(sum(map(len, (planted, in_transformer, seeds, others, probed, recipes)))) as display:
                for fault, dtype in planted:
                    scored = runner.fault(fault, dtype, options.seed, display.begin(f"{fault.name} {dtype}"))
                    result = replace(result, faults=(*result.faults, scored))
                for fault in in_transformer:
                    progress = display.begin(f"{fault.name} in a transformer")
                    scored = runner.transformer(language.WITH_FAULTS, "fp16", options.seed, progress, fault)
                    result = replace(result, faults=(*result.faults, scored))
                for seed in seeds:
                    scored = runner.correct(seed, rwkv_models, display.begin(f"correct backend, seed {seed}"))
                    result = replace(result, honest=(*result.honest, scored))
                for source, dtype in others:
                    scored = runner.transformer(
                        source, dtype, options.seed, display.begin(f"{source.place} {dtype}")
                    )
                    result = replace(result, honest=(*result.honest, scored))
                for dtype in probed:
                    scored = runner.correct_ops(dtype, options.seed, display.begin(f"correct ops, {dtype}"))
                    result = replace(result, honest=(*result.honest, scored))
                for recipe in recipes:
                    scored = runner.training(recipe, options.seed, display.begin(f"training, {recipe}"))
                    result = replace(result, honest=(*result.honest, scored))
            result = replace(result, complete=True)
        finally:
            with writing_results():
                save_json(result, out / SELFTEST_FILE)
            report(result, out / SELFTEST_FILE)
    status = result.exit_status(device)
    untrained = any(run.training and run.outcome == "not run" for run in result.honest)
    return ExitStatus.NOT_CHECKED if options.must_train and untrained and not status else status


def _chosen(text: str) -> list[Fault]:
    names = [name.strip().lower() for name in text.split(",")]
    if names in (["all"], ["none"]):
        return list(FAULTS.values()) if names == ["all"] else []
    if names == ["sample"]:
        on_any_device = [fault for fault in FAULTS.values() if not fault.device and fault.library == "torch"]
        families = itertools.groupby(on_any_device, lambda fault: fault.family)
        return [fault for _, members in families for fault in itertools.islice(members, _SAMPLED_PER_FAMILY)]
    if any(":" in name for name in names):
        raise InputError(
            "--faults takes names without sites. To choose a site, use `crosscheck run --fault`."
        )
    return [find_fault(name) for name in dict.fromkeys(names)]
