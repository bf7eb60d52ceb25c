"""Faults: bugs that `--fault` and `selftest` plant on purpose, in torch, in MLX or in a kernel's source.

The checks are not told about them. Only `catalogue` is imported outside a worker.
"""

from harness.faults.catalogue import FAULTS, RECIPES, Fault, Plant, find_fault
