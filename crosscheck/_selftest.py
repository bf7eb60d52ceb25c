"""`crosscheck selftest` and `crosscheck faults`."""

import dataclasses
import json
from argparse import Namespace
from contextlib import closing
from dataclasses import replace

import reference
from harness.backends.devices import survey_devices
from harness.backends.registry import ENGINES, engine_for
from harness.core.environment import describe_environment
from harness.core.options import DEFAULT_DTYPES
from harness.core.storage import output_folder, save_json, writing_results
from harness.faults.catalogue import FAULTS, Fault, find_fault
from harness.process.pool import Pool
from harness.runner.request import check_range, device_name
from harness.runner.selftest.results import SELFTEST_FILE, SELFTEST_VERSION, SelfTest
from harness.runner.selftest.runs import TIMEOUT, SelfTestRunner
from reference import InputError
from reports.terminal.output import Terminal
from reports.terminal.progress import MatrixProgress
from reports.terminal.selftest import print_faults, print_selftest


def selftest(options: Namespace) -> int:
    check_range("--honest-runs", options.honest_runs, 0, 1_000_000)
    check_range("--seed", options.seed, 0, 2**62)
    device, models = device_name(options.device.strip().lower()), options.model or []
    if engine_for(device) != "torch":
        raise InputError("--device takes a torch device here. The kernel faults always run on `opencl`.")
    for model in models:
        reference.load(model)
    planted = [(fault, dtype) for fault in _chosen(options.faults) for dtype in fault.dtypes]
    seeds = range(options.seed, options.seed + options.honest_runs)
    probed = DEFAULT_DTYPES if seeds and not options.no_probes else ()

    with closing(Pool(TIMEOUT, reuse=True)) as pool:
        versions = {
            engine: survey_devices(pool, engine, [device] * (engine == "torch")).version for engine in ENGINES
        }
        result = SelfTest(SELFTEST_VERSION, describe_environment(versions, options.seed))
        out = output_folder(options.out, SELFTEST_FILE)
        bench = SelfTestRunner(pool, device, out)
        progress = MatrixProgress(Terminal(stderr=True), len(planted) + len(seeds) + len(probed))
        try:
            with progress:
                for fault, dtype in planted:
                    scored = bench.fault(fault, dtype, options.seed, progress.begin(f"{fault.name} {dtype}"))
                    result = replace(result, faults=(*result.faults, scored))
                for seed in seeds:
                    scored = bench.honest(seed, models, progress.begin(f"honest, seed {seed}"))
                    result = replace(result, honest=(*result.honest, scored))
                for dtype in probed:
                    scored = bench.honest_ops(dtype, options.seed, progress.begin(f"honest ops {dtype}"))
                    result = replace(result, honest=(*result.honest, scored))
            result = replace(result, complete=True)
        finally:
            with writing_results():
                save_json(result, out / SELFTEST_FILE)
            print_selftest(Terminal(), result, out / SELFTEST_FILE)
    # Only the runs on it say anything of a device that was named.
    own = [each for each in (*result.faults, *result.honest) if each.device == device]
    return result.exit_status or (3 if own and all(each.outcome == "not run" for each in own) else 0)


def _chosen(text: str) -> list[Fault]:
    names = [name.strip().lower() for name in text.split(",")]
    if names in (["all"], ["none"]):
        return list(FAULTS.values()) if names == ["all"] else []
    if any(":" in name for name in names):
        raise InputError("--faults takes names without sites. To move a fault, use `crosscheck run --fault`.")
    return [find_fault(name) for name in dict.fromkeys(names)]


def faults(options: Namespace) -> int:
    keys = ("name", "family", "summary", "source", "device", "dtypes")
    listing = [{key: dataclasses.asdict(fault)[key] for key in keys} for fault in FAULTS.values()]
    if options.json:
        Terminal().out(json.dumps({"schema_version": 1, "faults": listing}, indent=1))
    else:
        print_faults(Terminal(), listing)
    return 0
