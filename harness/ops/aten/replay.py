"""One op's operands on the host, and that op run on them again in fp64."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map

from harness.ops.aten.kinds import base_name, is_attention, kind_of, named_arguments
from harness.ops.verdicts import NotChecked

Transform = Callable[[Tensor], Tensor]

_LARGE = 1 << 20
_TILE = 1 << 18
"""Elements. A large matrix is widened a cache's worth at a time."""
_CPU = torch.device("cpu")


@contextlib.contextmanager
def switched_off(what: Literal["TorchDispatch", "Autocast"]) -> Iterator[None]:
    """In torch 2.0 these guards are no context managers, and hold for as long as they live."""
    guard = getattr(torch._C, f"_Disable{what}")()
    try:
        with guard if hasattr(guard, "__enter__") else contextlib.nullcontext():
            yield
    finally:
        del guard


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_flatten(value)[0] if isinstance(leaf, Tensor)]


def to_host(tensor: Tensor, copy: bool = False) -> Tensor:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_complex():
        raise NotChecked("its tensors are sparse, nested, quantised or complex")
    if tensor.is_floating_point() and tensor.element_size() == 1:
        raise NotChecked("its floats have 8 bits")
    host = tensor.detach().cpu()
    if type(host) is not Tensor:
        raise NotChecked(f"it takes a {type(tensor).__name__}")
    if not copy or tensor.device.type != "cpu":
        return host
    with switched_off("TorchDispatch"):  # The copy must not pass through what is being judged.
        return host.clone()


def widened(value: Any) -> Any:
    """For an argument that is not a tensor."""
    if isinstance(value, torch.dtype) and value.is_floating_point:
        return torch.float64
    return _CPU if isinstance(value, torch.device) else value


class OpReplay:
    """Its methods must be called with torch's Python dispatch switched off."""

    def __init__(self, func: Any, args: Any, kwargs: Any, operands: list[Tensor]) -> None:
        """`operands` are the host's copies of the call's tensors, from before it."""
        self.func, self.name, self.operands = func, base_name(func), operands
        self.skipped = 0
        """How many of the op's results `exact` leaves out, so that the one being judged comes first."""
        copies = iter(operands)
        self.args, self.kwargs = tree_map(
            lambda x: next(copies) if isinstance(x, Tensor) else x, [list(args), dict(kwargs)]
        )

    @property
    def named(self) -> dict[str, Any]:
        return named_arguments(self.func, self.args, self.kwargs)

    @property
    def read(self) -> list[Tensor]:
        """The float operands whose values matter."""
        outs = {each.name for each in self.func._schema.arguments if each.is_out}
        only_written = (
            self.name in ("copy", "fill", "zero")
            or self.name.endswith("_like")
            or self.name.startswith("new_")
        )
        read = tensors_in(
            [self.args[only_written:], [value for key, value in self.kwargs.items() if key not in outs]]
        )
        return [each for each in read if each.is_floating_point()]

    def as_it_was(self) -> Any:
        """On the CPU, in the call's own dtypes."""

        def copy(x: Any) -> Any:
            return x.clone() if isinstance(x, Tensor) else _CPU if isinstance(x, torch.device) else x

        return self.func(*tree_map(copy, self.args), **tree_map(copy, self.kwargs))

    def exact(
        self, change: Transform = lambda x: x, scalars: Callable[[float], float] = float, floats: bool = False
    ) -> list[Tensor]:
        """`change` is applied to each widened float tensor. `floats` says that the result is one."""
        mutable = self.func._schema.is_mutable
        lookup = self.name in ("embedding", "index_select", "index")

        def widen(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return scalars(x) if isinstance(x, float) else widened(x)
            if not x.is_floating_point() or (lookup and not mutable and x.numel() > _LARGE):
                return x.clone() if mutable else x
            return change(x.to(torch.float64, copy=mutable or self.name.endswith("batch_norm")))

        if self.name in ("mm", "addmm") and not mutable and not self.kwargs and self.args[-1].numel() > _TILE:
            *bias, x, w = self.args
            y = _tiled_product(widen(x), w, widen)
            return [y + widen(bias[0]) if bias else y]
        args, kwargs = tree_map(widen, [self.args, self.kwargs])
        if floats and not any(each.is_floating_point() for each in self.operands):
            # Otherwise a factory, or a function of integers, would work in fp32.
            if any(each.name == "dtype" and each.kwarg_only for each in self.func._schema.arguments):
                kwargs["dtype"] = torch.float64
            elif kind_of(self.func) == "pointwise" and self.operands:
                args = tree_map(lambda x: x.double() if isinstance(x, Tensor) else x, args)
        kwargs.pop("pin_memory", None)
        result = self._call(args, kwargs)
        return [torch.tensor(result)] if isinstance(result, bool) else tensors_in(result)[self.skipped :]

    def _call(self, args: Any, kwargs: Any) -> Any:
        if is_attention(self.func):
            return _attention(named_arguments(self.func, args, kwargs), self.name)
        if self.name in ("cudnn_batch_norm", "miopen_batch_norm"):
            return torch.native_batch_norm(*args)
        if self.name == "nan_to_num":  # Its defaults are the dtype's own limits.
            given, largest = named_arguments(self.func, args, kwargs), torch.finfo(self.args[0].dtype).max
            limits = [
                limit if given[key] is None else given[key]
                for key, limit in (("posinf", largest), ("neginf", -largest))
            ]
            return torch.nan_to_num(args[0], given["nan"], *limits)
        if self.name in ("_softmax", "_log_softmax"):
            args[2] = False  # half_to_float
        return self.func(*args, **kwargs)


def _tiled_product(x: Tensor, w: Tensor, widen: Transform) -> Tensor:
    if w.stride(0) < w.stride(1):
        return torch.cat([x @ widen(tile) for tile in w.split(max(1, _TILE // w.shape[0]), 1)], 1)
    rows = max(1, _TILE // w.shape[1])
    y = x.new_zeros(len(x), w.shape[1])
    for part, tile in zip(x.split(rows, 1), w.split(rows), strict=True):
        y.addmm_(part, widen(tile))
    return y


def _attention(given: dict[str, Any], name: str) -> Tensor:
    """Each backend has attention ops of its own, which the CPU lacks."""
    query, key, value = given["query"], given["key"], given["value"]
    if given.get("dropout_p"):
        raise NotChecked("it has dropout")
    if query.dim() > 2 and (groups := query.shape[-3] // key.shape[-3]) > 1:
        key, value = key.repeat_interleave(groups, -3), value.repeat_interleave(groups, -3)
    scale = given.get("scale")
    scores = query @ key.transpose(-1, -2) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if (mask := given.get("attn_mask", given.get("attn_bias"))) is not None:
        scores = scores + mask if mask.is_floating_point() else scores.masked_fill(~mask, -torch.inf)
    if given.get("is_causal"):
        if name == "_scaled_dot_product_flash_attention" and query.shape[-2] != key.shape[-2]:
            raise NotChecked("backends align a causal mask that is not square differently")
        scores = scores.masked_fill(~torch.ones(scores.shape[-2:], dtype=torch.bool).tril(), -torch.inf)
    # A row that may attend to nothing gives zeros.
    return F.softmax(scores, -1).masked_fill((scores == -torch.inf).all(-1, keepdim=True), 0) @ value
