"""What torch's meta device says of a result without computing it: its dtype, and a view's place in memory."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from harness.capture.host import storage_id, switched_off, tensors_in, to_host
from harness.capture.kinds import info_of
from harness.capture.quiet import without_warnings
from harness.capture.replay import results_of
from harness.capture.signatures import remembered, same_but_for_values, signature_by
from harness.ops import Key, OpError, ScriptCheck
from harness.saved_calls import dtype_name, view_end

_STRIDED = ("cpu", "cuda", "mps", "xpu")
_WITH_META_KERNELS = ("aten", "bitsandbytes")
_Geometry = tuple[tuple[int, ...], tuple[int, ...], int]


def on_meta(func: Any, args: Any, kwargs: Any) -> Any:
    """Runs the op on the meta device. Raises if it has no meta kernel, as when values decide its shape."""

    def to_meta(x: Any) -> Any:
        if isinstance(x, Tensor):
            size = view_end(x.shape, x.stride(), int(x.storage_offset()))
            return torch.empty(size, dtype=x.dtype, device="meta").as_strided(
                x.shape, x.stride(), x.storage_offset()
            )
        if isinstance(x, torch.device):
            return torch.device("meta")
        return None if isinstance(x, torch.Generator) else x

    with switched_off("TorchDispatch"), without_warnings():
        return func(*map_aggregate(args, to_meta), **map_aggregate(kwargs, to_meta))


def _type_of(x: Any) -> Any:
    if isinstance(x, Tensor):
        return x.dtype, x.dim() > 0
    return x if isinstance(x, (bool, str, torch.dtype)) else type(x)


@remembered(signature_by(_type_of))
def expected_dtypes(func: Any, args: Any, kwargs: Any) -> dict[Key, str]:
    """The dtypes of the results that the op allocates. Empty if the meta device cannot tell."""
    info = info_of(func)
    if (
        func.namespace not in _WITH_META_KERNELS
        or all(info.returned)
        or ("device" not in kwargs and not tensors_in(args))
    ):
        return {}
    if info.name.startswith("quantize_per") or any(x.is_quantized for x in tensors_in(args)):
        return {}  # The meta device has no quantised tensors.
    try:
        results = results_of(info, info.named(args, kwargs), on_meta(func, args, kwargs))
        return {
            key: dtype_name(y.dtype)
            for key, source, y in results
            if source and isinstance(y, Tensor) and y.numel()
        }
    except Exception:
        return {}


def _geometry(x: Tensor) -> _Geometry:
    return tuple(x.shape), x.stride(), int(x.storage_offset())


def _canonical(shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> _Geometry:
    """Drops the strides that have no effect: those of axes of size 1, and all those of an empty tensor."""
    if 0 in shape:
        return shape, (), 0
    return shape, tuple([step * (size > 1) for size, step in zip(shape, strides, strict=True)]), offset


@remembered(same_but_for_values)
def _expected_views(func: Any, args: Any, kwargs: Any) -> list[_Geometry]:
    return [_geometry(view) for view in tensors_in(on_meta(func, args, kwargs))]


def is_expected_view(func: Any, args: Any, kwargs: Any, result: Any) -> bool:
    """A fast path for the usual view. A view that it does not accept goes to `check_view`."""
    try:
        ((shape, strides, offset),) = _expected_views(func, args, kwargs)
        return (
            type(result) is Tensor
            and (result.shape, result.stride(), result.storage_offset()) == (shape, strides, offset)
            and torch._C._is_alias_of(result, args[0])  # type: ignore[attr-defined]
        )
    except Exception:
        return False


def check_view(func: Any, args: Any, kwargs: Any, result: Any) -> OpError | None:
    """Checks a view's shape, values and aliasing. A backend with no strided memory may use any layout."""
    base, views = args[0], tensors_in(result)
    expected = _expected_views(func, args, kwargs)
    if len(views) != len(expected):
        return OpError("wrong_shape", f"It returned {len(views)} views (expected {len(expected)}).")
    for number, (view, geometry) in enumerate(zip(views, expected, strict=True)):
        if _canonical(*_geometry(view)) == _canonical(*geometry) and storage_id(view) == storage_id(base):
            continue
        shape, strides, offset = _canonical(*geometry)
        source = "result" if isinstance(result, Tensor) else f"result[{number}]"
        if view.shape != shape:
            check = ScriptCheck(f"np.array({source}.shape == {shape})", (1,))
            return OpError(
                "wrong_shape", f"The view's shape is {tuple(view.shape)} (expected {shape}).", check
            )
        if not view.numel() or view.dtype != base.dtype:
            continue
        got, right = to_host(view).wide(), to_host(base.detach().as_strided(shape, strides, offset)).wide()
        if (wrong := ((got != right) & ((got == got) | (right == right))).ravel()).any():
            detail = (
                f"The view shows the wrong elements: it has offset {view.storage_offset()} and strides "
                f"{view.stride()} (expected {offset} and {strides})."
            )
            check = ScriptCheck(
                f"host({source}).ravel()[[{wrong.argmax()}]].real",
                (right.ravel()[wrong.argmax()].real.item(),),
            )
            return OpError("wrong_values", detail, check)
        if base.device.type in _STRIDED and type(base) is Tensor and storage_id(view) != storage_id(base):
            return _wrong_sharing("It returned a copy, not a view.", source, should_share=True)
    return None


def check_clone(x: Tensor, y: Tensor, memory_format: Any) -> OpError | None:
    if x.layout != torch.strided or not x.numel() or type(y) is not Tensor or y.device.type not in _STRIDED:
        return None
    if storage_id(y) == storage_id(x):
        return _wrong_sharing("Its copy shares memory with the original.", "result", should_share=False)
    if memory_format not in (None, torch.preserve_format) and not y.is_contiguous(
        memory_format=memory_format
    ):
        check = ScriptCheck(f"np.array(result.is_contiguous(memory_format={memory_format}))", (1,))
        return OpError("wrong_shape", f"Its strides {y.stride()} are not those of {memory_format}.", check)
    return None


def _wrong_sharing(detail: str, source: str, should_share: bool) -> OpError:
    shares = f"np.array({source}.untyped_storage().data_ptr() == x0.untyped_storage().data_ptr())"
    return OpError("wrong_shape", detail, ScriptCheck(shares, (int(should_share),)))
