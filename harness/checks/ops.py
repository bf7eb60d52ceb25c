"""Runs every probe on one device, and goes on in a new worker whenever one is lost."""

import contextlib
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from harness.backends import EngineCall, Host
from harness.checks.base import Progress
from harness.core import EngineFailure, Finding, Kind, OpResult, OpStatus, Severity
from harness.ops import (
    PROBES,
    Answer,
    Call,
    CallFacts,
    KnownBug,
    Probe,
    ProbeCase,
    ProbeFailure,
    Task,
    failures,
    generated,
)

GENERATED_CASES = {"quick": 6, "deep": 200}
_SHORT = 4097
"""Cases up to this width are called twice, on new values: a first call may differ from a later one."""
_WARNINGS = ("unsupported_op", "precision")
_ATEN = {
    "normalize": None,
    "layer_norm": "native_layer_norm",
    "group_norm": "native_group_norm",
    "to": "_to_copy",
}


@dataclass(frozen=True)
class ProbeSettings:
    depth: str = "quick"
    known: Sequence[KnownBug] = ()
    strict: bool = False
    rows: frozenset[tuple[str, str]] = frozenset()
    """If given, only these pairs of op and dtype are probed."""


@dataclass
class _OpTally:
    cases: int = 0
    findings: dict[tuple[str, str | None], Finding] = field(default_factory=dict)
    """The first of each code, by code and known bug."""

    def result(self, op: str, dtype: str) -> OpResult:
        codes = {code for code, _ in self.findings}
        wrong = [each for each in self.findings.values() if each.kind not in _WARNINGS]
        status: OpStatus = "right" if self.cases else "unchecked"
        if codes - {"cheaper_arithmetic"}:
            status = "wrong" if wrong else "unsupported" if "unsupported" in codes else "fallback"
        first = min(
            self.findings.values(), key=lambda each: (each not in wrong, bool(each.known_bug)), default=None
        )
        return OpResult(
            op,
            dtype,
            status,
            self.cases,
            first.message if first else None,
            first.known_bug if first else None,
        )


class Prober:
    def __init__(
        self,
        connect: Callable[[], contextlib.AbstractContextManager[Host]],
        device: str,
        settings: ProbeSettings,
        seed: int,
    ) -> None:
        """`connect` gives a new worker's host, with the device started. What it raises ends the probing."""
        self._connect, self._device, self._settings, self._seed = connect, device, settings, seed
        self._torch: str | None = None
        self._rows: dict[tuple[str, str], _OpTally] = {}
        self.calls: dict[str | Finding | None, list[EngineCall]] = {}
        """For each finding, the call that showed it."""
        self._connection = contextlib.ExitStack()
        self._host: Host | None = None

    def results(self) -> tuple[OpResult, ...]:
        return tuple(row.result(*key) for key, row in self._rows.items())

    def findings(self) -> list[Finding]:
        return [finding for row in self._rows.values() for finding in row.findings.values()]

    def run(self, dtypes: Sequence[str], progress: Progress) -> None:
        work = [(probe, dtype) for probe in PROBES for dtype in dtypes if dtype in probe.dtypes]
        work = [
            (probe, dtype)
            for probe, dtype in work
            if not self._settings.rows or (probe.op, dtype) in self._settings.rows
        ]
        self._rows = {(probe.op, dtype): _OpTally() for probe, dtype in work}
        count = GENERATED_CASES[self._settings.depth]
        # One stream of cases is dealt out, so that a quick run of all probes still meets many.
        pool = generated(max(count, 120), self._seed)
        with self._connection:
            for number, (probe, dtype) in enumerate(work):
                progress(f"probing {probe.op} in {dtype}", number / len(work))
                rng = np.random.default_rng([self._seed, zlib.crc32(f"{probe.op} {dtype}".encode())])
                self._probe(
                    probe,
                    dtype,
                    probe.cases([pool[each] for each in rng.permutation(len(pool))[:count]]),
                    rng,
                )

    def _probe(self, probe: Probe, dtype: str, cases: Sequence[ProbeCase], rng: np.random.Generator) -> None:
        for case in cases:
            for later in range(1 + (case.width <= _SHORT and not probe.only)):
                task = probe.task(case, dtype, int(rng.integers(1 << 31)))
                answer = self._ask(task.call)
                if isinstance(answer, EngineFailure):
                    found = [_stopped(answer, probe.optional)]
                else:
                    self._rows[probe.op, dtype].cases += 1
                    found = _judged(probe, case, dtype, task, answer)
                for failure in found:
                    self._note(probe, dtype, failure, task.call, CallFacts.of(task.call, case, bool(later)))
                if isinstance(answer, EngineFailure) and answer.verdict != "unsupported":
                    return  # Each further case could cost a worker.

    def _ask(self, call: Call) -> Answer | EngineFailure:
        if self._host is None:
            self._host = self._connection.enter_context(self._connect())
            self._torch = self._host.survey(()).versions.get("torch")
        try:
            return self._host.call_op(call)
        except EngineFailure as failure:
            if failure.verdict != "unsupported":
                self._connection.close()
                self._host = None
            return Answer(refused=True) if call.must_refuse and failure.verdict == "crash" else failure

    def _note(self, probe: Probe, dtype: str, failure: ProbeFailure, call: Call, facts: CallFacts) -> None:
        kind: Kind = failure.kind
        covering = (
            bug
            for bug in self._settings.known
            if bug.covers(probe.op, self._device, dtype, self._torch, failure, facts)
        )
        link = next((bug.link for bug in covering), None)
        severity: Severity = (
            "warning" if kind in _WARNINGS or (link and not self._settings.strict) else "error"
        )
        message = f"{probe.op} in {dtype}: {failure.text.rstrip('.')}. The call: {facts}."
        name = probe.op.split()[0]
        aten = _ATEN.get(name, name)
        finding = Finding(
            kind,
            severity,
            message + (f" This is a known bug: {link}" if link else ""),
            op=f"aten.{aten}" if aten else None,
            check="ops",
            phase=f"probing {probe.op} in {dtype}",
            code=failure.code,
            known_bug=link,
            probe=probe.op,
            dtype=dtype,
        )
        if self._rows[probe.op, dtype].findings.setdefault((failure.code, link), finding) is finding:
            self.calls[finding] = [EngineCall(Host.call_op, (call,))]


def _stopped(failure: EngineFailure, optional: bool) -> ProbeFailure:
    text = f"the device {failure.detail}"
    if failure.verdict == "unsupported" or (optional and failure.cause == "exception"):
        return ProbeFailure("unsupported", text, "unsupported_op")
    return ProbeFailure("timeout" if failure.kind == "timeout" else "crash", text, failure.kind)


def _judged(probe: Probe, case: ProbeCase, dtype: str, task: Task, answer: Answer) -> list[ProbeFailure]:
    found = failures(task, answer)
    if (
        found
        and answer.shortcuts
        and not failures(probe.task(case, dtype, task.call.seed, answer.shortcuts), answer)
    ):
        text = f"its error is within that of {' or '.join(sorted(answer.shortcuts))}, which the flags allowed"
        found = [ProbeFailure("cheaper_arithmetic", text, "precision")]
    return found + [ProbeFailure("fallback", "it falls back to the CPU", "unsupported_op")] * answer.fell_back
