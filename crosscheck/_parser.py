"""The commands and their options. It imports little, so that `--help` is quick."""

import argparse
from typing import Any, NoReturn

from harness.core import ExitStatus, flag_of, printable, run_arguments

_STATUSES = """exit status:
  0  no errors found
  1  an error finding, a crash or a timeout
  2  bad input
  3  a named device is unavailable, a child process was not followed, or nothing could be checked
  4  a bug in Crosscheck itself"""
_RUN_ARGUMENTS = dict(run_arguments())
_OUT = "where results go (default: a new folder in crosscheck-out)"


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # An abbreviation that works today would break when a later release adds a similar option.
        super().__init__(allow_abbrev=False, **settings)

    def add_run_options(self, *names: str) -> None:
        for name in names:
            self.add_argument(flag_of(name), **_RUN_ARGUMENTS[name])

    def error(self, message: str) -> NoReturn:
        self.exit(ExitStatus.BAD_INPUT, f"crosscheck: {printable(message)}. See `{self.prog} --help`.\n")


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="crosscheck",
        description="Checks that a device computes correctly, against fp64, and names the first wrong step.",
        epilog=_STATUSES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add_command = parser.add_subparsers(dest="command", required=True).add_parser

    run = add_command("run", help="check devices against the fp64 reference")
    run.add_run_options(*_RUN_ARGUMENTS)
    devices = add_command("devices", help="list the devices, and say why any is unavailable")
    devices.add_run_options("llama_cpp")
    watch = add_command("watch", help="check every op of any PyTorch script")
    watch.add_run_options("repro_seconds", "fault", "known_bugs")
    diff = add_command("diff", help="say where and why two runs of `watch --record` part")
    diff.add_argument("folders", metavar="RUN_DIR", nargs=2, help="the results folders of runs A and B")
    compare = add_command("compare", help="check a trace that your own port of a model saved")
    trace = add_command("trace", help="write the reference's trace, to compare a port with")
    for command in (compare, trace):
        command.add_argument("trace", metavar="TRACE", help="a .safetensors or .npz file")
        command.add_argument(
            "--model",
            metavar="NAME_OR_PATH",
            nargs=1,
            required=True,
            help="RWKV, or any causal language model",
        )
        command.add_argument(
            "--group-norm-eps",
            metavar="X",
            type=float,
            help="of RWKV-5 to 7 (default: the model's own, usually 64e-5)",
        )
    compare.add_argument(
        "--dtype",
        metavar="T",
        nargs=1,
        help="what the port computes in (default: what the trace is saved in)",
    )
    compare.add_run_options("seed", "allow_tf32", "trust_remote_code")
    trace.add_run_options("seed", "prompt", "prompt_file", "prompt_tokens", "tokenizer", "trust_remote_code")

    export = add_command("export", help="write a preset or a checkpoint as safetensors or GGUF")
    export.add_argument(
        "--model", metavar="NAME_OR_PATH", nargs=1, required=True, help="the checkpoint or preset"
    )
    export.add_argument("--out", metavar="FILE", required=True, help="a new .safetensors or .gguf file")
    export.add_argument(
        "--dtype",
        metavar="T",
        nargs=1,
        help="fp32, fp16 or bf16; for GGUF also q8_0 and q4_0 (default: fp32)",
    )
    export.add_run_options("seed", "tokenizer")

    report = add_command("report", help="merge saved results into one report")
    report.add_argument("folders", metavar="RUN_DIR", nargs="+", help="a results folder, or a folder of them")
    report.add_argument("--out", metavar="DIR", required=True, help="where the report goes")
    _nightly_options(
        add_command("nightly", help="run the checks, add them to a history, and say what changed")
    )
    bisect = add_command("bisect", help="find the torch releases in which a bug began and was fixed")
    _bisect_options(bisect)
    add_command("suite", help="run the pytest suites; all further arguments go to pytest")
    selftest = add_command(
        "selftest", help="measure how often the checks miss a fault or raise a false alarm"
    )
    _selftest_options(selftest)
    qualify = add_command("qualify", help="test a new kind of device, and save one folder to send to us")
    qualify.add_argument("--device", metavar="D", help="the torch device, such as mps or cuda")
    faults = add_command("faults", help="list the bugs that --fault can plant")
    plant = add_command("plant", help="run a script, such as a repro, with a fault planted")
    plant.add_argument("--model", metavar="NAME_OR_PATH", help="the run's model, for a fault at a projection")
    plant.add_argument("--seed", metavar="N", type=int, default=0, help="the run's seed (default: 0)")
    plant.add_argument("fault", metavar="FAULT", help="one of `crosscheck faults`, or none")

    for command in (run, watch, diff, compare, bisect, selftest, qualify):
        command.add_argument("--out", metavar="DIR", help=_OUT)
    for command in (watch, plant, selftest, qualify):
        command.add_run_options("simulate_as")
    for command in (devices, faults):
        command.add_argument("--json", action="store_true", help="print JSON")
    for command in (watch, diff):
        command.add_argument(
            "--strict", action="store_true", help="exit with status 3 if any call was not checked"
        )
    watch.add_argument(
        "--record", action="store_true", help="save a log of every call, for `crosscheck diff`"
    )
    watch.add_argument(
        "--references",
        metavar="FILE.py",
        help="a file of crosscheck.register_reference calls, for the script's own kernels",
    )
    watch.add_argument(
        "--time-budget",
        metavar="SHARE",
        type=float,
        help="for a long job: check the first calls of each kind, then random ones in this share of the "
        "script's own time, such as 0.1 (default: check every call)",
    )
    watch.add_argument(
        "-m",
        dest="is_module",
        action="store_true",
        help="SCRIPT is a module, such as pytest, as in `python -m`",
    )
    for command in (watch, plant):
        command.add_argument("--simulate", action="store_true", help="give torch the simulated device, sim")
        command.add_argument(
            "script", metavar="SCRIPT", help="a Python file; Crosscheck's options go before it"
        )
        command.add_argument(
            "arguments", metavar="ARGS", nargs=argparse.REMAINDER, help="passed to the script"
        ).required = False
    return parser


def _nightly_options(command: _Parser) -> None:
    add = command.add_argument
    add("--history", metavar="DIR", required=True, help="the history, which is made if it is missing")
    add("--config", metavar="FILE", help="a TOML file of run's options; those given here override it")
    add(
        "--add",
        metavar="RUN_DIR",
        nargs="+",
        action="extend",
        help="run nothing, and add the results under these folders",
    )
    add(
        "--retire",
        metavar="MACHINE[/DEVICE]",
        action="append",
        help="stop expecting results from it; repeatable",
    )
    add("--out", metavar="DIR", help="also put tonight's results and report here")
    command.add_run_options(*_RUN_ARGUMENTS)


def _bisect_options(command: _Parser) -> None:
    add, add_either = command.add_argument, command.add_mutually_exclusive_group(required=True).add_argument
    add(
        "script",
        metavar="SCRIPT",
        help="a Python file, such as a repro, that exits 0 if right and 1 if wrong",
    )
    add_either("--torch", metavar="FIRST..LAST", help="install releases from this range, as in 2.4..2.13")
    add_either(
        "--python", metavar="PATH", nargs="+", action="extend", help="use these interpreters or environments"
    )
    add("--installer", metavar="I", help="micromamba or pip (default: micromamba if you have it)")
    add("--timeout", metavar="SECONDS", type=float, default=300.0, help="for each run (default: 300)")


def _selftest_options(command: _Parser) -> None:
    add = command.add_argument
    add("--device", metavar="D", help="the torch device to plant faults on (default: cpu)")
    add(
        "--faults",
        metavar="LIST",
        default="all",
        help="all, none, sample, or names with commas (default: all)",
    )
    add(
        "--correct-runs",
        metavar="N",
        type=int,
        default=50,
        help="runs on backends that are correct, to count false alarms (default: 50)",
    )
    add(
        "--no-probes",
        action="store_true",
        help="leave the op probes, transformers and training out of the correct runs",
    )
    add(
        "--model",
        metavar="NAME_OR_PATH",
        action="append",
        help="a model to use in the correct runs; repeatable",
    )
    add(
        "--seed",
        metavar="N",
        type=int,
        default=0,
        help="of the faults' runs and the first correct run (default: 0)",
    )
