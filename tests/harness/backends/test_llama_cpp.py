"""The llama.cpp backend on a real build. Faults are planted beneath it, by ggml_faults.c."""

import json
import os
import subprocess
import sys

import ggml_batches
import ggml_ops
import gguf
import pytest
from ggml_builds import FAULTS, build_fault_library, is_named, on_lavapipe, require_build
from ggml_runs import checked
from gguf_models import FAMILIES, write_mamba, write_model, write_transformer
from helpers import crosscheck, saved

from harness.backends.llama_cpp.tracing import runs_on_cpu
from harness.core import RunOptions
from harness.runner import build_request, export_model
from reference import InputError

QUICK = ("--tokens", "2", "--out", "out")


@pytest.fixture(scope="module")
def build():
    return require_build()


@pytest.fixture(scope="module")
def planting(build, tmp_path_factory):
    return build_fault_library(tmp_path_factory.mktemp("faults"))


def run(build, folder, *arguments, variables=(), device="cpu"):
    options = ("--llama-cpp", build, "--device", device, *QUICK)
    done = crosscheck("run", *options, *arguments, cwd=folder, env=os.environ | dict(variables))
    assert done.returncode != 4, done.stderr
    return done, saved(folder / "out")["runs"] if done.returncode != 2 else []


def repro_status(folder, finding, variables=(), *arguments):
    script = [sys.executable, folder / "out" / finding["repro"], *arguments]
    return subprocess.run(script, env=os.environ | dict(variables), capture_output=True).returncode


@pytest.mark.slow
def test_every_node_of_every_family_is_checked_and_right(build, tmp_path):
    names = (*FAMILIES, "6", "7")
    results = checked(build, "cpu", [write_model(tmp_path, name) for name in names])
    for name, result in zip(names, results, strict=True):
        assert (result["status"], result["findings"], result["layers"]["steps_not_judged"]) == (
            "pass",
            [],
            0,
        ), name
    ops = {row["op"].removeprefix("ggml.") for result in results for row in result["ops"]}
    assert {"FLASH_ATTN_EXT", "MUL_MAT_ID", "ARGSORT", "SOFT_MAX", "GEGLU", "RWKV_WKV6", "RWKV_WKV7"} <= ops


def test_sequences_that_are_read_together_share_their_weights_and_keep_their_logits(build, tmp_path):
    paths = [write_model(tmp_path, name) for name in ("K quants", "qwen3moe", "qwen35")]
    output = subprocess.check_output([sys.executable, ggml_batches.__file__, build, *paths], text=True)
    dense, mixture, recurrent = map(json.loads, output.splitlines())
    for figures in (dense, mixture, recurrent):
        assert figures["logits_differ_by"] < 1e-11
        assert figures["drift_ratio"] == pytest.approx(1, abs=0.05)
        assert figures["errors"] == [[], ["Greedy generation"], ["Sampled generation"]]
    for together, alone in (dense["bytes_dequantised"], mixture["bytes_dequantised"]):
        assert 3 * together < alone


def test_the_ops_that_no_family_has(build):
    output = subprocess.check_output([sys.executable, ggml_ops.__file__, build], text=True)
    verdicts = {op: answers for op, *answers in map(json.loads, output.splitlines())}
    assert len(verdicts) > 20
    assert verdicts == {op: ["right", "wrong_values"] for op in verdicts}


@pytest.mark.slow
def test_each_fault_is_named_at_its_node_and_nowhere_else(build, planting, tmp_path):
    cases = [f"{write_model(tmp_path, fault.model)}={fault.spec}" for fault in FAULTS.values()]
    for (name, fault), result in zip(FAULTS.items(), checked(build, "cpu", cases, planting), strict=True):
        assert [is_named(fault, finding) for finding in result["findings"]] == [True], name


def test_errors_that_no_node_shows(build, planting, tmp_path):
    path = write_model(tmp_path, "qwen3")
    faults = ["fused-gain MUL_MAT ffn_up-1 0 1.5", "fused-gain MUL_MAT result_output 0 1.02"]
    faults += ["stray-write RMS_NORM norm-1 0", "stray-write FLASH_ATTN_EXT __fattn__-1 2"]
    results = checked(build, "cpu", [f"{path}={fault}" for fault in faults], planting)
    fused, slightly, overwritten, cache = (result["findings"][0] for result in results)
    assert fused["message"].startswith("Untraced run")
    assert "times as far as the traced run" in slightly["message"]
    assert results[1]["status"] == {"warning": "unchecked", "error": "fail"}[slightly["severity"]]
    assert "cache_v_l1 changed" in cache["message"]
    assert (overwritten["code"], overwritten["layer"]) == ("stray_write", 1)
    assert "l_out-0 changed" in overwritten["message"]


def test_the_untraced_runs_cover_every_token_after_a_long_prompt(build, tmp_path):
    arguments = ("--model", "rwkv7-text", "--dtype", "q4_0", "--checks", "layers")
    done, (result,) = run(build, tmp_path, *arguments, "--prompt-tokens", "72", "--tokens", "9")
    assert (done.returncode, result["checks"]) == (0, {"layers": "pass"})
    assert (result["layers"]["positions"], result["layers"]["untraced_positions"]) == (81, None)


@pytest.mark.slow
def test_a_checkpoint_passes_and_the_cost_of_quantising_is_kept_apart(build, tmp_path):
    arguments = ("--engine", "llama.cpp", "--model", "rwkv7-text", "--model", "rwkv4-tiny", "--dtype", "q4_0")
    arguments += ("--prompt-tokens", "64")  # The timed calls then add up to more than one call may hold.
    done, (result, refused) = run(build, tmp_path, *arguments)
    assert (done.returncode, result["checks"]) == (0, dict.fromkeys(("layers", "tokens", "speed"), "pass"))
    assert 0.001 < result["quantisation"]["kl_divergence"] < 0.1
    assert "ggml.MUL_MAT: activations rounded to 8 bits in blocks of 32" in done.stdout
    assert (refused["verdict"], "not RWKV-4" in refused["reason"]) == ("unsupported", True)


def test_a_file_is_found_on_the_path_and_read_with_its_own_vocabulary(build, tmp_path):
    export_model(str(tmp_path / "modèle.gguf"), RunOptions(model=("rwkv7-text",), dtype=("fp16",)))
    arguments = ("--model", "modèle.gguf", "--prompt", "It was é", "--checks", "tokens", "--device", "cpu")
    path = {"PATH": f"{build / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    assert crosscheck("run", *arguments, *QUICK, cwd=tmp_path, env=os.environ | path).returncode == 0
    (result,) = saved(tmp_path / "out")["runs"]
    assert (result["engine"], result["dtype"], result["prompt_tokens"]) == ("llama.cpp", "fp16", 9)
    assert result["generations"][0]["text"] == result["generations"][0]["reference_text"]


def test_a_node_with_no_reference_is_listed_and_the_logits_are_still_checked(build, tmp_path):
    done, (result,) = run(build, tmp_path, "--model", write_mamba(tmp_path / "m.gguf"), "--checks", "layers")
    assert [row["op"] for row in result["ops"] if row["status"] == "unchecked"] == ["ggml.SSM_SCAN"]
    assert "only partly checked" in done.stdout
    assert "rely on llama.cpp's own CPU kernels for ggml.SSM_SCAN" in done.stdout


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [("gain MUL_MAT * 0 1.01", "fail"), ("abort ROPE *", "crash")],
    ids=["wrong", "abort"],
)
@pytest.mark.slow
def test_a_repro_runs_the_one_node_again(build, planting, tmp_path, fault, verdict):
    model = write_transformer(tmp_path / "m.gguf", types=("Q4_0",), head=160)
    planted = planting | {"GGML_FAULT": fault}
    done, (result,) = run(build, tmp_path, "--model", model, "--checks", "layers", variables=planted)
    finding = result["findings"][0]
    assert (done.returncode, result["verdict"]) == (1, verdict)
    assert (finding["op"], finding["site"], finding["layer"]) == (f"ggml.{fault.split()[1]}", "Qcur-0", 0)
    assert (repro_status(tmp_path, finding, planted), repro_status(tmp_path, finding)) == (1, 0)
    assert repro_status(tmp_path, finding, (), "nowhere") == 2
    issue = (tmp_path / "out" / finding["repro"]).with_name("issue.md").read_text()
    assert "llama.cpp: b" in issue
    assert str(build) not in issue
    assert "the planted abort" in issue if verdict == "crash" else "(64, 256, 1, 1)" in issue
    assert "That is the node <code>Qcur-0</code>" in (tmp_path / "out/index.html").read_text()


def test_no_check_goes_beyond_the_models_context(build, tmp_path):
    (result,) = checked(
        build, "cpu", [write_transformer(tmp_path / "m.gguf", settings={"context_length": 40})]
    )
    assert (result["status"], result["layers"]["positions"]) == ("pass", 40)


def test_a_node_runs_where_its_result_lives():
    buffers = ("CPU", "Vulkan_Host", "CUDA_Host", "Metal", "MTL0", "Vulkan0", "CUDA0", "OpenCL")
    assert list(filter(runs_on_cpu, buffers)) == ["CPU", "Vulkan_Host", "CUDA_Host"]


def test_an_architecture_that_the_build_lacks(build, tmp_path):
    done, _ = run(build, tmp_path, "--model", write_transformer(tmp_path / "m.gguf", "llama99"))
    assert done.returncode == 2
    assert "has the architecture 'llama99', which llama.cpp b" in done.stderr


def test_a_device_that_the_build_lacks(build, tmp_path):
    done, (result,) = run(build, tmp_path, "--model", write_model(tmp_path, "gemma"), device="metal")
    assert (done.returncode, result["verdict"]) == (3, "unavailable")
    assert "Did you mean metal?" in run(build, tmp_path, "--model", "gemma.gguf", device="mps")[0].stderr


def test_a_build_whose_structs_are_unknown_is_not_used(build, tmp_path):
    """It is the real library behind one function that gives another layout."""
    (source := tmp_path / "other.c").write_text(
        "struct params { int words[40]; };\n"
        "struct params llama_context_default_params(void) { return (struct params){{0, 512, 2048}}; }\n"
    )
    real = ("-Wl,--no-as-needed", f"-L{build}/lib", "-lllama", f"-Wl,-rpath,{build}/lib")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", tmp_path / "libllama.so", *real], check=True)
    done, (result,) = run(tmp_path, tmp_path, "--model", write_model(tmp_path, "gemma"))
    assert (done.returncode, result["verdict"]) == (3, "unsupported")
    assert "llama_context_params has a layout that Crosscheck does not know" in result["reason"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"llama_cpp": "nowhere"}, "no folder 'nowhere'"),
        ({"llama_cpp": "."}, "no libllama in .*BUILD_SHARED_LIBS"),
        ({"llama_cpp": ".", "engine": "torch"}, "only for llama.cpp"),
        ({"dtype": ("q4_0",)}, "Add --engine llama.cpp"),
        ({"model": ("m.gguf",), "dtype": ("fp16",)}, "own type, here q8_0"),
        ({"model": ("m.gguf",), "engine": "torch"}, "architecture qwen3"),
        ({"model": ("m.gguf",), "fault": "stale-buffers"}, "planted in torch"),
        ({"model": ("nan.gguf",)}, "holds NaN"),
    ],
)
def test_bad_input(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    write_model(tmp_path, "qwen3").rename("m.gguf")
    tensors = gguf.GGUFReader(write_transformer(tmp_path / "nan.gguf"), "r+").tensors
    tensors[0].data[0] = float("nan")
    with pytest.raises(InputError, match=message):
        build_request(RunOptions(**options))


@pytest.mark.slow
def test_vulkan(build, planting, tmp_path):
    """Each shader takes seconds to compile, so this keeps to those of one model."""
    vulkan = on_lavapipe() | {"GGML_VK_DISABLE_COOPMAT": "1", "GGML_VK_DISABLE_COOPMAT2": "1"}
    path, fault = write_model(tmp_path, "7"), FAULTS["RWKV-7 forgets its state"]
    done, (result,) = run(build, tmp_path, "--model", path, variables=vulkan, device="vulkan")
    assert (result["verdict"], result["layers"]["steps_not_judged"]) == ("pass", 0), done.stdout
    assert [row["op"] for row in result["ops"] if row["status"] != "right"] == ["ggml.GET_ROWS"]
    assert "Mesa" in result["driver"]
    assert "operands rounded to fp16" in done.stdout
    assert "software driver" in done.stdout

    (faulty,) = checked(build, "vulkan", [f"{path}={fault.spec}"], vulkan | planting)
    assert is_named(fault, faulty["findings"][0])
    assert "wrong on vulkan" in faulty["findings"][0]["message"]
