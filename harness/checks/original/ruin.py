"""Finds where quantising ruins a language model, and tries the remedies."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from harness.checks.logits.language import Pass
from harness.checks.original.cost import Cost, In8Bits, Part, ruin_finding
from harness.checks.original.weights import PortWeights
from harness.checks.ports.blocks import Sites
from harness.core import FP32, Finding
from harness.modules import Fp64Model
from harness.original import INPUT, LOGITS, Recomputed, language_pass
from harness.workloads import BlockwiseModel, Weights
from harness.workloads.language import with_weights


def language_ruin(
    original: BlockwiseModel, weights: PortWeights, cost: Cost, tokens: Sequence[int], sites: Sites
) -> Finding:
    """`sites` are the port's, for the first `tokens`."""
    exact = Pass(Fp64Model(original.module)).read(tokens)

    def cost_with(other: Weights) -> Cost:
        return Cost().add(Pass(Fp64Model(with_weights(original, other).module)).read(tokens), exact)

    def cost_without(kept: Collection[Part]) -> Cost:
        return cost_with(lambda part: original.weights(part) if part in kept else weights.of_port(part))

    def cost_in_8_bits() -> Cost:
        return cost_with(lambda part: {name: In8Bits(x) for name, x in original.weights(part).items()})

    parts: dict[str, Part] = {f"{original.blocks}.{layer}": layer for layer in range(original.layers)}
    parts |= {f"{original.blocks}.0{INPUT}": None, LOGITS: None}
    ends = {site: rows for site, rows in sites.items() if site in parts}
    run = Pass(Fp64Model(original.module))
    own = Recomputed(language_pass(run.model.module, run.read, tokens), ends)
    errors: dict[Part, float] = {}
    for site in own.values:
        error = float(own.distances(site, ends[site], FP32)[:, 0].mean())
        errors[parts[site]] = max(errors.get(parts[site], 0.0), error)
    types = weights.types.most_common(1)[0][0]
    finding = ruin_finding(
        cost, types, errors, cost_without, cost_in_8_bits if weights.fewest_bits < 8 else None
    )
    return replace(
        finding, site=weights.embedding if finding.layer is None else f"{original.blocks}.{finding.layer}"
    )
