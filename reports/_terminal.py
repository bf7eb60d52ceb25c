"""The summary that ends a run, and the table of devices."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.console import Console
from rich.text import Text

from harness._results import Device, Environment, Finding, Generation, Results, Run
from reports._op_table import op_counts, op_tables
from reports._output import plain, table_of

_STYLES = {"pass": "green", "unsupported": "yellow", "unavailable": "yellow", "warning": "yellow"}
_FINDINGS_IN_ALL = 4
_TEXT_LENGTH = 160
_WORTH_A_MENTION = 1.2


def machine(environment: Environment) -> Text:
    process = f"{environment.process_arch}{' under Rosetta' if environment.rosetta else ''}"
    versions = {"torch": environment.torch, "pyopencl": environment.pyopencl}
    libraries = " and ".join(f"{name} {version}" for name, version in versions.items() if version)
    return plain(f"{libraries or 'No usable engine'} on {environment.chip} ({process})", "bold")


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
    table = table_of("model", "device", "dtype", "verdict", "own error", "drift", "prefill t/s", "decode t/s")
    for run in results.runs:
        verdict = plain(run.verdict.upper(), _STYLES.get(run.verdict, "bold red"))
        if run.simulated:
            verdict = plain(f"{run.verdict} (simulated)", "yellow" if run.verdict == "pass" else "bold red")
        table.add_row(plain(_model(run)), plain(run.device), run.dtype, verdict, *_errors(run), *_speeds(run))
    console.print(machine(results.environment))
    console.print(table)
    for table in op_tables(results.runs):
        console.print()
        console.print(table)
    for paragraph in (_findings(results.runs, folder), _texts(results.runs), _closing(results, folder)):
        if lines := list(paragraph):
            console.print()
            # Left to the terminal to wrap, so that paths and site names can be copied whole.
            console.print(*lines, sep="\n", soft_wrap=True)


def _model(run: Run) -> str:
    return run.model.name.removesuffix(".safetensors").removesuffix(".pth") if run.model else "ops"


def _label(run: Run) -> str:
    return f"{_model(run)} {run.device} {run.dtype}"


def _errors(run: Run) -> tuple[str, str]:
    if run.layers is None:
        return "-", "-"
    own, drifts = run.layers.own_error, run.layers.logit_drift
    drift = "inf" if None in drifts else f"{max(each or 0 for each in drifts):.0e}"
    return "inf" if own is None else f"{own:.3g}", drift


def _speeds(run: Run) -> list[Text]:
    if run.speed is None:
        return [plain("-"), plain("-")]
    rates = [run.speed.prefill_tok_s or 0, run.speed.decode_tok_s or 0]
    shown = [f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}" for rate in rates]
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
            yield from finding_lines(_label(run), finding, folder)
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
    """What each model wrote, on the last runs: the devices other than the CPU come last."""
    readable = [(run, each) for run in runs for each in run.generations if each.text]
    for run, generation in readable[-4:]:
        yield plain(f"{_label(run)}, {_how(generation)}: ", "bold") + _continuation(run, generation)


def _how(generation: Generation) -> str:
    return "sampled" if generation.sampling else "greedy"


def _continuation(run: Run, generation: Generation) -> Text:
    prompt, text = run.prompt or "", generation.text or ""
    start = prompt if len(prompt) <= 32 else "…" + prompt[-31:]
    return plain(start, "dim") + plain(text if len(text) <= _TEXT_LENGTH else text[:_TEXT_LENGTH] + "…")


def _closing(results: Results, folder: Path) -> Iterator[Text]:
    runs = results.runs
    passed = [run for run in runs if run.verdict == "pass"]
    if faults := {run.fault for run in runs if run.fault}:
        yield plain(f"The fault {', '.join(faults)} was planted: this is no verdict on the device.", "yellow")
    if not results.complete:
        yield plain("Interrupted: the runs not listed were not checked.", "yellow")
    if simulated := dict.fromkeys(run.device for run in runs if run.simulated):
        yield plain(f"Simulated, so no verdict on real hardware: {', '.join(simulated)}.", "yellow")
    if passed:
        names = dict.fromkeys(name for run in passed for name in run.checks)
        checks = [name for name in names if all(run.checks.get(name, "pass") == "pass" for run in passed)]
        covered = [
            f", in {run.mode} mode, on {run.prompt_tokens:,} + {run.tokens:,} tokens"
            for run in passed
            if run.model
        ]
        yield plain(
            f"{len(passed)} of {len(runs)} runs passed ({', '.join(checks) or 'in part'})"
            + "".join(covered[:1])
            + "."
        )
        if any(run.checks[name] != "pass" for run in passed for name in run.checks):
            yield plain("Not every check reached a verdict: see `checks` in results.json.", "yellow")
    yield from op_counts(runs)
    yield from _opencl_devices(runs)
    yield from _careless_timers(runs)
    if limit := next((run.layers.own_error_limit for run in runs if run.layers), None):
        yield plain(f"Own error is in units of honest rounding: over {limit:g} is a fault.")
    if results.absent_devices:
        absent = ", ".join(device.device for device in results.absent_devices)
        yield plain(f"Not checked, as absent: {absent}. `crosscheck devices` says why.")
    if len(passed) == len(runs) and {run.model.preset for run in runs if run.model} == {True}:
        best = next(
            (run for run in passed if "cpu" not in (run.device, (run.device_type or "").lower())), passed[0]
        )
        yield plain("This covers only these presets on these versions. To check your own model:")
        yield plain(f"  crosscheck run --model MODEL.pth --device {best.device}")
    yield plain(f"Results: {folder / 'results.json'}")


def _careless_timers(runs: Sequence[Run]) -> Iterator[Text]:
    claims = [
        (claimed / run.speed.decode_tok_s, claimed, run.speed.decode_tok_s, _label(run))
        for run in runs
        if run.speed and run.speed.decode_tok_s and (claimed := run.speed.decode_unsynchronised_tok_s)
    ]
    if claims and max(claims)[0] > _WORTH_A_MENTION:
        _, claimed, true, label = max(claims)
        yield plain(
            f"Without waiting for the device, {label} would claim {claimed:,.0f} t/s, not {true:,.0f}."
        )


def _opencl_devices(runs: Sequence[Run]) -> Iterator[Text]:
    """The name `opencl` does not say whether a GPU was checked, or how fp16 was computed."""
    ran = [run for run in runs if run.engine == "opencl" and run.flags]
    halves = {run.device: run.flags["half"] for run in ran if run.flags.get("half")}
    for device, run in {run.device: run for run in ran}.items():
        how = [f"{run.flags['kernels']} kernels"]
        how += (
            [{"native": "native half", "storage": "half storage"}[str(halves[device])]]
            if device in halves
            else []
        )
        how += ["fast-math"] if run.flags["fast_math"] else []
        yield plain(
            f"{device} is the {run.device_type} {run.device_name}, driver {run.driver}: {', '.join(how)}."
        )
