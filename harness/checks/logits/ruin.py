"""Reports a run of llama.cpp that allowed arithmetic has ruined, with its cause and a remedy."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from harness.backends import GgmlInference
from harness.checks.base import CheckContext, ForwardCall
from harness.checks.logits.base import distances, shifted
from harness.checks.logits.origin import Origin, find_origins
from harness.checks.logits.remedies import Remedy, find_remedy
from harness.core import EngineFailure, Finding, Severity, counted, first_few
from harness.ggml import LlamaSettings, label_of_node
from harness.numerics import Mask, thresholds
from harness.workloads import GgufModel
from reference import Array, Floats, InputError

_RUINED = thresholds.DECISIVE_SHARE
_STRETCH = 8
"""Positions. A single one can be far off by chance, as when a near tie sends a token to another expert."""
_KEPT_LOGITS = 1024
"""Of each position. They give the error of another run to within a few percent."""
_stream_numbers = itertools.count()


class Ruin:
    """Keeps a run's calls and a sample of the reference's logits. Errors are shares of the logits' spread."""

    def __init__(self, context: CheckContext) -> None:
        self._context, self._model = context, cast(GgufModel, context.model)
        self._sequences: list[list[Sequence[int]]] = []
        """The calls of each sequence of tokens."""
        self._step = max(1, self._model.vocab // _KEPT_LOGITS)
        self._exact: list[Floats] = []
        self._explained: Finding | None = None

    def restart(self) -> None:
        self._sequences.append([])

    def keep(self, calls: Sequence[ForwardCall], exact: Array) -> None:
        self._sequences[-1] += [call.tokens for call in calls]
        self._exact.append(exact[:, :: self._step].astype(np.float32))

    @functools.cached_property
    def _limit(self) -> float:
        """For a stretch. A cache of 4 bits, or ties between experts, usually cost far more than 8 bits."""
        settings = LlamaSettings.recorded_in(cast(Any, self._context.engine).settings())
        is_coarse = "q4" in settings.cache_type_k + settings.cache_type_v or self._model.active_experts < 1
        return _RUINED if is_coarse else thresholds.RUIN_IN_8_BITS

    def _is_decoded(self) -> Mask:
        lengths = [len(tokens) for calls in self._sequences for tokens in calls]
        return np.repeat(lengths, lengths) == 1

    def _sustained(self, shares: Array) -> float:
        """The error that half of some stretch of positions reaches. The last decoded tokens are a stretch."""
        decoded = shares[self._is_decoded()[: len(shares)]][-_STRETCH:]
        stretches = np.lib.stride_tricks.sliding_window_view(shares, min(len(shares), _STRETCH))
        medians = (np.quantile(x, 0.5, -1, method="higher") for x in (stretches, decoded) if x.size)
        return max(float(x.max()) for x in medians)

    def finding(self, shares: Array, explains: bool) -> Finding | None:
        """An error if the output is ruined for a stretch, and a warning if only at single positions.

        Without `explains`, nothing is run, and nothing is blamed.
        """
        severity: Severity = "error" if self._sustained(shares) > self._limit else "warning"
        if not len(ruined := np.flatnonzero(shares > (self._limit if severity == "error" else _RUINED))):
            return None
        extent = (
            f"At {len(ruined):,} of {counted(len(shares), 'position')}, from token {ruined[0]}, the logits "
            f"are off by {np.median(shares[ruined]):.0%} of their standard deviation."
        )
        phase = "decode" if self._is_decoded()[ruined[0]] else "prefill"
        finding = Finding("precision", severity, extent, position=int(ruined[0]), phase=phase)
        if not explains:
            return replace(finding, code="logits_too_noisy")
        if not self._explained or self._explained.severity != severity:
            self._explained = self._explain(replace(finding, code="ruined_by_setting"), shares)
        return self._explained

    def _explain(self, finding: Finding, shares: Array) -> Finding:
        self._context.progress("finding what ruins the output", 1.0)
        engine, stream = cast(GgmlInference, self._context.engine), f"origin {next(_stream_numbers)}"
        try:
            origins = find_origins(self._model, engine, stream, self._up_to_worst_call(shares))
        except EngineFailure as failure:
            return replace(finding, message=f"{finding.message} In the search for the cause, it {failure}")
        blame, advice, nodes = self.remedy(shares, origins)
        node, layer = nodes[0], origins[0].layer
        layers = list(dict.fromkeys(str(x.layer) for x in origins if x.layer is not None))
        verb = "ruins this model's output" if finding.severity == "error" else "ruins single positions"
        where = f", in {'layers' if layers[1:] else 'layer'} {first_few(layers)}" if layers else ""
        message = (
            f"{label_of_node(node, layer)}: {blame} {verb}. {finding.message} The error comes from "
            f"ggml.{node.op}{where}. That is ggml's normal arithmetic, and not a bug in the backend. {advice}"
        )
        others = tuple(dict.fromkeys(x.name for x in nodes if x.name != node.name))
        return replace(
            finding, message=message, layer=layer, site=node.name, op=f"ggml.{node.op}", other_sites=others
        )

    def remedy(self, shares: Array, origins: Sequence[Origin] = ()) -> Remedy:
        recorded = cast(Any, self._context.engine).settings()
        settings = LlamaSettings.recorded_in(recorded)
        trial = functools.partial(self._trial, shares > self._limit)
        return find_remedy(trial, settings, recorded["flash_attn_used"], origins, self._model.path)

    def _up_to_worst_call(self, shares: Array) -> list[Sequence[int]]:
        starts = [calls[: number + 1] for calls in self._sequences for number in range(len(calls))]
        parts = np.split(shares, np.cumsum([len(calls[-1]) for calls in starts])[:-1])
        return starts[int(np.argmax([np.square(part).sum() / max(1, len(part)) for part in parts]))]

    def _trial(self, ruined: Mask, flags: str) -> float:
        """Repeats the calls with other options. Returns the error where it was `ruined`, or a worse one."""
        self._context.progress(f"trying {flags}", 1.0)
        forward, logits = self._context.engine.forward, []
        try:
            for calls in self._sequences:
                stream = f"trial {next(_stream_numbers)}: {flags}"
                logits += [forward(stream, x, False).logits[:, :: self._step].copy() for x in calls]
        except (EngineFailure, InputError):
            return math.nan
        actual, exact = np.concatenate(logits), np.concatenate(self._exact)
        shares = distances(actual, shifted(exact, actual))[:, 0] / exact.std(-1)
        if shares.max() > _RUINED:
            return float(shares.max())
        return max(self._sustained(shares), float(np.median(shares[: len(ruined)][ruined])))
