"""What a history says changed. test_nightly.py tests the command and its files."""

from dataclasses import replace

import numpy as np
import pytest
from reporting import ABSENT, CRASHED, FAILED, PASSED, changes, results, reviewed

from harness.core.results import Generation, OpResult, Sampling
from harness.history.changes import with_regressions
from harness.history.noise import SPEED, Level, Sample

MPS = replace(PASSED, device="mps")


def nights(*runs, **environment):
    return [results(run, day=day, **environment) for day, run in enumerate(runs)]


def timed(rate, spread=1.01, **fields):
    speed = replace(PASSED.speed, decode_tok_s=rate, decode_range=(rate / spread, rate * spread))
    return replace(PASSED, speed=speed, **fields)


def with_own_error(own_error):
    return replace(PASSED, layers=replace(PASSED.layers, own_error=own_error))


def test_a_fault_comes_and_goes_with_what_changed():
    week = [
        (PASSED, "2.8"),
        (PASSED, "2.8"),
        (FAILED, "2.9"),
        (CRASHED, "2.9"),
        (FAILED, "2.10"),
        (PASSED, "2.11"),
    ]
    history = reviewed(*(results(run, day=day, torch=torch) for day, (run, torch) in enumerate(week)))
    assert changes(history) == {
        2: ["newly_failing"],
        3: ["still_failing"],
        4: ["still_failing"],
        5: ["fixed"],
    }
    events = [event for point in history.tracks[0].points for event in point.events]
    assert [(event.since, event.changed) for event in events] == [
        *[(2, ("torch 2.8 → 2.9",))] * 3,
        (5, ("torch 2.10 → 2.11",)),
    ]


def test_a_driver_and_an_os_are_named_across_a_night_without_a_device():
    history = reviewed(
        results(replace(PASSED, driver="535"), os="Linux-6.1"),
        results(ABSENT, day=1, os="Linux-6.1"),
        results(replace(PASSED, driver="550"), day=2, os="Linux-6.8"),
    )
    assert [point.changed for point in history.tracks[0].points] == [
        (),
        (),
        ("driver 535 → 550", "OS Linux-6.1 → Linux-6.8"),
    ]


@pytest.mark.parametrize(
    "other",
    [
        {"tokens": 999},
        {"seed": 5},
        {"prompt": "another"},
        {"mode": "jit"},
        {"engine": "rwkv"},
        {"strategy": "cpu fp16i8"},
        {"checks": {"speed": "pass"}},
        {"probe_depth": "deep"},
        {"strict": True},
        {"probed_rows": 3},
        {"trace": "other.npz"},
        {"model": replace(PASSED.model, fingerprint="0")},
    ],
)
def test_a_pass_on_other_work_is_no_fix(other):
    history = reviewed(*nights(FAILED, replace(PASSED, **other), FAILED))
    assert changes(history) == {0: ["newly_failing"], 1: ["dropped"], 2: ["dropped", "still_failing"]}
    assert "not known to be fixed" in history.tracks[0].points[1].events[0].message


def test_a_pass_elsewhere_or_without_the_failed_check_is_no_fix():
    not_checked = replace(PASSED, checks=PASSED.checks | {"layers": "unchecked"})
    history = reviewed(results(FAILED), results(PASSED, day=1, machine="other"), results(not_checked, day=2))
    assert changes(history) == {0: ["newly_failing"], 2: ["fix_not_confirmed"]}


def partial(run, steps=0, drift=(None, 0.001)):
    layers = replace(run.layers, steps_judged=steps, steps_not_judged=0, logit_drift=drift)
    return replace(run, coverage="Some logits.", layers=replace(layers, logits_omitted=True))


def probed(run, status, **flags):
    return replace(run, ops=(OpResult("topk", "fp32", status, 1),), **flags)


@pytest.mark.parametrize(
    ("failed", "passed", "expected"),
    [
        (FAILED, partial(PASSED), "fix_not_confirmed"),
        (partial(FAILED, 50), partial(PASSED, 10), "fix_not_confirmed"),
        (partial(FAILED, drift=(0.3, 0.3)), partial(PASSED), "fix_not_confirmed"),
        (probed(FAILED, "wrong"), probed(PASSED, "unchecked"), "fix_not_confirmed"),
        (probed(FAILED, "wrong"), PASSED, "fix_not_confirmed"),
        (FAILED, replace(ABSENT, verdict="unsupported"), "fix_not_confirmed"),
        (partial(FAILED), partial(PASSED), "fixed"),
        (partial(FAILED), PASSED, "fixed"),
        (CRASHED, partial(PASSED), "fixed"),
        (probed(FAILED, "wrong"), probed(PASSED, "right"), "fixed"),
        (probed(FAILED, "wrong"), probed(PASSED, "right", probe_depth="quick", strict=False), "fixed"),
    ],
)
def test_only_a_pass_that_shows_as_much_is_a_fix(failed, passed, expected):
    assert changes(reviewed(*nights(failed, passed))) == {0: ["newly_failing"], 1: [expected]}


def sampled(run, temperature):
    return replace(run, generations=(Generation(Sampling(temperature), (1,), None, None, True),))


def test_other_sampling_is_other_work_but_a_crash_shows_none():
    runs = (sampled(PASSED, 2), CRASHED, sampled(PASSED, 2), CRASHED, sampled(PASSED, 0.1))
    assert changes(reviewed(*nights(*runs))) == {
        1: ["newly_failing"],
        2: ["fixed"],
        3: ["newly_failing"],
        4: ["dropped"],
    }


@pytest.mark.parametrize(
    "option", [{"cache_type_k": "q4_0"}, {"cache_type_v": "q8_0"}, {"flash_attn": "off"}]
)
def test_a_pass_with_other_options_of_llama_cpp_is_no_fix(option):
    usual = {"threads": 2, "cache_type_k": "f16", "cache_type_v": "f16", "flash_attn": "auto"}
    failed, early_crash = replace(FAILED, settings=usual | option), replace(CRASHED, settings={})
    history = reviewed(*nights(failed, early_crash, replace(PASSED, settings=usual)))
    assert changes(history) == {0: ["newly_failing"], 1: ["still_failing"], 2: ["dropped"]}
    assert changes(reviewed(*nights(failed, replace(PASSED, settings=usual | option))))[1] == ["fixed"]
    stored_earlier = replace(FAILED, settings={"threads": 2})
    assert changes(reviewed(*nights(stored_earlier, replace(PASSED, settings=usual))))[1] == ["fixed"]


def test_runs_of_one_configuration_are_followed_by_their_flags():
    gpu, cpu = replace(FAILED, settings={"kernels": "gpu"}), replace(PASSED, settings={"kernels": "cpu"})
    history = reviewed(results(gpu, cpu), results(cpu, gpu, day=1), results(cpu, day=2))
    assert changes(history) == {0: ["newly_failing"], 1: ["still_failing"], 2: ["dropped"]}


@pytest.mark.parametrize("while_gone", ["2.8", "2.9"])
def test_a_device_that_comes_back_failing_is_newly_failing(while_gone):
    week = [(PASSED, "2.8"), (ABSENT, while_gone), (FAILED, "2.9")]
    history = reviewed(*(results(run, day=day, torch=torch) for day, (run, torch) in enumerate(week)))
    (event,) = history.tracks[0].points[-1].events
    assert (event.kind, event.since, event.changed) == ("newly_failing", 2, ("torch 2.8 → 2.9",))


def test_a_failure_outlasts_a_night_without_the_device():
    (event,) = reviewed(*nights(FAILED, ABSENT, FAILED)).tracks[0].points[-1].events
    assert (event.kind, event.since) == ("still_failing", 0)


@pytest.mark.parametrize("left", [(PASSED,), ()])
def test_a_gone_device_takes_no_version_from_another_engine(left):
    def night(day, *runs, absent):
        port = results(replace(PASSED, engine="port:Model"), day=day, torch=None)
        return [port, results(*runs, day=day, absent=absent)]

    history = reviewed(night(0, *left, MPS, absent=["cuda"]), night(1, *left, absent=["cuda", "mps"]))
    assert [(event.kind, event.changed) for _, point in history.on(1) for event in point.events] == [
        ("gone", ())
    ]


def test_drift_is_followed_where_only_the_last_logits_are_shown():
    runs = [partial(PASSED, drift=(None, drift)) for drift in (1e-6, 1e-6, 1e-6, 1e-4)]
    assert changes(reviewed(*nights(*runs))) == {3: ["error_grew"]}


@pytest.mark.parametrize(("device", "expected"), [("mps", {}), ("cpu", {6: ["slower"]})])
def test_a_virtual_gpus_speed_raises_no_alarm(device, expected):
    runs = [timed(rate, device=device) for rate in [100] * 6 + [10]]
    assert changes(reviewed(*nights(*runs, virtual_gpu=True))) == expected


def test_losing_support_is_a_failure_and_never_having_had_it_is_not():
    refused = replace(ABSENT, verdict="unsupported")
    assert changes(reviewed(*nights(refused, ABSENT, refused))) == {1: ["gone"]}
    assert changes(reviewed(*nights(ABSENT, refused, PASSED, refused))) == {3: ["newly_failing"]}


def test_an_op_that_is_no_longer_correct_is_a_warning():
    before, after = (
        replace(PASSED, ops=(OpResult("topk", "fp32", status, 1),)) for status in ("right", "fallback")
    )
    history = reviewed(*nights(before, before, after, after))
    assert changes(history) == {2: ["fewer_passes"]}
    assert history.tracks[0].points[2].events[0].message.startswith("Passed on 2026-03-02: topk in fp32.")


def test_a_run_that_goes_on_failing_says_which_ops_changed():
    def night(**statuses):
        ops = tuple(OpResult(op, "fp32", status, 1) for op, status in statuses.items())
        return replace(PASSED, verdict="fail", ops=ops)

    first, second = night(mm="wrong", sum="right", exp="right"), night(mm="right", sum="wrong", exp="right")
    history = reviewed(*nights(first, first, second))
    assert changes(history)[1] == ["still_failing"]
    assert (
        history.tracks[0].points[2].events[-1].message == "Now correct: mm in fp32. Now wrong: sum in fp32."
    )


def test_a_device_that_is_gone_fails_until_it_is_back_or_retired():
    both = [results(PASSED, MPS, day=day, absent=["cuda"]) for day in (0, 3)]
    one = [results(PASSED, day=day, absent=["cuda", "mps"], machine=None) for day in (1, 2, 4, 5, 6)]
    name = reviewed(both[0]).tracks[0].machine
    history = reviewed(both[0], *one[:2], both[1], *one[2:], retire={5: [f"{name}/mps"]})
    assert changes(history) == {1: ["gone"], 2: ["still_failing"], 3: ["fixed"], 4: ["gone"]}
    (night,) = with_regressions(history, 1, one[:1])
    assert [(run.device, run.verdict, [error.kind for error in run.errors]) for run in night.runs] == [
        ("cpu", "pass", []),
        ("mps", "unavailable", ["regression"]),
    ]


@pytest.mark.parametrize(
    ("tonight", "expected"),
    [
        (results(PASSED, day=1, absent=["mps"]), {1: ["gone"]}),
        (results(PASSED, replace(ABSENT, device="cuda:1"), day=1), {1: ["gone"]}),
        (results(PASSED, day=1), {1: ["dropped"]}),
        (results(PASSED, day=1, absent=["mps"], complete=False), {}),
    ],
    ids=["not found", "named", "not named", "cut short"],
)
def test_a_device_is_gone_only_if_it_was_looked_for(tonight, expected):
    assert (
        changes(reviewed(results(PASSED, replace(PASSED, device="cuda:1"), absent=["mps"]), tonight))
        == expected
    )


def test_a_cpu_that_takes_a_gpus_number_does_not_hide_its_loss():
    gpu, cpu = (
        replace(PASSED, engine="opencl", device="opencl", device_type=kind) for kind in ("GPU", "CPU")
    )
    assert changes(reviewed(*nights(cpu, gpu, cpu, cpu, gpu))) == {
        2: ["gone"],
        3: ["still_failing"],
        4: ["fixed"],
    }


def test_a_machine_is_gone_only_if_it_used_to_come_with_the_others():
    def night(day, *machines):
        return [results(PASSED, day=day, machine=name) for name in machines]

    together = reviewed(night(0, "a", "b"), night(1, "a"), night(2, "a"), night(3, "a", "b"))
    assert changes(together) == {1: ["gone"], 2: ["still_failing"], 3: ["fixed"]}
    assert changes(reviewed(night(0, "a", "b"), night(1, "a"), night(1.1, "b"))) == {}
    assert changes(reviewed(night(0, "a", "b"), night(1, "a"), night(2, "a"), retire={2: ["b"]})) == {
        1: ["gone"]
    }
    apart = reviewed(night(0, "a"), night(0.1, "b"), night(1, "a"), night(2, "a"))
    assert (changes(apart), [track.silent for track in apart.tracks]) == ({}, [False, True])


@pytest.mark.parametrize(
    ("rates", "expected"),
    [
        ([70, 70, 70, 70], {6: ["unconfirmed"], 7: ["unconfirmed"], 8: ["slower"]}),
        ([50, 100, 50, 100], {6: ["unconfirmed"], 8: ["unconfirmed"]}),
        ([20, 20], {6: ["slower"]}),
        ([500, 500], {6: ["faster"]}),
        ([90, 110, 90, 90, 90], {}),
    ],
)
def test_speeds_on_a_quiet_machine(rates, expected):
    assert changes(reviewed(*nights(*map(timed, [100, 101, 99, 100, 102, 100, *rates])))) == expected


def test_the_same_slowdown_is_noise_on_a_noisy_machine():
    assert changes(reviewed(*nights(*map(timed, [100, 130, 80, 120, 75, 100, 70, 70, 70, 70])))) == {}
    assert changes(reviewed(*nights(*(timed(rate, 1.2) for rate in [100] * 6 + [70] * 4)))) == {}


def test_a_speed_that_has_come_and_gone_before_must_last_longer():
    actual = changes(reviewed(*nights(*map(timed, [100, 60, 99, 100, 101, 100, *[60] * 10]))))
    assert [night for night, kinds in actual.items() if kinds != ["unconfirmed"]] == [14]
    assert actual[14] == ["slower"]


def test_a_slow_creep_is_flagged():
    actual = changes(reviewed(*nights(*(timed(100 * 0.995**day) for day in range(120)))))
    assert ["slower"] in actual.values()


@pytest.mark.parametrize(
    "unlike",
    [
        results(timed(10), day=9, machine="pool", chip="Another chip"),
        results(timed(10, settings=PASSED.settings | {"threads": 64}), day=9, machine="pool"),
        results(timed(10, device_name="Another GPU"), day=9, machine="pool"),
        results(replace(PASSED, speed=replace(timed(9999).speed, valid=False)), day=9, machine="pool"),
    ],
)
def test_only_like_and_valid_speeds_are_compared(unlike):
    assert changes(reviewed(*nights(*[timed(100)] * 6, machine="pool"), unlike)) == {}


def test_a_new_torch_is_compared_and_named():
    history = reviewed(*nights(*[timed(100)] * 6, torch="2.8"), results(timed(10), day=9, torch="2.9"))
    (event,) = history.tracks[0].points[-1].events
    assert (event.kind, event.changed) == ("slower", ("torch 2.8 → 2.9",))


def test_error_that_grows_is_flagged_below_the_limit():
    assert changes(reviewed(*nights(*map(with_own_error, [1.0, 1.0, 1.0, 1.3, 2.5, 2.5])))) == {
        4: ["error_grew"]
    }
    assert changes(reviewed(*nights(*map(with_own_error, [1.0, 1.0, 1.0, 0.2, 0.0, None])))) == {}
    drifting = replace(PASSED, layers=replace(PASSED.layers, logit_drift=(0.5,)))
    assert changes(reviewed(*nights(PASSED, PASSED, PASSED, drifting))) == {3: ["error_grew"]}


@pytest.mark.parametrize("noise", [0.02, 0.1, 0.3])
def test_years_of_noise_raise_no_alarm(noise):
    rng = np.random.default_rng(0)
    alarms = 0
    for _ in range(10):
        level = Level(SPEED)
        for night in range(365):
            busy = 0.5 if rng.random() < 0.03 else 1
            low, middle, high = np.sort(busy * np.exp(rng.normal(0, noise) + rng.normal(0, noise / 3, 3)))
            shift = level.add(Sample(night, middle, low, high))
            alarms += bool(shift and shift.confirmed)
    assert alarms == 0


def at_best(rate, ceiling=200, median=None):
    figures = {"decode_tok_s": median or rate, "decode_range": (rate / 20, rate)}
    return replace(PASSED, speed=replace(PASSED.speed, decode_ceiling_tok_s=ceiling, full=True, **figures))


def flagged(*everyone):
    found = changes(reviewed(*everyone))
    return {night: kinds for night, kinds in found.items() if set(kinds) != {"unconfirmed"}}


BUSY = [at_best(100 * load, 200 * load, 50 * load**2) for load in (1, 0.6, 0.9, 0.5, 1, 0.7, 0.55)]


def test_a_slowdown_shows_in_the_share_of_the_ceiling_whatever_the_load():
    slow = [at_best(100 * load / 1.5, 200 * load, 30 * load**2) for load in (1, 0.5, 0.8)]
    assert flagged(*nights(*BUSY * 2)) == {}
    assert flagged(*nights(*BUSY, *slow)) == {9: ["slower"]}


@pytest.mark.parametrize(
    ("factor", "torch", "expected"),
    [(2, "2.8", {}), (2, "2.9", {8: ["slower"]}), (5, "2.8", {6: ["slower"]})],
)
def test_a_ceiling_that_falls_too_is_load_unless_it_falls_far_or_with_new_software(factor, torch, expected):
    later = [results(at_best(100 / factor, 200 / factor), day=day, torch=torch) for day in range(6, 10)]
    assert flagged(*nights(*[at_best(100)] * 6, torch="2.8"), *later) == expected


@pytest.mark.parametrize(
    ("load", "expected"), [(1.3, {6: ["slower"]}), (0, {6: ["slower"]}), (2.5, {12: ["slower"]})]
)
def test_only_more_load_explains_a_slowdown_and_then_starts_a_new_baseline(load, expected):
    def under(other_load, run):
        return replace(run, speed=replace(run.speed, other_load=other_load))

    later = [under(load, at_best(rate)) for rate in [10] * 6 + [1 if load > 2 else 10]]
    assert flagged(*nights(*[under(1, at_best(100))] * 6, *later)) == expected


def test_a_slowdown_shows_where_load_disturbs_the_ceiling_more_than_the_model():
    rates = [71, 72, 61, 90, 60, 75, 77, 82, 79, 81, 63, 84, 65, 78, 78, 81, 74, 72, 50, 70]
    ceilings = [
        121,
        117,
        110,
        136,
        121,
        67,
        156,
        70,
        101,
        124,
        64,
        122,
        116,
        114,
        110,
        111,
        124,
        108,
        122,
        123,
    ]
    usual, slow = list(map(at_best, rates, ceilings)), [at_best(50, 110), at_best(51, 119), at_best(49, 66)]
    assert flagged(*nights(*usual * 2)) == {}
    assert flagged(*nights(*usual, *slow * 5)) == {22: ["slower"]}


def test_short_untraced_runs_do_not_confirm_a_fix():
    short = replace(PASSED, layers=replace(PASSED.layers, untraced_positions=12))
    assert changes(reviewed(*nights(FAILED, short, PASSED))) == {
        0: ["newly_failing"],
        1: ["fix_not_confirmed"],
        2: ["fixed"],
    }
