"""The checks, in the order in which they run. Each takes a `CheckContext` and returns an `CheckResult`."""

from collections.abc import Callable

from harness.checks.base import CheckContext, CheckResult
from harness.checks.layers.check import check_layers
from harness.checks.speed import check_speed
from harness.checks.tokens.check import check_tokens

CHECKS: dict[str, Callable[[CheckContext], CheckResult]] = {
    "layers": check_layers,
    "tokens": check_tokens,
    "speed": check_speed,
}
