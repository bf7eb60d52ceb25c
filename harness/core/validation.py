"""Turns a table from a user's JSON or TOML file into a dataclass, or says which key is wrong and why."""

import dataclasses
import functools
import typing
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_EXPECTED = {bool: "true or false", int: "a whole number", float: "a number", str: "text in quotes"}


def is_generic(origin: object) -> Callable[[Any], bool]:
    return lambda kind: typing.get_origin(kind) is origin


def _key(name: str) -> str:
    return name.replace("_", "-")


def validated(table: Any, kind: type[T]) -> T:
    """Raises `ValueError` with a sentence for the user.

    Keys have dashes where fields have underscores. Where a tuple is expected, one value will do.
    """
    import cattrs

    from reference import suggestion

    def explain(error: BaseException, expected: type | None) -> str:
        if isinstance(error, cattrs.ForbiddenExtraKeysError):
            key, keys = min(error.extra_fields), list(map(_key, typing.get_type_hints(error.cl)))
            return f"has the unknown key {key!r}." + (
                suggestion(key, keys) or f" It takes: {', '.join(keys)}."
            )
        return "is missing. Add it." if isinstance(error, KeyError) else str(error).strip()

    try:
        return _converter().structure(table, kind)
    except (cattrs.BaseValidationError, ValueError) as error:
        problem, _, path = cattrs.transform_error(error, "", explain)[0].rpartition(" @ ")
        raise ValueError(f"{_key(path).strip('.').partition('[')[0] or 'the table'} {problem}") from error


@functools.cache
def _converter() -> Any:
    import cattrs

    from reference import one_of

    converter = cattrs.Converter(forbid_extra_keys=True)

    def scalar(value: Any, kind: type) -> Any:
        if type(value) is not kind and (type(value), kind) != (int, float):
            raise ValueError(f"is {value!r}. Give {_EXPECTED[kind]}.")
        return value

    def choice(value: Any, kind: Any) -> Any:
        return one_of("", str(value), typing.get_args(kind))

    def several(value: Any, kind: Any) -> Any:
        if value == []:
            raise ValueError("is an empty list. Give at least one value.")
        values = value if isinstance(value, list) else [value]
        return tuple(converter.structure(item, typing.get_args(kind)[0]) for item in values)

    def table(kind: type) -> Any:
        keys: Any = {name: cattrs.override(rename=_key(name)) for name in typing.get_type_hints(kind)}
        structure: Any = cattrs.gen.make_dict_structure_fn(kind, converter, **keys)

        def checked(value: Any, _: type) -> Any:
            if not isinstance(value, dict):
                raise ValueError(f"is {value!r}. Give a table of keys and values.")
            return structure(value, kind)

        return checked

    for kind in _EXPECTED:
        converter.register_structure_hook(kind, scalar)
    converter.register_structure_hook_func(is_generic(typing.Literal), choice)
    converter.register_structure_hook_func(is_generic(tuple), several)
    converter.register_structure_hook_factory(dataclasses.is_dataclass, table)
    return converter
