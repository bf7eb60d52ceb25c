"""The summary that ends a run, and the table of devices."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from harness.backends import backend_named
from harness.core import Device, Environment, Finding, Results, Run
from reports import words
from reports.generations import Span, show
from reports.terminal.ops import op_counts, op_tables
from reports.terminal.output import STYLES, plain, table_of
from reports.view import ResultsView, make_view

_STYLES = {"pass": "green", "unsupported": "yellow", "unavailable": "yellow", "warning": "yellow"}
_FINDINGS_IN_ALL = 4
_TEXTS_IN_ALL = 4
_TEXT_LENGTH = 160
_WORTH_A_MENTION = 1.2


def machine(environment: Environment, without_engine: str = "No usable engine") -> Text:
    process = f"{environment.process_arch}{' under Rosetta' if environment.rosetta else ''}"
    libraries = " and ".join(words.versions(environment))
    name = f"{environment.machine}: " if environment.machine else ""
    return plain(f"{name}{libraries or without_engine} on {environment.chip} ({process})", "bold")


def where_saved(folder: Path) -> Text:
    if (folder / "index.html").exists():
        return plain(f"Report: {folder / 'index.html'} (results.json is beside it)")
    return plain(f"Results: {folder / 'results.json'}")


def print_devices(console: Console, environment: Environment, devices: Sequence[Device]) -> None:
    table = table_of("device", "available", "details")
    for device in devices:
        about = ", ".join(part for part in (device.name, device.type, device.platform, device.driver) if part)
        extensions = device.extensions and f"Extensions: {' '.join(device.extensions)}"
        details = Text("\n").join(plain(part) for part in (about, device.reason, extensions) if part)
        available = plain("yes", "green") if device.available else plain("no", "yellow")
        table.add_row(plain(device.device + (":0" if device.index == 0 else "")), available, details)
    console.print(machine(environment), table)


def print_summary(console: Console, results: Results, folder: Path) -> None:
    """Call it once the report is written, so that it can point there."""
    engines = ["engine"] * any(map(words.engine_name, results.runs))
    speeds = ["prefill t/s", "decode t/s"] * any(run.speed for run in results.runs)
    places = ["device", "dtype"] * (not all(run.strategy for run in results.runs))
    table = table_of("model", *engines, *places, "verdict", "own error", "drift", *speeds)
    for run in results.runs:
        engine = [words.engine_name(run) or run.engine] * len(engines)
        table.add_row(
            *map(plain, (words.model_name(run), *engine, *[run.device, run.dtype][: len(places)])),
            _verdict(run, results.environment),
            words.own_error(run),
            words.drift(run),
            *_speeds(run)[: len(speeds)],
        )
    usable = dict.fromkeys(run.engine for run in results.runs if run.verdict != "unavailable")
    names = [name if backend_named(name).runs_model else "A saved trace, checked" for name in usable]
    console.print(machine(results.environment, " and ".join(names) or "No usable engine"))
    console.print(table)
    for table in op_tables(results.runs):
        console.print()
        console.print(table)
    runs = results.runs
    for paragraph in (_findings(runs, folder), _texts(runs), _engine_notes(runs), _closing(results, folder)):
        if lines := list(paragraph):
            console.print()
            # Left to the terminal to wrap, so that paths and site names can be copied whole.
            console.print(*lines, sep="\n", soft_wrap=True)


def merged_table(sheet: ResultsView) -> Table:
    table = table_of("run", "verdict", "own error", "drift", "prefill t/s", "decode t/s")
    for row in sheet.rows:
        verdict = plain(row.standing.words, STYLES[row.standing.tone])
        table.add_row(
            plain(row.label), verdict, words.own_error(row.run), words.drift(row.run), *_speeds(row.run)
        )
    return table


def print_merged(console: Console, everyone: Sequence[Results], page: Path) -> None:
    sheet = make_view(everyone)
    lines = [plain(f"{sheet.headline.words}.", STYLES[sheet.headline.tone])]
    lines += [plain(f"Root cause, in {row.label}: {row.why}") for row in sheet.failed[:1]]
    coverages = dict.fromkeys(row.run.coverage for row in sheet.rows if row.run.verdict == "pass")
    lines += [plain(line, "yellow") for line in (*sheet.doubts, *coverages, *sheet.caveats) if line]
    console.print(merged_table(sheet), "")
    console.print(*lines, plain(f"Report: {page}"), sep="\n", soft_wrap=True)


def _verdict(run: Run, environment: Environment) -> Text:
    style = "bold red" if run.errors else _STYLES.get(run.verdict, "bold red")
    if run.simulated or words.is_virtual(run, environment):
        caveat = "simulated" if run.simulated else "virtual"
        return plain(f"{run.verdict} ({caveat})", "yellow" if style == "green" else style)
    return plain(run.verdict.upper() + " (coarse)" * bool(run.coverage and run.verdict == "pass"), style)


def _speeds(run: Run) -> list[Text]:
    if run.speed is None:
        return [plain("-"), plain("-")]
    shown = map(words.rate, (run.speed.prefill_tok_s, run.speed.decode_tok_s))
    return [plain(rate) if run.speed.valid else plain(f"({rate})", "strike") for rate in shown]


def _findings(runs: Sequence[Run], folder: Path) -> Iterator[Text]:
    """Each run's root cause, errors before warnings, for as many runs as fit."""
    reasons = {run.device: run.reason for run in runs if run.verdict == "unavailable"}
    for device, reason in reasons.items():
        yield plain(f"{device} is unavailable: ", "yellow") + plain(reason or "")

    troubled = sorted((run for run in runs if run.findings), key=lambda run: not run.errors)
    left = sum(len(run.findings) for run in troubled)
    for run in troubled[:_FINDINGS_IN_ALL]:
        for finding in _chosen(run, _FINDINGS_IN_ALL // len(troubled)):
            yield from finding_lines(words.label(run), finding, folder)
            left -= 1
        if run.log and run.verdict != "pass":
            yield plain(f"  The worker's output: {folder / run.log}")
    if left:
        yield plain(f"{left} more {'findings are' if left > 1 else 'finding is'} in results.json.")

    doubts = dict.fromkeys(run.speed.invalid_because for run in runs if run.speed and not run.speed.valid)
    if doubts:
        yield plain(f"A speed in brackets is not valid: {'; '.join(map(str, doubts))}.")


def finding_lines(label: str, finding: Finding, folder: Path) -> Iterator[Text]:
    yield plain(f"{label}: {finding.kind} ({finding.severity})", _STYLES.get(finding.severity, "bold red"))
    yield plain(f"  {finding.message}")
    yield from (plain(f"  Saved: {folder / name}") for name in finding.files)
    if finding.repro:
        yield plain(f"  Repro of {finding.op}, with a draft issue beside it: {folder / finding.repro}")


def _chosen(run: Run, room: int) -> list[Finding]:
    """The first finding of each kind, which tells more than the first few of one kind."""
    firsts: dict[str, Finding] = {}
    for finding in run.findings:
        firsts.setdefault(finding.kind, finding)
    return list(firsts.values())[: max(1, room)]


def _texts(runs: Sequence[Run]) -> Iterator[Text]:
    """What each model wrote: on the runs that failed, or else the last, as the CPU comes first."""
    readable = [(run, each) for run in runs for each in run.generations if each.text or each.bad]
    chosen = sorted(readable, key=lambda each: bool(each[0].errors))[-_TEXTS_IN_ALL:]
    for run, generation in chosen:
        shown, prompt = show(generation), run.prompt or ""
        start = "" if shown.ids else prompt if len(prompt) <= 32 else "…" + prompt[-31:]
        how = ("sampled" if generation.sampling else "greedy") + " ids" * shown.ids
        yield plain(f"{words.label(run)}, {how}: ", "bold") + plain(start, "dim") + _marked(shown.spans)
        if shown.reference is not None and (
            shown.parts_at is not None or generation.invalid_token is not None
        ):
            theirs = plain(words.clipped(shown.reference, _TEXT_LENGTH))
            yield plain("  the reference writes: ", "bold") + plain(start, "dim") + theirs
    if any(generation.bad for _, generation in chosen):
        yield plain("The reference rules out the tokens between » and «.")


def _marked(spans: Sequence[Span]) -> Text:
    text, room = Text(), _TEXT_LENGTH
    for span in spans:
        part = words.clipped(span.text, room)
        text += plain(f"»{part}«", "bold red") if span.bad else plain(part)
        if (room := room - len(span.text)) < 0:
            break
    return text


def _engine_notes(runs: Sequence[Run]) -> Iterator[Text]:
    for note in dict.fromkeys(note for run in runs for note in run.notes):
        yield plain(f"Note: {note}")
    for run in runs:
        if run.quantisation:
            yield plain(f"{words.label(run)}: {words.quantisation(run.quantisation)}")


def _closing(results: Results, folder: Path) -> Iterator[Text]:
    runs = results.runs
    passed = [run for run in runs if run.verdict == "pass"]
    if faults := {run.fault for run in runs if run.fault}:
        yield plain(f"The fault {', '.join(faults)} was planted: this is no verdict on the device.", "yellow")
    if not results.complete:
        yield plain("Interrupted: the runs not listed were not checked.", "yellow")
    if simulated := dict.fromkeys(run.device for run in runs if run.simulated):
        yield plain(f"Simulated, so no verdict on real hardware: {', '.join(simulated)}.", "yellow")
    if virtual := dict.fromkeys(run.device for run in runs if words.is_virtual(run, results.environment)):
        yield plain(f"A virtual machine's GPU, so no verdict on a real Mac: {', '.join(virtual)}.", "yellow")
    if passed:
        names = dict.fromkeys(name for run in passed for name in run.checks)
        checks = [name for name in names if all(run.checks.get(name, "pass") == "pass" for run in passed)]
        covered = [
            f", in {run.mode} mode" * backend_named(run.engine).runs_model
            + f", on {' + '.join(f'{each:,}' for each in (run.prompt_tokens, run.tokens) if each)} tokens"
            for run in passed
            if run.model and (run.prompt_tokens or run.tokens)
        ]
        yield plain(
            f"{len(passed)} of {len(runs)} runs passed ({', '.join(checks) or 'in part'})"
            + "".join(covered[:1])
            + "."
        )
        yield from (plain(each, "yellow") for each in dict.fromkeys(run.coverage for run in passed) if each)
        if any(run.checks[name] != "pass" for run in passed for name in run.checks):
            yield plain("Not every check reached a verdict: see `checks` in results.json.", "yellow")
    yield from op_counts(runs)
    for engine in dict.fromkeys(run.engine for run in runs):
        yield from map(plain, backend_named(engine).describe([run for run in runs if run.engine == engine]))
    yield from _careless_timers(runs)
    if limits := [run.layers.own_error_limit for run in runs if run.layers and run.layers.steps_judged]:
        yield plain(f"Own error is in units of honest rounding: over {limits[0]:g} is a fault.")
    if results.absent_devices:
        absent = ", ".join(device.device for device in results.absent_devices)
        yield plain(f"Not checked, as absent: {absent}. `crosscheck devices` says why.")
    presets = {run.model.preset for run in runs if run.model and backend_named(run.engine).runs_model}
    if len(passed) == len(runs) and presets == {True}:
        best = next(
            (run for run in passed if "cpu" not in (run.device, (run.device_type or "").lower())), passed[0]
        )
        yield plain("This covers only these presets on these versions. To check your own model:")
        yield plain(f"  {words.own_model_command(best)}")
    yield where_saved(folder)


def _careless_timers(runs: Sequence[Run]) -> Iterator[Text]:
    claims = [
        (claimed / run.speed.decode_tok_s, claimed, run.speed.decode_tok_s, words.label(run))
        for run in runs
        if run.speed and run.speed.decode_tok_s and (claimed := run.speed.decode_unsynchronised_tok_s)
    ]
    if claims and max(claims)[0] > _WORTH_A_MENTION:
        _, claimed, true, label = max(claims)
        yield plain(
            f"Without waiting for the device, {label} would claim {claimed:,.0f} t/s, not {true:,.0f}."
        )
