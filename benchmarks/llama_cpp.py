"""Measures the llama.cpp backend on one build and device. For faults, the build needs its headers.

python benchmarks/llama_cpp.py BUILD DEVICE families   # a small model of each architecture and weight type
python benchmarks/llama_cpp.py BUILD DEVICE faults     # is each planted fault named at its node?
python benchmarks/llama_cpp.py BUILD DEVICE gains [TYPE...]   # the smallest gain caught in one product
"""

import bisect
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))

from ggml_builds import FAULTS, build_fault_library, is_named
from ggml_runs import checked
from gguf_models import FAMILIES, write_model, write_transformer

GAINS = [step * 10.0**power for power in range(-6, 0) for step in (1, 2, 5)]
TYPES = ("F32", "F16", "BF16", "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "Q6_K", "Q5_K", "Q4_K", "Q3_K", "Q2_K")


def families(build: Path, device: str, folder: Path, *names: str) -> None:
    for name in names or (*FAMILIES, "6", "7"):
        (result,) = checked(build, device, [write_model(folder, name)])
        layers, findings = result["layers"], [finding["message"] for finding in result["findings"]]
        figures = [layers[key] for key in ("steps_judged", "steps_not_judged", "own_error")] if layers else ()
        print(name, result["status"], *figures, *findings, flush=True)


def faults(build: Path, device: str, folder: Path) -> None:
    cases = [f"{write_model(folder, fault.model)}={fault.spec}" for fault in FAULTS.values()]
    results = checked(build, device, cases, build_fault_library(folder, build))
    for (name, fault), result in zip(FAULTS.items(), results, strict=True):
        first = next(iter(result["findings"]), None)
        outcome = "named" if first and is_named(fault, first) else f"MISSED: {first}"
        print(f"{name}: {'unsupported' if result['status'] == 'unsupported' else outcome}")


def gains(build: Path, device: str, folder: Path, *types: str) -> None:
    variables = build_fault_library(folder, build)
    for type_name in types or TYPES:
        path = write_transformer(folder / "model.gguf", types=(type_name,), width=512, head=64, layers=1)
        smallest = {}
        for part in ("decode", "prefill"):

            def is_caught(gain: float, case: str = f"{path}={part}-gain MUL_MAT ffn_up-0 0") -> bool:
                (result,) = checked(build, device, [f"{case} {1 + gain}"], variables)
                return any(finding["site"] == "ffn_up-0" for finding in result["findings"])

            smallest[part] = [*GAINS, None][bisect.bisect_left(GAINS, True, key=is_caught)]
        print(type_name, *(f"{part} {gain:.0e}" for part, gain in smallest.items()), flush=True)


if __name__ == "__main__":
    build, device, job, *names = sys.argv[1:]
    with tempfile.TemporaryDirectory() as temporary:
        jobs = {"families": families, "faults": faults, "gains": gains}
        jobs[job](Path(build).absolute(), device, Path(temporary), *names)
