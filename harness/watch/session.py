"""Counts a watched program's ops and writes its results. Memory use does not grow with the calls."""

import contextlib
import functools
import pickle
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from harness.call_log import LogWriter
from harness.capture import CallRecorder, unused_references, watching
from harness.core import (
    SCHEMA_VERSION,
    Code,
    Finding,
    Results,
    Run,
    Severity,
    counted,
    describe_environment,
    first_few,
    save_results,
)
from harness.modules import NATIVE_KERNELS, ModuleTally
from harness.ops import GRAPH, OpError, OpVerdict
from harness.saved_calls import OpCall
from harness.torch_runtime import simulated_as
from harness.watch.call_logs import open_log
from harness.watch.merge import blank_run, decided, main_dtype
from harness.watch.origin import Origin, RunningCall
from harness.watch.overflow import OverflowGuard
from harness.watch.parts import FAILED_CALL_FILE
from harness.watch.setup import Setup
from harness.watch.tally import FAILED, CountKey, Tally, op_results
from harness.watch.training import Place, Training

_SAVE_SECONDS = 5.0
_OVERFLOW_WINDOW = 96
"""In calls, views included. An overflow becomes NaN at a norm or softmax, within a model's block."""
_MOST_PLACES = 1000
"""A finding lists at most this many other places where the same op was wrong, and a run for kernels."""
_WATCH_CODES: dict[Code, Code] = {
    "index_out_of_range": "impossible_result",
    "repeated_index": "impossible_result",
    "zero_probability_draw": "impossible_result",
    "rounded_through_fp32": "wrong_values",
}
"""The results of `watch` have broader codes for these."""
_UNSCALE, _UPDATE_SCALE = "aten._amp_foreach_non_finite_check_and_unscale_", "aten._amp_update_scale_"
_NOT_LOGGED = (None, "not_sampled", "outside_write", "triton_kernel")
"""A call's own record in the log says these."""
_FindingKey = tuple[str, str, Code]
_OVERFLOW: tuple[str, Code] = ("in a model", "overflow")
"""The end of the key of what `OverflowGuard` has found."""


class Session:
    def __init__(self, folder: Path, setup: Setup, is_block: bool = False) -> None:
        """`is_block` is for a `with` block, which begins in the middle of a program."""
        self._setup, self._is_block = setup, is_block
        self._environment = describe_environment({"torch": str(torch.__version__)}, None)
        self._training, self._guard = Training(), OverflowGuard()
        self.in_child = False
        self.running_call = RunningCall(self._origin)
        self._tally: Tally | None = None
        self._recorder = CallRecorder(self._open_log, self._place, self.note) if setup.recording else None
        self._start_counting(folder)

    def _open_log(self) -> LogWriter | None:
        return open_log(self._setup, self._environment, self._origin().process)

    def _place(self, of_running_op: bool) -> Place:
        with self._lock:
            return self._training.latest_place() if of_running_op else self._training.note_op()

    def _start_counting(self, folder: Path | None) -> None:
        """Sets all that belongs to one process's results. A fork calls it again."""
        self._folder = folder
        self._counts: Counter[CountKey] = Counter()
        self._modules: dict[str, ModuleTally] = defaultdict(ModuleTally)
        self._places: set[tuple[str | None, str | None]] = set()
        self._scaling = False
        """Whether GradScaler has unscaled this step's gradients, and so will skip it if they overflowed."""
        self._findings: dict[_FindingKey, Finding] = {}
        self._other_places: dict[_FindingKey, dict[str, None]] = defaultdict(dict)
        self._overflows: dict[str, tuple[int, Finding]] = {}
        """The latest fp16 overflow on each device, with the number of calls made until then."""
        self._notes: dict[str, None] = {}
        self._kept: Severity | None = None
        """The severity of the finding whose call is saved for a repro. An error replaces a warning."""
        self._lock = threading.RLock()
        self._saved = time.monotonic()

    def move_to_child(self, folder: Path | None) -> None:
        """From now on it holds only the ops of this process, a child. With no folder, it saves nothing."""
        if self._tally:
            self._tally.close()
        self.in_child, self._tally = True, None
        self._start_counting(folder)
        self.running_call.move_to(folder)
        if self._recorder:
            self._recorder.start_again()
        self._tally = Tally(folder) if folder else None

    def _origin(self) -> Origin:
        return Origin.now(self._setup.outside, self.in_child)

    @contextlib.contextmanager
    def watching(self, beneath: Callable[[], Any] = contextlib.nullcontext) -> Iterator[None]:
        """Each thread enters `beneath()` before it is watched, as a planted fault needs."""
        checking = watching(
            self.record,
            self.running_call,
            beneath,
            between_calls=self._examine_overflow,
            defer=None if self.in_child else self._defer,  # A child may be killed at any time.
            time_budget=self._setup.time_budget,
            before_dying=lambda: self.save(complete=False),
            older_threads=self._is_block,
            note=self.note,
            locate=self._locate,
            recorder=self._recorder,
        )
        if self._folder and not self._is_block and not self.in_child:
            self._tally = Tally(self._folder)
        try:
            with self._training.counting_steps(), checking:
                yield
        finally:
            if (names := unused_references()) and not self.in_child:
                self.note(f"The program's own process did not use these references: {first_few(names)}.")
            with self._lock:
                if self._tally and not self.in_child:  # The last save follows.
                    self._tally.remove()

    def _note_call(self, is_fp16: bool) -> Place:
        place = self._training.note_op()
        if is_fp16 and place.callsite.modules:
            self._guard.note_op(place.callsite)
        return place

    def _count(self, key: CountKey, calls: int) -> None:
        self._counts[key] += calls
        if self._tally:
            self._tally.set(key, self._counts[key])

    def _defer(self, usual: OpVerdict) -> Callable[[OpVerdict, Callable[[], OpCall] | None], None]:
        """The call counts as not checked until it has its verdict, since the process may abort."""
        with self._lock:
            place = self._note_call("fp16" in (usual.dtype, usual.measured.dtype))
            self._modules[usual.device].meet(place.callsite)
            self._count(_queued(usual), 1)
        return functools.partial(self.record, place=place, then=self._origin())

    def _locate(self) -> Callable[[OpVerdict, Callable[[], OpCall] | None], None]:
        with self._lock:
            return functools.partial(self.record, place=self._training.note_op())

    def _where(self, place: Place) -> tuple[str | None, str | None]:
        """The module and line, for the calls that are counted by those."""
        own, library = place.callsite.own_and_library_line()
        where = place.callsite.module_path(), own or library
        if len(self._places) < _MOST_PLACES:
            self._places.add(where)
        return where if where in self._places else (None, None)

    def record(
        self,
        verdict: OpVerdict,
        capture_call: Callable[[], OpCall] | None,
        place: Place | None = None,
        then: Origin | None = None,
    ) -> None:
        """Counts one call. For a call that was queued, `place` and `then` say where it ran."""
        wrong, status = verdict.wrong, verdict.status
        overflowed = bool(wrong and wrong.code == "overflow")
        with self._lock:
            if then and self._counts[queued := _queued(verdict)]:
                self._count(queued, -1)
            place = place or self._note_call("fp16" in (verdict.dtype, verdict.measured.dtype))
            reason = verdict.not_checked
            module, line = self._where(place) if reason in NATIVE_KERNELS else (None, None)
            key = (verdict.device, verdict.op, verdict.dtype, status, reason, overflowed, module, line)
            self._count(key, 1)
            self._modules[verdict.device].add(verdict, place.callsite)
            self._guard.has_native_kernels |= reason in NATIVE_KERNELS
            if verdict.op in (_UNSCALE, _UPDATE_SCALE):
                self._scaling = verdict.op == _UNSCALE
                self._findings.pop((verdict.device, "gradients", "nan_in_fp64_too"), None)
            is_new = wrong and self._add_finding(verdict, wrong, place, capture_call, then)
            # The process may be killed at any time, and its tally has only counts.
            is_new = is_new or (self._counts[key] == 1 and (self.in_child or status in FAILED))
            if is_new or time.monotonic() - self._saved > _SAVE_SECONDS:
                with contextlib.suppress(OSError):  # The last save reports the error.
                    self.save(complete=False)
        if self._recorder and (verdict.is_backend_error or verdict.not_checked not in _NOT_LOGGED):
            self._recorder.note_verdict(verdict, place.ticket)

    def end_log(self) -> None:
        if self._recorder:
            self._recorder.close(is_complete=True)

    def note(self, text: str) -> None:
        with self._lock:
            self._notes[text] = None

    def _examine_overflow(self) -> None:
        if not (examined := self._guard.examine()):
            return
        device, finding = examined
        if finding.severity == "error":
            finding = replace(finding, message=", ".join([*self._origin().words, finding.message]))
        with self._lock, contextlib.suppress(OSError):
            if (key := (device, *_OVERFLOW)) not in self._findings or finding.severity == "error":
                self._findings[key] = finding
                self.save(complete=False)

    def _has_harmful_overflow(self, device: str) -> bool:
        finding = self._findings.get((device, *_OVERFLOW))
        return bool(finding and finding.severity == "error")

    def _add_finding(
        self,
        verdict: OpVerdict,
        wrong: OpError,
        place: Place,
        capture: Callable[[], OpCall] | None,
        then: Origin | None,
    ) -> bool:
        """True if the finding is new. Backend errors get one finding per op and code, others one per code."""
        in_backend = wrong.is_backend_error
        code = _WATCH_CODES.get(wrong.code, wrong.code)
        if wrong.cause in ("infinite_input", "fp16_range") and self._has_harmful_overflow(verdict.device):
            return False
        if code == "recomputed_differently" and any(key[2] == "wrong_values" for key in self._findings):
            return False  # The op that was wrong in one of the two passes is the cause.
        key = (verdict.device, f"{verdict.op} {verdict.dtype}" if in_backend else "", code)
        if wrong.cause in ("infinite_input", "inner_overflow") and (place.backward or self._scaling):
            if self._scaling:
                return False
            # It is dropped if GradScaler turns out to handle it.
            key = (verdict.device, "gradients", "nan_in_fp64_too")
        if key in self._findings:
            first, others = self._findings[key], self._other_places[key]
            if in_backend and len(others) < _MOST_PLACES:
                name = place.callsite.module_path() or next(
                    filter(None, place.callsite.own_and_library_line()), None
                )
                if name and name != (first.site or first.location):
                    others[name] = None
            return False
        if wrong.cause == "infinite_input" and verdict.device in self._overflows and self._kept != "error":
            # An overflow is harmless until it causes a NaN. After a wrong op, the infinity may be that op's.
            when, overflow = self._overflows[verdict.device]
            if self._counts.total() - when <= _OVERFLOW_WINDOW:
                message = f"{overflow.message} An infinity then became NaN in {verdict.op}."
                self._findings.pop((verdict.device, *_OVERFLOW), None)
                self._findings[key] = replace(overflow, severity="error", message=message)
                return True

        finding = _finding(verdict, wrong, place, then or self._origin())
        if wrong.code == "overflow" and wrong.severity == "warning":
            if wrong.cause == "fp16_range":
                self._overflows[verdict.device] = (self._counts.total(), finding)
                if not place.backward and self._kept != "error":  # A wrong op may have caused it.
                    self._guard.note_overflow(verdict.device, finding)
            return False
        self._findings[key] = finding
        if capture and self._folder and in_backend and self._kept not in ("error", finding.severity):
            self._kept = finding.severity
            with contextlib.suppress(Exception):  # If this fails there is no repro, but the program goes on.
                (self._folder / FAILED_CALL_FILE).write_bytes(pickle.dumps((finding, verdict, capture())))
        return True

    def save(self, complete: bool) -> None:
        with self._lock:
            devices = dict.fromkeys(key[0] for key in self._counts)
            runs = tuple(self._run(device) for device in devices)
            if self._folder:
                save_results(Results(SCHEMA_VERSION, self._environment, runs, complete), self._folder)
            self._saved = time.monotonic()

    def _run(self, device: str) -> Run:
        ops = op_results(self._counts, device)
        findings = [self._with_other_places(key) for key in self._findings if key[0] == device]
        run = blank_run(device, main_dtype(ops), self._setup.fault, simulated_as(device))
        mode = "compile" if any(row.op == GRAPH for row in ops) else "eager"
        modules = self._modules[device].modules()
        run = replace(run, mode=mode, findings=tuple(findings), ops=ops, modules=modules)
        return decided(replace(run, notes=tuple(self._notes)))

    def _with_other_places(self, key: _FindingKey) -> Finding:
        finding, others = self._findings[key], tuple(self._other_places.get(key, ()))
        if not others:
            return finding
        count = f"{'at least ' if len(others) == _MOST_PLACES else ''}{counted(len(others), 'other place')}"
        message = f"{finding.message} Also seen in {count}: {first_few(others)}."
        return replace(finding, message=message, other_sites=others)


def _queued(verdict: OpVerdict) -> CountKey:
    return verdict.device, verdict.op, verdict.dtype, "unchecked", "queued", False, None, None


def _finding(verdict: OpVerdict, wrong: OpError, place: Place, origin: Origin) -> Finding:
    (own, library), module = place.callsite.own_and_library_line(), place.callsite.module_path()
    parts = (own, module and f"in {module}", library and f"at {library}", place.when, *origin.words)
    where = ", ".join(filter(None, parts))
    return Finding(
        wrong.kind,
        wrong.severity,
        f"{where}: {verdict.headline}. {wrong.detail}".removeprefix(": "),
        site=module,
        op=verdict.op,
        check="ops",
        phase="backward" if place.backward else None,
        own_error=wrong.own_error,
        code=_WATCH_CODES.get(wrong.code, wrong.code),
        location=own or library,
        step=place.step,
        process=origin.process,
        test=origin.test,
    )
