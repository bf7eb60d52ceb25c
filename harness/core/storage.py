"""Writes and reads `results.json`."""

import contextlib
import dataclasses
import functools
import itertools
import json
import math
import os
import time
import typing
from collections.abc import Callable, Iterator
from pathlib import Path
from types import NoneType, UnionType
from typing import Any

from harness.core.results import SCHEMA_VERSION, Results
from harness.core.upgrades import UPGRADES

RESULTS_FILE = "results.json"
DAMAGE = (ValueError, TypeError, KeyError, OverflowError, RecursionError)
"""What reading a damaged file can raise."""


@contextlib.contextmanager
def writing_results() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        from reference import InputError  # Not at the top: it brings NumPy, which `--help` does without.

        raise InputError(
            f"Results cannot be written ({error}). Free some space, or give another folder with --out."
        ) from error


class NotSaved(OSError):
    """Carries the results that could not be written, so that they can still be shown or put elsewhere."""

    results: Results


def save_results(results: Results, folder: Path) -> None:
    try:
        save_json(results, folder / RESULTS_FILE)
    except OSError as error:
        failure = NotSaved(str(error))
        failure.results = results
        raise failure from error


def to_json(value: Any) -> str:
    return json.dumps(_strict(dataclasses.asdict(value)), indent=1, allow_nan=False) + "\n"


def save_json(value: Any, path: Path) -> None:
    save_text(to_json(value), path)


def save_text(text: str, path: Path) -> None:
    """Replaces the file in one step, so that a reader or a kill never meets half of it."""
    # Not the process's id, which writers on two machines may share.
    partial = path.with_name(f".{path.name}.{os.urandom(6).hex()}")
    try:
        with partial.open("w", encoding="utf-8", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def set_aside(path: Path) -> None:
    """Renames an earlier run's file, if there is one, as in `results.N.json` with the first free N."""
    if path.exists():
        names = (path.with_suffix(f".{number}.json") for number in itertools.count(1))
        path.rename(next(name for name in names if not name.exists()))


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def load_results(path: str | os.PathLike[str]) -> Results:
    """Reads a results folder, or the file in it. Attributes are named as the file's keys are.

    Raises `ValueError` for a file that is not Crosscheck's, or is from a later release.
    """
    file = Path(path, RESULTS_FILE) if Path(path).is_dir() else Path(path)
    try:
        data = json.loads(file.read_bytes())
        if data["schema_version"] <= SCHEMA_VERSION:
            return _build(Results, data)
    except DAMAGE as error:
        raise ValueError(
            f"{file} is damaged, or is not a Crosscheck results file ({error}). Give the one that a run wrote."
        ) from error
    raise ValueError(f"{file} has schema version {data['schema_version']}. Upgrade Crosscheck to read it.")


def _build(kind: Any, value: Any) -> Any:
    """Raises `TypeError` for a value of another type, which would otherwise break a report later."""
    return _builder(kind)(value)


@functools.cache
def _builder(kind: Any) -> Callable[[Any], Any]:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (UnionType, typing.Union):
        options = [option for option in arguments if option is not NoneType]
        build = _builder(options[0]) if len(options) == 1 else lambda value: _of(value, bool, int, float, str)
        return lambda value: None if value is None else build(value)
    if origin is tuple:
        item = _builder(arguments[0])
        return lambda value: tuple(map(item, _of(value, list)))
    if origin is dict:
        item = _builder(arguments[1])
        return lambda value: {key: item(each) for key, each in _of(value, dict).items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        hints, upgrade = typing.get_type_hints(kind), UPGRADES.get(kind, dict)
        fields = {field.name: _builder(hints[field.name]) for field in dataclasses.fields(kind) if field.init}
        return lambda value: kind(
            **{key: fields[key](each) for key, each in upgrade(_of(value, dict)).items() if key in fields}
        )
    if kind is float:
        return lambda value: math.nan if value is None else float(_of(value, float, int))
    # A later release may add words to a `Literal`.
    expected = str if origin is typing.Literal else kind
    return lambda value: _of(value, expected)


def _of(value: Any, *kinds: type) -> Any:
    if not isinstance(value, kinds):
        raise TypeError(f"{value!r:.40} is no {kinds[0].__name__}")
    return value


def output_folder(named: str | os.PathLike[str] | None, file: str) -> Path:
    """An earlier `file` in it is kept under another name."""
    with writing_results():
        out = _new_folder() if named is None else Path(os.path.expanduser(named))  # noqa: PTH111
        out.mkdir(parents=True, exist_ok=True)
        set_aside(out / file)
    return out


def _new_folder() -> Path:
    stamp = time.strftime("%Y%m%d-%H%M%S")
    for number in itertools.count(1):
        folder = Path("crosscheck-out", stamp if number == 1 else f"{stamp}-{number}")
        folder.parent.mkdir(exist_ok=True)
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        break
    return folder
