"""The summary that ends `crosscheck watch`."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console
from rich.text import Text

from harness.core import Results, Run
from reports.terminal.output import plain
from reports.terminal.summary import finding_lines, machine, where_saved

_MOST_FINDINGS = 5


def print_watch(console: Console, results: Results, folder: Path, script_status: int) -> None:
    lines = [machine(results.environment)]
    for run in results.runs:
        lines += _device(run, folder)
    if not any(each.status != "unchecked" for run in results.runs for each in run.ops):
        lines.append(plain("No op was judged, so this is no pass.", "yellow"))
    if faults := {run.fault for run in results.runs if run.fault}:
        lines.append(
            plain(f"The fault {faults.pop()} was planted: this is no verdict on the device.", "yellow")
        )
    if script_status:
        how = "was interrupted" if script_status == 130 else f"ended with status {script_status}"
        lines.append(plain(f"The script {how}. Only the ops before that were watched.", "yellow"))
    console.print("", *lines, where_saved(folder), sep="\n", soft_wrap=True)


def _device(run: Run, folder: Path) -> Iterator[Text]:
    not_checked: Counter[tuple[str, str | None]] = Counter()
    for each in run.ops:
        if each.status == "unchecked":
            not_checked[each.op, each.detail] += each.cases
    calls = sum(each.cases for each in run.ops)
    verdict = f"{run.verdict} (simulated)" if run.simulated else run.verdict.upper()
    style = "bold red" if run.errors else "green" if verdict == "PASS" else "yellow"
    counts = (
        f". {calls - not_checked.total():,} of {calls:,} calls were judged, against torch in fp64 on the CPU."
    )
    yield plain(f"{run.device}: ") + plain(verdict, style) + plain(counts)
    for finding in run.findings[:_MOST_FINDINGS]:
        yield from finding_lines(run.device, finding, folder)
    if len(run.findings) > _MOST_FINDINGS:
        yield plain(f"{len(run.findings) - _MOST_FINDINGS} more findings are in results.json.")
    for (op, reason), count in not_checked.most_common():
        yield plain(f"Not judged: {op} × {count:,}, as {reason}.", "yellow")
    for each in run.ops:
        if each.status == "right" and each.detail:
            yield plain(f"Right, but {each.detail}: {each.op} in {each.dtype} × {each.cases:,}.")
