"""The error that quantising causes by itself, with no backend involved."""

from collections.abc import Callable, Collection, Mapping

import numpy as np

from harness.checks.layers.report import divergence, relative
from harness.checks.layers.series import figure
from harness.core import Finding, Quantisation, first_few
from harness.numerics import mean_share, shares, thresholds
from reference import Array, Floats, Tensor

Part = int | None
"""A block's number, or None for the embedding and the head."""


class Cost:
    """Compares the logits of the quantised weights with the original's, both in fp64."""

    def __init__(self) -> None:
        self._rows: list[Array] = []

    @np.errstate(all="ignore")
    def add(self, quantised: Array | Floats, exact: Array) -> "Cost":
        ids = min(quantised.shape[1], exact.shape[1])
        x, y = quantised[:, :ids], exact[:, :ids]
        agree = x.argmax(-1) == y.argmax(-1)
        self._rows.append(np.stack([relative(x, y), divergence(x, y), agree, shares(x, y)], 1))
        return self

    @property
    def share(self) -> float:
        return mean_share(np.concatenate(self._rows)[:, 3])

    @property
    def is_ruinous(self) -> bool:
        return bool(self._rows) and self.share > thresholds.DECISIVE_SHARE

    def result(self) -> Quantisation | None:
        if not self._rows:
            return None
        drift, kl, agreement, _ = np.concatenate(self._rows).mean(0)
        return Quantisation(figure(drift), figure(kl), float(agreement), figure(self.share))


def ruin_finding(
    cost: Cost,
    types: str,
    errors: Mapping[Part, float],
    cost_without: Callable[[Collection[Part]], Cost],
    cost_in_8_bits: Callable[[], Cost] | None,
) -> Finding:
    """`errors` are each part's own. `cost_without` tries the model with those parts unquantised."""
    ranked = sorted(errors, key=errors.__getitem__, reverse=True)
    remedy, kept = "No remedy was found, short of the unquantised model.", ranked[:3]
    for count in (2**power for power in range((len(ranked) // 2).bit_length())):
        if not (tried := cost_without(ranked[:count])).is_ruinous:
            kept = ranked[:count]
            remedy = (
                f"Leave {_names(kept, len(kept))} unquantised. That was tried, and left {tried.share:.0%}."
            )
            break
    else:
        if cost_in_8_bits and not (tried := cost_in_8_bits()).is_ruinous:
            remedy = f"Quantise to 8 bits. That was tried, and left {tried.share:.0%}."
    message = (
        f"Quantising to {types} ruins this model's output: the logits are off by "
        f"{cost.share:.0%} of their standard "
        f"deviation. The quantisation is the cause, not the conversion or the backend. It does most harm in "
        f"{_names(kept, 3)}. {remedy}"
    )
    return Finding("precision", "error", message, layer=ranked[0], code="ruined_by_quantising")


def _names(parts: Collection[Part], most: int) -> str:
    return first_few(["the embedding and head" if x is None else f"block {x}" for x in parts], most)


class In8Bits(Tensor):
    """A matrix as Q8_0 would hold it."""

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self._tensor = tensor.shape, tensor

    def rows(self, start: int, stop: int) -> Floats:
        values = self._tensor.rows(start, stop)
        if len(self.shape) < 2 or self.shape[-1] % 32:
            return values
        groups = values.reshape(-1, 32)
        steps = np.maximum(np.abs(groups).max(1, keepdims=True), np.finfo(np.float32).tiny * 127) / 127
        return (np.round(groups / steps) * steps).reshape(values.shape)
