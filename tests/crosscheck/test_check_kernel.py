import importlib.util
import json
import os
import subprocess
import sys
import textwrap
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import COMMAND, ROOT, require
from own_kernels import in_numpy, plain_silu, silu_function, silu_op, silu_values
from torch import nn

import crosscheck
from harness.backends import Ceilings
from harness.repro import bundle
from harness.repro.definition import definition_of
from harness.runner import kernel_speed
from harness.sweep.kernel import trial, values
from reference import InputError


@pytest.fixture
def check(tmp_path):
    def run(kernel, plain, *args, repro=False, **kwargs):
        return crosscheck.check_kernel(kernel, plain, *args, out=tmp_path / "out", repro=repro, **kwargs)

    torch.manual_seed(0)
    return run


def speed_of(result):
    return json.loads((result.folder / "results.json").read_text())["runs"][0]["speed"]


def softmax(x, subtracts=True):
    def rows(x):
        e = np.exp(x - subtracts * x.max(-1, keepdims=True))
        return e / e.sum(-1, keepdims=True)

    return in_numpy(rows, x)


def test_a_right_kernel_passes_is_timed_and_changes_nothing(check):
    x = torch.randn(4, 16)
    before, state = x.clone(), torch.get_rng_state()
    result = check(softmax, lambda x: x.softmax(-1), x)
    assert (result.verdict, result.findings, result.not_checked.empty) == ("pass", (), True)
    assert (speed_of(result)["valid"], "ms a call" in repr(result)) == (True, True)
    assert (torch.equal(x, before), torch.equal(state, torch.get_rng_state())) == (True, True)


def whole_vectors(x):
    y, count = torch.empty(x.shape), x.numel() // 8 * 8
    y.view(-1)[:count] = silu_values(x).view(-1)[:count]
    return y


def past_the_end(x):
    y = torch.empty(x.shape).copy_(silu_values(x))
    if y.untyped_storage().nbytes() > 4 * y.numel():
        y.as_strided((y.numel() + 1,), (1,))[-1] = 0
    return y


def remembering():
    results = {}
    return lambda x: results.setdefault((x.data_ptr(), x.shape), (x, silu_values(x)))[1]


def one_buffer():
    buffers = {}
    return lambda x: buffers.setdefault(x.shape, torch.zeros(x.shape)).copy_(silu_values(x))


BUGS = {
    "tail": (whole_vectors, "uninitialised_read", "x: 1 × 1 fp32"),
    "overrun": (past_the_end, "stray_write", "1 element outside"),
    "strides": (
        lambda x: silu_values(x.as_strided((x.numel(),), (1,)).view(x.shape)),
        "wrong_values",
        "transposed",
    ),
    "large": (lambda x: silu_values(x.clamp(max=100)), "wrong_values", "large values"),
    "tiny": (lambda x: silu_values(x * (x.abs().max() > 0.002)), "wrong_values", "tiny values"),
    "long": (lambda x: silu_values(x) * (torch.arange(x.shape[1]) < 1024), "wrong_values", "1 × 1025"),
    "input": (lambda x: x.copy_(silu_values(x)).clone(), "stray_write", "only reads"),
    "cache": (remembering(), "wrong_values", "called again"),
    "buffer": (one_buffer(), "stray_write", "earlier call"),
    "gradient": (silu_function(1, 1.001), "wrong_gradient", "gradient of x"),
    "gradient of an op": (silu_op(1, 1.001), "wrong_gradient", "gradient of x"),
}


@pytest.mark.parametrize("name", BUGS)
def test_each_kind_of_bug_is_found_and_shrunk(check, name):
    kernel, code, text = BUGS[name]
    result = check(kernel, plain_silu, torch.randn(4, 16))
    assert (result.verdict, result.findings[0].code) == ("fail", code)
    assert text in result.findings[0].message
    assert not speed_of(result)["valid"]


def test_masks_are_tried_on_a_softmax(check):
    def kernel(x):
        return softmax(x).masked_fill(x == -torch.inf, 1e-9)

    assert "masks of -inf" in check(kernel, lambda x: x.softmax(-1), torch.randn(4, 16)).findings[0].message


def test_an_example_with_one_sign_does_not_hide_the_other(check):
    assert check(torch.clone, F.relu, torch.rand(4, 16)).verdict == "fail"


def test_an_input_that_requires_a_gradient_must_get_one(check):
    x = torch.randn(9)
    assert check(silu_values, plain_silu, x).verdict == "pass"
    assert check(silu_values, plain_silu, x.requires_grad_()).findings[0].code == "wrong_gradient"


def test_a_refused_variation_is_listed(check):
    def kernel(x):
        if not x.is_contiguous() or x.shape[1] % 16:
            raise ValueError("It takes contiguous rows of whole tiles.")
        return silu_values(x) * (x.shape[1] < wrong_from)

    wrong_from = 1 << 20
    result = check(kernel, plain_silu, torch.randn(4, 16))
    assert (result.verdict, list(result.not_checked.reason)) == ("pass", ["refused"])
    assert "whole tiles" in repr(result)
    wrong_from = 200
    assert check(kernel, plain_silu, torch.randn(4, 16)).verdict == "fail"


def test_sizes_that_are_arguments_change_with_their_tensors(check):
    def kernel(x, y, count, width):
        assert (count, width) == (x.numel(), x.shape[1])
        y.copy_(silu_values(x))

    def plain(x, y, count, width):
        y.copy_(plain_silu(x))

    assert check(kernel, plain, torch.randn(3, 16), torch.zeros(3, 16), 48, width=16).not_checked.empty


@pytest.mark.parametrize("batch", [1, 2])
def test_an_axis_that_is_meant_to_broadcast_is_no_alarm(check, batch):
    def kernel(x, mix):
        return in_numpy(lambda x, mix: x * mix[:1, :1], x, mix)

    assert check(kernel, torch.mul, torch.randn(batch, 5, 8), torch.randn(1, 1, 8)).verdict == "pass"


def test_a_missing_backward_does_not_part_axes_that_go_together(check):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, scale):
            return x * (scale if scale.shape[0] == x.shape[1] else 0)

    def plain(x, scale):
        return x * scale

    def by_head(function):
        return lambda x, scale: function(x, scale[..., 0])

    x, scale = torch.randn(3, 1, 8), torch.randn(1, 8, 5)
    assert check(by_head(Scale.apply), by_head(plain), x, scale).verdict == "pass"


def test_a_kernel_that_is_slow_only_in_its_backward_gets_no_long_axis(check, monkeypatch):
    now, lengths = [0.0], []
    monkeypatch.setattr(trial, "time", types.SimpleNamespace(perf_counter=lambda: now[0]))

    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)

        @staticmethod
        def backward(ctx, gradient):
            now[0] += 0.001 * len(gradient)
            lengths.append(len(gradient))
            return 2 * gradient

    assert check(Double, lambda x: 2 * x, torch.randn(8, requires_grad=True)).verdict == "pass"
    assert max(lengths) == 1025


def test_the_halves_of_a_rotary_table_stay_equal(check):
    def kernel(x, table):
        return x * table.chunk(2, -1)[0].repeat(1, 2)

    assert check(kernel, torch.mul, torch.randn(5, 8), torch.randn(5, 4).repeat(1, 2)).verdict == "pass"


def test_a_large_example_is_varied_at_a_smaller_size(check):
    sizes = []
    result = check(lambda x: sizes.append(x.numel()) or x * 2, lambda x: x + x, torch.randn(1024, 1024))
    assert (result.verdict, max(sizes), np.median(sizes) < 1 << 17) == ("pass", 1 << 20, True)


@pytest.mark.parametrize("uses_bias", [True, False])
def test_a_module_is_checked_against_a_module(check, uses_bias):
    class Norm(nn.LayerNorm):
        def forward(self, x):
            return F.layer_norm(x, (16,)) * self.weight + self.bias * uses_bias

    result = check(Norm(16), nn.LayerNorm(16), torch.randn(4, 16))
    assert result.verdict == ("pass" if uses_bias else "fail")


def test_wrong_timed_outputs_fail(check, monkeypatch):
    timed, original = [], kernel_speed._TimedCall.__init__
    monkeypatch.setattr(kernel_speed._TimedCall, "__init__", lambda *args: timed.append(1) or original(*args))
    result = check(lambda x: x * 2 if not timed else x, lambda x: x + x, torch.randn(9))
    assert (result.verdict, result.findings[0].check, speed_of(result)["valid"]) == ("fail", "speed", False)


def test_a_speed_that_the_device_cannot_reach_is_not_valid(check, monkeypatch):
    monkeypatch.setattr(kernel_speed, "_REACHED_BY_ANY_DEVICE", 1e-9)
    monkeypatch.setattr(kernel_speed, "torch_ceilings", lambda *_: Ceilings(1e-6, 1e-6))
    result = check(lambda x: x * 2, lambda x: x + x, torch.randn(9))
    assert ([x.kind for x in result.findings], speed_of(result)["valid"]) == (["suspiciously_fast"], False)


@pytest.mark.parametrize(
    ("plain", "args", "text"),
    [
        (lambda x, y: x, [torch.ones(3)], "TypeError"),
        (lambda x: torch.tensor(x.numpy()), [torch.ones(3)], "outside torch"),
        (F.dropout, [torch.ones(3)], "random"),
        (plain_silu, [], "no tensor"),
        (torch.ones(3), [], "its reference"),
    ],
)
def test_a_bad_call_gets_an_error_that_names_the_cause(check, plain, args, text):
    with pytest.raises(InputError, match=text):
        check(silu_values, plain, *args)


def run_repro(result):
    done = subprocess.run(
        [sys.executable, result.folder / result.findings[0].repro], capture_output=True, text=True
    )
    return done.returncode, "expected:" in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tail", "cache", "gradient"])
def test_a_failure_gets_a_repro(check, name):
    assert run_repro(check(BUGS[name][0], plain_silu, torch.randn(4, 16), repro=True)) == (1, True)


def quantise(x, rounded=np.rint, levels=127):
    def to_levels(x):
        return rounded(x / np.maximum(np.abs(x).max(-1, keepdims=True), np.float32(1e-4)) * levels)

    return in_numpy(to_levels, x).to(torch.int32).to(torch.int8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("bug", "verdict"), [({}, "pass"), ({"rounded": np.trunc}, "fail"), ({"levels": 128}, "fail")]
)
def test_a_quantised_value_may_differ_only_as_far_as_rounding_moves_it(check, dtype, bug, verdict):
    def plain(x):
        return (x / x.abs().max(-1, keepdim=True).values.clamp(min=1e-4) * 127).round().to(torch.int8)

    assert check(lambda x: quantise(x, **bug), plain, torch.randn(4, 32).to(dtype)).verdict == verdict


@pytest.mark.parametrize(("skipped", "verdict"), [(0, "pass"), (1, "fail")])
def test_any_index_is_right_among_equal_values_and_only_there(check, skipped, verdict):
    def last_argmax(x):
        return in_numpy(lambda x: x.shape[-1] - 1 - skipped - x[:, ::-1][:, skipped:].argmax(-1), x).long()

    assert check(last_argmax, lambda x: x.argmax(-1), torch.randn(4, 16)).verdict == verdict


def flash_attention(gain):
    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, v):
            scores = q @ k.T
            y = scores.softmax(-1) @ v
            ctx.save_for_backward(q, k, v, y, scores.logsumexp(-1, keepdim=True))
            return y

        @staticmethod
        def backward(ctx, grad):
            q, k, v, y, total = ctx.saved_tensors
            shares = (q @ k.T - total).exp() * gain
            scores = shares * (grad @ v.T - (grad * y).sum(-1, keepdim=True))
            return scores @ k, scores.T @ q, shares.T @ grad

    return Attention


@pytest.mark.parametrize(
    ("gain", "verdict"), [pytest.param(1, "pass", marks=pytest.mark.slow), (1.0001, "fail")]
)
def test_a_softmax_may_be_computed_again_from_its_logsumexp(check, gain, verdict):
    q, k, v = (torch.randn(12, 8, requires_grad=True) for _ in range(3))
    result = check(flash_attention(gain), lambda q, k, v: (q @ k.T).softmax(-1) @ v, q, k, v)
    assert (result.verdict, bool(result.findings)) == (verdict, verdict == "fail")


TRITON = """
import os
os.environ["TRITON_INTERPRET"] = "1"
import torch, triton, triton.language as tl
import crosscheck

@triton.autotune([triton.Config({"BLOCK": n}) for n in (64, 16)], ["n"], do_bench=lambda *_, **__: [1.0] * 3)
@triton.jit
def doubling(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at, at < n) * 2, at < n)

def double(x):
    y = torch.empty_like(x := x.contiguous())
    doubling[(triton.cdiv(x.numel(), 64),)](x, y, x.numel())
    return y

open("runs", "a").write("once")
print(crosscheck.check_kernel(double, lambda x: x * 2, torch.randn(64), out="out"))
"""


@pytest.mark.slow
def test_each_autotuning_configuration_is_checked_and_the_repro_stands_alone(tmp_path):
    require(importlib.util.find_spec("triton"), "Triton is not installed")
    (tmp_path / "script.py").write_text(TRITON)
    printed = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True)
    assert "'BLOCK': 16" in printed
    assert "open(" not in (tmp_path / "out/repro/1/kernel_source.py").read_text()
    (tmp_path / "script.py").unlink()
    assert run_repro(crosscheck.Result.load(tmp_path / "out")) == (1, True)


@pytest.mark.slow
def test_the_correct_kernels_of_the_benchmark_pass():
    require(importlib.util.find_spec("triton"), "Triton is not installed")
    command = [
        sys.executable,
        ROOT / "benchmarks/kernel_bugs.py",
        "--correct",
        "rms_norm",
        "scan",
        "layer_norm",
    ]
    assert "check_kernel: flagged 0 of 3 with no planted bug\n" in subprocess.check_output(command, text=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("references", "status", "text"),
    [
        ("from kernels import double; register_reference(double, lambda x: x * 2)", 1, "process a child"),
        ("register_reference('script:triple', lambda x: x * 3)", 1, "triple is wrong"),
        ("import script; register_reference(script.triple, lambda x: x * 4)", 0, "PASS"),
        ("register_reference('kernels:missing', abs)", 2, "references.py:2 raised an error"),
    ],
)
def test_a_file_of_references_needs_no_edit_of_the_script(tmp_path, references, status, text):
    script = """
        from kernels import double
        import multiprocessing, torch

        def triple(x):
            return x * 4

        def work():
            double(torch.ones(3))

        if __name__ == "__main__":
            triple(torch.ones(3))
            (child := multiprocessing.get_context("spawn").Process(target=work, name="a child")).start()
            child.join()
        """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    (tmp_path / "kernels.py").write_text(
        "import torch\nONE = torch.ones(1)\ndef double(x): return x + x + ONE"
    )
    (tmp_path / "references.py").write_text(f"from crosscheck import register_reference\n{references}")
    command = [COMMAND, "watch", "--references", "references.py", "script.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, text in done.stderr) == (status, True), done.stderr


def test_a_repro_leaves_out_the_scripts_own_ways_to_call_the_check(tmp_path):
    kernel = "def kernel(x): return weight * x"
    helpers = "def check(f): crosscheck.check_kernel(f, abs, weight)\ndef report(*f): print(check(f[0]))"
    (script := tmp_path / "script.py").write_text(f"weight = 2\n{kernel}\n{helpers}\nreport(kernel, weight)")
    assert definition_of(script, "kernel") == f"weight = 2\n{kernel}\n"


def test_a_repro_that_runs_the_check_again_starts_no_further_repro(check, monkeypatch):
    started = []

    def run(command, env, **_):
        started.append(env)
        return subprocess.CompletedProcess(command, 0, "", "")

    monkeypatch.setattr(bundle, "subprocess", types.SimpleNamespace(run=run, DEVNULL=None))
    check(torch.cos, torch.sin, torch.randn(3), repro=True)
    monkeypatch.setattr(os, "environ", started[0])
    started.clear()
    assert (check(torch.cos, torch.sin, torch.randn(3), repro=True).verdict, started) == ("fail", [])


def test_running_statistics_count_as_written(check):
    assert check(nn.BatchNorm1d(4), nn.BatchNorm1d(4), torch.randn(6, 4)).findings == ()


@pytest.mark.parametrize(("gain", "verdict"), [(1, "pass"), (2, "fail")])
def test_distinct_slots_of_a_cache_stay_distinct(check, gain, verdict):
    def store(cache, slots, rows):
        cache[slots] = rows

    def kernel(cache, slots, rows):
        store(cache, slots.flip(0), gain * rows.flip(0))

    result = check(kernel, store, torch.randn(12, 6), torch.tensor([7, 2, 9, 4]), torch.randn(4, 6))
    assert result.verdict == verdict


def test_sorted_segment_ids_stay_sorted(check):
    def kernel(x, ids):
        return torch.stack([part.sum() for part in x.split(ids.bincount(minlength=3).tolist())])

    ids = torch.tensor([0, 0, 1, 1, 1, 2, 2])
    assert (
        check(kernel, lambda x, ids: x.new_zeros(3).index_add(0, ids, x), torch.randn(7), ids).findings == ()
    )


def test_a_backward_that_raises_gets_a_note(check):
    class Broken(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.sin())
        backward = staticmethod(lambda ctx, grad: ctx.slope * grad)

    assert "backward raised AttributeError" in " ".join(
        repr(check(Broken, torch.sin, torch.randn(3))).split()
    )


@pytest.mark.parametrize(
    ("kernel", "plain", "text"),
    [
        (lambda x: {"a": x + 1, "b": x + 2}, lambda x: {"b": x + 2, "a": x + 1}, "returns the keys"),
        (
            lambda x: (x + 1, types.SimpleNamespace(y=x + 2)),
            lambda x: (x + 1, types.SimpleNamespace(y=x + 3)),
            "in a SimpleNamespace",
        ),
        (lambda x: (x - x.double().mean()).float(), lambda x: x - x.mean().item(), "with item()"),
    ],
)
def test_what_cannot_be_compared_is_listed_and_is_no_error(check, kernel, plain, text):
    result = check(kernel, plain, torch.randn(15) + 1000)
    assert (result.findings, text in " ".join(repr(result).split())) == ((), True)
    assert "reference_failed" in set(result.not_checked["reason"])


def test_a_reference_may_not_compute_in_python(check):
    with pytest.raises(InputError, match="tolist"):
        check(torch.sum, lambda x: torch.tensor(sum(x.tolist())), torch.randn(9))


def test_a_tensor_given_as_out_goes_to_the_kernel(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = crosscheck.check_kernel(torch.cos, torch.sin, torch.randn(3), out=torch.empty(3), repro=False)
    assert [x.op for x in result.findings] == ["cos"]


def test_a_module_class_is_no_kernel_to_call(check):
    with pytest.raises(InputError, match="not its class"):
        check(nn.ReLU, F.relu, torch.randn(3))


@pytest.mark.parametrize("shape", [(33, 7), (600, 512)])
def test_a_large_example_gives_each_of_its_values_at_most_once(shape):
    example = torch.arange(600 * 512.0).reshape(600, 512)
    first, second = (values.shuffled(example, shape, torch.Generator().manual_seed(seed)) for seed in (0, 1))
    assert (first.shape, len(first.unique())) == (shape, first.numel())
    assert (first != second).float().mean() > 0.99
