"""Which runs are of one configuration, and which of them continues which."""

from collections.abc import Hashable, Sequence

from harness.core import Environment, Run, Setting

WORK_FIELDS: dict[str, Setting] = {
    "probe_depth": "quick",
    "strict": False,
    "probed_rows": None,
    "trace": None,
    "script": None,
}
"""The fields of a run that say what was asked, each with what None stands for."""

RunAndEnvironment = tuple[Run, Environment]


def work_of(run: Run) -> Hashable:
    """What was asked of the device. A pass on other work says nothing of an earlier failure.

    A planted fault is left out, as it stands for a change in the backend. Sampling is left to `pair`.
    """
    model = run.model and (run.model.name, run.model.fingerprint)
    asked = (run.prompt, run.prompt_tokens, run.tokens, run.seed, tuple(sorted(run.checks)))
    scope = tuple(getattr(run, name) or usual for name, usual in WORK_FIELDS.items())
    return model, run.dtype, run.mode, run.strategy, run.truth, asked, scope


def configuration(run: Run) -> tuple[str, str, Hashable]:
    return run.engine, run.device, work_of(run)


def variant(run: Run, about: Environment) -> Hashable:
    """What tells apart runs of one configuration on one night."""
    return frozenset(run.settings.items()), about.torch, run.sampling


def pair(runs: Sequence[RunAndEnvironment], earlier: Sequence[RunAndEnvironment]) -> dict[int, int]:
    """For each run of one configuration, the index of the earlier one that it continues, if any.

    Equal variants go together first. Other sampling is other work, but a run that stops early shows none.
    """

    def same(one: RunAndEnvironment, other: RunAndEnvironment) -> bool:
        return variant(*one) == variant(*other)

    def sampled_alike(one: RunAndEnvironment, other: RunAndEnvironment) -> bool:
        return len({run.sampling for run, _ in (one, other)} - {None}) < 2

    pairs: dict[int, int] = {}
    for fits in (same, sampled_alike):
        for number, run in enumerate(runs):
            for index, other in enumerate(earlier):
                if number not in pairs and index not in pairs.values() and fits(run, other):
                    pairs[number] = index
    return pairs
