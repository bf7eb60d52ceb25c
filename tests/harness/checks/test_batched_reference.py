"""The reference reads a check's short sequences in one batch. That must change no logit and no verdict."""

from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from language import checked, preset

from harness.backends import ForwardOutput
from harness.backends.pytorch import TORCH_BACKEND
from harness.checks.base import ForwardCall
from harness.checks.logits.language import LanguageReference, Pass
from harness.checks.speed import check_speed
from harness.checks.tokens.check import check_tokens
from harness.core import FP16
from harness.workloads import LanguageSource, load_model
from harness.workloads.language.loading import describe
from harness.workloads.language_model import LANGUAGE_PRESETS

NONE = frozenset()


def as_calls(*sequences):
    return [[ForwardCall(tokens, ForwardOutput(np.zeros((len(tokens), 1)), NONE))] for tokens in sequences]


def counting_passes():
    return mock.patch.object(Pass, "read_batch", autospec=True, side_effect=Pass.read_batch)


@pytest.mark.parametrize("name", LANGUAGE_PRESETS)
def test_a_padded_batch_gives_the_logits_and_drift_of_single_sequences(name):
    model, rng = load_model(LanguageSource(name), 0), np.random.default_rng(0)
    sequences = [rng.integers(model.vocab, size=length).tolist() for length in (17, 14, 17)]
    together, alone = LanguageReference(model, FP16), LanguageReference(model, FP16)
    together.read_ahead(as_calls(*sequences))
    for tokens in sequences:
        with counting_passes() as passes:
            logits, _, drift = together.logits().advance(tokens, NONE)
        assert not passes.called
        expected, _, usual = alone.logits().advance(tokens, NONE)
        np.testing.assert_allclose(logits, expected, atol=1e-11)
        # A mixture's other positions depend on whether this draw of the noise swaps two experts.
        assert 0.5 < drift[:, 0].min() / usual[:, 0].min() < 2


def refuse_batches(module, args, kwargs):
    assert len(kwargs["input_ids"]) == 1


def with_longrope():
    config = preset("phi3-tiny").config
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "original_max_position_embeddings": 16}
    config.rope_parameters |= {"rope_type": "longrope", **factors}
    config.original_max_position_embeddings, config.sliding_window = 16, 128
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def for_single_sequences():
    (module := preset()).register_forward_pre_hook(refuse_batches, with_kwargs=True)
    return module


@pytest.mark.parametrize("make", [with_longrope, for_single_sequences])
def test_a_model_that_a_batch_would_change_reads_its_sequences_alone(make):
    model, sequences = describe("model", make(), {}), [list(range(16)), list(range(20))]
    together, alone = LanguageReference(model, FP16), LanguageReference(model, FP16)
    together.read_ahead(as_calls(*sequences))
    for tokens in sequences:
        logits, expected = (x.logits().advance(tokens, NONE)[0] for x in (together, alone))
        np.testing.assert_allclose(logits, expected, atol=1e-11)


def test_an_overflow_in_one_sequence_is_not_blamed_for_another():
    module = preset()
    with torch.no_grad():
        module.model.embed_tokens.weight[7] = 1e5
    reference = LanguageReference(describe("llama", module, {}), FP16)
    sequences = [[1, 2, 3], [4, 7, 5], [4, 6, 5]]
    reference.read_ahead(as_calls(*sequences))
    overflows = []
    for tokens in sequences:
        (logits := reference.logits()).advance(tokens, NONE)
        overflows.append(logits.overflow)
    assert overflows == [None, (0, "model.embed_tokens"), None]


@pytest.mark.parametrize(("check", "batches"), [(check_tokens, [2]), (check_speed, [3, 1])])
def test_a_check_reads_its_sequences_together(check, batches):
    with counting_passes() as passes, mock.patch("harness.numerics.thresholds.SPEED_ATTEMPTS", 1):
        assert not [x for x in checked(check, "llama-tiny").findings if x.severity == "error"]
    sizes = [len(call.args[1]) for call in passes.call_args_list if len(call.args[1][0]) > 1]
    assert sizes[::2] == sizes[1::2] == batches


@pytest.mark.parametrize(
    ("check", "method", "stream", "title"),
    [
        (check_tokens, "forward", "greedy", "Greedy"),
        (check_tokens, "forward", "sampled", "Sampled"),
        *((check_speed, "time", f"timed {number}", "Timed") for number in range(1, 5)),
    ],
)
def test_wrong_logits_in_any_one_sequence_are_found(check, method, stream, title):
    engine = TORCH_BACKEND.make_engine()
    right = getattr(engine, method)

    def wrong(name, *args):
        output = right(name, *args)
        output.logits[-1] *= 1.1 if name == stream else 1
        return output

    setattr(engine, method, wrong)
    [finding] = [x for x in checked(check, "llama-tiny", engine=engine).findings if x.kind == "mismatch"]
    assert finding.message.startswith(title)
