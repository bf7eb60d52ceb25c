"""What is said of one op or one compiled graph. It is plain data, and crosses pipes."""

from dataclasses import dataclass
from typing import Literal

from harness.core import Code, Kind

KINDS: dict[Code, Kind] = {
    "not_finite": "non_finite",
    "nan_in_fp64_too": "non_finite",
    "impossible_result": "invalid_token",
    "biased_draws": "invalid_token",
    "cheaper_arithmetic": "precision",
    "overflow": "overflow",
    "unsupported": "unsupported_op",
    "raised": "crash",
    "crash": "crash",
    "timeout": "timeout",
}
"""Any other code is a mismatch."""

NOT_BACKEND_ERRORS: tuple[Code, ...] = ("cheaper_arithmetic", "overflow", "nan_in_fp64_too")


@dataclass(frozen=True)
class ScriptCheck:
    """How a script can see the fault by itself."""

    observed: str
    """Source for an array, in terms of `result`, the operands `x0`, `x1`, …, and `host`, which reads one."""
    expected: tuple[float, ...]
    tolerance: float = 0.0


@dataclass(frozen=True)
class OpError:
    code: Code
    text: str
    """Why it is wrong. It follows the op's name."""
    own_error: float | None = None
    evidence: ScriptCheck | None = None
    result: int = 0
    """Of a graph's outputs and then its inputs, which one."""
    cause: Literal["infinite_input", "out_of_memory"] | None = None
    exception: str | None = None
    """For a call that raised: its type and first words, which tell one exception from another."""


class NotChecked(Exception):
    """The argument says why."""

    @classmethod
    def from_error(cls, error: Exception) -> "NotChecked":
        return error if isinstance(error, cls) else cls(f"judging it raised {type(error).__name__}")


@dataclass(frozen=True)
class OpVerdict:
    """One call. It was right if it has neither `wrong` nor `not_checked`."""

    op: str
    device: str
    dtype: str
    wrong: OpError | None = None
    not_checked: str | None = None


GRAPH = "torch.compile"
"""What stands for the op, where a compiled graph was judged."""

FAILED_CALL_FILE, PENDING_CALL_FILE = ".suspect", ".trail"
"""Passed from a watched program to whoever finishes its results, and then removed."""
