"""`harness.watch`, which checks the torch ops in a `with` block."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from harness.core import our_reference


@contextlib.contextmanager
def watch(out: str | os.PathLike[str] | None = None, *, repro: bool = True) -> Iterator[Path]:
    """Judges the torch ops in the block, and in threads started in it. Gives the results folder.

    On leaving, `results.json` is written there, with a repro of the root cause unless `repro` is false.
    `harness.load_results` reads it. Nothing is raised for a finding.
    """
    with our_reference():
        from harness.core import DEFAULT_REPRO_SECONDS, RESULTS_FILE, output_folder
        from harness.ops.aten import watching
        from harness.watch.finish import brief, finish
        from harness.watch.session import Session

        folder = output_folder(out, RESULTS_FILE).absolute()
    session = Session(folder)
    sys.modules["torch._dynamo"].reset()  # Graphs from a warm-up are compiled again, to be checked.
    complete = False
    try:
        with watching(session.saw):
            yield folder
        complete = True
    finally:
        interrupted = sys.exc_info()[0] is KeyboardInterrupt
        session.save(complete)
        results = finish(folder, None, DEFAULT_REPRO_SECONDS if repro and not interrupted else 0)
        print(brief(results, folder), file=sys.stderr)
