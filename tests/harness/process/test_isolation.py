import contextlib
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from helpers import COMMAND, crosscheck, saved

from harness.process.worker import Worker

RUN = (
    "run",
    "--model",
    "rwkv4-tiny",
    "--device",
    "cpu",
    "--prompt-tokens",
    "6",
    "--out",
    "out",
    "--repro-seconds",
    "0",
)


@pytest.mark.parametrize(
    ("fault", "verdict", "said", "logged"),
    [
        (
            "abort",
            "crash",
            "SIGABRT. Its last output was: planted fault: failed assertion",
            "failed assertion",
        ),
        ("hang", "timeout", "did not answer in 6 s", "failures.py"),
        ("out-of-memory", "crash", "ran out of memory", "allocate"),
    ],
)
@pytest.mark.slow
def test_a_failure_is_a_verdict_and_the_matrix_goes_on(tmp_path, fault, verdict, said, logged):
    done = crosscheck(*RUN, "--fault", fault, "--timeout", "6", cwd=tmp_path)
    results = saved(tmp_path / "out")
    assert (done.returncode, results["complete"]) == (1, True)
    assert "Traceback" not in done.stderr
    assert [run["verdict"] for run in results["runs"]] == [verdict] * 2
    for run in results["runs"]:
        (finding,) = run["findings"]
        assert (finding["kind"], finding["phase"]) == (verdict, "traced decode at token 6")
        assert said in finding["message"]
        assert "pass" not in run["checks"].values()
        assert logged in (tmp_path / "out" / run["log"]).read_text()


def wait_until(condition):
    for _ in range(2400):
        if condition():
            return
        time.sleep(0.05)
    pytest.fail("gave up waiting")


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name)
def test_an_interruption_leaves_no_worker_and_keeps_results(tmp_path, how):
    arguments = ["run", "--model", "rwkv4-tiny", "--device", "meta,cpu", "--dtype", "fp32", "--fault", "hang"]
    with subprocess.Popen(
        [COMMAND, *arguments, "--out", "out"],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert any("Run 2 of 2" in line for line in process.stderr)
        wait_until(lambda: psutil.Process(process.pid).children())
        workers = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(how)
        out, err = process.communicate()
    wait_until(lambda: not any(map(alive, workers)))
    results = saved(tmp_path / "out")
    assert (len(results["runs"]), results["complete"]) == (1, False)
    if how != signal.SIGKILL:
        assert (process.returncode, err.strip()) == (130, "crosscheck: interrupted.")
        assert "Interrupted" in out


@pytest.mark.slow
@pytest.mark.parametrize(
    "command", [[COMMAND], [sys.executable, "-m", "crosscheck"]], ids=["script", "module"]
)
def test_the_users_own_modules_shadow_nothing(tmp_path, command):
    for name in ("reference.py", "harness.py", "torch.py", "numpy.py", "reports/__init__.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("raise SystemExit('shadowed')")
    arguments = [*RUN, "--dtype", "fp32", "--checks", "layers", "--tokens", "1"]
    done = subprocess.run([*command, *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_printing_at_start_up_does_not_disturb_the_worker(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('hello', end='', flush=True)")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = crosscheck(*RUN, "--dtype", "fp32", "--checks", "layers", cwd=tmp_path, env=environment)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_another_devices_crashing_driver_does_not_fail_the_probes(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os, torch\ntorch.xpu.is_available = os.abort")
    arguments = ("--device", "cpu", "--dtype", "fp32", "-k", "test_op and fp32 and gather")
    done = crosscheck("suite", *arguments, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert done.returncode == 0, done.stdout
    assert "1 passed" in done.stdout


@pytest.mark.slow
def test_the_probes_go_on_in_a_new_worker_after_an_abort(tmp_path):
    arguments = (
        "--device",
        "cpu",
        "--dtype",
        "fp32",
        "--fault",
        "multinomial-aborts",
        "--repro-seconds=0",
        "-v",
    )
    done = crosscheck("suite", *arguments, "-k", "test_op and fp32 and (multinomial or gather)", cwd=tmp_path)
    assert done.returncode == 1
    assert "multinomial] FAILED" in done.stdout
    assert "was ended by SIGABRT" in done.stdout
    assert "gather] PASSED" in done.stdout


def test_a_worker_gets_keyword_arguments():
    with contextlib.closing(Worker(str, "a b c", 60)) as worker:
        assert worker.host().split(maxsplit=1) == ["a", "b c"]
