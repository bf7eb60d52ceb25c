"""Dot products that five NVIDIA cards computed, as recorded by Faizan A. Khattak and Mantas Mikaitis."""

import numpy as np
import pytest
from helpers import shared

from harness.core import BF16
from harness.numerics import round_to
from harness.ops import float8_values
from harness.ops.calls import check_call
from harness.ops.recorded import HostTensor, RecordedCall

SETS = [
    "V100/fp16",
    *(f"{card}/{dtype}" for card in ("A100", "Ada", "H100", "B200") for dtype in ("fp16", "bf16", "tf32")),
]


def codes(name, gain=1.0):
    """Each is d = a·b + c, with an fp32 accumulator."""
    recorded, dtype = np.load(shared("tensor-cores") / "dot-products.npz"), name.partition("/")[2]
    a, b, c, d = (recorded[f"{name}/{part}"] for part in "abcd")
    operands, allowed = ("fp32", {"TF32"}) if dtype == "tf32" else (dtype, set())
    args = {
        "self": HostTensor(c[:, None, None], "fp32"),
        "batch1": HostTensor(a[:, None], operands),
        "batch2": HostTensor(b[..., None], operands),
    }
    result = HostTensor((d * np.float32(gain))[:, None, None], "fp32")
    call = RecordedCall("baddbmm", args, {0: result}, frozenset(allowed), has_tf32=True)
    return {error.code for error in check_call(call)}


@pytest.mark.parametrize("name", SETS)
def test_the_real_results_pass(name):
    assert codes(name) == set()


@pytest.mark.parametrize("name", SETS)
def test_they_fail_when_a_hundredth_of_a_percent_too_large(name):
    assert codes(name, 1.0001) == {"wrong_values"}


CARDS = {"Ada": "cuda 8.9", "H100": "cuda 9.0", "B200": "cuda 10.0"}
FLOAT8 = {"E4M3": "float8_e4m3fn", "E5M2": "float8_e5m2"}
FLOAT8_SETS = [f"{card}/{dtype}" for card in CARDS for dtype in FLOAT8]
AT_ONCE = 100


def recorded_parts(name):
    recorded = np.load(shared("tensor-cores") / "dot-products.npz")
    return [recorded[f"{name}/{part}"].astype(np.float64) for part in "abcd"]


def scaled_mm_codes(left, right, bias, y, processor, fast=False, dtype="float8_e4m3fn", out="fp32"):
    one = HostTensor(np.ones(1, np.float32), "fp32")
    args = {"self": HostTensor(left, dtype), "mat2": HostTensor(right, dtype), "scale_a": one, "scale_b": one}
    args |= {"bias": None if bias is None else HostTensor(bias, "fp32"), "use_fast_accum": fast}
    call = RecordedCall("_scaled_mm", args, {0: HostTensor(y, out)}, processor=processor)
    return {error.code for error in check_call(call)}


def float8_codes(name, gain=1.0, processor=None):
    """The card's results are the diagonal of a matmul. The rest of that is exact."""
    (a, b, c, d), (card, dtype), found = recorded_parts(name), name.split("/"), set()
    for rows in np.split(np.arange(len(a)), len(a) // AT_ONCE):
        y = a[rows] @ b[rows].T + c[rows]
        np.fill_diagonal(y, d[rows] * gain)
        found |= scaled_mm_codes(
            a[rows], b[rows].T, c[rows], y, processor or CARDS[card], dtype=FLOAT8[dtype]
        )
    return found


@pytest.mark.parametrize("name", FLOAT8_SETS)
def test_real_products_of_8_bit_floats_pass_and_fail_with_a_gain(name):
    assert float8_codes(name) == set()
    assert float8_codes(name, 1.00001 if "B200" in name else 1.001) == {"wrong_values"}


@pytest.mark.parametrize("processor", ["cpu AVX2", "cpu", "cuda 10.0"])
def test_other_processors_do_not_get_the_allowance_of_h100(processor):
    assert float8_codes("H100/E4M3", processor=processor) == {"wrong_values"}


def cut(x, exponent):
    """To 13 bits after that of 2^exponent, towards zero."""
    return np.ldexp(np.trunc(np.ldexp(x, 13 - exponent)), exponent - 13)


def exponent_of(x, lowest):
    return np.where(x == 0, -99, np.maximum(np.frexp(x)[1] - 1, lowest))


def as_h100(a, b, total):
    """One instruction on E4M3, which sums along the last axis."""
    top = np.maximum((exponent_of(a, -6) + exponent_of(b, -6)).max(-1), exponent_of(total, -126))
    total = cut(a * b, top[..., None]).sum(-1) + cut(total, top)
    return cut(total, exponent_of(total, -126))


def test_the_model_of_h100_gives_its_recorded_bits():
    a, b, c, d = recorded_parts("H100/E4M3")
    np.testing.assert_array_equal(as_h100(a, b, c), d)


def long_product(kind, terms, run):
    """With sums that are moved to fp32 after `run` terms."""
    rng, table = np.random.default_rng(0), np.unique(float8_values("float8_e4m3fn"))[:-1]
    a, b = rng.normal(size=(2, 16, terms)) * 8
    a, b = {
        "normal": (a, b),
        "positive": (abs(a), abs(b)),
        "outliers": (a * np.where(np.arange(terms) % 500, 0.1, 10), b),
        "cancelling": (abs(a) * np.where(np.arange(terms) < terms / 2, 1, -1), abs(b)),
    }[kind]
    a, b = (table[np.searchsorted(table, x).clip(max=len(table) - 1)].astype(np.float64) for x in (a, b))
    y = np.zeros((16, 16))
    for first in range(0, terms, run):
        total = np.zeros((16, 16))
        for at in range(first, first + run, 32):
            total = as_h100(a[:, None, at : at + 32], b[None, :, at : at + 32], total)
        y += total
    return a, b.T, None, y


@pytest.mark.parametrize("kind", ["normal", "positive", "outliers", "cancelling"])
def test_long_sums_of_h100_pass_and_only_fast_accumulation_may_lose_more(kind):
    *operands, y = long_product(kind, 4096, 128)
    assert scaled_mm_codes(*operands, y, "cuda 9.0") == set()
    assert scaled_mm_codes(*operands, round_to(BF16, y), "cuda 9.0", out="bf16") == set()
    if kind != "cancelling":  # Its results are small beside its partial sums.
        assert scaled_mm_codes(*operands, y * 1.02, "cuda 9.0", fast=True) == {"wrong_values"}
        assert scaled_mm_codes(*operands, y * 0.6, "cuda 9.0", fast=True) == {"wrong_values"}
    *operands, y = long_product(kind, 4096, 4096)
    assert scaled_mm_codes(*operands, y, "cuda 9.0", fast=True) == {"cheaper_arithmetic"}
    assert scaled_mm_codes(*operands, y, "cuda 9.0") == {"wrong_values"}
