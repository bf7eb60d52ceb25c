"""Copies an op's operands to the host, and runs the op on them again in fp64."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.node import map_aggregate

from harness.ops.aten.kinds import base_name, is_attention, kind_of, named_arguments
from harness.ops.verdicts import NotChecked

Transform = Callable[[Tensor], Tensor]

_LARGE = 1 << 20
_TILE = 1 << 18
"""A large matrix is converted to fp64 in tiles of this many elements, which fit in the cache."""


@contextlib.contextmanager
def switched_off(what: Literal["TorchDispatch", "Autocast"]) -> Iterator[None]:
    """In torch 2.0 these guards are not context managers. They apply until they are deleted."""
    guard = getattr(torch._C, f"_Disable{what}")()
    try:
        with guard if hasattr(guard, "__enter__") else contextlib.nullcontext():
            yield
    finally:
        del guard


def tensors_in(value: Any) -> list[Tensor]:
    """This runs several times for every op, and torch's pytree would make `watch` a third slower."""
    leaves: list[Any] = []
    map_aggregate(value, leaves.append)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def _mapped(change: Callable[[Any], Any], args: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
    return list(map_aggregate(args, change)), dict(map_aggregate(kwargs, change))


def to_host(tensor: Tensor, copy: bool = False) -> Tensor:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_complex():
        raise NotChecked("its tensors are sparse, nested, quantised or complex")
    if tensor.is_floating_point() and tensor.element_size() == 1:
        raise NotChecked("it uses 8-bit floats")
    host = tensor.detach().cpu()
    if type(host) is not Tensor:
        raise NotChecked(f"it uses the tensor subclass {type(tensor).__name__}")
    if not copy or tensor.device.type != "cpu":
        return host
    with switched_off("TorchDispatch"):  # The copy must not pass through the dispatch mode being checked.
        return host.clone()


def _on_cpu(argument: Any) -> Any:
    return torch.device("cpu") if isinstance(argument, torch.device) else argument


class OpReplay:
    """Its methods must be called with torch's Python dispatch switched off."""

    def __init__(self, func: Any, args: Any, kwargs: Any, operands: list[Tensor]) -> None:
        """`operands` are host copies of the call's tensors, with the values that they had before the call."""
        self.func, self.name, self.kind, self.operands = func, base_name(func), kind_of(func), operands
        self.first_result = 0
        """`exact` leaves out the results before this index, so that the one being checked comes first."""
        copies = iter(operands)
        self.args, self.kwargs = _mapped(lambda x: next(copies) if isinstance(x, Tensor) else x, args, kwargs)

    @property
    def named(self) -> dict[str, Any]:
        return named_arguments(self.func, self.args, self.kwargs)

    @property
    def read(self) -> list[Tensor]:
        """The float operands whose values matter."""
        outs = {parameter.name for parameter in self.func._schema.arguments if parameter.is_out}
        name, kwargs = self.name, [value for key, value in self.kwargs.items() if key not in outs]
        ignores_first = name in ("copy", "fill", "zero") or name.endswith("_like") or name.startswith("new_")
        args = self.args[1:] if ignores_first else self.args
        return [x for x in tensors_in([args, kwargs]) if x.is_floating_point()]

    def in_own_dtypes(self) -> Any:
        """Runs the op on the CPU, without converting to fp64."""
        arguments = (self.args, self.kwargs)
        args, kwargs = _mapped(lambda x: x.clone() if isinstance(x, Tensor) else _on_cpu(x), *arguments)
        return self.func(*args, **kwargs)

    def exact(
        self, change: Transform = lambda x: x, scalars: Callable[[float], float] = float, floats: bool = False
    ) -> list[Tensor]:
        """`change` is applied to each float tensor, in fp64. `floats` says that the result is a float."""
        mutable = self.func._schema.is_mutable
        lookup = self.name in ("embedding", "index_select", "index")

        def widen(x: Any) -> Any:
            if isinstance(x, torch.dtype) and x.is_floating_point:
                return torch.float64
            if not isinstance(x, Tensor):
                return scalars(x) if isinstance(x, float) else _on_cpu(x)
            if not x.is_floating_point() or (lookup and not mutable and x.numel() > _LARGE):
                return x.clone() if mutable else x
            return change(x.to(torch.float64, copy=mutable or self.name.endswith("batch_norm")))

        if self.name in ("mm", "addmm") and not mutable and not self.kwargs and self.args[-1].numel() > _TILE:
            *bias, x, w = self.args
            y = _tiled_matmul(widen(x), w, widen)
            return [y + widen(bias[0]) if bias else y]
        args, kwargs = _mapped(widen, self.args, self.kwargs)
        if floats and not any(x.is_floating_point() for x in self.operands):
            # Otherwise a factory op, or a float function of integers, would compute in fp32.
            if any(arg.name == "dtype" and arg.kwarg_only for arg in self.func._schema.arguments):
                kwargs["dtype"] = torch.float64
            elif self.kind == "pointwise" and self.operands:
                args, _ = _mapped(lambda x: x.double() if isinstance(x, Tensor) else x, args, {})
        kwargs.pop("pin_memory", None)
        result = self._call(args, kwargs)
        return [torch.tensor(result)] if isinstance(result, bool) else tensors_in(result)[self.first_result :]

    def _call(self, args: Any, kwargs: Any) -> Any:
        if is_attention(self.func):
            return _attention(named_arguments(self.func, args, kwargs), self.name)
        if self.name in ("cudnn_batch_norm", "miopen_batch_norm"):
            return torch.native_batch_norm(*args)
        if self.name == "nan_to_num":  # Its defaults are the dtype's own limits.
            given, largest = named_arguments(self.func, args, kwargs), torch.finfo(self.args[0].dtype).max
            posinf = largest if given["posinf"] is None else given["posinf"]
            neginf = -largest if given["neginf"] is None else given["neginf"]
            return torch.nan_to_num(args[0], given["nan"], posinf, neginf)
        if self.name in ("_softmax", "_log_softmax"):
            args[2] = False  # half_to_float
        return self.func(*args, **kwargs)


def _tiled_matmul(x: Tensor, w: Tensor, widen: Transform) -> Tensor:
    if w.stride(0) < w.stride(1):
        return torch.cat([x @ widen(tile) for tile in w.split(max(1, _TILE // w.shape[0]), 1)], 1)
    rows = max(1, _TILE // w.shape[1])
    y = x.new_zeros(len(x), w.shape[1])
    for part, tile in zip(x.split(rows, 1), w.split(rows), strict=True):
        y.addmm_(part, widen(tile))
    return y


def _attention(given: dict[str, Any], name: str) -> Tensor:
    """Each backend has its own attention ops, which the CPU cannot run."""
    query, key, value = given["query"], given["key"], given["value"]
    if given.get("dropout_p"):
        raise NotChecked("it uses dropout")
    if query.dim() > 2 and (groups := query.shape[-3] // key.shape[-3]) > 1:
        key, value = key.repeat_interleave(groups, -3), value.repeat_interleave(groups, -3)
    scale = given.get("scale")
    scores = query @ key.transpose(-1, -2) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if (mask := given.get("attn_mask", given.get("attn_bias"))) is not None:
        scores = scores + mask if mask.is_floating_point() else scores.masked_fill(~mask, -torch.inf)
    if given.get("is_causal"):
        if name == "_scaled_dot_product_flash_attention" and query.shape[-2] != key.shape[-2]:
            raise NotChecked("its causal mask is not square, and backends align such a mask differently")
        scores = scores.masked_fill(~torch.ones(scores.shape[-2:], dtype=torch.bool).tril(), -torch.inf)
    # A fully masked row gives zeros.
    return F.softmax(scores, -1).masked_fill((scores == -torch.inf).all(-1, keepdim=True), 0) @ value
