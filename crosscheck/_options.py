"""The options of the commands that write reports. It imports little, so `--help` is quick."""

from typing import Any

from harness.core.options import OPTIONS, REPRO_OPTION

RUN_OPTIONS: dict[str, dict[str, Any]] = OPTIONS | {
    "--repro-seconds": REPRO_OPTION,
    "--machine": {
        "metavar": "NAME",
        "help": "what reports call this machine (default: $CROSSCHECK_MACHINE, or else its processor)",
    },
}

NIGHTLY_OPTIONS: dict[str, dict[str, Any]] = {
    "--history": {"metavar": "DIR", "required": True, "help": "the history, which is made if it is missing"},
    "--config": {"metavar": "FILE", "help": "a TOML file of run's options; those given here override it"},
    "--add": {
        "metavar": "RUN_DIR",
        "nargs": "+",
        "action": "extend",
        "help": "run nothing, and add the results in or under these folders",
    },
    "--retire": {
        "metavar": "MACHINE[/DEVICE]",
        "action": "append",
        "help": "stop expecting what is gone for good; repeatable",
    },
    "--out": {"metavar": "DIR", "help": "also put tonight's results and report here"},
}


def destination(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")
