"""Times `crosscheck nightly` on a year of history, and the report of a default run.

    python benchmarks/long_history.py RUN_DIR

RUN_DIR holds the results of a default `crosscheck run`. Its runs, with seeded noise on their speeds and a
few failing periods, fill 365 nights of 12 configurations. The history is synthetic, and the timing is real.
"""

import itertools
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from datetime import datetime, timedelta, timezone
from pathlib import Path

import numpy as np

from harness import load_results
from harness.core.results import Finding
from harness.core.storage import save_results
from harness.history.store import make_entry, make_night, save_night

NIGHTS, MACHINES, RUNS_A_MACHINE = 365, 3, 4


def night_of(real, day, machine, rng):
    runs = []
    for number, run in zip(range(RUNS_A_MACHINE), itertools.cycle(run for run in real.runs if run.speed)):
        prefill, decode = np.exp(rng.normal(0, 0.1, 2)) * (run.speed.prefill_tok_s, run.speed.decode_tok_s)
        speed = replace(
            run.speed, prefill_tok_s=prefill, decode_tok_s=decode, prefill_range=None, decode_range=None
        )
        run = replace(run, speed=speed)
        if (day + 7 * number + 31 * machine) % 90 < 3:
            run = replace(run, verdict="fail", findings=(Finding("mismatch", "error", "A synthetic error."),))
        runs.append(run)
    started = datetime(2025, 1, 1, 2, tzinfo=timezone.utc) + timedelta(days=day)
    environment = replace(
        real.environment, started=started.isoformat(), machine=f"m{machine}", torch=f"2.{day // 30}"
    )
    return replace(real, environment=environment, runs=tuple(runs))


def timed(title, out, *arguments):
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    done = subprocess.run([sys.executable, "-m", "crosscheck", *map(str, arguments)], capture_output=True)
    seconds, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    assert done.returncode in (0, 1), done.stderr
    busy = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    size = (out / "index.html").stat().st_size / 1e6
    print(f"{title}: {seconds:.1f} s, {busy:.1f} s of processor time, {size:.2f} MB of HTML")


def main():
    real, rng = load_results(sys.argv[1]), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as name:
        out, history, tonight = (Path(name, part) for part in ("out", "history", "tonight"))
        timed(f"A report of {len(real.runs)} runs", out, "report", sys.argv[1], "--out", out)
        for day in range(NIGHTS - 1):
            entries = [make_entry(night_of(real, day, machine, rng), True) for machine in range(MACHINES)]
            save_night(make_night(entries), history)
        for machine in range(MACHINES):
            (tonight / str(machine)).mkdir(parents=True)
            save_results(night_of(real, NIGHTS - 1, machine, rng), tonight / str(machine))
        title = f"Adding night {NIGHTS} of {MACHINES * RUNS_A_MACHINE} configurations"
        timed(title, history, "nightly", "--history", history, "--add", tonight)
        print(f"The nights take {sum(path.stat().st_size for path in history.glob('nights/*')) / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
