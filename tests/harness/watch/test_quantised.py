"""Quantised models under `watch`: the verdict, the place of a fault, and the repro."""

import pytest
import torch
from quantised import stale_tail, two_layers, with_result

import crosscheck
import harness
from harness.core import load_results
from harness.faults.base import Intercepting

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


def by_torch_ao():
    return torch.ao.quantization.quantize_dynamic(two_layers())


def by_torchao():
    quantization, model = pytest.importorskip("torchao.quantization"), two_layers()
    quantization.quantize_(
        model, quantization.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False)
    )
    return model


def by_bitsandbytes():
    return two_layers(pytest.importorskip("bitsandbytes").nn.Linear4bit).to("cpu")


MODELS = [by_torch_ao, by_torchao, by_bitsandbytes]
KERNELS = ("linear_dynamic", "_int_mm", "gemm_4bit", "gemv_4bit")


def run_in(folder):
    return load_results(folder).runs[0]


@pytest.mark.parametrize("make", MODELS)
@torch.no_grad()
def test_a_healthy_model_is_a_plain_pass_and_gives_the_same_bits(make):
    model, x = make(), torch.randn(20, 128)
    with crosscheck.assert_correct(strict=True):
        watched = [model(x) for _ in range(3)]
    assert torch.equal(watched[-1], model(x))


@pytest.mark.parametrize("make", MODELS)
@torch.no_grad()
def test_a_fault_that_starts_late_is_found_at_its_op_and_module(make, tmp_path):
    model, calls = make(), iter(range(99))

    def late(func, *args, **kwargs):
        y = func(*args, **kwargs)
        return stale_tail(y) if next(calls) == 5 else y

    with Intercepting(late, *KERNELS), harness.watch(tmp_path, repro=False):
        for _ in range(3):
            model(torch.randn(20, 128))
    (finding,) = run_in(tmp_path).findings
    assert (finding.code, finding.site, finding.op.partition(".")[2] in KERNELS) == (
        "wrong_values",
        "2",
        True,
    )


def test_a_repeated_cast_to_8_bit_floats_is_checked(tmp_path):
    calls = iter(range(99))
    fault = with_result("_to_copy", lambda y: stale_tail(y) if next(calls) == 4 else y)
    with fault, harness.watch(tmp_path, repro=False):
        for _ in range(6):
            torch.randn(40).to(torch.float8_e4m3fn)
    assert [finding.op for finding in run_in(tmp_path).findings] == ["aten._to_copy"]


@pytest.mark.parametrize("make", [by_torch_ao, by_bitsandbytes])
@torch.no_grad()
def test_a_finding_says_so_if_no_script_could_make_its_call(make, tmp_path):
    model, fault = make(), Intercepting(lambda func, *args: func(*args) * 1.5, *KERNELS)
    with fault, harness.watch(tmp_path):
        model(torch.randn(20, 128))
    (finding,) = run_in(tmp_path).findings
    assert (finding.repro, "There is no repro" in finding.message) == (None, True)


def test_a_call_that_torch_refuses_for_its_dtype_is_no_finding(tmp_path):
    x = torch.randn(4, 4)
    with harness.watch(tmp_path, repro=False):
        for refused in (x.to(torch.float8_e4m3fn), torch.quantize_per_tensor(x, 0.1, 0, torch.qint8)):
            with pytest.raises(RuntimeError):
                refused @ x
    run = run_in(tmp_path)
    assert (run.findings, {row.reason for row in run.ops}) == ((), {None, "invalid_call"})


def test_a_healthy_4_bit_layer_is_not_said_to_hold_nan(tmp_path):
    """In fp64, its kernel would leave the output unwritten."""
    result = crosscheck.check_model(by_bitsandbytes(), torch.randn(4, 128), out=tmp_path, repro=False)
    assert result.verdict == "pass"
    assert not [finding for finding in run_in(tmp_path).findings if "NaN" in finding.message]
