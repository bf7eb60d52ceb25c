"""How far quantising moves a torch model's output, and the fewest modules to leave unquantised."""

import contextlib
import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import nn

from harness.core import Finding, counted, first_few
from harness.numerics import mean_share, shares, thresholds
from harness.original.sites import float_values
from harness.original.steps import relative_errors

_SHORTEST_ROW = 8
_CHANCE_ERROR = 10
"""Among a million short rows, normal noise makes the worst error 7 times the median."""
_PART_LIMIT = 2
"""One row or one module is lost if it is off by this many times the limit for the whole output."""
_DROPPED_AT_ONCE = (8, 1)
"""Each try runs the model, and most modules are not needed."""
_FIX = """import copy, torch

floats = [x for x in model.parameters() if x.is_floating_point()]
like = max(floats, key=lambda x: type(x) is torch.nn.Parameter, default=torch.empty(0))
for name in {names}:
    parent, _, child = {path}.rpartition(".")
    module = copy.deepcopy(original.get_submodule(name)).to(like.device, like.dtype)
    setattr(model.get_submodule(parent), child, module)
"""


class OutputError(NamedTuple):
    mean: float
    """The worst output's, as a share of its size or of its spread. Infinite for a new NaN or infinity."""
    worst_row: float


@np.errstate(all="ignore")
def output_error(output: Any, expected: Any) -> OutputError:
    found = [(0.0, 0.0)]
    for actual, exact in zip(float_values(output), float_values(expected), strict=True):
        width = exact.shape[-1] if exact.dim() else 1
        x, y = (z.detach().cpu().double().reshape(-1, width).numpy() for z in (actual, exact))
        is_mask = np.abs(y) >= thresholds.CERTAIN_MASK
        if np.isnan(x).any() or np.isinf(x[~is_mask]).any():
            return OutputError(np.inf, np.inf)
        # A value that should be masked and is not counts as garbage.
        unmasked = is_mask & ((np.abs(x) < thresholds.CERTAIN_MASK) | (np.sign(x) != np.sign(y)))
        x, y = np.where(is_mask, 0.0, x), np.where(is_mask, 0.0, y)
        x[unmasked] = y.size * (1 + np.abs(y).max())
        sizes = np.linalg.norm(y, axis=1)  # A row near 0 is measured against the usual row.
        rows = np.nan_to_num(np.linalg.norm(x - y, axis=1) / np.maximum(sizes, sizes.mean()))
        if width < _SHORTEST_ROW:
            x, y = x.reshape(1, -1), y.reshape(1, -1)
            rows *= rows > _CHANCE_ERROR * np.median(rows)
        has_spread = y.std(1) > thresholds.HARMLESS_SHARE * np.abs(y).mean(1)
        mean = mean_share(np.maximum(relative_errors(x, y), np.where(has_spread, shares(x, y), 0)))
        found.append((mean, rows.max()))
    return OutputError(*np.max(found, 0).tolist())


@dataclass
class QuantisingCost:
    port: nn.Module
    """A copy, since its modules are swapped."""
    body: str
    """The path in `port` of the module that stands for `original`."""
    original: nn.Module
    measure: Callable[[], OutputError]
    converted: Callable[[nn.Module], nn.Module]
    """Copies a module for the port."""
    errors: dict[str, float]
    """By quantised module: the relative error of its output, on the input that it really had."""
    limit: float

    def judge(self, replaceable: Collection[str], cause: str) -> Finding | str:
        """A finding, or else a note. The original's modules may be put back at the `replaceable` paths."""
        error, ranked = self.measure(), sorted(self.errors, key=self.errors.__getitem__, reverse=True)
        worst = first_few([f"{name} ({self.errors[name]:.1%})" for name in ranked])
        candidates = [name for name in ranked if name in replaceable]
        if self._is_harmless(error):
            note = f"Quantising moves the output by {error.mean:.1%}."
            if lost := [name for name in candidates if self.errors[name] > _PART_LIMIT * self.limit]:
                message = (
                    f"{lost[0]}: quantising ruins this module's output, which is {self.errors[lost[0]]:.0%} "
                    f"off. {note} Other inputs, or outputs that are not floats, may suffer more. "
                    f"Leave {counted(len(lost), 'module')} unquantised: {first_few(lost, 8)}."
                )
                return self._finding(message, lost, is_error=False, has_fix=True)
            return f"{note} The modules with the largest errors are {worst}."
        kept, left = self._fewest(candidates)
        remedy = "Use more bits, or calibrate on inputs like these."
        if kept:
            remedy = (
                f"Leave {counted(len(kept), 'module')} unquantised: {first_few(kept, 8)}. "
                f"That was tried, and left an error of {left:.1%}."
            )
        is_ruined = error.mean > self.limit
        how = f"is {error.mean:.0%} off the original's" if error.mean < np.inf else "holds NaN or infinity"
        if error.mean <= self.limit / 2:
            how += f", and {error.worst_row:.0%} in its worst row"
        message = (
            f"{(kept or ranked)[0]}: quantising {'ruins' if is_ruined else 'harms'} the model's output, "
            f"which {how}. {cause} On their own inputs, the modules with the largest errors are {worst}. "
        )
        return self._finding(message + remedy, kept or ranked[:1], is_ruined, has_fix=bool(kept))

    def _is_harmless(self, error: OutputError) -> bool:
        return error.mean <= self.limit / 2 and error.worst_row <= _PART_LIMIT * self.limit

    def _finding(self, message: str, sites: Sequence[str], is_error: bool, has_fix: bool) -> Finding:
        path = f'("{self.body}." + name)' if self.body else "name"
        return Finding(
            "precision",
            "error" if is_error else "warning",
            message,
            site=sites[0],
            code="ruined_by_quantising",
            other_sites=tuple(sites[1:]),
            fix=_FIX.format(names=self._with_aliases(sites), path=path) if has_fix else None,
        )

    def _with_aliases(self, paths: Collection[str]) -> list[str]:
        """A module that is used twice may have two paths."""
        modules, ports = set(map(self.original.get_submodule, paths)), self.port.get_submodule(self.body)
        known = dict(ports.named_modules(remove_duplicate=False))
        named = self.original.named_modules(remove_duplicate=False)
        return [path for path, module in named if module in modules and path in known]

    def _fewest(self, ranked: Sequence[str]) -> tuple[list[str], float]:
        """Takes the worst modules until no harm is left, and then drops those that were not needed."""
        # A tensor subclass may keep its old dtype when the model is cast.
        floats = [x for x in self.port.parameters() if x.is_floating_point()]
        like = max(floats, key=lambda x: type(x) is nn.Parameter, default=torch.empty(0))

        @functools.cache
        def unquantised(module: nn.Module) -> nn.Module:
            return self.converted(module).to(like.device, like.dtype)

        def error_without(paths: Collection[str]) -> OutputError:
            with contextlib.ExitStack() as stack:
                for path in self._with_aliases(paths):
                    parent, _, child = path.rpartition(".")
                    children = self.port.get_submodule(self.body).get_submodule(parent)._modules
                    module = unquantised(self.original.get_submodule(path))
                    stack.enter_context(mock.patch.dict(children, {child: module}))
                return self.measure()

        counts = sorted({min(2**power, len(ranked)) for power in range(len(ranked).bit_length() + 1)} - {0})
        try:
            kept = next(
                (list(ranked[:n]) for n in counts if self._is_harmless(error_without(ranked[:n]))), []
            )
            for size in _DROPPED_AT_ONCE:
                for start in reversed(range(0, len(kept), size)):
                    if (rest := kept[:start] + kept[start + size :]) and self._is_harmless(
                        error_without(rest)
                    ):
                        kept = rest
            return kept, error_without(kept).mean
        except (RuntimeError, TypeError, NotImplementedError):  # The model does not run with such a module.
            return [], 0.0
