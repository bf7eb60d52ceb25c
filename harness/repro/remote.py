"""Calls that run in a worker. They import `in_worker` late, because the parent must not import torch."""

from pathlib import Path

from harness.backends import EngineCall, Host
from harness.ops import OpCall, OpVerdict


def first_wrong_op(host: Host, call: EngineCall, pending: Path) -> tuple[OpVerdict, OpCall | None] | None:
    from harness.repro import in_worker

    return in_worker.first_wrong_op(lambda: call.method(host, *call.args), pending)


def attempt(host: Host, op_call: OpCall) -> OpVerdict | None:
    from harness.repro import in_worker

    return in_worker.attempt(op_call)


def cut(host: Host, op_call: OpCall, target: str, first: int, last: int) -> OpCall:
    from harness.repro import in_worker

    return in_worker.cut(op_call, target, first, last)
