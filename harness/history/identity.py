"""Decides which runs have the same configuration, and matches tonight's runs with earlier ones."""

from collections.abc import Hashable, Sequence

from harness.core import Environment, Run, Setting
from harness.ggml import LlamaSettings

WORK_FIELDS: dict[str, Setting] = {
    "probe_depth": "quick",
    "strict": False,
    "probed_rows": None,
    "trace": None,
    "script": None,
    "simulated_as": None,
    "shard": None,
    "original": None,
}
"""The fields of a run that say what work was requested, with the value that None stands for."""

RunAndEnvironment = tuple[Run, Environment]


def work_of(run: Run) -> Hashable:
    """What the device was asked to do. A pass on other work says nothing about an earlier failure.

    A planted fault is left out, as it stands for a change in the backend. `pair` compares the sampling.
    """
    model = run.model and (run.model.name, run.model.fingerprint)
    asked = (run.prompt, run.prompt_tokens, run.tokens, run.seed, tuple(sorted(run.checks)))
    scope = tuple(getattr(run, name) or usual for name, usual in WORK_FIELDS.items())
    return model, run.dtype, run.mode, run.strategy, run.truth, asked, scope


def configuration(run: Run) -> tuple[str, str, Hashable]:
    return run.engine, run.device, work_of(run)


def variant(run: Run, environment: Environment) -> Hashable:
    """How runs of one configuration on one night can differ."""
    return frozenset(run.settings.items()), environment.torch, run.sampling


def pair(runs: Sequence[RunAndEnvironment], earlier: Sequence[RunAndEnvironment]) -> dict[int, int]:
    """For each run of one configuration, the index of the earlier one that it continues, if any.

    Equal variants are paired first. Different sampling, or other options of llama.cpp, are different work.
    But a run that crashed early records neither.
    """

    def same(one: RunAndEnvironment, other: RunAndEnvironment) -> bool:
        return variant(*one) == variant(*other)

    def asked_alike(one: RunAndEnvironment, other: RunAndEnvironment) -> bool:
        options = {LlamaSettings.recorded_in(run.settings) for run, _ in (one, other) if run.settings}
        return len({run.sampling for run, _ in (one, other)} - {None}) < 2 and len(options) < 2

    pairs: dict[int, int] = {}
    for fits in (same, asked_alike):
        for number, run in enumerate(runs):
            for index, other in enumerate(earlier):
                if number not in pairs and index not in pairs.values() and fits(run, other):
                    pairs[number] = index
    return pairs
