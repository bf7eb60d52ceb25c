"""Checks one call of a kernel against its reference, forward and backward."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

from harness.capture import signals
from harness.capture.fp64_run import Errors
from harness.capture.gradient_hooks import Boundary, Gradients
from harness.capture.graph_results import Actual, GraphCheck
from harness.capture.host import autocast_dtype, storage_id, tensors_in, to_cpu, to_host
from harness.capture.interpreter import TracedGraph
from harness.capture.kernels.operands import has_inner_hooks, named_operands, with_operands
from harness.capture.kernels.recorder import NotPlainTorch, Recorder, recording, trace_gradients
from harness.capture.kernels.registry import Kernel
from harness.capture.whole_calls import thread
from harness.capture.whole_check import Listener, Steps, WholeCall
from harness.core import FORMATS, FP32, Format, Reason, counted, first_sentence
from harness.numerics import round_to, thresholds
from harness.ops import NotChecked, OpError, ScriptCheck, why_not_checked
from harness.saved_calls import dtype_name
from harness.torch_runtime import explain_torch_error, has_tf32


class ReferenceFailed(Exception):
    """Its text completes "The reference of the kernel cannot be used, because …"."""


_CANCELLED_ROUNDOFFS = 16
_CANCELLED = (
    "That is within fp32's rounding of the other inputs times their gradients, so the backward probably "
    "takes this gradient as a difference of much larger terms."
)


class KernelCall(WholeCall):
    def __init__(self, kernel: Kernel, args: Any, kwargs: Any, listener: Listener) -> None:
        operands = named_operands(arguments := kernel.arguments(args, kwargs))
        super().__init__(kernel.name, list(operands.values()), listener)
        self._kernel, self._names = kernel, list(operands)
        self._numbers = {id(x): number for number, x in enumerate(operands.values())}
        self._has_inner_hooks = has_inner_hooks(arguments)
        self._autocast = autocast_dtype(self.device)
        self.may_give_no_gradient = False
        """Whether the kernel need not give a gradient to each input that requires one."""

    def call(self, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """`run` is the kernel itself."""
        with signals.Held():
            inputs = self._take(args, kwargs)
            steps, boundary = self.copy_inputs(inputs, self._kernel, inputs), Boundary(inputs)
            expected = steps.attempt(self._trace)
            if signals.is_interrupted():
                return None  # The program gets the handler's exception in place of a result.
            outputs = self.run(lambda: run(*args, **kwargs), inputs, _tensors)
            values = _values(outputs)
            steps.attempt(lambda: self._require_same_keys(outputs))
            steps.report(steps.attempt(lambda: self._check_results(*expected, values=values, inputs=inputs)))
            results = _tensors(outputs) + inputs
            nodes, is_closed = boundary.nodes_of(results)
            if nodes and self.differentiated:
                # The numbers count all the values that were returned, and then the inputs.
                self._places = [n for n, y in enumerate(values + inputs) if isinstance(y, Tensor)]
                self.hook_backward(nodes, boundary, results, steps)
                if is_closed:
                    self.own_backward(nodes)
            return outputs

    def why_not_checked(self, error: Exception) -> Reason:
        if not isinstance(error, ReferenceFailed):
            return why_not_checked(error)
        self.listener.note(f"The reference of {self.name} could not be used, because {error}.")
        return "reference_failed"

    def _plain(self, inputs: list[Tensor]) -> list[Any]:
        """All that the reference returns, and then its inputs."""
        args, kwargs = _filled(self._arguments, inputs)
        with _reference_errors(), torch.autocast("cpu", self._autocast, enabled=bool(self._autocast)):
            outer, thread.replaced = thread.replaced, set()
            try:
                outputs = self._kernel.call_plain(args, kwargs)
                self._keys = _keys(outputs)
                return [*_values(outputs), *inputs]
            finally:
                thread.replaced = outer

    def _require_same_keys(self, outputs: Any) -> None:
        """Values are paired by their order."""
        if self._keys and (keys := _keys(outputs)) and keys != self._keys:
            raise ReferenceFailed(f"it returns the keys {self._keys}, and the kernel returns {keys}")

    def dry_run(self, args: Any, kwargs: Any) -> tuple[TracedGraph, list[Any]]:
        """Runs only the reference, on the CPU. Returns its graph, and its outputs followed by its inputs."""
        inputs = self._take(args, kwargs)
        self.before = [to_cpu(x) for x in inputs]
        with self.running():
            recorder, values = self._trace()
        return recorder.traced([]), values

    def _take(self, args: Any, kwargs: Any) -> list[Tensor]:
        self._arguments = with_operands((args, kwargs), lambda x: _Operand(self._numbers[id(x)]))
        return list(named_operands(self._kernel.arguments(args, kwargs)).values())

    def _trace(self) -> tuple[Recorder, list[Any]]:
        with torch.inference_mode(False), torch.no_grad():
            inputs = [x.clone() for x in self.before]
            with recording(inputs) as recorder:
                return recorder, self._plain(inputs)

    @np.errstate(all="ignore")  # An output from `empty` may hold any bits.
    def _check_results(
        self, recorder: Recorder, expected: list[Any], *, values: list[Any], inputs: list[Tensor]
    ) -> OpError | None:
        expected, plain_inputs = (
            expected[: len(expected) - len(inputs)],
            expected[len(expected) - len(inputs) :],
        )
        if len(values) != len(expected):
            raise ReferenceFailed(
                f"it returns {counted(len(expected), 'value')}, and the kernel returns {len(values)}"
            )
        names, got = [], []
        for number, (y, plain) in enumerate(zip(values, expected, strict=True)):
            where = f"its output {number}" if len(values) > 1 else "its output"
            if isinstance(plain, Tensor) or (isinstance(plain, float) and plain in recorder.numbers):
                if not isinstance(y, (Tensor, float, int)):
                    return OpError("wrong_shape", f"In {where}: There is no tensor, but {type(y).__name__}.")
                names.append(
                    recorder.name_of(plain) if isinstance(plain, Tensor) else recorder.numbers[plain]
                )
                y = to_cpu(y) if isinstance(y, Tensor) else torch.tensor(y)
                got.append(Actual(y, where, self._lost_dtype(y, plain), f"outputs[{number}]"))
            elif isinstance(y, Tensor) or (isinstance(plain, float) and y != plain):
                raise ReferenceFailed(f"it gives no tensor for {where}")
            elif tensors_in(getattr(plain, "__dict__", None)):
                raise ReferenceFailed(f"it returns tensors in a {type(plain).__name__}, and not in a tuple")
            elif isinstance(plain, int) and y != plain:
                return OpError("wrong_values", f"In {where}: It is {y} (expected {plain}).")
        traced = recorder.traced(names)
        if not (got or traced.writes):
            raise ReferenceFailed("it returns no tensor, and writes to none")
        check = GraphCheck(traced, self.before + traced.constants)
        after, overwritten = dict(enumerate(got)), None
        for number, x in enumerate(map(to_cpu, inputs)):
            before, place = to_host(self.before[number]).wide(), len(got) + number
            # A buffer that is used again may already hold what the reference writes to it.
            is_written = storage_id(plain_inputs[number]) in recorder.written and not np.isnan(before).all()
            if is_written or not np.array_equal(check.run.exact[place], before, equal_nan=True):
                after[place] = Actual(
                    x, f"{self._names[number]}, which it writes to", source=f"inputs[{number}]"
                )
            elif not overwritten and not np.isnan(before).all():  # Scratch memory may have held NaN before.
                overwritten = self._overwritten(number, x)
        wrong = self._judge(check, traced, after)
        computed = {name for name in recorder.numbers.values() if name.startswith("t")} - set(names)
        if computed and wrong and wrong.code == "wrong_values":
            raise ReferenceFailed("it reads a float with item(), which hides that value's rounding error")
        if any(error and error.is_backend_error for error in (wrong, overwritten)):
            if traced.writes and len(set(map(storage_id, inputs))) < len(inputs) and not _are_apart(inputs):
                raise NotChecked("shared_memory")
            return wrong if wrong and wrong.is_backend_error else overwritten
        _require_decisive(check, after)
        return wrong

    def _overwritten(self, number: int, x: Tensor) -> OpError | None:
        before, after = to_host(self.before[number]).values(), to_host(x).values()
        if before.shape != after.shape or np.array_equal(before, after, equal_nan=True):
            return None
        count = int(((before != after) & ((before == before) | (after == after))).sum())
        return OpError(
            "stray_write",
            f"It changed {counted(count, 'element')} of {self._names[number]}, which its reference only "
            "reads. If it is meant to use that memory, let the reference end by filling it with NaN.",
            ScriptCheck(f"changed({number})", (0,)),
        )

    def _lost_dtype(self, y: Tensor, plain: Any) -> str | None:
        """The reference's dtype, if the kernel's is of another kind, or less precise than the inputs too."""
        if not isinstance(plain, Tensor):
            return None
        got, expected = (FORMATS.get(dtype_name(x.dtype)) for x in (y, plain))
        digits = min(expected.digits if expected else FP32.digits, self.narrowest(self._autocast).digits)
        is_lost = y.is_floating_point() != plain.is_floating_point() or (got and got.digits < digits)
        return dtype_name(plain.dtype) if is_lost else None

    def _judge(
        self, check: GraphCheck, traced: TracedGraph, got: dict[int, Actual], nudged: tuple[int, ...] = ()
    ) -> OpError | None:
        # Triton's `dot` uses TF32 by default, whatever torch's flags say.
        allowed = self.allowed_in(traced) | ({"TF32"} if has_tf32(torch.device(self.device)) else set())
        errors = Errors(frozenset(allowed), nudged=nudged)  # type: ignore[arg-type]
        wrong = check.first_error(got, errors)
        if wrong and wrong.code == "wrong_values" and self._has_inner_hooks:
            raise ReferenceFailed("its values differ, and it runs without the hooks of the submodules")
        if not wrong or wrong.code != "wrong_values":
            return wrong
        narrowest = self.narrowest(self._autocast)
        if self._is_downcast(got[wrong.result].value, narrowest):
            return replace(
                wrong, detail=f"{wrong.detail} It is in fp32, but was rounded to {narrowest.name}."
            )
        cheap = check.first_error(got, replace(errors, cheap=narrowest))
        if cheap and cheap.is_backend_error:
            return wrong if cheap.result == wrong.result else cheap
        cause = (
            f"That is normal for a kernel that keeps its steps in {narrowest.name}, or computes a function "
            "such as expm1 from exp. Its reference is more precise."
        )
        return OpError("cheaper_arithmetic", f"{wrong.detail} {cause}")

    def _is_downcast(self, y: Tensor, narrow: Format) -> bool:
        """Whether a kernel that takes and gives fp32, as for a state, has kept only 16 bits of it."""
        if narrow == FP32 or y.dtype != torch.float32 or y.dtype not in [x.dtype for x in self.before]:
            return False
        values = to_host(y).wide().reshape(-1)
        return (
            len(np.unique(values)) >= thresholds.NOISE_ELEMENTS and (round_to(narrow, values) == values).all()
        )

    def check_gradients(self, steps: Steps, gradients: Gradients) -> None:
        def find_error() -> OpError | None:
            given = {self._places[number]: grad for number, grad in gradients.given.items()}
            traced = trace_gradients(self._plain, self.before, self.differentiated, given)
            check = GraphCheck(traced, [*self.before, *given.values(), *traced.constants])
            got = {
                place: Actual(
                    gradients.got[n] if n in gradients.got else torch.zeros_like(self.before[n]),
                    f"the gradient of {self._names[n]}{'' if n in gradients.got else ', which is missing'}",
                    source=f"gradients[{n}]",
                )
                for place, n in enumerate(self.differentiated)
                if n not in gradients.not_wanted and (n in gradients.got or not self.may_give_no_gradient)
            }
            wrong = self._judge(check, traced, got, self.differentiated)
            while wrong and wrong.code == "wrong_values" and self._is_cancellation(check, got, wrong.result):
                del got[wrong.result]
                warning = OpError("cheaper_arithmetic", f"{wrong.detail} {_CANCELLED}")
                wrong = self._judge(check, traced, got, self.differentiated) or warning
            is_wrong = wrong and wrong.code in ("wrong_values", "not_finite")
            return replace(wrong, code="wrong_gradient") if wrong and is_wrong else wrong

        steps.report(steps.attempt(find_error))

    def _is_cancellation(self, check: GraphCheck, got: dict[int, Actual], place: int) -> bool:
        """A chunked recurrence gets its decay's gradient as a difference of sums of input × gradient."""
        exact = check.run.exact
        others = (
            to_host(self.before[n]).wide() * exact[x] for x, n in enumerate(self.differentiated) if x != place
        )
        terms = max((float(np.abs(products).max(initial=0)) for products in others), default=0.0)
        error = np.abs(to_host(got[place].value).wide() - exact[place]).max(initial=0)
        return bool(error <= _CANCELLED_ROUNDOFFS * FP32.roundoff * terms < np.inf)


class _Operand(int):
    """Stands for one of the call's tensors, in arguments that are kept for the backward pass."""


def _filled(value: Any, inputs: Sequence[Tensor]) -> Any:
    return with_operands(value, lambda x: inputs[x], _Operand)


def _values(outputs: Any) -> list[Any]:
    return [] if outputs is None else tree_flatten(outputs)[0]


def _keys(outputs: Any) -> list[Any]:
    return list(outputs) if isinstance(outputs, dict) else []


def _tensors(outputs: Any) -> list[Tensor]:
    return [y for y in _values(outputs) if isinstance(y, Tensor)]


def _are_apart(tensors: Sequence[Tensor]) -> bool:
    """Whether no two tensors span the same memory."""
    ends = (sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True)) + 1 for x in tensors)
    spans = sorted(
        (x.data_ptr(), x.data_ptr() + end * x.element_size()) for x, end in zip(tensors, ends, strict=True)
    )
    return all(first[1] <= second[0] for first, second in itertools.pairwise(spans))


@contextlib.contextmanager
def _reference_errors() -> Iterator[None]:
    try:
        yield
    except NotPlainTorch as error:
        raise ReferenceFailed(str(error)) from error
    except Exception as error:
        if isinstance(error, NotChecked) or explain_torch_error(error).cause == "out_of_memory":
            raise
        cause = f"{type(error).__name__}: {first_sentence(str(error)).rstrip('.')}"
        raise ReferenceFailed(f"it raised an error on the CPU ({cause})") from error


@np.errstate(all="ignore")
def _require_decisive(check: GraphCheck, got: dict[int, Actual]) -> None:
    """Raises `NotChecked` if the results were accepted only because nearly any would be."""
    has_numbers = not got
    for number, actual in got.items():
        exact, y = check.run.exact[number], to_host(actual.value).wide()
        has_numbers |= not exact.size or not (np.isnan(exact) & ~np.isnan(y)).all()
        if actual.value.is_floating_point() and (finite := np.isfinite(exact) & np.isfinite(y)).any():
            error, size = (np.linalg.norm(x[finite]) for x in (y - exact, exact))
            if error > thresholds.DECISIVE_SHARE * size > FORMATS["fp16"].smallest_normal:
                raise NotChecked("ill_conditioned")
    if not has_numbers:
        raise ReferenceFailed("it gives only NaN")
