"""What is checked besides a result's values, and what happens when a call cannot be checked."""

import math
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from checking import problems, spoiling

import harness
from harness.core import exit_status
from harness.faults.base import Intercepting
from harness.ops.calls import tiles, values
from harness.ops.references import Tile


def returning(op, change):
    return Intercepting(lambda func, *args, **kwargs: change(func(*args, **kwargs)), op)


def zero_the_gaps(view):
    view.as_strided((3, 4), (8, 1), 4).zero_()


@pytest.mark.parametrize(
    ("op", "work", "fault", "code"),
    [
        ("erf", lambda: torch.rand(9).erf(), returning("erf", torch.Tensor.half), "wrong_shape"),
        ("ones", lambda: torch.ones(9), returning("ones", torch.Tensor.half), "wrong_shape"),
        ("nonzero", lambda: torch.rand(9).nonzero(), returning("nonzero", torch.Tensor.int), "wrong_shape"),
        ("select", lambda: torch.rand(3, 3)[0], returning("select", torch.clone), "wrong_shape"),
        (
            "clone",
            lambda: torch.rand(9).clone(),
            Intercepting(lambda _, x: x.view(-1), "clone"),
            "wrong_shape",
        ),
        (
            "clone",
            lambda: torch.rand(3, 3).t().contiguous(),
            Intercepting(lambda op, x, **_: op(x), "clone"),
            "wrong_shape",
        ),
        ("gt", lambda: torch.rand(9) > 0, returning("gt", torch.Tensor.byte), "wrong_shape"),
        ("sum", lambda: torch.rand(3, 4).sum(1), returning("sum", lambda y: y[:, None]), "wrong_shape"),
        (
            "_local_scalar_dense",
            lambda: torch.rand(1).item(),
            returning("_local_scalar_dense", lambda y: y / 2),
            "wrong_values",
        ),
        (
            "slice",
            lambda: torch.rand(9)[2:5],
            returning("slice", lambda y: y.as_strided((3,), (1,), 0)),
            "wrong_values",
        ),
        ("slice", lambda: torch.rand(9)[2:5], returning("slice", lambda y: y[1:]), "wrong_shape"),
        (
            "sort",
            lambda: torch.ones(9).sort(stable=True),
            returning("sort", lambda y: (y[0], y[1].flip(0))),
            "wrong_values",
        ),
        (
            "erf",
            lambda: torch.rand(9).erf(),
            spoiling("erf", lambda x: x[3].zero_(), argument=0),
            "stray_write",
        ),
        (
            "amax",
            lambda: torch.rand(2 << 20).amax(),
            spoiling("amax", lambda x: x[777].zero_(), argument=0),
            "stray_write",
        ),
        ("mul_", lambda: torch.rand(4, 8)[:, :4].mul_(2), spoiling("mul_", zero_the_gaps), "stray_write"),
        (
            "max_pool2d_with_indices",
            lambda: F.max_pool2d(torch.zeros(1, 4, 4), 2),
            spoiling("max_pool2d_with_indices", torch.Tensor.zero_, 1),
            "wrong_values",
        ),
    ],
)
def test_each_fires_and_passes_without_the_fault(op, work, fault, code):
    assert (problems(work, fault), problems(work)) == ([(op, code)], [])


def test_the_program_can_still_resize_its_tensors():
    def work():
        (torch.randn(4) + 1).resize_(32)
        torch.randn(9).sort()[0].untyped_storage().resize_(0)
        torch.sort(torch.randn(9), out=(torch.empty(0), torch.empty(0).long()))
        torch.add(torch.randn(99).half(), torch.randn(99).half(), out=torch.empty(0))

    assert problems(work) == []


def test_inputs_may_share_memory_with_an_output():
    def work():
        x = torch.randn(6, 8)
        x[:3].add_(x[3:])
        torch._foreach_mul_(list(x[:, :4].unbind()), 2)
        torch.mm(x[:2], x.t(), out=torch.empty(4, 12)[::2, :6])

    assert problems(work) == []


@torch.library.custom_op("crosscheck_test::scale", mutates_args=())
def scale(x: torch.Tensor, factor: float) -> torch.Tensor:
    return x * (factor or math.nan)


def test_an_op_that_cannot_be_replayed_is_not_checked_but_its_nan_is_an_error():
    x = torch.ones(3)
    assert problems(lambda: scale(x, 2)) == [("crosscheck_test.scale", "custom_op")]
    assert problems(lambda: scale(x, 0)) == [("crosscheck_test.scale", "not_finite")]


def status_of(tmp_path, work, strict=False):
    with harness.watch(tmp_path, repro=False):
        torch.ones(3)
        work()
    return exit_status([harness.load_results(tmp_path)], strict=strict)


def test_what_has_no_reference_fails_only_a_strict_run(tmp_path):
    statuses = [status_of(tmp_path, lambda: scale(torch.ones(3), 2), strict) for strict in (False, True)]
    assert [*statuses, status_of(tmp_path, lambda: None, strict=True)] == [0, 3, 0]


@pytest.mark.parametrize(("error", "reason"), [(MemoryError, "out_of_memory"), (KeyError, "internal_error")])
def test_a_check_that_fails_gives_status_3(tmp_path, monkeypatch, error, reason):
    def fail(*_):
        raise error

    assert status_of(tmp_path, lambda: (monkeypatch.setattr(Tile, "evaluate", fail), torch.ones(3))) == 3
    assert {row.reason for row in harness.load_results(tmp_path).runs[0].ops} == {None, reason}


LARGE = {
    "mul": lambda x: x * 0.3,
    "sum": lambda x: x.sum(),
    "norm": lambda x: x.norm(),
    "full": lambda x: torch.full(x.shape, 0.1),
    "mm": lambda x: x @ x[:8].t(),
    "layer norm": lambda x: F.layer_norm(x, [1024]),
    "softmax": lambda x: x.log_softmax(1),
    "conv": lambda x: F.conv2d(x.view(1, 256, 64, 64), x[:2, :256, None, None]),
}


@pytest.mark.parametrize("name", LARGE)
def test_a_large_call_is_never_widened_whole(name, monkeypatch):
    monkeypatch.setattr(tiles, "TILE_ELEMENTS", 1 << 15)
    x = torch.randn(1024, 1024)
    problems(lambda: LARGE[name](x))  # Fills the caches.
    tracemalloc.start()
    try:
        assert problems(lambda: LARGE[name](x)) == []
        assert tracemalloc.get_traced_memory()[1] < 4 * x.numel()
    finally:
        tracemalloc.stop()


def test_a_wrong_real_result_in_a_large_complex_output_is_found():
    x, out = torch.rand(1 << 15), torch.empty(1 << 15, dtype=torch.cfloat)
    fault = spoiling("exp", lambda y: y[-1].mul_(1.01))
    assert problems(lambda: torch.exp(x, out=out), fault) == [("exp", "wrong_values")]


@pytest.mark.parametrize("op", ["lerp", "addcmul", "addmm", "bmm"])
def test_the_tolerance_of_a_few_elements_is_their_share_of_the_whole(op, monkeypatch):
    """They are the ones beyond the lower bound."""
    a, b, c = torch.randn(3, 2, 160, 160, generator=torch.Generator().manual_seed(0))
    calls = {
        "lerp": lambda: torch.lerp(a, b[0], 0.3),
        "addcmul": lambda: torch.addcmul(a, b, c[0, 0], value=0.3),
        "addmm": lambda: torch.addmm(c[0, 0], a[0], b[0].t(), alpha=0.5),
        "bmm": lambda: torch.bmm(a, b),
    }
    at, pairs = values.tolerance_at, []

    def compared(r, tile, key, elements):
        elements = np.arange(0, tile.y(key).size, 997)
        r = replace(r, thorough=bool(pairs))
        pairs.append(
            (
                at(r, tile, key, elements),
                values.tolerance(r, tile, key).flat[elements],
            )
        )

    monkeypatch.setattr(values, "tolerance_at", compared)
    problems(calls[op], spoiling(op, lambda y: y.view(-1)[5].add_(1)))
    assert pairs
    for few, whole in pairs:
        np.testing.assert_allclose(few, whole, rtol=1e-9)
