"""What it costs that mlx-lm departs from RWKV-7: a state and a decay in 16 bits, and a fixed GroupNorm eps.

The steps are checked as mlx-lm defines them, so these never look like a wrong backend. Each is measured here
by making only that change to the reference.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from harness.checks.base import LONGEST_CALL, chunks
from harness.core import BF16, FP16, FP32, Finding, Format
from harness.numerics import MlxArithmetic, round_to, shares, thresholds
from reference import Array, Model, Op, Recurrence, Steps, run, v7

NOTABLE_SHARE = 0.05
"""Of the logits' standard deviation. All other rounding in bf16 together moves them by about 1%."""


class NarrowRecurrence(Steps):
    def __init__(self, model: Model, dtype: Format) -> None:
        super().__init__(model)
        self._dtype = dtype

    def compute(self, site: str, op: Op, *args: Any) -> Array:
        return round_to(self._dtype, op(*args)) if op is v7.decay else op(*args)

    def next_state(self, position: int, recurrence: Recurrence, state: Array) -> Array:
        return round_to(self._dtype, state)


def cost_of(changed: Steps, model: Model, tokens: Sequence[int]) -> Array:
    """The `shares` of the changed equations."""
    exact_state = state = None
    parts = []
    for part in chunks(tokens, LONGEST_CALL):
        exact, exact_state = run(Steps(model), part, exact_state)
        logits, state = run(changed, part, state)
        parts.append(shares(logits, exact))
    return np.concatenate(parts)


def with_its_eps(model: Model, arithmetic: MlxArithmetic) -> Model:
    return replace(model, group_norm_eps=arithmetic.group_norm_eps)


def departures(
    model: Model, arithmetic: MlxArithmetic, tokens: Sequence[int], drift: Array
) -> Iterator[Finding]:
    """`drift` has the engine's `shares` at these tokens, against the model `with_its_eps`."""
    as_run, dtype = with_its_eps(model, arithmetic), arithmetic.dtype
    if as_run.group_norm_eps != model.group_norm_eps:
        cost = cost_of(Steps(as_run), model, tokens)
        if (beyond := cost > thresholds.DRIFT_LIMIT * dtype.roundoff).any():
            site, position = "blocks.0.att.ln_x", int(beyond.argmax())
            text = (
                f"{site}, token {position}: mlx-lm uses a GroupNorm eps of {as_run.group_norm_eps:g} in "
                f"every block, but this model's is {model.group_norm_eps:g}. That alone moves the logits by "
                f"up to {100 * cost.max():.2g}% of their standard deviation, on any device. This is not a "
                f"bug in the backend. After loading, set attn.g_norm.eps = {model.group_norm_eps:g} in each "
                "layer."
            )
            yield Finding("mismatch", "error", text, 0, site, position, code="wrong_conversion")
    if dtype != FP32 and _by_quarter(drift).max() > NOTABLE_SHARE:
        yield from _narrow_recurrence(as_run, dtype, tokens, _by_quarter(drift))


def _by_quarter(by_position: Array) -> Array:
    """The error of a state builds up over many tokens, so a single token does not decide."""
    return np.array([np.median(part) for part in np.array_split(by_position, 4)])


def _narrow_recurrence(model: Model, dtype: Format, tokens: Sequence[int], drift: Array) -> Iterator[Finding]:
    """Only as much as both the engine and the changed reference show is put down to this cause."""
    cost = _by_quarter(cost_of(NarrowRecurrence(model, dtype), model, tokens))
    worst = int((shown := np.minimum(cost, drift)).argmax())
    if not shown[worst] > NOTABLE_SHARE:
        return
    for wider in (FP16, FP32) if dtype == BF16 else (FP32,):
        if (
            left := _by_quarter(cost_of(NarrowRecurrence(model, wider), model, tokens)).max()
        ) < NOTABLE_SHARE:
            break
    ruins = shown[worst] > thresholds.DECISIVE_SHARE
    text = (
        f"mlx-lm keeps RWKV's state and decay in {dtype.name}, which {'ruins' if ruins else 'changes'} this "
        f"model's output: from token {worst * len(tokens) // 4}, the logits are off by {drift[worst]:.0%} of "
        f"their standard deviation. A decay above {1 - dtype.roundoff / 2:.4g} rounds to 1, and small "
        "updates of the state are lost. This is not a bug in the backend: rounding only those two in the "
        f"fp64 reference gives {cost[worst]:.0%}. Rounding them to {wider.name} gives {left:.1%}, so use "
        f"{wider.name}."
    )
    if ruins:
        yield Finding("precision", "error", text, code="logits_too_noisy")
    else:
        yield Finding("precision", "warning", text, code="cheaper_arithmetic")
