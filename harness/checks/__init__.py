"""The checks. To add one, write a function that takes a `CheckContext` and returns a `CheckResult` (see
`base.py`), and list it in `registry.py`. The `ops` check needs no model, so the runner calls it separately.
"""

from harness.checks.base import (
    CheckContext,
    CheckResult,
    ForwardCall,
    Progress,
    ProgressDisplay,
    ShowProgress,
)
from harness.checks.kinds import kind_of
from harness.checks.layers.findings import makes_logits_wrong, site_findings
from harness.checks.layers.tracing import TraceJudge, window_size
from harness.checks.layers.window import Window
from harness.checks.ops import GENERATED_CASES, OpsSetup, ProbeSettings
from harness.checks.original.check import check_original
from harness.checks.original.rwkv import quantising_cost
from harness.checks.registry import CHECKS
from harness.checks.speed import flag_fast_and_wrong
