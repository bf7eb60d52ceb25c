"""What each command does."""

import dataclasses
import json
from argparse import Namespace
from contextlib import closing, suppress

from crosscheck._running import matrix, publish, with_run_options
from harness.backends.devices import list_devices
from harness.core.environment import describe_environment
from harness.core.results import SCHEMA_VERSION
from harness.core.storage import RESULTS_FILE, output_folder
from harness.core.verdict import exit_status
from harness.process.pool import Pool
from harness.process.worker import START_SECONDS
from harness.runner.request import Request, build_request
from reference import InputError
from reports.terminal.output import Terminal
from reports.terminal.summary import print_devices


def run(options: Namespace) -> int:
    with closing(Pool(options.timeout)) as pool:
        return _run(with_run_options(build_request(options, pool=pool), options), options, pool)


def _run(request: Request, options: Namespace, pool: Pool) -> int:
    latest = None
    try:
        for latest in matrix(
            request, options.machine, lambda: output_folder(options.out, RESULTS_FILE), pool
        ):  # noqa: B007
            pass
    except BaseException:
        if latest and latest[0].runs:
            # What ended the matrix matters more than a report that then cannot be written.
            with suppress(InputError):
                publish(*latest)
        raise
    assert latest
    publish(*latest)
    return exit_status(latest[0].runs, request.devices)


def devices(options: Namespace) -> int:
    with closing(Pool(START_SECONDS)) as pool:
        versions, found = list_devices(pool)
    environment = describe_environment(versions, None)
    if options.json:
        listing = {
            "schema_version": SCHEMA_VERSION,
            "environment": dataclasses.asdict(environment),
            "devices": [dataclasses.asdict(device) for device in found],
        }
        Terminal().out(json.dumps(listing, indent=1))
    else:
        print_devices(Terminal(), environment, found)
    return 0 if any(device.available for device in found) else 3
