"""One function for each command, with its name. Each calls the harness, and then the reports."""

import contextlib
import dataclasses
import functools
import json
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

from harness.backends import EnginePool, list_devices
from harness.core import (
    FORMATS,
    RESULTS_FILE,
    ExitStatus,
    Results,
    RunOptions,
    exit_status,
    expanded,
    find_results,
    given_options,
    locked,
    output_folder,
    rare_collections,
    save_or_rescue,
    writing_results,
)
from harness.diff import diff_runs
from harness.faults import FAULTS
from harness.history import NightlyOptions, Reporter, latest_results, run_nightly
from harness.process import for_exit
from harness.repro import run_planted
from harness.repro.bisect import BISECT_FILE, run_bisect
from harness.runner import (
    ALL_CHECKS,
    build_request,
    compare_trace,
    export_model,
    run_matrix,
    save_reference_trace,
)
from harness.selftest import SELFTEST_FILE, SelfTestOptions, run_selftest, selftest_device
from harness.watch.script import watch_script
from reference import InputError
from reports.files import PAGE, discard_reports, write_reports
from reports.history import print_night, write_history
from reports.terminal import (
    MatrixProgress,
    Terminal,
    plain,
    print_bisection,
    print_devices,
    print_diff,
    print_faults,
    print_merged,
    print_qualification,
    print_selftest,
    print_summary,
    print_watch,
)

_HISTORY_INCOMPLETE = (
    "This is not a pass: a night cannot be read, so a device that is gone or was failing could be missed."
)


def run(parsed: Namespace) -> int:
    return _run(_run_options(parsed), parsed.out)[0]


def _run(options: RunOptions, out: str | None) -> tuple[ExitStatus, Results, Path]:
    latest = None
    with closing(EnginePool(options.timeout)) as pool, _results_folder(out) as folder:
        with rare_collections():
            request = build_request(options, pool=pool)
        try:
            for saved in run_matrix(request, folder, _show_progress, pool):
                latest = saved
        except BaseException:
            if latest and latest[0].runs:
                # What ended the matrix matters more than a report that then cannot be written.
                with contextlib.suppress(InputError):
                    _publish(*latest)
            raise
        assert latest
        _publish(*latest)
    return exit_status([latest[0]], request.devices), *latest


def devices(parsed: Namespace) -> int:
    environment, found = list_devices(parsed.llama_cpp)
    if parsed.json:
        _print_json(environment=dataclasses.asdict(environment), devices=list(map(dataclasses.asdict, found)))
    else:
        print_devices(Terminal(), environment, found)
    return ExitStatus.of(failed=False, checked=any(device.available for device in found))


def watch(parsed: Namespace) -> int:
    with _results_folder(parsed.out) as folder:
        results, out, status = watch_script(
            parsed.script,
            parsed.arguments,
            _run_options(parsed),
            parsed.simulate,
            folder,
            parsed.is_module,
            parsed.time_budget,
            parsed.references,
            parsed.record,
        )
        try:
            save_or_rescue(results, out)
            _write_reports(results, out)
        finally:
            print_watch(Terminal(stderr=True), results, out, status)
    return status if status == ExitStatus.INTERRUPTED else exit_status([results], strict=parsed.strict)


def diff(parsed: Namespace) -> int:
    folders = [expanded(name) for name in parsed.folders]
    if parsed.out and expanded(parsed.out).resolve() in [folder.resolve() for folder in folders]:
        raise InputError("--out is one of the two runs. Give another folder for the comparison.")
    results = diff_runs(*folders)
    with _results_folder(parsed.out) as folder:
        out = folder()
        try:
            save_or_rescue(results, out)
            _write_reports(results, out)
        finally:
            print_diff(Terminal(), results, out)
    return exit_status([results], strict=parsed.strict)


def compare(parsed: Namespace) -> int:
    with _results_folder(parsed.out) as folder:
        results, out = compare_trace(
            Path(parsed.trace), _run_options(parsed), parsed.group_norm_eps, folder, _show_progress
        )
        try:
            save_or_rescue(results, out)
            _write_reports(results, out)
        finally:
            print_summary(Terminal(), results, out)
    return exit_status([results])


def trace(parsed: Namespace) -> int:
    sites, positions = save_reference_trace(Path(parsed.trace), _run_options(parsed), parsed.group_norm_eps)
    _print_line(f"{sites:,} sites at {positions:,} positions: {Path(parsed.trace)}")
    return ExitStatus.OK


def export(parsed: Namespace) -> int:
    path, dtype = export_model(parsed.out, _run_options(parsed))
    _print_line(f"{parsed.model[0]} in {dtype}, {path.stat().st_size / 1e6:,.1f} MB: {path}")
    return ExitStatus.OK


def report(parsed: Namespace) -> int:
    sources, out = find_results(parsed.folders), expanded(parsed.out)
    try:
        with locked(out):
            write_reports(sources, out)
    except OSError as error:
        raise InputError(
            f"The report cannot be written ({error}). Free some space, or give another folder with --out."
        ) from error
    everyone = [results for results, _ in sources]
    print_merged(Terminal(), everyone, out / PAGE)
    return exit_status(everyone)


def nightly(parsed: Namespace) -> int:
    history = expanded(parsed.history)
    config, out = (expanded(name) if name else None for name in (parsed.config, parsed.out))
    options = NightlyOptions(
        history, config, given_options(vars(parsed)), parsed.add or (), parsed.retire or (), out
    )
    reporter = Reporter(
        write_reports, write_history, functools.partial(print_summary, Terminal()), _show_progress
    )
    review, latest = run_nightly(options, reporter)
    print_night(Terminal(), review, latest, history / PAGE)
    status = exit_status(latest_results(review, latest))
    if review.damaged and status == ExitStatus.OK:
        _print_line(_HISTORY_INCOMPLETE, "yellow")
        return ExitStatus.NOT_CHECKED
    return status


def selftest(parsed: Namespace) -> int:
    options = SelfTestOptions(
        parsed.device,
        parsed.faults,
        parsed.correct_runs,
        not parsed.no_probes,
        parsed.model or (),
        parsed.seed,
        _simulate_as(parsed),
        not parsed.no_probes,
    )
    return _selftest(options, parsed.out)


def _selftest(options: SelfTestOptions, out: str | None) -> ExitStatus:
    with _results_folder(out, SELFTEST_FILE) as folder:
        return run_selftest(options, folder, _show_progress, functools.partial(print_selftest, Terminal()))


def qualify(parsed: Namespace) -> int:
    """The checks come first, so a device that is missing or wrong is reported as `run` would report it."""
    simulate_as = _simulate_as(parsed)
    device = selftest_device(parsed.device, simulate_as, usual=None)
    checks = RunOptions(
        device=(device,), simulate_as=simulate_as, dtype=tuple(FORMATS), checks=",".join(ALL_CHECKS)
    )
    checked, results, out = _run(checks, parsed.out)
    if all(run.verdict == "unavailable" for run in results.runs):
        return checked
    # The first two correct runs are those on the device itself. The probes have just run.
    tested = _selftest(
        SelfTestOptions(device, "sample", 2, False, (), 0, simulate_as, must_train=True), str(out)
    )
    print_qualification(Terminal(), results, checked, tested, out)
    statuses = {checked, tested}
    return ExitStatus.of(failed=ExitStatus.FAILED in statuses, checked=statuses == {ExitStatus.OK})


def faults(parsed: Namespace) -> int:
    if parsed.json:
        keys = ("name", "family", "summary", "source", "device", "dtypes", "training")
        _print_json(faults=[{key: getattr(fault, key) for key in keys} for fault in FAULTS.values()])
    else:
        print_faults(Terminal(), FAULTS.values())
    return ExitStatus.OK


def bisect(parsed: Namespace) -> int:
    say = functools.partial(_print_line, stderr=True)
    timeout = RunOptions(timeout=parsed.timeout).in_range().timeout
    with _results_folder(parsed.out, BISECT_FILE) as folder:
        found, files = run_bisect(
            parsed.script, parsed.torch, parsed.python or (), parsed.installer, timeout, folder, say
        )
    print_bisection(Terminal(), found, files)
    return ExitStatus.of(failed=False, checked=bool(found.decided))


def plant(parsed: Namespace) -> int:
    fault, model = None if parsed.fault == "none" else parsed.fault, parsed.model
    simulate_as = _simulate_as(parsed)
    status = run_planted(
        parsed.script,
        parsed.arguments,
        fault,
        (model, parsed.seed) if model else None,
        parsed.simulate,
        simulate_as,
    )
    return for_exit(status)


def _run_options(parsed: Namespace) -> RunOptions:
    return RunOptions(**given_options(vars(parsed))).in_range()


def _simulate_as(parsed: Namespace) -> str | None:
    return RunOptions(simulate_as=parsed.simulate_as).in_range().simulate_as


def _show_progress(runs: int) -> MatrixProgress:
    return MatrixProgress(Terminal(stderr=True), runs)


def _print_line(text: str, style: str = "", stderr: bool = False) -> None:
    Terminal(stderr).print(plain(text, style), soft_wrap=True)


def _print_json(**listing: object) -> None:
    Terminal().out(json.dumps({"schema_version": 1, **listing}, indent=1))


@contextlib.contextmanager
def _results_folder(named: str | None, file: str = RESULTS_FILE) -> Iterator[Callable[[], Path]]:
    """Yields a function that makes the folder, to call once the input is checked. The block locks it."""
    with contextlib.ExitStack() as stack:

        def make() -> Path:
            out = stack.enter_context(output_folder(named, file))
            if file == RESULTS_FILE:
                with writing_results():
                    discard_reports(out)
            return out

        yield make


def _write_reports(results: Results, out: Path) -> None:
    try:
        write_reports([(results, out)], out)
    except OSError as error:
        raise InputError(
            f"The report cannot be written ({error}). The results are safe in {out}. "
            "Free some space, then make the report with `crosscheck report`."
        ) from error


def _publish(results: Results, out: Path) -> None:
    """Prints the summary even if the report cannot be written."""
    try:
        _write_reports(results, out)
    finally:
        print_summary(Terminal(), results, out)
