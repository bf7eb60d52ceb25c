"""What each command does."""

import dataclasses
import itertools
import json
import os
import time
from argparse import Namespace
from contextlib import closing
from pathlib import Path

from harness._checks.base import Progress
from harness._devices import list_devices
from harness._environment import describe
from harness._matrix import exit_status, make_plan, run_matrix
from harness._request import Request, build_request
from harness._results import SCHEMA_VERSION
from harness._run import Case
from harness._store import FILE_NAME, save_results, set_aside, writing_results
from harness._worker.client import START_SECONDS
from harness._worker.pool import Pool
from reports._output import Output
from reports._progress import MatrixProgress
from reports._terminal import print_devices, print_summary


def run(options: Namespace) -> int:
    request = build_request(options)
    with closing(Pool(request.timeout)) as pool:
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


def output_folder(named: str | None, file: str) -> Path:
    """An earlier `file` in it is kept under another name."""
    with writing_results():
        out = _new_folder() if named is None else Path(os.path.expanduser(named))  # noqa: PTH111
        out.mkdir(parents=True, exist_ok=True)
        set_aside(out / file)
    return out


def _new_folder() -> Path:
    stamp = time.strftime("%Y%m%d-%H%M%S")
    for number in itertools.count(1):
        folder = Path("crosscheck-out", stamp if number == 1 else f"{stamp}-{number}")
        folder.parent.mkdir(exist_ok=True)
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        break
    return folder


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
