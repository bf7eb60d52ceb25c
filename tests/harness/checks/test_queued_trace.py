"""A language model whose weights are large enough for its products to wait, and be checked together."""

import ctypes
import itertools
from dataclasses import replace
from unittest import mock

import pytest
import torch
import transformers
from language import checked

from harness.capture import watching
from harness.capture.queue import repeats
from harness.checks.kinds import check_layers
from harness.checks.tokens import check as tokens_check
from harness.core import EngineFailure
from harness.faults.base import Intercepting

SITE, PROMPT, TOKENS = "model.layers.1.mlp.up_proj", 9, 4
CALLS = 2 + TOKENS


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 640, "num_hidden_layers": 2, "vocab_size": 300}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=4))
    model.half().save_pretrained(place := tmp_path_factory.mktemp("llama"))
    return place


def in_the_product(changes):
    """Calls `changes[n]` with the result and the weight of `SITE`, in the model's n-th call."""
    products = itertools.count()

    def spoiled(op, x, weight):
        y = op(x, weight)
        if weight.shape[1] == 640:
            call, place = divmod(next(products), 4)
            if place == 3 and call in changes:
                changes[call](y, weight)
        return y

    return Intercepting(spoiled, "mm")


def slightly_wrong(y, weight):
    """Too small an error for the queue's quick test."""
    y[-1, y[-1].abs().argmax()] *= 1.01


def layers(folder, changes, announce=lambda findings: None):
    def check(context):
        return check_layers(replace(context, announce=announce))

    return checked(check, folder, fault=in_the_product(changes), prompt=PROMPT, tokens=TOKENS)


def test_a_correct_run_passes_and_announces_nothing(folder):
    outcome = layers(folder, {}, announce=pytest.fail)
    assert (outcome.status, outcome.findings, outcome.layers.steps_not_judged) == ("pass", (), 0)


@pytest.mark.parametrize(("call", "position"), [(0, 5), (1, 8), (4, 11), (CALLS - 1, 12)])
def test_one_wrong_value_is_named_at_its_token(folder, call, position):
    first = layers(folder, {call: slightly_wrong}).findings[0]
    assert (first.kind, first.site, first.position) == ("mismatch", SITE, position)


@pytest.mark.parametrize(
    ("change", "status"),
    [
        (lambda y: y, "pass"),
        (lambda y: slightly_wrong(y, None) or y, "fail"),
        (lambda y: y.float(), "fail"),
        (lambda y: y * torch.nan, "fail"),
    ],
)
def test_a_huge_weight_is_checked_though_its_first_product_waits(folder, change, status, monkeypatch):
    def spoiled(op, x, weight):
        return change(op(x, weight)) if weight.shape[1] == 600 and len(x) > 3 else op(x, weight)

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float16)
    model.resize_token_embeddings(600, mean_resizing=False)
    model.save_pretrained(place := folder / "large head")
    monkeypatch.setattr(repeats, "_HUGE_WEIGHT", 600 * 128)
    with mock.patch.object(repeats, "on_meta", wraps=repeats.on_meta) as foreseen:
        outcome = checked(check_layers, place, fault=Intercepting(spoiled, "mm"))
    assert (128, 600) in [call.args[1][1].shape for call in foreseen.call_args_list]
    assert (outcome.status, [x.site for x in outcome.findings[:1]]) == (
        status,
        ["lm_head"] * (status == "fail"),
    )


@pytest.mark.parametrize("bias", [(3, 512), (1, 1, 512), (7,)])
def test_an_invalid_first_product_with_a_huge_weight_is_not_blamed_on_the_device(bias, monkeypatch):
    monkeypatch.setattr(repeats, "_HUGE_WEIGHT", 512 * 512)
    small, huge = (torch.nn.Parameter(torch.randn(512, width), False) for width in (256, 512))
    x, verdicts = torch.ones(1, 512), []

    def record(verdict, capture):
        verdicts.append(verdict)

    with watching(record, defer=lambda usual: record):
        torch.addmm(torch.zeros(256), x, small)
        with pytest.raises(RuntimeError):
            torch.addmm(torch.zeros(bias), x, huge)
    assert [(x.status, x.not_checked) for x in verdicts if x.op == "aten.addmm"] == [
        ("right", None),
        ("unchecked", "invalid_call"),
    ]


def test_an_error_is_announced_before_the_model_runs_again(folder):
    events = []
    changes = {2: lambda y, weight: y.mul_(2), 3: lambda y, weight: events.append("next call")}
    outcome = layers(folder, changes, lambda findings: events.append(findings[0].site))
    assert events == [SITE, "next call"]
    assert (outcome.findings[0].site, outcome.findings[0].position) == (SITE, PROMPT)


def test_a_queued_error_is_reported_if_a_later_call_fails(folder):
    def fail(y, weight):
        raise EngineFailure.raised("an error")

    outcome = layers(folder, {2: slightly_wrong, 4: fail})
    assert outcome.failure
    assert [(x.site, x.position) for x in outcome.findings] == [(SITE, PROMPT)]


def test_a_write_to_a_weight_is_an_error(folder):
    def overwrite(y, weight):
        ctypes.memset(weight.untyped_storage().data_ptr(), 0, 2)

    outcome = layers(folder, {3: overwrite})
    assert (outcome.status, outcome.findings[0].code, outcome.findings[0].site) == (
        "fail",
        "stray_write",
        SITE,
    )


@pytest.mark.parametrize("is_wrong", [False, True])
def test_the_reference_writes_its_own_text_only_beside_a_wrong_one(folder, is_wrong, monkeypatch):
    texts = []
    monkeypatch.setattr(
        tokens_check, "written_by_reference", lambda context, start: texts.append(start) or start
    )
    fault = in_the_product(dict.fromkeys(range(99), lambda y, weight: y.mul_(-50)) if is_wrong else {})
    outcome = checked(
        lambda context: tokens_check.check_tokens(replace(context, decode=str)), folder, fault=fault
    )
    assert (outcome.status, len(texts)) == (("fail", 1) if is_wrong else ("pass", 0))
