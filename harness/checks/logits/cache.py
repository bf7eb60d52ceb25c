"""Keeps recent results of the reference, since the candidates of a matrix mostly run the same tokens."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from reference.model import Model

KEPT_BYTES = 1 << 28
_KEPT_RESULTS = 48
"""Enough for the default matrix. A result may keep its whole model alive."""

T = TypeVar("T")
_kept: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()


def shared(model: Model, key: Hashable, compute: Callable[[], T], size: int) -> T:
    """`key` must hold all else that the result depends on, and nobody may change the result."""
    key = (model.contents[0], model.group_norm_eps, key)
    if key in _kept:
        _kept.move_to_end(key)
        return _kept[key][0]
    result = compute()
    _kept[key] = (result, size)
    while len(_kept) > _KEPT_RESULTS or sum(size for _, size in _kept.values()) > KEPT_BYTES:
        _kept.popitem(last=False)
    return result
