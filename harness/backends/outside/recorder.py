"""Sees the products and norms of an unmodified torch RWKV in the dispatcher, by their weights."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from harness.numerics import Arithmetic, layer_of
from harness.workloads import Outline

_NORMS = {"native_layer_norm": 2, "native_group_norm": 1}
"""Where the weight stands among each op's arguments. The input is the first."""

_Address = tuple[int, int]


def _place(tensor: Tensor) -> _Address:
    return tensor.untyped_storage()._cdata, int(tensor.storage_offset())


class SiteRecorder(TorchDispatchMode):
    def __init__(
        self, weights: Mapping[str, Tensor], outline: Mapping[str, Outline], arithmetic: Arithmetic
    ) -> None:
        """`weights` go by their checkpoint names."""
        super().__init__()
        self._outline, self._rescale_every = outline, arithmetic.rescale_every
        sites = {name.removesuffix(".weight"): tensor for name, tensor in weights.items()}
        self._weights = {
            _place(tensor): site for site, tensor in sites.items() if site in outline and outline[site].reads
        }
        self._derived: dict[_Address, tuple[str, Any]] = {}
        self.sites: dict[str, Tensor] = {}

    def _site_of(self, value: Any) -> str | None:
        if not isinstance(value, Tensor) or not value.numel():
            return None
        place = _place(value)
        return self._weights.get(place) or self._derived.get(place, (None,))[0]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if name in _NORMS:
            self._record(self._site_of(args[_NORMS[name]]), args[0], result[0])
        elif name == "mm":
            self._record(self._site_of(args[1]), args[0], result)
        elif args and isinstance(result, Tensor) and result.dim() == 2 and (site := self._site_of(args[0])):
            # A matrix on its way to the device, or being restored from i8. A weak reference lets its memory
            # go, and still keeps any other tensor from taking its place.
            self._derived[_place(result)] = (site, StorageWeakRef(result.untyped_storage()))
        return result

    def _record(self, site: str | None, x: Tensor, y: Tensor) -> None:
        if site is None or (source := self._outline[site].reads) is None:
            return
        # Copies, since engines write into their activations.
        self.sites[site] = y.clone()
        halved = self._rescale_every and source.endswith("ffn.residual")
        if halved and ((layer_of(source) or 0) + 1) % self._rescale_every == 0:
            x = x.cpu().float() * 2
        # This replaces what that step itself gave, which may have been cast since.
        self.sites[source] = x.clone()
