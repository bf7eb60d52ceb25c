"""The checks, in the order in which they run. Each takes a `Trial` and returns an `Outcome`."""

from collections.abc import Callable

from harness._checks.base import Outcome, Trial
from harness._checks.layers import check_layers
from harness._checks.speed import check_speed
from harness._checks.tokens import check_tokens

CHECKS: dict[str, Callable[[Trial], Outcome]] = {
    "layers": check_layers,
    "tokens": check_tokens,
    "speed": check_speed,
}
