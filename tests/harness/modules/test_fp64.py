import pytest
import torch
from language import narrow_norm, preset
from torch import nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from harness.core import FORMATS
from harness.modules import Fp64Model, SimulatedModel, fp64


class Casting(nn.Module):
    def forward(self, x):
        steps = torch.arange(1, 5) / 3
        return (x.float() * steps).softmax(-1, dtype=torch.float32).half() + torch.full((4,), 0.1)


def test_casts_and_constants_inside_a_model_are_fp64_too():
    x = torch.randn(3, 4, dtype=torch.float64)
    expected = (x * (torch.arange(1, 5).double() / 3)).softmax(-1) + 0.1
    torch.testing.assert_close(Fp64Model(Casting())(x), expected, rtol=1e-14, atol=0)


def test_it_is_more_exact_than_double(monkeypatch):
    """transformers' RMSNorm casts to fp32."""
    ids, model = torch.arange(12)[None], preset()
    logits, doubled = Fp64Model(model)(ids).logits, preset().double()(ids).logits
    monkeypatch.setattr(LlamaRMSNorm, "forward", narrow_norm)
    assert (logits - Fp64Model(model)(ids).logits).abs().max() < 1e-12 < (logits - doubled).abs().max() < 1e-4


@pytest.mark.parametrize("bias", [False, True])
def test_a_large_weight_is_shared_and_widened_in_tiles(monkeypatch, bias):
    monkeypatch.setattr(fp64, "_TILE", 5000)
    layer, x = nn.Linear(200, 131, bias).bfloat16(), torch.randn(2, 200).double()
    reference = Fp64Model(layer)
    y = reference(x)
    sizes = [len(buffer) for buffer in reference._buffers.values()]
    assert (reference.module.weight.data_ptr(), max(sizes)) == (layer.weight.data_ptr(), 5000)
    torch.testing.assert_close(y, layer.double()(x), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("dtype", ["fp16", "bf16", "fp32"])
@pytest.mark.parametrize("scale", [1.0, 1e-5, 1e6, 1e36])
@pytest.mark.parametrize("by_columns", [False, True])
def test_a_simulated_product_has_the_rounded_weights(monkeypatch, dtype, scale, by_columns):
    monkeypatch.setattr(fp64, "_TILE", 5000)
    matrix, x = torch.randn(200, 131) * scale, torch.randn(3, 200).double() * 1000
    matrix = matrix.T.contiguous().T if by_columns else matrix
    simulated = SimulatedModel(nn.Identity(), FORMATS[dtype], 0)
    expected = x @ simulated.widen(matrix)
    assert (simulated.product(x, matrix) - expected).abs().max() < 2e-6 * expected.abs().max()


def test_a_simulated_product_ignores_a_flag_that_allows_bf16():
    matrix, x = torch.randn(200, 131).half(), torch.randn(3, 200).double()
    torch.set_float32_matmul_precision("medium")
    try:
        y = SimulatedModel(nn.Identity(), FORMATS["fp16"], 0).product(x, matrix)
    finally:
        torch.set_float32_matmul_precision("highest")
    torch.testing.assert_close(y, x @ matrix.double(), rtol=1e-12, atol=1e-12)
