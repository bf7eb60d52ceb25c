"""Each family of ops passes on the CPU, and fails when any one of its results is spoiled."""

import pytest
import torch
import torch.nn.functional as F
from checking import DTYPES, backward, problems, spoiling, verdicts
from torch import nn

from harness.faults.base import Intercepting
from harness.ops.calls import tiles, tolerances


def through(make, *shape):
    def work(dtype):
        y = make().to(dtype)(torch.randn(shape, dtype=dtype, requires_grad=True))
        backward(y[0] if isinstance(y, tuple) else y)

    return work


def of(function, *shapes):
    return lambda dtype: backward(
        function(*(torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes))
    )


def stepping(optimizer, **settings):
    def work(dtype):
        weights = [nn.Parameter(torch.randn(size, dtype=dtype)) for size in (3, 7)]
        step = optimizer(weights, lr=0.1, **settings).step
        for _ in range(2):
            for weight in weights:
                weight.grad = torch.randn_like(weight)
            step()

    return work


def linalg(function):
    return lambda dtype: function(torch.randn(2, 5, 5))


def experts(x, weights):
    """The second has no tokens."""
    return torch._grouped_mm(x, weights, torch.tensor([8, 8, 24], dtype=torch.int32))


def ids(*shape):
    return torch.randint(9, shape)


ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
SDPA = F.scaled_dot_product_attention
# Each call, with the number of float results of each op in it.
CALLS = {
    "linear": (through(lambda: nn.Linear(40, 24), 9, 40), {"addmm": 1, "mm": 1, "sum": 1}),
    "bmm": (of(torch.baddbmm, (3, 1, 6), (3, 5, 40), (3, 40, 6)), {"baddbmm": 1, "bmm": 1}),
    "experts": (of(experts, (24, 32), (3, 32, 16)), {"_grouped_mm": 1}),
    "mv": (of(torch.mv, (19, 40), (40,)), {"mv": 1}),
    "conv": (
        through(lambda: nn.Conv2d(4, 6, 3, 2, 1), 3, 4, 9, 8),
        {"convolution": 1, "convolution_backward": 3},
    ),
    "grouped conv": (
        through(lambda: nn.Conv1d(4, 6, 3, dilation=2, groups=2), 3, 4, 19),
        {"convolution_backward": 3},
    ),
    "transposed conv": (
        through(lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1), 2, 4, 5, 5),
        {"convolution": 1, "convolution_backward": 3},
    ),
    "layer norm": (
        through(lambda: nn.LayerNorm(24), 3, 5, 24),
        {"native_layer_norm": 3, "native_layer_norm_backward": 3},
    ),
    "group norm": (
        through(lambda: nn.GroupNorm(2, 6), 4, 6, 11),
        {"native_group_norm": 3, "native_group_norm_backward": 3},
    ),
    "batch norm": (
        through(lambda: nn.BatchNorm1d(6), 4, 6, 11),
        {"native_batch_norm": 3, "native_batch_norm_backward": 3},
    ),
    "softmax": (of(lambda x: x.softmax(1), (5, 9, 4)), {"_softmax": 1, "_softmax_backward_data": 1}),
    "cross entropy": (
        of(lambda x: F.cross_entropy(x, ids(20), ignore_index=3), (20, 9)),
        {"_log_softmax": 1, "_log_softmax_backward_data": 1, "nll_loss_forward": 2, "nll_loss_backward": 1},
    ),
    "causal attention": (
        of(
            lambda *qkv: SDPA(*qkv, is_causal=True, enable_gqa=True), (2, 4, 9, 8), (2, 2, 9, 8), (2, 2, 9, 8)
        ),
        {ATTENTION: 2, f"{ATTENTION}_backward": 3},
    ),
    "masked attention": (
        of(lambda q: SDPA(q, q, q, torch.rand(2, 1, 9, 9) > 0.3), (2, 2, 9, 8)),
        {ATTENTION: 2},
    ),
    "max pool": (
        of(lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True), (2, 3, 8, 9)),
        {"max_pool2d_with_indices": 1, "max_pool2d_with_indices_backward": 1},
    ),
    "average pool": (
        of(lambda x: F.avg_pool2d(x, 3, 2, 1), (2, 3, 8, 9)),
        {"avg_pool2d": 1, "avg_pool2d_backward": 1},
    ),
    "adaptive pool": (
        of(lambda x: F.adaptive_avg_pool2d(x, 3), (2, 3, 8, 9)),
        {"_adaptive_avg_pool2d_backward": 1},
    ),
    "nearest": (of(lambda x: F.interpolate(x, (74, 5)), (2, 2, 6, 7)), {"upsample_nearest2d": 1}),
    "embedding": (
        of(lambda w: F.embedding(ids(4, 5), w, 2, scale_grad_by_freq=True), (9, 16)),
        {"embedding_dense_backward": 1},
    ),
    "bags": (
        of(lambda w: F.embedding_bag(ids(4, 5), w), (9, 16)),
        {"_embedding_bag": 1, "_embedding_bag_backward": 1},
    ),
    "losses": (of(F.smooth_l1_loss, (9, 16), (9, 16)), {"smooth_l1_loss": 1, "smooth_l1_loss_backward": 1}),
    "gelu": (of(F.gelu, (9, 16)), {"gelu": 1, "gelu_backward": 1}),
    "reductions": (
        of(lambda x: x.cumsum(1).norm() + x.mean() + x.var(0).sum(), (9, 30)),
        {"cumsum": 1, "linalg_vector_norm": 1, "var": 1},
    ),
    "lstm": (
        lambda dtype: through(lambda: nn.LSTM(6, 8, bidirectional=True), 5, 3, 6)(torch.float32),
        {"mkldnn_rnn_layer": 3, "mkldnn_rnn_layer_backward": 7},
    ),
    "foreach": (stepping(torch.optim.AdamW, foreach=True), {"_foreach_sqrt": 2}),
    "svd": (linalg(torch.linalg.svd), {"_linalg_svd": 3}),
    "eigh": (linalg(torch.linalg.eigh), {"_linalg_eigh": 2}),
    "eig": (linalg(torch.linalg.eig), {"linalg_eig": 2}),
    "qr": (linalg(torch.linalg.qr), {"linalg_qr": 2}),
    "lu": (
        linalg(lambda x: (torch.linalg.lu(x), x.inverse(), x.geqrf())),
        {"linalg_lu": 3, "linalg_inv_ex": 1, "geqrf": 2},
    ),
    "fft": (
        linalg(lambda x: torch.fft.irfft(torch.fft.rfft(x) * 1j)),
        {"_fft_r2c": 1, "_fft_c2r": 1, "mul": 1},
    ),
}
RESULTS = [
    (name, op, n) for name, (_, ops) in CALLS.items() for op, count in ops.items() for n in range(count)
]
OPTIMIZERS = {
    "_fused_sgd_": (
        stepping(torch.optim.SGD, fused=True, momentum=0.9, nesterov=True, weight_decay=0.1),
        (0, 1, 2),
    ),
    "_fused_adam_": (
        stepping(torch.optim.Adam, fused=True, amsgrad=True, weight_decay=0.1),
        (0, 1, 2, 3, 4, 5),
    ),
    "_fused_adamw_": (stepping(torch.optim.AdamW, fused=True, maximize=True), (0, 2, 3)),
    "_fused_adagrad_": (stepping(torch.optim.Adagrad, fused=True, lr_decay=0.1), (0, 2)),
    "_foreach_addcdiv_": (stepping(torch.optim.Adam, foreach=True), (0,)),
    "_foreach_lerp_": (stepping(torch.optim.NAdam, foreach=True), (0,)),
    "addcmul_": (stepping(torch.optim.RMSprop, foreach=False), (0,)),
}


@pytest.fixture(params=["whole", "in tiles"])
def _tiled(request, monkeypatch):
    """In tiles, a call also takes the other paths that only a large one takes."""
    if request.param == "in tiles":
        monkeypatch.setattr(tiles, "TILE_ELEMENTS", 200)
        monkeypatch.setattr(tolerances, "_FEWEST_TO_SELECT", 0)


def larger(y):
    y.mul_(1.002)


@pytest.mark.usefixtures("_tiled")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", CALLS)
def test_the_cpu_passes_with_every_call_checked(name, dtype):
    assert problems(lambda: CALLS[name][0](dtype)) == []


@pytest.mark.usefixtures("_tiled")
@pytest.mark.parametrize(("name", "op", "result"), RESULTS)
def test_each_result_is_checked(name, op, result):
    assert problems(lambda: CALLS[name][0](torch.float32), spoiling(op, larger, result))[0] == (
        op,
        "wrong_values",
    )


@pytest.mark.parametrize(("name", "op"), [(name, op) for name, op, result in RESULTS if not result])
def test_a_gain_of_five_percent_is_caught_in_fp16(name, op):
    assert (op, "wrong_values") in problems(
        lambda: CALLS[name][0](torch.float16), spoiling(op, lambda y: y.mul_(1.05))
    )


def test_a_tile_names_the_place_in_the_whole_result(monkeypatch):
    monkeypatch.setattr(tiles, "TILE_ELEMENTS", 200)
    seen = verdicts(
        lambda: torch.randn(30, 8) @ torch.randn(8, 40), spoiling("mm", lambda y: y[17, 33].add_(1))
    )
    assert f"flat index {17 * 40 + 33}." in seen[-1].wrong.detail


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", OPTIMIZERS)
def test_optimizers_pass(op, dtype):
    assert problems(lambda: OPTIMIZERS[op][0](dtype)) == []


@pytest.mark.parametrize(
    ("op", "argument"), [(op, n) for op, (_, written) in OPTIMIZERS.items() for n in written]
)
def test_each_tensor_of_an_optimizer_is_checked(op, argument):
    found = problems(lambda: OPTIMIZERS[op][0](torch.float32), spoiling(op, larger, argument=argument))
    # A write to an input that should only be read is listed as a change that no op made, too.
    assert {name for name, _ in found} - {"a write to a tensor"} == {op}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", ["_fused_adamw_", "_foreach_addcdiv_"])
def test_a_step_that_does_nothing_is_caught(op, dtype):
    assert (op, "wrong_values") in problems(
        lambda: OPTIMIZERS[op][0](dtype), Intercepting(lambda *_, **__: None, op)
    )


@pytest.mark.parametrize("name", ["SGD", "AdamW", "Adagrad"])
def test_a_step_must_be_skipped_after_an_overflow(name):
    def work():
        weight = nn.Parameter(torch.randn(7))
        weight.grad, optimizer = torch.randn(7), getattr(torch.optim, name)([weight], 0.1, fused=True)
        optimizer.found_inf = torch.ones(())
        optimizer.step()

    def not_skipping(func, *args, **kwargs):
        return func(*args, **kwargs | {"found_inf": None})

    op = f"_fused_{name.lower()}_"
    assert problems(work) == []
    assert problems(work, Intercepting(not_skipping, op)) == [(op, "wrong_values")]


@pytest.mark.parametrize(
    ("op", "work"),
    [
        ("hardshrink_backward", of(F.hardshrink, (40,))),
        ("_linalg_slogdet", lambda dtype: torch.slogdet(torch.ones(2, 0, 0, dtype=dtype))),
    ],
)
def test_a_wrong_result_still_fails_after_its_exemptions_are_tried(op, work):
    assert problems(lambda: work(torch.float32)) == []
    assert problems(lambda: work(torch.float32), spoiling(op, larger)) == [(op, "wrong_values")]


@pytest.mark.parametrize("argument", [3, 4])
def test_running_statistics_are_checked(argument):
    fault = spoiling("native_batch_norm", larger, argument=argument)
    assert problems(lambda: CALLS["batch norm"][0](torch.float32), fault) == [
        ("native_batch_norm", "wrong_values")
    ]


@pytest.mark.parametrize(
    ("name", "op"),
    [
        ("linear", "addmm"),
        ("conv", "convolution"),
        ("conv", "convolution_backward"),
        ("layer norm", "native_layer_norm_backward"),
        ("softmax", "_softmax"),
        ("causal attention", ATTENTION),
        ("average pool", "avg_pool2d"),
        ("embedding", "embedding_dense_backward"),
        ("cross entropy", "nll_loss_forward"),
        ("losses", "smooth_l1_loss"),
    ],
)
def test_a_bug_that_the_fp64_kernel_shares_is_caught(name, op):
    kernel = torch.library.get_kernel(f"aten::{op}", "CPU")

    def wrong(keys, *args, **kwargs):
        result = kernel.call_boxed(keys, *args, **kwargs)
        larger(result[0] if isinstance(result, tuple) else result)
        return result

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(op, wrong, "CPU", with_keyset=True, allow_override=True)
        assert (op, "wrong_values") in problems(lambda: CALLS[name][0](torch.float32))
