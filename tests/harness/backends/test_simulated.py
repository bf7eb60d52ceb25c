"""The simulated device. Torch cannot unregister one, so each test has a process of its own."""

import subprocess
import sys

from helpers import crosscheck, saved

QUICK = ("--model", "rwkv4-tiny", "--tokens", "2", "--prompt-tokens", "3", "--dtype", "fp16")

BEHAVIOUR = """
from unittest import mock
import pytest, torch
from harness.backends.simulated.device import install

install()
x = torch.arange(6.0, device="sim")
assert x.device.type == "sim"
x[2:].view(2, 2).t().mul_(2)
assert x.tolist() == [0, 1, 4, 6, 8, 10]
with pytest.raises(TypeError, match="float64"):
    x.double()
with pytest.raises(RuntimeError, match="same device"):
    x + torch.ones(6)
for wait in (torch.sim.synchronize, x.cpu, x[0].item):
    with mock.patch("time.sleep") as sleep:
        x + x
        assert not sleep.called
        wait()
        assert sleep.called
"""


def test_it_behaves_as_an_accelerator():
    done = subprocess.run([sys.executable, "-c", BEHAVIOUR], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_suites_pass_on_it_and_say_that_it_is_simulated(tmp_path):
    done = crosscheck(
        "suite", *QUICK, "--device", "sim", "-k", "test_check or sort or fp16-to_", cwd=tmp_path
    )
    assert (done.returncode, "9 passed" in done.stdout) == (0, True), done.stdout
    assert "sim is simulated, so this says nothing about real hardware." in done.stdout


def test_right_when_traced_and_wrong_when_timed(tmp_path):
    done = crosscheck(
        "run", *QUICK, "--fault", "wrong-when-timed", "--out", "out", "--repro-seconds", "0", cwd=tmp_path
    )
    (run,) = saved(tmp_path / "out")["runs"]
    assert (run["device"], run["simulated"], run["speed"]["valid"]) == ("sim", True, False)
    assert run["checks"] == {"layers": "pass", "tokens": "pass", "speed": "fail"}
    assert run["speed"]["decode_unsynchronised_tok_s"]
    assert "FAIL (simulated, planted fault)" in done.stdout
