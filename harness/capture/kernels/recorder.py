"""Makes a traced graph from the ops that a function really runs, so it may branch on values."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from harness.capture.host import storage_id, storage_of, switched_off, tensors_in, to_cpu
from harness.capture.interpreter import TracedGraph
from harness.capture.kinds import decomposed, info_of, is_decomposed
from harness.capture.replay import is_pure
from harness.capture.saving import make_node
from harness.ops import NotChecked
from harness.saved_calls import GETITEM, Node, Verbatim

_LEAVE_TORCH = ("numpy", "tolist", "__array__", "data_ptr", "__dlpack__")


class Recorder:
    """A tensor is known by the memory that it views, since autograd makes new tensors of saved ones."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.nodes: list[Node] = []
        self.constants: list[Tensor] = []
        self.numbers: dict[float, str] = {}
        """The floats that the function has read with `item`, each with the name of its tensor."""
        self.is_complete = True
        """False once something has run that the nodes do not show."""
        self.written: set[int] = set()
        """The storages that in-place ops have returned."""
        self._inputs, self._writes = len(inputs), False
        self._names: dict[Any, str] = {}
        self._examples: dict[str, Any] = {}
        self._storages: list[StorageWeakRef] = []
        """They keep their storages' ids from being used again."""
        for number, x in enumerate(inputs):
            self.is_complete &= _place(x) not in self._names
            self._name(x, f"x{number}")

    def knows(self, x: Tensor) -> bool:
        return _place(x) in self._names

    def forget(self, tensors: Sequence[Tensor]) -> None:
        for x in tensors:
            self._names.pop(_place(x), None)

    def name_of(self, x: Tensor) -> str:
        """A tensor that no recorded op has made is a constant."""
        if not self.knows(x):
            self._name(x, f"x{self._inputs + len(self.constants)}")
            self.constants.append(to_cpu(x, copy=True))
        return self._names[_place(x)]

    def _name(self, x: Tensor, name: str) -> None:
        if x.layout != torch.strided or (x.is_floating_point() and x.element_size() == 1):
            raise NotChecked("tensor_type")
        self._names[_place(x)], self._examples[name] = name, _without_values(x)
        self._storages.append(StorageWeakRef(storage_of(x)))

    def node_for(self, func: Any, args: Any, kwargs: Any) -> Node:
        """Call it before the op runs, and `add` after."""
        if func is torch.ops.aten.view.dtype:  # The bits of an fp64 value are others.
            raise NotChecked("tensor_type")

        def refer(x: Any) -> Any:
            return Verbatim(self.name_of(x)) if isinstance(x, Tensor) else x

        return make_node(f"t{len(self.nodes)}", str(func), args, kwargs, refer)

    def add(self, node: Node, func: Any, result: Any) -> None:
        info = info_of(func)
        if isinstance(result, float):
            self.numbers[result] = node.args[0].text
        elif info.name != "detach" and (info.written or tensors_in(result)):
            self._writes |= func._schema.is_mutable
            self.written.update(map(storage_id, tensors_in(result) if info.written else ()))
            self._add(node, result)

    def _add(self, node: Node, result: Any) -> None:
        self.nodes.append(node)
        if isinstance(result, Tensor):
            self._name(result, node.name)
            return
        self._examples[node.name] = tree_map(
            lambda y: _without_values(y) if isinstance(y, Tensor) else y, result
        )
        for number, item in enumerate(result or ()):
            if tensors_in(item):
                self._add(Node(f"t{len(self.nodes)}", GETITEM, [Verbatim(node.name), number], {}), item)

    def traced(self, returned: Sequence[str]) -> TracedGraph:
        return TracedGraph(
            tuple(self.nodes), tuple(returned), list(self.constants), self._examples, self._writes
        )


def _place(x: Tensor) -> Any:
    return storage_id(x), x.storage_offset(), x.shape, x.stride(), x.dtype, x.is_conj(), x.is_neg()


def _without_values(x: Tensor) -> Tensor:
    with switched_off("TorchDispatch"):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


class NotPlainTorch(Exception):
    """A reference did something that cannot be run again in fp64."""


class _OnTheCpu(TorchDispatchMode):
    """Runs the ops on the CPU, and on copies of any tensors that are the program's own."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self._copies: dict[Any, tuple[Tensor, Tensor]] = {}

    def _own(self, x: Any) -> Any:
        if isinstance(x, Tensor) and not self._recorder.knows(x):
            if _place(x) not in self._copies:
                self._copies[_place(x)] = x, to_cpu(x, copy=True)
            return self._copies[_place(x)][1]
        return torch.device("cpu") if isinstance(x, torch.device) else x

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_decomposed(func, "cpu"):
            with self:
                return decomposed(func, *args, **(kwargs or {}))
        if info_of(func).namespace in ("prim", "profiler"):
            return func(*args, **(kwargs or {}))
        if not is_pure(func):
            raise NotPlainTorch(f"it calls the custom op {func}")
        if info_of(func).random:
            raise NotChecked("hidden_randomness")
        args, kwargs = tree_map(self._own, (args, kwargs or {}))
        node = self._recorder.node_for(func, args, kwargs)
        self._recorder.add(node, func, result := func(*args, **kwargs))
        return result


class _InTorch(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(func, "__name__", "")) in _LEAVE_TORCH and args[0].is_floating_point():
            raise NotPlainTorch(f"it computes outside torch, through Tensor.{name}")
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def recording(inputs: Sequence[Tensor]) -> Iterator[Recorder]:
    with _OnTheCpu(recorder := Recorder(inputs)), _InTorch():
        yield recorder


def trace_gradients(
    forward: Callable[[list[Tensor]], Sequence[Tensor]],
    inputs: Sequence[Tensor],
    differentiated: Sequence[int],
    given: dict[int, Tensor],
) -> TracedGraph:
    """The graph takes `inputs`, and then the `given` gradients of some of `forward`'s results."""
    with torch.inference_mode(False), torch.enable_grad():
        copies = [x.clone().requires_grad_(number in differentiated) for number, x in enumerate(inputs)]
        leaves, grads = [copies[number] for number in differentiated], [x.clone() for x in given.values()]
        # With copies of what it saves, autograd lets `forward` write to any tensor.
        with recording(copies + grads) as recorder:
            with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x):
                results = forward([x.clone() for x in copies])
            pairs = [
                (results[n], grad) for n, grad in zip(given, grads, strict=True) if results[n].requires_grad
            ]
            found: Sequence[Tensor | None] = [None] * len(leaves)
            if pairs:
                outputs, incoming = zip(*((y, grad.to(y.dtype)) for y, grad in pairs), strict=True)
                found = torch.autograd.grad(outputs, leaves, incoming, allow_unused=True)
            found = [torch.zeros_like(x) if y is None else y for x, y in zip(leaves, found, strict=True)]
    return recorder.traced([recorder.name_of(y) for y in found if y is not None])
