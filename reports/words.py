"""The names, phrases and number formats that all reports share."""

import math
import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

from harness.backends import backend_named
from harness.core import Environment, ModelInfo, Quantisation, Run, Speed, has_non_finite, machine_name, peak
from harness.history import WORK_FIELDS

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")

_CHOSEN_SETTINGS = (
    "allow_tf32",
    "kernels",
    "half",
    "fast_math",
    "cache_type_k",
    "cache_type_v",
    "flash_attn",
)
FIX_NOT_CONFIRMED = "not known to be fixed"
OWN_ERROR = (
    "Own error: the worst step's error on its own inputs, as a multiple of the dtype's normal rounding "
    "error. Up to {limit} is correct."
)
DRIFT = "Drift: the largest relative difference between the logits and the reference's (1e-03 is 0.1%)."
SPEEDS = "Prefill and decode: tokens per second when reading the prompt, and when generating text."


@dataclass(frozen=True)
class Badge:
    """Only a full pass on real hardware is `good`, and only that has a tick."""

    symbol: str
    words: str
    tone: Literal["good", "bad", "doubt"]
    shortfall: str = ""
    """For a run that neither passed nor failed, the end of "the run was …"."""

    def __str__(self) -> str:
        return f"{self.symbol} {self.words}"


def grouped(pairs: Iterable[tuple[Key, Value]]) -> list[tuple[Key, list[Value]]]:
    """In the order in which the keys first appear."""
    groups: dict[Key, list[Value]] = {}
    for key, value in pairs:
        groups.setdefault(key, []).append(value)
    return list(groups.items())


def sorted_dtypes(dtypes: Iterable[str]) -> list[str]:
    return sorted(set(dtypes), key=lambda dtype: ({"fp32": 0, "fp16": 1, "bf16": 2}.get(dtype, 3), dtype))


def model_name(run: Run) -> str:
    return (
        run.model.name.removesuffix(".safetensors").removesuffix(".pth").removesuffix(".gguf")
        if run.model
        else "diff"
        if run.is_diff
        else "ops"
    )


def model_kind(model: ModelInfo) -> str:
    return model.architecture or f"RWKV-{model.version}"


def has_nodes(run: Run) -> bool:
    """Whether its sites are the nodes of a ggml graph."""
    return backend_named(run.engine).runs_gguf


def is_rwkv(run: Run) -> bool:
    """Whether its sites are the steps of Crosscheck's reference."""
    return bool(run.model and not run.model.architecture and not has_nodes(run))


def layer_of(run: Run, name: str) -> int | None:
    """Of a site. None if it is outside the layers, as the head is."""
    if run.model and not is_rwkv(run):
        return (
            next((site.layer for site in run.layers.sites if site.name == name), None) if run.layers else None
        )
    return int(match[1]) if (match := re.match(r"blocks\.([0-9]{1,6})\.", name)) else None


def subject(runs: Iterable[Run]) -> str:
    """The heading of runs that have no model."""
    sources = {(run.script or "the program") if run.truth == "torch fp64" else None for run in runs}
    if sources == {None}:
        return "Single torch ops, each checked alone"
    return f"The torch ops of {sources.pop()}" if len(sources) == 1 else "Torch ops"


def engine_is_implied(run: Run) -> bool:
    """Whether the device's name says which engine ran."""
    backend = backend_named(run.engine)
    return backend.built_in or not backend.runs_model


def _with_engine(place: str, run: Run) -> str:
    """Leaves out the engine and mode if they are the usual ones. A strategy takes the place of the device."""
    parts = [
        None if engine_is_implied(run) else run.engine,
        f"'{run.strategy}'" if run.strategy else None,
        run.mode if run.mode != "eager" else None,
    ]
    engine = " ".join(filter(None, parts))
    if run.strategy:
        return engine
    return f"{place} ({engine})" if engine else place


def backend_name(run: Run) -> str:
    return _with_engine(run.device, run)


def candidate_name(run: Run) -> str:
    return _with_engine(f"{run.device} {run.dtype}", run)


def label(run: Run) -> str:
    return f"{model_name(run)} {candidate_name(run)}"


def differences(runs: Sequence[tuple[Run, Environment]]) -> list[str]:
    """For each run, how it differs from others of the same machine and label. Usually empty."""
    names = ((machine_name(environment), label(run)) for run, environment in runs)
    differences = [""] * len(runs)
    for _, group in grouped((name, index) for index, name in enumerate(names)):
        traits = [_traits(*runs[index]) for index in group]
        keys = [key for key in traits[0] if len({str(trait[key]) for trait in traits}) > 1]
        texts = [", ".join(f"{key} {own[key]}" for key in keys if own[key] is not None) for own in traits]
        for number, (index, text) in enumerate(zip(group, texts, strict=True), 1):
            numbered = f"{text}, no. {number}".removeprefix(", ")
            differences[index] = numbered if texts.count(text) > 1 else text
    return differences


def _traits(run: Run, environment: Environment) -> dict[str, object]:
    return {
        "torch": environment.torch,
        "fault": run.fault,
        "weights": run.model and run.model.fingerprint[:8],
        "prompt tokens": run.prompt_tokens,
        "tokens": run.tokens,
        "seed": run.seed,
        "checks": "+".join(run.checks),
        **{name: run.settings.get(name) for name in _CHOSEN_SETTINGS},
        **{name: getattr(run, name) for name in (*WORK_FIELDS, "sampling")},
    }


def finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def figure(value: float | None) -> str:
    if value is None or not math.isfinite(value):
        return "not finite"
    return f"{value:,.0f}" if 100 <= value < 1e7 else f"{value:.3g}"


def own_error(run: Run) -> str:
    if run.layers is None:
        return "-"
    return figure(run.layers.own_error) if run.layers.steps_judged else "not checked"


def drift(run: Run) -> str:
    if run.layers is None or not run.layers.logit_drift:
        return "-"
    if (value := peak(run, run.layers.logit_drift)) is None:
        return "not finite" if has_non_finite(run) else "-"
    return f"{value:.0e}"


def rate(value: float | None) -> str:
    if value is None or not math.isfinite(value):
        return "-"
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def share(value: float) -> str:
    """Rounded down, so that 100% means all."""
    return f"{math.floor(100 * value + 1e-9)}%" if 0 <= value <= 1 else "an unknown share"


def clipped(text: str, length: int) -> str:
    return text if len(text) <= length else text[:length] + "…"


def versions(environment: Environment) -> list[str]:
    return [f"{name} {version}" for name, version in environment.versions.items()]


def quantisation(cost: Quantisation) -> str:
    spread = (
        f" Their error is {cost.error_share:.1%} of their standard deviation." if cost.error_share else ""
    )
    return (
        f"Quantising the weights moves the reference's logits by {figure(cost.logit_drift)} of their "
        f"size (KL divergence {figure(cost.kl_divergence)}), and keeps the top token at "
        f"{share(cost.top_token_agreement)} of positions.{spread} This is not an error of the backend."
    )


def kernel_speed(speed: Speed) -> str:
    assert speed.kernel_seconds
    text = f"The kernel takes {speed.kernel_seconds * 1e3:.3g} ms a call"
    if plain := speed.reference_seconds:
        text += f", and its reference {plain * 1e3:.3g} ms: {plain / speed.kernel_seconds:.2g} times as long"
    return f"{text}." if speed.valid else f"{text}. That is not valid, because {speed.invalid_because}."
