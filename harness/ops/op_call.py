"""A failing case as plain data: inputs with their memory layout, and the ATen ops to run on them."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

GETITEM = "getitem"
_SHORT_NAMES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "float64": "fp64"}


@dataclass(frozen=True)
class Verbatim:
    """An argument that is written as it stands: a variable, a dtype, or `device`."""

    text: str

    def __repr__(self) -> str:
        return self.text


@dataclass(frozen=True, eq=False)
class Storage:
    """A flat storage. Inputs that hold the same one are aliases."""

    dtype: str
    """As in `torch.float16`."""
    size: int
    on_host: bool = False
    values: NDArray[Any] | None = None
    recipe: str | None = None
    """In place of `values`: source for them, in terms of `np`, `rng` and `{n}`."""

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype


@dataclass(frozen=True)
class Input:
    memory: Storage
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @staticmethod
    def end_of(shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> int:
        if 0 in shape:
            return offset
        return offset + 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))

    def view(self) -> NDArray[Any]:
        flat = self.memory.values
        assert flat is not None
        steps = [stride * flat.itemsize for stride in self.strides]
        return np.lib.stride_tricks.as_strided(flat[self.offset :], self.shape, steps)


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(int(np.prod(shape[axis + 1 :], dtype=np.int64)) for axis in range(len(shape)))


@dataclass(frozen=True)
class Node:
    name: str
    op: str
    """As in `aten.mm.default`."""
    args: list[Any]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class OpCall:
    device: str
    inputs: tuple[Input, ...]
    """Named x0, x1, …"""
    nodes: tuple[Node, ...]
    returned: tuple[str, ...] | None = None
    """Given for a graph, which is to be compiled. Otherwise there is one node, run eagerly."""
    earlier: Literal["first", "all"] | None = None
    """An earlier call that the fault needs: with another first operand, or with all of them other."""
    repeats: int = 1

    @property
    def op(self) -> str:
        return self.nodes[0].op.rpartition(".")[0]

    @property
    def draws(self) -> bool:
        return any(
            word in self.op
            for word in ("multinomial", "rand", "uniform", ".normal", "exponential", "bernoulli")
        )

    @property
    def memories(self) -> list[Storage]:
        return list(dict.fromkeys(each.memory for each in self.inputs))

    @property
    def dtype(self) -> str:
        names = [
            each.dtype.removeprefix("torch.")
            for each in sorted(self.memories, key=lambda each: not each.is_float)
        ]
        return _SHORT_NAMES.get(names[0], names[0]) if names else "fp32"
