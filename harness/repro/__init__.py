"""Turns a finding into a bug report: finds the op, shrinks the case, and writes a script that fails."""

from typing import Any

from harness.core import Run
from harness.repro.bundle import ReproJob, with_repro
from harness.repro.known import as_known
from harness.repro.locate import make_repro, root_cause
from harness.repro.mlx_op import with_mlx_repro
from harness.repro.node import with_node_repro
from harness.repro.planted import run_planted, script_fault


def with_launch_repro(*arguments: Any) -> Run:
    from harness.repro.launch import with_launch_repro  # It imports torch.

    return with_launch_repro(*arguments)
