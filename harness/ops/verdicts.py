"""The result of checking one call of an op or of a compiled graph, as plain data that can be pickled."""

from dataclasses import dataclass
from typing import Any, Literal

from harness.core import Code, Kind

GRAPH = "torch.compile"
"""Used as the op's name when a whole compiled graph was checked."""

_KIND_AND_SUMMARY: dict[Code, tuple[Kind, str]] = {
    "wrong_values": ("mismatch", "is wrong"),
    "wrong_shape": ("mismatch", "is wrong"),
    "stray_write": ("mismatch", "writes outside its view"),
    "bad_call_accepted": ("mismatch", "accepts an out-of-range index"),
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
KINDS = {code: kind for code, (kind, _) in _KIND_AND_SUMMARY.items()}
NOT_BACKEND_ERRORS: tuple[Code, ...] = ("cheaper_arithmetic", "overflow", "nan_in_fp64_too")


@dataclass(frozen=True)
class ScriptCheck:
    """How a repro script can detect the error without Crosscheck."""

    observed: str
    """Source code for an array. It may use `result`, the operands `x0`, `x1`, …, and `host(tensor)`."""
    expected: tuple[float, ...]
    tolerance: float = 0.0


@dataclass(frozen=True)
class OpError:
    code: Code
    detail: str
    """Full sentences that say what is wrong."""
    script_check: ScriptCheck | None = None
    own_error: float | None = None
    result: int = 0
    """For a graph: the index of the wrong tensor in its outputs followed by its inputs."""
    cause: Literal["infinite_input", "out_of_memory"] | None = None
    exception: str | None = None
    """For a call that raised: the exception's type and first words, to tell one exception from another."""

    @property
    def text(self) -> str:
        """To be written after the op's name."""
        return f"{_KIND_AND_SUMMARY[self.code][1]}. {self.detail}"


class NotChecked(Exception):
    """The argument is the reason. It completes "Not checked, because …"."""

    @classmethod
    def from_error(cls, error: Exception) -> "NotChecked":
        return error if isinstance(error, cls) else cls(f"the check raised {type(error).__name__}")


@dataclass(frozen=True)
class OpVerdict:
    """The call was correct if `wrong` and `not_checked` are both None."""

    op: str
    device: str
    dtype: str
    wrong: OpError | None = None
    not_checked: str | None = None

    @property
    def headline(self) -> str:
        """For example, "aten.mm is wrong on mps in fp16"."""
        assert self.wrong
        where = f"{self.device} in {self.dtype}" if self.dtype else self.device
        return f"{self.op} {_KIND_AND_SUMMARY[self.wrong.code][1]} on {where}"


def common_gain(got: Any, exact: Any, tolerance: Any) -> float | None:
    """The one factor that explains all these wrong values, if any. Takes fp64 arrays or tensors."""
    gain = float((got * exact).sum() / (exact * exact).sum())
    return gain if len(got) > 1 and (abs(got / gain - exact) <= tolerance).all() else None
