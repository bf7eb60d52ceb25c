import numpy as np
import pytest
import torch

from reference import as_fp32

EVERY_FP16 = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
FINITE = EVERY_FP16[np.isfinite(EVERY_FP16)]


@pytest.mark.parametrize(
    "values",
    [EVERY_FP16, FINITE, FINITE.reshape(62, -1).T[::2], np.append(FINITE, np.float16("-inf")), FINITE[:3]],
)
def test_fp16_is_widened_exactly(values):
    assert as_fp32(values).tobytes() == values.astype(np.float32).tobytes()


def test_subnormals_are_kept_when_the_processor_flushes_them():
    expected = FINITE.astype(np.float32).tobytes()
    torch.set_flush_denormal(True)
    try:
        assert as_fp32(FINITE).tobytes() == expected
    finally:
        torch.set_flush_denormal(False)
