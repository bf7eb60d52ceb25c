import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from helpers import ROOT, crosscheck, saved
from reporting import page

from harness.core import Finding, OpResult, Run
from suites import test_rwkv

QUICK = ("--model", "rwkv4-tiny", "--tokens", "3", "--prompt-tokens", "4", "--repro-seconds", "0")
ON_CPU = (*QUICK, "--device", "cpu", "--dtype", "fp16", "--checks", "layers,tokens,speed")


@pytest.fixture
def suites(tmp_path):
    def run(*arguments):
        command = [sys.executable, "-m", "pytest", "suites/", "-p", "no:cacheprovider", "-v", *arguments]
        return subprocess.run([*command, f"--out={tmp_path}"], cwd=ROOT, capture_output=True, text=True)

    return run


def test_an_honest_device_passes(suites, tmp_path):
    done = suites(*ON_CPU)
    assert done.returncode == 0, done.stdout
    for check in ("layers", "tokens", "speed"):
        assert f"[rwkv4-tiny-cpu-fp16-{check}] PASSED" in done.stdout
    assert (saved(tmp_path)["complete"], len(saved(tmp_path)["runs"])) == (True, 1)
    assert "The run passed" in page(tmp_path).text


def test_a_failure_carries_the_diagnosis(suites, tmp_path):
    done = suites(*ON_CPU, "--fault", "projection-gain")
    assert done.returncode == 1
    assert "mismatch: blocks.1.ffn.key, token 0: the result is wrong" in done.stdout
    assert "Root cause, mismatch: blocks.1.ffn.key" in done.stdout
    assert "mismatch at blocks.1.ffn.key" in page(tmp_path).text


@pytest.mark.skipif(torch.backends.mps.is_available(), reason="this machine has MPS")
def test_asking_for_an_absent_device_is_never_green(suites):
    done = suites("--device", "mps")
    assert done.returncode == 1
    assert "mps is unavailable: " in done.stdout
    assert "PASSED" not in done.stdout
    assert "SKIPPED" not in done.stdout


def test_a_missing_op_is_never_green(suites):
    done = suites(*ON_CPU, "--fault", "no-cumsum", "-k", "tokens")
    assert done.returncode == 1
    assert "Not checked (tokens)" in done.stdout


def test_bad_input_is_a_usage_error(suites):
    done = suites("--model", "missing.pth")
    assert done.returncode == pytest.ExitCode.USAGE_ERROR
    assert "no file or preset named" in done.stderr
    assert "Traceback" not in done.stderr + done.stdout


def test_crosscheck_suite_ignores_the_current_folders_settings(tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --no-such-option")
    (tmp_path / "conftest.py").write_text("raise SystemExit('loaded')")
    done = crosscheck("suite", *ON_CPU, "-k", "layers", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "1 passed, 2 deselected" in done.stdout
    (folder,) = (tmp_path / "crosscheck-out").iterdir()
    assert saved(folder)["runs"][0]["checks"] == {"layers": "pass"}


@pytest.mark.slow
@pytest.mark.parametrize(("arguments", "status"), [("--device meta -k layers", 3), ("--dtype fp61", 2)])
def test_crosscheck_suite_has_crosschecks_exit_statuses(tmp_path, arguments, status):
    assert crosscheck("suite", *QUICK, *arguments.split(), cwd=tmp_path).returncode == status


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strict", "status", "word"), [((), 0, "XFAIL"), (("--strict-known-bugs",), 1, "FAILED")]
)
def test_the_ops_suite_runs_by_default_and_a_known_bug_is_an_xfail(suites, strict, status, word):
    done = suites(*QUICK, "--device", "cpu", "-k", "fp16-normalize or int64-cumsum", *strict)
    assert done.returncode == status, done.stdout
    assert f"test_op[cpu-fp16-normalize] {word}" in done.stdout
    assert "test_op[cpu-int64-cumsum] PASSED" in done.stdout


_ONE_BAD_DRAW = """
import itertools, torch

numbers, real = itertools.count(), torch.multinomial
torch.multinomial = lambda p, samples: real(p, samples) if next(numbers) else p.argmin()[None]
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("option", "word"),
    [((), "XFAIL"), (("--strict-known-bugs",), "FAILED"), (("--fault", "maximum-drops-nan"), "FAILED")],
)
def test_a_known_bug_in_the_sampler_is_an_xfail(suites, tmp_path_factory, monkeypatch, option, word):
    folder = tmp_path_factory.mktemp("bug")
    (folder / "sitecustomize.py").write_text(_ONE_BAD_DRAW)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    bug = {"op": "multinomial", "devices": "cpu", "dtypes": "fp32", "torch": ">=2", "link": "the-link"}
    bug |= {"code": "zero_probability_draw", "rate": 3e-8}
    (folder / "bugs.json").write_text(json.dumps({"schema_version": 2, "bugs": [bug]}))
    options = ("--device", "cpu", "--dtype", "fp16", f"--known-bugs={folder / 'bugs.json'}", *option)
    done = suites(*QUICK, *options, "-k", "tokens", "-rx")
    assert f"[rwkv4-tiny-cpu-fp16-tokens] {word}" in done.stdout, done.stdout + done.stderr
    assert ("This is a known bug: the-link" in done.stdout) == ("--fault" not in option)


@pytest.mark.slow
def test_an_op_that_the_device_lacks_is_not_a_pass(suites):
    done = suites("--checks", "ops", "--fault", "no-int64-cumsum", "--device", "cpu", "-k", "int64-cumsum")
    assert "test_op[cpu-int64-cumsum] SKIPPED" in done.stdout


@pytest.mark.slow
def test_xdist_writes_the_results_that_run_does(suites, tmp_path):
    options = (*QUICK, "--device", "cpu", "--checks", "layers,tokens", "--fault", "projection-gain")
    done = suites(*options, "-n", "2")
    assert done.returncode == 1, done.stdout + done.stderr
    workers = re.findall(r"\[(gw\d)\].*-(fp\d\d)-", done.stdout)
    assert (len(workers), len(set(workers)), len(dict(workers))) == (4, 2, 2)
    crosscheck("run", *options, "--out", "run", cwd=tmp_path)
    ours, theirs = (
        [run | {"seconds": None, "log": None} for run in saved(folder)["runs"]]
        for folder in (tmp_path, tmp_path / "run")
    )
    assert ours == theirs
    assert saved(tmp_path)["complete"]
    assert "2 of 2 runs failed" in page(tmp_path).text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "count"),
    [
        ("--checks layers --fault op-gain:sigmoid -n 2", 2),
        ("--checks ops --fault maximum-drops-nan -k fp32-maximum", 1),
    ],
)
def test_each_failure_names_its_repro(suites, tmp_path, options, count):
    done = suites(*QUICK, "--device", "cpu", *options.split(), "--repro-seconds", "5")
    scripts = {f"repro/{number + 1}/repro.py" for number in range(count)}
    assert set(re.findall(r"^Repro: (.*)", done.stdout, re.M)) == {str(tmp_path / name) for name in scripts}
    assert {run["findings"][0]["repro"] for run in saved(tmp_path)["runs"]} == scripts


@pytest.mark.slow
def test_stopping_at_the_first_failure_leaves_results_that_say_so(suites, tmp_path):
    suites(*QUICK, "--device", "cpu", "--checks", "layers", "--fault", "abort", "-x")
    results = saved(tmp_path)
    assert (results["complete"], [run["verdict"] for run in results["runs"]]) == (False, ["crash"])
    assert "failed assertion" in (tmp_path / results["runs"][0]["log"]).read_text()


def test_a_check_that_left_calls_out_does_not_pass():
    request = SimpleNamespace(node=SimpleNamespace(user_properties=[]))
    run = Run("llama.cpp", "cpu", "fp32", "eager", "pass", checks={"layers": "pass", "tokens": "pass"})
    test_rwkv.test_check(run, "layers", request)
    run = replace(run, ops=(OpResult("ggml.SSM_SCAN", "fp32", "unchecked", 4, reason="unknown_node"),))
    test_rwkv.test_check(run, "tokens", request)
    with pytest.raises(pytest.skip.Exception, match=r"calls of ggml\.SSM_SCAN were not checked"):
        test_rwkv.test_check(run, "layers", request)


def test_a_doubt_about_the_untraced_runs_is_a_skip():
    doubt = Finding("precision", "warning", "A fused kernel may be slightly wrong.", check="layers")
    checks = {"layers": "unchecked", "tokens": "pass"}
    run = Run("llama.cpp", "cpu", "fp32", "eager", "pass", checks=checks, findings=(doubt,))
    with pytest.warns(match="fused"), pytest.raises(pytest.skip.Exception, match="Partly checked: A fused"):
        test_rwkv.test_check(run, "layers", None)
