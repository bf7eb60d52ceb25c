"""The script for a wrong MLX op needs only MLX. It exits 1 with the fault, and 0 without."""

import ast
import contextlib
import io
import json
import pickle

import numpy as np
import pytest
from helpers import crosscheck
from mlx_modules import (
    SAMPLES,
    changing,
    checked,
    last_op_of,
    one_wrong_value,
    operands,
    small_model,
    verdict_of,
)

from harness.core import Finding, Run
from harness.faults import FAULTS
from harness.mlx_ops import MlxVerdict
from harness.repro import mlx_op, root_cause
from harness.repro.mlx_script import script_of, smaller_cases

mx = pytest.importorskip("mlx.core")


def status_of(wrong, folder, fault):
    """The script's exit status with the fault, and without."""
    assert script_of(wrong), wrong
    script, data = script_of(pickle.loads(pickle.dumps(wrong)))
    imports = [node for node in ast.walk(ast.parse(script)) if isinstance(node, (ast.Import, ast.ImportFrom))]
    assert list(map(ast.unparse, imports)) == ["import mlx.core as mx"]
    return statuses(script, data, folder, fault)


def statuses(script, data, folder, fault):
    np.savez_compressed(folder / "data.npz", **data)
    codes = []
    for context in (fault, contextlib.nullcontext()):
        with context, contextlib.redirect_stdout(io.StringIO()), pytest.raises(SystemExit) as ended:
            exec(script, {"__file__": str(folder / "repro.py")})
        codes.append(ended.value.code)
    return codes


@pytest.mark.parametrize("name", [name for name, fault in FAULTS.items() if fault.mlx_op and fault.site])
def test_the_script_shows_each_fault(name, tmp_path):
    fault = FAULTS[name]
    model = small_model(fault.preset.removesuffix("-tiny"), fault.dtypes[-1], fault.bits, num_hidden_layers=1)
    with fault.plant.apply():
        wrong = checked(model, (3, 1, 72), "model.layers.0").wrong
    assert status_of(wrong, tmp_path, fault.plant.apply()) == [1, 0]


@pytest.mark.slow
def test_the_script_shows_one_wrong_value_in_each_op(tmp_path):
    names, failed = operands(), []
    for sample in (sample for sample in SAMPLES if "bfloat16" not in sample):
        with changing(op := last_op_of(sample, names), one_wrong_value):
            wrong = verdict_of(lambda sample=sample: eval(sample, names)).wrong
        if status_of(wrong, tmp_path, changing(op, one_wrong_value)) != [1, 0]:
            failed.append(sample)
    assert failed == []


@pytest.mark.parametrize(
    ("op", "call", "kept"),
    [
        ("mx.matmul", lambda x, w, ids: x @ w.T, 300 * 64),
        ("mx.quantized_matmul", lambda x, w, ids: mx.quantized_matmul(x, *mx.quantize(w)), 300 * 8),
        ("mx.array.__getitem__", lambda x, w, ids: w[ids], 4 * 64),
    ],
)
def test_a_smaller_case_keeps_only_the_weights_that_matter(op, call, kept, tmp_path):
    names = operands("bf16")
    w = mx.random.normal((256 * 4 + 44, 64), key=mx.random.key(0)).astype(mx.bfloat16)

    def in_the_last_column(y):
        return y + (9 * (mx.arange(y.shape[-1]) == y.shape[-1] - 1)).astype(y.dtype) if y.ndim else y

    with changing(op, in_the_last_column):
        wrong = verdict_of(lambda: call(names["x"], w, names["ids"])).wrong
    [smaller] = smaller_cases(wrong)
    assert max(map(np.count_nonzero, script_of(smaller)[1].values())) == kept
    assert status_of(smaller, tmp_path, changing(op, in_the_last_column)) == [1, 0]


def test_the_script_keeps_the_layout(tmp_path):
    """The fault needs the gaps between the rows."""
    x = operands()["x"][:, 1:, 8:40].swapaxes(0, 1)

    @contextlib.contextmanager
    def misreading_gaps():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(mx, "exp", lambda x, exp=mx.exp: exp(x) + (np.asarray(x).strides == (256, 1536, 4)))
            yield

    with misreading_gaps():
        wrong = verdict_of(lambda: mx.exp(x)).wrong
    assert status_of(wrong, tmp_path, misreading_gaps()) == [1, 0]


@pytest.mark.parametrize("allow_tf32", [False, True])
def test_a_script_for_the_gpu_sets_tf32_as_the_run_did(allow_tf32):
    x = operands()["x"]
    with changing("mx.tanh", one_wrong_value):
        script, _ = script_of(verdict_of(lambda: mx.tanh(x), "gpu").wrong, allow_tf32)
    assert [ast.unparse(node) for node in ast.parse(script).body[1:5]] == [
        "import os",
        f"os.environ['MLX_ENABLE_TF32'] = '{allow_tf32:d}'",
        "import mlx.core as mx",
        "mx.set_default_device(mx.gpu)",
    ]


def test_with_tf32_allowed_the_script_passes_once_only_tf32_is_left(tmp_path, monkeypatch):
    monkeypatch.setenv("MLX_ENABLE_TF32", "1")
    monkeypatch.setattr(mx, "gpu", mx.cpu)
    x, w = (operands()[name] for name in "xw")
    with FAULTS["mlx-matmul-in-fp16"].plant.apply():
        with changing("mx.matmul", lambda y: 1.1 * y):
            wrong = verdict_of(lambda: x @ w[0], "gpu").wrong
        script, data = script_of(wrong, allow_tf32=True)
        assert statuses(script, data, tmp_path, changing("mx.matmul", lambda y: 1.1 * y)) == [1, 0]


def test_the_script_shows_an_exception(tmp_path):
    def raising(y):
        raise RuntimeError("Unable to load kernel")

    with changing("mx.tanh", raising):
        wrong = verdict_of(lambda: mx.tanh(mx.ones(3))).wrong
    assert wrong.verdict.wrong.code == "raised"
    assert status_of(wrong, tmp_path, changing("mx.tanh", raising)) == [1, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "model", "op"),
    [
        ("mlx-argmax-first-block", "rwkv7-tiny", "mx.argmax"),
        ("mlx-missing-kernel", "llama-tiny", "mx.fast.rope"),
    ],
)
def test_a_run_gets_a_confirmed_repro_from_its_journal(name, model, op, tmp_path):
    options = ["--model", model, "--dtype", "fp32", "--device", "cpu", "--checks", "tokens", "--tokens", "4"]
    options += ["--fault", name, "--repro-seconds", "8"]
    done = crosscheck("run", "--engine", "mlx", "--out", "out", *options, cwd=tmp_path)
    finding = json.loads((tmp_path / "out/results.json").read_text())["runs"][0]["findings"][0]
    assert (done.returncode, finding["op"], finding["repro"]) == (1, op, "repro/1/repro.py")
    issue = (tmp_path / "out/repro/1/issue.md").read_text()
    assert "exits 0 on the CPU, without the planted fault" in issue
    assert f"mlx: {mx.__version__}" in issue
    assert str(tmp_path) not in issue
    assert crosscheck("plant", name, "out/repro/1/repro.py", cwd=tmp_path).returncode == 1


def test_no_wrong_op_gives_no_repro_and_says_what_was_not_checked(monkeypatch):
    verdict = MlxVerdict(checked=1200, not_checked={"mlx_lm.models.rwkv7._wkv7_kernel": "custom_op"})
    monkeypatch.setattr(mlx_op, "_search", lambda *_: verdict)
    run = Run("mlx", "gpu", "fp16", "eager", "fail", (finding := Finding("mismatch", "error", "Wrong."),))
    [after] = mlx_op.with_mlx_repro(run, finding, None, [], 1, None, None).findings
    assert after.repro is None
    assert "none of the 1,200 MLX ops" in after.message
    assert after.message.endswith("could not be checked: mlx_lm.models.rwkv7._wkv7_kernel.")


@pytest.mark.parametrize(("code", "gets_one"), [("wrong_values", True), ("wrong_conversion", False)])
def test_a_wrong_conversion_gets_no_repro(code, gets_one):
    run = Run("mlx", "cpu", "fp32", "eager", "fail", (Finding("mismatch", "error", "", code=code),))
    assert bool(root_cause(run)) == gets_one
