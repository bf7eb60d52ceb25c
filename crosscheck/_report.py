"""`crosscheck report`, which needs neither the devices nor the models."""

import os
from argparse import Namespace
from collections.abc import Iterable, Sequence
from pathlib import Path

from harness.core.measures import unsettled
from harness.core.results import Results
from harness.core.storage import RESULTS_FILE, load_results, to_json
from harness.core.verdict import exit_status
from reference import InputError
from reports.files.write import PAGE, write_reports
from reports.terminal.output import Terminal
from reports.terminal.summary import print_merged
from reports.view import make_view


def report(options: Namespace) -> int:
    sources, out = load_sources(options.folders), expanded(options.out)
    try:
        write_reports(sources, out)
    except OSError as error:
        raise InputError(
            f"The report cannot be written ({error}). Free some space, or give another folder with --out."
        ) from error
    results = [each for each, _ in sources]
    print_merged(Terminal(), make_view(results), out / PAGE)
    return merged_status(results)


def expanded(name: str) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 - `Path.expanduser` raises for an unknown user.


def load_sources(names: Iterable[str]) -> list[tuple[Results, Path]]:
    """Each name is a results file, or a folder with any number in or below it. Copies count once."""
    files: dict[Path, Path] = {}
    for name in names:
        path = expanded(name)
        found = [each for each in (path, *sorted(path.rglob(RESULTS_FILE))) if each.is_file()]
        if not found:
            raise InputError(
                f"There is no {RESULTS_FILE} in {name}. Give a folder that `crosscheck run` wrote."
            )
        files |= {file.resolve(): file for file in found}
    try:
        sources: dict[str, tuple[Results, Path]] = {}
        for file in files.values():
            results = load_results(file)
            sources.setdefault(to_json(results), (results, file.parent))
        return list(sources.values())
    except ValueError as error:
        raise InputError(str(error)) from error
    except OSError as error:
        raise InputError(
            f"{error.filename} cannot be read: {error.strerror}. Check its permissions."
        ) from error


def merged_status(results: Sequence[Results]) -> int:
    """Results do not say which devices were named, so every device that has a run must have passed one."""
    if any(run.errors for each in results for run in each.runs):
        return 1
    statuses = {exit_status(each.runs, {run.device for run in each.runs}) for each in results}
    whole = all(each.complete and not any(unsettled(run.findings) for run in each.runs) for each in results)
    return 1 if 1 in statuses else 0 if statuses == {0} and whole else 3
