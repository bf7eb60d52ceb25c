"""What each command does."""

import dataclasses
import json
from argparse import Namespace
from contextlib import closing
from dataclasses import replace

from harness._checks.base import Progress
from harness._devices import list_devices
from harness._environment import describe
from harness._matrix import exit_status, make_plan, open_pool, run_matrix
from harness._options import MOST_REPRO_SECONDS
from harness._request import Request, build_request, check_range
from harness._results import SCHEMA_VERSION
from harness._run import Case
from harness._store import FILE_NAME, output_folder, save_results, writing_results
from harness._worker.client import START_SECONDS
from harness._worker.pool import Pool
from reports._output import Output
from reports._progress import MatrixProgress
from reports._terminal import print_devices, print_summary


def run(options: Namespace) -> int:
    check_range("--repro-seconds", options.repro_seconds, 0, MOST_REPRO_SECONDS)
    request = replace(build_request(options), repro_seconds=options.repro_seconds)
    with closing(open_pool(request)) as pool:
        return _run(request, pool, options.out)


def _run(request: Request, pool: Pool, folder: str | None) -> int:
    plan = make_plan(request, pool)
    results = plan.blank
    out = output_folder(folder, FILE_NAME)
    with writing_results():
        save_results(results, out)

    progress = MatrixProgress(Output(stderr=True), len(plan.cases))

    def watch(case: Case) -> Progress:
        return progress.begin(" ".join(case.label))

    try:
        with progress:
            for results in run_matrix(request, plan, pool, out, watch):  # noqa: B007 - The summary needs the last.
                pass
    finally:
        if results.runs:
            print_summary(Output(), results, out)
    return exit_status(results.runs, request.devices)


def devices(options: Namespace) -> int:
    with closing(Pool(START_SECONDS)) as pool:
        versions, found = list_devices(pool)
    environment = describe(versions, None)
    if options.json:
        listing = {
            "schema_version": SCHEMA_VERSION,
            "environment": dataclasses.asdict(environment),
            "devices": [dataclasses.asdict(device) for device in found],
        }
        Output().out(json.dumps(listing, indent=1))
    else:
        print_devices(Output(), environment, found)
    return 0 if any(device.available for device in found) else 3
