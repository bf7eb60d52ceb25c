"""How much of a model's output is lost by quantising."""

import numpy as np

from harness.numerics import thresholds
from reference import Array, Floats


@np.errstate(all="ignore")
def shares(actual: Array | Floats, exact: Array) -> Array:
    """Each row's error, as a share of its standard deviation. A constant added to a row is no error."""
    found = np.std(actual - exact, axis=1) / np.maximum(exact.std(1), np.finfo(np.float32).tiny)
    return np.nan_to_num(found, nan=np.inf, posinf=np.inf)


def mean_share(rows: Array) -> float:
    """A few rows that are far off must not decide, so each counts at most as much as garbage does."""
    return float(np.minimum(rows, thresholds.GARBAGE_SHARE).mean())
