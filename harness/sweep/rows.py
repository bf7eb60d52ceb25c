"""What happened in the cases of one op, as plain data, and the file that keeps finished rows."""

import contextlib
import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from harness.core import CHECK_FAILURES, DAMAGE, Code, Kind, Reason, from_json, to_json
from harness.ops import NOT_BACKEND_ERRORS, OpVerdict
from harness.sweep.cases import Case

PROGRESS_FOLDER = "unfinished-sweep"
WARNINGS = (*NOT_BACKEND_ERRORS, "unsupported", "fallback")
Activity = Literal["probing", "sweeping"]
RowKey = tuple[Activity, str, str]
_VERSION = 2


@dataclass(frozen=True)
class Problem:
    op: str
    code: Code
    kind: Kind
    text: str
    """Whole sentences that say what is wrong."""
    case: Case
    call: str
    """Describes the call that really ran."""
    known_bug: str | None = None
    is_fatal: bool = False
    """Whether the worker is dead, or its memory or device may be damaged."""

    @classmethod
    def of(cls, verdict: OpVerdict, case: Case, call: str, known_bug: str | None) -> "Problem":
        wrong = verdict.wrong
        assert wrong
        is_fatal = wrong.code in ("raised", "stray_write", "crash", "timeout")
        text = f"{verdict.headline}. {wrong.detail}"
        return cls(verdict.op, wrong.code, wrong.kind, text, case, call, known_bug, is_fatal)

    @property
    def cause(self) -> tuple[str, Code, str | None]:
        return self.op, self.code, self.known_bug


@dataclass
class Row:
    """What happened in one or more cases of one op in one dtype."""

    activity: Activity
    op: str
    dtype: str
    checked: int = 0
    not_checked: dict[Reason, int] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    """The first problem of each cause."""
    left_out: str | None = None
    """The reason to give if no call was checked."""
    left_out_reason: Reason | None = None

    @property
    def key(self) -> RowKey:
        return self.activity, self.op, self.dtype

    @property
    def was_cut_short(self) -> bool:
        """Whether more time or memory may give another result."""
        timed_out = any(problem.code == "timeout" for problem in self.problems)
        return timed_out or any(x in CHECK_FAILURES for x in (self.left_out_reason, *self.not_checked))

    def add(self, other: "Row") -> None:
        self.checked += other.checked
        self.left_out, self.left_out_reason = other.left_out, other.left_out_reason
        for reason, count in other.not_checked.items():
            self.add_not_checked(reason, count)
        for problem in other.problems:
            self.add_problem(problem)

    def add_not_checked(self, reason: Reason, count: int = 1) -> None:
        self.not_checked[reason] = self.not_checked.get(reason, 0) + count

    def add_problem(self, problem: Problem) -> None:
        if all(problem.cause != earlier.cause for earlier in self.problems):
            self.problems.append(problem)


class SavedRows:
    """Keeps each finished row on disk, so that an interrupted sweep can go on."""

    def __init__(self, folder: Path, *setup: object) -> None:
        """Rows are used again only with the same `setup`: the versions, the device and the options."""
        self._file = folder / f"{hashlib.sha256(repr((_VERSION, setup)).encode()).hexdigest()[:16]}.jsonl"

    def read(self) -> dict[RowKey, Row]:
        """Leaves out the rows that were cut short, so that they run again."""
        rows = []
        with contextlib.suppress(OSError):
            for line in self._file.read_bytes().splitlines():
                with contextlib.suppress(*DAMAGE):  # A line may be incomplete.
                    rows.append(from_json(json.loads(line), Row))
        return {row.key: row for row in rows if not row.was_cut_short}

    def add(self, row: Row) -> None:
        """On a full disk the sweep goes on, and the op only has to run again after an interruption."""
        line = json.dumps(json.loads(to_json(row)))
        with contextlib.suppress(OSError):
            self._file.parent.mkdir(exist_ok=True)
            with self._file.open("a", encoding="utf-8") as file:
                file.write(f"\n{line}")
