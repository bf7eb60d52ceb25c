import json
import os
import re
import subprocess
import sys

import pytest
import torch
from helpers import COMMAND, SAMPLES, crosscheck, saved
from runtimes import wheel_knows_this_processor

from crosscheck._cli import main
from harness.backends.host import Host
from harness.checks.kinds import check_layers
from harness.checks.registry import CHECKS
from harness.core import environment
from harness.core.failures import EngineFailure
from harness.core.results import Device
from harness.process.worker import Worker
from harness.sweep.probes import PROBES

QUICK = ("run", "--model", "rwkv4-tiny", "--tokens", "3", "--prompt-tokens", "4", "--out", "out")
ON_CPU = (*QUICK, "--device", "cpu", "--dtype", "fp16", "--repro-seconds", "0")


@pytest.mark.slow
def test_the_default_matrix(tmp_path):
    # As on a fresh machine, the only OpenCL driver is the one that came in a wheel.
    done = crosscheck(
        "run",
        "--tokens",
        "1",
        "--prompt-tokens",
        "1",
        cwd=tmp_path,
        env=os.environ | {"OCL_ICD_VENDORS": str(tmp_path)},
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert len(done.stdout.splitlines()) <= 24
    assert "crosscheck run --model MODEL.pth" in done.stdout
    assert re.search("rwkv7-text .*, greedy: ", done.stdout)
    (folder,) = (tmp_path / "crosscheck-out").iterdir()
    results = saved(folder)
    assert (results["schema_version"], results["complete"]) == (1, True)
    environment = results["environment"]
    assert environment["torch"] == torch.__version__ in done.stdout
    assert all(environment[key] for key in ("os", "chip", "process_arch", "chip_arch"))
    runs = [run for run in results["runs"] if run["device"] == "cpu"]
    assert [(run["model"]["version"], run["model"]["width"], run["dtype"]) for run in runs] == [
        ("7", 128, "fp32"),
        ("7", 128, "fp16"),
        ("4", 768, "fp32"),
        ("4", 768, "fp16"),
    ]
    for run in runs:
        assert (run["verdict"], run["seed"], run["settings"]["allow_tf32"]) == ("pass", 0, False)
        assert run["checks"] == {"layers": "pass", "tokens": "pass", "speed": "pass"}
        assert re.fullmatch("[0-9a-f]{16}", run["model"]["fingerprint"])
    if wheel_knows_this_processor():
        others = [run for run in results["runs"] if run["engine"] == "opencl"]
        assert [(run["verdict"], run["settings"]["half"]) for run in others] == [
            ("pass", None),
            ("pass", "storage"),
        ] * 2
        assert re.search("opencl is the CPU .*: cpu kernels, half storage", done.stdout)


@pytest.mark.slow
def test_a_trained_model_shows_its_english(checkpoints, tmp_path):
    model = checkpoints / "rwkv5.2.safetensors"
    done = crosscheck(
        "run", "--model", model, "--prompt", "It was late, and", "--device", "cpu", cwd=tmp_path
    )
    assert done.returncode == 0
    for dtype in ("fp32", "fp16"):
        assert re.search(rf"{dtype} +PASS +[\d.]+ +\S+ +[\d,.]+ +[\d,.]+", done.stdout)
        assert f"{dtype}, greedy: It was late, and the " in done.stdout


def test_a_planted_gain_is_one_finding(tmp_path):
    done = crosscheck(*ON_CPU, "--fault", "projection-gain:blocks.7.ffn.value", cwd=tmp_path)
    (run,) = saved(tmp_path / "out")["runs"]
    assert (done.returncode, run["verdict"], run["speed"]["valid"]) == (1, "fail", False)
    assert [(finding["kind"], finding["layer"], finding["site"]) for finding in run["findings"]] == [
        ("mismatch", 7, "blocks.7.ffn.value")
    ]
    assert run["findings"][0]["message"] in done.stdout


def test_a_planted_token_leaves_the_layers_passing(tmp_path):
    done = crosscheck(*ON_CPU, "--fault", "int64-min-token", cwd=tmp_path)
    (run,) = saved(tmp_path / "out")["runs"]
    assert (done.returncode, run["checks"]["layers"], run["checks"]["tokens"]) == (1, "pass", "fail")
    assert run["findings"][0]["kind"] == "invalid_token"
    assert run["generations"][0]["invalid_token"] == -9223372036854775808


def test_stale_buffers_have_no_valid_speed(tmp_path):
    done = crosscheck(*ON_CPU, "--fault", "stale-buffers", "--checks", "speed", cwd=tmp_path)
    (run,) = saved(tmp_path / "out")["runs"]
    assert (done.returncode, run["speed"]["valid"], run["findings"][0]["kind"]) == (1, False, "mismatch")
    assert "not valid" in done.stdout


def test_a_missing_op_is_named_and_is_no_pass(tmp_path):
    done = crosscheck(*ON_CPU, "--fault", "no-cumsum", cwd=tmp_path)
    (run,) = saved(tmp_path / "out")["runs"]
    assert (done.returncode, run["verdict"], run["findings"][0]["op"]) == (3, "unsupported", "aten.cumsum")
    assert run["checks"] == {"layers": "pass", "tokens": "unsupported", "speed": "pass"}


@pytest.mark.slow
def test_spellings_and_an_absent_device(tmp_path):
    spellings = "--device CPU --device cpu:0 --device META:0 --dtype half --dtype FP16,torch.float16"
    done = crosscheck(*QUICK, *spellings.split(), "--checks", "Layers", cwd=tmp_path)
    runs = saved(tmp_path / "out")["runs"]
    assert [(run["device"], run["dtype"], run["verdict"]) for run in runs] == [
        ("cpu", "fp16", "pass"),
        ("meta", "fp16", "unavailable"),
    ]
    assert done.returncode == 3
    assert "meta is unavailable: A trial op failed" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model missing.pth", "no file or preset named 'missing.pth'"),
        ("--device cdua", "Did you mean cuda?"),
        ("--device gpu", "Did you mean cuda or mps?"),
        ("--device cuda:x", "is not a device"),
        ("--device=", "--device is empty"),
        ("--dtype fp61", "It takes: fp32, fp16, bf16"),
        ("--mode compiled", "Did you mean compile?"),
        ("--checks layer", "Did you mean layers?"),
        ("--engine onnx", "It takes: torch, opencl"),
        ("--engine opencl --device cpu", "cannot run on cpu"),
        ("--device opencl:x", "Use opencl or opencl:1"),
        ("--device opncl", "Did you mean opencl?"),
        ("--opencl-half full", "It takes: auto, storage, native"),
        ("--opencl-kernels cuda", "It takes: auto, cpu, gpu"),
        ("--device opencl --fault hang", "planted in torch, which the opencl engine does not use"),
        ("--strategy mps", "rejects the strategy 'mps'"),
        ("--strategy mps --engine torch", "use --device mps"),
        ("--strategy mps --device mps", "Leave out --device"),
        ("--engine transformers --mode jit", "no jit mode"),
        ("--engine rwkv --checks ops", "without --engine"),
        ("--prompt=", "The prompt is empty"),
        ("--prompt a --prompt-tokens 3", "only one of"),
        ("--prompt-file missing.txt", "cannot be read"),
        ("--tokenizer world", "has 65,530 ids, but rwkv4-tiny has 509"),
        ("--tokens 0", "from 1 to 1,000,000"),
        ("--tokens 1000001", "from 1 to 1,000,000"),
        ("--prompt-tokens 99999999999", "from 1 to 1,000,000"),
        ("--timeout nan", "--timeout is nan"),
        ("--seed -1", "--seed is -1"),
        ("--fault projection-gain:blocks.9.att.key", "has no projection"),
        ("--fault hang --mode compile", "Compiled code bypasses"),
        ("--fault nope", "`crosscheck faults` lists them"),
        ("--fault late-upload --device cpu", "needs the simulated device"),
        ("--probes deep --checks layers", "Add ops to --checks"),
        ("--probes full", "It takes: quick, deep"),
        ("--known-bugs missing.json", "cannot be read"),
        ("--out /dev/null/out", "another folder with --out"),
    ],
)
def test_bad_input(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert main(["run", "--model", "rwkv4-tiny", *arguments.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert list(tmp_path.iterdir()) == []


def test_a_fault_of_our_own_is_exit_4(monkeypatch, capsys):
    monkeypatch.setattr("crosscheck._commands.build_request", lambda *_, **__: 1 / 0)
    assert main(["run"]) == 4
    assert "a bug in Crosscheck" in capsys.readouterr().err


def test_users_text_stays_text(checkpoints, tmp_path):
    prompt = "[red]:cat:\x1b]0;x\x07[/]"
    model = tmp_path / "[b]m\x1b[2J.safetensors"
    model.symlink_to(checkpoints / "rwkv4.safetensors")
    options = ("--device", "cpu", "--dtype", "fp32", "--checks", "tokens", "--out", "[/out]")
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = crosscheck(
        "run", "--model", model, "--prompt", prompt + "夜", *options, cwd=tmp_path, env=environment
    )
    assert done.returncode == 0
    assert r"[red]:cat:\x1b]0;x\x07[/]\u591c" in done.stdout
    assert "\x1b" not in done.stdout + done.stderr
    assert saved(tmp_path / "[/out]")["runs"][0]["prompt"] == prompt + "夜"


@pytest.mark.slow
def test_earlier_results_in_the_folder_are_kept(tmp_path):
    (tmp_path / "out").mkdir()
    for text in ("first", "second"):
        (tmp_path / "out" / "results.json").write_text(text)
        crosscheck(*QUICK, "--device", "meta", "--dtype", "fp32", cwd=tmp_path)
    assert [(tmp_path / "out" / f"results.{number}.json").read_text() for number in (1, 2)] == [
        "first",
        "second",
    ]


def test_devices(tmp_path):
    done = crosscheck("devices", "--json", cwd=tmp_path)
    devices = {device["device"]: device for device in json.loads(done.stdout)["devices"]}
    assert (done.returncode, devices["cpu"]["available"]) == (0, True)
    assert devices["cuda"]["available"] == torch.cuda.is_available()
    assert all(device["available"] or device["reason"] for device in devices.values())
    assert {"cuda", "mps"} < set(devices)


@pytest.mark.slow
def test_a_broken_torch_is_diagnosed(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "torch.py").write_text(
        "__version__ = '2.2.2'\ndef from_numpy(_): raise RuntimeError('Numpy is not available')"
    )
    done = crosscheck(
        *QUICK,
        "--dtype",
        "fp32",
        "--checks",
        "tokens",
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
    )
    assert done.returncode == 3
    assert "torch 2.2.2 cannot work with NumPy" in done.stdout


def test_rosetta_is_told_apart_from_the_chip(monkeypatch):
    answers = {"sysctl.proc_translated": "1", "kern.osproductversion": "14.5"}
    monkeypatch.setattr(environment, "command_output", lambda *command: answers.get(command[-1]))
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.setattr("platform.mac_ver", lambda: ("10.16", "", ""))
    found = environment.describe_environment({"torch": "2.2.2"}, 0)
    assert (found.process_arch, found.chip_arch, found.rosetta, found.os) == (
        "x86_64",
        "arm64",
        True,
        "macOS 14.5",
    )


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "crosscheck", "run", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--device" in done.stdout
    assert not re.search(r"\| +(torch|numpy|rich)$", done.stderr, re.M)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "variable", "value"),
    [
        ("jit", "PYTORCH_JIT", "0"),
        ("compile", "TORCHDYNAMO_DISABLE", "1"),
        ("compile", "TORCH_COMPILE_DISABLE", "1"),
    ],
)
def test_a_mode_that_is_switched_off_is_no_pass(tmp_path, mode, variable, value):
    done = crosscheck(*ON_CPU, "--mode", mode, cwd=tmp_path, env=os.environ | {variable: value})
    assert (done.returncode, saved(tmp_path / "out")["runs"][0]["verdict"]) == (3, "unsupported")
    assert variable in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [("devices", "--json"), (*ON_CPU, "--checks", "layers")])
def test_a_closed_pipe_does_not_change_the_status(tmp_path, arguments):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([COMMAND, *arguments], cwd=tmp_path, stdout=writer, stderr=writer)
    os.close(writer)
    assert done.returncode == 0


def test_the_reference_running_out_of_memory_ends_one_run_only(tmp_path, monkeypatch):
    def hungry(context):
        if context.arithmetic.dtype.name == "fp32":
            raise MemoryError
        return check_layers(context)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(CHECKS, "layers", hungry)
    assert main([*QUICK, "--device", "cpu", "--checks", "layers"]) == 1
    assert [run["verdict"] for run in saved(tmp_path / "out")["runs"]] == ["crash", "pass"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fate", "status", "verdict"), [("wedged", 1, "fail"), ("refuses floats", 3, "unsupported")]
)
def test_probes_that_could_not_run_are_never_green(tmp_path, monkeypatch, fate, status, verdict):
    real, probes = Worker.call, []

    def call(worker, method, *args):
        if method is Host.start and probes:
            return Device("cpu", False, reason="It is gone.")
        if method is Host.call_op and args[0].operands()[0].dtype != "int64":
            probes.append(args)
            if fate == "wedged":
                raise EngineFailure("timeout", "timeout", "gave no answer.")
            raise EngineFailure.unsupported("lacks it.")
        return real(worker, method, *args)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Worker, "call", call)
    monkeypatch.setattr("harness.sweep.PROBES", PROBES[:2])
    assert main(["run", "--checks", "ops", "--device", "cpu", "--dtype", "bf16", "--out", "out"]) == status
    assert saved(tmp_path / "out")["runs"][0]["verdict"] == verdict


def test_an_option_out_of_range_in_a_file_may_be_overridden(tmp_path, capsys):
    (tmp_path / "n.toml").write_text('model = "missing"\ntokens = 0')
    nightly = ["nightly", "--history", str(tmp_path / "history"), "--config", str(tmp_path / "n.toml")]
    assert main(nightly) == 2
    assert "--tokens is 0" in capsys.readouterr().err
    assert main([*nightly, "--tokens", "1"]) == 2
    assert "no file or preset named 'missing'" in capsys.readouterr().err


@pytest.mark.parametrize("code", ["import crosscheck._cli", "import harness, reports"])
def test_help_and_the_public_imports_load_nothing_heavy(code):
    modules = subprocess.check_output([sys.executable, "-c", f"{code}, sys; print(*sys.modules)"], text=True)
    assert not {"numpy", "torch", "cattrs", "reference"} & set(modules.split())


def test_the_public_functions_work_beside_a_users_own_reference_module(tmp_path):
    (tmp_path / "reference.py").write_text("MINE = True")
    code = (
        "import sys, reference, harness, reports; results = harness.load_results(sys.argv[1]);"
        "assert len(reports.dataframe(results)) == 4; assert sys.modules['reference'].MINE"
    )
    subprocess.run([sys.executable, "-c", code, SAMPLES / "results-v1.json"], cwd=tmp_path, check=True)
