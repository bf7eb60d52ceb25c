"""A large call is right if it is within a part of its tolerance. That must be quick, and hide no error."""

import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from checking import DTYPES, backward, problems, spoiling
from real_calls import codes, load, with_result

from harness.ops import HostTensor, RecordedCall, host_tensors
from harness.ops.calls import tolerances, values
from harness.ops.calls.tiles import tiles
from harness.ops.references import REFERENCES, Tile, attention_scores

ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"


@pytest.fixture
def whole_tolerances(monkeypatch):
    """The results whose whole tolerance was computed, for more than a few elements."""
    seen, tolerance = [], tolerances.tolerance

    def noted(r, tile, key):
        if tile.y(key).size > 4096:
            seen.append((tile.whole.op, key))
        return tolerance(r, tile, key)

    monkeypatch.setattr(tolerances, "tolerance", noted)
    return seen


@pytest.mark.parametrize(
    "shape", [(1, 4096, 4096), (64, 8192, 2048), (128, 11008, 4096), (768, 8192, 768), (4096, 50257, 768)]
)
def test_a_matmul_is_cut_so_that_widening_costs_little_beside_its_products(shape):
    def zeros(*shape):
        return HostTensor(np.broadcast_to(np.float32(0), shape), "fp32")

    rows, terms, columns = shape
    args = {"left": zeros(rows, terms), "right": zeros(terms, columns), "bias": None}
    tiled = tiles(RecordedCall("mm", args, {0: zeros(rows, columns)}), REFERENCES["mm"], [0])
    widened = sum(x.size for tile, _ in tiled for x in host_tensors(tile.pieces))
    assert widened < 1.5 * terms * (rows + columns) + rows * terms * columns / 100


@pytest.mark.parametrize("error", [0, 0.1])
def test_a_result_near_zero_is_checked_in_a_product_of_several_pieces(error, whole_tolerances):
    torch.manual_seed(0)
    x, weight = torch.randn(96, 30_000), torch.randn(30_000, 96)
    x[:, :3000] = 0  # So the lower bound, which reads the first terms, is too low for the smallest results.
    smallest = (x @ weight).abs().argmin()
    found = problems(lambda: x @ weight, spoiling("mm", lambda y: y.view(-1)[smallest].add_(error)))
    assert found == [("mm", "wrong_values")] * bool(error)
    assert bool(whole_tolerances) == bool(error)


def test_the_memory_for_a_wrong_product_does_not_grow_with_its_sum(monkeypatch):
    def peak(terms):
        x = torch.randn(200, terms)
        tracemalloc.start()
        try:
            assert problems(lambda: x @ x.T, spoiling("mm", lambda y: y[:2].add_(1))) == [
                ("mm", "wrong_values")
            ]
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    monkeypatch.setattr("harness.ops.calls.tiles.TILE_ELEMENTS", 1 << 18)
    assert peak(16_000) < 1.5 * peak(2_000)


@pytest.mark.parametrize("terms", [1000, 10_000, 3_000_000])
def test_a_wrong_dot_product_fails(terms):
    def work():
        return torch.rand(terms) @ torch.rand(terms)

    assert problems(work) == []
    assert problems(work, spoiling("dot", lambda y: y.mul_(1.01))) == [("dot", "wrong_values")]


def attention(queries, keys, dtype=torch.float32, size=1.0):
    """Causal, with two query heads for each key head."""

    def work():
        q, k, v = (
            torch.randn(1, heads, tokens, 16).mul(size).to(dtype).requires_grad_()
            for heads, tokens in ((4, queries), (2, keys), (2, keys))
        )
        backward(F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True))

    return work


@pytest.fixture
def _small_blocks(monkeypatch):
    monkeypatch.setattr(attention_scores, "_MOST_SCORES", 4000)


@pytest.mark.usefixtures("_small_blocks")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("queries", "keys", "size"), [(100, 100, 1), (100, 100, 4), (50, 90, 1), (90, 50, 1)]
)
def test_attentions_lower_bounds_are_below_its_tolerance(queries, keys, size, dtype, monkeypatch):
    compared = []

    def comparing(r, tile, key):
        bounds = list(tolerances.lower_bounds(r, tile, key))
        if tile.whole.op.startswith(ATTENTION):
            compared.append((bounds[0] <= bounds[-1]).all())
        return bounds

    monkeypatch.setattr(values, "lower_bounds", comparing)
    assert problems(attention(queries, keys, dtype, size)) == []
    assert compared == [True] * 5


@pytest.mark.usefixtures("_small_blocks")
@pytest.mark.parametrize("token", [0, 9, 10, 99])
@pytest.mark.parametrize(("suffix", "result"), [("", 0), *(("_backward", n) for n in range(3))])
def test_one_wrong_element_of_causal_attention_fails_in_any_block(suffix, result, token):
    fault = spoiling(ATTENTION + suffix, lambda y: y[0, 1, token, 3].add_(1e-3), result)
    assert problems(attention(100, 100), fault)[0] == (ATTENTION + suffix, "wrong_values")


@pytest.mark.usefixtures("_small_blocks")
@pytest.mark.parametrize("poisoned", range(3))
def test_a_nan_that_a_causal_mask_hides_from_the_first_blocks_is_no_error(poisoned):
    def work():
        tensors = torch.randn(3, 1, 2, 100, 16)
        tensors[poisoned, 0, 1, 70, 3] = torch.nan
        backward(F.scaled_dot_product_attention(*tensors.requires_grad_(), is_causal=True))

    assert [found for found in problems(work) if found[0].startswith(ATTENTION)] == []


def test_the_gradients_of_attention_pass_without_their_whole_tolerance(whole_tolerances):
    assert problems(attention(512, 512, torch.bfloat16)) == []
    assert [op for op, _ in whole_tolerances if op.startswith(ATTENTION)] == []


def test_a_lower_bound_that_overflows_accepts_nothing():
    def work():
        x = torch.randn(3, 1, 2, 16, 8, dtype=torch.float64, requires_grad=True)
        (y := F.scaled_dot_product_attention(*x)).backward(torch.randn_like(y) * 1e160)

    op = f"{ATTENTION}_backward"
    assert (op, "wrong_values") in problems(work, spoiling(op, lambda y: y.mul_(2), 2))


@pytest.mark.parametrize("garbage", [1e30, torch.inf])
def test_what_a_momentum_buffer_held_before_the_first_step_excuses_nothing(garbage):
    def work():
        tensors = [torch.randn(100)], [torch.randn(100)], [torch.full([100], garbage)]
        settings = {"weight_decay": 0, "momentum": 0.9, "lr": 0.1, "dampening": 0}
        torch._fused_sgd_(*tensors, **settings, nesterov=False, maximize=False, is_first_step=True)

    assert problems(work) == []
    fault = spoiling("_fused_sgd_", lambda y: y.mul_(1.001), argument=2)
    assert problems(work, fault) == [("_fused_sgd_", "wrong_values")]


def second_step(name, dtype=torch.float32, **settings):
    torch.manual_seed(0)
    weight = torch.randn(200, 100, dtype=dtype, requires_grad=True)
    optimizer = getattr(torch.optim, name)([weight], 1e-3, fused=True, **settings)
    weight.grad = torch.randn_like(weight)
    optimizer.step()
    weight.grad = torch.randn_like(weight)
    optimizer.grad_scale, optimizer.found_inf = torch.full([1], 4.0), torch.zeros(())  # As GradScaler does.
    return optimizer.step


OPTIMIZERS = {"AdamW": {}, "Adam": {"amsgrad": True}, "SGD": {"momentum": 0.9}, "Adagrad": {}}


# In 16 bits, the CPU's fused SGD is really wrong (pytorch 191763).
@pytest.mark.parametrize(
    ("name", "dtype"), [(name, x) for name in OPTIMIZERS for x in DTYPES if name != "SGD" or x.itemsize > 2]
)
def test_a_fused_optimizer_passes_without_its_whole_tolerance(name, dtype, whole_tolerances):
    step = second_step(name, dtype, **OPTIMIZERS[name])
    assert (problems(step), whole_tolerances) == ([], [])


@pytest.mark.parametrize(
    ("name", "argument"), [("AdamW", 0), ("AdamW", 1), ("AdamW", 2), ("Adam", 4), ("SGD", 2), ("Adagrad", 2)]
)
def test_one_wrong_element_of_a_large_fused_step_fails(name, argument):
    op, gain = f"_fused_{name.lower()}_", 1.002 if name == "Adam" else 1.00003
    fault = spoiling(op, lambda y: y.view(-1)[y.abs().argmax()].mul_(gain), argument=argument)
    assert (op, "wrong_values") in problems(second_step(name, **OPTIMIZERS[name]), fault)


def test_the_mean_square_of_an_h100_is_within_the_lower_bound_and_a_wrong_one_fails():
    call, key = load("fused_adamw"), "exp_avg_sqs"
    tile = Tile(call, REFERENCES[call.op], [call.args])
    r = tolerances.rounding_of(call, tile.reference, call.results[key].format)
    bound, whole = tolerances.lower_bounds(r, tile, key)
    assert (np.abs(call.results[key].wide() - tile.y(key)) < 2 * bound).all()
    assert (bound < whole).all()
    assert codes(with_result(call, key, lambda y: y * 1.0003)) == ["wrong_values"]
