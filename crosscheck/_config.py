"""The matrices of a nightly, from a TOML file and the command line."""

import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from crosscheck._options import RUN_OPTIONS, destination
from reference.errors import InputError, suggestion
from reference.loading.hub import TOKENIZER_FILES
from reference.loading.sources import is_preset

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_KEYS = {flag.removeprefix("--"): settings for flag, settings in RUN_OPTIONS.items()}
_PATHS = ("model", "prompt-file", "tokenizer", "known-bugs")
_RIVALS = (
    ({"strategy"}, {"device", "dtype"}),
    ({"prompt"}, {"prompt_file"}, {"prompt_tokens"}),
)
"""Ways to say one thing, which cannot be combined. So one overrides the others, as it would itself."""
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
    return [
        Namespace(**defaults | _merged(_options(top, file), _options(each, file), given)) for each in tables
    ]


def _merged(*layers: dict[str, Any]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for layer in layers:
        for ways in _RIVALS:
            if any(way & layer.keys() for way in ways):
                beaten = {name for way in ways if not way & layer.keys() for name in way}
                merged = {name: value for name, value in merged.items() if name not in beaten}
        merged |= layer
    return merged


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
            values = [_beside(file, each, _may_be_a_folder(key, each)) for each in values]
        if key == "engine" and (engine := values[0].rpartition(":"))[0].endswith(".py"):
            values = [f"{_beside(file, engine[0], or_folder=False)}:{engine[2]}"]
        options[destination(key)] = (
            values if action == "append" else ",".join(values) if several else values[0]
        )
    return options


def _may_be_a_folder(key: str, name: str) -> bool:
    """A folder of results may well be named after a preset, and must not take its place."""
    built_in = is_preset(name) if key == "model" else name.lower() in ("bytes", *TOKENIZER_FILES)
    return key in ("model", "tokenizer") and bool(name) and not built_in


def _beside(file: Path, name: str, or_folder: bool) -> str:
    """A scheduler starts a job in any folder, so a file is first looked for beside the TOML file."""
    paths = (file.parent / (name + suffix) for suffix in ("", ".pth", ".safetensors"))
    folder = file.parent / name
    otherwise = str(folder) if or_folder and folder.is_dir() else name
    return next((str(path) for path in paths if path.is_file()), otherwise)
