"""What quantising costs by itself, with no backend involved. This is reported, never judged."""

from collections.abc import Sequence

from harness.checks.base import LONGEST_CALL
from harness.checks.layers.drift import divergence, relative
from harness.checks.layers.series import figure
from harness.core import Quantisation
from reference import Model, forward


def quantisation_cost(model: Model, quantised: Model, prompt: Sequence[int]) -> Quantisation:
    """The means over the start of the prompt."""
    exact, got = (forward(each, prompt[:LONGEST_CALL])[0] for each in (model, quantised))
    return Quantisation(
        figure(relative(got, exact).mean()),
        figure(divergence(got, exact).mean()),
        float((got.argmax(-1) == exact.argmax(-1)).mean()),
    )
