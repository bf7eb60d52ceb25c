"""The folders that hold results: makes them, finds them, and copies what they hold."""

import contextlib
import itertools
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from harness.core.imports import input_error
from harness.core.results import Results, Run
from harness.core.storage import RESULTS_FILE, load_results, to_json

SavedResults = tuple[Results, Path]
"""With the folder that holds their logs and repros."""


@contextlib.contextmanager
def writing_results() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise input_error(
            f"Results cannot be written ({error}). Free some space, or give another folder with --out."
        ) from error


def output_folder(named: str | os.PathLike[str] | None, file: str) -> Path:
    """Makes the folder. An earlier `file` in it is kept under a name such as `results.1.json`."""
    with writing_results():
        out = _new_folder() if named is None else expanded(named)
        out.mkdir(parents=True, exist_ok=True)
        if (out / file).exists():
            names = ((out / file).with_suffix(f".{number}.json") for number in itertools.count(1))
            (out / file).rename(next(name for name in names if not name.exists()))
    return out


def _new_folder() -> Path:
    first = folder = Path("crosscheck-out", time.strftime("%Y%m%d-%H%M%S"))
    first.parent.mkdir(exist_ok=True)
    for number in itertools.count(2):
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            break
        folder = Path(f"{first}-{number}")
    return folder


def file_inside(folder: Path, name: str) -> Path | None:
    """Results may come from anywhere, so only files in their own folder are read."""
    try:
        path = (folder / name).resolve()
        return path if path.is_relative_to(folder.resolve()) and path.is_file() else None
    except (OSError, ValueError, RuntimeError):
        return None


def copy_evidence(runs: tuple[Run, ...], source: Path, target: Path) -> None:
    names = [run.log for run in runs if run.log]
    for finding in (finding for run in runs for finding in run.findings):
        names += finding.files
        scripts = [name for name in (finding.repro, *finding.files) if name and name.endswith(".py")]
        # A script needs the files beside it: its data, and for OpenCL its kernels.
        for script in filter(None, (file_inside(source, name) for name in scripts)):
            names += [str(path) for path in script.parent.iterdir()]
    for path in filter(None, (file_inside(source, name) for name in dict.fromkeys(names))):
        copy = target / path.relative_to(source.resolve())
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)


def expanded(name: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 - `Path.expanduser` raises for an unknown user.


def find_results(names: Iterable[str]) -> list[SavedResults]:
    """Each name is a results file, or a folder with any number in or below it. Copies count once."""
    files: dict[Path, Path] = {}
    for name in names:
        path = expanded(name)
        found = [file for file in (path, *sorted(path.rglob(RESULTS_FILE))) if file.is_file()]
        if not found:
            raise input_error(
                f"There is no {RESULTS_FILE} in {name}. Give a folder that `crosscheck run` wrote."
            )
        files |= {file.resolve(): file for file in found}
    try:
        sources: dict[str, SavedResults] = {}
        for file in files.values():
            results = load_results(file)
            sources.setdefault(to_json(results), (results, file.parent))
        return list(sources.values())
    except ValueError as error:
        raise input_error(str(error)) from error
    except OSError as error:
        raise input_error(
            f"{error.filename} cannot be read: {error.strerror}. Check its permissions."
        ) from error
