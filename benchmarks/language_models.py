"""Checks language models from transformers through the command: in three dtypes, and with a planted error.

python benchmarks/language_models.py MODEL...
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import COMMAND

from harness import load_results
from harness.core import Run
from harness.workloads import LanguageSource, find_model, load_model


def status(*arguments: object) -> int:
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, check=False).returncode


def checked(model: str, out: str, *options: str) -> tuple[Run, ...]:
    status("run", "--device=cpu", f"--model={model}", f"--out={out}", *options)
    return load_results(out).runs


def last_product(model: str) -> str:
    source, _ = find_model(model)
    assert isinstance(source, LanguageSource), f"{model} is RWKV"
    loaded = load_model(source, 0)
    matrices = [name for name, x in loaded.tensors.items() if len(x.shape) == 2 and name.endswith(".weight")]
    return [name for name in matrices if loaded.layer_of(name) is not None][-1].removesuffix(".weight")


def verdicts(model: str) -> None:
    with tempfile.TemporaryDirectory() as out:
        for run in checked(model, out, "--dtype=fp32,fp16,bf16"):
            error, findings = run.layers and run.layers.own_error, [x.code or x.kind for x in run.findings]
            print(model, run.dtype, run.verdict, f"own error {error}", run.checks, findings, flush=True)
        fault = f"projection-gain:{(site := last_product(model))}"
        (run,) = checked(model, out, "--dtype=fp16", "--checks=layers", "--tokens=4", f"--fault={fault}")
        first, repro = run.errors[0], None
        if first.repro:
            script = Path(out, first.repro)
            with_fault = status("plant", f"--model={model}", fault, script)
            without = subprocess.run([sys.executable, script], capture_output=True, check=False).returncode
            repro = f"exits {with_fault} with the fault and {without} without"
        print(model, f"1% in {site}: {first.site}, token {first.position}; repro {repro}", flush=True)


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        verdicts(argument)
