"""On a busy machine, does the nightly flag a real slowdown, and only that?

Runs real nights beside 0 to 3 processes that work in bursts, a new number each night. After 20 unchanged
nights, every call of the engine is made to take 1.5 times as long, for three nights.

    python benchmarks/busy_nights.py HISTORY MODEL [SEED]
"""

import contextlib
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from busy_speed import BURSTS
from measuring import COMMAND

from harness import load_results

UNCHANGED, SLOW = 20, 3
SLOWDOWN = """
import sys, time
if "-u" in sys.orig_argv:  # A worker.
    from harness.backends.pytorch.network import TorchNetwork

    def slowly(*args, forward=TorchNetwork.forward):
        start = time.perf_counter()
        logits = forward(*args)
        end = start + 1.5 * (time.perf_counter() - start)
        while time.perf_counter() < end:
            pass
        return logits

    TorchNetwork.forward = slowly
"""


def night(history: str, model: str, jobs: int, is_slow: bool) -> str:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for _ in range(jobs):
            stack.callback(subprocess.Popen([sys.executable, "-c", BURSTS]).kill)
        (folder / "sitecustomize.py").write_text(SLOWDOWN if is_slow else "")
        path = os.pathsep.join(filter(None, (str(folder), os.environ.get("PYTHONPATH"))))
        options = ["--model", model, "--device", "cpu", "--dtype", "fp32", "--checks", "speed"]
        command = [*COMMAND, "nightly", "--history", history, *options, "--out", str(folder / "out")]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, check=True)
        (run,) = load_results(folder / "out").runs
    speed = run.speed
    decode = max(speed.decode_range) / speed.decode_ceiling_tok_s
    prefill = max(speed.prefill_range) / speed.prefill_ceiling_tok_s
    figures = f"decode {speed.decode_tok_s:.0f} tokens/s, at best {decode:.2%}; prefill {prefill:.2%}"
    return " ".join(
        [
            f"{jobs} other jobs on {speed.other_load} cores, {figures}.",
            *(finding.message for finding in run.findings),
        ]
    )


if __name__ == "__main__":
    history, model, *seed = sys.argv[1:]
    rng = random.Random(int(*seed))
    for number in range(1, UNCHANGED + SLOW + 1):
        is_slow = number > UNCHANGED
        print(
            number,
            "slow:" if is_slow else "same:",
            night(history, model, rng.randrange(4), is_slow),
            flush=True,
        )
