"""Makes torch pick the kernels that it picks for a program that is not watched.

Under any dispatch mode, some composite ops and backward formulas take the path that is meant for tensor
subclasses. `eigvalsh` then computes the vectors too. While one of those runs, the modes are taken off torch's
stack, and a dispatch key that torch does not use hands each of its inner ops back to them.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from harness.capture import jit
from harness.capture.host import device_of, tensors_in
from harness.capture.kinds import decomposed, has_kernel, is_decomposed

_C: Any = torch._C
_ABOVE_AUTOGRAD, _BELOW_AUTOGRAD = "TESTING_ONLY_GenericMode", "Fake"
"""Two dispatch keys that torch does not use. Its bindings take a key's name in place of the key."""

_COMPOSITES = """linalg_eigvalsh linalg_svdvals linalg_eigvals matmul matmul.out linear cross_entropy_loss
    ctc_loss.Tensor quantile quantile.scalar quantile.out quantile.scalar_out nanquantile nanquantile.scalar
    nanquantile.out nanquantile.scalar_out""".split()  # noqa: SIM905
_BACKWARD_FORMULAS = """prod prod.dim_int cumprod cumprod_ masked_fill.Tensor masked_fill_.Tensor max min
    median nanmedian sgn logcumsumexp linalg_eig _linalg_eigh _linalg_svd _linalg_det _linalg_slogdet
    linalg_matrix_exp linalg_householder_product ormqr""".split()  # noqa: SIM905
"""Ops whose backward takes another path under a mode, except where only an in-place kernel differs."""
_ONLY_IF: dict[str, Callable[..., bool]] = {
    "matmul": lambda x, y: x.dim() == y.dim() == 3 and len(x) != len(y),
    "linear": lambda x, weight, bias=None: bias is not None and bias.dtype != x.dtype,
}
"""Common ops, each with a test of whether its arguments would make it take the other path."""

_FLAG_KEYS = [getattr(_C.DispatchKey, name, name) for name in ("Conjugate", "Negative", "ZeroTensor")]
_AUTOGRAD_KEYS = [
    getattr(_C.DispatchKey, name, name) for name in ("AutogradFunctionality", "ADInplaceOrView")
]
_AUTOCAST_KEYS = [key for name, key in _C.DispatchKey.__members__.items() if name.startswith("Autocast")]
_LINEAR = torch.ops.aten.linear.default
_removed = threading.local()


class UnseenMode(TorchDispatchMode):
    """A dispatch mode that does not change which kernels run, after `pick_same_kernels`."""

    def prepare_thread(self) -> None:
        """Called in a thread where other code has pushed this mode onto the dispatch stack."""
        pick_same_kernels()


def apply_lazy_flags() -> None:
    """Makes ops respect lazy flags such as `conj()` for the rest of this `__torch_dispatch__` call."""
    for key in _FLAG_KEYS:
        _C._dispatch_tls_set_dispatch_key_excluded(key, False)


@contextlib.contextmanager
def outside_the_op() -> Iterator[None]:
    """Inside `__torch_dispatch__`, switches autograd and autocast on again, to run the program's own code."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(RuntimeError):  # A higher-order op has no state to go back to.
            stack.enter_context(torch.overrides.enable_reentrant_dispatch())
            for key in () if torch.is_inference_mode_enabled() else _AUTOGRAD_KEYS:
                _C._dispatch_tls_set_dispatch_key_excluded(key, False)  # A factory op had switched it off.
        yield


@contextlib.contextmanager
def autocast_inside(func: Any) -> Iterator[None]:
    """Inside `__torch_dispatch__`, switches autocast on again for the ops in the body of a custom op."""
    with torch.overrides.enable_reentrant_dispatch():
        enabled = [key for key in _AUTOCAST_KEYS if not _C._dispatch_tls_is_dispatch_key_excluded(key)]
    with contextlib.ExitStack() as stack:
        for key in enabled:
            if not has_kernel(func, key):
                _C._dispatch_tls_set_dispatch_key_excluded(key, False)
                stack.callback(_C._dispatch_tls_set_dispatch_key_excluded, key, True)
        yield


def runs_as_simpler_ops(func: Any, tensors: list[Tensor], device: str) -> bool:
    return (
        is_decomposed(func, device.partition(":")[0])
        and not any(x.is_nested for x in tensors)
        and not (func is torch.ops.aten.max_pool1d.default and _has_own_pooling_kernel(tensors[0]))
    )


def _has_own_pooling_kernel(x: Tensor) -> bool:
    """Whether `max_pool1d` runs one kernel of its own on `x`. It must then be checked as one op."""
    return (
        type(x) in (Tensor, torch.nn.Parameter)
        and x.is_cpu
        and not (x.is_quantized or (x.requires_grad and torch.is_grad_enabled()))
        and torch.autograd.forward_ad._current_level < 0
        and not _C._are_functorch_transforms_active()
    )


def in_simpler_ops(mode: UnseenMode, func: Any, args: Any, kwargs: Any) -> Any:
    """Runs a composite op as its inner ops, under `mode`. In inference mode, such an op arrives undivided."""
    if _registered_libraries():
        _C._dispatch_tls_set_dispatch_key_excluded(_ABOVE_AUTOGRAD, False)
    with mode:
        return decomposed(func, *args, **kwargs)


def pick_same_kernels(on: bool = True) -> bool:
    """Switches the usual kernels on or off for this thread and its backwards. Returns the old setting."""
    if not _registered_libraries():
        return False
    before = _C._dispatch_tls_is_dispatch_key_included(_ABOVE_AUTOGRAD)
    _C._dispatch_tls_set_dispatch_key_included(_ABOVE_AUTOGRAD, on)
    return before


@functools.cache
def _registered_libraries() -> tuple[Any, Any] | None:
    """Registers the kernels, which last as long as the returned libraries. Returns None if torch cannot."""
    if not hasattr(torch.library.Library, "fallback"):
        return None
    if any(map(_C._dispatch_has_backend_fallback, (_ABOVE_AUTOGRAD, _BELOW_AUTOGRAD))):
        return None
    every_op, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    every_op.fallback(torch.library.fallthrough_kernel, _ABOVE_AUTOGRAD)
    every_op.fallback(torch._disable_dynamo(_inner_op), _BELOW_AUTOGRAD)
    kernels = {
        "max_pool1d": _run_max_pool1d,
        **dict.fromkeys(_COMPOSITES, _run_composite),
        **dict.fromkeys(_BACKWARD_FORMULAS, _run_and_hook_backward),
    }
    for name, kernel in kernels.items():
        packet, _, overload = name.partition(".")
        if func := getattr(getattr(torch.ops.aten, packet, None), overload or "default", None):
            outer = _outer_op(func, kernel, _ONLY_IF.get(packet))
            aten.impl(name, outer, _ABOVE_AUTOGRAD, with_keyset=True)
    _keep_at_exit(every_op, aten)
    # Higher-order ops such as `torch.cond` are dispatched in Python, which knows of no fallback.
    keys_of, own_key = torch._ops.key_extractor, _C.DispatchKeySet(_ABOVE_AUTOGRAD)
    torch._ops.key_extractor = lambda tensors, key_mask: keys_of(tensors, key_mask) - own_key
    return every_op, aten


def _keep_at_exit(*libraries: Any) -> None:
    """Stops torch from removing these libraries' kernels at exit. The program's handlers may run later."""
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        if (alive := finalizer.peek()) and any(alive[0] is library for library in libraries):
            finalizer.atexit = False


def _outer_op(
    func: Any, kernel: Callable[..., Any], only_if: Callable[..., bool] | None
) -> Callable[..., Any]:
    own_key = _C.DispatchKeySet(_ABOVE_AUTOGRAD)

    def call(keys: Any, *args: Any, **kwargs: Any) -> Any:
        with _C.DisableTorchFunction():
            is_traced = jit.tracing_state() is not None
            is_usual = not is_traced and ((only_if and not only_if(*args)) or not _is_watched())
            if is_usual and func is not _LINEAR:
                return func.redispatch(keys - own_key, *args, **kwargs)
            with _C._ExcludeDispatchKeyGuard(own_key):
                if is_usual:  # Its matmul has a matrix, and need not come here again.
                    return func.redispatch(keys - own_key, *args, **kwargs)
                run = jit.as_if_from_program(func) if is_traced else func
                return kernel(run, args, kwargs) if _is_watched() else run(*args, **kwargs)

    return torch._disable_dynamo(call)


def _is_watched() -> bool:
    """Whether ours is the top mode. Under the program's own mode, torch takes the other path in any case."""
    modes = _get_current_dispatch_mode_stack()
    return bool(modes) and isinstance(modes[-1], UnseenMode) and not hasattr(modes[0], "_mode_key")


def _run_max_pool1d(func: Any, args: Any, kwargs: Any) -> Any:
    with _C._AutoDispatchBelowAutograd() if _has_own_pooling_kernel(args[0]) else contextlib.nullcontext():
        return func(*args, **kwargs)


def _run_composite(func: Any, args: Any, kwargs: Any) -> Any:
    _take_modes_off()
    try:
        return func(*args, **kwargs)
    finally:
        _put_modes_back()


def _run_and_hook_backward(func: Any, args: Any, kwargs: Any) -> Any:
    """Runs the op, and takes the modes off during its backward. If that raises, autograd restores them."""
    result = func(*args, **kwargs)
    for node in {y.grad_fn for y in tensors_in(result)} - {None}:
        node.register_prehook(lambda _: _take_modes_off() if _is_watched() else None)  # type: ignore[union-attr]
        node.register_hook(lambda *_: _put_modes_back())  # type: ignore[union-attr]
    return result


def _take_modes_off() -> None:
    _removed.modes = [_C._pop_torch_dispatch_stack(None) for _ in range(_C._len_torch_dispatch_stack())]
    _C._dispatch_tls_set_dispatch_key_included(_BELOW_AUTOGRAD, True)
    _C._dispatch_tls_set_dispatch_key_excluded(_BELOW_AUTOGRAD, False)


def _put_modes_back() -> None:
    if _C._dispatch_tls_is_dispatch_key_included(_BELOW_AUTOGRAD):
        _C._dispatch_tls_set_dispatch_key_included(_BELOW_AUTOGRAD, False)
        for mode in getattr(_removed, "modes", ())[::-1]:
            _C._push_on_torch_dispatch_stack(mode)


def _inner_op(func: Any, *args: Any, **kwargs: Any) -> Any:
    with _C.DisableTorchFunction():
        tensors = tensors_in([args, kwargs])
        if runs_as_simpler_ops(func, tensors, device_of(tensors, kwargs)):
            return decomposed(func, *args, **kwargs)
        modes = getattr(_removed, "modes", [])
        _put_modes_back()
        try:
            with _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(_ABOVE_AUTOGRAD)):
                return func(*args, **kwargs)
        finally:
            for _ in modes:
                _C._pop_torch_dispatch_stack(None)
            _removed.modes = modes
            _C._dispatch_tls_set_dispatch_key_included(_BELOW_AUTOGRAD, True)
