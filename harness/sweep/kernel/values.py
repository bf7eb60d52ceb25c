"""The values that a kernel's operands get. They are made from the example's, to stay in its domain."""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Generator, Tensor

_LARGE, _TINY = 1e3, 1e-3
"""The largest magnitudes. `exp` of the first overflows fp32, and its square fp16. A norm's eps matters at the
second."""
_OUTLIER_SHARE, _MEAN_TO_SPREAD, _MASKED_SHARE = 0.01, 1000, 0.6
_MOST_SHUFFLED = 1 << 18


def is_table(x: Tensor) -> bool:
    """Whether the two halves of each row are equal, as in rotary tables. A kernel may read only one."""
    is_even = x.dim() > 0 and x.shape[-1] % 2 == 0 and x.shape[-1] > 2 and x.is_floating_point()
    return is_even and torch.equal(*x.chunk(2, -1)) and bool((x != x.flatten()[0]).any())


def is_offsets(x: Tensor) -> bool:
    """Whether it may say where sequences begin and end, as `cu_seqlens` does."""
    is_list = x.dim() == 1 and len(x) > 1 and x.dtype in (torch.int32, torch.int64)
    return is_list and bool(x[0] == 0) and bool(x[-1] >= len(x)) and bool((x[1:] >= x[:-1]).all())


def is_sorted_ids(x: Tensor) -> bool:
    """Whether it may say which segment or expert each row belongs to, with the rows in that order."""
    is_list = x.dim() == 1 and len(x) > 2 and x.dtype in (torch.int32, torch.int64)
    return is_list and bool((x[1:] >= x[:-1]).all()) and 1 < len(x.unique()) < len(x)


def are_distinct_integers(x: Tensor) -> bool:
    return x.dtype in (torch.int32, torch.int64) and len(x.unique()) == x.numel()


def shuffled(x: Tensor, shape: Sequence[int], rng: Generator) -> Tensor:
    """A tensor of this shape, with the example's values in another order."""
    if not x.numel() or is_offsets(x):
        return x.new_zeros(shape) if x.shape != tuple(shape) else x
    whole = shape[-1:] if is_table(x) else ()
    values, count = x.reshape(-1, *whole), torch.Size(shape[: len(shape) - len(whole)]).numel()
    return values[_different_places(count, max(count, len(values)), rng) % len(values)].reshape(shape)


def _different_places(count: int, total: int, rng: Generator) -> Tensor:
    """In a large tensor they are a random step apart. Shuffling all its places would take most of a check."""
    if total <= _MOST_SHUFFLED:
        return torch.randperm(total, generator=rng)[:count]
    start, least = torch.randint(total // 4, total, (2,), generator=rng).tolist()
    step = next(step for step in itertools.count(least) if math.gcd(step, total) == 1)
    return (start + step * torch.arange(count)) % total


def _chance(x: Tensor, share: float, rng: Generator) -> Tensor:
    return torch.rand(x.shape, generator=rng) < share


def _scaled(x: Tensor, largest: float) -> Tensor:
    return x * (largest / (float(x.nan_to_num(0, 0, 0).abs().max()) or 1))


def _with_outliers(x: Tensor, rng: Generator) -> Tensor:
    return torch.where(_chance(x, max(_OUTLIER_SHARE, 2 / x.numel()), rng), _scaled(x, _LARGE), x)


def _with_signs(x: Tensor, rng: Generator) -> Tensor:
    """For an example that was made with `rand` or `ones`. Negative values may be logarithms, and stay."""
    if (x < 0).any():
        return x
    return torch.randn(x.shape, generator=rng, dtype=x.dtype) * (float(x.nan_to_num(0, 0, 0).max()) or 1)


def _masked(x: Tensor, rng: Generator) -> Tensor:
    """Every second row begins with a long mask. The last element of a row is never masked."""
    mask = _chance(x, 1 - _MASKED_SHARE, rng).reshape(-1, x.shape[-1])
    mask[::2, : int(_MASKED_SHARE * x.shape[-1])] = True
    mask[:, -1] = False
    return x.masked_fill(mask.reshape(x.shape), -torch.inf)


def _with_zero_rows(x: Tensor, rng: Generator) -> Tensor:
    rows = x.reshape(-1, x.shape[-1] if x.dim() > 1 else 1).clone()
    rows[::2] = 0
    return rows.reshape(x.shape)


def _with_ties(x: Tensor, rng: Generator) -> Tensor:
    return x.flatten()[torch.randint(min(3, x.numel()), x.shape, generator=rng)]


def _with_both_signs(change: Callable[[Tensor], Tensor]) -> Callable[[Tensor, Generator], Tensor]:
    return lambda x, rng: change(x) if (x < 0).any() and (x > 0).any() else x


FLOATS: dict[str, Callable[[Tensor, Generator], Tensor]] = {
    "random values of both signs": _with_signs,
    "large values": lambda x, rng: _scaled(x, _LARGE),
    "tiny values": lambda x, rng: _scaled(x, _TINY),
    "outliers": _with_outliers,
    "only large negative values": _with_both_signs(lambda x: -_scaled(x.abs(), _LARGE / 2) - _LARGE / 2),
    "a large mean": _with_both_signs(lambda x: x + _MEAN_TO_SPREAD * x.nan_to_num(0, 0, 0).std()),
    "rows of zeros": _with_zero_rows,
    "ties": _with_ties,
    "masks of -inf": _masked,
}
"""Each takes and returns fp64. It returns its argument if it does not apply."""
MASKS = "masks of -inf"
BOOLEANS: dict[str, Callable[[Tensor, Generator], Tensor]] = {
    "only true": lambda x, rng: torch.ones_like(x),
    "only false": lambda x, rng: torch.zeros_like(x),
    "random true and false": lambda x, rng: _chance(x, 0.5, rng),
}
