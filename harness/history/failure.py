"""What a pass has to show before an earlier failure counts as fixed."""

import math
from dataclasses import dataclass, field

from harness.core import Run


def _detail(run: Run) -> tuple[float, float]:
    """How many steps and logits the engine showed."""
    if not run.coverage:
        return math.inf, math.inf
    steps = run.layers.steps_judged + run.layers.steps_not_judged if run.layers else 0
    return steps, run.logits_shown or 0


@dataclass
class OpenFailure:
    since: int
    checks: set[str] = field(default_factory=set)
    ops: set[tuple[str, str]] = field(default_factory=set)
    details: set[tuple[float, float]] = field(default_factory=set)

    def add(self, run: Run) -> None:
        self.checks |= {name for name, status in run.checks.items() if status == "fail"}
        self.ops |= {(each.op, each.dtype) for each in run.ops if each.status == "wrong"}
        # A run that stopped early has no coverage either, and that does not mean that it showed all.
        if run.layers or any(each.site for each in run.errors):
            self.details.add(_detail(run))

    def doubt(self, run: Run) -> str | None:
        """Why `run`, which did not fail, shows no fix. None if it does."""
        if run.verdict != "pass":
            return run.reason or f"The verdict is {run.verdict}."
        if names := sorted(name for name in self.checks if run.checks.get(name) != "pass"):
            return f"No verdict now from the checks that failed: {', '.join(names)}."
        judged = {(each.op, each.dtype) for each in run.ops if each.status != "unchecked"}
        if ops := sorted(self.ops - judged):
            return f"{' in '.join(ops[0])} was wrong, and was not judged now."
        steps, logits = _detail(run)
        if any(steps < its_steps or logits < its_logits for its_steps, its_logits in self.details):
            return "This pass is coarser than the run that failed."
        return None
