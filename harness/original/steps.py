"""Computes each step of the original from the port's own values, and judges the port's result.

A step goes from one recorded site to the next. After each, the original goes on with the port's value, so an
error shows where it arises and nowhere else. The original's cache then holds what the port's inputs imply.
The tolerance comes from doing the same with simulated rounding.
"""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch

from harness.core import Format
from harness.numerics import SIMULATIONS, judge_drift, thresholds
from harness.original.sites import AGAIN, Pass
from reference import Array, Floats

_ONE_ROUNDING = np.array([0.3, 1.0])
"""In roundoffs: the RMS and the largest of the errors that storing a row causes."""


class _Reached(BaseException):
    """Ends a pass early. The model's own code must not catch it."""


@dataclass(frozen=True)
class Step:
    site: str
    module: str
    """The module that computes the site's value."""
    after: str | None
    """The site before."""
    correct: bool | None
    """None if rounding moves the value so far that garbage could pass, or it is NaN in the original too."""
    own_errors: Array
    """For each row, as a multiple of the usual error."""
    relative: Array
    """Each row's error, as a share of its size."""
    limits: Array
    largest: float
    """Of the original's values."""

    @property
    def first_wrong_row(self) -> int:
        return int((self.own_errors > thresholds.DRIFT_LIMIT).argmax())


class Recomputed:
    """The original's value at each site that the port recorded, in order.

    A port's site may have fewer rows than the original's. They are then the last ones.
    """

    def __init__(
        self,
        run: Pass,
        recorded: Mapping[str, Array | Floats],
        guessed: Collection[str] = (),
        stops_at: Callable[["Recomputed", str], bool] = lambda recomputed, site: False,
    ) -> None:
        """A `guessed` site has the same name in the port, but may hold another quantity, such as an embedding
        before it is scaled. If it is far off, the original goes on with its own value."""
        self.recorded = recorded
        self.values: dict[str, Array] = {}
        self.modules: dict[str, str] = {}
        self.far_off: set[str] = set()
        self.repeated: set[str] = set()
        """The sites that the original reached more than once."""

        def keep(site: str, module: str, values: Array) -> Array | Floats | None:
            self.values[site], self.modules[site] = values, module
            if (
                site in guessed
                and np.median(relative_errors(recorded[site], values)) > thresholds.OTHER_QUANTITY
            ):
                self.far_off.add(site)
            return None if site in self.far_off else recorded[site]

        self._run(run, keep, lambda site: stops_at(self, site))

    def _run(
        self,
        run: Pass,
        observe: Callable[[str, str, Array], Array | Floats | None],
        stops_at: Callable[[str], bool],
    ) -> None:
        """`observe` returns the value to go on with, or None to keep the original's."""

        def visit(site: str, module: str, x: torch.Tensor) -> None:
            if AGAIN in site:
                self.repeated.add(site.partition(AGAIN)[0])
            port = self.recorded.get(site)
            if port is None or len(port) > len(x) or port.shape[1] != x[0].numel():
                return
            x = x[-len(port) :]
            taken = observe(site, module, x.reshape(port.shape).numpy(force=True).astype(np.float64))
            if stops_at(site):
                raise _Reached
            if taken is not None and _is_writable(x):
                x.copy_(torch.tensor(taken).view(x.shape))

        with contextlib.suppress(_Reached):
            run(visit)

    def distances(self, site: str, actual: Array | Floats, dtype: Format) -> Array:
        """For each row, the RMS and the largest error, relative to each element's size and its row's."""
        exact = self.values[site]
        with np.errstate(all="ignore"):
            errors = np.abs(actual - exact) / _scale(exact, dtype)
            errors = np.where(np.isfinite(exact), errors, np.where(np.isinf(exact) & (actual != exact), 1, 0))
            both = np.stack(
                [np.sqrt(np.einsum("ij,ij->i", errors, errors) / errors.shape[1]), errors.max(1)], 1
            )
        return np.nan_to_num(both, nan=np.inf, posinf=np.inf)

    def simulated(self, run: Pass, dtype: Format, last: str | None) -> dict[str, Array]:
        """The `distances` of a pass with simulated rounding, up to the site `last`."""
        found = {}

        def measure(site: str, module: str, values: Array) -> Array | None:
            if site in self.values:
                found[site] = np.nan_to_num(self.distances(site, values, dtype), posinf=1.0)
            return None if site in self.far_off else _with_outliers_moved(self.recorded[site], dtype)

        self._run(run, measure, lambda site: site == last)
        return found


def judge_steps(
    exact: Recomputed, simulate: Callable[[int], Pass], dtype: Format, unjudged: Collection[str] = ()
) -> list[Step]:
    """`simulate` takes the number of a draw. It is called only while that could change a verdict.

    The `unjudged` sites are only measured.
    """
    errors = {site: exact.distances(site, exact.recorded[site], dtype) for site in exact.values}
    least, draws = _ONE_ROUNDING * dtype.roundoff, list[dict[str, Array]]()
    all_within_rounding = all(
        (x <= thresholds.DRIFT_LIMIT / 2 * least).all() for site, x in errors.items() if site not in unjudged
    )

    def usual_in(draw: int, site: str) -> Array:
        rows = draws[draw].get(site, least[None])
        # Not the mean: at a few rows, a tie between experts makes the simulated error huge.
        return np.maximum(np.maximum(rows, np.median(rows, 0)), least)

    def is_in_doubt(site: str) -> bool:
        ratio = (errors[site] / usual_in(0, site)).max()
        return site not in unjudged and thresholds.DRIFT_LIMIT < ratio < thresholds.CERTAIN_DRIFT

    def usual_errors(site: str) -> Iterator[Array]:
        if all_within_rounding or site in unjudged:
            yield least[None]
            return
        for draw in range(SIMULATIONS):
            if draw == len(draws):
                last = next(filter(is_in_doubt, reversed(errors))) if draws else None
                draws.append(exact.simulated(simulate(draw), dtype, last))
            yield usual_in(draw, site)

    steps: list[Step] = []
    for site, values in exact.values.items():
        verdict = judge_drift(errors[site], usual_errors(site), _spread(values, dtype))
        correct = None if verdict.correct and np.isnan(values).any() else verdict.correct
        after, largest = (
            steps[-1].site if steps else None,
            np.abs(values[np.isfinite(values)]).max(initial=0),
        )
        relative = relative_errors(exact.recorded[site], values)
        steps.append(
            Step(
                site,
                exact.modules[site],
                after,
                correct,
                verdict.ratios.max(1),
                relative,
                verdict.limits,
                largest,
            )
        )
    # If the next site is right although the original kept its own value, the port's is another quantity.
    pairs = itertools.zip_longest(steps, steps[1:])
    return [step for step, later in pairs if not (step.site in exact.far_off and later and later.correct)]


@np.errstate(all="ignore")
def _with_outliers_moved(values: Array | Floats, dtype: Format) -> Array:
    """A port may go on with more digits than it saved. That matters for a huge value that later cancels."""
    sizes = np.abs(_finite(values))
    is_outlier = sizes > thresholds.OUTLIER * sizes.mean(1, keepdims=True)
    return values * (1 + 1.5 * dtype.roundoff * is_outlier)  # Over half an ulp, so it survives rounding.


def _is_writable(x: torch.Tensor) -> bool:
    """Neither an expanded tensor nor a view of a weight, which may be the user's own."""
    is_expanded = any(size > 1 and not stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.dtype == torch.float64 and not is_expanded and not isinstance(x._base, torch.nn.Parameter)


def _finite(values: Array | Floats) -> Array:
    """Without masks."""
    return np.where(np.abs(values) < thresholds.CERTAIN_MASK, values, 0.0)


def _scale(exact: Array, dtype: Format) -> Array:
    """A sum's error follows the size of its row, and a rounding's that of the element, which may be huge."""
    return np.abs(exact) + np.abs(_finite(exact)).mean(1, keepdims=True) + dtype.smallest_normal


def _spread(exact: Array, dtype: Format) -> Array:
    """In the unit of the distances. A row that is constant has its size for a spread."""
    values = _finite(exact)
    spread = np.sqrt(np.square((values - values.mean(1, keepdims=True)) / _scale(values, dtype)).mean(1))
    return np.where(spread > dtype.roundoff, np.minimum(spread, 0.5), 0.5)


@np.errstate(all="ignore")
def relative_errors(actual: Array | Floats, exact: Array) -> Array:
    errors = np.where(np.abs(exact) < thresholds.CERTAIN_MASK, actual - exact, 0.0)
    sizes = np.maximum(np.linalg.norm(_finite(exact), axis=1), np.finfo(np.float32).tiny)
    return np.nan_to_num(np.linalg.norm(errors, axis=1) / sizes, nan=np.inf, posinf=np.inf)
