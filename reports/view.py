"""Lays the results of one or more machines side by side. Every file that is written starts from this."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from harness.backends import backend_named
from harness.core import Environment, Finding, Results, Run, counted, is_virtual, machine_name, unsettled
from reports import words
from reports.words import Badge

_DTYPE_ORDER = {"fp32": 0, "fp16": 1, "bf16": 2}


@dataclass(frozen=True)
class RunView:
    number: int
    source: int
    """The index of the results that it came from."""
    run: Run
    environment: Environment
    where: str
    """Its machine, if there are several."""
    difference: str

    def _placed(self, name: str) -> str:
        return f"{self.where}: " * bool(self.where) + name + f" [{self.difference}]" * bool(self.difference)

    @property
    def label(self) -> str:
        return self._placed(words.label(self.run))

    @property
    def backend(self) -> str:
        return self._placed(words.backend_name(self.run))

    @property
    def candidate(self) -> str:
        """Its name among the runs of one model."""
        return self._placed(words.candidate_name(self.run))

    @property
    def ran_model(self) -> bool:
        return bool(self.run.model) and backend_named(self.run.engine).runs_model

    @cached_property
    def standing(self) -> Badge:
        return words.standing(self.run, self.environment)

    @property
    def cause(self) -> Finding | None:
        return next(iter(self.run.errors), None)

    @property
    def why(self) -> str:
        """Why it is no plain pass, in a sentence."""
        run = self.run
        if self.cause:
            return self.cause.message
        if doubt := unsettled(run.findings):
            return doubt.message
        if run.verdict != "pass":
            return run.reason or f"The verdict is {run.verdict}."
        if names := words.undecided(run):
            return f"No verdict from these checks: {', '.join(names)}."
        if run.fault:
            return f"The fault {run.fault} was planted: this is no verdict on the device."
        if run.simulated:
            return "The device is simulated, so this says nothing of real hardware."
        if is_virtual(run, self.environment):
            return "The GPU is a virtual machine's, whose driver is not a real Mac's."
        return ""


@dataclass(frozen=True)
class ResultsView:
    results: tuple[Results, ...]
    rows: tuple[RunView, ...]

    @cached_property
    def failed(self) -> list[RunView]:
        """Those that name a step come first, as they say the most."""
        rows = [row for row in self.rows if row.standing.tone == "bad"]
        return sorted(rows, key=lambda row: not (row.cause and row.cause.site))

    @cached_property
    def by_urgency(self) -> list[RunView]:
        others = [row for row in self.rows if row.standing.tone != "bad"]
        return self.failed + sorted(others, key=lambda row: not row.run.findings)

    @property
    def complete(self) -> bool:
        return all(each.complete for each in self.results)

    @cached_property
    def dtypes(self) -> list[str]:
        return sorted(
            {row.run.dtype for row in self.rows}, key=lambda each: (_DTYPE_ORDER.get(each, 3), each)
        )

    @cached_property
    def matrix(self) -> dict[str, dict[str, dict[str, RunView]]]:
        """By model, backend and dtype."""
        models: dict[str, dict[str, dict[str, RunView]]] = {}
        for row in sorted(self.rows, key=lambda row: row.run.model is None):
            backends = models.setdefault(words.model_name(row.run), {})
            backends.setdefault(row.backend, {})[row.run.dtype] = row
        return models

    @property
    def headline(self) -> Badge:
        total, passed = len(self.rows), sum(row.standing.tone == "good" for row in self.rows)
        if self.failed and total == 1:
            return Badge("✗", "The run failed", "bad")
        if self.failed:
            return Badge("✗", f"{len(self.failed):,} of {counted(total, 'run')} failed", "bad")
        if not any(row.run.verdict == "pass" for row in self.rows):
            return Badge("–", "Nothing could be checked", "doubt")
        if not self.complete:
            return Badge("◐", "Cut short: no error so far", "doubt")
        if passed < total:
            share = f"{total - passed:,} of {counted(total, 'run')}"
            return Badge("◐", f"No error found, but {share} gave no full verdict", "doubt")
        return Badge("✓", f"All {total:,} runs passed" if total > 1 else "The run passed", "good")

    @property
    def doubts(self) -> dict[str, list[RunView]]:
        """The runs that neither passed nor failed, by their reason."""
        reasons: dict[str, list[RunView]] = {}
        for row in self.rows:
            if row.standing.tone == "doubt":
                reasons.setdefault(row.why, []).append(row)
        return reasons

    @property
    def caveats(self) -> list[str]:
        runs = [row.run for row in self.rows]
        lines = [
            f"The fault {fault} was planted: this is no verdict on the device."
            for fault in dict.fromkeys(run.fault for run in runs if run.fault)
        ]
        lines = [line for line in lines if line not in self.doubts]
        if not self.complete:
            lines.append("Interrupted: the runs not listed were not checked.")
        for results in self.results:
            if absent := ", ".join(device.device for device in results.absent_devices):
                where = f" on {machine_name(results.environment)}" * any(row.where for row in self.rows)
                lines.append(f"Not checked, as absent{where}: {absent}.")
        return list(dict.fromkeys(lines))

    @property
    def scope(self) -> str:
        """What the passes cover."""
        passed = [row for row in self.rows if row.run.verdict == "pass"]
        if not passed:
            return ""
        checks = dict.fromkeys(
            name for row in passed for name, status in row.run.checks.items() if status == "pass"
        )
        software = dict.fromkeys(each for row in passed for each in words.versions(row.environment))
        lengths = [(row.run.prompt_tokens or 0) + (row.run.tokens or 0) for row in passed]
        return (
            f"A pass covers only what ran: the checks {', '.join(checks)}"
            + f", on at most {max(lengths):,} tokens" * bool(max(lengths))
            + f", with {', '.join(software)}" * bool(software)
            + "."
        )


def make_view(results: Sequence[Results]) -> ResultsView:
    runs = [(source, run, each.environment) for source, each in enumerate(results) for run in each.runs]
    differences = words.differences([(run, environment) for _, run, environment in runs])
    several = len({machine_name(each.environment) for each in results}) > 1
    rows = (
        RunView(index + 1, source, run, environment, machine_name(environment) * several, differences[index])
        for index, (source, run, environment) in enumerate(runs)
    )
    return ResultsView(tuple(results), tuple(rows))
