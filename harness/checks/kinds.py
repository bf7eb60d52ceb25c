"""What each kind of model declares for the checks. A new kind needs a `ModelKind`, and a line in `_KINDS`."""

import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from harness.checks.base import CheckContext, CheckResult, ForwardCall
from harness.checks.logits.base import ReferenceLogits
from harness.checks.logits.judge import LogitJudge
from reference import Array, Model

_KINDS = {
    "rwkv": "harness.checks.layers.rwkv:RWKV",
    "language": "harness.checks.layers.language:LANGUAGE",
    "mlx": "harness.checks.ports.mlx:MLX",
    "gguf": "harness.checks.layers.nodes:GGUF",
}
"""By `Model.kind`. Each is imported only when it is needed, since `language` imports torch."""
Sequences = Sequence[Sequence[ForwardCall]]


@dataclass(frozen=True)
class Reads:
    """What a model must read to compute one token. That limits its speed."""

    weights: int
    bytes: int
    head: int = 0
    """How many of the weights an engine may skip, for a token whose logits it does not return."""
    grows: bool = True
    """Whether a cache grows with the sequence, so that later tokens take longer."""


@dataclass(frozen=True)
class ModelKind:
    check_layers: Callable[[CheckContext], CheckResult]
    logits: Callable[[CheckContext, Sequences], Callable[[], ReferenceLogits]]
    """Also takes whole sequences that it may precompute. Returns a factory of fresh references."""
    reader: Callable[[Any, Any], Callable[[Sequence[int]], Array]]
    """Takes the model and the engine. Each call of its result reads more tokens, and gives fp64 logits."""
    reads: Callable[[CheckContext, int], Reads]
    """Also takes the fewest tokens that a cache holds."""
    reference_cost: int = 1
    """How long the reference takes for each weight, as a multiple of the usual time."""


def kind_of(model: Model) -> ModelKind:
    return pkgutil.resolve_name(_KINDS[model.kind])


def check_layers(context: CheckContext) -> CheckResult:
    """The layer check: own error at every step, drift, an untraced run, and a repeat of that run."""
    return kind_of(context.model).check_layers(context)


def logit_judges(context: CheckContext, sequences: Sequences) -> Callable[[], LogitJudge]:
    """Returns a factory of judges. `sequences` are whole, and may be precomputed in one batch."""
    new_reference = kind_of(context.model).logits(context, sequences)
    return lambda: LogitJudge(new_reference(), context.arithmetic.dtype)
