"""Runs the layer check on GGUF files in one process, which is much quicker than a command for each.

python tests/support/ggml_runs.py BUILD DEVICE FILE[=FAULT[=OPTIONS]]...

It prints a line of JSON for each. llama.cpp stays out of the tests' own processes, which have loaded torch.
"""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

from harness.backends import LLAMA_CPP_BACKEND, Candidate
from harness.checks.base import CheckContext
from harness.checks.kinds import check_layers
from harness.core import EngineFailure, Sampling
from harness.workloads import GgufSource, load_model
from reference import InputError


def checked(build, device, cases, variables=()):
    command = [sys.executable, __file__, build, device, *cases]
    done = subprocess.run(command, env=os.environ | dict(variables), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return [json.loads(line) for line in done.stdout.splitlines()]


def main(build, device, *cases):
    for case in cases:
        path, os.environ["GGML_FAULT"], options, *_ = f"{case}==".split("=")
        flags = dict(zip(options.split()[::2], options.split()[1::2], strict=True))
        given = {flag[2:].replace("-", "_"): value for flag, value in flags.items()}
        length, tokens = int(given.pop("prompt_tokens", 16)), int(given.pop("tokens", 2))
        engine, model = LLAMA_CPP_BACKEND.make_engine(), load_model(GgufSource(Path(path)), 0)
        found = engine.start(
            Candidate(device, model.only_dtype, llama_cpp=build, positions=length + tokens, **given)
        )
        assert found.available, found.reason
        try:
            prompt, arithmetic = tuple(3 + 7 * (n % 16) for n in range(length)), engine.load(model)
        except (InputError, EngineFailure) as why:  # The build lacks the architecture, or refuses a setting.
            print(json.dumps({"status": "unsupported", "layers": None, "findings": [], "reason": str(why)}))
            continue
        context = CheckContext(
            engine, model, arithmetic, prompt, tokens, 0, Sampling(), None, lambda *_: None
        )
        result = dataclasses.replace(check_layers(context), node=None, failure=None)
        of_the_run = {"settings": engine.settings(), "notes": (*arithmetic.notes, *result.notes)}
        print(json.dumps(dataclasses.asdict(result) | of_the_run))


if __name__ == "__main__":
    main(*sys.argv[1:])
