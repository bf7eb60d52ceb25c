"""`crosscheck nightly`: adds a night to a history, and says what changed."""

import contextlib
import functools
import os
import shutil
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from crosscheck._config import given_options, matrices
from crosscheck._report import expanded, load_sources, merged_status
from crosscheck._running import matrix, with_run_options
from harness._history.results import Entry, Night, Review, machine_name
from harness._history.review import SAME_NIGHT, configuration, names_for, review, with_regressions
from harness._history.store import (
    NIGHTS,
    RUNS,
    listing,
    load_nights,
    make_entry,
    make_night,
    moment,
    save_night,
)
from harness._request import build_request
from harness._results import Results
from harness._store import FILE_NAME, load_results, output_folder, save_results
from reference._errors import InputError, suggestion
from reports._evidence import copy_evidence
from reports._files import PAGE, write_reports
from reports._nightly import print_night, write_history
from reports._output import Output
from reports._terminal import print_summary

Source = tuple[Results, Path]


def nightly(options: Namespace) -> int:
    history, given = expanded(options.history), given_options(options)
    if options.add and (given or options.config):
        raise InputError(
            "--add runs nothing, so it takes neither --config nor run's options. Leave them out."
        )
    if options.out and expanded(options.out).resolve() == history.resolve():
        raise InputError("--out and --history would both write index.html. Give --out another folder.")
    with _writing(history):
        retired = _known(options.retire or [], history)
        if options.add:
            added = _add(load_sources(options.add), history, retired)
        else:
            added = [_run(matrices(options.config and expanded(options.config), given), history, retired)]
        found = _update(history, added)
        index = max(index for index, night in enumerate(found.nights) if night.name in added)
        if options.out:
            out, folder = output_folder(options.out, FILE_NAME), history / RUNS / found.nights[index].name
            shutil.copytree(folder, out, dirs_exist_ok=True)
    print_night(Output(), found, index, history / PAGE)
    return merged_status(
        with_regressions(found, index, [each.results for each in found.nights[index].entries])
    )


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


def _run(tables: Sequence[Namespace], history: Path, retired: Sequence[str]) -> str:
    """The night is saved after every run, so that a kill loses only the run in progress."""
    requests = [with_run_options(build_request(each), each) for each in tables]
    night = make_night((), retired, tag=os.urandom(6).hex())
    entries: list[Entry] = []
    latest = None
    try:
        for number, (request, table) in enumerate(zip(requests, tables, strict=True)):
            folder = functools.partial(_made, _folder(history, night, number, len(tables)))
            for latest in matrix(request, table.machine, folder):
                # While matrices are still to come, their runs are not missing.
                so_far = replace(latest[0], complete=latest[0].complete and table is tables[-1])
                entries[number:] = [make_entry(so_far, discovered=not request.devices)]
                with contextlib.suppress(OSError):  # The last save reports a full disk.
                    save_night(replace(night, entries=tuple(entries)), history)
            assert latest
            entries[number] = make_entry(latest[0], discovered=not request.devices)
        save_night(replace(night, entries=tuple(entries)), history)
    except (KeyboardInterrupt, InputError, OSError):
        if latest and latest[0].runs:
            print_summary(Output(), *latest)
        # Otherwise yesterday's page would stand for tonight.
        if entries:
            with contextlib.suppress(OSError):
                _update(history, [night.name])
        raise
    return night.name


def _add(sources: Sequence[Source], history: Path, retired: Sequence[str]) -> list[str]:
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
    """A new night starts after a long gap, or when a machine repeats a configuration."""
    nights: list[list[Entry]] = []
    seen: set[object] = set()
    for entry in sorted(entries, key=lambda each: moment(each.results.environment.started or "")):
        about = entry.results.environment
        its = {(machine_name(about), configuration(run)) for run in entry.results.runs}
        first = nights[-1][0].results.environment if nights else about
        if not nights or its & seen or moment(about.started or "") - moment(first.started or "") > SAME_NIGHT:
            nights.append([])
            seen = set()
        nights[-1].append(entry)
        seen |= its
    return nights


def _update(history: Path, added: Sequence[str]) -> Review:
    """Writes the reports of the `added` nights, then the history's own."""
    before = listing(history)
    found = review(*load_nights(history))
    if missing := set(added) - {night.name for night in found.nights}:
        raise OSError(f"{NIGHTS}/{missing.pop()}.json cannot be read back")
    for index, night in enumerate(found.nights):
        if night.name in added:
            _report_night(history, found, index)
    write_history(found, history)
    # Another writer may have added a night since, and had its page replaced by this older one.
    while (now := listing(history)) != before:
        before = now
        write_history(found := review(*load_nights(history)), history)
    return found


def _report_night(history: Path, found: Review, index: int) -> None:
    night = found.nights[index]
    out = history / RUNS / night.name
    # A night of several matrices that was cut short in its first has one entry, but numbered folders.
    count = len(night.entries) + (out / "1").is_dir()
    folders = [_folder(history, night, number, count) for number in range(len(night.entries))]
    full = []
    for entry, folder in zip(night.entries, folders, strict=True):
        try:
            loaded = load_results(folder)
        except (OSError, ValueError):  # `runs/` may be cleared at any time.
            loaded = entry.results
        whole = len(loaded.runs) == len(entry.results.runs)
        full.append(replace(loaded, complete=entry.results.complete) if whole else entry.results)
    results = with_regressions(found, index, full)
    for each, folder in zip(results, folders, strict=False):
        if (folder / FILE_NAME).exists():
            save_results(each, folder)
    write_reports(list(zip(results, folders + [out] * len(results), strict=False)), out)
