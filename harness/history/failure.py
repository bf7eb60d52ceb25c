"""What a pass has to show before an earlier failure counts as fixed."""

import math
from dataclasses import dataclass, field

from harness.core import Run


def _recorded(run: Run) -> tuple[float, ...]:
    """How many steps and logits the engine recorded, and how many positions ran untraced."""
    untraced = (run.layers and run.layers.untraced_positions) or math.inf
    if not run.coverage:
        return math.inf, math.inf, untraced
    steps = run.layers.steps_judged + run.layers.steps_not_judged if run.layers else 0
    return steps, run.logits_shown or 0, untraced


@dataclass
class OpenFailure:
    since: int
    checks: set[str] = field(default_factory=set)
    ops: set[tuple[str, str]] = field(default_factory=set)
    recorded: set[tuple[float, ...]] = field(default_factory=set)

    def add(self, run: Run) -> None:
        self.checks |= {name for name, status in run.checks.items() if status == "fail"}
        self.ops |= {(result.op, result.dtype) for result in run.ops if result.status == "wrong"}
        # A run that stopped early has no `coverage` either, but it did not record every step.
        if run.layers or any(error.site for error in run.errors):
            self.recorded.add(_recorded(run))

    def why_not_fixed(self, run: Run) -> str | None:
        """Why `run`, which did not fail, does not prove a fix. None if it does."""
        if run.verdict != "pass":
            return run.reason or f"The verdict is {run.verdict}."
        if names := sorted(name for name in self.checks if run.checks.get(name) != "pass"):
            return f"Failed before, and not checked in this run: {', '.join(names)}."
        checked = {(result.op, result.dtype) for result in run.ops if result.status != "unchecked"}
        if ops := sorted(self.ops - checked):
            return f"{' in '.join(ops[0])} was wrong before, and was not checked in this run."
        steps, logits, untraced = _recorded(run)
        if any(steps < old_steps or logits < old_logits for old_steps, old_logits, _ in self.recorded):
            return "This run recorded fewer steps or logits than the run that failed."
        if "layers" in self.checks and any(untraced < old for *_, old in self.recorded):
            return "Its untraced runs were shorter than those of the run that failed. Add --full."
        return None
