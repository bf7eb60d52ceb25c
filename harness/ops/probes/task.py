"""A probe, the task that it makes of a case, and the verdict on the answer."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.core import FORMATS, Code, Kind
from harness.numerics import OWN_ERROR_LIMIT, Shortcut
from harness.ops.probes.calls import Answer, Call, Operand
from harness.ops.probes.cases import SWEEP, VALUES, ProbeCase
from harness.ops.probes.operands import OperandMaker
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
    """For a fault of chance: how often it struck, and how often it could have."""


Judge = Callable[..., ProbeFailure | None]
"""Takes the call's results."""


@dataclass(frozen=True)
class Task:
    call: Call
    judge: Judge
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
    """Cases to run in place of the usual ones."""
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
        call = replace(task.call, seed=seed)
        if case.form == "in place":
            call = replace(call, function=f"Tensor.{call.function.rpartition('.')[2]}_")
            return replace(task, call=call, targets=(call.args[0],))
        if case.form == "out=":
            targets = tuple(maker.target(*shape, dtype=kind) for shape, kind in task.outputs)
            call = replace(call, kwargs={**call.kwargs, "out": targets if len(targets) > 1 else targets[0]})
            return replace(task, call=call, targets=targets)
        return replace(task, call=call)


def giving(exact: NDArray[Any], dtype: str, call: Call, allowed: Array | float = 0.0) -> Task:
    """A task with one result, which may be off by `OWN_ERROR_LIMIT` × `allowed`."""
    return Task(call, lambda got: compare(got, exact, allowed, dtype), ((exact.shape, dtype),))


def compare(
    got: NDArray[Any], exact: NDArray[Any], allowed: Array | float, dtype: str
) -> ProbeFailure | None:
    right = got == exact
    if dtype in FORMATS or dtype == "fp64":
        limit = OWN_ERROR_LIMIT * np.nan_to_num(allowed, nan=0.0, posinf=0.0)
        right |= (np.abs(got - exact) <= limit) | (np.isnan(got) & np.isnan(exact))
        if dtype in FORMATS:
            right |= (np.abs(exact) + limit > FORMATS[dtype].largest) & (got == np.sign(exact) * np.inf)
    if right.all():
        return None
    wrong = ~right
    first = tuple(int(each) for each in np.unravel_index(wrong.argmax(), wrong.shape))
    text = f"{int(wrong.sum()):,} of {wrong.size:,} elements are wrong; {list(first)} is "
    text += (
        f"{got[first].item():.9g} and should be {exact[first].item():.9g}"
        if got.dtype.kind == "f"
        else f"{got[first]} and should be {exact[first]}"
    )
    if (~np.isfinite(got[wrong])).all():
        return ProbeFailure("not_finite", text, "non_finite")
    if dtype == "int64" and (got == exact.astype(np.float32).astype(np.int64)).all():
        return ProbeFailure("rounded_through_fp32", f"{text}, as if rounded through fp32")
    return ProbeFailure("wrong_values", text)


@np.errstate(all="ignore")
def failures(task: Task, answer: Answer) -> list[ProbeFailure]:
    """All that is wrong, so that a known bug in the result cannot cover a stray write."""
    if task.call.must_refuse:
        return [] if answer.refused else [task.judge(*answer.results)]  # type: ignore[list-item]
    got = tuple((each.shape, dtype) for each, dtype in zip(answer.results, answer.dtypes, strict=True))
    if got != task.outputs:
        return [ProbeFailure("wrong_shape_or_dtype", f"it gave {got} in place of {task.outputs}")]
    found = [task.judge(*answer.results)]
    for operand, after in zip(task.call.operands(), answer.storages, strict=True):
        if after is not None:
            found.append(_stray_write(task, operand, after, answer))
    return [failure for failure in found if failure]


def _stray_write(task: Task, operand: Operand, after: NDArray[Any], answer: Answer) -> ProbeFailure | None:
    expected = operand.storage.copy()
    for target, result in zip(task.targets, answer.results, strict=False):
        if target.storage is operand.storage:
            target.view(expected)[...] = result
    changed = ~((after == expected) | (np.isnan(after) & np.isnan(expected)))
    if not changed.any():
        return None
    if not operand.view(changed).any():
        where = "in the memory around an operand changed"
    else:
        where = "of the target do not hold the result" if operand in task.targets else "of an input changed"
    return ProbeFailure("stray_write", f"{int(changed.sum()):,} elements {where}")
