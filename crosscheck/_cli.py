"""Runs a command, and turns what goes wrong into a message and an exit status."""

import atexit
import gc
import io
import signal
import sys
import traceback
import warnings
from argparse import Namespace
from collections.abc import Sequence

from crosscheck._parser import make_parser
from harness.core import ExitStatus, printable


def _skip_last_collections() -> None:
    """They take half a second after torch. But without them, Triton lists objects of torchao as leaks."""
    if "torchao" not in sys.modules:
        gc.freeze()


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    parsed = None if arguments[:1] == ["suite"] else make_parser().parse_args(arguments)
    if signal.getsignal(signal.SIGTERM) != signal.SIG_IGN:  # A watched script must inherit that.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    atexit.register(_skip_last_collections)
    try:
        return _dispatch(parsed, arguments)
    except KeyboardInterrupt:
        _say("interrupted.")
        return ExitStatus.INTERRUPTED
    except MemoryError:
        _say("ran out of memory before anything was checked. Free some, or try a smaller model.")
        return ExitStatus.NOT_CHECKED
    except Exception:
        traceback.print_exc()
        _say("this is a bug in Crosscheck, not in your device. Please report the traceback above.")
        return ExitStatus.INTERNAL_ERROR


def _dispatch(parsed: Namespace | None, arguments: list[str]) -> int:
    """The imports are here so that `--help` is quick."""
    if parsed is None:
        from crosscheck._suite import run_suites

        return run_suites(arguments[1:])
    from crosscheck import _commands
    from reference import InputError

    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            return getattr(_commands, parsed.command)(parsed)
    except InputError as error:
        _say(str(error))
        return ExitStatus.BAD_INPUT


def _say(message: str) -> None:
    print(f"crosscheck: {printable(message)}", file=sys.stderr)
