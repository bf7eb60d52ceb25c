"""Calls of MLX ops, and what the check says about them, as plain data that can be pickled."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from harness.core import Reason
from harness.ops import Arguments, HostTensor, OpVerdict, Values
from harness.ops.references import Reference

FUSED = "mx.compile"
"""Used as the op's name for a whole compiled function."""


@dataclass(frozen=True, eq=False)
class MlxTensor(HostTensor):
    """Its `source` is the name of a variable."""

    strides: tuple[int, ...] = ()
    """In elements. They select the kernel, and pickling `raw` loses them."""

    def __repr__(self) -> str:
        return f"{self.source}: {self.dtype}{list(self.shape)}"


@dataclass(frozen=True)
class Named:
    """An argument such as a dtype, as the Python source that names it."""

    source: str


@dataclass(frozen=True)
class MlxCall:
    op: str
    """The function, such as `mx.fast.rope`. An operator or a method has the name of the same function."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[MlxTensor, ...]
    is_method: bool = False


class Part(NamedTuple):
    """A call for the judge, which computes an op's result or a part of it."""

    reference: Reference
    args: Arguments
    view: Callable[[Values], Values] = lambda result: result
    """Selects the part from the result, in the layout that the reference returns."""
    result: int = 0


@dataclass(frozen=True)
class WrongOp:
    verdict: OpVerdict
    module: str
    """The path of the innermost module that was running. It is empty outside all of them."""
    position: int
    """The token with the worst value, or the call's first token if the result's shape does not tell."""
    calls: tuple[MlxCall, ...]
    """The call, or all the steps of a compiled function."""
    result: str = ""
    """The variable that holds the wrong result."""
    element: int | None = None
    """The flat index of its worst value."""
    returned: tuple[str, ...] = ()
    """The variables that a compiled function returns."""


@dataclass(frozen=True)
class MlxVerdict:
    wrong: WrongOp | None = None
    checked: int = 0
    not_checked: dict[str, Reason] = field(default_factory=dict)
    """By op. MLX may still be the cause of a wrong result if there are any."""
    imprecise: WrongOp | None = None
    """The first op that lost precision in a way that MLX intends, as in a softmax that sums in 16 bits."""


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """Applies `change` to each leaf of nested arguments."""
    if type(value) in (list, tuple):
        return type(value)(mapped(change, item) for item in value)
    if type(value) is dict:
        return {name: mapped(change, item) for name, item in value.items()}
    if type(value) is slice:
        return slice(*mapped(change, (value.start, value.stop, value.step)))
    return change(value)


def tensors_in(value: Any, kind: type[Any] = HostTensor) -> Iterator[Any]:
    leaves: list[Any] = []
    mapped(leaves.append, value)
    return (leaf for leaf in leaves if isinstance(leaf, kind))
