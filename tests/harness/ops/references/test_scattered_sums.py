"""Gradients of embeddings, in which each row of the result is a sum of its own."""

import tracemalloc

import pytest
import torch
import torch.nn.functional as F
from checking import problems, spoiling


def penalty_on_embeddings():
    """Every term of a row's gradient is the same, so their roundings all go one way."""
    weight = torch.randn(10, 16, requires_grad=True)
    F.embedding(torch.randint(10, (20_000,)), weight).square().sum().backward()


def test_equal_terms_in_each_sum_are_no_alarm_and_hide_no_error():
    assert problems(penalty_on_embeddings) == []
    fault = spoiling("embedding_dense_backward", lambda y: y[3, 3].mul_(1.001))
    assert problems(penalty_on_embeddings, fault) == [("embedding_dense_backward", "wrong_values")]


def test_different_terms_are_not_taken_for_equal_ones():
    def work():
        y = F.embedding(torch.randint(10, (20_000,)), torch.randn(10, 16, requires_grad=True))
        y.backward(torch.rand_like(y))

    fault = spoiling("embedding_dense_backward", lambda y: y[3, 3].mul_(1 + 2e-5))
    assert problems(work, fault) == [("embedding_dense_backward", "wrong_values")]


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_the_gradient_of_large_bags_is_checked_in_tiles(mode):
    weight, ids = torch.randn(20_000, 64, requires_grad=True), torch.randint(20_000, (400, 45))
    y = F.embedding_bag(ids, weight, mode=mode, padding_idx=7)

    def work():
        torch.autograd.grad(y, weight, torch.randn_like(y), retain_graph=True)

    def last_value(gradient):
        gradient[gradient[:, -1].abs().argmax(), -1] *= 1.0001

    fault = spoiling("_embedding_bag_backward", last_value)
    assert problems(work, fault) == [("_embedding_bag_backward", "wrong_values")]
    tracemalloc.start()
    try:
        assert problems(work) == []
        assert tracemalloc.get_traced_memory()[1] < 16 * weight.numel()
    finally:
        tracemalloc.stop()
