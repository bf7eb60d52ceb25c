"""A user's own engine, named as `module:Class`. docs/engines.md gives the interface, which is public."""

import contextlib
import importlib
import importlib.util
import inspect
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from harness.backends.base import Backend, Candidate, Ceilings, ForwardOutput, Survey, joined
from harness.core import Device, EngineFailure, Sampling, Setting
from harness.numerics import Arithmetic, TokenIds, apply_filters, port_arithmetic
from harness.workloads import as_rows, outline
from reference import Floats, InputError, Model, suggestion

_INTERFACE = "docs/engines.md describes the interface."
_HOST_SAMPLER = "Tokens are drawn on the host from the engine's logits, so no sampler of its own is checked."


class CustomEngine:
    def __init__(self, name: str, backend_for: Callable[[str], Backend]) -> None:
        self._name, self._backend_for = name, backend_for
        self._states: dict[str, Any] = {}
        self._last_logits: dict[str, Floats] = {}

    def survey(self, named: Sequence[str]) -> Survey:
        theirs = _find(self._name)
        version = getattr(theirs, "version", None)
        return Survey({self._name: str(version)} if version else {}, (str(getattr(theirs, "device", "cpu")),))

    def start(self, candidate: Candidate) -> Device:
        self._candidate, self._class = candidate, _find(self._name)
        return Device(candidate.device, True)

    def load(self, model: Model) -> Arithmetic:
        candidate = self._candidate
        self._outline, self._vocab = outline(model), model.vocab
        self._theirs = self._class(_LazyWeights(model), candidate.device, candidate.dtype)
        signature = inspect.signature(self._theirs.forward)
        self._records = "record" in signature.parameters
        try:
            signature.bind("tokens", "state", **({"record": None} if self._records else {}))
        except TypeError as error:
            raise InputError(
                f"{self._name}: forward() must take (tokens, state), and may take record. {_INTERFACE}"
            ) from error
        every = getattr(self._theirs, "rescale_every", 0)
        if not isinstance(every, int) or every < 0:
            raise InputError(f"{self._name}: rescale_every is {every!r}. Give a number of blocks, or 0.")
        arithmetic = port_arithmetic(model.version, candidate.dtype, every)
        self._arithmetic = replace(arithmetic, sampler="host", notes=(_HOST_SAMPLER,))
        return self._arithmetic

    def settings(self) -> dict[str, Setting]:
        return {"rescale_every": self._arithmetic.rescale_every or None}

    def _call(self, stream: str, tokens: Sequence[int], sites: dict[str, Floats] | None) -> Floats:
        """The logits of every position, or of the last."""

        def record(site: str, values: Any) -> None:
            assert sites is not None
            sites[site] = self._rows(site, values, len(tokens))

        more = {"record": None if sites is None else record} if self._records else {}
        answer = self._theirs.forward(list(tokens), self._states.get(stream), **more)
        if not isinstance(answer, (tuple, list)) or len(answer) != 2:
            raise InputError(f"{self._name}: forward() must return (logits, state). {_INTERFACE}")
        self._states[stream] = answer[1]
        logits = self._rows("head", answer[0], len(tokens))
        self._last_logits[stream] = logits[-1]
        return logits

    def _rows(self, site: str, values: Any, positions: int) -> Floats:
        try:
            return as_rows(self._outline, site, values, positions)
        except InputError as error:
            raise InputError(f"{self._name}: {error}") from None
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(
                f"{self._name}: {site} is a {type(values).__name__}. Give a NumPy array."
            ) from error

    def _output(self, tokens: int, logits: Floats) -> ForwardOutput:
        padding = np.zeros((tokens - len(logits), self._vocab), np.float32)
        allowed = frozenset({"TF32"} if self._candidate.allow_tf32 else ())
        return ForwardOutput(np.concatenate([padding, logits]), allowed, hidden=tuple(range(len(padding))))  # type: ignore[arg-type]

    def forward(self, stream: str, tokens: Sequence[int], trace: bool) -> ForwardOutput:
        sites: dict[str, Floats] = {}
        logits = self._call(stream, tokens, sites if trace else None)
        return replace(self._output(len(tokens), logits), sites=sites)

    def time(self, stream: str, calls: Sequence[Sequence[int]]) -> ForwardOutput:
        """The logits come back as NumPy, so each call has waited for the device."""
        start = time.perf_counter()
        parts = [self._call(stream, tokens, None) for tokens in calls]
        seconds = time.perf_counter() - start
        outputs = [self._output(len(tokens), part) for tokens, part in zip(calls, parts, strict=True)]
        return replace(joined(outputs), seconds=seconds)

    def choose(self, stream: str, sampling: Sampling | None, seen: TokenIds, seed: int) -> int:
        logits = self._last_logits[stream]
        if sampling is None:
            return int(logits.argmax())
        filtered = apply_filters(logits, sampling, seen)
        weights = filtered.weights * filtered.possible
        return int(np.random.default_rng(seed).choice(len(weights), p=weights / weights.sum()))

    def ceilings(self, working_set: int) -> Ceilings:
        """Measured by our own engine for that device, if there is one."""
        with contextlib.suppress(Exception):
            ours = self._backend_for(self._candidate.device).make_engine()
            if ours.start(replace(self._candidate, dtype="fp32")).available:
                return ours.ceilings(working_set)
        return Ceilings(0.0, 0.0)

    def explain(self, error: Exception) -> EngineFailure:
        said = str(error).strip().partition("\n")[0]
        if isinstance(error, NotImplementedError):
            return EngineFailure.unsupported(f"is refused by {self._name}: {said}")
        if isinstance(error, MemoryError):
            return EngineFailure.out_of_memory()
        frame = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{Path(frame.filename).name}, line {frame.lineno}"
        return EngineFailure.raised(f"{type(error).__name__} in {where}: {said}")


class _LazyWeights(Mapping[str, Floats]):
    """Read when asked for, so that a large model is never held twice."""

    def __init__(self, model: Model) -> None:
        self.tensors = model.tensors

    def __getitem__(self, name: str) -> Floats:
        return np.array(self.tensors[name].read(), order="C")

    def __contains__(self, name: object) -> bool:
        return name in self.tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)


def _find(name: str) -> Any:
    location, _, attribute = name.rpartition(":")
    module = _module(location)
    if not callable(theirs := getattr(module, attribute, None)):
        classes = [key for key, value in vars(module).items() if isinstance(value, type)]
        raise InputError(f"{location} has no class {attribute}.{suggestion(attribute, classes)} {_INTERFACE}")
    if not hasattr(theirs, "forward"):
        raise InputError(f"{name} has no forward method. {_INTERFACE}")
    try:
        inspect.signature(theirs).bind("weights", "device", "dtype")
    except TypeError as error:
        raise InputError(f"{name} must take (weights, device, dtype). {_INTERFACE}") from error
    return theirs


def _module(location: str) -> Any:
    """A file in the current folder is loaded by its path, so that it may be called `reference.py`."""
    file = Path(location if location.endswith(".py") else f"{location}.py").expanduser()
    folder = str(file.resolve().parent if file.is_file() else Path.cwd())
    sys.path += [folder] * (folder not in sys.path)
    try:
        if not file.is_file():
            return importlib.import_module(location)
        if (own := f"_engine_{file.stem}") not in sys.modules:
            spec = importlib.util.spec_from_file_location(own, file)
            assert spec
            assert spec.loader
            sys.modules[own] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[own])
        return sys.modules[own]
    except Exception as error:
        sys.modules.pop(f"_engine_{file.stem}", None)
        missing = isinstance(error, ModuleNotFoundError) and f"{location}.".startswith(f"{error.name}.")
        if missing or (not file.is_file() and not all(map(str.isidentifier, location.split(".")))):
            raise InputError(
                f"There is no module or file {location}. Give the engine as module:Class or file.py:Class."
            ) from error
        traceback.print_exc()
        raise InputError(
            f"{location} cannot be imported ({type(error).__name__}: {error}). Mend that first."
        ) from error
