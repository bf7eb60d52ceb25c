"""What the tests that need ../shared do under CI, with and without that folder."""

import os
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT


@pytest.mark.parametrize(
    ("folder", "status", "said"),
    [
        (None, 0, "1 tests were skipped because there is no ../shared folder"),
        ("shared", 1, "checkpoints is missing"),
        ("shared/checkpoints", 0, "1 passed"),
    ],
)
@pytest.mark.slow
def test_only_a_plain_clone_may_skip(tmp_path, folder, status, said):
    tests = tmp_path / "clone/tests"
    shutil.copytree(ROOT / "tests/support", tests / "support")
    shutil.copy(ROOT / "tests/conftest.py", tests)
    (tests / "test_one.py").write_text("def test_it(checkpoints):\n    assert checkpoints.is_dir()\n")
    if folder:
        (tmp_path / folder).mkdir(parents=True)
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-o", "pythonpath=support", "--rootdir=."],
        cwd=tests,
        env=os.environ | {"CROSSCHECK_REQUIRE_ALL": "1"},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, said in done.stdout) == (status, True), done.stdout
    assert ("\ntest_one.py::test_it\n" in done.stdout) == (folder is None)
