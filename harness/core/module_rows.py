"""Merges the rows that one module has in several processes or on several devices."""

from collections.abc import Iterable
from dataclasses import replace

from harness.core.dtypes import FORMATS
from harness.core.results import Module


def merged_modules(modules: Iterable[Module]) -> tuple[Module, ...]:
    """By name. Counts are added, and each measure is the worst."""
    by_name: dict[str, Module] = {}
    for module in modules:
        by_name[module.name] = _one_module(by_name[module.name], module) if module.name in by_name else module
    return tuple(by_name.values())


def _one_module(first: Module, second: Module) -> Module:
    def largest(*values: float | None) -> float | None:
        return max((value for value in values if value is not None), default=None)

    def dtype_range(module: Module) -> float:
        return FORMATS[module.dtype].largest if module.dtype in FORMATS else float("inf")

    both = (first, second)
    # A value counts only in its own dtype: fp32's may be too large for fp16, and not have overflowed.
    dtype = min(both, key=lambda module: (dtype_range(module), module.dtype is None)).dtype
    beyond_measure = any(module.own_error is None and module.wrong_calls for module in both)
    return replace(
        first,
        calls=first.calls + second.calls,
        own_error=None if beyond_measure else largest(first.own_error, second.own_error),
        largest_value=largest(*(module.largest_value for module in both if module.dtype == dtype)),
        dtype=dtype,
        wrong_calls=first.wrong_calls + second.wrong_calls,
        unchecked_calls=first.unchecked_calls + second.unchecked_calls,
        drift=largest(first.drift, second.drift),
        quantising_error=largest(first.quantising_error, second.quantising_error),
    )
