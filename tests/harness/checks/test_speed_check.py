"""Times here come from a simulated clock, never from the real one."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import arrays, from_arrays, kinds, make_context, small
from planting import Replacing

from harness.backends.base import Ceilings
from harness.backends.pytorch import ceilings
from harness.backends.pytorch.engine import TorchEngine
from harness.checks.speed import check_speed, flag_fast_and_wrong
from harness.core.results import Run, Speed

MODEL = small("4")
WEIGHTS = sum(tensor.size for tensor in MODEL.tensors.values()) - 131 * 64


class Clocked(TorchEngine):
    """Decodes 100 tokens/s and prefills 1,000, on a device that could do twice as much."""

    def __init__(self, seconds=None, limits=((200, 2000),), wrong=False, late=0.0):
        super().__init__()
        self.seconds = seconds or (
            lambda calls: sum(0.01 if len(call) == 1 else len(call) / 1000 for call in calls)
        )
        self.late = late
        self.limits, self.wrong, self.calls = list(limits), wrong, []

    def time(self, stream, calls):
        self.calls.append(calls)
        output = super().time(stream, calls)
        if self.wrong and len(self.calls) == 6:
            output.logits[-1] = output.logits[-2]
        seconds = self.seconds(calls)
        return replace(output, seconds=seconds, launch_seconds=seconds / 10, late_seconds=seconds * self.late)

    def ceilings(self, working_set):
        assert working_set == 4 * WEIGHTS
        decode, prefill = self.limits.pop(0) if len(self.limits) > 1 else self.limits[0]
        return Ceilings(decode * working_set, prefill * 2 * WEIGHTS)


def timed(**clock):
    return check_speed(make_context(MODEL, engine=Clocked(**clock)))


def test_a_correct_speed_is_valid():
    outcome = timed()
    speed = outcome.speed
    assert (outcome.status, outcome.findings, speed.valid) == ("pass", (), True)
    assert (speed.prefill_tok_s, speed.decode_tok_s) == pytest.approx((1000, 100))
    assert (speed.prefill_ceiling_tok_s, speed.decode_ceiling_tok_s) == pytest.approx((2000, 200))


def test_the_median_and_spread_leave_out_the_warm_up():
    seconds = iter([99, 99, 1, 1, 3, 4, 24, 16, 1, 4, 1, 4])
    speed = timed(seconds=lambda _: next(seconds)).speed
    assert (speed.prefill_tok_s, speed.prefill_range) == (8, (1, 24))
    assert (speed.decode_tok_s, speed.decode_range) == (2, (0.5, 8))


def test_what_an_unsynchronised_timer_would_claim_is_kept():
    speed = timed().speed
    assert (speed.prefill_unsynchronised_tok_s, speed.decode_unsynchronised_tok_s) == pytest.approx(
        (10000, 1000)
    )


def test_a_synchronize_that_returns_early():
    assert timed(late=0.1).findings == ()
    outcome = timed(late=0.8)
    assert (kinds(outcome), outcome.speed.valid) == ([("suspiciously_fast", "warning")], False)
    assert (
        "seems to run at 500 tokens/s. Timed until the result is read back, it runs at 100"
        in outcome.findings[0].message
    )


def test_every_repeat_gets_fresh_tokens():
    engine = Clocked()
    check_speed(make_context(MODEL, engine=engine))
    assert len({str(calls) for calls in engine.calls}) == len(engine.calls)


def test_one_wrong_timed_output_makes_the_speed_invalid():
    outcome = timed(wrong=True)
    assert (outcome.status, kinds(outcome), outcome.speed.valid) == ("fail", [("mismatch", "error")], False)


def test_a_backend_known_to_be_wrong_has_no_valid_speed():
    outcome = check_speed(replace(make_context(MODEL, engine=Clocked()), known_wrong=True))
    assert (outcome.status, outcome.speed.valid) == ("unchecked", False)


@pytest.mark.parametrize(("limits", "part"), [((60, 2000), "Decode"), ((200, 600), "Prefill")])
@pytest.mark.parametrize("wrong", [False, True])
def test_above_a_ceiling(limits, part, wrong):
    outcome = timed(limits=[limits], wrong=wrong)
    assert kinds(outcome)[-1] == ("suspiciously_fast", "error" if wrong else "warning")
    assert outcome.findings[-1].message.startswith(part)
    assert not outcome.speed.valid


def test_a_little_above_a_ceiling_is_valid():
    assert timed(limits=[(70, 700)]).speed.valid


def test_a_ceiling_measured_in_a_busy_moment_is_measured_again():
    outcome = timed(limits=[(10, 2000), (200, 100)])
    assert (outcome.findings, outcome.speed.valid) == ((), True)


def test_time_that_does_not_grow():
    outcome = timed(seconds=lambda _: 0.5)
    assert kinds(outcome) == [("suspiciously_fast", "warning")] * 2
    assert "does not grow" in outcome.findings[0].message


def test_time_at_launch_latency_need_not_grow():
    assert timed(seconds=lambda _: 1e-4, limits=[(1e6, 1e6)]).speed.valid


def test_no_ceiling_is_no_pass():
    outcome = timed(limits=[(0, 0)])
    assert (outcome.status, outcome.speed.valid) == ("unchecked", False)


def test_ceilings_count_only_correct_results():
    def measured():
        rates = ceilings.measure(torch.device("cpu"), torch.float16, 1 << 20)
        return rates.bytes_per_second > 0, rates.operations_per_second > 0

    def no_matmul(a, b):
        return a.new_zeros(*a.shape[:-1], b.shape[-1])

    assert measured() == (True, True)
    with Replacing(mm=no_matmul):
        assert measured() == (True, True)
    with Replacing(mm=no_matmul, bmm=no_matmul, sum=lambda x, *_: x[:, 0]):
        assert measured() == (False, False)


@pytest.mark.parametrize(
    ("rate", "correct", "other", "flagged"),
    [
        (1000, False, {}, True),
        (300, False, {}, False),
        (1000, True, {}, False),
        (1000, False, {"device": "cpu"}, False),
        (1000, False, {"speed": Speed(1, 100, False)}, False),
    ],
)
def test_wrong_and_much_faster_than_a_correct_run(rate, correct, other, flagged):
    slow = replace(Run("torch", "mps", "fp32", "eager", "pass", speed=Speed(1, 100, True)), **other)
    status = "pass" if correct else "fail"
    fast = Run(
        "torch", "mps", "fp16", "eager", status, speed=Speed(1, rate, correct), checks={"speed": status}
    )
    expected = [("suspiciously_fast", "error")] if flagged else []
    assert kinds(flag_fast_and_wrong(fast, [slow, fast])) == expected


@pytest.mark.parametrize("suspicious", [False, True])
def test_rounding_that_swamps_the_logits_is_no_pass(suspicious):
    class Clock(Clocked):
        def ceilings(self, working_set):
            return Ceilings(1, 1) if suspicious else Ceilings(1e15, 1e15)

    weights = arrays(MODEL)
    weights["blocks.0.ln0.bias"] += np.float32(300)
    outcome = check_speed(make_context(from_arrays(weights), "bf16", engine=Clock()))
    assert (outcome.speed.valid, outcome.status) == (False, "unchecked")
    too_fast = [("suspiciously_fast", "warning")] * 2 if suspicious else []
    assert kinds(outcome) == [("precision", "warning"), *too_fast]
    assert not any("outputs are correct" in finding.message for finding in outcome.findings)


def test_a_full_run_also_finds_the_best_call_and_the_best_ceiling():
    def seconds(calls):
        is_lucky = len(engine.calls) == 41
        return sum(len(call) for call in calls) / (150 if is_lucky else 100)

    engine = Clocked(seconds, limits=[(200, 2000), (180, 2000), (250, 2000), (190, 2000)])
    speed = check_speed(make_context(MODEL, engine=engine, full=True)).speed
    assert (speed.valid, speed.full, speed.decode_tok_s) == (True, True, pytest.approx(100))
    assert (speed.decode_range, speed.decode_ceiling_tok_s) == (pytest.approx((100, 150)), pytest.approx(250))
