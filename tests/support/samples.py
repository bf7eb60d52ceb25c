"""Runs the sample call of a `Reference`, and spoils each of its results."""

import contextlib

import pytest
import torch
from checking import verdicts
from torch import nn
from torch.nn import functional as F

from harness import capture
from harness.capture.kinds import info_of
from harness.faults.base import Intercepting
from harness.ops.references import REFERENCES, parameters
from harness.ops.verdicts import NOT_BACKEND_ERRORS


def references_on(device):
    """One name for each `Reference` whose sample runs there."""
    names = {id(entry): name for name, entry in reversed(REFERENCES.items()) if entry.sample}
    return sorted(name for name in names.values() if REFERENCES[name].sample.device == device)


def run(sample):
    device = "cpu" if sample.device in ("cpu", "quantised") else "sim"

    def with_gradient(x):
        x.grad = torch.randn_like(x)
        return x

    names = {
        "device": device,
        "torch": torch,
        "F": F,
        "nn": nn,
        "aten": torch.ops.aten,
        "randn": lambda *shape: torch.randn(shape).to(device).requires_grad_(),
        "rand": lambda *shape: torch.rand(shape).to(device).requires_grad_(),
        "ids": lambda high, *shape: torch.randint(high, shape).to(device),
        "with_gradient": with_gradient,
    }
    if sample.device == "quantised":
        names |= {"ops": torch.ops.quantized, "bnb": pytest.importorskip("bitsandbytes.functional")}
    outputs = [y for y in capture.tensors_in(eval(sample.call, names)) if y.requires_grad and y.grad_fn]
    torch.autograd.backward(outputs, [torch.randn(y.shape, dtype=y.dtype).to(device) for y in outputs])


def uses(op, reference):
    return REFERENCES.get(op.removeprefix("aten.").removesuffix("_")) is reference


def can_be_spoiled(y):
    return y.is_quantized or (y.count_nonzero() and y.isfinite().all())


def spoil(y, gain):
    if y.is_quantized:
        y.copy_(y.dequantize() * (1 + gain))
    elif y.is_floating_point() or y.is_complex():
        y.mul_(1 + gain)
    else:
        y.copy_(y == 0)


def check_sample(name):
    reference, results = REFERENCES[name], set()

    in_identities = {
        identity.renamed.get(name, name)
        for identity in reference.identities
        for name in parameters(identity.residual)
    }

    def spoiling(number):
        def call(func, *args, **kwargs):
            returned, info = func(*args, **kwargs), info_of(func)
            if REFERENCES.get(info.name) is not reference:
                return returned
            if isinstance(returned, float):
                results.add(0)
                return returned * (1 + reference.sample.gain * (number == 0))
            named = info.named(args, kwargs)
            written = [named[name] for name in info.written if name not in info.workspaces]
            outputs = written if returned is None else returned if isinstance(returned, tuple) else [returned]
            flat = [y for x in outputs for y in (x if isinstance(x, list) else [x])]
            for place, y in enumerate(flat):
                is_compared = place not in reference.ignored or f"r{place}" in in_identities
                if isinstance(y, torch.Tensor) and is_compared and can_be_spoiled(y):
                    results.add(place)
                    if place == number:
                        spoil(y, reference.sample.gain)
            return returned

        return Intercepting(call)

    def outcomes(number):
        def work():
            # The backward pass may refuse a spoiled index.
            with contextlib.suppress(*[RuntimeError] * (number is not None)):
                run(reference.sample)

        seen = verdicts(work, spoiling(number))
        return [x.not_checked or (x.wrong and x.wrong.code) for x in seen if uses(x.op, reference)]

    assert set(outcomes(None)) == {None}
    assert results
    for number in sorted(results):
        assert any(x and x not in NOT_BACKEND_ERRORS for x in outcomes(number)), f"Result {number} passed."
