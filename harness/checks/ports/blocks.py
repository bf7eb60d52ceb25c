"""Compares what a port of a language model recorded with its original, a window of tokens at a time."""

import contextlib
import copy
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import nn

from harness.checks.layers.series import Worst, figure
from harness.checks.logits.language import Pass
from harness.core import Finding, Format, Module, Site, counted, first_few
from harness.modules import Fp64Model
from harness.numerics import OWN_ERROR_LIMIT, Shortcut, precision_of
from harness.original import (
    INPUT,
    LOGITS,
    PortSimulation,
    Recomputed,
    Step,
    judge_steps,
    known_variants,
    language_pass,
    recorded_sites,
    step_finding,
    swap_gelu,
)
from harness.workloads import BlockwiseModel
from reference import Array, Floats

Sites = Mapping[str, Array | Floats]

_OTHER_GELU = (
    "Only one of the port and the original approximates GELU with tanh. That changes a value by at most "
    "0.0005, so the original was computed in the port's way."
)
_TOO_SHORT = (
    "This model's attention changes after {:,} tokens, as with a sliding window. "
    "Only a longer prompt checks that."
)


@dataclass(frozen=True)
class WrongStep:
    step: Step
    position: int
    variant: str | None
    """A change to the original after which the port agrees with it."""


def site_reader(model: BlockwiseModel, dtype: Any = np.float64) -> Callable[[Sequence[int]], dict[str, Any]]:
    """Each call of the result runs the model in fp64 on more tokens, and gives their sites.

    The rotary tables are left out. Ports have none, and a mistake in them belongs to the first attention.
    """
    exact = Pass(Fp64Model(model.module))
    tables = {name.rpartition(".")[0] for name, _ in model.module.named_buffers() if "inv_freq" in name}

    def read(tokens: Sequence[int]) -> dict[str, Any]:
        sites = recorded_sites(language_pass(exact.model.module, exact.read, tokens), dtype)
        return {site: rows for site, rows in sites.items() if site.removesuffix(INPUT) not in tables}

    return read


class BlockCheck:
    def __init__(self, model: BlockwiseModel, dtype: Format, positions: int, names_are_guessed: bool) -> None:
        """With `names_are_guessed`, a site inside a block may hold another quantity than the original's."""
        self._model, self._dtype, self._guesses = model, dtype, names_are_guessed
        self._exact = Pass(Fp64Model(model.module))
        self._is_quantised = any(map(precision_of, model.tensors.values()))
        self.by_layer: dict[tuple[int | None, bool], Worst] = defaultdict(lambda: Worst(positions))
        self.checked = self.not_checked = 0
        self.steps: dict[str, Step] = {}
        """By site, in order: the step with the highest own error."""
        self.undecided: dict[str, None] = {}
        self.repeated: set[str] = set()
        """Sites that are left out, since the port's value may be from any of their calls."""
        self._last_only: set[str] = set()
        self._wrong: dict[str, WrongStep] = {}
        self.notes: tuple[str, ...] = ()

    def add(self, tokens: Sequence[int], sites: Sites, shortcuts: frozenset[Shortcut] = frozenset()) -> None:
        """Takes the next tokens, or all for a recurrent model. A site may have just the last row."""
        self._last_only |= {site for site, rows in sites.items() if len(rows) < len(tokens)}
        end = 0
        for call in [tokens] if self._model.recurrent else self._model.calls_for(tokens, len(tokens)):
            start, end = end, end + len(call)
            part = {
                site: rows[start:end] if len(rows) == len(tokens) else rows
                for site, rows in sites.items()
                if len(rows) == len(tokens) or end == len(tokens)
            }
            self._add_call(call, part, shortcuts)

    def _add_call(self, tokens: Sequence[int], sites: Sites, shortcuts: frozenset[Shortcut]) -> None:
        start = self._exact.stream.length
        steps = self._judge(tokens, sites, shortcuts)
        sites = {site: rows for site, rows in sites.items() if site not in self.repeated}
        wrong, variant = next((step for step in steps if step.correct is False), None), None
        if wrong and not start:
            so_far = [*itertools.takewhile(lambda step: step is not wrong, steps), wrong]
            if self._differs_in_gelu(tokens, sites, so_far):
                return self._add_call(tokens, sites, shortcuts)
            variant = self._variant_that_agrees(tokens, sites, so_far)
        for step in steps:
            first = start + len(tokens) - len(step.own_errors)
            self.by_layer[self._model.layer_of(step.module), False].add(first, step.own_errors)
            self.checked += len(step.own_errors) * (step.correct is not None)
            self.not_checked += len(step.own_errors) * (step.correct is None)
            if step.site not in self.steps or step.own_errors.max() > self.steps[step.site].own_errors.max():
                self.steps[step.site] = step
            if step.correct is None:
                self.undecided[step.site] = None
            elif not step.correct and step.site not in self._wrong:
                position = first + step.first_wrong_row
                self._wrong[step.site] = WrongStep(step, position, variant if step is wrong else None)

    def _guessed(self, sites: Sites) -> Collection[str]:
        """A block's output, and what a linear layer reads and writes, mean the same in every port."""
        certain = {LOGITS, *(f"{self._model.blocks}.{layer}" for layer in range(self._model.layers))}
        linear = [path for path, x in self._model.module.named_modules() if isinstance(x, nn.Linear)]
        return sites.keys() - certain - {*linear, *(x + INPUT for x in linear)} if self._guesses else ()

    def _judge(self, tokens: Sequence[int], sites: Sites, shortcuts: frozenset[Shortcut]) -> list[Step]:
        exact, before = self._exact, copy.deepcopy(self._exact.stream)
        sites = {site: rows for site, rows in sites.items() if site not in self.repeated}
        recomputed = Recomputed(
            language_pass(exact.model.module, exact.read, tokens), sites, self._guessed(sites)
        )
        if repeated := recomputed.repeated & sites.keys():
            self.repeated, exact.stream = self.repeated | repeated, before
            return self._judge(tokens, sites, shortcuts)

        def simulate(draw: int) -> Callable[..., None]:
            simulated = Pass(
                model := PortSimulation(self._model.module, self._dtype, draw, self._is_quantised)
            )
            simulated.stream = copy.deepcopy(before)
            model.allow(shortcuts, exact.scores)
            return language_pass(model.module, simulated.read, tokens)

        return judge_steps(recomputed, simulate, self._dtype)

    def _agrees(self, changed: Fp64Model, tokens: Sequence[int], sites: Sites, steps: Sequence[Step]) -> bool:
        """Whether all the `steps` are right with this model. The pass ends at the first that is not."""
        limits = {step.site: step.limits for step in steps}

        def is_wrong(again: Recomputed, site: str) -> bool:
            return site in limits and bool(
                (again.distances(site, sites[site], self._dtype) > limits[site]).any()
            )

        run, last = language_pass(changed.module, Pass(changed).read, tokens), steps[-1].site
        again = Recomputed(
            run, sites, self._guessed(sites), lambda x, site: site == last or is_wrong(x, site)
        )
        return last in again.values and not is_wrong(again, last)

    def _differs_in_gelu(self, tokens: Sequence[int], sites: Sites, steps: Sequence[Step]) -> bool:
        """If so, the model is changed for good, so that its logits agree too."""
        changed = Fp64Model(self._model.module)
        if self.notes or not swap_gelu(changed.module) or not self._agrees(changed, tokens, sites, steps):
            return False
        swap_gelu(self._model.module)
        self._exact, self.notes = Pass(changed), (_OTHER_GELU,)
        return True

    def _variant_that_agrees(self, tokens: Sequence[int], sites: Sites, steps: Sequence[Step]) -> str | None:
        for words, change in known_variants(self._model.module):
            with contextlib.ExitStack() as stack:
                change((changed := Fp64Model(self._model.module)).module, stack)
                if self._agrees(changed, tokens, sites, steps):
                    return words
        return None

    def wrong_steps(self) -> list[WrongStep]:
        """In the order in which the model computes them."""
        return [self._wrong[site] for site in self.steps if site in self._wrong]

    def finding(self, wrong: Sequence[WrongStep], port: str, original: str, cause: str = "") -> Finding:
        """Of the first step. `port` and `original` are what a message calls them."""
        first = wrong[0]
        cause += f" The two agree if {original} {first.variant}." if first.variant else ""
        finding = step_finding(
            [x.step for x in wrong], self._dtype, port, original, cause.strip(), first.position
        )
        return replace(finding, layer=self._model.layer_of(first.step.module))

    def warnings(self) -> list[Finding]:
        if not self.undecided or self._wrong:
            return []
        message = (
            f"Not checked: {first_few(list(self.undecided))}. There the original has NaN too, or normal "
            f"{self._dtype.name} rounding changes it so much that an error would not show. "
            "Use a more precise dtype."
        )
        return [Finding("precision", "warning", message)]

    def all_notes(self) -> tuple[str, ...]:
        notes = self.notes
        if self.repeated:
            notes += (f"Not checked, because each runs more than once: {first_few(sorted(self.repeated))}.",)
        if (span := self._model.local_span) and self._exact.stream.length <= span:
            notes += (_TOO_SHORT.format(span),)
        return notes

    def coverage(self) -> str | None:
        """None if every block's result has a site, at every position."""
        whole, blocks = self.steps.keys() - self._last_only, self._model.blocks
        results = ({f"{blocks}.{n}", f"{blocks}.{n + 1}{INPUT}"} for n in range(self._model.layers))
        if not (missing := sum(map(whole.isdisjoint, results))):
            return None
        return (
            f"{missing:,} of {counted(self._model.layers, 'block')} had no site for the output at every "
            "position. Each is checked together with the next recorded site, so a small error in it can pass."
        )

    def worst(self) -> tuple[str | None, float | None]:
        """The module with the highest own error, and that error."""
        step = max(self.steps.values(), key=lambda x: x.own_errors.max(), default=None)
        return (step.module, figure(step.own_errors.max())) if step else (None, None)

    def modules(self, drifts: Mapping[str, float]) -> tuple[Module, ...]:
        by_module: dict[str, list[Step]] = defaultdict(list)
        for step in self.steps.values():
            by_module[step.module].append(step)
        types = {
            path: type(module).__name__.lstrip("_") for path, module in self._model.module.named_modules()
        }
        return tuple(
            Module(
                name,
                types.get(name, ""),
                len(steps),
                figure(max(step.own_errors.max() for step in steps)),
                figure(max(step.largest for step in steps)),
                self._dtype.name,
                wrong_calls=sum(bool(step.own_errors.max() > OWN_ERROR_LIMIT) for step in steps),
                unchecked_calls=sum(step.site in self.undecided for step in steps),
                drift=figure(drifts.get(name, np.nan)) if name in self.steps else None,
            )
            for name, steps in by_module.items()
        )

    def sites(self) -> list[Site]:
        return [
            Site(x.name, x.own_error, x.largest_value, self._model.layer_of(x.name)) for x in self.modules({})
        ]
