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
"""A machine with no results for this long is silent. Machines may normally report most of a day apart."""

_Trackers = dict[tuple[str, str, Hashable, int], Tracker]
"""By the engine, the device, the work, and a number that separates runs in which these three are equal."""


def review(nights: Sequence[Night], damaged: Sequence[str] = ()) -> Review:
    machines: dict[str, _Trackers] = defaultdict(dict)
    reported = defaultdict(list)
    for night in nights:
        for results in night.results:
            reported[machine_name(results.environment)].append(moment(night.started))
    companions: dict[str, set[str]] = defaultdict(set)

    for index, night in enumerate(nights):
        present: dict[str, dict[int, Entry]] = defaultdict(dict)
        for number, entry in enumerate(night.entries):
            present[machine_name(entry.results.environment)][number] = entry
        for machine, trackers in machines.items():
            for (_, device, _, _), tracker in trackers.items():
                if names_for(machine, device) & set(night.retired):
                    tracker.retire()
        for machine, entries in present.items():
            _follow(machines[machine], nights, index, entries)
            companions[machine] |= set(present)
        # Machines whose results came together before are expected together again.
        start = moment(night.started)
        for machine in {other for sender in present for other in companions[sender]} - set(present):
            if all(abs(start - time) > SAME_NIGHT for time in reported[machine]):
                for tracker in machines[machine].values():
                    if tracker.current:
                        host = tracker.points[-1].environment
                        tracker.miss(index, host, f"The machine {machine} sent no results.", gone=True)

    def silent(tracker: Tracker) -> bool:
        return moment(nights[-1].started) - moment(nights[tracker.points[-1].night].started) > SILENT_AFTER

    tracks = [
        Track(machine, tuple(tracker.points), tracker.current, silent(tracker))
        for machine, trackers in machines.items()
        for tracker in trackers.values()
    ]
    return Review(tuple(nights), tuple(tracks), tuple(damaged))


def names_for(machine: str, device: str) -> set[str]:
    """The names that `--retire` accepts for a device."""
    return {machine, f"{machine}/{device}"}


def _follow(trackers: _Trackers, nights: Sequence[Night], night: int, entries: dict[int, Entry]) -> None:
    """Gives one machine's trackers their runs of one night. `entries` is keyed by position in the night."""
    groups: dict[tuple[str, str, Hashable], dict[tuple[int, int], RunAndEnvironment]] = defaultdict(dict)
    for number, entry in entries.items():
        for index, run in enumerate(entry.results.runs):
            groups[configuration(run)][number, index] = (run, entry.results.environment)
    for key, group in groups.items():
        earlier: list[Tracker] = []
        while known := trackers.get((*key, len(earlier))):
            earlier.append(known)
        earlier.sort(key=lambda tracker: not tracker.current)
        pairs = pair(list(group.values()), [tracker.latest for tracker in earlier])
        for number, (place, latest) in enumerate(group.items()):
            if number not in pairs:
                pairs[number] = len(earlier)
                earlier.append(trackers.setdefault((*key, len(earlier)), Tracker(nights, latest)))
            tracker = earlier[pairs[number]]
            tracker.observe(night, *latest, place)
            tracker.discovered = entries[place[0]].discovered

    works, tonight = {work for _, _, work in groups}, list(entries.values())
    for (_, _, work, _), tracker in trackers.items():
        # Two matrices may take turns on one machine, so what was left out last time may be due again.
        if tracker.points[-1].night == night or tracker.retired or not (tracker.current or work in works):
            continue
        environment = _environment_for(tracker, [entry.results for entry in tonight])
        if reason := _why_gone(tracker, tonight):
            tracker.miss(night, environment, reason, gone=True)
        elif tracker.current and all(entry.results.complete for entry in tonight):
            tracker.drop(night, environment)
        elif tracker.current:
            tracker.miss(night, environment, "The night was interrupted before this run.", gone=False)


def _environment_for(tracker: Tracker, tonight: Sequence[Results]) -> Environment:
    """The environment of a missing run. Results hold only the versions of the engines that they used."""
    last, before = tracker.latest
    same_engine = (results for results in tonight if any(run.engine == last.engine for run in results.runs))
    if hosts := [results.environment for results in same_engine]:
        return next((host for host in hosts if host.torch == before.torch), hosts[0])
    return replace(tonight[0].environment, torch=before.torch, pyopencl=before.pyopencl, libraries={})


def _why_gone(tracker: Tracker, entries: Sequence[Entry]) -> str | None:
    if (last := tracker.last_present) is None:
        return None
    runs = [run for entry in entries for run in entry.results.runs if run.engine == last.engine]
    if on_device := [run for run in runs if run.device == last.device]:
        unavailable = all(run.verdict == "unavailable" for run in on_device)
        return (on_device[0].reason or "It is unavailable.") if unavailable else None
    for entry in entries:
        for absent in entry.results.absent_devices:
            if absent.device == last.device.split(":")[0]:
                return absent.reason or "It was not found."
        looked_for = tracker.discovered and any(run.engine == last.engine for run in entry.results.runs)
        if entry.discovered and entry.results.complete and looked_for:
            return "It is no longer among the devices found."
    return None


def latest_nights(history: Review, nights: Iterable[int]) -> dict[str, int]:
    """Each machine's last night among `nights`. A machine that is gone on the very last one gets that one."""
    ordered = sorted(nights)
    sent = [(results.environment, night) for night in ordered for results in history.nights[night].results]
    latest = {machine_name(environment): night for environment, night in sent}
    return latest | {track.machine: ordered[-1] for track, _ in history.on(ordered[-1])}


def latest_results(history: Review, latest: Mapping[str, int]) -> list[Results]:
    """Each machine's results of its night in `latest`, with their regressions."""
    return [
        results
        for night in sorted(set(latest.values()))
        for results in with_regressions(history, night, history.nights[night].results)
        if latest.get(machine_name(results.environment)) == night
    ]


def with_regressions(history: Review, night: int, tonight: Sequence[Results]) -> list[Results]:
    """Adds the night's regressions to its results as findings, and a run for each device that is gone.

    Machines that sent nothing get results of their own, at the end.
    """
    merged = [(results, list(results.runs)) for results in tonight]
    for track, point in history.on(night):
        if point.place:
            runs, index = merged[point.place[0]][1], point.place[1]
        elif point.findings:
            machines = [machine_name(results.environment) for results, _ in merged]
            if track.machine not in machines:
                merged.append((Results(SCHEMA_VERSION, replace(point.environment, started=None), ()), []))
            runs = merged[[*machines, track.machine].index(track.machine)][1]
            runs.append(point.run)
            index = -1
        else:
            continue
        findings = [finding for finding in runs[index].findings if finding.kind != "regression"]
        runs[index] = replace(runs[index], findings=errors_first([*findings, *point.findings]))
    return [replace(results, runs=tuple(runs)) for results, runs in merged]
