"""Evaluates and checks each op as a model calls it. MLX is imported only once a check starts."""

import contextlib
import copy
import functools
import itertools
import os
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np

from harness.core import Code, Reason
from harness.mlx_ops.calls import FUSED, MlxCall, MlxTensor, MlxVerdict, Named, WrongOp, mapped, tensors_in
from harness.mlx_ops.check import Mismatch, check_fused, check_op
from harness.mlx_ops.movement import VIEWS
from harness.mlx_ops.patching import Invocation, intercepting
from harness.ops import OpError, OpVerdict, token_axis, why_not_checked

_FLOATS = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "float64": "fp64"}
_LACKS = re.compile(r"\bNYI\b|only supports|not (yet )?(implemented|supported)")
_TIED_HEAD = "lm_head"
"""What transformers calls the product with the embedding table, which is no module in MLX."""


class _Found(BaseException):
    """Ends the replay. It is no `Exception`, so that the model cannot catch it."""


class _Variables:
    """Names the arrays of one op, or of one compiled function, and copies none of their values.

    An array is known by its memory, since a compiled function gets and returns new Python objects.
    """

    def __init__(self) -> None:
        self._known: dict[tuple[Any, ...], MlxTensor] = {}
        self._numbers = itertools.count()
        self.steps: list[MlxCall] = []

    def read(self, value: Any) -> Any:
        import mlx.core as mx

        if isinstance(value, mx.array):
            return self.name(value, is_result=False)
        return Named(str(value).replace("mlx.core", "mx")) if isinstance(value, mx.Dtype) else value

    def name(self, array: Any, is_result: bool = True) -> MlxTensor:
        import mlx.core as mx

        # A second handle keeps these values, if the program later writes to the array.
        held, dtype = copy.copy(array), str(array.dtype).rpartition(".")[2]
        mx.eval(held := held.view(mx.uint16, stream=mx.cpu) if dtype == "bfloat16" else held)
        raw = np.asarray(held)
        if (key := (raw.ctypes.data, raw.shape, raw.strides, dtype)) not in self._known or is_result:
            name = f"{'y' if is_result else 'x'}{next(self._numbers)}"
            strides = tuple(stride // raw.itemsize for stride in raw.strides)
            self._known[key] = MlxTensor(raw, _FLOATS.get(dtype, dtype), name, strides=strides)
        return self._known[key]


class OpChecker:
    """Checks the ops that run inside one module of `model`, or all if that is None."""

    def __init__(self, model: Any, module: str | None, device: str) -> None:
        self.verdict = MlxVerdict()
        self.before_op: Callable[[], OpError | None] = lambda: None
        """Called before each op is evaluated. If it returns an error, the op gets that, and is not run."""
        self._model, self._module, self._device = model, module, device
        self._running = [""]
        self._is_paused = False
        self._compiled: _Variables | None = None
        self._positions = range(0)

    def run(self, action: Callable[[], Any], positions: range = range(1)) -> None:
        """Calls `action`, which reads the tokens at `positions`, unless an op was wrong already."""
        if not self.verdict.wrong:
            self._positions = positions
            with contextlib.suppress(_Found), self._tracking_modules(), intercepting(self._handle):
                action()

    @contextlib.contextmanager
    def _tracking_modules(self) -> Iterator[None]:
        paths: dict[int, list[str]] = {}
        for path, module in (modules := self._model.named_modules()):
            paths.setdefault(id(module), []).append(path)

        def tracked(method: Callable[..., Any], fixed: str | None) -> Callable[..., Any]:
            def call(module: Any, *args: Any, **kwargs: Any) -> Any:
                # Several layers may share a module. It then has the path that is inside its caller.
                own, caller = paths.get(id(module), self._running[-1:]), self._running[-1]
                self._running.append(fixed or next((x for x in own if _is_inside(x, caller)), own[0]))
                try:
                    return method(module, *args, **kwargs)
                finally:
                    self._running.pop()

            return call

        kinds = {type(module) for _, module in modules}
        # A kernel from `mx.fast.metal_kernel` is a global of the file that launches it.
        files = {sys.modules[base.__module__] for kind in kinds for base in kind.__mro__}
        with contextlib.ExitStack() as stack:
            for name, fixed in (("__call__", None), ("as_linear", _TIED_HEAD)):
                for kind, method in [(kind, getattr(kind, name)) for kind in kinds if name in dir(kind)]:
                    stack.enter_context(mock.patch.object(kind, name, tracked(method, fixed)))
            for file in files:
                for name, kernel in [item for item in vars(file).items() if _is_custom_kernel(item[1])]:
                    call = functools.partial(self._custom_kernel, f"{file.__name__}.{name}", kernel)
                    stack.enter_context(mock.patch.object(file, name, call))
            yield

    def _custom_kernel(self, name: str, kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_active():
            self._skip(name, "custom_op")
        return kernel(*args, **kwargs)

    def _is_active(self) -> bool:
        return not self._is_paused and _is_inside(self._running[-1], self._module or "")

    @contextlib.contextmanager
    def _paused(self, is_paused: bool = True) -> Iterator[None]:
        before, self._is_paused = self._is_paused, is_paused
        try:
            yield
        finally:
            self._is_paused = before

    def _handle(self, invocation: Invocation, /, *args: Any, **kwargs: Any) -> Any:
        import mlx.core as mx

        if not self._is_active() or (invocation.op == FUSED and self._compiled):  # MLX inlines those.
            return invocation.run(*args, **kwargs)
        with self._paused():
            try:
                mx.eval(list(tensors_in((args, kwargs), mx.array)))
            except ValueError:  # It is being traced, as under `mx.vmap`, and has no values yet.
                self._skip(invocation.op, "higher_order")
                return invocation.run(*args, **kwargs)
            return (self._fused if invocation.op == FUSED else self._op)(invocation, args, kwargs)

    def _op(self, invocation: Invocation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        variables = self._compiled or _Variables()
        given = mapped(variables.read, (args, {name: x for name, x in kwargs.items() if name != "stream"}))
        call = MlxCall(invocation.op, given[0], given[1], (), invocation.is_method)
        returned, arrays = self._evaluate(invocation, args, kwargs, (call,))
        if arrays:
            variables.steps.append(call := replace(call, results=tuple(map(variables.name, arrays))))
            if call.op not in VIEWS:
                self._judge(call.op, (call,), lambda: check_op(call, self._device))
        return returned

    def _fused(self, invocation: Invocation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Checks a compiled function's steps one by one, and then the fused kernels against those steps.

        The functions from `mx.vmap` and `mx.grad` have the same type, and so come here too.
        """
        import mlx.core as mx

        copies = mapped(lambda x: copy.copy(x) if isinstance(x, mx.array) else x, (args, kwargs))
        self._compiled = variables = _Variables()
        mx.disable_compile()
        try:
            with self._paused(False):
                unfused = invocation.run(*copies[0], **copies[1])
        finally:
            self._compiled = None
            if "MLX_DISABLE_COMPILE" not in os.environ:
                mx.enable_compile()
        outputs, steps = [variables.read(x) for x in tensors_in(unfused, mx.array)], tuple(variables.steps)
        names = tuple(x.source for x in outputs)
        returned, arrays = self._evaluate(invocation, args, kwargs, steps, names)
        results = [replace(variables.name(y), source=name) for y, name in zip(arrays, names, strict=True)]
        self._judge(FUSED, steps, lambda: check_fused(steps, outputs, results, self._device), names)
        return returned

    def _evaluate(
        self,
        invocation: Invocation,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        calls: tuple[MlxCall, ...],
        names: tuple[str, ...] = (),
    ) -> tuple[Any, list[Any]]:
        """Returns what the op returned, and the arrays that it wrote."""
        import mlx.core as mx

        if not (error := self.before_op()):
            try:
                returned = invocation.run(*args, **kwargs)
                written = args[0] if invocation.op.endswith("__setitem__") else returned
                mx.eval(arrays := list(tensors_in(written, mx.array)))
                return returned, arrays
            except RuntimeError as problem:  # Bad arguments give a ValueError.
                code: Code = "unsupported" if _LACKS.search(str(problem)) else "raised"
                error = OpError(code, f"It raised RuntimeError: {problem}")
        self._judge(invocation.op, calls, lambda: Mismatch(error), names)
        raise _Found

    def _judge(
        self,
        op: str,
        calls: tuple[MlxCall, ...],
        check: Callable[[], Mismatch | None],
        returned: tuple[str, ...] = (),
    ) -> None:
        try:
            mismatch = check()
        except Exception as problem:
            return self._skip(op, why_not_checked(problem))
        self.verdict = replace(self.verdict, checked=self.verdict.checked + 1)
        if not mismatch:
            return
        error, result, element = mismatch
        tensors = list(tensors_in([[call.args, call.kwargs, call.results] for call in calls]))
        dtype = next((x.dtype for x in tensors if x.format), tensors[0].dtype if tensors else "")
        row, verdict = 0, OpVerdict(op, self._device, dtype, error)
        if (
            result
            and element is not None
            and (axis := token_axis(result.shape, len(self._positions))) is not None
        ):
            row = int(np.unravel_index(element, result.shape)[axis])
        name = result.source if result else ""
        found = WrongOp(verdict, self._running[-1], self._positions[row], calls, name, element, returned)
        if error.is_backend_error:
            self.verdict = replace(self.verdict, wrong=found)
            raise _Found
        self.verdict = replace(self.verdict, imprecise=self.verdict.imprecise or replace(found, calls=()))

    def _skip(self, op: str, reason: Reason) -> None:
        self.verdict.not_checked.setdefault(op, reason)


def _is_inside(path: str, parent: str) -> bool:
    return not parent or f"{path}.".startswith(f"{parent}.")


def _is_custom_kernel(value: Any) -> bool:
    """MLX's own functions have the same type, but they have names."""
    return type(value).__name__ == "nb_func" and not getattr(value, "__name__", "")
