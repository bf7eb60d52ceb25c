"""RWKV against its original. The layer check has compared its steps, so the weights and their cost remain."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from harness.checks.base import LONGEST_CALL, CheckResult
from harness.checks.layers.report import relative
from harness.checks.original.cost import Cost, In8Bits, Part, ruin_finding
from harness.core import Finding, status_of
from harness.numerics import (
    Precision,
    WrongWeight,
    layer_of,
    match_weight,
    precision_of,
    running_order,
    thresholds,
    weights_finding,
)
from reference import Array, Model, Op, Steps, forward, run


def check_rwkv_port(port: Model, original: Model, tokens: Sequence[int]) -> CheckResult:
    precisions = [precision for x in port.tensors.values() if (precision := precision_of(x))]
    least = min(precisions, key=lambda x: x.bits, default=None)
    wrong = []
    for name, tensor in original.tensors.items():
        stored, match = port.tensors.get(name), None
        if stored:
            match = match_weight(tensor, stored, precision_of(stored))
        if stored and match and match.wrong and least and len(stored.shape) > 1 and not precision_of(stored):
            # The loader has rearranged it, so its groups are no longer known.
            match = match_weight(tensor, stored, Precision(least.name, least.bits, 0))
        if how := (match.wrong if match else "The port has no such tensor of its shape."):
            wrong.append(WrongWeight(name, name, layer_of(name), how))
    wrong.sort(key=lambda x: running_order(x.layer, x.name == "emb.weight"))
    wrong += [
        WrongWeight(x, x, layer_of(x), "The original has none.")
        for x in port.tensors
        if x not in original.tensors
    ]
    if (
        findings := [weights_finding(wrong, len(original.tensors))]
        if wrong
        else _other_eps(port, original, tokens)
    ):
        return CheckResult("fail", tuple(findings))
    return quantising_cost(original, port, tokens, least.name, least.bits) if least else CheckResult("pass")


def _other_eps(port: Model, original: Model, tokens: Sequence[int]) -> list[Finding]:
    if port.group_norm_eps == original.group_norm_eps:
        return []
    changed = replace(original, group_norm_eps=port.group_norm_eps)
    cost = Cost().add(*(forward(model, tokens[:LONGEST_CALL])[0] for model in (changed, original)))
    if cost.share < thresholds.HARMLESS_SHARE:
        return []
    message = (
        f"blocks.0.att.ln_x: the port's GroupNorm eps is {port.group_norm_eps:g}, but the original's is "
        f"{original.group_norm_eps:g}. That moves the logits by {cost.share:.1%} of "
        "their standard deviation. "
        "The conversion is the cause, not the quantisation or the backend."
    )
    return [Finding("mismatch", "error", message, 0, "blocks.0.att.ln_x", code="wrong_conversion")]


def quantising_cost(
    original: Model, quantised: Model, tokens: Sequence[int], types: str, bits: int
) -> CheckResult:
    """On the start of `tokens`."""
    tokens = tokens[:LONGEST_CALL]
    exact = forward(original, tokens)[0]

    def cost_with(tensors: Any) -> Cost:
        return Cost().add(forward(replace(quantised, tensors=tensors), tokens)[0], exact)

    def cost_without(kept: Collection[Part]) -> Cost:
        return cost_with(
            {**quantised.tensors, **{x: y for x, y in original.tensors.items() if layer_of(x) in kept}}
        )

    def cost_in_8_bits() -> Cost:
        return cost_with({name: In8Bits(x) for name, x in original.tensors.items()})

    cost, findings = cost_with(quantised.tensors), []
    if cost.is_ruinous:
        errors = _own_errors(original, quantised, tokens)
        findings.append(ruin_finding(cost, types, errors, cost_without, cost_in_8_bits if bits < 8 else None))
    return CheckResult(status_of(findings, decided=True), tuple(findings), quantisation=cost.result())


def _own_errors(original: Model, quantised: Model, tokens: Sequence[int]) -> dict[Part, float]:
    """Each of the original's blocks, on the quantised model's input."""
    results: dict[str, Array] = {}
    errors: dict[Part, float] = {}

    class Comparing(Steps):
        def compute(self, site: str, op: Op, *args: Any) -> Array:
            y = op(*args)
            if site not in ("emb", "head") and not site.endswith("ffn.residual"):
                return y
            error = float(relative(results.setdefault(site, y), y).mean())
            errors[layer_of(site)] = max(errors.get(layer_of(site), 0.0), error)
            return results[site]

    for model in (quantised, original):
        run(Comparing(model), tokens, None)
    return errors
