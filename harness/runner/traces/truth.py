"""The reference's own trace."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from harness.workloads import outline
from reference import Array, Floats, InputError, Model, Op, Recurrence, Steps, run

MOST_BYTES = 1 << 32


def require_small_enough(bytes_per_token: int, tokens: int) -> None:
    if bytes_per_token * tokens > MOST_BYTES:
        raise InputError(
            f"A trace of this model takes {bytes_per_token / 1e6:,.1f} MB a token, and a "
            "file is limited to 4 GB. "
            f"Give a prompt of at most {MOST_BYTES // bytes_per_token:,} tokens."
        )


def reference_sites(model: Model, tokens: Sequence[int]) -> dict[str, Floats]:
    """Every site at every position, computed in fp64 and then rounded to fp32."""
    shapes = {name: site.shape for name, site in outline(model).items()}
    require_small_enough(4 * sum(int(np.prod(shape)) for shape in shapes.values()), len(tokens))
    steps = _Recording(
        model, {name: np.empty((len(tokens), *shape), np.float32) for name, shape in shapes.items()}
    )
    run(steps, tokens, None)
    return steps.sites


class _Recording(Steps):
    def __init__(self, model: Model, sites: dict[str, Floats]) -> None:
        super().__init__(model)
        self.sites = sites

    def compute(self, site: str, op: Op, *args: Any) -> Array:
        self.sites[site][:] = y = op(*args)
        return y

    def scan(self, recurrence: Recurrence, state: Array, *inputs: Array) -> tuple[Array, Array]:
        wkv, state = super().scan(recurrence, state, *inputs)
        self.sites[self.name("att.wkv")][:] = wkv
        return wkv, state

    def next_state(self, position: int, recurrence: Recurrence, state: Array) -> Array:
        self.sites[self.name("att.state")][position] = state
        return state
