"""What is said of one op or one compiled graph. It is plain data, and crosses pipes."""

from dataclasses import dataclass
from typing import Literal

from harness._results import Kind

Symptom = Literal[
    "wrong values",
    "not finite",
    "wrong shape",
    "stray write",
    "impossible result",
    "biased draws",
    "bad call accepted",
    "cheaper arithmetic",
    "overflow",
    "own NaN",
    "unsupported",
    "raised",
    "crash",
    "timeout",
]

KINDS: dict[Symptom, Kind] = {
    "not finite": "non_finite",
    "own NaN": "non_finite",
    "impossible result": "invalid_token",
    "biased draws": "invalid_token",
    "cheaper arithmetic": "precision",
    "overflow": "overflow",
    "unsupported": "unsupported_op",
    "raised": "crash",
    "crash": "crash",
    "timeout": "timeout",
}
"""Any other symptom is a mismatch."""

NOT_THE_BACKENDS: tuple[Symptom, ...] = ("cheaper arithmetic", "overflow", "own NaN")


@dataclass(frozen=True)
class Evidence:
    """How a script can see the fault by itself."""

    observed: str
    """Source for an array, in terms of `result`, the operands `x0`, `x1`, …, and `host`, which reads one."""
    expected: tuple[float, ...]
    tolerance: float = 0.0


@dataclass(frozen=True)
class Wrong:
    symptom: Symptom
    text: str
    """Why it is wrong. It follows the op's name."""
    own_error: float | None = None
    evidence: Evidence | None = None
    result: int = 0
    """Of a graph's outputs and then its inputs, which one."""


class Unjudged(Exception):
    """The argument says why."""

    @classmethod
    def from_error(cls, error: Exception) -> "Unjudged":
        return error if isinstance(error, cls) else cls(f"judging it raised {type(error).__name__}")


@dataclass(frozen=True)
class Seen:
    """One call. It was right if it has neither `wrong` nor `unjudged`."""

    op: str
    device: str
    dtype: str
    wrong: Wrong | None = None
    unjudged: str | None = None


GRAPH = "torch.compile"
"""What stands for the op, where a compiled graph was judged."""

SUSPECT_FILE, TRAIL_FILE = ".suspect", ".trail"
"""Passed from a watched program to whoever finishes its results, and then removed."""
