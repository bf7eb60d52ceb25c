"""Runs a matrix with its progress shown, and reports what it finished, however it ends."""

import contextlib
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from harness.checks.base import Progress
from harness.core.options import MOST_REPRO_SECONDS
from harness.core.results import Results
from harness.core.storage import RESULTS_FILE, NotSaved, save_results, writing_results
from harness.process.pool import Pool
from harness.runner.matrix import make_plan, open_pool, run_matrix
from harness.runner.request import Request, check_range
from harness.runner.run import PlannedRun
from reference import InputError
from reports.files.write import discard_reports, write_reports
from reports.terminal.output import Terminal
from reports.terminal.progress import MatrixProgress
from reports.terminal.summary import print_summary


def with_run_options(request: Request, options: Namespace) -> Request:
    check_range("--repro-seconds", options.repro_seconds, 0, MOST_REPRO_SECONDS)
    if options.machine is not None and not options.machine.strip():
        raise InputError("--machine is empty. Give it a name, or leave it out.")
    return replace(request, repro_seconds=options.repro_seconds)


def matrix(
    request: Request, machine: str | None, folder: Callable[[], Path], started: Pool | None = None
) -> Iterator[tuple[Results, Path]]:
    """Yields the results so far, from none on. `folder` is called once the devices are known."""
    with closing(open_pool(request, started)) as pool:
        plan = make_plan(request, pool)
        if machine:
            named = replace(plan.blank.environment, machine=machine.strip())
            plan = replace(plan, blank=replace(plan.blank, environment=named))
        out = folder()
        with writing_results():
            discard_reports(out)
            save_results(plan.blank, out)
        yield plan.blank, out
        progress = MatrixProgress(Terminal(stderr=True), len(plan.cases))

        def watch(case: PlannedRun) -> Progress:
            return progress.begin(" ".join(case.label))

        try:
            with progress:
                for results in run_matrix(request, plan, pool, out, watch):
                    yield results, out
        except InputError as error:
            if not isinstance(error.__cause__, NotSaved):
                raise
            yield error.__cause__.results, out
            raise InputError(f"{error} {_rescue(error.__cause__.results, out)}") from error


def _rescue(results: Results, out: Path) -> str:
    """The temporary folder is often on another disk."""
    with contextlib.suppress(OSError):
        spare = Path(tempfile.mkdtemp(prefix="crosscheck-"))
        save_results(results, spare)
        return f"All finished runs are saved in {spare / RESULTS_FILE}."
    return f"The last run is only in the summary; those before it are in {out / RESULTS_FILE}."


@contextlib.contextmanager
def writing_report(results: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"The report cannot be written ({error}). The results are safe in {results}. "
            "Free some space, then make the report with `crosscheck report`."
        ) from error


def publish(results: Results, out: Path) -> None:
    """Writes the report of one matrix, and prints its summary even if that fails."""
    try:
        with writing_report(out):
            write_reports([(results, out)], out)
    finally:
        print_summary(Terminal(), results, out)
