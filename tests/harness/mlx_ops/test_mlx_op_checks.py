"""Each MLX op against its reference: correct ones pass, and spoilt ones do not."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from mlx_modules import (
    DTYPES,
    SAMPLES,
    changing,
    checked,
    last_op_of,
    one_wrong_value,
    operands,
    small_model,
    verdict_of,
)

from harness.faults import FAULTS
from harness.mlx_ops import FUSED, OpChecker, check, intercepting
from harness.mlx_ops.movement import VIEWS
from harness.workloads import common_path

mx = pytest.importorskip("mlx.core")
nn = pytest.importorskip("mlx.nn")

IN_A_MODULE = [fault for fault in FAULTS.values() if fault.mlx_op and fault.site]


def wide(x):
    return x.astype(mx.float32)


def gain(factor):
    return lambda y: mx.array(np.array(wide(y)) * np.float32(factor)).astype(y.dtype)


def test_importing_the_package_does_not_import_mlx():
    code = "import sys, harness.mlx_ops; sys.exit('mlx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_each_reference_has_a_sample():
    names = operands()
    assert {last_op_of(sample, names) for sample in SAMPLES} == set(check._OPS) - VIEWS


@pytest.mark.parametrize(("dtype", "size"), [("fp32", 1), ("fp16", 0.03), ("bf16", 4)])
def test_correct_ops_pass(dtype, size):
    names = operands(dtype, size=size)

    def run_all():
        for sample in SAMPLES:
            eval(sample, names)

    verdict = verdict_of(run_all)
    assert (verdict.wrong, verdict.imprecise, verdict.not_checked) == (None, None, {})
    assert verdict.checked > len(SAMPLES)


def test_one_wrong_value_is_caught_in_each_op():
    names, missed = operands(), []
    for sample in SAMPLES:
        op = last_op_of(sample, names)
        with changing(op, gain(1.02) if "bfloat16" in sample else one_wrong_value):
            wrong = verdict_of(lambda sample=sample: eval(sample, names)).wrong
        if not wrong or wrong.verdict.op != op:
            missed.append(sample)
    assert missed == []


def test_the_wrong_value_is_placed_in_the_whole_result(monkeypatch):
    monkeypatch.setattr("harness.mlx_ops.products._MOST_WEIGHTS", 1024)
    names, sample = operands(), "mx.gather_qmm(x[:, :, None, None], *q4, rhs_indices=ids, group_size=32)"
    right = np.array(eval(sample, names))
    assert verdict_of(lambda: eval(sample, names)).wrong is None
    with changing("mx.gather_qmm", one_wrong_value):
        wrong = verdict_of(lambda: eval(sample, names)).wrong
    assert wrong.element == np.abs(right).argmax()
    assert f"At least 1 of {right.size:,} values" in wrong.verdict.wrong.detail


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "qwen3", "gemma2", "mixtral", "rwkv7"])
def test_a_correct_model_has_no_wrong_op(kind):
    for dtype, bits in (("fp32", None), ("fp16", None), ("bf16", None), ("fp16", 4), ("bf16", 8)):
        verdict = checked(small_model(kind, dtype, bits), (5, 1) if kind == "rwkv7" else (5, 1, 33))
        if kind == "mixtral" and verdict.wrong and not bits:  # Linux's build has no 16-bit `gather_mm`.
            assert (verdict.wrong.verdict.op, verdict.wrong.verdict.status) == ("mx.gather_mm", "unsupported")
        else:
            assert (verdict.wrong, verdict.not_checked) == (None, {})
            assert verdict.checked > 100


@pytest.mark.parametrize("fault", IN_A_MODULE, ids=lambda fault: fault.name)
def test_a_fault_is_caught_at_its_op(fault):
    model = small_model(fault.preset.removesuffix("-tiny"), fault.dtypes[-1], fault.bits)
    with fault.plant.apply():
        wrong = pickle.loads(pickle.dumps(checked(model, (5, 1, 72)))).wrong
    assert (wrong.verdict.op, wrong.verdict.wrong.kind) == (fault.mlx_op, fault.shows_as[0])
    assert common_path(wrong.module).startswith(common_path(fault.site))
    assert checked(model, (5, 1), wrong.module).wrong is None


def test_only_the_ops_inside_the_module_are_checked():
    model = small_model("llama", num_hidden_layers=11)
    with FAULTS["mlx-rope-first-head"].plant.apply():
        wrong = checked(model, module="model.layers.10").wrong
        beside = checked(model, module="model.layers.1.mlp")
        head = checked(model, module="lm_head")
    assert (wrong.module, wrong.position) == ("model.layers.10.self_attn.rope", 5)
    assert (beside.wrong, beside.checked) == (None, 14)
    assert (head.wrong, head.checked) == (None, 2)


def test_a_module_that_layers_share_is_named_in_its_layer():
    model = small_model("mixtral")
    for path in (f"model.layers.{layer}.block_sparse_moe.switch_mlp.activation" for layer in (0, 1)):
        with FAULTS["mlx-fused-kernel-mixed-up"].plant.apply():
            assert checked(model, module=path).wrong.module == path


def test_checking_changes_no_result_and_leaves_nothing_patched():
    model, tokens, results = small_model("gemma2", "bf16"), mx.array([[3, 1, 4]]), []
    before = (dict(vars(mx)), dict(vars(mx.array)), dict(vars(nn.Linear)))
    OpChecker(model, None, "cpu").run(lambda: results.append(model(tokens)))
    assert mx.array_equal(results[0], model(tokens))
    assert before == (dict(vars(mx)), dict(vars(mx.array)), dict(vars(nn.Linear)))


def test_what_has_no_reference_is_listed(monkeypatch):
    model, x = small_model("llama"), operands()["x"]
    kernel = mx.fast.metal_kernel(name="own", input_names=["x"], output_names=["y"], source="")
    monkeypatch.setattr(file := sys.modules[type(model).__module__], "own", kernel, raising=False)

    def unusual():
        mx.hadamard_transform(x)
        mx.vmap(lambda row: row + 1)(x)
        mx.grad(lambda x: (x * x).sum())(x)
        mx.compile(lambda: mx.random.normal((2,)), inputs=mx.random.state, outputs=mx.random.state)()
        with pytest.raises(TypeError):
            file.own()

    (checker := OpChecker(model, None, "cpu")).run(unusual)
    assert checker.verdict.wrong is None
    assert checker.verdict.not_checked == {
        "mx.hadamard_transform": "no_reference",
        "mx.add": "higher_order",
        "mx.random.normal": "unknown_distribution",
        FUSED: "hidden_randomness",
        "mlx_lm.models.llama.own": "custom_op",
    }


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize(("factor", "is_wrong"), [(1, False), (1.02, True)])
def test_a_fused_kernel_may_round_less_than_its_steps(dtype, factor, is_wrong):
    names = operands(dtype, size=3)

    def steps(x, w):
        gate, up = mx.split(x @ w.T, 2, -1)
        return nn.gelu_approx(gate / 24) * up

    function, calls = mx.compile(steps), []

    def in_fp32(invocation, compiled, *args):
        calls.append(compiled)
        if compiled is not function or calls.count(function) == 1:  # The first call is the unfused one.
            return invocation.run(compiled, *args)
        return (factor * steps(*map(wide, args))).astype(args[0].dtype)

    with intercepting(in_fp32, {FUSED}):
        verdict = verdict_of(lambda: function(names["x"], names["w"][0]))
    assert (verdict.wrong and verdict.wrong.verdict.op, verdict.not_checked) == (
        FUSED if is_wrong else None,
        {},
    )


def tf32(x):
    return mx.array((np.array(x).view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32))


def in_16_bit_weights(run, x, *weights, **kwargs):
    return x @ mx.dequantize(*weights, **kwargs).T


def with_fast_sines(run, x, *args, **kwargs):
    return run(x, *args, **kwargs) + 2.0**-13 * x.reshape(-1, 2)[:, ::-1].reshape(x.shape)


GPU_ARITHMETIC = {
    "mx.quantized_matmul": ("bf16", "mx.quantized_matmul(x, *at(q8, 0), bits=8)", in_16_bit_weights, 1.03),
    "mx.matmul": ("fp32", "x @ w[0]", lambda run, a, b: run(tf32(a), tf32(b)), 1.01),
    "mx.fast.rope": (
        "fp32",
        "mx.fast.rope(q, 16, traditional=True, base=1e4, scale=1.0, offset=3)",
        with_fast_sines,
        1.01,
    ),
}


@pytest.mark.parametrize("op", GPU_ARITHMETIC)
def test_metals_arithmetic_is_allowed_only_on_the_gpu(op, monkeypatch):
    monkeypatch.delenv("MLX_ENABLE_TF32", raising=False)
    dtype, sample, emulation, factor = GPU_ARITHMETIC[op]
    names = operands(dtype)
    with intercepting(lambda call, *args, **kwargs: emulation(call.run, *args, **kwargs), {op}):
        on_gpu = verdict_of(lambda: eval(sample, names), "gpu")
        assert (on_gpu.wrong, on_gpu.imprecise, on_gpu.not_checked) == (None, None, {})
        assert verdict_of(lambda: eval(sample, names), "cpu").wrong.verdict.op == op
        with changing(op, gain(factor)):
            assert verdict_of(lambda: eval(sample, names), "gpu").wrong.verdict.op == op
        monkeypatch.setenv("MLX_ENABLE_TF32", "0")
        assert bool(verdict_of(lambda: eval(sample, names), "gpu").wrong) == (op == "mx.matmul")


def summed_one_by_one(x):
    return mx.cumsum(x, -1)[..., -1:]


NARROW_STEPS = {
    "mx.softmax": (
        "bf16",
        0.3,
        lambda x: mx.softmax(x, -1),
        lambda x: mx.exp(x - 1) / summed_one_by_one(mx.exp(x - 1)),
    ),
    "mx.sum": ("bf16", 1, lambda x: mx.sum(x * x, -1, True), summed_one_by_one),
    "mx.linalg.norm": (
        "fp16",
        3e-4,
        lambda x: mx.linalg.norm(x, axis=-1),
        lambda x: mx.sqrt(wide(x * x).sum(-1)).astype(x.dtype),
    ),
}


@pytest.mark.parametrize("op", NARROW_STEPS)
def test_steps_that_mlx_keeps_in_16_bits_get_a_warning(op):
    dtype, size, call, emulation = NARROW_STEPS[op]
    x = mx.array(size * np.random.default_rng(0).standard_normal((8, 384))).astype(getattr(mx, DTYPES[dtype]))
    with intercepting(lambda invocation, x, *args, **kwargs: emulation(x), {op}):
        verdict = verdict_of(lambda: call(x))
        assert (verdict.wrong, verdict.imprecise.verdict.op) == (None, op)
        with changing(op, lambda y: -y if op == "mx.softmax" else 3 * y):
            assert verdict_of(lambda: call(x)).wrong.verdict.op == op
