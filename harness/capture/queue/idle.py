"""Checks the queue while the program idles, and when a signal is about to end it."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator

from torch.utils._python_dispatch import _disable_current_modes

from harness.capture import signals
from harness.capture.checking import one_at_a_time
from harness.capture.fingerprints import Ledger
from harness.capture.queue.repeats import Defer, RepeatQueue
from harness.capture.threads import start_unseen_thread
from harness.ops import why_not_checked

_LOOK_SECONDS = 1.0
_OP_SECONDS = 2.0
"""A signal waits this long for a running op, which may hang."""


@contextlib.contextmanager
def queueing(
    defer: Defer, ledger: Ledger, before_dying: Callable[[], None], owns_weights: bool
) -> Iterator[RepeatQueue]:
    """Gives a queue that is checked by the end of the block. Enter it inside `signals.routing_handlers`."""
    queue = RepeatQueue(defer, ledger, owns_weights)
    process, stop, stopped = os.getpid(), threading.Event(), threading.Event()

    def last_step() -> None:
        if one_at_a_time.acquire(timeout=_OP_SECONDS):
            try:
                with _disable_current_modes():
                    queue.flush()
                before_dying()
            finally:
                one_at_a_time.release()

    def look() -> None:
        if number := signals.arrived():  # The main thread is in C code, where no handler can run.
            signals.die(number)
        elif queue.is_overdue(_LOOK_SECONDS) and one_at_a_time.acquire(blocking=False):
            try:
                queue.flush()
            finally:
                one_at_a_time.release()

    def keep_looking() -> None:
        while not stop.wait(_LOOK_SECONDS):
            try:
                look()
            except Exception as error:  # The program's next flush goes on from there.
                why_not_checked(error)
        stopped.set()

    def stop_looking() -> None:
        if os.getpid() == process:  # A fork has no such thread.
            stop.set()
            stopped.wait(_OP_SECONDS)

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(RuntimeError):  # The system may have no more threads.
            start_unseen_thread(keep_looking)
            stack.callback(stop_looking)
            stack.enter_context(signals.before_dying(last_step))
        try:
            with queue.flushing_before_unseen_work():
                yield queue
        finally:
            queue.flush()
