"""The checks, in the order in which they run. Each takes a `CheckContext` and returns an `CheckResult`."""

from collections.abc import Callable

from harness.checks.base import CheckContext, CheckResult, Progress, ProgressDisplay, ShowProgress
from harness.checks.layers.check import check_layers
from harness.checks.layers.findings import site_findings, spoils_logits
from harness.checks.layers.quantisation import quantisation_cost
from harness.checks.layers.tracing import TraceJudge, window_size
from harness.checks.layers.window import Window
from harness.checks.ops import GENERATED_CASES, Prober, ProbeSettings
from harness.checks.speed import check_speed, flag_fast_and_wrong
from harness.checks.tokens.check import check_tokens

CHECKS: dict[str, Callable[[CheckContext], CheckResult]] = {
    "layers": check_layers,
    "tokens": check_tokens,
    "speed": check_speed,
}
