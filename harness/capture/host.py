"""Copies tensors to the host, where NumPy can read them."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
import torch
import xxhash
from torch import Tensor

from harness.capture.quantised import read_quantised
from harness.ops import DeviceError, HostTensor, NotChecked, Values, float8_values, is_float8
from harness.saved_calls import dtype_name
from harness.torch_runtime import explain_torch_error
from reference import as_fp32

_MOST_DENSE_ELEMENTS = 1 << 26
_LISTS, PLAIN = (list, tuple), (Tensor, torch.nn.Parameter)
_COMMON_DTYPES = {torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.bool}
_EXPONENT_BITS = {torch.float16: np.uint16(0x7C00), torch.bfloat16: np.uint16(0x7F80)}
"""A value is finite unless all of these are set."""
_TOP_EXPONENT_BITS = {torch.float16: 0x7C, torch.bfloat16: 0x7F, torch.float32: 0x7F}
_SMALL_TOP_BYTES = {
    dtype: bytes(byte for byte in range(256) if byte & bits != bits)
    for dtype, bits in _TOP_EXPONENT_BITS.items()
}
"""A value whose highest byte is one of these is finite."""
_FEW_BYTES = 1 << 13
_MEMORY = memoryview((ctypes.c_ubyte * (sys.maxsize - 1)).from_address(1)).cast("B")
"""All addresses from 1 on. A slice of it is several times quicker to make than a ctypes array."""
_data_ptr = Tensor.data_ptr
"""While a program is watched, the method also notes the call."""


def switched_off(what: Literal["TorchDispatch", "Autocast"]) -> contextlib.AbstractContextManager[Any]:
    return _guard(what)()


@functools.cache
def _guard(what: str) -> Callable[[], contextlib.AbstractContextManager[Any]]:
    guard = getattr(torch._C, f"_Disable{what}")
    return guard if hasattr(guard, "__enter__") else functools.partial(_until_deleted, guard)


@contextlib.contextmanager
def _until_deleted(make_guard: Callable[[], object]) -> Iterator[None]:
    """Wraps a guard as a context manager, which it is not in torch 2.0."""
    guard = make_guard()
    try:
        yield
    finally:
        del guard


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors in nested lists, tuples and dicts. torch's pytree would make `watch` a third slower."""
    if isinstance(value, Tensor):
        return [value]
    found = []
    for item in value if isinstance(value, _LISTS) else value.values() if isinstance(value, dict) else ():
        if type(item) is int:
            continue
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, (list, tuple, dict)):
            found += tensors_in(item)
    return found


def map_lists(change: Callable[[Any], Any], value: Any) -> Any:
    """Changes each item of nested lists. A closure that called itself would keep its tensors in a cycle."""
    return [map_lists(change, item) for item in value] if isinstance(value, _LISTS) else change(value)


def _is_plain_cpu(tensor: Tensor) -> bool:
    """Whether this is a plain dense tensor on the CPU, whose memory holds its values as they are."""
    return (
        type(tensor) in PLAIN
        and tensor.is_cpu
        and tensor.dtype in _COMMON_DTYPES
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_neg() or tensor._is_zerotensor())
        and tensor.untyped_storage().nbytes() > 0
    )


def storage_of(tensor: Tensor) -> torch.UntypedStorage:
    """The tensor's storage. For a wrapper subclass, that is the storage of the tensor inside it."""
    if type(tensor) not in PLAIN and hasattr(tensor, "__tensor_flatten__"):
        return storage_of(getattr(tensor, tensor.__tensor_flatten__()[0][0]))
    return tensor.untyped_storage()


def storage_id(tensor: Tensor) -> int:
    """A number that is equal for tensors that share memory."""
    return storage_of(tensor)._cdata if tensor.layout == torch.strided else id(tensor)


def _is_freed(tensor: Tensor) -> bool:
    """Whether the storage was resized to zero, as sharded training does with a parameter not in use."""
    is_plain = type(tensor) in PLAIN and not tensor._is_zerotensor()
    return is_plain and not tensor.untyped_storage().nbytes()


def _read_back(tensor: Tensor) -> Tensor:
    try:
        return tensor.detach().cpu()
    except RuntimeError as error:
        # A subclass may refuse the copy, and the copy itself may need memory or a kernel that is missing.
        is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        from_device = isinstance(error, getattr(torch, "AcceleratorError", ())) or "CommandBuffer" in str(
            error
        )
        if from_device or (is_plain and explain_torch_error(error).cause == "exception"):
            raise DeviceError(error) from error
        raise


def to_cpu(tensor: Tensor, copy: bool = False) -> Tensor:
    if _is_plain_cpu(tensor):
        with switched_off("TorchDispatch"):
            return tensor.detach().clone() if copy else tensor.detach()
    if tensor.is_nested or tensor.is_quantized or (tensor.is_floating_point() and tensor.element_size() == 1):
        raise NotChecked("tensor_type")
    if tensor.layout == torch.strided and tensor.numel() and _is_freed(tensor):
        raise NotChecked("invalid_call")
    on_cpu = tensor.device.type == "cpu"
    if (
        on_cpu
        and type(tensor) not in PLAIN
        and type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    ):
        raise NotChecked("tensor_type")
    host = tensor if on_cpu else _read_back(tensor)
    if not on_cpu and type(host) is not Tensor:
        raise NotChecked("tensor_type")
    with switched_off("TorchDispatch"):  # The copy must not pass through the dispatch mode being checked.
        return host.detach().clone() if copy and on_cpu else host.detach()


def _decoded(tensor: Tensor, source: str) -> HostTensor | None:
    """A copy in fp32, for a quantised tensor or an 8-bit float."""
    if tensor.is_quantized:
        with switched_off("TorchDispatch"):
            return read_quantised(tensor, source)
    if not is_float8(dtype := dtype_name(tensor.dtype)) or tensor.layout != torch.strided or tensor.is_nested:
        return None
    try:
        with switched_off("TorchDispatch") if type(tensor) in PLAIN else contextlib.nullcontext():
            codes = tensor.detach().view(torch.uint8)
    except Exception as refusal:  # By a subclass.
        raise NotChecked("tensor_type") from refusal
    return HostTensor(np.asarray(float8_values(dtype)[to_host(codes).raw]), dtype, source)


def to_host(tensor: Tensor, source: str = "", copy: bool = False) -> HostTensor:
    """Returns the tensor as a `HostTensor`. Without `copy`, a CPU tensor shares memory with the result."""
    if tensor.dtype not in _COMMON_DTYPES and (values := _decoded(tensor, source)):
        return values
    host, sparse = to_cpu(tensor, copy), None
    if _is_plain_cpu(host):
        return HostTensor(np.asarray(_ArrayView(host)), dtype_name(tensor.dtype), source)
    with switched_off("TorchDispatch"):
        if host.layout != torch.strided:
            if host.numel() > _MOST_DENSE_ELEMENTS or host.is_mkldnn:
                raise NotChecked("tensor_type")
            sparse, source = host, f"{source}.to_dense()"
            host = (host.double() if host.is_floating_point() else host).to_dense()
        # Inside a dispatch mode, torch may not apply these flags when it copies.
        conjugate, negative = host.is_conj(), host.is_neg()
        if conjugate or negative:
            host = host.new_empty(0).set_(
                host.untyped_storage(), host.storage_offset(), host.shape, host.stride()
            )
            host = host.conj_physical() if conjugate else host
            host = host * -1 if negative else host
        if host._is_zerotensor():
            host = torch.zeros(host.shape, dtype=host.dtype)
        if host.dtype == torch.complex32:
            host = host.to(torch.complex64)
        return HostTensor(np.asarray(_ArrayView(host)), dtype_name(tensor.dtype), source, sparse)


def reader_of(tensor: Tensor) -> Callable[[], bytes]:
    """Returns a function that copies a small tensor's bytes, row by row. The caller must keep it alive."""
    if not _is_plain_cpu(tensor):
        return lambda: to_host(tensor).raw.tobytes()
    if tensor.is_contiguous():
        return bytes_at(_data_ptr(tensor), tensor.numel() * tensor.element_size()).tobytes
    return np.asarray(_ArrayView(tensor)).tobytes


def bytes_at(address: int, size: int) -> memoryview:
    """The host's own memory there, not a copy."""
    return _MEMORY[address - 1 : address - 1 + size]


def from_bytes(copies: Sequence[bytes], shape: Sequence[int], dtype: torch.dtype) -> HostTensor:
    """Stacks the bytes that `reader_of` gave for several tensors of one shape and dtype."""
    values = np.frombuffer(bytearray().join(copies), _numpy_type(dtype))
    return HostTensor(values.reshape(len(copies), *shape), dtype_name(dtype))


def fp32_from_bytes(values: bytes, dtype: torch.dtype) -> Values:
    """Converts the bytes that `reader_of` gave for a float tensor to a flat fp32 array."""
    return as_fp32(np.frombuffer(values, _numpy_type(dtype)))


def are_finite(values: bytes, dtype: torch.dtype) -> bool:
    if len(values) <= _FEW_BYTES and (small := _SMALL_TOP_BYTES.get(dtype)):  # NumPy takes longer to start.
        size = 4 if dtype == torch.float32 else 2
        if not values[size - 1 :: size].translate(None, small):
            return True
    if exponent := _EXPONENT_BITS.get(dtype):
        return b"\1" not in (np.frombuffer(values, np.uint16) & exponent == exponent).tobytes()
    return b"\0" not in np.isfinite(np.frombuffer(values, _numpy_type(dtype))).tobytes()


class _ArrayView:
    """Shows NumPy a tensor's memory. After `Tensor.numpy()`, the program could never resize that tensor."""

    def __init__(self, tensor: Tensor) -> None:
        size = tensor.element_size()
        self._tensor = tensor if tensor.numel() else torch.empty(1, dtype=tensor.dtype, device="cpu")
        self.__array_interface__ = {
            "version": 3,
            "shape": tuple(tensor.shape),
            "strides": tuple([step * size for step in tensor.stride()]),
            "typestr": _numpy_type(tensor.dtype),
            "data": (_data_ptr(self._tensor), False),
        }


@functools.cache
def _numpy_type(dtype: torch.dtype) -> str:
    return np.dtype("uint16" if dtype == torch.bfloat16 else str(dtype).removeprefix("torch.")).str


def device_of(tensors: Sequence[Tensor], kwargs: Any) -> str:
    for tensor in tensors:
        if not tensor.is_cpu or (type(tensor) is not Tensor and tensor.device.type != "cpu"):
            return str(tensor.device).removesuffix(":0")
    device = kwargs.get("device")
    return str(device).removesuffix(":0") if device and device.type != "cpu" else "cpu"


def dtype_of(tensors: Sequence[Tensor]) -> str:
    return dtype_name(tensors[0].dtype) if len(tensors) == 1 else dtype_name(*[x.dtype for x in tensors])


def generator_state(device: str, generator: torch.Generator | None) -> int:
    """A fingerprint of the state of this generator, or else of the device's own."""
    kind = device.partition(":")[0]
    with switched_off("TorchDispatch"):
        if generator:
            state = generator.get_state()
        else:
            state = getattr(getattr(torch, kind, torch), "get_rng_state", torch.get_rng_state)()
    return xxhash.xxh3_64_intdigest(reader_of(state)())


def autocast_dtype(device: str) -> torch.dtype | None:
    kind = device.partition(":")[0]
    try:
        return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    except (TypeError, RuntimeError):  # Before torch 2.4, these take no device.
        if kind == "cpu":
            return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
        return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None
