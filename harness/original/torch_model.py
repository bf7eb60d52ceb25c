"""A torch model against its original: a wrong conversion, or else what quantising costs, module by module."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

from harness.core import Finding, Format, counted, first_few
from harness.modules import Fp64Model, Undecided, floats_in
from harness.numerics import Shortcut, WrongWeight, mean_share, thresholds, weights_finding
from harness.original.findings import step_finding
from harness.original.quantised_modules import applies_activation, is_quantised, is_static, path_of_original
from harness.original.quantising_cost import QuantisingCost, output_error
from harness.original.simulation import PortSimulation
from harness.original.sites import AGAIN, INPUT, Pass, Visit, float_values, module_pass, recorded_sites
from harness.original.steps import Recomputed, judge_steps
from harness.original.torch_weights import ComparedWeights, compare_weights, wrong_setting

_CONVERSION = "Nothing is quantised there, so the model's code or its settings differ from the original's."
_QUANTISATION = "The quantisation is the cause, not the conversion or the backend."
_EITHER = "The backend is not the cause, but a wrong conversion is not ruled out."
_ANY = "Some ops were not checked, so a wrong kernel is not ruled out."


@dataclass
class Comparison:
    findings: list[Finding]
    is_quantised: bool
    errors: dict[str, float] = field(default_factory=dict)
    """By quantised module: the relative error of its output, on the input that it really had."""
    notes: tuple[str, ...] = ()
    is_complete: bool = True


class TorchPort:
    def __init__(
        self, port: nn.Module, call: Callable[[], Any], original: nn.Module, inputs: Any, dtype: Format
    ) -> None:
        """`call` runs `port` on the `inputs`. `port` must be a copy, since its modules are swapped."""
        self._port, self._run, self._original = port, call, original
        self._inputs, self._dtype, self._is_static = inputs, dtype, is_static(port)
        self._path = path_of_original(port, original)
        self._body = port.get_submodule(self._path)
        self._modules, self._originals = dict(self._body.named_modules()), dict(original.named_modules())

    def _call(self) -> Any:
        """Leaves a model that keeps a state as it was."""
        with contextlib.ExitStack() as stack:
            for module in (x for x in self._port.modules() if not is_quantised(x)):
                clones = {name: x.clone() for name, x in module._buffers.items() if x is not None}
                stack.enter_context(mock.patch.dict(vars(module), _buffers=module._buffers | clones))
            return self._run()

    def compare(
        self,
        expected: Any,
        shortcuts: frozenset[Shortcut],
        converted: Callable[[nn.Module], nn.Module],
        all_ops_checked: bool,
    ) -> Comparison:
        """The original in fp64 gave `expected`. `converted` prepares a module for the port."""
        shapes = [[tuple(y.shape) for y in float_values(output)] for output in (self._call(), expected)]
        if shapes[0] != shapes[1] or not shapes[0]:
            raise Undecided(f"its float outputs have the shapes {shapes[0]}, and the original's {shapes[1]}")
        if any(y.isnan().any() for y in floats_in(expected)):
            raise Undecided("the original's holds NaN too. Look for NaN in its weights and in the inputs")
        weights = compare_weights(self._body, self._original)
        if weights.wrong:
            wrong = [WrongWeight(name, name, None, how) for name, how in weights.wrong]
            return Comparison([weights_finding(wrong, weights.total)], bool(weights.quantised))

        def pass_of(model: Fp64Model) -> Pass:
            return _pass(model.module, lambda: model.on_inputs(*self._inputs), weights.quantised)

        recomputed = Recomputed(pass_of(exact := Fp64Model(self._original)), self._sites(weights))
        owners = self._owners(weights, recomputed.modules)

        def simulate(draw: int) -> Pass:
            (model := PortSimulation(self._original, self._dtype, draw)).allow(shortcuts, exact.scores)
            return pass_of(model)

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
        if setting := self._wrong_setting(weights):
            return Comparison([setting], True, errors)
        cost = QuantisingCost(
            self._port,
            self._path,
            self._original,
            lambda: output_error(self._call(), expected),
            converted,
            errors,
            thresholds.DECISIVE_SHARE if weights.is_coarse else thresholds.RUIN_IN_8_BITS,
        )
        cause = _EITHER if weights.unpaired or self._is_static else _QUANTISATION
        cause = cause if all_ops_checked else _ANY
        found = cost.judge(() if self._is_static else weights.quantised, cause)
        findings, notes = ([], (found,)) if isinstance(found, str) else ([found], ())
        if weights.unpaired:
            message = (
                f"{counted(len(weights.unpaired), 'weight')} of the original could not be compared with the "
                f"model's: {first_few(weights.unpaired)}. A small mistake there would count as quantising."
            )
            findings.append(Finding("precision", "warning", message))
        return Comparison(findings, True, errors, notes, is_complete=not weights.unpaired)

    def _sites(self, weights: ComparedWeights) -> dict[str, Any]:
        """The port's values. A fused module gives the value of the last module whose work it does."""
        recorded = recorded_sites(_pass(self._body, self._call, weights.quantised), np.float32, repeats=True)
        fused = weights.fused
        inner = {path + end for paths in fused.values() for path in paths for end in ("", INPUT)}
        # FX also fuses a function, which has no site.
        inner |= {path for path, x in self._modules.items() if applies_activation(x) and path not in fused}
        sites = {}
        for site, values in recorded.items():
            path, again, number = site.partition(AGAIN)
            if path not in inner:
                sites[fused.get(path, [path])[-1] + again + number] = values
        return sites

    def _owners(self, weights: ComparedWeights, modules: Mapping[str, str]) -> dict[str, str]:
        """For each site whose step is quantised, the module to blame. `modules` compute the sites."""
        has_output = {module for site, module in modules.items() if INPUT not in site}
        added = [path for path, x in self._modules.items() if path not in self._originals and is_quantised(x)]
        blamed = {}
        for path in [*weights.quantised, *added]:
            if path in weights.fused:
                blamed[weights.fused[path][-1]] = path
                continue
            # A module that its parent does not call, or that only the port has, works in its parent's steps.
            while path and path not in has_output:
                path = path.rpartition(".")[0]
            blamed[path] = path
        return {
            site: blamed.get(module, module) or type(self._original).__name__
            for site, module in modules.items()
            if self._is_static or (module in blamed and not site.startswith(module + INPUT))
        }

    def _wrong_setting(self, weights: ComparedWeights) -> Finding | None:
        """Of a module whose step is quantised, and so is only measured."""
        for path in self._originals if self._is_static else weights.quantised:
            if path in self._modules and (how := wrong_setting(self._originals[path], self._modules[path])):
                message = f"{path or 'The model'}: {how}. The conversion is the cause, not the backend."
                return Finding("mismatch", "error", message, site=path or None, code="wrong_conversion")
        return None


def _pass(model: nn.Module, call: Callable[[], Any], quantised: Collection[str]) -> Pass:
    """Also visits the later outputs of the quantised modules, such as the last state of an LSTM."""

    def run(visit: Visit) -> None:
        def after(path: str, numbers: Iterator[int], module: nn.Module, args: Any, output: Any) -> None:
            with _disable_current_modes():
                for y in float_values(output)[1:]:
                    visit(f"{path}{AGAIN}output {next(numbers)}", path, torch.atleast_2d(y))

        with contextlib.ExitStack() as hooks:
            for path in filter(None, quantised):
                hook = functools.partial(after, path, itertools.count())
                hooks.enter_context(model.get_submodule(path).register_forward_hook(hook))
            module_pass(model, call)(visit)

    return run
