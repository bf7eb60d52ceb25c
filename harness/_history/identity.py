"""Which runs are of one configuration, and which of them continues which."""

from collections.abc import Hashable, Sequence

from harness._results import Environment, Run, Setting

SAMPLING, LOGITS_SHOWN = "sampling", "logits_shown"
"""Flags in which a stored night keeps what it needs of the generations and series that it drops."""

WORK_FLAGS: dict[str, Setting] = {
    "probes": "quick",
    "strict": False,
    "probed_rows": None,
    "trace": None,
    "script": None,
}
"""The flags that say what was asked, each with what its absence means."""
_NO_SETTINGS = ("graph_calls_judged", SAMPLING, LOGITS_SHOWN, *WORK_FLAGS)

Seen = tuple[Run, Environment]


def work_of(run: Run) -> Hashable:
    """What was asked of the device. A pass on other work says nothing of an earlier failure.

    A planted fault is left out, as it stands for a change in the backend. Sampling is left to `pair`.
    """
    model = run.model and (run.model.name, run.model.fingerprint)
    asked = (run.prompt, run.prompt_tokens, run.tokens, run.seed, tuple(sorted(run.checks)))
    flags = tuple(run.flags.get(name, usual) for name, usual in WORK_FLAGS.items())
    return model, run.dtype, run.mode, run.strategy, run.truth, asked, flags


def configuration(run: Run) -> tuple[str, str, Hashable]:
    return run.engine, run.device, work_of(run)


def settings(run: Run) -> dict[str, Setting]:
    return {name: value for name, value in run.flags.items() if name not in _NO_SETTINGS}


def variant(run: Run, about: Environment) -> Hashable:
    """What tells apart runs of one configuration on one night."""
    return frozenset(settings(run).items()), about.torch, run.flags.get(SAMPLING)


def pair(runs: Sequence[Seen], earlier: Sequence[Seen]) -> dict[int, int]:
    """For each run of one configuration, the index of the earlier one that it continues, if any.

    Equal variants go together first. Other sampling is other work, but a run that stops early shows none.
    """

    def same(one: Seen, other: Seen) -> bool:
        return variant(*one) == variant(*other)

    def sampled_alike(one: Seen, other: Seen) -> bool:
        return len({run.flags.get(SAMPLING) for run, _ in (one, other)} - {None}) < 2

    pairs: dict[int, int] = {}
    for fits in (same, sampled_alike):
        for number, run in enumerate(runs):
            for index, other in enumerate(earlier):
                if number not in pairs and index not in pairs.values() and fits(run, other):
                    pairs[number] = index
    return pairs
