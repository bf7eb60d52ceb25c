"""Reads the command line, and turns what goes wrong into an exit status."""

import argparse
import io
import pkgutil
import signal
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import NoReturn

from crosscheck._options import NIGHTLY_OPTIONS, RUN_OPTIONS
from harness.core.options import (
    COMPARE_OPTIONS,
    OPTIONS,
    REPRO_OPTION,
    SELFTEST_OPTIONS,
    SIMULATE_OPTION,
    TRACE_OPTIONS,
)
from harness.core.text import printable

_STATUSES = """exit status:
  0  no errors found
  1  an error finding, a crash or a timeout
  2  bad input
  3  a named device is unavailable, or nothing could be checked
  4  a fault in Crosscheck itself"""

_COMMANDS = {
    "run": "crosscheck._commands:run",
    "devices": "crosscheck._commands:devices",
    "report": "crosscheck._report:report",
    "nightly": "crosscheck._nightly:nightly",
    "selftest": "crosscheck._selftest:selftest",
    "faults": "crosscheck._selftest:faults",
    "watch": "crosscheck._watch:watch",
    "plant": "crosscheck._watch:plant",
    "compare": "crosscheck._traces:compare",
    "trace": "crosscheck._traces:trace",
}
"""Imported only when called, so that `--help` is quick."""
_OUT = "where results go (default: a new folder in crosscheck-out)"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"crosscheck: {printable(message)}. See `{self.prog} --help`.\n")


def _parser() -> argparse.ArgumentParser:
    # An abbreviation that works today would break when a later release adds a similar option.
    parser = _Parser(
        prog="crosscheck",
        description="Checks an accelerator against an fp64 RWKV, and names the first wrong step.",
        epilog=_STATUSES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="check devices against the reference", allow_abbrev=False)
    for flag, settings in RUN_OPTIONS.items():
        run.add_argument(flag, **settings)
    run.add_argument("--out", metavar="DIR", help=_OUT)
    devices = commands.add_parser(
        "devices", help="list devices, and say why one is absent", allow_abbrev=False
    )
    devices.add_argument("--json", action="store_true", help="print JSON")
    report = commands.add_parser("report", help="merge saved results into one report", allow_abbrev=False)
    report.add_argument("folders", metavar="RUN_DIR", nargs="+", help="a results folder, or a folder of them")
    report.add_argument("--out", metavar="DIR", required=True, help="where the report goes")
    nightly = commands.add_parser(
        "nightly", help="run a matrix, add it to a history, and say what changed", allow_abbrev=False
    )
    for flag, settings in NIGHTLY_OPTIONS.items():
        nightly.add_argument(flag, **settings)
    for flag, settings in RUN_OPTIONS.items():
        # Without defaults, so that only what was typed overrides the TOML file.
        settings = settings | {"default": argparse.SUPPRESS}
        nightly.add_argument(flag, **settings)
    commands.add_parser("suite", help="run the pytest suites; all further arguments go to pytest")
    selftest = commands.add_parser(
        "selftest",
        help="measure how often the checks miss a fault or raise a false alarm",
        allow_abbrev=False,
    )
    for flag, settings in SELFTEST_OPTIONS.items():
        selftest.add_argument(flag, **settings)
    selftest.add_argument("--out", metavar="DIR", help=_OUT)
    faults = commands.add_parser("faults", help="list what --fault can plant", allow_abbrev=False)
    faults.add_argument("--json", action="store_true", help="print JSON")

    watch = commands.add_parser("watch", help="judge every op of any PyTorch script", allow_abbrev=False)
    watch.add_argument("--out", metavar="DIR", help=_OUT)
    watch.add_argument("--repro-seconds", **REPRO_OPTION)
    watch.add_argument("--fault", **OPTIONS["--fault"])
    plant = commands.add_parser(
        "plant", help="run a script, such as a repro, over a fault", allow_abbrev=False
    )
    plant.add_argument("--model", metavar="NAME_OR_PATH", help="the run's model, for a fault at a projection")
    plant.add_argument("--seed", **OPTIONS["--seed"])
    plant.add_argument("fault", metavar="FAULT", help="one of `crosscheck faults`, or none")
    for command in (watch, plant):
        command.add_argument("--simulate", **SIMULATE_OPTION)
        command.add_argument("script", metavar="SCRIPT")
        command.add_argument("arguments", metavar="ARGS", nargs=argparse.REMAINDER).required = False

    compare = commands.add_parser("compare", help="judge a trace that a port saved", allow_abbrev=False)
    compare.add_argument("--out", metavar="DIR", help=_OUT)
    trace = commands.add_parser("trace", help="write the reference's trace, for a port", allow_abbrev=False)
    for command, options in ((compare, COMPARE_OPTIONS), (trace, TRACE_OPTIONS)):
        command.add_argument("trace", metavar="TRACE", help="a .safetensors or .npz file")
        for flag, settings in options.items():
            command.add_argument(flag, **settings)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    options = None if arguments[:1] == ["suite"] else _parser().parse_args(arguments)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return _dispatch(options, arguments)
    except KeyboardInterrupt:
        return _complain("interrupted.", 130)
    except MemoryError:
        return _complain(
            "ran out of memory before anything was checked. Free some, or try a smaller model.", 3
        )
    except Exception:
        traceback.print_exc()
        return _complain("this is a fault in Crosscheck, not in your device. Please report the above.", 4)


def _dispatch(options: argparse.Namespace | None, arguments: list[str]) -> int:
    if options is None:
        from crosscheck._suite import run_suites

        return run_suites(arguments[1:])

    from reference import InputError

    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            return pkgutil.resolve_name(_COMMANDS[options.command])(options)
    except InputError as error:
        return _complain(str(error), 2)


def _say(message: str) -> None:
    print(f"crosscheck: {printable(message)}", file=sys.stderr)


def _complain(message: str, status: int) -> int:
    _say(message)
    return status
