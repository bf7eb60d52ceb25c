"""The one view of the results. Every format takes its verdicts, headline, caveats and scope from here."""

import shlex
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from harness.backends import backend_named
from harness.core import (
    Environment,
    Finding,
    Results,
    Run,
    counted,
    first_few,
    is_virtual,
    machine_name,
    unconfirmed_fix,
)
from reports import words
from reports.words import Badge

INTERRUPTED = "Interrupted: anything not listed here was not checked."
NOTHING_CHECKED = "Nothing could be checked"
_FAR_FROM_FP64 = ("cheaper_arithmetic", "beyond_range", "ruined_by_quantising", "ruined_by_setting")
"""The codes of warnings about a result that is beyond its tolerance, for a known cause."""
_FAILURE_WORDS = {"crash": "CRASH", "timeout": "TIMEOUT", "unavailable": "GONE"}
_MOST_PLACES = 12
_CONDITIONS = {
    "simulated": "{run.device} is simulated, so this says nothing about real hardware.",
    "virtual GPU": "{run.device} is a virtual machine's GPU, so this says nothing about a real Mac.",
    "planted fault": "The fault {run.fault} was planted on purpose, so this says nothing about the device.",
}
"""The tags that may follow a verdict, with their caveats."""
_SHORTFALLS = {"simulated": "simulated", "virtual GPU": "on a virtual GPU", "planted fault": "given a fault"}


@dataclass(frozen=True)
class RunView:
    run: Run
    environment: Environment
    number: int = 1
    source: int = 0
    """The index of the results that it came from."""
    affixes: tuple[str, str] = ("", "")
    """What goes before and after its name to make it unique: its machine, and how it differs from others."""

    @property
    def label(self) -> str:
        return words.label(self.run).join(self.affixes)

    @property
    def backend(self) -> str:
        return words.backend_name(self.run).join(self.affixes)

    @property
    def candidate(self) -> str:
        """Its name among the runs of one model."""
        return words.candidate_name(self.run).join(self.affixes)

    @property
    def virtual(self) -> bool:
        return is_virtual(self.run, self.environment)

    @property
    def cause(self) -> Finding | None:
        return next(iter(self.run.errors), None)

    @property
    def fix(self) -> str | None:
        return next((finding.fix for finding in self.run.findings if finding.fix), None)

    @property
    def conditions(self) -> list[str]:
        """Whatever keeps its result from applying to real hardware."""
        planted = self.run.fault and self.run.verdict != "unavailable"
        applies = {"simulated": self.run.simulated, "virtual GPU": self.virtual, "planted fault": planted}
        return [tag for tag in _CONDITIONS if applies[tag]]

    def qualified(self, text: str) -> str:
        return f"{text} ({', '.join(self.conditions)})" if self.conditions else text

    @cached_property
    def badge(self) -> Badge:
        run = self.run
        if run.failed:
            return Badge("✗", self.qualified(_FAILURE_WORDS.get(run.verdict, "FAIL")), "bad")
        if unconfirmed_fix(run.findings):
            return Badge("◐", self.qualified(words.FIX_NOT_CONFIRMED), "doubt", words.FIX_NOT_CONFIRMED)
        if run.verdict != "pass":
            return Badge("–", self.qualified(run.verdict), "doubt", run.verdict)
        if run.partly_checked:
            return Badge("◐", self.qualified("partly checked"), "doubt", "only partly checked")
        if run.diff and (run.diff.cut_off or any(finding.code == "wrong_op" for finding in run.findings)):
            return Badge("◐", self.qualified("no difference found"), "doubt", "not shown to be right")
        if self.conditions:
            return Badge("◇", self.qualified("no error"), "doubt", _SHORTFALLS[self.conditions[0]])
        extent = "some steps" if run.layers and run.layers.steps_judged else "logits only"
        applies = {
            extent: run.coverage,
            "known bugs": any(finding.known_bug for finding in run.findings),
            "loses precision": any(finding.code in _FAR_FROM_FP64 for finding in run.findings),
            "overflow": any(finding.kind == "overflow" for finding in run.findings),
        }
        limits = ", ".join(limit for limit, is_so in applies.items() if is_so)
        return Badge("✓", f"PASS ({limits})" if limits else "PASS", "good")

    @property
    def why(self) -> str:
        """Why it did not pass."""
        finding = self.cause or unconfirmed_fix(self.run.findings)
        return finding.message if finding else self.run.reason or "No reason was recorded."

    @property
    def caveats(self) -> list[str]:
        """What its result does not show."""
        run = self.run
        lines = [_CONDITIONS[tag].format(run=run) for tag in self.conditions]
        if run.simulated_as:
            lines.insert(1, f"It had the ops, flags and errors of {run.simulated_as}, but ran on the CPU.")
        children = Counter(run.not_followed)
        lines += [
            f"Not followed: {child}{f' ({n:,} processes)' if n > 1 else ''}." for child, n in children.items()
        ]
        if run.sample:
            lines.append(f"{run.sample} An error in another call would not show.")
        if run.verdict == "pass":
            if run.checks_left_out:
                lines.append(f"Not checked: {', '.join(run.checks_left_out)}. The other checks passed.")
            if run.calls_left_out and not run.sample:
                lines.append(f"Op calls not checked: {run.calls_left_out:,}. This covers only the others.")
            if run.coverage:
                lines.append(run.coverage)
        elif not run.failed:
            subject = f"{run.device} is unavailable" if run.verdict == "unavailable" else "Not checked"
            lines.append(f"{subject}: {run.reason or self.why}")
        places = run.outside_work
        more = [f"Such kernels and writes are at {len(places):,} lines in all. results.json has each."]
        return lines + places[:_MOST_PLACES] + more * (len(places) > _MOST_PLACES)


@dataclass(frozen=True)
class ResultsView:
    results: tuple[Results, ...]
    rows: tuple[RunView, ...]

    @cached_property
    def failed(self) -> list[RunView]:
        """Those that name a site come first, as they say the most."""
        rows = [row for row in self.rows if row.run.failed]
        return sorted(rows, key=lambda row: not (row.cause and row.cause.site))

    @cached_property
    def by_urgency(self) -> list[RunView]:
        others = [row for row in self.rows if not row.run.failed]
        return self.failed + sorted(others, key=lambda row: not row.run.findings)

    @property
    def complete(self) -> bool:
        return all(results.complete for results in self.results)

    @cached_property
    def dtypes(self) -> list[str]:
        return words.sorted_dtypes(row.run.dtype for row in self.rows)

    @cached_property
    def matrix(self) -> dict[str, dict[str, dict[str, RunView]]]:
        """By model, backend and dtype."""
        models: dict[str, dict[str, dict[str, RunView]]] = {}
        for row in sorted(self.rows, key=lambda row: row.run.model is None):
            backends = models.setdefault(words.model_name(row.run), {})
            backends.setdefault(row.backend, {})[row.run.dtype] = row
        return models

    @cached_property
    def headline(self) -> Badge:
        total, calls = len(self.rows), ""
        if total == 1 and self.rows[0].run.is_diff and self.rows[0].run.verdict in ("pass", "fail"):
            return _diff_headline(self.rows[0])
        if left_out := sum(row.run.calls_left_out for row in self.rows):
            all_calls = sum(result.cases for row in self.rows for result in row.run.ops)
            calls = f". Op calls not checked: {left_out:,} of {all_calls:,}"
        # Each run of a watch lists the same children.
        if children := sum({row.source: len(row.run.not_followed) for row in self.rows}.values()):
            calls += (
                f". {children:,} child {'processes were' if children > 1 else 'process was'} not followed"
            )
        if self.failed:
            subject = f"{len(self.failed):,} of {total:,} runs" if total > 1 else "The run"
            return Badge("✗", f"{subject} failed{calls}", "bad")
        if not any(row.run.verdict == "pass" for row in self.rows):
            return Badge("–", NOTHING_CHECKED + calls, "doubt")
        if not self.complete:
            return Badge("◐", f"Interrupted, with no error so far{calls}", "doubt")
        if parts := shortfalls([row.badge for row in self.rows], total):
            return Badge("◐", f"No error found, but {', '.join(parts)}{calls}", "doubt")
        return Badge("✓", f"All {total:,} runs passed" if total > 1 else "The run passed", "good")

    @cached_property
    def caveats(self) -> list[str]:
        """One that applies to only some of the runs names them."""
        cut_off = [line for row in self.rows if row.run.diff for line in row.run.diff.cut_off]
        lines = cut_off or ([] if self.complete else [INTERRUPTED])
        for line, labels in words.grouped((line, row.label) for row in self.rows for line in row.caveats):
            which = f" (Applies to {first_few(labels)}.)" if len(labels) < len(self.rows) else ""
            lines.append(line + which)
        lines += self._missing_shards()
        machines = [machine_name(results.environment) for results in self.results]
        for machine, results in zip(machines, self.results, strict=True):
            if absent := ", ".join(device.device for device in results.absent_devices):
                where = f" on {machine}" if len(set(machines)) > 1 else ""
                lines.append(f"Not found{where}, so not checked: {absent}. `crosscheck devices` says why.")
        return list(dict.fromkeys(lines))

    def _missing_shards(self) -> list[str]:
        shards = [
            (words.candidate_name(row.run), row.run.shard.partition("/"))
            for row in self.rows
            if row.run.shard
        ]
        lines = []
        for (name, count), parts in words.grouped(((name, n), i) for name, (i, _, n) in shards):
            if missing := [f"{i}/{count}" for i in range(1, int(count) + 1) if str(i) not in parts]:
                lines.append(f"These results lack the shards {first_few(missing, 8)} of the ops on {name}.")
        return lines

    @property
    def notes(self) -> list[str]:
        """What is no finding, but a user may not expect."""
        lines = list(dict.fromkeys(f"Note: {note}" for row in self.rows for note in row.run.notes))
        lines += [words.kernel_speed(x) for row in self.rows if (x := row.run.speed) and x.kernel_seconds]
        costs = [(row.label, row.run.quantisation) for row in self.rows]
        return lines + [f"{label}: {words.quantisation(cost)}" for label, cost in costs if cost]

    @property
    def scope(self) -> str:
        """What the passes cover. Empty if there are none."""
        if not (rows := [row for row in self.rows if row.run.verdict == "pass" and not row.run.is_diff]):
            return ""
        checks = {name: None for row in rows for name, status in row.run.checks.items() if status == "pass"}
        limits = [f"{row.run.mode} mode" for row in rows if backend_named(row.run.engine).runs_model]
        lengths = [(row.run.prompt_tokens or 0) + (row.run.tokens or 0) for row in rows]
        if tokens := max(lengths + [row.run.layers.positions for row in rows if row.run.layers]):
            limits.append(f"up to {tokens:,} tokens")
        if any(row.run.layers and row.run.layers.untraced_positions for row in rows):
            limits.append("short untraced runs")
        limits += [version for row in rows for version in words.versions(row.environment)]
        detail = f" ({', '.join(dict.fromkeys(limits))})" if limits else ""
        return f"Checks run: {', '.join(checks)}{detail}. Other inputs and versions were not checked."

    @property
    def _has_token_speeds(self) -> bool:
        return any(row.run.speed and row.run.model for row in self.rows)

    @property
    def columns(self) -> list[str]:
        """The columns of numbers in the table of runs. A watch has none."""
        errors = ["own error", "drift"] if any(row.run.layers for row in self.rows) else []
        return errors + (["prefill", "decode"] if self._has_token_speeds else [])

    @property
    def legend(self) -> list[str]:
        """Explains the columns of numbers in the table of runs."""
        reports = [row.run.layers for row in self.rows if row.run.layers]
        lines = [words.OWN_ERROR.format(limit=words.figure(reports[0].own_error_limit))] if reports else []
        if any(report.logit_drift for report in reports):
            lines.append(words.DRIFT)
        if self._has_token_speeds:
            lines.append(words.SPEEDS)
        return lines

    @property
    def own_model_command(self) -> str | None:
        """The next thing to try, once only presets have run, some have passed and none has failed."""
        rows = [row for row in self.rows if row.run.model and backend_named(row.run.engine).runs_model]
        passed = [row.run for row in rows if row.badge.tone == "good"]
        only_presets = all(row.run.model and row.run.model.preset for row in rows)
        if self.failed or not (self.complete and passed and only_presets):
            return None
        run = min(passed, key=lambda run: "cpu" in (run.device, (run.device_type or "").lower()))
        engine = [] if words.engine_is_implied(run) else ["--engine", run.engine]
        where = ["--strategy", run.strategy] if run.strategy else ["--device", run.device]
        return shlex.join(["crosscheck", "run", "--model", "MODEL.pth", *engine, *where])


def _diff_headline(row: RunView) -> Badge:
    run = row.run
    assert run.diff
    if run.failed:
        return Badge("✗", "The runs part, for a cause other than rounding", "bad")
    calls = counted(sum(x.cases for x in run.ops if x.status == "right"), "call")
    agree = f"The runs {'are identical' if run.diff.is_identical else 'agree up to rounding'} in {calls}"
    limits = {
        "a log is cut off": run.diff.cut_off,
        "not all could be compared": run.partly_checked,
        "both have the same wrong op": any(finding.code == "wrong_op" for finding in run.findings),
    }
    if shortfalls := " and ".join(text for text, applies in limits.items() if applies):
        return Badge("◐", f"{agree}, but {shortfalls}", "doubt")
    return Badge("◇", row.qualified(agree), "doubt") if row.conditions else Badge("✓", agree, "good")


def cause_of(finding: Finding) -> Hashable:
    """Equal for findings with one cause. Without a site or an op, only the same message shows that."""
    place = (finding.site, finding.op) if finding.site or finding.op else finding.message
    return finding.kind, finding.severity, finding.code, place


def shortfalls(badges: Iterable[Badge], total: int) -> list[str]:
    """Counts the runs that neither passed nor failed, as in "2 of 3 runs were simulated"."""
    counts = Counter(badge.shortfall for badge in badges if badge.shortfall)
    if total == 1:
        return [f"the run was {shortfall}" for shortfall in counts]
    return [f"{n:,} of {total:,} runs {'was' if n == 1 else 'were'} {text}" for text, n in counts.items()]


def make_view(all_results: Sequence[Results]) -> ResultsView:
    runs = [(run, results.environment) for results in all_results for run in results.runs]
    sources = [source for source, results in enumerate(all_results) for _ in results.runs]
    several = len({machine_name(results.environment) for results in all_results}) > 1
    rows = []
    for index, ((run, environment), difference) in enumerate(zip(runs, words.differences(runs), strict=True)):
        before = f"{machine_name(environment)}: " if several else ""
        after = f" [{difference}]" if difference else ""
        rows.append(RunView(run, environment, index + 1, sources[index], (before, after)))
    return ResultsView(tuple(all_results), tuple(rows))


def caveat_lines(results: Results) -> list[str]:
    """For a front that prints its own verdicts, as pytest does."""
    view = make_view([results])
    return view.caveats + view.notes
