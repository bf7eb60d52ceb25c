"""What `crosscheck selftest` and `crosscheck faults` print."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from harness.faults import Fault
from harness.runner import ScoredRun, SelfTest
from reports.terminal.output import plain, table_of
from reports.terminal.summary import machine

_STYLES = {"caught": "green", "passed": "green", "not run": "yellow"}


def print_faults(console: Console, faults: Iterable[Fault]) -> None:
    for family, members in itertools.groupby(faults, lambda fault: fault.family):
        console.print(plain(family, "bold"))
        for fault in members:
            needs = [fault.device, *(fault.dtypes if len(fault.dtypes) == 1 else ())]
            only = f" ({', '.join(filter(None, needs))} only)" if any(needs) else ""
            console.print(plain(f"  {fault.name}: {fault.summary}{only}."), soft_wrap=True)
            console.print(
                plain(f"    {fault.source or 'No one report: a common kind of fault'}", "dim"),
                soft_wrap=True,
            )


def print_selftest(console: Console, result: SelfTest, file: Path) -> None:
    console.print(machine(result.environment))
    for table in (_faults(result.faults), _variants(result.honest), _rates(result)):
        if table.row_count:
            console.print(table, "")
    console.print(*_notes(result), plain(f"Results: {file}"), sep="\n", soft_wrap=True)


def _name(scored: ScoredRun) -> str:
    return scored.name + " (simulated)" * scored.simulated


def _faults(faults: Sequence[ScoredRun]) -> Table:
    table = table_of("fault", "fp32", "fp16", "found as")
    for name, group in itertools.groupby(faults, _name):
        runs = {each.dtype: each for each in group}
        cells = [
            plain(runs[dtype].outcome, _STYLES.get(runs[dtype].outcome, "bold red")) if dtype in runs else "-"
            for dtype in ("fp32", "fp16")
        ]
        found = [each.finding for each in runs.values() if each.finding]
        places = dict.fromkeys(f"{each.kind} {each.site or each.op or ''}".strip() for each in found)
        table.add_row(plain(name), *cells, plain("; ".join(places)))
    return table


def _variants(honest: Sequence[ScoredRun]) -> Table:
    table = table_of("honest variant", "passed", "false alarms", "not run", "highest own error")
    for name in dict.fromkeys(map(_name, honest)):
        runs = [each for each in honest if _name(each) == name]
        counts = (
            sum(each.outcome == outcome for each in runs) for outcome in ("passed", "false alarm", "not run")
        )
        errors = [each.own_error for each in runs if each.own_error is not None]
        table.add_row(plain(name), *map(str, counts), f"{max(errors):.3g}" if errors else "-")
    return table


def _share(flags: Sequence[bool]) -> str:
    return f"{sum(flags)} of {len(flags)}" if flags else "-"


def _rates(result: SelfTest) -> Table:
    faults, honest = (
        [each for each in runs if each.outcome != "not run"] for runs in (result.faults, result.honest)
    )
    sited = [each for each in faults if each.expected_site]
    table = table_of("rule", "caught", "of those with a site", "located", "false alarms")
    table.add_row(
        "Crosscheck",
        _share([each.outcome == "caught" for each in faults]),
        _share([each.outcome == "caught" for each in sited]),
        _share([each.located for each in sited]),
        _share([each.outcome == "false alarm" for each in honest]),
    )
    for rule in dict.fromkeys(rule for each in faults + honest for rule in each.rivals):
        caught, with_site, alarms = (
            _share([each.rivals[rule] for each in runs if each.rivals]) for runs in (faults, sited, honest)
        )
        table.add_row(plain(rule), caught, with_site, "-", alarms)
    return table


def _notes(result: SelfTest) -> Iterator[Text]:
    runs = (*result.faults, *result.honest)
    for each in runs:
        if each.outcome not in _STYLES or (
            each.outcome == "caught" and each.expected_site and not each.located
        ):
            outcome = f"expected at {each.expected_site}" if each.outcome == "caught" else each.outcome
            heading = f"{each.name}, {each.model} {each.device} {each.dtype}, seed {each.seed}: {outcome}."
            yield plain(heading, "bold red") + plain(f" {each.finding.message}" if each.finding else "")
    skipped = [each.reason for each in runs if each.outcome == "not run"]
    for reason in dict.fromkeys(skipped):
        yield plain(f"{skipped.count(reason)} not run, and in no rate: {reason}", "yellow")
    if any(each.outcome == "false alarm" for each in runs):
        yield plain("An alarm is false only if the device is sound. `crosscheck run` on it says more.")
    if not result.complete:
        yield plain("Interrupted: the rates cover only the runs listed.", "yellow")
