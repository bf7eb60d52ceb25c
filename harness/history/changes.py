"""Sorts every night's runs into configurations, and finds the devices and machines that are gone."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta

from harness.core import SCHEMA_VERSION, Environment, Results, errors_first, machine_name
from harness.history.identity import RunAndEnvironment, configuration, pair
from harness.history.records import Entry, Night, Review, Track
from harness.history.store import moment
from harness.history.tracker import Tracker

SAME_NIGHT = timedelta(hours=12)
"""Results this close belong to one night, even if they were added apart."""

SILENT_AFTER = timedelta(hours=36)
"""Machines that add to a history by themselves may be most of a day apart, but not a day and a half."""

_Key = tuple[str, str, Hashable, int]
"""The engine, the device, the work, and a number among those with the same three."""


def review(nights: Sequence[Night], damaged: Sequence[str] = ()) -> Review:
    machines: dict[str, dict[_Key, Tracker]] = defaultdict(dict)
    reported = defaultdict(list)
    for night in nights:
        for entry in night.entries:
            reported[machine_name(entry.results.environment)].append(moment(night.started))
    companions: dict[str, set[str]] = defaultdict(set)

    for index, night in enumerate(nights):
        present = defaultdict(list)
        for number, entry in enumerate(night.entries):
            present[machine_name(entry.results.environment)].append((number, entry))
        for machine, trackers in machines.items():
            for (_, device, _, _), tracker in trackers.items():
                if names_for(machine, device) & set(night.retired):
                    tracker.retire()
        for machine, entries in present.items():
            _follow(machines[machine], index, entries)
            companions[machine] |= set(present)
        # Machines whose results came together before are expected together again.
        start = moment(night.started)
        for machine in {each for one in present for each in companions[one]} - set(present):
            if all(abs(start - each) > SAME_NIGHT for each in reported[machine]):
                for tracker in machines[machine].values():
                    if tracker.current:
                        about = tracker.points[-1].environment
                        tracker.miss(index, about, f"The machine {machine} sent no results.", gone=True)

    def silent(tracker: Tracker) -> bool:
        return moment(nights[-1].started) - moment(nights[tracker.points[-1].night].started) > SILENT_AFTER

    tracks = [
        Track(machine, tuple(tracker.points), tracker.current, silent(tracker))
        for machine, trackers in machines.items()
        for tracker in trackers.values()
    ]
    return Review(tuple(nights), tuple(tracks), tuple(damaged))


def names_for(machine: str, device: str) -> set[str]:
    """What a device can be retired by."""
    return {machine, f"{machine}/{device}"}


def _follow(trackers: dict[_Key, Tracker], night: int, entries: Sequence[tuple[int, Entry]]) -> None:
    groups: dict[tuple[str, str, Hashable], dict[tuple[int, int], RunAndEnvironment]] = defaultdict(dict)
    for number, entry in entries:
        for index, run in enumerate(entry.results.runs):
            groups[configuration(run)][number, index] = (run, entry.results.environment)
    for key, group in groups.items():
        earlier: list[Tracker] = []
        while known := trackers.get((*key, len(earlier))):
            earlier.append(known)
        earlier.sort(key=lambda each: not each.current)
        pairs = pair(list(group.values()), [each.last_seen for each in earlier])
        for number, (place, seen) in enumerate(group.items()):
            if number not in pairs:
                pairs[number] = len(earlier)
                earlier.append(trackers.setdefault((*key, len(earlier)), Tracker(*seen)))
            tracker = earlier[pairs[number]]
            tracker.observe(night, *seen, place)
            tracker.discovered = dict(entries)[place[0]].discovered

    works, its = {work for _, _, work in groups}, [entry for _, entry in entries]
    for (_, _, work, _), tracker in trackers.items():
        # Two matrices may take turns on one machine, so what was left out last time may be due again.
        if tracker.points[-1].night == night or tracker.retired or not (tracker.current or work in works):
            continue
        about = _environment_for(tracker, its)
        if reason := _why_gone(tracker, its):
            tracker.miss(night, about, reason, gone=True)
        elif tracker.current and all(entry.results.complete for entry in its):
            tracker.drop(night, about)
        elif tracker.current:
            tracker.miss(night, about, "The night was cut short before this run.", gone=False)


def _environment_for(tracker: Tracker, entries: Sequence[Entry]) -> Environment:
    """Of a run that is missing. Results know only the versions of the engines that they asked."""
    last, before = tracker.last_seen
    everyone = [entry.results for entry in entries]
    if same := [each.environment for each in everyone if any(run.engine == last.engine for run in each.runs)]:
        return next((each for each in same if each.torch == before.torch), same[0])
    return replace(everyone[0].environment, torch=before.torch, pyopencl=before.pyopencl, libraries={})


def _why_gone(tracker: Tracker, entries: Sequence[Entry]) -> str | None:
    if (last := tracker.last_present) is None:
        return None
    runs = [run for entry in entries for run in entry.results.runs if run.engine == last.engine]
    if its := [run for run in runs if run.device == last.device]:
        unavailable = all(run.verdict == "unavailable" for run in its)
        return (its[0].reason or "It is unavailable.") if unavailable else None
    for entry in entries:
        for absent in entry.results.absent_devices:
            if absent.device == last.device.split(":")[0]:
                return absent.reason or "It was not found."
        looked_for = tracker.discovered and any(run.engine == last.engine for run in entry.results.runs)
        if entry.discovered and entry.results.complete and looked_for:
            return "It is no longer among the devices found."
    return None


def latest_nights(found: Review, nights: Iterable[int]) -> dict[str, int]:
    """Each machine's last among `nights`. One that is gone on the last of them all has that."""
    ordered = sorted(nights)
    latest = {
        machine_name(entry.results.environment): night
        for night in ordered
        for entry in found.nights[night].entries
    }
    return latest | {track.machine: ordered[-1] for track, _ in found.on(ordered[-1])}


def latest_results(found: Review, latest: Mapping[str, int]) -> list[Results]:
    """Each machine's results of its night in `latest`, with their regressions."""
    return [
        results
        for night in sorted(set(latest.values()))
        for results in with_regressions(found, night, [each.results for each in found.nights[night].entries])
        if latest.get(machine_name(results.environment)) == night
    ]


def with_regressions(found: Review, night: int, results: Sequence[Results]) -> list[Results]:
    """The night's `results`, with its regressions as findings, and a run for each that is gone.

    Machines that sent nothing follow, with results of their own.
    """
    everyone = list(results)
    runs = [list(each.runs) for each in results]
    for track, point in found.on(night):
        if point.place:
            number, index = point.place
        elif point.findings:
            machines = [machine_name(each.environment) for each in everyone]
            if track.machine not in machines:
                machines.append(track.machine)
                everyone.append(Results(SCHEMA_VERSION, replace(point.environment, started=None), ()))
                runs.append([])
            number = machines.index(track.machine)
            index = len(runs[number])
            runs[number].append(point.run)
        else:
            continue
        run = runs[number][index]
        findings = [*(each for each in run.findings if each.kind != "regression"), *point.findings]
        runs[number][index] = replace(run, findings=errors_first(findings))
    return [replace(each, runs=tuple(its)) for each, its in zip(everyone, runs, strict=True)]
