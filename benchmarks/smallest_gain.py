"""What is the smallest gain error in one projection that is caught?

"Traced" is the layer check. "Untraced" is a fault that shows only in logits, which the token check sees.
Each of a few projections is tried, and the best and the worst are given.

    python benchmarks/smallest_gain.py MODEL...
"""

import bisect
import sys
from collections.abc import Callable

import numpy as np

import reference
from harness.backends.base import Candidate
from harness.backends.pytorch.engine import TorchEngine
from harness.checks.base import CheckContext, CheckResult
from harness.checks.layers.check import check_layers
from harness.checks.tokens.check import check_tokens
from harness.core.dtypes import FORMATS
from harness.core.options import RunOptions
from harness.core.results import Sampling
from harness.faults.products import projection_gain
from reference.model import Model

GAINS = [step * 10.0**power for power in range(-7, 1) for step in (1, 2, 5)]
SITES = ("blocks.0.att.key", "blocks.3.att.receptance", "blocks.5.ffn.value", "head")


def smallest(model: Model, dtype: str, site: str, check: Callable[[CheckContext], CheckResult]) -> float:
    def caught(gain: float) -> bool:
        engine = TorchEngine()
        engine.start(Candidate("cpu", dtype))
        prompt = tuple(np.random.default_rng(0).integers(model.vocab, size=RunOptions.tokens).tolist())
        context = CheckContext(
            engine, model, engine.load(model), prompt, RunOptions.tokens, 0, Sampling(), None, lambda *_: None
        )
        with projection_gain(model, site, 1 + gain):
            return check(context).status == "fail"

    return [*GAINS, np.inf][bisect.bisect_left(GAINS, True, key=caught)]


if __name__ == "__main__":
    for source in sys.argv[1:]:
        loaded = reference.load(source)
        for dtype_name in FORMATS:
            for how, run_check in (("traced", check_layers), ("untraced", check_tokens)):
                gains = [smallest(loaded, dtype_name, site, run_check) for site in SITES]
                print(
                    f"{source} {dtype_name} {how}: {min(gains) * 100:g}% to {max(gains) * 100:g}%", flush=True
                )
