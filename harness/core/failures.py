"""Why a candidate could not go on."""

from dataclasses import astuple, dataclass, field
from typing import Any, Literal

from harness.core.results import Kind, Verdict


@dataclass(eq=False)
class EngineFailure(Exception):
    """The candidate could not go on. This is a result of the check, not a bug in Crosscheck."""

    verdict: Verdict
    kind: Kind
    detail: str
    """Completes a sentence that starts with the device, as in "ran out of memory"."""
    op: str | None = None
    files: dict[str, str] = field(default_factory=dict)
    """Evidence to save with the results, by name."""
    cause: Literal["exception", "out_of_memory"] | None = None
    """For a crash that the process survived."""
    site: str | None = None
    """The `nn.Module` or the ggml node that was running."""
    layer: int | None = None
    """Only for a node."""

    def __str__(self) -> str:
        return self.detail

    def __reduce__(self) -> tuple[Any, ...]:
        return EngineFailure, astuple(self)

    @staticmethod
    def raised(description: str) -> "EngineFailure":
        return EngineFailure("crash", "crash", f"raised {description}", cause="exception")

    @staticmethod
    def out_of_memory() -> "EngineFailure":
        detail = "ran out of memory. Free some, or try a smaller model or dtype."
        return EngineFailure("crash", "crash", detail, cause="out_of_memory")

    @staticmethod
    def unsupported(detail: str, op: str | None = None) -> "EngineFailure":
        return EngineFailure("unsupported", "unsupported_op", detail, op)

    @staticmethod
    def unavailable(reason: str) -> "EngineFailure":
        return EngineFailure("unavailable", "crash", reason)
