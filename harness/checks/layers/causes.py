"""Groups the wrong sites of a run by cause, so that one faulty op reads as one finding.

The layer check sees steps, not ops, so it groups the steps that one wrong op could explain.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from harness.checks.layers.replay import SiteError
from reference import Op, ops, v4, v5, v7

_OPS_IN_STEP: dict[Op, tuple[str, ...]] = {
    ops.copy: ("copy",),
    ops.add: ("add",),
    ops.multiply: ("mul",),
    ops.lerp: ("mul", "add"),
    ops.linear: ("matmul", "sum"),
    ops.norm: ("norm", "sum"),
    ops.normalize: ("norm", "sum", "div"),
    ops.sigmoid: ("sigmoid", "exp"),
    ops.silu: ("silu", "sigmoid", "exp"),
    ops.tanh: ("tanh",),
    ops.exp: ("exp",),
    ops.squared_relu: ("relu", "mul"),
    v4.update: ("exp", "mul", "add", "max"),
    v4.read: ("exp", "mul", "add", "max", "div"),
    v5.decay: ("exp",),
    v5.update: ("mul", "add"),
    v5.read: ("matmul", "sum", "mul", "add"),
    v7.decay: ("exp", "sigmoid", "mul"),
    v7.replacement_key: ("mul", "add"),
    v7.bonus_weight: ("sum", "mul"),
    v7.add_bonus: ("mul", "add"),
    v7.update: ("matmul", "mul", "add"),
    v7.read: ("matmul", "sum"),
}
"""The ops that a backend computes each kind of step with, the most typical first."""


@dataclass(frozen=True)
class CauseGroup:
    first: SiteError
    other_sites: tuple[str, ...]
    shared_op: str | None
    """An op that all of its steps use, if that is what they have in common."""


def group_by_cause(errors: Sequence[SiteError], checked: Mapping[str, Op]) -> Iterator[CauseGroup]:
    """Each group starts with the first error that is in no earlier group. `checked` has every site's step."""
    wrong = Counter(op for op, _ in {(error.op, error.site) for error in errors})
    # If most steps of one kind are correct, their ops do not explain an error in another kind of step.
    mostly_wrong = {op for op, count in Counter(checked.values()).items() if 2 * wrong[op] >= count}
    while errors:
        first, *rest = errors
        if first.op and first.detail.cause in ("mismatch", "non_finite"):
            steps = mostly_wrong if first.op in mostly_wrong else {first.op}
            groups = [
                (op, [error for error in rest if _shares_cause(error, first, op, steps)])
                for op in _OPS_IN_STEP[first.op]
            ]
            shared_op, others = max(groups, key=lambda group: len(group[1]))
        else:
            shared_op, others = None, [error for error in rest if _cause(error) == _cause(first)]
        sites = dict.fromkeys(error.site for error in others if error.site != first.site)
        yield CauseGroup(first, tuple(sites), None if first.detail.after_unrecorded else shared_op)
        grouped = set(map(id, others))
        errors = [error for error in rest if id(error) not in grouped]


def _shares_cause(error: SiteError, first: SiteError, op: str, steps: set[Op]) -> bool:
    """A wrong op can, at some sites or tokens, make an error that happens to look like cheaper arithmetic."""
    if not error.op or error.detail.allowed or error.detail.cause in ("overflow", "checkpoint_dtype"):
        return False
    if (error.detail.cause == "non_finite") != (first.detail.cause == "non_finite"):
        return False  # NaN always gets a finding of its own.
    # An error that follows steps which were not recorded may come from any op in them.
    return error.detail.after_unrecorded or (error.op in steps and op in _OPS_IN_STEP[error.op])


def _cause(error: SiteError) -> object:
    return error.detail.cause, error.detail.allowed, error.bad_write and error.bad_write.how
