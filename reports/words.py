"""How every format names a run, its verdict and its figures, so that no two of them disagree."""

import math
import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from harness.backends import backend_named
from harness.core import (
    FAILING,
    Environment,
    Quantisation,
    Run,
    has_non_finite,
    machine_name,
    peak,
    unsettled,
)
from harness.core import is_virtual as is_virtual
from harness.history import UNSETTLED, WORK_FIELDS

Tone = Literal["good", "bad", "doubt"]


@dataclass(frozen=True)
class Badge:
    """Only a whole pass on real hardware is `good`, and only that has a tick."""

    symbol: str
    words: str
    tone: Tone

    def __str__(self) -> str:
        return f"{self.symbol} {self.words}"


def standing(run: Run, environment: Environment) -> Badge:
    caveats = {
        "simulated": run.simulated,
        "virtual GPU": is_virtual(run, environment),
        "planted fault": run.fault is not None and run.verdict != "unavailable",
    }
    caveat = ", ".join(words for words, holds in caveats.items() if holds)
    suffix = f" ({caveat})" if caveat else ""
    if run.verdict in FAILING:
        return Badge("✗", run.verdict.upper() + suffix, "bad")
    if run.errors:
        return Badge("✗", ("GONE" if run.verdict == "unavailable" else "FAIL") + suffix, "bad")
    if unsettled(run.findings):
        return Badge("◐", UNSETTLED + suffix, "doubt")
    if run.verdict != "pass":
        return Badge("–", run.verdict + suffix, "doubt")
    if undecided(run):
        return Badge("◐", f"partly checked{suffix}", "doubt")
    if caveat:
        return Badge("◇", f"no error{suffix}", "doubt")
    return Badge("✓", "pass (coarse)" if run.coverage else "pass", "good")


def undecided(run: Run) -> list[str]:
    return [name for name, status in run.checks.items() if status not in ("pass", "fail")]


def model_name(run: Run) -> str:
    return run.model.name.removesuffix(".safetensors").removesuffix(".pth") if run.model else "ops"


def _is_implied(run: Run) -> bool:
    """Whether the device's name says which engine ran."""
    backend = backend_named(run.engine)
    return backend.built_in or not backend.runs_model


def engine_name(run: Run) -> str:
    """Empty for the engine that the device implies, run in the usual way."""
    parts = [
        None if _is_implied(run) else run.engine,
        f"'{run.strategy}'" if run.strategy else None,
        run.mode if run.mode != "eager" else None,
    ]
    return " ".join(filter(None, parts))


def backend_name(run: Run) -> str:
    if run.strategy:
        return engine_name(run)
    return f"{run.device} ({engine})" if (engine := engine_name(run)) else run.device


def candidate_name(run: Run) -> str:
    """A strategy names its devices and dtypes itself."""
    if run.strategy:
        return engine_name(run)
    return f"{run.device} {run.dtype}" + f" ({engine_name(run)})" * bool(engine_name(run))


def label(run: Run) -> str:
    return f"{model_name(run)} {candidate_name(run)}"


def differences(runs: Sequence[tuple[Run, Environment]]) -> list[str]:
    """For each run, what tells it from others of the same machine and label. Mostly nothing."""
    groups = defaultdict(list)
    for index, (run, environment) in enumerate(runs):
        groups[machine_name(environment), label(run)].append(index)
    found = [""] * len(runs)
    for group in (each for each in groups.values() if len(each) > 1):
        traits = [_traits(*runs[index]) for index in group]
        names = [name for name in traits[0] if len({str(each.get(name)) for each in traits}) > 1]
        texts = [
            ", ".join(f"{name} {each[name]}" for name in names if each.get(name) is not None)
            for each in traits
        ]
        for number, (index, text) in enumerate(zip(group, texts, strict=True), 1):
            found[index] = text if texts.count(text) == 1 else f"{text}, no. {number}".removeprefix(", ")
    return found


def _traits(run: Run, environment: Environment) -> dict[str, object]:
    return {
        "torch": environment.torch,
        "fault": run.fault,
        "weights": run.model and run.model.fingerprint[:8],
        "prompt tokens": run.prompt_tokens,
        "tokens": run.tokens,
        "seed": run.seed,
        "checks": "+".join(run.checks),
        **{name: run.settings.get(name) for name in ("allow_tf32", "kernels", "half", "fast_math")},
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
    return figure(run.layers.own_error) if run.layers.steps_judged else "not judged"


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
    return (
        f"Quantising alone, in exact arithmetic, moves the logits by {figure(cost.logit_drift)} of their "
        f"size (KL divergence {figure(cost.kl_divergence)}), and keeps the top token at "
        f"{share(cost.top_token_agreement)} of positions. That is no fault of the backend."
    )


def own_model_command(run: Run) -> str:
    engine = [] if _is_implied(run) else ["--engine", run.engine]
    where = ["--strategy", run.strategy] if run.strategy else ["--device", run.device]
    return shlex.join(["crosscheck", "run", "--model", "MODEL.pth", *engine, *where])
