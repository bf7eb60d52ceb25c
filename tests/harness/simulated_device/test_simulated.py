"""The simulated device. Torch cannot unregister one, so each test has a process of its own."""

import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, crosscheck, saved

from harness import load_results

QUICK = ("--model", "rwkv4-tiny", "--tokens", "2", "--prompt-tokens", "3", "--dtype", "fp16")

BEHAVIOUR = """
from unittest import mock
import pytest, torch
from harness.simulated_device.device import install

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


@pytest.mark.slow
def test_the_suites_pass_on_it_and_say_that_it_is_simulated(tmp_path):
    done = crosscheck(
        "suite", *QUICK, "--device", "sim", "-k", "test_check or sort or fp16-to_", cwd=tmp_path
    )
    assert (done.returncode, "9 passed" in done.stdout) == (0, True), done.stdout
    assert "sim is simulated, so this says nothing about real hardware." in done.stdout


@pytest.mark.slow
def test_right_when_traced_and_wrong_when_timed(tmp_path):
    done = crosscheck(
        "run", *QUICK, "--fault", "wrong-when-timed", "--out", "out", "--repro-seconds", "0", cwd=tmp_path
    )
    (run,) = saved(tmp_path / "out")["runs"]
    assert (run["device"], run["simulated"], run["speed"]["valid"]) == ("sim", True, False)
    assert run["checks"] == {"layers": "pass", "tokens": "pass", "speed": "fail"}
    assert run["speed"]["decode_unsynchronised_tok_s"]
    assert "FAIL (simulated, planted fault)" in done.stdout


@pytest.mark.slow
def test_the_checks_on_mps_and_cuda_as_simulated():
    tests = Path(__file__).with_name("on_the_device.py")
    done = subprocess.run([sys.executable, "-m", "pytest", tests], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.slow
def test_a_repro_is_made_and_checked_under_the_same_simulation(tmp_path):
    options = ("--simulate-as", "mps", "--fault", "stale-buffers", "--checks", "layers", "--out", "out")
    done = crosscheck("run", *QUICK, *options, "--repro-seconds", "3", cwd=tmp_path)
    (run,) = load_results(tmp_path / "out").runs
    assert (done.returncode, run.device, run.simulated, run.simulated_as) == (1, "sim", True, "mps")
    assert (run.findings[0].op, run.findings[0].repro) == ("aten.linear", "repro/1/repro.py")
    assert "crosscheck plant --simulate-as mps stale-buffers SCRIPT" in done.stdout
    assert (
        crosscheck("plant", "--simulate-as", "mps", "none", "out/repro/1/repro.py", cwd=tmp_path).returncode
        == 0
    )


def test_watch_fails_a_program_that_catches_an_error_at_read_back(tmp_path):
    (tmp_path / "script.py").write_text(
        "import torch\ntry:\n torch.ones(3).to('sim').sigmoid().cpu()\nexcept Exception:\n print('caught')"
    )
    options = ("--simulate-as", "mps", "--fault", "late-error", "--repro-seconds", "0", "--out", "out")
    done = crosscheck("watch", *options, "script.py", cwd=tmp_path)
    _, run = load_results(tmp_path / "out").runs
    assert (done.returncode, done.stdout, run.simulated_as) == (1, "caught\n", "mps")
    assert [(finding.kind, finding.op) for finding in run.findings] == [("crash", "aten.sigmoid")]


@pytest.mark.parametrize(
    ("arguments", "fix"),
    [
        ("run --simulate-as rocm", "Give mps or cuda"),
        ("watch --simulate-as MPS script.py", "Give mps or cuda"),
        ("run --simulate-as mps --device mps", "Use --device sim"),
        ("selftest --simulate-as mps --device cpu", "Use --device sim"),
        ("qualify", "Name the device"),
        ("qualify --device opencl", "takes a torch device"),
    ],
)
def test_a_wrong_device_is_explained(tmp_path, arguments, fix):
    done = crosscheck(*arguments.split(), cwd=tmp_path)
    assert (done.returncode, fix in done.stderr) == (2, True), done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "faults"),
    [
        ("mps", "projection-gain,lstm-grad-drops-cell"),
        ("cuda", "tail-spill,late-error,max-pool-grad-overwrites"),
    ],
)
def test_the_suites_and_a_share_of_the_self_test_pass_under_a_simulation(tmp_path, device, faults):
    done = crosscheck("suite", *QUICK, "--simulate-as", device, cwd=tmp_path)
    assert done.returncode == 0, done.stdout
    options = ("--faults", faults, "--correct-runs", "1", "--no-probes")
    done = crosscheck("selftest", "--simulate-as", device, *options, cwd=tmp_path)
    assert (done.returncode, "not run," in done.stdout) == (0, False), done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "loop"),
    [
        ("mps", "cnn-sgd"),
        ("mps", "lstm-foreach-adam"),
        ("cuda", "lstm-foreach-adam"),
        ("cuda", "decoder-grad-scaler"),
    ],
)
def test_a_training_loop_passes_under_a_simulation(tmp_path, device, loop):
    script = (ROOT / "benchmarks/training_loops.py", loop, "--device", "sim", "--steps", "2")
    done = crosscheck("watch", "--strict", "--simulate-as", device, *script, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
