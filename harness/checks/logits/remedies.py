"""Searches for the smallest change to llama.cpp's options, or else to the file, that cures a ruined run."""

import contextlib
import functools
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from harness.checks.logits.origin import Origin
from harness.core import first_few
from harness.ggml import CACHE_TYPES, SHORTCUT_PHRASES, LlamaSettings, Node, choices_for, write_widened
from harness.numerics import thresholds

_CURED = thresholds.DECISIVE_SHARE / thresholds.DRIFT_LIMIT
"""With less error than this, a run's logits can be checked, so it can pass."""
_HELPS = thresholds.DECISIVE_SHARE / 2
"""If nothing cures a run, a change is advised only if it brings the error below this. Chance does not."""
_CACHES = {"cache_type_k": "key", "cache_type_v": "value"}

Trial = Callable[[str], float]
"""Runs llama.cpp with these options added, and returns the error. It is NaN if llama.cpp cannot run so."""


class Remedy(NamedTuple):
    blame: str
    advice: str
    nodes: list[Node]
    """For each origin, the node whose arithmetic is to blame."""


def find_remedy(
    trial: Trial, settings: LlamaSettings, uses_flash: bool | None, origins: Sequence[Origin], path: Path
) -> Remedy:
    """`uses_flash` is None for a model with no attention. `path` is the model's file."""
    error_with = functools.cache(lambda other: trial(other.flags(settings)))
    others = [] if uses_flash is None else _other_settings(settings, uses_flash)

    def advised(other: LlamaSettings) -> Remedy:
        flags, nodes = other.flags(settings), [origin.attention or origin.node for origin in origins]
        short = flags.replace("--cache-type-", "-ct").replace("--flash-attn", "-fa")
        caches = [f"{getattr(settings, name)} {_CACHES[name]}" for name in _widened(settings, other)]
        attention = "flash attention" if uses_flash else "attention without --flash-attn"
        blame = f"the {' and '.join(caches)} cache" if caches else attention + _arithmetic(nodes)
        return Remedy(blame, f"Use {flags} ({short}). {_outcome(error_with(other))}", nodes)

    for other in others:
        if error_with(other) <= _CURED:
            cheapest_first = (*_smaller_caches(settings, other), other)
            return advised(next(x for x in cheapest_first if error_with(x) <= _CURED))
    tried, nodes = {x.flags(settings): error_with(x) for x in others}, [origin.node for origin in origins]
    weights = {x.owner: x for node in nodes for x in node.sources if x and x.kind == "weight"}
    if types := {name: "F16" if x.is_quantised else "F32" for name, x in weights.items() if x.type != "F32"}:
        (name, wide), names = next(iter(types.items())), first_few(list(types))
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, contextlib.suppress(OSError):
            write_widened(path, copy := Path(folder, "model.gguf"), types)
            tried[f"{wide} for {names}"] = error = trial(f"--model {copy}")
            if error <= _HELPS:
                advice = f"Keep {names} in {wide}, as llama-quantize's --tensor-type can. {_outcome(error)}"
                return Remedy(
                    f"the arithmetic for {weights[name].type} weights{_arithmetic(nodes)}", advice, nodes
                )
    if helpful := [other for other in others if error_with(other) <= _HELPS]:
        return advised(min(helpful, key=error_with))
    ran = "; ".join(change for change, error in tried.items() if not math.isnan(error))
    advice = f"No remedy was found.{f' These did not help: {ran}.' * bool(ran)} Try another device or file."
    return Remedy(f"ggml's rounding{_arithmetic(nodes)}", advice, nodes)


def _arithmetic(nodes: Sequence[Node]) -> str:
    allowed = choices_for(nodes[0])[-1] if nodes else ()
    phrases = dict.fromkeys(text for shortcut, text in SHORTCUT_PHRASES.items() if shortcut in allowed)
    return f" ({', '.join(phrases)})" if phrases else ""


def _outcome(error: float) -> str:
    return f"In a run with that, the logits were off by {error:.1%}."


def _other_settings(settings: LlamaSettings, uses_flash: bool) -> list[LlamaSettings]:
    """Those that change the least come first."""
    k, v = (max(x, "f16", key=CACHE_TYPES.index) for x in (settings.cache_type_k, settings.cache_type_v))
    off = "off" if uses_flash else settings.flash_attn
    others = (
        replace(settings, cache_type_k=k),
        replace(settings, cache_type_v=v),
        LlamaSettings(k, v, settings.flash_attn),
        replace(settings, flash_attn="off" if uses_flash else "on"),
        LlamaSettings(k, v, off),
        LlamaSettings("f32", v, off),  # Flash attention rounds an f32 cache to f16.
        LlamaSettings("f32", "f32", off),
    )
    return [x for x in others if x != settings and not (x.flash_attn == "off" and x.quantises_values)]


def _widened(settings: LlamaSettings, other: LlamaSettings) -> list[str]:
    return [name for name in _CACHES if getattr(settings, name) != getattr(other, name)]


def _smaller_caches(settings: LlamaSettings, cure: LlamaSettings) -> Iterator[LlamaSettings]:
    """The cure, with each quantised type in place of the caches that it widens. The smallest comes first."""
    if (widened := _widened(settings, cure)) and cure.flash_attn == settings.flash_attn:
        start = 1 + max(CACHE_TYPES.index(getattr(settings, name)) for name in widened)
        # Few backends have kernels for iq4_nl.
        for cache in (x for x in CACHE_TYPES[start:] if x.startswith("q")):
            yield replace(cure, **dict.fromkeys(widened, cache))
