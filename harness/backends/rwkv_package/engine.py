"""Loads and runs a model with the `rwkv` package."""

import contextlib
import importlib
import itertools
import os
import shutil
import sys
import tempfile
import traceback
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from harness.backends.base import Candidate, Ceilings, require_room
from harness.backends.outside.base import OutsideEngine, OutsideNetwork, as_stored
from harness.backends.pytorch import ceilings, devices, flags, sampler
from harness.backends.pytorch.network import DTYPES
from harness.backends.rwkv_package.strategies import read_strategy
from harness.core import FORMATS, Device, EngineFailure, Sampling, Setting
from harness.numerics import Arithmetic, Shortcut, TokenIds, stored_format, usual_arithmetic
from reference import GROUP_NORM_EPS, InputError, Model
from reference.loading import release

_FORMATS = {kind: FORMATS[name] for name, kind in DTYPES.items()}
_TF32 = "Importing the rwkv package turns TF32 on, so its fp32 products on CUDA keep only 11 bits."


class PackageEngine(OutsideEngine):
    package = "rwkv"

    def start(self, candidate: Candidate) -> Device:
        if candidate.device == "dml":
            return Device("dml", False, reason="Crosscheck cannot observe DirectML. Name another device.")
        return super().start(candidate)

    def load(self, model: Model) -> Arithmetic:
        candidate = self._candidate
        text = candidate.strategy or f"{candidate.device} {candidate.dtype}"
        try:
            strategy = read_strategy(text, model.version)
        except InputError as error:
            raise EngineFailure.unsupported(f"cannot run. {error}") from error
        for device, _ in strategy.stages:
            if (
                reason := "Crosscheck cannot observe DirectML."
                if device == "dml"
                else devices.why_absent(device)
            ):
                raise EngineFailure.unavailable(reason)
        self._stages = [(torch.device(device), dtype) for device, dtype in dict.fromkeys(strategy.stages)]

        module = _import(model.version == "7", candidate.mode == "jit")
        with _checkpoint(model) as path:
            theirs = module.RWKV(str(path.with_suffix("")) if model.version == "7" else str(path), text)
        arithmetic = _arithmetic(model, theirs, candidate)
        notes = (*strategy.notes, *_quirks(model, theirs, len(strategy.stages)), *self._reduced_sums_note())
        self._network = _PackageNetwork(model, replace(arithmetic, notes=notes), theirs)
        self._pipeline = importlib.import_module("rwkv.utils").PIPELINE
        return self._network.arithmetic

    def settings(self) -> dict[str, Setting]:
        return super().settings() | {"rwkv_jit": self._candidate.mode == "jit", "rwkv_cuda": _cuda_kernels()}

    def _shortcuts(self) -> frozenset[Shortcut]:
        taken = set(super()._shortcuts()).union(*(flags.shortcuts(*stage) for stage in self._stages))
        if not any(device.type == "cuda" for device, _ in self._stages):
            # The switch that the package sets is CUDA's alone.
            return frozenset(taken if self._candidate.allow_tf32 else taken - {"TF32"})
        return frozenset(taken | {"fast-math"} if _cuda_kernels() else taken)

    def choose(self, stream: str, sampling: Sampling | None, seen: TokenIds, seed: int) -> int:
        torch.manual_seed(seed)
        np.random.seed(seed)
        logits = self._last_logits[stream]
        # The method uses nothing of its pipeline, whose constructor would want a tokenizer.
        if sampling is None:
            return self._pipeline.sample_logits(None, logits, temperature=0)
        scores = sampler.penalised(logits, sampling, seen)
        return self._pipeline.sample_logits(
            None, scores, sampling.temperature, sampling.top_p, sampling.top_k
        )

    def ceilings(self, working_set: int) -> Ceilings:
        """No split can be faster than all of the model on its fastest stage."""
        seen = [ceilings.measure(device, DTYPES[dtype], working_set) for device, dtype in self._stages]
        return Ceilings(
            max(each.bytes_per_second for each in seen), max(each.operations_per_second for each in seen)
        )

    def explain(self, error: Exception) -> EngineFailure:
        if _cuda_kernels() and "cpp_extension" in "".join(traceback.format_tb(error.__traceback__)):
            detail = (
                f"cannot build the package's CUDA kernels ({devices.first_sentence(str(error))}). "
                "Install nvcc and ninja, or unset RWKV_CUDA_ON."
            )
            return EngineFailure("fail", "build_error", detail)
        return super().explain(error)


class _PackageNetwork(OutsideNetwork):
    def __init__(self, model: Model, arithmetic: Arithmetic, theirs: Any) -> None:
        super().__init__(model, arithmetic, theirs.z if model.version == "7" else theirs.w)
        self._theirs = theirs

    def call(self, tokens: list[int], state: Any) -> tuple[Tensor, Any]:
        return self._theirs.forward(tokens, state, full_output=True)

    def recurrent_state(self, state: Any, layer: int) -> Tensor:
        if self.model.version == "4":
            return torch.stack(state[5 * layer + 1 : 5 * layer + 4])
        return state[3 * layer + 1]


def _cuda_kernels() -> bool:
    return os.environ.get("RWKV_CUDA_ON") == "1"


def _import(v7: bool, jit: bool) -> ModuleType:
    """The package reads its switches as it is imported. Its RWKV-7 obeys only torch's own JIT switch."""
    lacks = None
    if (jit or v7) and not hasattr(torch.jit, "script_method"):
        lacks = f"torch.jit.script_method. Use an older torch{'' if v7 else ', or set RWKV_JIT_ON=0'}"
    elif v7 and release(torch) < (2, 1):
        lacks = "the mmap option of torch.load. Use torch 2.1 or newer"
    if lacks:
        detail = f"cannot run the rwkv package, since torch {torch.__version__} lacks {lacks}."
        raise EngineFailure.unsupported(detail)
    os.environ.update(RWKV_V7_ON=str(int(v7)), RWKV_JIT_ON=str(int(jit)))
    sys.modules.pop("rwkv.model", None)
    plain: dict[str, Any] = {
        "script": lambda f: f,
        "script_method": lambda f: f,
        "ScriptModule": torch.nn.Module,
    }
    with (
        mock.patch.multiple(torch.jit, **plain) if v7 and not jit else contextlib.nullcontext(),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore", DeprecationWarning)
        return importlib.import_module("rwkv.model")


@contextlib.contextmanager
def _checkpoint(model: Model) -> Iterator[Path]:
    """The user's own file if the package can read it, and otherwise a copy in its format."""
    if model.file:
        yield model.file
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "model.pth")
        size = model.parameters * stored_format(model.tensors["emb.weight"]).size
        require_room(size, shutil.disk_usage(folder).free, f"disk in {path.parents[1]} for a .pth copy")
        # It works out the version as it goes through the names, so those that tell it must come first.
        ordered = sorted(
            as_stored(model).items(), key=lambda item: "time_decay" in item[0] or "time_faaaa" in item[0]
        )
        try:
            torch.save(dict(ordered), path)
        except (OSError, RuntimeError) as error:
            raise InputError(
                f"The rwkv package reads only .pth, and a copy cannot be written in {Path(folder).parent}. "
                "Free some space there, or set TMPDIR."
            ) from error
        del ordered
        yield path


def _arithmetic(model: Model, theirs: Any, candidate: Candidate) -> Arithmetic:
    usual = usual_arithmetic(model.version, candidate.dtype, fused=candidate.mode == "jit")
    usual = replace(usual, sampler="top-p first")
    if model.version == "7":
        return replace(
            usual, wide_sites=usual.wide_sites - {"att.w0"}, wide_weights=frozenset(), narrow_recurrence=True
        )
    stages = tuple(_FORMATS[stage.atype] for stage in theirs.strategy)
    return replace(
        usual,
        dtype=min(stages, key=lambda each: each.digits),
        wide_sites=usual.wide_sites | {"emb"},
        wide_weights=usual.wide_weights | {"emb.weight", "ln0.weight", "ln0.bias"},
        rescale_every=max(0, theirs.RESCALE_LAYER),
        stages=stages,
        quantised=frozenset(n for n, stage in enumerate(theirs.strategy) if stage.wtype == torch.uint8),
        stored=stored_format(model.tensors["emb.weight"]),
    )


def _quirks(model: Model, theirs: Any, stages: int) -> Iterator[str]:
    if stages > 1:
        places = [
            f"{each.device} {_FORMATS[each.atype].name}"
            + "i8" * (each.wtype == torch.uint8)
            + ", streamed" * each.stream
            for each in theirs.strategy
        ]
        runs = [f"{len(list(group))} on {place}" for place, group in itertools.groupby(places)]
        yield f"Of the {model.layers} blocks and the head, the strategy puts {', then '.join(runs)}."
    if torch.backends.cuda.matmul.allow_tf32:
        yield _TF32
    if model.version != "4" and model.group_norm_eps != GROUP_NORM_EPS:
        yield f"This model's GroupNorm eps is {model.group_norm_eps:g}, but the package always uses 64e-5."
