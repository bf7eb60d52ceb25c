import pytest
import torch
from helpers import ROOT, require
from hypothesis import settings

from harness.backends.base import Candidate
from harness.backends.pytorch import flags

settings.register_profile("seeded", deadline=None, derandomize=True, database=None, max_examples=30)
settings.load_profile("seeded")

# The models are tiny and the tests run side by side, so more threads would only wait for each other.
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def checkpoints():
    folder = ROOT.parent / "shared" / "checkpoints"
    require(folder.is_dir(), f"the trained checkpoints are not in {folder}")
    return folder


@pytest.fixture(autouse=True)
def _reset_flags():
    yield
    flags.apply(Candidate("cpu", "fp32"))
