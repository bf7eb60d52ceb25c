"""A torch model against its original: a wrong conversion, or else what quantising costs, module by module."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

import numpy as np
from torch import nn

from harness.core import Finding, Format, counted, first_few
from harness.modules import Fp64Model
from harness.numerics import Shortcut, WrongWeight, mean_share, shares, thresholds, weights_finding
from harness.original.findings import step_finding
from harness.original.quantised_modules import ComparedWeights, compare_weights, is_quantised
from harness.original.simulation import PortSimulation
from harness.original.sites import AGAIN, INPUT, Pass, float_values, module_pass, recorded_sites
from harness.original.steps import Recomputed, judge_steps, relative_errors

_SHORTEST_ROW = 8
_CONVERSION = "Nothing is quantised there, so the model's code or its settings differ from the original's."
_FIX = """for name in {names}:
    parent, _, child = name.rpartition(".")
    setattr(model.get_submodule(parent), child, original.get_submodule(name))
"""


@dataclass
class Comparison:
    findings: list[Finding]
    is_quantised: bool
    errors: dict[str, float] = field(default_factory=dict)
    """By quantised module: the relative error of its output, on the input that it really had."""
    note: str | None = None


class TorchPort:
    def __init__(
        self, port: nn.Module, call: Callable[[], Any], original: nn.Module, inputs: Any, dtype: Format
    ) -> None:
        """`call` runs `port` on the `inputs`. `port` must be a copy, since its modules are swapped."""
        self._port, self._call, self._original, self._inputs, self._dtype = (
            port,
            call,
            original,
            inputs,
            dtype,
        )

    def _pass(self, model: Fp64Model) -> Pass:
        return module_pass(model.module, lambda: model.on_inputs(*self._inputs))

    def compare(
        self,
        exact: Fp64Model,
        expected: Any,
        shortcuts: frozenset[Shortcut],
        converted: Callable[[nn.Module], nn.Module],
    ) -> Comparison:
        """`exact`, the original in fp64, gave `expected`. `converted` prepares a module for the port."""
        sites = recorded_sites(module_pass(self._port, self._call), np.float32, repeats=True)
        weights = compare_weights(self._port, self._original)
        if weights.wrong:
            wrong = [WrongWeight(name, name, None, how) for name, how in weights.wrong]
            return Comparison([weights_finding(wrong, weights.total)], bool(weights.quantised))
        for head, others in weights.fused.items():  # Only the last of them gives the original's value.
            inner = {head, *others[:-1], *(path + INPUT for path in others)}
            sites = {site: x for site, x in sites.items() if site.partition(AGAIN)[0] not in inner}
        recomputed = Recomputed(self._pass(exact), sites)
        owners = self._owners(weights, recomputed)

        def simulate(draw: int) -> Pass:
            (model := PortSimulation(self._original, self._dtype, draw)).allow(shortcuts, exact.scores)
            return self._pass(model)

        steps = judge_steps(recomputed, simulate, self._dtype, unjudged=owners)
        errors: dict[str, float] = {}
        for step in steps:
            if owner := owners.get(step.site):
                errors[owner] = max(errors.get(owner, 0.0), mean_share(step.relative))
        if wrong_steps := [step for step in steps if step.correct is False and step.site not in owners]:
            finding = step_finding(wrong_steps, self._dtype, "the model", "the original", _CONVERSION)
            return Comparison(
                [replace(finding, code=finding.code or "wrong_conversion")], bool(owners), errors
            )
        if not owners:
            return Comparison([], False)
        return self._cost(expected, errors, weights, converted)

    def _owners(self, weights: ComparedWeights, recomputed: Recomputed) -> dict[str, str]:
        """For each site whose step is quantised, the module to blame."""
        top = type(self._original).__name__
        paths = {path for path, _ in self._original.named_modules()}
        has_output = {module for site, module in recomputed.modules.items() if INPUT not in site}
        ports = dict(self._port.named_modules())
        # A module that its parent does not call, or that only the port has, works in its parent's steps.
        hidden = [path for path in weights.quantised if path not in has_output and path not in weights.fused]
        hidden += [path for path, x in ports.items() if path not in paths and is_quantised(x)]
        blamed = {path: path for path in weights.quantised}
        for path in hidden:
            while path and path not in has_output:
                path = path.rpartition(".")[0]
            blamed[path] = path
        blamed |= {others[-1]: head for head, others in weights.fused.items() if head in blamed}
        # Between such stubs the activations are quantised too, so that every op rounds to 8 bits.
        is_static = any(type(x).__name__ == "Quantize" for x in ports.values()) or hasattr(
            self._port, "graph"
        )
        is_static &= bool(blamed) or hasattr(self._port, "graph")
        return {
            site: blamed.get(module, module) or top
            for site, module in recomputed.modules.items()
            if (module in blamed and (INPUT not in site or not site.startswith(module + INPUT))) or is_static
        }

    def _share(self, expected: Any) -> float:
        """The worst output's error, as a share of its size or of its spread."""
        found = [0.0]
        for actual, exact in zip(float_values(self._call()), float_values(expected), strict=True):
            width = exact.shape[-1] if exact.dim() and exact.shape[-1] >= _SHORTEST_ROW else exact.numel()
            x, y = (z.detach().cpu().double().reshape(-1, width).numpy() for z in (actual, exact))
            has_spread = y.std(1) > thresholds.HARMLESS_SHARE * np.abs(y).mean(1)
            found.append(mean_share(np.maximum(relative_errors(x, y), np.where(has_spread, shares(x, y), 0))))
        return max(found)

    def _cost(
        self,
        expected: Any,
        errors: dict[str, float],
        weights: ComparedWeights,
        converted: Callable[[nn.Module], nn.Module],
    ) -> Comparison:
        share = self._share(expected)
        limit = thresholds.DECISIVE_SHARE if weights.is_coarse else thresholds.RUIN_IN_8_BITS
        ranked = sorted(errors, key=errors.__getitem__, reverse=True)
        worst = first_few([f"{name} ({errors[name]:.1%})" for name in ranked])
        if share <= limit / 2:
            note = (
                f"Quantising moves the output by {share:.1%}. The modules with the "
                f"largest errors are {worst}."
            )
            return Comparison([], True, errors, note)

        def share_without(kept: Collection[str]) -> float:
            with self._unquantised(kept, converted):
                return self._share(expected)

        kept, left = _fewest([x for x in ranked if x in weights.quantised], share_without, limit / 2)
        remedy = (
            "Putting the original's modules back did not help, or the model did not run "
            "with them. Use more bits."
        )
        if kept:
            remedy = (
                f"Leave {counted(len(kept), 'module')} unquantised: "
                f"{first_few(kept, 8)}. That was tried, and "
                f"left an error of {left:.1%}."
            )
        is_ruined = share > limit
        message = (
            f"{(kept or ranked)[0]}: quantising {'ruins' if is_ruined else 'harms'} the "
            "model's output, which is "
            f"{share:.0%} off the original's. The quantisation is the cause, not the "
            "conversion or the backend. "
            f"On their own inputs, the modules with the largest errors are {worst}. {remedy}"
        )
        site, *others = kept or ranked[:1]
        finding = Finding(
            "precision",
            "error" if is_ruined else "warning",
            message,
            site=site,
            code="ruined_by_quantising",
            other_sites=tuple(others),
            fix=_FIX.format(names=kept) if kept else None,
        )
        return Comparison([finding], True, errors)

    @contextlib.contextmanager
    def _unquantised(
        self, paths: Collection[str], converted: Callable[[nn.Module], nn.Module]
    ) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for path in paths:
                parent, _, child = path.rpartition(".")
                module = converted(self._original.get_submodule(path))
                stack.enter_context(
                    mock.patch.dict(self._port.get_submodule(parent)._modules, {child: module})
                )
            yield


def _fewest(
    ranked: Sequence[str], share_without: Callable[[Collection[str]], float], goal: float
) -> tuple[list[str], float]:
    """Takes the worst modules until the goal is met, and then drops each that was not needed."""
    try:
        counts = sorted({min(2**power, len(ranked)) for power in range(len(ranked).bit_length() + 1)} - {0})
        kept = next((list(ranked[:count]) for count in counts if share_without(ranked[:count]) <= goal), [])
        for name in reversed(kept[:]):
            if len(kept) > 1 and share_without(fewer := [x for x in kept if x != name]) <= goal:
                kept = fewer
        return kept, share_without(kept)
    except (RuntimeError, TypeError, NotImplementedError):  # A float module got quantised activations.
        return [], 0.0
