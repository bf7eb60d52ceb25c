"""`crosscheck suite`: pytest on the installed suites, with Crosscheck's exit statuses."""

from pathlib import Path

import pytest

import suites


class _Failures:
    """Tells a device that was found wrong (1) from one that could not be checked (3)."""

    status = 3

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed and report.when != "call":
            self.status = 4
        elif report.failed and suites.NOT_CHECKED not in report.user_properties and self.status != 4:
            self.status = 1


def run_suites(arguments: list[str]) -> int:
    """Runs the installed suites, whatever pytest settings the current folder has."""
    folder = Path(suites.__file__).parent
    settings = ["-c", str(folder / "suite.ini"), f"--rootdir={folder}", f"--confcutdir={folder}"]
    failures = _Failures()
    status = pytest.main([str(folder), *settings, "-p", "suites._plugin", *arguments], plugins=[failures])
    statuses = {
        pytest.ExitCode.OK: 0,
        pytest.ExitCode.TESTS_FAILED: failures.status,
        pytest.ExitCode.INTERRUPTED: 130,
        pytest.ExitCode.USAGE_ERROR: 2,
        pytest.ExitCode.NO_TESTS_COLLECTED: 3,
    }
    return statuses.get(pytest.ExitCode(status), 4)
