"""`are_finite` has one way for a few bytes, and another for many."""

import pytest
import torch

from harness.capture.host import are_finite, reader_of


@pytest.mark.parametrize("length", [3, 10_000])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_only_nan_and_infinity_are_not_finite(dtype, length):
    largest, x = torch.finfo(dtype).max, torch.ones(length, dtype=dtype)
    for value in (0.0, largest, -largest, torch.inf, -torch.inf, torch.nan, -torch.nan):
        x[-1] = value
        assert are_finite(reader_of(x)(), dtype) == bool(x.isfinite().all())
