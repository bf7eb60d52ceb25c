"""A port's weight against the original's."""

import gguf
import numpy as np
import pytest

from harness.core import BF16, FP16
from harness.numerics import Precision, match_weight, precision_of, round_to
from reference import Stored
from reference.loading import GgufTensor

WEIGHT = (0.05 * np.random.default_rng(0).standard_t(5, (128, 256))).astype(np.float32)


def in_gguf(values, kind):
    data = gguf.quantize(values.astype(np.float32), gguf.GGMLQuantizationType[kind])
    return GgufTensor(kind, values.shape, data.reshape(-1).view(np.uint8))


def matched(port, original=WEIGHT, heads=(4,)):
    return match_weight(Stored(original), port, precision_of(port), heads)


@pytest.mark.parametrize(
    ("kind", "gain"), [("F32", 1e-5), ("F16", 1e-3), ("BF16", 5e-3), ("Q8_0", 3e-3), ("Q4_0", 0.06)]
)
def test_rounding_passes_and_a_gain_beside_it_does_not(kind, gain):
    assert matched(in_gguf(WEIGHT, kind)).wrong is None
    assert "too large" in matched(in_gguf(WEIGHT * (1 + gain), kind)).wrong


@pytest.mark.parametrize("kind", ["Q4_1", "Q5_0", "Q5_1", "MXFP4", "TQ2_0"])
def test_other_grids_pass_and_another_matrix_does_not(kind):
    weight = np.sign(WEIGHT) * np.float32(0.05) if kind == "TQ2_0" else WEIGHT
    assert matched(in_gguf(weight, kind), weight).wrong is None
    assert matched(in_gguf(weight[::-1, ::-1], kind), weight).wrong


@pytest.mark.parametrize("kind", ["F16", "Q8_0", "Q4_0"])
def test_one_damaged_group_is_found(kind):
    damaged = WEIGHT.copy()
    damaged[77, 64:96] = 0
    assert "row 77" in matched(in_gguf(damaged, kind)).wrong


def test_tiny_weights_may_underflow_but_ordinary_ones_may_not_vanish():
    tiny = WEIGHT * np.float32(1e-5)
    tiny[0] = WEIGHT[0]
    assert [matched(in_gguf(tiny, kind), tiny).wrong for kind in ("F16", "Q8_0")] == [None, None]
    assert matched(in_gguf(0 * WEIGHT, "Q8_0")).wrong


def test_a_detour_through_bf16_passes_only_if_the_values_show_it():
    through = round_to(BF16, WEIGHT)
    assert matched(in_gguf(through, "F16")).wrong is None
    assert matched(in_gguf(round_to(FP16, through * 1.002), "F16")).wrong


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x: x.reshape(4, 2, 16, -1).swapaxes(1, 2).reshape(x.shape), "interleaved"),
        (lambda x: np.roll(x, 5, 0), "rows in another order"),
        (lambda x: np.roll(x, 5, 1), "columns in another order"),
        (np.transpose, "transposed"),
    ],
)
def test_a_layout_is_found_and_undone(change, words):
    port = in_gguf(np.ascontiguousarray(change(WEIGHT)), "Q8_0")
    match = matched(port)
    assert (match.wrong, words in match.layout.words) == (None, True)
    np.testing.assert_allclose(match.as_original(port, WEIGHT.shape).read(), WEIGHT, atol=0.005)
    other = matched(port, heads=None)
    assert other is None or other.wrong


def test_a_padded_vocabulary_is_compared_as_far_as_both_go():
    padded = np.concatenate([WEIGHT, np.zeros((8, 256), np.float32)])
    assert matched(Stored(padded), heads=None).wrong is None
    assert matched(Stored(padded[1:]), heads=None).wrong


def test_nan_is_wrong_at_any_precision():
    port = WEIGHT.copy()
    port[3, 3] = np.nan
    assert all(match_weight(Stored(WEIGHT), Stored(port), x).wrong for x in (None, Precision("", 2, 0)))


def test_with_an_importance_matrix_a_group_may_be_given_up_but_not_a_row():
    def wrong(values):
        port = in_gguf(values, "Q4_0")
        port.has_importance = True
        return matched(port).wrong

    changed = WEIGHT.copy()
    changed[77, 64:96] /= 2
    assert (wrong(changed), bool(matched(in_gguf(changed, "Q4_0")).wrong)) == (None, True)
    changed[77] = 0
    assert "row 77" in wrong(changed)
    changed = WEIGHT.copy()
    changed[:, :32] += 0.03 * np.random.default_rng(1).normal(size=(128, 32))
    assert wrong(changed)
