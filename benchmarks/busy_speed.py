"""Does the speed check raise false alarms on a busy machine?

Runs it beside a process that takes a core in bursts of random length, which disturbs timings more than a
steady load does. The runs cycle through the devices, versions and dtypes, each with its own seed.

    python benchmarks/busy_speed.py RUNS DEVICE...
"""

import contextlib
import itertools
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import load_results

BURSTS = """
import random, time
import numpy as np
values = np.ones(1 << 23)
while True:
    end = time.monotonic() + random.expovariate(4)
    while time.monotonic() < end:
        values *= 1
    time.sleep(random.expovariate(8))
"""
MODELS = ("rwkv4-tiny", "rwkv5-tiny", "rwkv6-tiny", "rwkv7-tiny", "rwkv4-wide")
FIRST_SEED = 200_000


def main(count: int, devices: list[str]) -> None:
    alarms = valid = 0
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.callback(subprocess.Popen([sys.executable, "-c", BURSTS]).kill)
        choices = (itertools.cycle(values) for values in (devices, MODELS, ("fp32", "fp16")))
        for seed, device, model, dtype in zip(range(FIRST_SEED, FIRST_SEED + count), *choices, strict=False):
            options = (
                f"--checks speed --device {device} --model {model} --dtype {dtype} --seed {seed}".split()
            )
            command = [sys.executable, "-m", "crosscheck", "run", *options, "--out", str(folder / str(seed))]
            subprocess.run(command, capture_output=True, check=False)
            (run,) = load_results(folder / str(seed)).runs
            alarms += bool(run.findings)
            valid += bool(run.speed and run.speed.valid)
            for finding in run.findings:
                print(f"{' '.join(options)}: {finding.message}", flush=True)
    print(f"{alarms} of {count} runs had a finding, and {valid} had a valid speed")


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
