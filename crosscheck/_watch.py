"""`crosscheck.watch`, `crosscheck.assert_correct` and `crosscheck.check_model`."""

import contextlib
import os
import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from crosscheck._not_checked import not_checked
from crosscheck._result import Result
from harness.core import ExitStatus, exit_status, load_results, our_reference, printable
from harness.watch import model_check, watching_block

_Folder = str | os.PathLike[str] | None


@contextlib.contextmanager
def watch(
    out: _Folder = None, *, repro: bool = True, time_budget: float | None = None, record: bool = False
) -> Iterator[Result]:
    """Checks the torch ops in the block, and in the threads and processes that it starts.

    The result can be read once the block has ended. Its folder is `out`, or a new one in `crosscheck-out`.
    The root cause gets a repro unless `repro` is false. A finding does not raise an exception.
    With `time_budget`, only a sample of the calls is checked, in about that share of the program's own time.
    With `record`, every call is logged, for `crosscheck diff`.
    """
    result = Result()
    with _watching(
        out,
        repro,
        say=True,
        then=lambda folder, _: result._read(folder),
        time_budget=time_budget,
        record=record,
    ):
        yield result


@contextlib.contextmanager
def assert_correct(out: _Folder = None, *, repro: bool = True, strict: bool = False) -> Iterator[None]:
    """As `watch`, but raises `AssertionError` with the diagnosis unless the verdict is `pass`.

    Anything that was not checked gives a warning. If `strict`, it raises too.
    Without `out`, the results go to a temporary folder, which is kept only if there is something to report.
    """
    __tracebackhide__ = True  # pytest then shows the test's own line.
    failures: list[str] = []
    unwanted: list[Path] = []

    def conclude(folder: Path, raised: bool) -> None:
        results = load_results(folder)
        status, left_out = exit_status([results]), not_checked(results)
        passed = status == ExitStatus.OK and not (strict and left_out)
        failed = status == ExitStatus.FAILED or not (passed or raised)
        names = ", ".join(dict.fromkeys(row.op for row in left_out))
        if failed or out is not None:
            result = Result.load(folder)
        else:
            unwanted.append(folder)
        if failed and raised:  # A wrong op may be why the block raised.
            print(result, file=sys.stderr)
        elif failed:
            why = printable(f"With strict=True, everything must be checked. These were not: {names}.")
            failures.append(f"{result}\n{why}" if status == ExitStatus.OK else repr(result))
        elif left_out and not raised:
            warnings.warn(
                printable(f"No error was found, but Crosscheck could not check {names}."), stacklevel=1
            )

    folder = tempfile.mkdtemp(prefix="crosscheck-") if out is None else out
    try:
        with _watching(folder, repro, say=False, then=conclude):
            yield
    finally:
        for path in unwanted:  # Only now is it no longer locked.
            shutil.rmtree(path, ignore_errors=True)
    if failures:
        raise AssertionError(failures[0])


def check_model(
    model: Any,
    /,
    *inputs: Any,
    device: Any = None,
    dtype: Any = None,
    original: Any = None,
    out: _Folder = None,
    repro: bool = True,
    **keywords: Any,
) -> Result:
    """Checks each op of `model(*inputs, **keywords)`, and compares each module's output with fp64.

    A copy of the model runs, with dropout off, on `device` and in `dtype`. Where one is not given, the model
    keeps its own. For a quantised or converted model, `original` is the one that it was made from.
    `out` and `repro` are as for `watch`. A finding does not raise an exception.
    """
    with our_reference():
        from harness.runner import dtype_name

    name = None if dtype is None else dtype_name(str(dtype).lower(), "dtype")
    check, result, is_explained = (
        model_check(model, (inputs, keywords), device, name, original),
        Result(),
        False,
    )

    def conclude(folder: Path, _: bool) -> None:
        nonlocal is_explained
        is_explained = check.conclude(folder)
        result._read(folder)

    try:
        with _watching(out, repro, say=False, then=conclude):
            check.run()
    except Exception:
        if not is_explained or not result._contents:  # Otherwise an op failed, and the result names it.
            raise
    return result


@contextlib.contextmanager
def _watching(
    out: _Folder, repro: bool, say: bool, then: Callable[[Path, bool], None], **options: Any
) -> Iterator[None]:
    """Calls `then` with the folder, and whether the block raised. No error of ours replaces the block's."""
    own_error: BaseException | None = None
    try:
        with watching_block(out, repro, say, lambda folder: then(folder, own_error is not None), **options):
            try:
                yield
            except BaseException as error:
                own_error = error
                raise
    except Exception as error:
        if own_error is None or error is own_error:
            raise
        print(f"crosscheck: {printable(str(error))}", file=sys.stderr)
    if own_error is not None:
        raise own_error
