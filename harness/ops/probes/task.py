"""A probe turns a case into a task: a call, and the function that checks the call's results."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.core import FORMATS, Code, Kind, counted, describe_wrong_values
from harness.numerics import OWN_ERROR_LIMIT, Shortcut
from harness.ops.probes.calls import Answer, Call, Operand
from harness.ops.probes.cases import SWEEP, VALUES, ProbeCase
from harness.ops.probes.operands import OperandMaker
from harness.ops.verdicts import common_gain
from reference import Array

FLOATS = tuple(FORMATS)
ANY = (*FLOATS, "int64")
FINITE = ("ordinary", "large", "zero rows", "ties")


@dataclass(frozen=True)
class ProbeFailure:
    code: Code
    text: str
    kind: Kind = "mismatch"
    hits: int = 0
    chances: int = 0
    """For a bug that occurs at random: how often it occurred (`hits`), and how often it could have."""


@dataclass(frozen=True)
class Task:
    call: Call
    judge: Callable[..., ProbeFailure | None]
    """Takes the call's results."""
    outputs: tuple[tuple[tuple[int, ...], str], ...]
    """Each result's shape and dtype."""
    targets: tuple[Operand, ...] = ()
    """The operands that must hold the results afterwards. No other memory may change."""


@dataclass(frozen=True)
class Probe:
    op: str
    make: Callable[[OperandMaker], Task]
    dtypes: Sequence[str] = FLOATS
    forms: Sequence[str] = ()
    values: Sequence[str] = VALUES
    only: Sequence[ProbeCase] = ()
    """Cases to run instead of the usual ones."""
    optional: bool = False
    """Whether torch lets a backend refuse the call, so that any exception means unsupported."""

    def cases(self, generated: Sequence[ProbeCase]) -> list[ProbeCase]:
        return [
            replace(
                case,
                values=case.values if case.values in self.values else "ordinary",
                form=case.form if case.form in self.forms else "plain",
            )
            for case in self.only or (*SWEEP, *generated)
        ]

    def task(self, case: ProbeCase, dtype: str, seed: int, shortcuts: Collection[Shortcut] = ()) -> Task:
        maker = OperandMaker(case, dtype, seed, shortcuts)
        with np.errstate(all="ignore"):
            task = self.make(maker)
        call, targets = replace(task.call, seed=seed), task.targets
        if case.form == "in place":
            call = replace(call, function=f"Tensor.{call.function.rpartition('.')[2]}_")
            targets = (call.args[0],)
        elif case.form == "out=":
            targets = tuple(maker.target(*shape, dtype=kind) for shape, kind in task.outputs)
            call = replace(call, kwargs={**call.kwargs, "out": targets if len(targets) > 1 else targets[0]})
        return replace(task, call=call, targets=targets)


def expecting(exact: NDArray[Any], dtype: str, call: Call, allowed: Array | float = 0.0) -> Task:
    """A task with one result, which may be off by `OWN_ERROR_LIMIT` × `allowed`."""
    return Task(call, lambda got: compare(got, exact, allowed, dtype), ((exact.shape, dtype),))


@np.errstate(all="ignore")
def compare(
    got: NDArray[Any], exact: NDArray[Any], allowed: Array | float, dtype: str
) -> ProbeFailure | None:
    wrong, gain = got != exact, None
    if dtype in FORMATS or dtype == "fp64":
        limit = np.broadcast_to(OWN_ERROR_LIMIT * np.nan_to_num(allowed, nan=0.0, posinf=0.0), wrong.shape)
        wrong &= ~((np.abs(got - exact) <= limit) | (np.isnan(got) & np.isnan(exact)))
        if dtype in FORMATS:  # A correct backend overflows where the exact value does not fit.
            wrong &= ~((np.abs(exact) + limit > FORMATS[dtype].largest) & (got == np.sign(exact) * np.inf))
        if wrong.any():
            gain = common_gain(got[wrong].astype(np.float64), exact[wrong], limit[wrong])
    if not wrong.any():
        return None
    text = describe_wrong_values(int(wrong.sum()), wrong.size, exact[wrong].item(0), got[wrong].item(0), gain)
    text += f" The first is at index {list(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))}."
    if not np.isfinite(got[wrong]).any():
        return ProbeFailure("not_finite", text, "non_finite")
    if dtype == "int64" and (got == exact.astype(np.float32).astype(np.int64)).all():
        return ProbeFailure("rounded_through_fp32", f"{text} It looks like rounding through fp32.")
    return ProbeFailure("wrong_values", text)


@np.errstate(all="ignore")
def failures(task: Task, answer: Answer) -> list[ProbeFailure]:
    """Returns every failure, so that a known bug in the result cannot hide a stray write."""
    if task.call.must_refuse:
        return [] if answer.refused else [task.judge(*answer.results)]  # type: ignore[list-item]
    got = tuple((result.shape, dtype) for result, dtype in zip(answer.results, answer.dtypes, strict=True))
    if got != task.outputs:
        return [ProbeFailure("wrong_shape_or_dtype", f"it returned {got}, expected {task.outputs}")]
    problems = [task.judge(*answer.results)]
    for operand, after in zip(task.call.operands(), answer.storages, strict=True):
        if after is not None:
            problems.append(_stray_write(task, operand, after, answer))
    return list(filter(None, problems))


def _stray_write(task: Task, operand: Operand, after: NDArray[Any], answer: Answer) -> ProbeFailure | None:
    expected = operand.storage.copy()
    for target, result in zip(task.targets, answer.results, strict=False):
        if target.storage is operand.storage:
            target.view(expected)[...] = result
    changed = ~((after == expected) | (np.isnan(after) & np.isnan(expected)))
    if not changed.any():
        return None
    elements = counted(int(changed.sum()), "element")
    if not operand.view(changed).any():
        return ProbeFailure("stray_write", f"{elements} in the memory around an operand changed")
    if operand in task.targets:
        return ProbeFailure("stray_write", f"the result is missing from {elements} of the output tensor")
    return ProbeFailure("stray_write", f"{elements} of an input changed")
