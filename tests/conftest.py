import pytest
import torch
from helpers import NO_SHARED, shared
from hypothesis import settings

from harness.backends.base import Candidate
from harness.backends.pytorch import flags
from reference import threads

settings.register_profile("seeded", deadline=None, derandomize=True, database=None, max_examples=30)
settings.load_profile("seeded")

# The models are tiny and the tests run side by side, so more threads would only wait for each other.
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def checkpoints():
    return shared("checkpoints")


@pytest.fixture
def three_threads(monkeypatch):
    blas, _ = threads._blas()
    monkeypatch.setattr(threads, "_blas", lambda: (blas, 3))


@pytest.fixture(autouse=True)
def _reset_flags():
    yield
    flags.apply(Candidate("cpu", "fp32"))


def pytest_terminal_summary(terminalreporter):
    skipped = [
        report for report in terminalreporter.stats.get("skipped", ()) if NO_SHARED in str(report.longrepr)
    ]
    if skipped:
        terminalreporter.section(f"{len(skipped)} tests were skipped because {NO_SHARED}", yellow=True)
        for name in sorted(report.nodeid for report in skipped):
            terminalreporter.write_line(name)
