"""The places where a port is compared with its original: each module's output, and its input."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.weak import WeakIdKeyDictionary

from harness.capture import tensors_in
from harness.modules import floats_in
from reference import Array

INPUT, LOGITS, OUTPUT, AGAIN = ".input", "logits", "the output", "#"
"""A module's path names its output, and with `INPUT` its input. Later calls add `AGAIN` and a number."""

Visit = Callable[[str, str, Tensor], None]
"""Takes a site, the module that computed its value, and a view of that value whose first axis is its rows."""
Pass = Callable[[Visit], None]
"""Runs a model once, and visits each site."""


@contextlib.contextmanager
def _visiting(model: nn.Module, visit: Visit, first_of: Callable[[Any], Sequence[Tensor]]) -> Iterator[None]:
    calls: Counter[str] = Counter()
    producers = WeakIdKeyDictionary()

    def visit_first(site: str, module: str, values: Any) -> None:
        calls[site] += 1
        with _disable_current_modes():
            for x in first_of(values)[:1]:
                name = site if calls[site] == 1 else f"{site}{AGAIN}{calls[site]}"
                visit(name, producers.setdefault(x, module) if site.endswith(INPUT) else module, x)
                producers.setdefault(x, module)

    def before(path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        parent, _, name = path.rpartition(".")
        named = [x for key, x in kwargs.items() if "mask" not in key]  # Each port has its own kind.
        visit_first(path + INPUT, path if name.isdigit() or not parent else parent, [args, named])

    def after(path: str, module: nn.Module, args: Any, output: Any) -> None:
        visit_first(path, path, output)

    with contextlib.ExitStack() as hooks:
        for path, module in list(model.named_modules())[1:]:
            hooks.enter_context(
                module.register_forward_pre_hook(functools.partial(before, path), with_kwargs=True)
            )
            hooks.enter_context(module.register_forward_hook(functools.partial(after, path)))
        yield


def language_pass(model: nn.Module, read: Callable[[Sequence[int]], Array], tokens: Sequence[int]) -> Pass:
    """`read` gives the logits of `tokens` in one call of `model`. A site has a row for each token."""

    def run(visit: Visit) -> None:
        def visit_rows(site: str, module: str, x: Tensor) -> None:
            axes = [axis for axis, size in enumerate(x.shape[:-1]) if size == len(tokens)]
            if len(axes) == 1 or (axes and len(tokens) == 1):
                visit(site, module, x.movedim(axes[0], 0))

        with _visiting(model, visit_rows, floats_in):
            logits = read(tokens)
        head = model.get_output_embeddings()  # type: ignore[operator]
        visit(
            LOGITS,
            next((path for path, x in model.named_modules() if x is head), LOGITS),
            torch.tensor(logits),
        )

    return run


def float_values(value: Any) -> Sequence[Tensor]:
    """A quantised tensor counts as the values that it stands for."""
    return [x.dequantize() for x in tensors_in(value) if x.is_quantized] or floats_in(value)


def module_pass(model: nn.Module, call: Callable[[], Any]) -> Pass:
    """For any module. The sites of its own results are called `OUTPUT`, with a number."""

    def run(visit: Visit) -> None:
        def visit_rows(site: str, module: str, x: Tensor) -> None:
            visit(site, module, x if x.dim() > 1 else x.reshape(1, -1))

        with _visiting(model, visit_rows, float_values):
            output = call()
        for number, y in enumerate(float_values(output)):
            visit_rows(f"{OUTPUT} {number}", "", y)

    return run


def recorded_sites(run: Pass, dtype: Any = np.float64, repeats: bool = False) -> dict[str, Any]:
    """A copy of each site, in order. A value that would appear twice does so once.

    Without `repeats`, so is a module that runs more than once, since its rows may be any tokens'.
    """
    sites: dict[str, Any] = {}

    def record(site: str, module: str, x: Tensor) -> None:
        rows = (
            x.detach()
            .to("cpu", torch.float64, copy=True)
            .reshape(len(x), -1)
            .numpy()
            .astype(dtype, order="C", copy=False)
        )
        if np.array_equal(sites.get(module, ()), rows) and (site.endswith(INPUT) or site == LOGITS):
            if site != LOGITS:
                return
            del sites[module]
        sites[site] = rows

    run(record)
    repeated = set() if repeats else {site.partition(AGAIN)[0] for site in sites if AGAIN in site}
    return {site: rows for site, rows in sites.items() if site.partition(AGAIN)[0] not in repeated}
