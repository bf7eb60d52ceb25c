"""The result of checking one call of an op or of a compiled graph, as plain data that can be pickled."""

import logging
from dataclasses import dataclass, field
from typing import Literal

from harness.core import Code, Kind, OpStatus, Reason, Severity
from harness.numerics import Shortcut
from harness.ops.measured import Measured
from harness.torch_runtime import explain_torch_error

GRAPH = "torch.compile"
"""Used as the op's name when a whole compiled graph was checked."""

_KIND_AND_SUMMARY: dict[Code, tuple[Kind, str]] = {
    "wrong_values": ("mismatch", "is wrong"),
    "wrong_shape": ("mismatch", "is wrong"),
    "wrong_shape_or_dtype": ("mismatch", "is wrong"),
    "bad_index_accepted": ("mismatch", "accepts an out-of-range index"),
    "stray_write": ("mismatch", "writes outside its output"),
    "rounded_through_fp32": ("mismatch", "is wrong"),
    "repeated_index": ("mismatch", "is wrong"),
    "bad_call_accepted": ("mismatch", "accepts an out-of-range index"),
    "wrong_gradient": ("mismatch", "has a wrong gradient"),
    "uninitialised_read": ("nondeterministic", "reads uninitialised memory"),
    "saved_tensor_overwritten": ("mismatch", "reads an overwritten tensor"),
    "recomputed_differently": ("mismatch", "is recomputed differently"),
    "early_read": ("nondeterministic", "does not wait for a non-blocking copy"),
    "stream_race": ("nondeterministic", "races with another stream"),
    "zero_vector_nan": ("non_finite", "gives NaN"),
    "index_out_of_range": ("invalid_token", "gives an impossible result"),
    "zero_probability_draw": ("invalid_token", "gives an impossible result"),
    "beyond_range": ("precision", "is far from fp64"),
    "fallback": ("unsupported_op", "falls back to the CPU"),
    "not_finite": ("non_finite", "gives NaN or infinity"),
    "nan_in_fp64_too": ("non_finite", "gives NaN"),
    "impossible_result": ("invalid_token", "gives an impossible result"),
    "biased_draws": ("invalid_token", "is biased"),
    "cheaper_arithmetic": ("precision", "loses precision"),
    "overflow": ("overflow", "overflows"),
    "unsupported": ("unsupported_op", "is not supported"),
    "raised": ("crash", "raises an error"),
    "crash": ("crash", "crashes the process"),
    "timeout": ("timeout", "hangs"),
}
NOT_BACKEND_ERRORS: tuple[Code, ...] = ("cheaper_arithmetic", "overflow", "nan_in_fp64_too", "beyond_range")

REASONS: dict[Reason, str] = {
    "no_reference": "the CPU cannot run it in fp64",
    "custom_op": "it is a custom op, so Crosscheck does not know what it should compute",
    "tensor_type": "its tensors are nested, a subclass, or in a format that this check cannot read",
    "unspecified": "torch does not specify its result for these inputs",
    "unknown_distribution": "Crosscheck does not know the distribution of its random values",
    "hidden_randomness": "it draws random numbers and does not return them, as dropout inside a kernel does",
    "higher_order": "it is a higher-order op, which runs other code",
    "collective": "it exchanges tensors with other processes",
    "control_flow": "it has control flow, hooks, or sizes that depend on values",
    "shared_memory": "its inputs or outputs share memory in a way that cannot be replayed",
    "cuda_graph": "it was captured into a CUDA graph",
    "old_torch": "this torch cannot compile a watched program",
    "invalid_call": "the program called it with invalid arguments",
    "out_of_memory": "the check ran out of memory",
    "internal_error": "the check failed with an error in Crosscheck",
    "device_error": "the device raised an error",
    "unknown_node": "Crosscheck has no reference for this ggml op",
    "nan_input": "its inputs held NaN, and ggml does not specify its result then",
    "unknown_arithmetic": "its kernel may requantise an operand in a way that Crosscheck does not model",
    "not_sampled": "the time budget allowed only a sample of the calls",
    "weight_changed": "its weight changed before it could be checked, though no op was meant to write to it",
    "interrupted": "a signal handler of the program interrupted the check",
    "queued": "the process ended while it waited to be checked",
    "thread": "it is a thread that was already running when the watch began, and could not be watched",
    "outside_write": "no watched op made this change, so it is a kernel from outside ATen, or a stray write",
    "triton_kernel": "it is a Triton kernel, and has no reference",
    "reference_failed": "its reference could not be used",
    "ill_conditioned": "rounding changes its result so much that a wrong one could pass",
    "no_derivative": "its forward is not plain torch, so its gradient is not known",
    "refused": "the kernel raised an error for this variation of its example",
    "second_order": "it is a backward pass through a kernel, after one with create_graph=True",
    "unexplained": "no check vouches for it, and rounding may or may not explain the distance there",
    "other_work": "rounding had made the two runs do different work by then",
    "other_process": "only one run has it, or it belongs to a pool, whose tasks go to any process",
}
"""Each completes "Not checked, because …"."""


@dataclass(frozen=True)
class ScriptCheck:
    """How a repro script can detect the error without Crosscheck."""

    observed: str
    """Source code for an array. It may use `result`, the operands `x0`, `x1`, …, and `host(tensor)`."""
    expected: tuple[float, ...]
    tolerance: float = 0.0
    helper: str = ""
    """The source of a function that `observed` calls."""


@dataclass(frozen=True)
class OpError:
    code: Code
    detail: str
    """Full sentences that say what is wrong."""
    script_check: ScriptCheck | None = None
    own_error: float | None = None
    result: int = 0
    """For a graph: the index of the wrong tensor in its outputs followed by its inputs."""
    cause: Literal["infinite_input", "fp16_range", "inner_overflow", "out_of_memory"] | Shortcut | None = None
    exception: str | None = None
    """For a call that raised: the exception's type and first words, to tell one exception from another."""
    value: float | None = None
    """For an overflow: the largest magnitude that did not fit."""
    hits: int = 0
    chances: int = 0
    """For a bug that occurs at random: how often it occurred (`hits`), and how often it could have."""

    @property
    def kind(self) -> Kind:
        return "precision" if self.code == "wrong_values" and self.cause else _KIND_AND_SUMMARY[self.code][0]

    @property
    def is_backend_error(self) -> bool:
        """False if a correct backend may give this result too, as with an overflow."""
        return self.code not in NOT_BACKEND_ERRORS

    @property
    def severity(self) -> Severity:
        """An overflow inside a kernel is an error, since the right result fits the dtype and is lost."""
        could_not_run = self.code == "unsupported" or self.cause == "out_of_memory"
        is_error = (self.is_backend_error and not could_not_run) or self.cause == "inner_overflow"
        return "error" if is_error else "warning"

    @property
    def text(self) -> str:
        """To be written after the op's name."""
        return f"{_KIND_AND_SUMMARY[self.code][1]}. {self.detail}"


class NotChecked(Exception):
    def __init__(self, reason: Reason) -> None:
        self.reason = reason


class DeviceError(NotChecked):
    """A device runs ops later, so it may raise an op's `error` only when a tensor is read.

    The program must get that error, since the device may not raise it a second time.
    """

    def __init__(self, error: Exception) -> None:
        super().__init__("device_error")
        self.error = error


def why_not_checked(error: Exception) -> Reason:
    if isinstance(error, NotChecked):
        return error.reason
    if explain_torch_error(error).cause == "out_of_memory":
        return "out_of_memory"
    logging.getLogger("crosscheck").debug("A check failed.", exc_info=error)
    return "internal_error"


@dataclass(frozen=True)
class OpVerdict:
    """The call was correct if `wrong` and `not_checked` are both None."""

    op: str
    device: str
    dtype: str
    wrong: OpError | None = None
    not_checked: Reason | None = None
    measured: Measured = field(default_factory=Measured, compare=False)

    @property
    def is_backend_error(self) -> bool:
        return self.wrong is not None and self.wrong.is_backend_error

    @property
    def status(self) -> OpStatus:
        if self.wrong and self.wrong.is_backend_error:
            return "unsupported" if self.wrong.code == "unsupported" else "wrong"
        return "unchecked" if self.not_checked else "right"

    @property
    def headline(self) -> str:
        """For example, "aten.mm is wrong on mps in fp16"."""
        assert self.wrong
        where = f"{self.device} in {self.dtype}" if self.dtype else self.device
        return f"{self.op} {_KIND_AND_SUMMARY[self.wrong.code][1]} on {where}"
