"""Caches results of the reference, since the runs of one command mostly use the same tokens."""

from collections.abc import Callable, Hashable, MutableMapping
from typing import Any, TypeVar

import cachetools

from reference import Model

KEPT_BYTES = 1 << 28
_KEPT_RESULTS = 48
"""Enough for the default runs. A result may keep its whole model in memory, so each has a minimum size."""

T = TypeVar("T")
_kept: MutableMapping[Hashable, tuple[Any, int]] = cachetools.LRUCache(
    KEPT_BYTES, getsizeof=lambda entry: max(entry[1], KEPT_BYTES // _KEPT_RESULTS)
)


def shared(model: Model, key: Hashable, compute: Callable[[], T], size: int) -> T:
    """`key` must hold everything but the model that the result depends on. Do not modify the result."""
    key = (model.contents[0], model.group_norm_eps, key)
    entry = _kept.get(key) or (compute(), size)
    if size <= KEPT_BYTES:
        _kept[key] = entry
    return entry[0]
