"""Judges every ATen op that a program runs, against a replay of it in fp64 on the CPU."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def our_reference() -> Iterator[None]:
    """Imports in this block get Crosscheck's `reference`, and a program's own module of that name is kept."""

    def take() -> dict[str, object]:
        return {
            name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == "reference"
        }

    root = Path(__file__).parents[2]
    file = getattr(sys.modules.get("reference"), "__file__", None)
    if file and Path(file).parent == root / "reference":
        yield
        return
    theirs = take()
    sys.path.insert(0, str(root))
    try:
        import reference  # noqa: F401
    finally:
        sys.path.remove(str(root))
    try:
        yield
    finally:
        take()
        sys.modules.update(theirs)  # type: ignore[arg-type]


@contextlib.contextmanager
def watch(out: str | os.PathLike[str] | None = None, *, repro: bool = True) -> Iterator[Path]:
    """Judges the torch ops in the block, and in threads started in it. Gives the results folder.

    On leaving, `results.json` is written there, with a repro of the root cause unless `repro` is false.
    `harness.load_results` reads it. Nothing is raised for a finding.
    """
    with our_reference():
        from harness.core.options import DEFAULT_REPRO_SECONDS
        from harness.core.storage import RESULTS_FILE, output_folder
        from harness.ops.aten.mode import watching
        from harness.watch.finish import brief, finish
        from harness.watch.session import Session

        folder = output_folder(out, RESULTS_FILE).absolute()
    session = Session(folder)
    sys.modules["torch._dynamo"].reset()  # Graphs from a warm-up are compiled again, to be checked.
    complete = False
    try:
        with watching(session):
            yield folder
        complete = True
    finally:
        interrupted = sys.exc_info()[0] is KeyboardInterrupt
        session.save(complete)
        results = finish(folder, None, DEFAULT_REPRO_SECONDS if repro and not interrupted else 0)
        print(brief(results, folder), file=sys.stderr)
