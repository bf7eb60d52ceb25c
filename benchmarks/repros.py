"""For how many of the faults that sit in a torch op does `crosscheck run` give a good repro?

A good one has at most 40 lines and no data file, and exits 1 with the fault and 0 without it.

    python benchmarks/repros.py [FAULT...]
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from harness import load_results
from harness.faults.catalogue import FAULTS, Fault

MOST_LINES = 40
NOT_IN_AN_OP = ("early-synchronize",)
COMMAND = [sys.executable, "-m", "crosscheck"]


def status(*arguments: str) -> int:
    return subprocess.run([*COMMAND, *arguments], capture_output=True, check=False).returncode


def is_good(fault: Fault, folder: Path) -> bool:
    model = "rwkv4-wide" if fault.model.width == 768 and fault.device is None else "rwkv4-tiny"
    checks = "ops" if fault.op else "layers,tokens,speed" if fault.site is None else "layers"
    options = f"--device {fault.device or 'cpu'} --dtype {fault.dtypes[0]} --model {model} --checks {checks}"
    timeout = "15" if fault.name == "hang" else "300"
    status(
        "run",
        "--fault",
        fault.name,
        *options.split(),
        "--tokens",
        "4",
        "--timeout",
        timeout,
        "--out",
        str(folder),
    )
    findings = [each for run in load_results(folder).runs for each in run.findings]
    if not (finding := next((each for each in findings if each.repro), None)):
        print(f"{fault.name}: NO REPRO. {findings[0].message if findings else ''}", flush=True)
        return False
    script = folder / str(finding.repro)
    lines, has_data = len(script.read_text().splitlines()), script.with_name("data.npz").exists()
    # `run` offers a repro only once it has exited 1 with the fault.
    without = status("plant", *["--simulate"] * bool(fault.device), "none", str(script))
    good = lines <= MOST_LINES and not has_data and without == 0
    said = f"{finding.op}, {lines} lines, {'a' if has_data else 'no'} data file, exits {without} unplanted"
    print(f"{fault.name}: {'good' if good else 'NOT GOOD'}. {said}", flush=True)
    return good


if __name__ == "__main__":
    names = sys.argv[1:] or [
        name for name, each in FAULTS.items() if each.engine == "torch" and name not in NOT_IN_AN_OP
    ]
    with tempfile.TemporaryDirectory() as root:
        count = sum(is_good(FAULTS[name], Path(root, name)) for name in names)
    print(f"{count} of {len(names)} faults have a good repro")
