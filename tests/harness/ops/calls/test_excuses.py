"""An excuse reaches no further than its cause: a correct call passes, and a fault beside it is caught."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from checking import DTYPES, backward, problems, spoiling
from odd_elements import trials
from torch import nn

from harness.faults.base import Intercepting

ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"


def randn(*shape, at=None, value=None, dtype=torch.float32):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))
    if at is not None:
        x[at] = value
    return x.to(dtype)


def scaling(op, at, factor=1.5, result=0):
    return spoiling(op, lambda y: y[at].mul_(factor), result)


def setting(op, at, value, result=0):
    return spoiling(op, lambda y: y[at].fill_(value), result)


def replacing(op, function):
    return Intercepting(lambda func, *args, **kwargs: function(*args, **kwargs), op)


def matrices(first):
    return torch.stack([first, randn(4, 4) + 4 * torch.eye(4)])


def attention_with_a_large_channel():
    q, k, v = randn(3, 1, 2, 16, 32, at=(2, ..., 0), value=3000, dtype=torch.bfloat16)
    return F.scaled_dot_product_attention(q, k, v)


def gradient(function, x, size=1.0):
    y = function(x.requires_grad_())
    y.backward(torch.full_like(y, size))


def sampled(grid, image=None, **options):
    image = randn(2, 2, 6, 6) if image is None else image
    return F.grid_sample(image, grid, align_corners=False, **options)


def half(*values):
    return torch.tensor(values, dtype=torch.float16)


def confident_ctc_loss():
    targets = torch.arange(1, 21)
    logits = (18 * F.one_hot(targets.repeat_interleave(4), 30) + randn(8, 80, 30)).transpose(0, 1)
    F.ctc_loss(logits.requires_grad_().log_softmax(2), targets.expand(8, -1), [80] * 8, [20] * 8).backward()


def ill_conditioned():
    vectors = torch.linalg.qr(randn(256, 256).double())[0]
    return ((vectors * torch.logspace(0, -5, 256)) @ vectors.T).float()


def fused_adam_step():
    weight = randn(40, dtype=BF16).requires_grad_()
    weight.grad = randn(40, dtype=BF16)
    torch.optim.Adam([weight], fused=True).step()


ONES, TWICE = torch.ones(4, 4), torch.tensor([1, 1, 3])
BF16 = torch.bfloat16
# The call, a fault that the odd input does not explain, and the outcomes that the correct call may have.
BESIDE = {
    "an outlier channel in an activation": (
        lambda: F.gelu(randn(4, 99, at=(..., 7), value=1e4, dtype=BF16)),
        replacing("gelu", torch.clone),
    ),
    "an outlier channel in attention": (attention_with_a_large_channel, setting(ATTENTION, (..., 1), 0)),
    "a mask in a row": (
        lambda: F.leaky_relu(randn(4, 9, at=(..., 8), value=torch.finfo().min)),
        setting("leaky_relu", (0, 0), 1e20),
    ),
    "a large value beside a small argument": (
        lambda: torch.tensor([1e-8, 5.0]).log1p(),
        replacing("log1p", lambda x: (1 + x).log()),
    ),
    "a large pixel": (
        lambda: F.interpolate(randn(1, 1, 9, 9, at=(..., 0, 0), value=1e6), 20, mode="bicubic"),
        scaling("upsample_bicubic2d", (..., 19, 19), 1.001),
    ),
    "a large pixel in a bicubic grid": (
        lambda: sampled(
            torch.full((2, 1, 1, 2), 0.8), randn(2, 2, 12, 12, at=(..., 0, 0), value=1e6), mode="bicubic"
        ),
        scaling("grid_sampler_2d", 0, 1.01),
    ),
    "a grid beyond the border": (
        lambda: gradient(
            lambda grid: sampled(grid, mode="bicubic", padding_mode="border"), 2 * randn(2, 4, 4, 2)
        ),
        spoiling("grid_sampler_2d_backward", lambda y: y.add_(0.01), -1),
    ),
    "a large value in a convolution": (
        lambda: F.conv2d(randn(1, 2, 12, 12, at=(..., 0, 0), value=1e6), randn(2, 2, 3, 3)),
        scaling("convolution", (..., 9, 9), 1.001),
    ),
    "a NaN that is skipped": (
        lambda: randn(4, 8, at=(0, 0), value=torch.nan).nansum(1),
        setting("nansum", 2, torch.nan),
    ),
    "an infinite start": (
        lambda: torch.full((4,), -torch.inf).scatter_reduce(0, TWICE, randn(3), "amax"),
        setting("scatter_reduce", 1, torch.nan),
    ),
    "an infinity in another row": (
        lambda: randn(4, 8, at=(0, 0), value=torch.inf) @ randn(8, 3),
        setting("mm", 2, torch.nan),
    ),
    "a NaN in another head": (
        lambda: F.scaled_dot_product_attention(*randn(3, 1, 2, 9, 8, at=(2, 0, 0, 3), value=torch.nan)),
        setting(ATTENTION, (0, 1), torch.nan),
    ),
    "a repeated index, at another place": (
        lambda: randn(6).index_put((TWICE,), randn(3)),
        scaling("index_put", 3),
    ),
    "a repeated index, at its own place": (
        lambda: randn(6).index_copy(0, TWICE, randn(3)),
        setting("index_copy", 1, 9),
    ),
    "a singular matrix in a batch": (
        lambda: torch.linalg.inv_ex(matrices(ONES + 1e-8 * randn(4, 4))),
        scaling("linalg_inv_ex", 1, 1.001),
        "nan_in_fp64_too",
    ),
    "a singular system in a batch": (
        lambda: torch.linalg.solve_ex(matrices(ONES + 1e-7 * randn(4, 4)), randn(2, 4, 3)),
        scaling("_linalg_solve_ex", 1, 1.001),
    ),
    "a singular matrix's determinant": (
        lambda: matrices(ONES).slogdet(),
        setting("_linalg_slogdet", 0, 3, result=1),
    ),
    "an ill-conditioned fit in a batch": (
        lambda: torch.linalg.lstsq(
            matrices(randn(4, 4, at=(0, 1), value=1e4)), randn(2, 4, 3), driver="gelsd"
        ),
        scaling("linalg_lstsq", 1, 1.001),
    ),
    "a row beyond the range of a norm": (
        lambda: F.layer_norm(randn(3, 16, at=(0, 0), value=1e25), [16]),
        scaling("native_layer_norm", 1),
        "beyond_range",
    ),
    "a result at the end of the range": (
        lambda: torch.tensor([89.2] + [3.0] * 63).cosh(),
        setting("cosh", 1, torch.inf),
        "beyond_range",
    ),
    "a mask that is moved": (
        lambda: torch.full((4,), torch.finfo().min) * 0.99,
        setting("mul", 1, -torch.inf),
    ),
    "an overflow in another element's loss": (
        lambda: F.huber_loss(half(6e4, 1), half(-6e4, 3), reduction="none", delta=0.1),
        setting("huber_loss", 1, torch.inf),
        "overflow",
    ),
    "a very negative logit": (
        lambda: F.binary_cross_entropy_with_logits(half(-9, 0.5), half(0, 0), reduction="none"),
        scaling("binary_cross_entropy_with_logits", 1, 1.02),
    ),
    "a gate that underflows": (lambda: F.glu(torch.tensor([1e3, 1e3, -89, -20])), setting("glu", 1, 0)),
    "a gradient at NaN": (
        lambda: gradient(F.elu, randn(40, at=slice(0, 40, 3), value=torch.nan)),
        setting("elu_backward", 0, 7),
    ),
    "an infinite input of GELU": (
        lambda: F.gelu(randn(40, at=0, value=torch.inf)),
        setting("gelu", 0, -torch.inf),
    ),
    "a polynomial that overflows": (
        lambda: torch.special.hermite_polynomial_h(torch.tensor([1e9, 0.3]), 9),
        scaling("special_hermite_polynomial_h", 1, 1.001),
    ),
    "a grid point that is NaN": (
        lambda: sampled(randn(2, 3, 3, 2, at=(0, 0, 0), value=torch.nan) / 3),
        scaling("grid_sampler_2d", 1, 1.01),
        "unspecified",
    ),
    "a bag of one row": (
        lambda: F.embedding_bag(torch.zeros(1, 4000).long(), torch.full((3, 2), 0.1), mode="sum"),
        scaling("_embedding_bag_forward_only", 0, 1.001),
    ),
    "the distance of a point to itself": (
        lambda: torch.cdist(randn(30, 8), randn(30, 8)),
        scaling("_euclidean_dist", (0, 1), 1.001),
        "cheaper_arithmetic",
    ),
    "saturated gates": (
        lambda: backward(nn.LSTM(40, 16)(3 * randn(30, 2, 40) - 8)[0]),
        spoiling("mkldnn_rnn_layer_backward", lambda y: y.mul_(1.01), 1),
    ),
    "an LSTM without biases": (
        lambda: backward(nn.LSTM(6, 8, bias=False)(randn(5, 2, 6))[0]),
        spoiling("mkldnn_rnn_layer_backward", lambda y: y.mul_(1.01), 1),
    ),
    "the centre of an affine grid": (
        lambda: F.affine_grid(torch.eye(2, 3)[None], [1, 1, 7, 7], align_corners=False),
        setting("affine_grid_generator", (0, 3, 3), 1e-5),
    ),
    "a confident CTC loss": (confident_ctc_loss, spoiling("_ctc_loss", lambda y: y.add_(1e-4))),
    "a confident CTC gradient": (confident_ctc_loss, spoiling("_ctc_loss_backward", lambda y: y.mul_(1.05))),
    "a small singular value in fp64": (
        lambda: torch.linalg.pinv(torch.tensor([1, 1e-8]).double().diag()),
        setting("linalg_pinv", 1, 0),
    ),
    "a wholly masked row in fp64": (
        lambda: F.scaled_dot_product_attention(
            *randn(3, 1, 1, 8, 16).double(), torch.full((8, 8), -1e9).double().triu()
        ),
        scaling(ATTENTION, (0, 0, 0), 1.0001),
    ),
    "a loss whose gradient underflows": (
        lambda: gradient(lambda x: F.mse_loss(x, torch.zeros_like(x)), randn(256, 256).half(), 1024),
        spoiling("mse_loss_backward", lambda y: y.mul_(1.01)),
        "cheaper_arithmetic",
    ),
    "the upper bound of logit": (
        lambda: half(0, 0.25, 1).logit(1e-6),
        scaling("logit", 1, 1.05),
        "cheaper_arithmetic",
    ),
    "a constant row with a tiny eps": (
        lambda: backward(nn.LayerNorm(768, eps=1e-12)(torch.full((4, 768), 0.3, requires_grad=True))),
        spoiling("native_layer_norm_backward", lambda y: y.mul_(1.1)),
        "cheaper_arithmetic",
    ),
    "an ill-conditioned matrix": (
        lambda: ill_conditioned().inverse(),
        setting("linalg_inv_ex", 0, torch.nan),
    ),
    "a matrix with no Cholesky factor": (
        lambda: torch.linalg.cholesky_ex(matrices(randn(4, 4, at=(1, 1), value=-9))),
        scaling("linalg_cholesky_ex", 1, 1.001),
    ),
    "a badly scaled matrix": (
        lambda: torch.tensor([1e4, 1, 1e-4]).diag().inverse(),
        scaling("linalg_inv_ex", 1),
    ),
    "an ill-conditioned determinant": (
        lambda: ill_conditioned().slogdet(),
        scaling("_linalg_slogdet", (), -1),
    ),
    "a large mean in a batch norm": (
        lambda: F.batch_norm(100 + randn(32, 2, 32, 32), None, None, training=True),
        scaling("native_batch_norm", ..., 1.01),
    ),
    "a large mean in bf16": (
        lambda: F.layer_norm((100 + randn(16, 256)).to(BF16), [256]),
        scaling("native_layer_norm", ..., 1.1),
    ),
    "a beta that bf16 cannot hold": (
        fused_adam_step,
        spoiling("_fused_adam_", torch.Tensor.zero_, argument=3),
    ),
    "a large angle in bf16": (lambda: torch.arange(512, 999).to(BF16).sin(), scaling("sin", 7, -1)),
    "a saturated tanh in bf16": (
        lambda: gradient(torch.tanh, 2.7 + randn(40, dtype=BF16) / 9),
        setting("tanh_backward", 0, 0),
    ),
    "a variance beside a large mean": (lambda: (100 + randn(4, 256)).to(BF16).var(1), scaling("var", 0, 1.1)),
    "the tail of erfc": (lambda: torch.tensor([4.0]).erfc(), setting("erfc", 0, 0)),
    "coordinates in bf16": (
        lambda: sampled(randn(1, 32, 32, 2, dtype=BF16) / 3, randn(1, 1, 64, 64, dtype=BF16)),
        setting("grid_sampler_2d", ..., 0),
        "cheaper_arithmetic",
    ),
    "labels on the edges of bins": (lambda: torch.arange(10.0).histc(10, 0, 10), setting("histc", 4, 0)),
    "a long sum in bf16": (
        lambda: torch.zeros(8, 64, dtype=BF16).index_add(
            0, torch.arange(2048) % 8, randn(2048, 64, dtype=BF16)
        ),
        scaling("index_add", ..., -1),
        "cheaper_arithmetic",
    ),
    "a pixel that a long axis skips": (
        lambda: gradient(lambda x: F.interpolate(x, (2, 615), mode="bicubic"), randn(2, 3, 4, 1025)),
        spoiling("upsample_bicubic2d_backward", lambda y: y.mul_(1.02)),
    ),
    "a spectrum with a few large values": (
        lambda: torch.fft.irfftn(torch.view_as_complex(randn(1, 6, 65, 2)).expand(129, 6, 65)),
        spoiling("_fft_c2r", lambda y: y.add_(1e-4)),
    ),
    "a confident log_softmax with an out tensor": (
        lambda: torch.log_softmax(5 * randn(50, 9), 1, out=torch.empty(50, 9)),
        spoiling("log_softmax", lambda y: y.add_(1e-4)),
    ),
    "a window in 16 bits": (
        lambda: torch.hann_window(1000, dtype=BF16),
        scaling("hann_window", 500, 0.9),
        "cheaper_arithmetic",
    ),
}


@pytest.mark.parametrize("name", BESIDE)
def test_a_fault_beside_the_cause_is_caught(name):
    work, fault, *allowed = BESIDE[name]
    assert {code for _, code in problems(work)} <= set(allowed)
    assert {code for op, code in problems(work, fault) if op in fault.ops} & {"wrong_values", "not_finite"}


def test_a_one_pass_variance_of_values_with_a_large_mean_is_a_warning():
    def one_pass(func, x, shape, weight, bias, eps):
        mean = x.mean(1, keepdim=True)
        rstd = (x.square().mean(1, keepdim=True) - mean.square() + eps).rsqrt()
        return (x - mean) * rstd, mean, rstd

    def outcome(mean):
        return problems(
            lambda: F.layer_norm(mean + randn(64, 256), [256]), Intercepting(one_pass, "native_layer_norm")
        )

    assert outcome(3) == []
    assert outcome(500) == [("native_layer_norm", "cheaper_arithmetic")]


@pytest.mark.parametrize("value", [torch.nan, torch.inf, torch.finfo().min])
def test_a_coordinate_that_is_not_finite_does_not_crash_the_check(value):
    def work():
        grid = randn(2, 3, 3, 2, at=(0, 0, 0), value=value)
        gradient(lambda image: sampled(grid, image, mode="bicubic"), randn(2, 2, 6, 6))

    assert {code for _, code in problems(work)} <= {"unspecified"}


def test_any_of_the_values_for_a_repeated_index_may_be_kept():
    def first_wins(x, dim, index, source):
        return x.index_copy(dim, index.flip(0), source.flip(0))

    assert (
        problems(lambda: randn(6).index_copy(0, TWICE, randn(3)), replacing("index_copy", first_wins)) == []
    )


def test_an_integer_is_compared_with_a_float_in_fp32():
    def work():
        return torch.tensor([16777217, 16777300]) > 16777216.5

    assert problems(work) == []
    assert problems(work, setting("gt", 1, False)) == [("gt", "wrong_values")]


def test_the_slopes_that_rrelu_saves_are_checked():
    def work():
        F.rrelu(randn(24, 40), training=True)

    assert problems(work) == []
    other_slopes = spoiling("rrelu_with_noise", lambda slopes: slopes.mul_(0.9), argument=1)
    assert problems(work, other_slopes) == [("rrelu_with_noise", "wrong_values")]


def test_the_encoder_fast_path_is_held_to_the_plain_layer():
    """Torch's kernel takes an additive bias for a boolean mask, in fp64 too (pytorch 118628)."""
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval().requires_grad_(False)
    x, causal = randn(2, 6, 16), nn.Transformer.generate_square_subsequent_mask(6)
    assert problems(lambda: layer(x, causal)) == []
    assert problems(lambda: layer(x, -randn(6, 6).abs() * (1 - torch.eye(6)))) == [
        ("_transformer_encoder_layer_fwd", "wrong_values")
    ]


IN_FP64 = {
    "mm": lambda x: x @ x.T,
    "exp": torch.exp,
    "erf": torch.erf,
    "add": lambda x: x + x.flip(0),
    "sum": lambda x: x.sum(1),
    "_softmax": lambda x: x.softmax(1),
    "native_layer_norm": lambda x: F.layer_norm(x, [40]),
    "linalg_inv_ex": torch.linalg.inv,
}


@pytest.mark.parametrize("op", IN_FP64)
def test_fp64_that_is_computed_in_fp32_fails(op):
    def work():
        IN_FP64[op](torch.randn(40, 40, dtype=torch.float64))

    assert problems(work) == []
    assert problems(work, spoiling(op, lambda y: y.copy_(y.float()))) == [(op, "wrong_values")]


def test_tiny_fp64_values_pass():
    assert problems(lambda: backward((300 * randn(9, 40).double()).requires_grad_().softmax(1))) == []


EXPLAINED = {
    ("missed", "linalg"): "A matrix with an odd element has no equation that could check its other elements.",
    ("missed", "upsample"): "A rounded coordinate may reach the next pixel.",
    ("accused", "polygamma"): "Torch's kernel really gives NaN for the lowest number.",
    ("accused", "special_"): "So do these.",
}


@pytest.mark.parametrize("share", [0, 14])
@pytest.mark.slow
def test_an_odd_element_excuses_no_independent_result_in_a_share_of_opinfo(share):
    """`benchmarks/excuses.py` runs all of it."""
    with mock.patch.object(torch.backends, "disable_global_flags"):  # Other tests set them.
        from torch.testing._internal.common_methods_invocations import op_db

    done = list(trials(op_db[share::28], DTYPES, calls_per_op=1))
    assert len(done) > 100
    others = [x for x in done if x.outcome != "caught"]
    assert [x for x in others if not any(x.outcome == end and op in x.op for end, op in EXPLAINED)] == []
    assert len(others) < len(done) / 50
