"""`crosscheck compare` and `crosscheck trace`."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import reference
from crosscheck._running import publish
from harness.core.environment import describe_environment
from harness.core.options import MOST_TOKENS
from harness.core.results import SCHEMA_VERSION, Results
from harness.core.storage import RESULTS_FILE, output_folder, save_results, writing_results
from harness.core.verdict import exit_status
from harness.runner.request import check_range, dtype_name
from harness.runner.traces import comparison as comparing
from harness.runner.traces.files import SUFFIXES, read_trace, write_trace
from harness.runner.traces.truth import true_sites
from harness.workloads.prompts import read_prompt
from harness.workloads.workload import make_workload, with_random_prompt
from reference import InputError
from reference.model import Model
from reports.terminal.output import Terminal, plain
from reports.terminal.progress import MatrixProgress


def compare(options: Namespace) -> int:
    check_range("--seed", options.seed, 0, 2**63 - 1)
    dtype = options.dtype and dtype_name(options.dtype.strip().lower())
    workload = with_random_prompt(options.model, options.seed, 1)
    model = _with_eps(workload.model, options)
    saved = read_trace(Path(options.trace), model)
    dtype = dtype or saved.likely_dtype()
    out = output_folder(options.out, RESULTS_FILE)
    with MatrixProgress(Terminal(stderr=True), 1) as progress:
        advance = progress.begin(options.trace)
        run = comparing.compare(saved, model, workload.info, dtype, options.allow_tf32, advance)
    run = replace(run, trace=Path(options.trace).name)
    results = Results(SCHEMA_VERSION, describe_environment({}, options.seed), (run,))
    with writing_results():
        save_results(results, out)
    publish(results, out)
    return exit_status(results.runs, ())


def trace(options: Namespace) -> int:
    check_range("--seed", options.seed, 0, 2**63 - 1)
    check_range("--prompt-tokens", options.prompt_tokens, 1, MOST_TOKENS)
    path = Path(options.trace)
    if path.suffix not in SUFFIXES:
        raise InputError(f"{path} does not say which format to write. End it in {' or '.join(SUFFIXES)}.")
    workload = make_workload(options.model, read_prompt(options), options)
    sites = true_sites(_with_eps(workload.model, options), workload.prompt)
    write_trace(path, workload.prompt, sites)
    Terminal().print(
        plain(f"{len(sites):,} sites at {len(workload.prompt):,} positions: {path}"), soft_wrap=True
    )
    return 0


def _with_eps(model: Model, options: Namespace) -> Model:
    if options.group_norm_eps is None:
        return model
    return reference.load(options.model, group_norm_eps=options.group_norm_eps, seed=options.seed)
