"""Writes and reads `results.json`."""

import contextlib
import dataclasses
import itertools
import json
import math
import os
import time
import typing
from collections.abc import Iterator
from pathlib import Path
from types import NoneType, UnionType
from typing import Any

from harness._results import SCHEMA_VERSION, Results

FILE_NAME = "results.json"


@contextlib.contextmanager
def writing_results() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        from reference import InputError  # Not at the top: it brings NumPy, which `--help` does without.

        raise InputError(
            f"Results cannot be written ({error}). Free some space, or give another folder with --out."
        ) from error


def save_results(results: Results, folder: Path) -> None:
    save_json(results, folder / FILE_NAME)


def save_json(results: Any, path: Path) -> None:
    """Replaces the file in one step, so that a reader or a kill never meets half of it."""
    text = json.dumps(_strict(dataclasses.asdict(results)), indent=1, allow_nan=False)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with partial.open("w", encoding="utf-8") as file:
            file.write(text + "\n")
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
    file = Path(path, FILE_NAME) if Path(path).is_dir() else Path(path)
    try:
        data = json.loads(file.read_bytes())
        if data["schema_version"] <= SCHEMA_VERSION:
            return _build(Results, data)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise ValueError(
            f"{file} is damaged or is not Crosscheck's {FILE_NAME} ({error}). Give the file that a run wrote."
        ) from error
    raise ValueError(f"{file} has schema version {data['schema_version']}. Upgrade Crosscheck to read it.")


def _build(kind: Any, value: Any) -> Any:
    if value is None:
        return None
    if typing.get_origin(kind) in (UnionType, typing.Union):
        kind = next(option for option in typing.get_args(kind) if option is not NoneType)
    if typing.get_origin(kind) is tuple:
        return tuple(_build(typing.get_args(kind)[0], item) for item in value)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        fields = {field.name: field.type for field in dataclasses.fields(kind)}
        return kind(**{key: _build(fields[key], item) for key, item in value.items() if key in fields})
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
