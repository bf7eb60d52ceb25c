"""Reports a run of llama.cpp that allowed arithmetic has ruined, and runs it again to find a remedy."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from harness.backends import GgmlInference
from harness.checks.base import CheckContext, ForwardCall
from harness.checks.logits.base import distances, shifted
from harness.checks.logits.origin import Origin, find_origins
from harness.core import EngineFailure, Finding, counted, first_few
from harness.ggml import CACHE_TYPES, SHORTCUT_PHRASES, LlamaSettings, choices_for, label_of_node
from harness.numerics import thresholds
from harness.workloads import GgufModel
from reference import Array, Floats

_RUINED = thresholds.DECISIVE_SHARE
_CURED = _RUINED / thresholds.DRIFT_LIMIT
"""With less error than this, a run's logits can be checked, so it can pass."""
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

    def _sustained(self, shares: Array) -> float:
        """The error that half of some stretch of positions reaches. The last decoded tokens are a stretch."""
        lengths = [len(tokens) for calls in self._sequences for tokens in calls]
        decoded = shares[(np.repeat(lengths, lengths) == 1)[: len(shares)]][-thresholds.FEWEST_POSITIONS :]
        stretches = np.lib.stride_tricks.sliding_window_view(
            shares, min(len(shares), thresholds.FEWEST_POSITIONS)
        )
        return max(
            float(np.quantile(x, 0.5, -1, method="higher").max()) for x in (stretches, decoded) if x.size
        )

    def finding(self, shares: Array, explains: bool) -> Finding | None:
        """An error if the output is ruined for a stretch, and a warning if only at single positions.

        Without `explains`, nothing is run, and nothing is blamed.
        """
        if not len(ruined := np.flatnonzero(shares > _RUINED)):
            return None
        is_error = self._sustained(shares) > _RUINED
        extent = (
            f"At {len(ruined):,} of {counted(len(shares), 'position')}, from token {ruined[0]}, the logits "
            f"are off by {np.median(shares[ruined]):.0%} of their standard deviation."
        )
        finding = Finding(
            "precision",
            "error" if is_error else "warning",
            extent,
            position=int(ruined[0]),
            code="ruined_by_setting",
        )
        if explains and not (self._explained and self._explained.severity == finding.severity):
            self._explained = self._explain(finding, shares)
        return self._explained if explains else finding

    def _explain(self, finding: Finding, shares: Array) -> Finding:
        self._context.progress("finding what ruins the output", 1.0)
        recorded = cast(Any, self._context.engine).settings()
        settings, calls = LlamaSettings.recorded_in(recorded), self._up_to_worst_call(shares)
        engine, stream = cast(GgmlInference, self._context.engine), f"origin {next(_stream_numbers)}"
        try:
            origins = find_origins(self._model, engine, stream, calls)
        except EngineFailure as failure:
            return replace(finding, message=f"{finding.message} In the search for the cause, it {failure}")
        first, layers = origins[0], list(dict.fromkeys(str(x.layer) for x in origins if x.layer is not None))
        remedy, advice = self._remedy(settings, recorded["flash_attn_used"], first)
        verb = "ruins this model's output" if finding.severity == "error" else "ruins single positions"
        also = f", as in layers {first_few(layers[1:])}" if layers[1:] else ""
        message = (
            f"{label_of_node(first.node, first.layer)}: {_blame(settings, remedy, first)} {verb}. "
            f"{finding.message} The error grows at this ggml.{first.node.op}, to {first.error:.0%}{also}. "
            f"That is within ggml's normal arithmetic, so it is not a bug in the backend. {advice}"
        )
        return replace(
            finding,
            message=message,
            layer=first.layer,
            site=first.node.name,
            op=f"ggml.{first.node.op}",
            phase="decode" if len(calls[-1]) == 1 else "prefill",
            other_sites=tuple(x.node.name for x in origins[1:]),
        )

    def _up_to_worst_call(self, shares: Array) -> list[Sequence[int]]:
        starts = [calls[: number + 1] for calls in self._sequences for number in range(len(calls))]
        parts = np.split(shares, np.cumsum([len(calls[-1]) for calls in starts])[:-1])
        return starts[int(np.argmax([np.square(part).sum() / max(1, len(part)) for part in parts]))]

    def _trial(self, flags: str) -> Array | None:
        """The errors of the same calls with other options. None if llama.cpp cannot run with those."""
        self._context.progress(f"trying {flags}", 1.0)
        logits = []
        try:
            for calls in self._sequences:
                stream = f"trial {next(_stream_numbers)}: {flags}"
                logits += [
                    self._context.engine.forward(stream, x, False).logits[:, :: self._step].copy()
                    for x in calls
                ]
        except EngineFailure:
            return None
        actual, exact = np.concatenate(logits), np.concatenate(self._exact)
        return distances(actual, shifted(exact, actual))[:, 0] / exact.std(-1)

    def _remedy(
        self, settings: LlamaSettings, uses_flash: bool | None, origin: Origin
    ) -> tuple[LlamaSettings | None, str]:
        """The first settings that cure the run, or else the best that end its ruin. Also returns advice."""
        errors: dict[LlamaSettings, float] = {}
        """Infinite if any position is still ruined."""

        def cures(other: LlamaSettings) -> bool:
            if other not in errors and (shares := self._trial(other.flags(settings))) is not None:
                errors[other] = self._sustained(shares) if shares.max() <= _RUINED else np.inf
            return errors.get(other, np.inf) <= _CURED

        if cure := next(filter(cures, _remedies(settings, uses_flash)), None):
            cure = next(filter(cures, _smaller_caches(settings, cure)), cure)
        if (best := cure or min(errors, key=errors.__getitem__, default=None)) and errors[best] < np.inf:
            flags = best.flags(settings)
            return (
                best,
                f"Use {flags} ({_short(flags)}): run with that, the logits were off by {errors[best]:.1%}.",
            )
        tried = f"These did not help: {'; '.join(x.flags(settings) for x in errors)}. " if errors else ""
        weight = next((x for x in origin.node.sources if x and x.kind == "weight" and x.type != "F32"), None)
        other_file = f", or a file with a wider type than {weight.type} for {weight.owner}" if weight else ""
        return None, f"{tried}No remedy was found. Not tried: another device{other_file}."


def _remedies(settings: LlamaSettings, uses_flash: bool | None) -> list[LlamaSettings]:
    """Those that change the least come first."""
    if uses_flash is None:
        return []
    k, v = (max(x, "f16", key=CACHE_TYPES.index) for x in (settings.cache_type_k, settings.cache_type_v))
    off = "off" if uses_flash else settings.flash_attn
    remedies = (
        replace(settings, cache_type_k=k),
        replace(settings, cache_type_v=v),
        LlamaSettings(k, v, settings.flash_attn),
        replace(settings, flash_attn="off" if uses_flash else "on"),
        LlamaSettings(k, v, off),
        LlamaSettings("f32", v, off),  # Flash attention rounds an f32 cache to f16.
        LlamaSettings("f32", "f32", off),
    )
    return [x for x in remedies if x != settings and not (x.flash_attn == "off" and x.quantises_values)]


def _smaller_caches(settings: LlamaSettings, cure: LlamaSettings) -> Iterator[LlamaSettings]:
    """The cure, with each quantised type in place of the caches that it widens. The smallest comes first."""
    widened = {
        name: old
        for name in ("cache_type_k", "cache_type_v")
        if (old := getattr(settings, name)) != getattr(cure, name)
    }
    if widened and cure.flash_attn == settings.flash_attn:
        start = 1 + max(map(CACHE_TYPES.index, widened.values()))
        # Few backends have kernels for iq4_nl.
        for cache in (x for x in CACHE_TYPES[start:] if x.startswith("q")):
            yield replace(cure, **dict.fromkeys(widened, cache))


def _short(flags: str) -> str:
    return flags.replace("--cache-type-", "-ct").replace("--flash-attn", "-fa")


def _blame(settings: LlamaSettings, remedy: LlamaSettings | None, origin: Origin) -> str:
    """What the remedy changes. With no remedy, the cheaper arithmetic of the node."""
    phrases = [
        text for shortcut, text in SHORTCUT_PHRASES.items() if shortcut in choices_for(origin.node)[-1]
    ]
    arithmetic = f" ({', '.join(dict.fromkeys(phrases))})" if phrases else ""
    if not remedy:
        return f"ggml's rounding{arithmetic}"
    caches = {
        f"{settings.cache_type_k} key": remedy.cache_type_k != settings.cache_type_k,
        f"{settings.cache_type_v} value": remedy.cache_type_v != settings.cache_type_v,
    }
    if changed := [name for name, is_changed in caches.items() if is_changed]:
        return f"the {' and '.join(changed)} cache"
    return (
        f"{'flash attention' if remedy.flash_attn == 'off' else 'attention without --flash-attn'}{arithmetic}"
    )
