"""`harness.watch`, which checks the torch ops in a `with` block."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.core import our_reference

if TYPE_CHECKING:
    from harness.watch.model import ModelCheck


def watch(
    out: str | os.PathLike[str] | None = None, *, repro: bool = True, time_budget: float | None = None
) -> contextlib.AbstractContextManager[Path]:
    """Checks the torch ops in the block, and in threads and processes that it starts. Yields a folder.

    When the block ends, `results.json` is written there, with a repro of the root cause unless `repro` is
    false. Read it with `harness.load_results`. A finding does not raise an exception.
    With `time_budget`, only a sample of the calls is checked, in about that share of the program's own time.

    Raises `reference.InputError` if another run is writing to `out`, or if the results cannot be written.
    """
    return watching_block(out, repro, say=True, time_budget=time_budget)


def model_check(*arguments: Any) -> "ModelCheck":
    with our_reference():
        from harness.watch.model import ModelCheck  # It imports torch.

        return ModelCheck(*arguments)


@contextlib.contextmanager
def watching_block(
    out: str | os.PathLike[str] | None,
    repro: bool,
    say: bool,
    then: Callable[[Path], None] | None = None,
    time_budget: float | None = None,
    record: bool = False,
) -> Iterator[Path]:
    """`say` prints the summary. `then` gets the folder once the results are saved, while it is locked."""
    with contextlib.ExitStack() as stack:
        import torch  # noqa: F401 - First, since in a followed child this import starts another watch.

        with our_reference():
            from harness.core import (
                CALL_LOGS,
                DEFAULT_REPRO_SECONDS,
                RESULTS_FILE,
                check_range,
                output_folder,
                save_or_rescue,
                writing_results,
            )
            from harness.process import ProcessLog, children_with
            from harness.watch.call_logs import why_not_recordable
            from harness.watch.finish import finish, prepare, save_last, summary
            from harness.watch.follow import following_forks
            from harness.watch.session import Session
            from harness.watch.setup import IN_NEW_PROCESS, TIME_BUDGETS, Recording, Setup
            from reference import InputError

            check_range("time_budget", time_budget, *TIME_BUDGETS)
            if record and (problem := why_not_recordable()):
                raise InputError(f"{problem}.")
            folder = stack.enter_context(output_folder(out, RESULTS_FILE)).absolute()
            recording = Recording(folder / CALL_LOGS, Path("".join(sys.argv[:1])).name) if record else None
            setup = Setup(time_budget=time_budget, recording=recording)
            prepare(folder)
            with writing_results():
                children = stack.enter_context(children_with(IN_NEW_PROCESS, setup))
        session, log = Session(folder, setup, is_block=True), ProcessLog(children.folder)
        if dynamo := sys.modules.get("torch._dynamo"):
            dynamo.reset()  # Recompile earlier graphs, so that they are checked too.
        complete = False
        try:
            with log.following(), following_forks(session, log), session.watching():
                yield folder
            complete = True
        finally:
            if not session.in_child:  # A fork may leave the block too.
                seconds = DEFAULT_REPRO_SECONDS if repro and sys.exc_info()[0] is not KeyboardInterrupt else 0
                with our_reference(), writing_results():
                    save_last(folder, lambda: session.save(complete))
                    results = finish(folder, None, seconds, children=children)
                if say:
                    print(summary(results, folder), file=sys.stderr)
                save_or_rescue(results, folder)
                if then:
                    then(folder)
