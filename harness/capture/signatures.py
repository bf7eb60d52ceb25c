"""Signatures: keys that are equal for similar calls. One is made for every op, so they must be quick."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

_MOST_REMEMBERED = 1 << 12

Signature = Callable[[Any, Any, Any], Hashable]
"""Takes the op, its args and its kwargs."""
Answer = TypeVar("Answer")


def signature_by(describe: Callable[[Any], Hashable]) -> Signature:
    """Returns a signature that is equal for calls of one op whose arguments are equal under `describe`."""

    def described(values: Any) -> Hashable:
        return tuple([described(x) if isinstance(x, (list, tuple)) else describe(x) for x in values])

    def signature(func: Any, args: Any, kwargs: Any) -> Hashable:
        return (
            id(func),
            torch.get_default_dtype(),
            described(args),
            described(kwargs.items()) if kwargs else (),
        )

    return signature


def same_but_for_values(func: Any, args: Any, kwargs: Any) -> Hashable:
    layouts = [id(func), torch.get_default_dtype()]
    _add_layouts(layouts, (*args, *kwargs.items()) if kwargs else args)
    return tuple(layouts)


def _add_layouts(layouts: list[Any], values: Any) -> None:
    """A flat key is twice as quick to make and to compare as a nested one."""
    for x in values:
        if (kind := type(x)) is int:
            layouts.append(x)
        elif isinstance(x, Tensor):
            layouts += kind, x.dtype, x.shape, x.stride(), x.storage_offset(), x.is_cpu
        elif isinstance(x, (list, tuple)):
            layouts += list, len(x)
            _add_layouts(layouts, x)
        else:
            layouts += kind, x.hex() if isinstance(x, float) else x  # 0.0 equals -0.0.


def remembered(signature: Signature) -> Callable[[Callable[..., Answer]], Callable[[Any, Any, Any], Answer]]:
    """Caches a function of a call by its signature, with no lock. An LRU cache is several times slower."""

    def decorate(function: Callable[..., Answer]) -> Callable[[Any, Any, Any], Answer]:
        answers: dict[Hashable, Answer] = {}

        @functools.wraps(function)
        def cached(func: Any, args: Any, kwargs: Any) -> Answer:
            if (answer := answers.get(key := signature(func, args, kwargs))) is None:
                if len(answers) > _MOST_REMEMBERED:
                    answers.clear()
                answer = answers[key] = function(func, args, kwargs)
            return answer

        return cached

    return decorate
