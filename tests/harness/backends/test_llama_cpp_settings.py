"""llama.cpp with the options that people give it, and runs that its normal arithmetic ruins."""

import json
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from ggml_builds import build_fault_library, require_build
from ggml_runs import checked
from gguf_models import write_model, write_transformer
from helpers import ROOT, crosscheck, saved, small

from harness.backends.llama_cpp.build import Build
from harness.checks.base import ForwardCall
from harness.checks.logits.origin import Origin
from harness.checks.logits.remedies import find_remedy
from harness.checks.logits.ruin import Ruin
from harness.core import RunOptions
from harness.ggml import CACHE_TYPES, Kernels, LlamaSettings, Node, variable_notes
from harness.runner import build_request
from reference import InputError
from reference.loading import write_gguf


@pytest.fixture(scope="module")
def build():
    return require_build()


def run(build, folder, *arguments, **variables):
    options = ("--llama-cpp", build, "--device", "cpu", "--tokens", "2", "--out", "out")
    done = crosscheck("run", *options, *arguments, cwd=folder, env=os.environ | variables)
    assert done.returncode in (0, 1, 3), done.stderr
    return done, saved(folder / "out")["runs"][0]


@pytest.mark.parametrize(
    ("options", "variables", "message"),
    [
        ({"cache_type_k": "q4_k"}, {}, "--cache-type-k cannot be 'q4_k'.*q8_0"),
        ({"cache_type_v": ""}, {}, "--cache-type-v cannot be ''"),
        ({}, {"LLAMA_ARG_FLASH_ATTN": "yes"}, "LLAMA_ARG_FLASH_ATTN cannot be 'yes'"),
        (
            {"flash_attn": "off"},
            {"LLAMA_ARG_CACHE_TYPE_V": "q8_0"},
            "TYPE_V is q8_0, but --flash-attn is off",
        ),
        ({"flash_attn": "on", "engine": "torch"}, {}, "--flash-attn is only for llama.cpp"),
        ({"cache_type_k": "q8_0", "engine": None}, {}, "--cache-type-k is only for llama.cpp"),
    ],
)
def test_bad_settings(monkeypatch, options, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=message):
        build_request(RunOptions(**{"engine": "llama.cpp"} | options))


def test_a_flag_wins_over_its_variable_and_other_variables_are_named(monkeypatch):
    for name, value in {"CACHE_TYPE_K": "nonsense", "FLASH_ATTN": "1", "ROPE_SCALE": "secret"}.items():
        monkeypatch.setenv(f"LLAMA_ARG_{name}", value)
    options = RunOptions(cache_type_k="Q8_0")
    assert LlamaSettings.chosen_by(options) == LlamaSettings("q8_0", "f16", "on")
    used, ignored = variable_notes(options)
    assert used == "--flash-attn is on, from the variable LLAMA_ARG_FLASH_ATTN."
    assert ignored.startswith("Not applied: LLAMA_ARG_ROPE_SCALE. ")
    assert build_request(RunOptions(model=("rwkv4-tiny",))).workloads  # Other engines ignore them.


@pytest.mark.slow
def test_every_cache_type_passes_with_every_node_checked(build, tmp_path):
    path = write_transformer(tmp_path / "m.gguf", types=("F16",), head=64)
    settings = [LlamaSettings(k, v, "on") for k, v in zip(CACHE_TYPES, CACHE_TYPES[::-1], strict=True)]
    settings += [LlamaSettings("q4_1", "f16", "off"), LlamaSettings("bf16", "f32", "off")]
    results = checked(build, "cpu", [f"{path}=={x.flags(LlamaSettings())}" for x in settings])
    for asked, result in zip(settings, results, strict=True):
        assert (result["status"], result["findings"], result["layers"]["steps_not_judged"]) == ("pass", [], 0)
        assert LlamaSettings.recorded_in(result["settings"]) == asked
        assert result["settings"]["flash_attn_used"] == (asked.flash_attn == "on")
        assert "That is the cost of all rounding" in result["notes"][0]
    drift = {x.cache_type_k: max(r["layers"]["logit_drift"]) for x, r in zip(settings, results, strict=True)}
    assert drift["q4_0"] > 10 * drift["bf16"]


@pytest.mark.slow
def test_a_wrong_backend_is_not_blamed_on_the_cache(build, tmp_path):
    path, cache = write_model(tmp_path, "keys"), "--cache-type-k q4_0 --cache-type-v q8_0"
    faults = {
        "gain FLASH_ATTN_EXT __fattn__-1 0 1.01": "ggml.FLASH_ATTN_EXT",
        "short-sum SET_ROWS * 0": "ggml.SET_ROWS",
        "gain MUL_MAT attn_inp_k_rot 0 1.01": "ggml.MUL_MAT",
    }
    cases = [f"{path}={fault}={cache}" for fault in faults]
    results = checked(build, "cpu", cases, build_fault_library(tmp_path))
    found = [[(x["code"], x["op"]) for x in result["findings"]] for result in results]
    assert found == [[("wrong_values", op)] for op in faults.values()]


RUINED = [
    (
        "keys",
        "--cache-type-k q4_0",
        "__fattn__-0",
        "the q4_0 key cache",
        "Use --cache-type-k q8_0 (-ctk q8_0)",
    ),
    ("keys", "--cache-type-k q4_0 --flash-attn off", "kq_soft_max-0", "the q4_0 key cache", "layers 0, 2."),
    ("values", "--cache-type-v q4_0", "__fattn__-1", "the q4_0 value cache", "Use --cache-type-v q4_1"),
    ("sums", "--prompt-tokens 256", "__fattn__-0", "flash attention", "Use --flash-attn off (-fa off)"),
    (
        "activations",
        "--prompt-tokens 72",
        "ffn_gate-1",
        "the arithmetic for Q8_0 weights",
        "blk.1.ffn_up.weight in F16",
    ),
]


@pytest.mark.slow
def test_ruin_is_an_error_with_its_cause_and_a_remedy(build, tmp_path):
    cases = [f"{write_model(tmp_path, name)}=={options}" for name, options, *_ in RUINED]
    results = checked(build, "cpu", cases)
    for (*_, site, blame, advice), result in zip(RUINED, results, strict=True):
        (finding,) = result["findings"]
        place, rest = finding["message"].split(": ", 1)
        assert (result["status"], finding["severity"], finding["code"]) == (
            "fail",
            "error",
            "ruined_by_setting",
        )
        assert (site in place, rest.startswith(blame), advice in rest) == (True, True, True), finding
    # Large batches sum in fp32, and go through BLAS, which does not round activations.
    late, only_in_decode = (result["findings"][0] for result in results[3:])
    assert (late["phase"], late["position"]) == ("prefill", 256 - 8)
    assert (only_in_decode["phase"], only_in_decode["position"]) == ("decode", 72)

    (overflow,) = checked(build, "cpu", [tmp_path / "sums.gguf==--prompt-tokens 512"])[0]["findings"]
    assert (overflow["code"], overflow["site"]) == ("not_finite", "__fattn__-0")
    assert re.search("fp16, which ends at 65,504.* Use --flash-attn off", overflow["message"])

    cured = ["keys.gguf==--cache-type-k q8_0", "values.gguf==--cache-type-v q4_1"]
    cured += ["sums.gguf==--prompt-tokens 256 --flash-attn off"]
    assert {x["status"] for x in checked(build, "cpu", [tmp_path / case for case in cured])} == {"pass"}


@pytest.mark.slow
def test_a_variable_ruins_a_run_in_any_check_and_a_flag_overrides_it(build, tmp_path):
    model, variable = ("--model", write_model(tmp_path, "keys")), {"LLAMA_ARG_CACHE_TYPE_K": "q4_0"}
    for checks in ("layers,tokens,speed", "tokens", "speed"):
        done, result = run(build, tmp_path, *model, "--checks", checks, **variable)
        errors = [x for x in result["findings"] if x["severity"] == "error"]
        assert (done.returncode, [x["code"] for x in errors]) == (1, ["ruined_by_setting"]), done.stdout
        assert (errors[0]["op"], result["settings"]["cache_type_k"]) == ("ggml.FLASH_ATTN_EXT", "q4_0")
        assert "from the variable LLAMA_ARG_CACHE_TYPE_K" in done.stdout or "layers" not in checks
    done, result = run(build, tmp_path, *model, "--checks", "layers", "--cache-type-k", "f16", **variable)
    assert (done.returncode, result["findings"], "variable" in done.stdout) == (0, [], False)


@pytest.mark.slow
def test_the_suites_and_the_nightly_take_the_settings(build, tmp_path):
    options = ["--model", write_model(tmp_path, "keys"), "--llama-cpp", build, "--device", "cpu"]
    options += ["--checks", "layers", "--tokens", "2"]
    suite = [
        sys.executable,
        "-m",
        "pytest",
        "suites/",
        "-p",
        "no:cacheprovider",
        f"--out={tmp_path / 'suite'}",
    ]
    joined = map("=".join, zip(options[::2], map(str, options[1::2]), strict=True))
    done = subprocess.run([*suite, *joined, "--cache-type-k=q4_0"], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, "the q4_0 key cache ruins" in done.stdout) == (1, True)

    nights = [
        crosscheck("nightly", *options, "--history", "history", "--cache-type-k", cache, cwd=tmp_path)
        for cache in ("q4_0", "f16")
    ]
    assert nights[0].returncode == 1
    assert "not known to be fixed" in nights[1].stdout


def test_a_cache_type_that_does_not_fit_the_model_is_unsupported(build, tmp_path):
    (result,) = checked(build, "cpu", [f"{write_model(tmp_path, 'odd heads')}==--cache-type-k q8_0"])
    assert result["status"] == "unsupported"
    assert result["reason"].startswith("cannot use --cache-type-k q8_0: K cache type q8_0 with block size 32")


def test_a_model_with_no_attention_says_that_the_settings_do_nothing(build, tmp_path):
    (result,) = checked(build, "cpu", [f"{write_model(tmp_path, '7')}==--cache-type-k q4_0"])
    assert (result["status"], result["notes"][0]) == (
        "pass",
        "This model has no attention, so --cache-type-k q4_0 changes nothing.",
    )


IN_PROCESS = """
import dataclasses, json, sys
from pathlib import Path
from harness.backends import LLAMA_CPP_BACKEND, Candidate
from harness.backends.llama_cpp import tracing
from harness.checks.logits.ggml import GgufSequence
from harness.core import EngineFailure
from harness.workloads import GgufSource, load_model

def loaded(path, backend="cpu", **settings):
    engine, model = LLAMA_CPP_BACKEND.make_engine(), load_model(GgufSource(Path(path)), 0)
    engine.start(Candidate("cpu", "", llama_cpp=sys.argv[1], **settings))
    if backend != "cpu":  # Every node then seems to run on that backend.
        kernels = dataclasses.replace(engine._device.kernels, backend=backend)
        engine._device = dataclasses.replace(engine._device, kernels=kernels)
        tracing.runs_on_cpu = lambda buffer: False
    engine.load(model)
    return GgufSequence(model, engine)

names, reads = [], []
quantised = {"cache_type_k": "q4_0", "cache_type_v": "q4_1"}
for settings in ({}, quantised, {"cache_type_k": "bf16", "flash_attn": "off"}):
    sequence = loaded(sys.argv[2], **settings)
    sequence.read([3, 4, 5], lambda node, y: names.append(node.name))
    reads.append(sequence.read([6]).tolist())
try:
    loaded(sys.argv[3], "metal")
except EngineFailure as failure:
    print(json.dumps([reads, names.count("l_out-1"), failure.verdict, failure.detail]))
"""


def test_the_exact_pass_ignores_the_settings_and_metal_refuses_small_heads(build, tmp_path):
    write_gguf(small("7", width=64, head=32), tmp_path / "rwkv.gguf", "fp32")
    command = [sys.executable, "-c", IN_PROCESS, build, write_model(tmp_path, "keys"), tmp_path / "rwkv.gguf"]
    reads, observed, verdict, detail = json.loads(subprocess.check_output(command))
    assert np.allclose(reads[1:], reads[0], rtol=0, atol=1e-9)
    assert (observed, verdict) == (3, "unsupported")
    assert "only with heads of 64, and this model's have 32" in detail


COUNTING_BUFFERS = """
import atexit, os, runpy, sys
sys.argv.pop(0)
sys.path.insert(0, os.path.dirname(sys.argv[0]))
import ggml
call, held = ggml.Library.__call__, set()

def counted(self, signature, *args):
    result = call(self, signature, *args)
    if "alloc_ctx_tensors" in signature:
        held.add(result)
    if "buffer_free" in signature:
        held.remove(args[0])
    return result and not ("supports_op" in signature and os.environ.get("REFUSE")) and result

ggml.Library.__call__ = counted
atexit.register(lambda: held and os.abort())
runpy.run_path(sys.argv[0], run_name="__main__")
"""
"""Runs a repro, and aborts at exit if it still holds a buffer, as Metal does."""


@pytest.mark.slow
def test_the_repro_of_a_quantised_write_works_and_frees_its_buffers(build, tmp_path):
    planted = build_fault_library(tmp_path) | {"GGML_FAULT": "short-sum SET_ROWS * 0"}
    options = ("--model", write_model(tmp_path, "qwen3"), "--checks", "layers", "--cache-type-k", "q4_0")
    _, result = run(build, tmp_path, *options, **planted)
    script = [sys.executable, "-c", COUNTING_BUFFERS, tmp_path / "out" / result["findings"][0]["repro"]]
    statuses = [subprocess.run(script, env=os.environ | x).returncode for x in (planted, {}, {"REFUSE": "1"})]
    assert statuses == [1, 0, 2]


@pytest.mark.parametrize(
    "said", ["version: 7423 (87f31d8)", "version: 0.4.1-dev (build 7423, commit 87f31d8)"]
)
def test_the_version_is_read_from_stderr(tmp_path, said):
    (program := tmp_path / "llama-cli").write_text(f"#!/bin/sh\necho 'Vulkan version: 1.3\n{said}' >&2\n")
    program.chmod(0o755)
    found = Build.__new__(Build)
    found.ggml = SimpleNamespace(path=tmp_path / "libllama.so.0.4.1", has=lambda name: False)
    assert found.version == "b7423 (87f31d8)"


@pytest.mark.parametrize(
    ("ruined", "severity"),
    [
        ((), None),
        ((500,), "warning"),
        (range(900, 904), "error"),
        ((1000, 1001), "error"),
        (range(0, 1000, 9), "warning"),
    ],
)
def test_ruin_at_some_positions_never_passes(ruined, severity):
    shares = np.full(1002, 0.24)
    shares[list(ruined)] = 0.51
    assert severity_of(shares) == severity


def severity_of(shares, active_experts=1, **settings):
    model, engine = (
        SimpleNamespace(vocab=2, active_experts=active_experts),
        SimpleNamespace(settings=lambda: settings),
    )
    ruin = Ruin(SimpleNamespace(model=model, engine=engine))
    ruin.restart()
    ruin.keep([ForwardCall([0] * length, None) for length in (1000, 1, 1)], np.zeros((1002, 2)))
    finding = ruin.finding(shares, explains=False)
    return finding and finding.severity


@pytest.mark.parametrize("coarse", [{"cache_type_v": "q4_0"}, {"active_experts": 0.25}])
def test_only_4_bits_or_experts_may_cost_over_a_quarter(coarse):
    assert severity_of(np.full(1002, 0.3), cache_type_k="q8_0") == "error"
    assert [severity_of(np.full(1002, share), **coarse) for share in (0.49, 0.51)] == [None, "error"]


@pytest.mark.parametrize(
    ("errors", "blame", "advice"),
    [
        (
            {},
            "ggml's rounding",
            "No remedy was found. These did not help: --cache-type-k f16; --flash-attn off;",
        ),
        ({"--cache-type-k f16": 0.45}, "ggml's rounding", "No remedy was found."),
        (
            {"--cache-type-k f16": np.nan},
            "ggml's rounding",
            "No remedy was found. These did not help: --flash",
        ),
        ({"--cache-type-k f16": 0.2}, "the q5_1 key cache", "Use --cache-type-k f16 (-ctk f16)."),
        ({"--cache-type-k f16": 0.2, "--flash-attn off": 0.1}, "flash attention", "Use --flash-attn off"),
    ],
)
def test_only_what_helped_is_blamed_and_advised(errors, blame, advice):
    origin = Origin(Node("ADD", "ADD", b"", (), None, Kernels("cpu")), 0, 1.0)
    found = find_remedy(lambda flags: errors.get(flags, 0.9), LlamaSettings("q5_1"), True, [origin], None)
    assert (found[0], found[1][: len(advice)]) == (blame, advice)
