"""The matrices and scripts of a nightly, from a TOML file and the command line."""

import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from harness.core import RunOptions, check_range, validated
from harness.watch.script import TIME_BUDGETS
from reference import InputError
from reference.loading import TOKENIZER_FILES, is_preset

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_DEFAULTS: dict[str, Any] = {"full": True}
_PATHS = ("model", "prompt_file", "tokenizer", "known_bugs", "llama_cpp", "original")
_FOR_SCRIPTS_TOO = {"machine", "fault", "simulate_as", "known_bugs", "repro_seconds"}
"""Any other option asks for a matrix, even in a file that has only `[[watch]]` tables."""
_ALTERNATIVES = (({"strategy"}, {"device", "dtype"}), ({"prompt"}, {"prompt_file"}, {"prompt_tokens"}))
"""Options that set the same thing and cannot be combined. Overriding one of them removes the others."""


@dataclass(frozen=True)
class Script:
    """A `[[watch]]` table."""

    script: str
    arguments: tuple[str, ...] = ()
    time_budget: float | None = None
    references: str | None = None


@dataclass(frozen=True)
class Plan:
    shared: RunOptions
    """The top of the file, with the options that were given."""
    matrices: list[RunOptions]
    scripts: list[Script]


def plan_of(file: Path | None, given: dict[str, Any]) -> Plan:
    """The options that were `given` override a `[[matrix]]` table, which overrides the top of the file."""
    if file is None:
        return Plan(only := RunOptions(**_DEFAULTS | given), [only], [])
    try:
        top = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error.strerror}. Check the path.") from error
    except ValueError as error:
        raise InputError(f"{file} is not valid TOML in UTF-8: {error}. Fix the file.") from error
    tables, watched = (_tables(top, name, file) for name in ("matrix", "watch"))
    shared = _DEFAULTS | (at_the_top := _options(top, file))
    if not tables and (not watched or (at_the_top | given).keys() - _FOR_SCRIPTS_TOO):
        tables = [{}]
    matrices = [RunOptions(**_merged(shared, _options(table, file), given)) for table in tables]
    return Plan(RunOptions(**_merged(shared, given)), matrices, [_script(table, file) for table in watched])


def _tables(top: dict[str, Any], name: str, file: Path) -> list[dict[str, Any]]:
    if name not in top:
        return []
    tables = top.pop(name)
    if not (tables and isinstance(tables, list) and all(isinstance(table, dict) for table in tables)):
        raise InputError(f"In {file}, each {name} must be a table that starts with the line [[{name}]].")
    return tables


def _script(table: dict[str, Any], file: Path) -> Script:
    try:
        found = validated({key: value for key, value in table.items() if value != []}, Script)
    except ValueError as error:
        raise InputError(f"In a [[watch]] table of {file}, {error}") from error
    script = _beside(file, found.script, or_folder=False)
    references = found.references and _beside(file, found.references, or_folder=False)
    for path in filter(None, (script, references)):
        if not Path(path).is_file():
            raise InputError(f"In a [[watch]] table of {file}, there is no file {path}. Check the path.")
    check_range("time-budget", found.time_budget, *TIME_BUDGETS)
    return replace(found, script=script, references=references)


def _merged(*layers: dict[str, Any]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for layer in layers:
        for ways in _ALTERNATIVES:
            if any(way & layer.keys() for way in ways):
                overridden = {name for way in ways if not way & layer.keys() for name in way}
                merged = {name: value for name, value in merged.items() if name not in overridden}
        merged |= layer
    return merged


def _options(table: dict[str, Any], file: Path) -> dict[str, Any]:
    if isinstance(checks := table.get("checks"), list) and set(map(type, checks)) == {str}:
        table = table | {"checks": ",".join(checks)}
    try:
        whole = validated(table, RunOptions)
    except ValueError as error:
        raise InputError(f"In {file}, {error}") from error
    options = {name: getattr(whole, name) for name in (key.replace("-", "_") for key in table)}
    for name in options.keys() & _PATHS:
        if isinstance(value := options[name], tuple):
            options[name] = tuple(_beside(file, path, _may_be_a_folder(name, path)) for path in value)
        else:
            options[name] = _beside(file, value, _may_be_a_folder(name, value))
    location, _, attribute = options.get("engine", "").rpartition(":")
    if location.endswith(".py"):
        options["engine"] = f"{_beside(file, location, or_folder=False)}:{attribute}"
    return options


def _may_be_a_folder(key: str, name: str) -> bool:
    """A folder of results may have the name of a preset, and must not be used instead of it."""
    built_in = is_preset(name) if key == "model" else name.lower() in ("bytes", *TOKENIZER_FILES)
    return key in ("model", "original", "tokenizer", "llama_cpp") and bool(name) and not built_in


def _beside(file: Path, name: str, or_folder: bool) -> str:
    """A scheduler starts a job in any folder, so a file is first looked for beside the TOML file."""
    paths = (file.parent / (name + suffix) for suffix in ("", ".pth", ".safetensors"))
    folder = file.parent / name
    otherwise = str(folder) if or_folder and folder.is_dir() else name
    return next((str(path) for path in paths if path.is_file()), otherwise)
