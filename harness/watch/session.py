"""Keeps count of a watched program's ops, and writes its results. It does not grow with the calls."""

import contextlib
import pickle
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from harness.backends import SIM_DEVICE, TORCH_BACKEND
from harness.core import (
    SCHEMA_VERSION,
    Finding,
    OpResult,
    OpStatus,
    Results,
    Run,
    Severity,
    describe_environment,
    save_results,
    status_of,
    with_verdict,
)
from harness.ops import FAILED_CALL_FILE, GRAPH, KINDS, NOT_BACKEND_ERRORS, OpCall, OpError, OpVerdict
from harness.watch import callsite

_SAVE_SECONDS = 5.0
_SOON_AFTER = 32
"""Calls. An overflow meets the norm or softmax that turns it into NaN within one block of a model."""
_FLOATS = ("fp32", "fp16", "bf16", "fp64")


class Session:
    def __init__(self, folder: Path, fault: str | None = None) -> None:
        self._folder, self._fault = folder, fault
        self._environment = describe_environment({"torch": str(torch.__version__)}, None)
        self._counts: Counter[tuple[str, str, str, OpStatus, str | None]] = Counter()
        self._findings: dict[tuple[str, str, str], Finding] = {}
        self._overflows: dict[str, tuple[int, Finding]] = {}
        """The latest in fp16 on each device, after how many calls it came."""
        self._kept: Severity | None = None
        self._lock = threading.RLock()
        self._saved = time.monotonic()

    def saw(self, seen: OpVerdict, op_call: Callable[[], OpCall] | None) -> None:
        wrong = seen.wrong
        status: OpStatus = "unchecked" if seen.not_checked else "right"
        if wrong and wrong.code not in NOT_BACKEND_ERRORS:
            status = "unsupported" if wrong.code == "unsupported" else "wrong"
        note = "it overflowed" if wrong and wrong.code == "overflow" else None
        with self._lock:
            self._counts[seen.device, seen.op, seen.dtype, status, seen.not_checked or note] += 1
            if (wrong and self._note(seen, wrong, op_call)) or time.monotonic() - self._saved > _SAVE_SECONDS:
                with contextlib.suppress(OSError):  # The last save reports it.
                    self.save(complete=False)

    def _note(self, seen: OpVerdict, wrong: OpError, op_call: Callable[[], OpCall] | None) -> bool:
        """Only the first of each code in each op is kept, and only the first NaN of all."""
        inherited = wrong.code in NOT_BACKEND_ERRORS
        key = (seen.device, "" if inherited else f"{seen.op} {seen.dtype}", wrong.code)
        if key in self._findings:
            return False
        if wrong.cause == "infinite_input" and seen.device in self._overflows:
            # An overflow is harmless until it does this.
            when, overflow = self._overflows[seen.device]
            if self._counts.total() - when <= _SOON_AFTER:
                message = f"{overflow.message} An infinity then became NaN in {seen.op}."
                self._findings[key] = replace(overflow, severity="error", message=message)
                return True

        warning = inherited or wrong.code == "unsupported" or wrong.cause == "out_of_memory"
        severity: Severity = "warning" if warning else "error"
        (own, library), module = callsite.lines(), callsite.module_path()
        place = ", ".join(filter(None, (own, module and f"in {module}", library and f"at {library}")))
        message = f"{place}: {seen.op} in {seen.dtype} {wrong.text}"
        finding = Finding(
            KINDS.get(wrong.code, "mismatch"),
            severity,
            message.removeprefix(": "),
            site=module,
            op=seen.op,
            check="ops",
            own_error=wrong.own_error,
            code=wrong.code,
            location=own or library,
        )
        if wrong.code == "overflow":
            if seen.dtype == "fp16":
                self._overflows[seen.device] = (self._counts.total(), finding)
            return False
        self._findings[key] = finding
        if op_call and not inherited and self._kept not in ("error", severity):
            self._kept = severity
            with contextlib.suppress(Exception):  # Without it there is no repro, and the program goes on.
                (self._folder / FAILED_CALL_FILE).write_bytes(pickle.dumps((finding, seen, op_call())))
        return True

    def save(self, complete: bool) -> None:
        with self._lock:
            devices = dict.fromkeys(key[0] for key in self._counts)
            runs = tuple(self._run(device) for device in devices)
            save_results(Results(SCHEMA_VERSION, self._environment, runs, complete), self._folder)
            self._saved = time.monotonic()

    def _run(self, device: str) -> Run:
        ops = tuple(
            OpResult(op, dtype, status, count, reason)
            for (its, op, dtype, status, reason), count in sorted(self._counts.items(), key=str)
            if its == device
        )
        dtypes: Counter[str] = Counter()
        for each in ops:
            dtypes[each.dtype] += each.cases * (each.dtype in _FLOATS)
        findings = [finding for key, finding in self._findings.items() if key[0] == device]
        statuses = {each.status for each in ops}
        status = status_of(findings, decided="right" in statuses and "unsupported" not in statuses)
        run = Run(
            TORCH_BACKEND.name,
            device,
            dtypes.most_common(1)[0][0],
            "compile" if any(each.op == GRAPH for each in ops) else "eager",
            "unsupported",
            tuple(findings),
            checks={"ops": "unsupported" if status == "unchecked" else status},
            fault=self._fault,
            simulated=device == SIM_DEVICE,
            ops=ops,
            truth="torch fp64",
        )
        return with_verdict(run)
