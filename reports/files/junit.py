"""JUnit XML: a suite for each machine's results, and a case for each check of each run."""

from collections.abc import Iterator
from xml.etree import ElementTree

from harness.core import FAILING, is_virtual, machine_name, printable, unsettled
from reports.view import ResultsView, RunView
from reports.words import finite, label

_COUNTS = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def to_junit(sheet: ResultsView) -> str:
    root = ElementTree.Element("testsuites", name="crosscheck")
    for source, results in enumerate(sheet.results):
        suite = ElementTree.SubElement(root, "testsuite", name=printable(machine_name(results.environment)))
        rows = [row for row in sheet.rows if row.source == source]
        suite.extend([case for row in rows for case in _cases(row)])
        if not results.complete:
            suite.append(_case("crosscheck", "matrix", "error", ["Interrupted: some runs were not checked."]))
        elif not any(row.run.verdict in ("pass", *FAILING) for row in rows):
            suite.append(_case("crosscheck", "matrix", "error", ["Nothing could be checked."]))
        suite.set("time", f"{sum(finite(row.run.seconds) or 0 for row in rows):.2f}")
    for element in (root, *root):
        element.set("tests", str(len(element.findall(".//testcase"))))
        for name, tag in _COUNTS.items():
            element.set(name, str(len(element.findall(f".//testcase/{tag}"))))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def _cases(row: RunView) -> Iterator[ElementTree.Element]:
    """An absent device is an error, not a skip: viewers show a page of skips as green."""
    run = row.run
    group = row.label if row.where or row.difference else label(run)
    trouble = "failure" if run.verdict == "fail" else "error"
    unreal = run.simulated or run.fault or is_virtual(run, row.environment)
    for check, status in run.checks.items():
        own = [each for each in run.findings if each.check == check]
        lines = [f"{each.kind} ({each.severity}): {each.message}" for each in own]
        if status == "fail":
            root = [f"Root cause: {row.why}"] if row.cause not in own else []
            yield _case(group, check, trouble, root + lines)
        elif status != "pass":
            yield _case(
                group, check, "skipped", [f"{status}: {run.reason or 'it reached no verdict.'}", *lines]
            )
        elif unreal:
            yield _case(group, check, "skipped", ["No error, but no verdict on real hardware.", *lines])
        else:
            yield _case(group, check, None, [*filter(None, [run.coverage]), *lines])
    troubled = row.standing.tone == "bad" or run.verdict == "unavailable" or unsettled(run.findings)
    if troubled and "fail" not in run.checks.values():
        yield _case(group, "run", trouble, [row.why])
    elif not run.checks:
        yield _case(group, "run", None if row.standing.tone == "good" else "skipped", [row.why])


def _case(group: str, name: str, outcome: str | None, lines: list[str]) -> ElementTree.Element:
    case = ElementTree.Element("testcase", classname=printable(group), name=printable(name))
    text = "\n".join(map(printable, lines))
    if outcome:
        ElementTree.SubElement(case, outcome, message=printable(lines[0])).text = text
    elif text:
        ElementTree.SubElement(case, "system-out").text = text
    return case
