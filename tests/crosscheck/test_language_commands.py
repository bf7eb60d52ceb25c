"""The commands on a model that is not RWKV."""

import subprocess
import sys

import pytest
from helpers import crosscheck, saved
from language import PRODUCTS
from reporting import page

SHORT = ("--dtype", "fp16", "--tokens", "3", "--prompt-tokens", "5")


@pytest.mark.slow
def test_an_op_that_the_device_lacks_is_named_with_its_module(tmp_path):
    options = ("--simulate-as=mps", "--fault=no-int64-cumsum", "--checks=layers", "--repro-seconds=0")
    done = crosscheck("run", "--model", "opt-tiny", *SHORT, *options, "--out=out", cwd=tmp_path)
    (run,) = saved(tmp_path / "out")["runs"]
    (finding,) = run["findings"]
    assert (done.returncode, run["verdict"]) == (3, "unsupported"), done.stdout + done.stderr
    assert (finding["kind"], finding["op"], finding["site"]) == (
        "unsupported_op",
        "aten.cumsum",
        "model.decoder",
    )
    assert "model.decoder" in done.stdout


@pytest.mark.slow
def test_a_wrong_product_has_a_repro_and_a_row_in_the_report(tmp_path):
    fault, model = f"projection-gain:{PRODUCTS['llama-tiny']}", ("--model", "llama-tiny")
    options = ("--device=cpu", "--fault", fault, "--repro-seconds=5", "--out=out")
    done = crosscheck("run", *model, *SHORT, *options, cwd=tmp_path)
    finding = saved(tmp_path / "out")["runs"][0]["findings"][0]
    assert (done.returncode, finding["site"]) == (1, PRODUCTS["llama-tiny"]), done.stdout + done.stderr
    assert PRODUCTS["llama-tiny"] in page(tmp_path / "out").text
    assert done.stderr.count(f"First error: {PRODUCTS['llama-tiny']}, token 0") == 1

    script = tmp_path / "out" / finding["repro"]
    assert crosscheck("plant", *model, fault, script, cwd=tmp_path).returncode == 1
    assert subprocess.run([sys.executable, script]).returncode == 0


@pytest.mark.slow
def test_a_mixture_of_experts_on_the_simulated_cuda(tmp_path):
    options = ("--simulate-as=cuda", "--checks=layers", "--out=out")
    done = crosscheck("run", "--model=mixtral-tiny", *SHORT, *options, cwd=tmp_path)
    (run,) = saved(tmp_path / "out")["runs"]
    assert (run["verdict"], run["layers"]["steps_not_judged"]) == ("pass", 0), done.stdout


@pytest.mark.slow
def test_the_suites(tmp_path):
    options = ("--device=cpu", "--checks=layers,tokens,speed")
    done = crosscheck("suite", "--model=qwen3-tiny", *SHORT, *options, cwd=tmp_path)
    assert (done.returncode, "3 passed" in done.stdout) == (0, True), done.stdout + done.stderr


@pytest.mark.slow
def test_the_nightly(tmp_path):
    night = ("nightly", "--history=nights", "--model=gpt2-tiny", *SHORT, "--device=cpu", "--checks=layers")
    done = crosscheck(*night, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    done = crosscheck(*night, "--fault=op-gain:tanh", "--repro-seconds=0", cwd=tmp_path)
    assert (done.returncode, "transformer.h.0.mlp.act" in done.stdout) == (1, True), done.stdout + done.stderr
