"""Adds a night to a history, by running its matrices or from saved results, and has its pages written."""

import contextlib
import functools
import os
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from harness.checks import ShowProgress
from harness.core import (
    RESULTS_FILE,
    SCHEMA_VERSION,
    Results,
    RunOptions,
    SavedResults,
    copy_evidence,
    describe_environment,
    find_results,
    load_results,
    machine_name,
    output_folder,
    save_results,
)
from harness.history.changes import (
    SAME_NIGHT,
    latest_nights,
    names_for,
    review,
    with_regressions,
)
from harness.history.config import matrices
from harness.history.identity import configuration, variant
from harness.history.records import Entry, Night, Review
from harness.history.store import (
    NIGHTS,
    RUNS,
    listing,
    load_nights,
    make_entry,
    make_night,
    moment,
    save_night,
)
from harness.runner import build_request, run_matrix
from reference import InputError, suggestion


@dataclass(frozen=True)
class NightlyOptions:
    history: Path
    config: Path | None
    given: dict[str, Any]
    """The fields of `RunOptions` that were typed."""
    add: Sequence[str]
    retire: Sequence[str]
    out: Path | None


@dataclass(frozen=True)
class Reporter:
    """What a nightly needs from `reports`, which this package may not import."""

    write_reports: Callable[[Sequence[SavedResults], Path], None]
    write_history: Callable[[Review, Path, Collection[str]], None]
    print_summary: Callable[[Results, Path], None]
    show_progress: ShowProgress


def run_nightly(options: NightlyOptions, reporter: Reporter) -> tuple[Review, dict[str, int]]:
    """Returns the whole history, and for each machine the last of the nights that were added."""
    history = options.history
    if options.add and (options.given or options.config):
        raise InputError(
            "--add runs nothing, so it takes neither --config nor run's options. Leave them out."
        )
    if options.out and options.out.resolve() == history.resolve():
        raise InputError("--out and --history would both write index.html. Give --out another folder.")
    with _writing(history):
        if options.add:
            retired = _known(options.retire, history)
            added = _add(find_results(options.add), history, retired)
        else:
            added = [_start(options, reporter)]
        found = _update(history, added, reporter)
        latest = latest_nights(found, _indices(found, added))
        if options.out:
            _copy_out(history, found, latest, output_folder(options.out, RESULTS_FILE), reporter)
    return found, latest


def _indices(found: Review, names: Sequence[str]) -> list[int]:
    return [index for index, night in enumerate(found.nights) if night.name in names]


def _copy_out(history: Path, found: Review, latest: Mapping[str, int], out: Path, reporter: Reporter) -> None:
    *earlier, last = nights = sorted(set(latest.values()))
    shutil.copytree(history / RUNS / found.nights[last].name, out, dirs_exist_ok=True)
    if earlier:
        sources = [
            (results, folder)
            for night in nights
            for results, folder in _with_news(history, found, night)
            if latest.get(machine_name(results.environment)) == night
        ]
        reporter.write_reports(sources, out)


@contextlib.contextmanager
def _writing(history: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"The history in {history} cannot be updated ({error}). What it held is safe. "
            "Free some space, or give a folder that can be written to."
        ) from error


def _known(names: Sequence[str], history: Path) -> Sequence[str]:
    tracks = review(load_nights(history)[0]).tracks if names else ()
    known = {name for track in tracks for name in names_for(track.machine, track.points[0].run.device)}
    for name in names:
        if name not in known:
            raise InputError(
                f"--retire: the history has no {name!r}.{suggestion(name, known)} "
                f"It has: {', '.join(sorted(known)) or 'nothing yet'}."
            )
    return names


def _folder(history: Path, night: Night, number: int, of: int) -> Path:
    folder = history / RUNS / night.name
    return folder / str(number + 1) if of > 1 else folder


def _made(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _start(options: NightlyOptions, reporter: Reporter) -> str:
    """A night that cannot start is recorded too. Otherwise yesterday's page would stand for tonight."""
    history, given, tag = options.history, options.given, os.urandom(6).hex()
    machine = given.get("machine")
    try:
        tables = matrices(options.config, given)
        machine = tables[0].machine
        return _run(tables, history, make_night((), _known(options.retire, history), tag), reporter)
    except (Exception, KeyboardInterrupt) as error:
        with contextlib.suppress(OSError):
            stored = listing(history)
            if stored and not any(path.stem.endswith(tag) for path in stored):
                _record_no_start(history, machine, tag, str(error) or type(error).__name__, reporter)
        raise


def _record_no_start(history: Path, machine: str | None, tag: str, why: str, reporter: Reporter) -> None:
    about = describe_environment({}, None, machine)
    entry = make_entry(Results(SCHEMA_VERSION, about, (), complete=False), discovered=False)
    night = replace(make_night([entry], tag=tag), not_started=why)
    save_night(night, history)
    _update(history, [night.name], reporter)


def _run(tables: Sequence[RunOptions], history: Path, night: Night, reporter: Reporter) -> str:
    """The night is saved after every run, so that a kill loses only the run in progress."""
    requests = list(map(build_request, tables))
    entries: list[Entry] = []
    latest = None
    try:
        for number, (request, table) in enumerate(zip(requests, tables, strict=True)):
            folder = functools.partial(_made, _folder(history, night, number, len(tables)))
            for latest in run_matrix(request, folder, reporter.show_progress):
                # While matrices are still to come, their runs are not missing.
                so_far = replace(latest[0], complete=latest[0].complete and table is tables[-1])
                entries[number:] = [make_entry(so_far, discovered=not request.devices)]
                with contextlib.suppress(OSError):  # The last save reports a full disk.
                    save_night(replace(night, entries=tuple(entries)), history)
            assert latest
            entries[number] = make_entry(latest[0], discovered=not request.devices)
        save_night(replace(night, entries=tuple(entries)), history)
    except (Exception, KeyboardInterrupt):
        if latest and latest[0].runs:
            reporter.print_summary(*latest)
        # Otherwise yesterday's page would stand for tonight.
        if entries:
            with contextlib.suppress(OSError):
                _update(history, [night.name], reporter)
        raise
    return night.name


def _add(sources: Sequence[SavedResults], history: Path, retired: Sequence[str]) -> list[str]:
    """Gives the nights that hold the results. What is in the history already is not added again."""
    known = {entry.id: night.name for night in load_nights(history)[0] for entry in night.entries}
    names, fresh = [], {}
    for results, folder in sources:
        try:
            moment(results.environment.started or "")
        except (ValueError, OverflowError):
            raise InputError(
                f"The results in {folder} do not say when they were made. Add only what a run wrote."
            ) from None
        entry = make_entry(results, discovered=bool(results.absent_devices))
        if entry.id in known:
            names.append(known[entry.id])
        else:
            fresh[entry.id] = (entry, results, folder)
    if retired and not fresh:
        raise InputError("These results are in the history already. Give --retire with the next night's.")
    groups = _by_night([entry for entry, _, _ in fresh.values()])
    for group in groups:
        night = make_night(group, retired if group is groups[-1] else ())
        for number, entry in enumerate(group):
            _, results, source = fresh[entry.id]
            folder = _made(_folder(history, night, number, len(group)))
            copy_evidence(results.runs, source, folder)
            save_results(results, folder)
        save_night(night, history)
        names.append(night.name)
    return names


def _by_night(entries: Sequence[Entry]) -> list[list[Entry]]:
    """A new night starts after a long gap, or when a machine repeats a run with the same flags and torch."""
    nights: list[list[Entry]] = []
    seen: set[object] = set()
    for entry in sorted(entries, key=lambda each: moment(each.results.environment.started or "")):
        about = entry.results.environment
        its = {(machine_name(about), configuration(run), variant(run, about)) for run in entry.results.runs}
        first = nights[-1][0].results.environment if nights else about
        if not nights or its & seen or moment(about.started or "") - moment(first.started or "") > SAME_NIGHT:
            nights.append([])
            seen = set()
        nights[-1].append(entry)
        seen |= its
    return nights


def _update(history: Path, added: Sequence[str], reporter: Reporter) -> Review:
    """Writes the reports of the `added` nights, then the history's own."""
    before = listing(history)
    found = review(*load_nights(history))
    if missing := set(added) - {night.name for night in found.nights}:
        raise OSError(f"{NIGHTS}/{missing.pop()}.json cannot be read back")
    indices = _indices(found, added)
    for index in indices:
        reporter.write_reports(_with_news(history, found, index), history / RUNS / found.nights[index].name)
    machines = set(latest_nights(found, indices))
    reporter.write_history(found, history, machines)
    # Another writer may have added a night since, and had its page replaced by this older one.
    while (now := listing(history)) != before:
        before = now
        reporter.write_history(found := review(*load_nights(history)), history, machines)
    return found


def _with_news(history: Path, found: Review, index: int) -> list[SavedResults]:
    """A night's results with its regressions, which are also saved in its full results."""
    night = found.nights[index]
    out = history / RUNS / night.name
    # A night of several matrices that was cut short in its first has one entry, but numbered folders.
    count = len(night.entries) + (out / "1").is_dir()
    folders = [_folder(history, night, number, count) for number in range(len(night.entries))]
    full = [_full(entry, folder) for entry, folder in zip(night.entries, folders, strict=True)]
    known = [each or entry.results for each, entry in zip(full, night.entries, strict=True)]
    results = with_regressions(found, index, known)
    for each, folder, loaded in zip(results, folders, full, strict=False):
        if loaded:
            save_results(each, folder)
    return list(zip(results, folders + [out] * len(results), strict=False))


def _full(entry: Entry, folder: Path) -> Results | None:
    """The results that `entry` is the brief of, without the runs that the history appended to them."""
    try:
        loaded = load_results(folder)
    except (OSError, ValueError):  # `runs/` may be cleared at any time.
        return None
    count = len(entry.results.runs)
    if len(loaded.runs) < count or any(run.verdict != "unavailable" for run in loaded.runs[count:]):
        return None
    return replace(loaded, runs=loaded.runs[:count], complete=entry.results.complete)
