"""`crosscheck suite`: pytest on the installed suites, with Crosscheck's exit statuses."""

from pathlib import Path

import pytest

import suites
from harness.core import ExitStatus


class _Failures:
    """Tells a device that was found wrong from one that could not be checked, and from a bug of ours."""

    wrong = internal_error = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.internal_error |= report.failed and report.when != "call"
        self.wrong |= report.failed and suites.NOT_CHECKED not in report.user_properties


def run_suites(arguments: list[str]) -> int:
    """Runs the installed suites, whatever pytest settings the current folder has."""
    folder = Path(suites.__file__).parent
    settings = ["-c", str(folder / "suite.ini"), f"--rootdir={folder}", f"--confcutdir={folder}"]
    failures = _Failures()
    status = pytest.main([str(folder), *settings, "-p", "suites._plugin", *arguments], plugins=[failures])
    ran = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)
    if status in ran and not failures.internal_error:
        return ExitStatus.of(failures.wrong, checked=status == pytest.ExitCode.OK)
    others: dict[int, int] = {
        pytest.ExitCode.INTERRUPTED: ExitStatus.INTERRUPTED,
        pytest.ExitCode.USAGE_ERROR: ExitStatus.BAD_INPUT,
    }
    return others.get(status, ExitStatus.INTERNAL_ERROR)
