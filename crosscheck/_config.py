"""The matrices of a nightly, from a TOML file and the command line."""

import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from crosscheck._options import RUN_OPTIONS, destination
from reference._errors import InputError, suggestion

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_KEYS = {flag.removeprefix("--"): settings for flag, settings in RUN_OPTIONS.items()}
_PATHS = ("model", "prompt-file", "tokenizer", "known-bugs")
_KINDS: dict[Any, tuple[tuple[type, ...], str]] = {
    bool: ((bool,), "true or false"),
    int: ((int,), "a whole number"),
    float: ((int, float), "a number"),
    str: ((str,), "text in quotes"),
}


def given_options(options: Namespace) -> dict[str, Any]:
    """Those of run's options that were typed. The nightly's parser gives them no defaults."""
    return {name: getattr(options, name) for name in map(destination, RUN_OPTIONS) if name in options}


def matrices(file: Path | None, given: dict[str, Any]) -> list[Namespace]:
    """The command line overrides a `[[matrix]]` table, which overrides the top of the file."""
    defaults = {
        destination(flag): False if settings.get("action") == "store_true" else settings.get("default")
        for flag, settings in RUN_OPTIONS.items()
    }
    if file is None:
        return [Namespace(**defaults | given)]
    try:
        top = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error.strerror}. Check the path.") from error
    except ValueError as error:
        raise InputError(f"{file} is not valid TOML in UTF-8: {error}. Correct it there.") from error
    tables = top.pop("matrix", [{}])
    if not (tables and isinstance(tables, list) and all(isinstance(each, dict) for each in tables)):
        raise InputError(f"In {file}, each matrix must be a table that starts with the line [[matrix]].")
    return [Namespace(**defaults | _options(top, file) | _options(each, file) | given) for each in tables]


def _options(table: dict[str, Any], file: Path) -> dict[str, Any]:
    options = {}
    for key, value in table.items():
        if key not in _KEYS:
            raise InputError(
                f"{file} has the unknown key {key!r}.{suggestion(key, _KEYS)} "
                "The keys are run's options, without the leading dashes."
            )
        action = _KEYS[key].get("action")
        kinds, wanted = _KINDS[bool if action == "store_true" else _KEYS[key].get("type", str)]
        several = action == "append" or key == "checks"
        values = value if several and isinstance(value, list) else [value]
        if not values or any(type(each) not in kinds for each in values):
            raise InputError(f"In {file}, {key} is {value!r}. Give {wanted}{', or a list of it' * several}.")
        if key in _PATHS:
            values = [_beside(file, each) for each in values]
        options[destination(key)] = (
            values if action == "append" else ",".join(values) if several else values[0]
        )
    return options


def _beside(file: Path, name: str) -> str:
    """A scheduler starts a job in any folder, so a file is first looked for beside the TOML file."""
    paths = (file.parent / (name + suffix) for suffix in ("", ".pth", ".safetensors"))
    return next((str(path) for path in paths if path.is_file()), name)
