"""Runs a plain script with a planted fault or the simulated device. Its child processes get them too."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from harness.faults import Fault, Plant, find_fault
from harness.process import boot_hook, run_python, with_hook
from harness.simulated_device import install_simulated_device
from harness.workloads import ModelSource, load_model
from reference import InputError


def script_fault(script: str | None, name: str | None, libraries: Sequence[str] = ("torch",)) -> Fault | None:
    """The fault to plant in a script. Raises `InputError` if the script or the fault cannot be used."""
    if script is not None and not Path(script).is_file():
        is_python = script.startswith("python")
        hint = "Leave out the word python." if is_python else "Give the path of a Python script."
        raise InputError(f"There is no file {script!r}. {hint}")
    fault = find_fault(name) if name else None
    if fault and fault.library not in libraries:
        where, option = ("MLX", " --engine mlx") if fault.library == "mlx" else ("the OpenCL kernels", "")
        raise InputError(f"The fault {fault.name} is in {where}. Use it with `crosscheck run{option}`.")
    return fault


def run_planted(
    script: str,
    arguments: Sequence[str],
    name: str | None,
    model: tuple[str, int] | None,
    simulate: bool,
    simulate_as: str | None = None,
) -> int:
    """`crosscheck plant`. Returns the script's exit status, as a shell would."""
    fault = script_fault(script, name, ("torch", "mlx"))
    if model:
        load_model(*model)
    elif fault and fault.needs_the_model:
        raise InputError(f"The fault {fault.name} needs a model's weights. Give the --model of the run.")
    simulate = simulate or bool(simulate_as or (fault and fault.device))
    with environment(fault.plant if fault else None, model, simulate, simulate_as) as variables:
        status = run_python([script, *arguments], variables)
    return 128 - status if status < 0 else status


@contextlib.contextmanager
def environment(
    plant: Plant | None, model: tuple[ModelSource, int] | None, simulate: bool, simulate_as: str | None = None
) -> Iterator[dict[str, str]]:
    if not plant and not simulate:
        yield dict(os.environ)
        return
    with tempfile.TemporaryDirectory() as folder:
        if plant and plant.library == "mlx":
            boot_hook(Path(folder), _after_import, plant, None, False, None, library="mlx.core")
        else:
            boot_hook(Path(folder), _after_import, plant, model, simulate, simulate_as)
        yield with_hook(os.environ, folder)


def _after_import(
    plant: Plant | None, model: tuple[ModelSource, int] | None, simulate: bool, simulate_as: str | None
) -> contextlib.ExitStack:
    """The fault stays planted until the result is closed."""
    stack = contextlib.ExitStack()
    if simulate:
        install_simulated_device(simulate_as)
    if plant:
        stack.enter_context(plant.apply(load_model(*model) if model else None))
    return stack
