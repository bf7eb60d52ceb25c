"""The weights of products that wait in the queue. They are too large to copy, so they must not change."""

import functools
from collections import Counter
from collections.abc import Hashable, Iterable, MutableMapping

import cachetools
import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from harness.capture.fingerprints import Ledger
from harness.capture.host import storage_id, storage_of, switched_off, to_host
from harness.capture.queue.projection import Projection
from harness.capture.queue.stacking import CallKind
from harness.capture.whole_calls import autograd_node
from harness.ops import HostTensor, NotChecked

_MOST_KNOWN = 1 << 16
_PROJECTED_BYTES = 1 << 27

Projections = MutableMapping[Hashable, Projection]
"""By the values of their weights."""


class HeldWeight:
    def __init__(self, weight: Tensor, kind: CallKind, projections: Projections, ledger: Ledger) -> None:
        self.tensor, self._source = weight.detach(), f"x{kind.weight}"
        self.storage, self.bytes = storage_id(weight), storage_of(weight).nbytes()
        self._ledger, self._fingerprints = ledger, ledger.current(weight)
        self.key = key = (self._fingerprints, weight.shape, weight.stride(), weight.dtype, kind.call.op)
        if key not in projections:
            projections[key] = Projection(self.on_host(), kind.call.op)
        self.projection = projections[key]

    def on_host(self) -> HostTensor:
        if storage_of(self.tensor).nbytes() != self.bytes:
            raise NotChecked("weight_changed")
        return to_host(self.tensor, self._source)

    def unchanged(self) -> HostTensor:
        values = self.on_host()
        if self._ledger.current(self.tensor) != self._fingerprints:
            raise NotChecked("weight_changed")
        return values


class KnownWeights:
    """Unless it is a parameter, a weight is held from its second product on. A temporary seldom has one."""

    def __init__(self, ledger: Ledger, owns_weights: bool) -> None:
        self._ledger, self._owns_weights = ledger, owns_weights
        self._known: dict[int, StorageWeakRef] = {}
        """Each weak reference reserves its storage's id."""
        self._refused: set[int] = set()
        self._projections: Projections = cachetools.LRUCache(_PROJECTED_BYTES, lambda x: x.bytes)

    def meet(self, weight: Tensor) -> None:
        if len(self._known) > _MOST_KNOWN:
            self._known = {key: storage for key, storage in self._known.items() if not storage.expired()}
            self._refused &= self._known.keys()
        if (key := storage_id(weight)) not in self._known:
            self._known[key] = StorageWeakRef(storage_of(weight))

    def hold(self, weight: Tensor, kind: CallKind) -> HeldWeight:
        return HeldWeight(weight, kind, self._projections, self._ledger)

    def refuse(self, weight: HeldWeight) -> None:
        self._refused.add(weight.storage)

    def may_hold(self, weight: Tensor) -> bool:
        """Not if it is being trained, or if its memory is NumPy's, a file's or another process's.

        Those may be written to unseen, and reading a file that has been cut short kills the process.
        """
        if (key := storage_id(weight)) not in self._known and _is_parameter(weight):
            self.meet(weight)
        if key not in self._known or key in self._refused or not _use_count_of_one_tensor():
            return False
        if (weight.requires_grad and torch.is_grad_enabled()) or autograd_node() is not None:
            return False
        storage = storage_of(weight)
        is_torchs = not weight.is_cpu or (getattr(storage, "resizable", bool)() and not storage.is_shared())
        return is_torchs or self._owns_weights


def _is_parameter(weight: Tensor) -> bool:
    return isinstance(weight if weight._base is None else weight._base, torch.nn.Parameter)


def any_dropped(weights: Iterable[HeldWeight]) -> bool:
    """Whether the memory of one would be free if the queue did not hold it."""
    holders = Counter(weight.storage for weight in weights)
    return any(
        torch._C._storage_Use_Count(key) < _use_count_of_one_tensor() + ours for key, ours in holders.items()
    )


@functools.cache
def _use_count_of_one_tensor() -> int:
    """The use count of a storage that has one tensor. 0 if this torch does not tell."""
    with switched_off("TorchDispatch"):
        tensor = torch.empty(1, device="cpu")
    return getattr(torch._C, "_storage_Use_Count", lambda _: 0)(storage_id(tensor))
