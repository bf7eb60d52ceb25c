"""A tensor on the simulated device. Its values are in a CPU tensor that only this package uses."""

import time
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from harness.backends.base import SIM_DEVICE

aten = torch.ops.aten

_COPIES = (aten.copy_, aten._to_copy)
_TAKE_HOST_INDICES = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_READ_FEW_ROWS = (aten.embedding, aten.index_select, aten.index)
_MIXED_DEVICES = f"Expected all tensors to be on the same device, but found {SIM_DEVICE}:0 and cpu."
_NO_FP64 = f"Cannot convert a tensor to float64, as the {SIM_DEVICE} device doesn't support float64."


class _Clock:
    """Adds up the time that the device's work would take. That time passes only when the host waits."""

    # Slow enough that the device's time outweighs the host's, as on a real accelerator with a real model.
    SECONDS_PER_OP, BYTES_PER_SECOND = 2e-5, 2e9
    _pending_seconds = 0.0

    def add_op(self, size: int) -> None:
        self._pending_seconds += self.SECONDS_PER_OP + size / self.BYTES_PER_SECOND

    def wait(self) -> None:
        seconds, self._pending_seconds = self._pending_seconds, 0.0
        if seconds:
            time.sleep(seconds)


CLOCK = _Clock()


class SimTensor(Tensor):
    host: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, host: Tensor) -> "SimTensor":
        if host.dtype in (torch.float64, torch.complex128):
            raise TypeError(_NO_FP64)
        device = torch.device(SIM_DEVICE, 0)
        self: SimTensor = Tensor._make_wrapper_subclass(  # type: ignore[assignment]
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=device
        )
        self.host = host
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{repr(self.cpu())[:-1]}, device='{self.device}')"

    def tolist(self) -> Any:
        return self.cpu().tolist()

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        """This method and the next make `Module.to` replace whole parameters, not only their `.data`."""
        return ["host"], None

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], *_: Any) -> "SimTensor":
        return SimTensor(parts["host"])

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return run(func, *args, **(kwargs or {}))


def run(func: Any, *args: Any, **kwargs: Any) -> Any:
    """Computes at once on the host, and adds the op's time to the clock."""
    op = func.overloadpacket
    target = kwargs.get("device")
    if target is not None:
        kwargs["device"] = torch.device("cpu") if target.type == SIM_DEVICE else target

    operands: list[Tensor] = []

    def unwrap(value: Any) -> Any:
        if isinstance(value, Tensor):
            operands.append(value)
        return value.host if isinstance(value, SimTensor) else value

    # This time counts as the device's. With torch's slower pytree, skipped work would not look fast.
    plain, plain_keywords = map_aggregate((args, kwargs), unwrap)
    accepts_host = op in _COPIES or (op in _TAKE_HOST_INDICES and isinstance(args[0], SimTensor))
    if not accepts_host and any(tensor.dim() for tensor in operands if not isinstance(tensor, SimTensor)):
        raise RuntimeError(_MIXED_DEVICES)
    result = func(*plain, **plain_keywords)
    moves_to_host = target is not None and target.type != SIM_DEVICE
    copies_to_host = op is aten.copy_ and not isinstance(args[0], SimTensor)
    if moves_to_host or copies_to_host or not isinstance(result, (Tensor, list, tuple, type(None))):
        CLOCK.wait()
        return result
    if not func.is_view:
        read = operands[1:] if op in _READ_FEW_ROWS else operands
        CLOCK.add_op(sum(tensor.numel() * tensor.element_size() for tensor in read))
    mutable = operands if func._schema.is_mutable else []
    return map_aggregate(result, lambda value: _wrap(value, mutable) if isinstance(value, Tensor) else value)


def _wrap(result: Tensor, mutable: list[Tensor]) -> Tensor:
    for operand in mutable:
        if isinstance(operand, SimTensor) and operand.host is result:
            if (operand.shape, operand.stride()) != (result.shape, result.stride()):
                operand.data = SimTensor(result)
            return operand
    return SimTensor(result)
