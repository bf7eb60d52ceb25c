"""A tensor on the simulated device. Its values lie in a CPU tensor that only this file touches."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from harness.backends.base import SIM_DEVICE
from harness.backends.simulated.clock import CLOCK

aten = torch.ops.aten

_COPIES = (aten.copy_, aten._to_copy)
_TAKE_HOST_INDICES = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_READ_FEW_ROWS = (aten.embedding, aten.index_select, aten.index)
_NO_FP64 = f"Cannot convert a tensor to float64, as the {SIM_DEVICE} device doesn't support float64."


class SimTensor(Tensor):
    host: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, host: Tensor) -> "SimTensor":
        if host.dtype in (torch.float64, torch.complex128):
            raise TypeError(_NO_FP64)
        self: SimTensor = Tensor._make_wrapper_subclass(  # type: ignore[assignment]
            cls,
            host.shape,
            host.stride(),
            host.storage_offset(),
            dtype=host.dtype,
            device=torch.device(SIM_DEVICE, 0),
        )
        self.host = host
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{repr(self.cpu())[:-1]}, device='{self.device}')"

    def tolist(self) -> Any:
        return self.cpu().tolist()

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        """With this pair, `Module.to` swaps parameters whole, where it would else replace only their data."""
        return ["host"], None

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], *_: Any) -> "SimTensor":
        return SimTensor(parts["host"])

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return run(func, *args, **(kwargs or {}))


def run(func: Any, *args: Any, **kwargs: Any) -> Any:
    """Computes at once on the host, and charges the device's clock."""
    op = func.overloadpacket
    target = kwargs.get("device")
    if target is not None:
        kwargs["device"] = torch.device("cpu") if target.type == SIM_DEVICE else target

    operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    plain, plain_keywords = tree_map_only(SimTensor, lambda tensor: tensor.host, (args, kwargs))
    visitors = [each for each in operands if not isinstance(each, SimTensor)]
    if (
        any(each.dim() for each in visitors)
        and op not in _COPIES
        and not (op in _TAKE_HOST_INDICES and isinstance(args[0], SimTensor))
    ):
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but found {SIM_DEVICE}:0 and cpu."
        )
    result = func(*plain, **plain_keywords)
    leaves = (target is not None and target.type != SIM_DEVICE) or (
        op is aten.copy_ and not isinstance(args[0], SimTensor)
    )
    if leaves or not isinstance(result, (Tensor, list, tuple, type(None))):
        CLOCK.wait()
        return result
    if not func.is_view:
        CLOCK.charge(sum(each.numel() * each.element_size() for each in operands[op in _READ_FEW_ROWS :]))
    mutable = operands if func._schema.is_mutable else []
    return tree_map_only(Tensor, lambda tensor: _wrap(tensor, mutable), result)


def _wrap(result: Tensor, mutable: list[Tensor]) -> Tensor:
    for operand in mutable:
        if isinstance(operand, SimTensor) and operand.host is result:
            if (operand.shape, operand.stride()) != (result.shape, result.stride()):
                operand.data = SimTensor(result)
            return operand
    return SimTensor(result)
