"""Calls that repeat wait in a queue. They must get the verdict that each would have got at once."""

import contextlib
import ctypes
import itertools
import weakref

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from helpers import crosscheck, saved

import harness
from harness import capture
from harness.capture.queue import repeats, stacking
from harness.faults.base import Intercepting

CALLS = 12
WEIGHT = torch.randn(512, 128, generator=torch.Generator().manual_seed(0))
ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
OPS = {
    "mm": lambda x, w: x[0] @ w.t(),
    "addmm": lambda x, w: F.linear(x[0], w, w[:, 0].clone()),
    "mul": lambda x, w: x * torch.randn(128).to(x.dtype),
    "add": lambda x, w: torch.add(x, x[:, :1].clone(), alpha=0.3),
    "rsqrt": lambda x, w: torch.rsqrt(x[..., :1].abs().clone() * 10.0 ** torch.randint(-2, 3, ()).item()),
    "silu": lambda x, w: F.silu(x),
    "neg": lambda x, w: -x[..., ::2],
    "mean": lambda x, w: x.abs().mean(-1, keepdim=True),
    "sum": lambda x, w: x.abs().sum(),
    ATTENTION: lambda x, w: F.scaled_dot_product_attention(*(x.view(1, 2, 3, 64).roll(n) for n in range(3))),
    "cat": lambda x, w: torch.cat([x, x[:, :1].clone()], 1),
    "_to_copy": lambda x, w: x.to(torch.float16 if x.dtype == torch.float32 else torch.float32),
}


def at_call(op, number, change):
    """Calls `change` with the result and the arguments of one call of the op."""
    calls = itertools.count()

    def spoiled(func, *args, **kwargs):
        result = func(*args, **kwargs)
        if next(calls) == number:
            change(result, *args)
        return result

    return Intercepting(spoiled, op)


def enlarged(by):
    def change(result, *_):
        y = result if isinstance(result, torch.Tensor) else result[0]
        y[torch.unravel_index(y.abs().argmax(), y.shape)] *= 1 + by

    return change


def verdicts(work, fault=None, queued=True, tokens=None, **options):
    """In the order of the calls, each with whether it waited."""
    seen = []

    def defer(_):
        place = len(seen)
        seen.append(None)
        return lambda verdict, _: seen.__setitem__(place, (verdict, True))

    torch.manual_seed(0)
    watching = capture.watching(
        lambda verdict, _: seen.append((verdict, False)),
        tokens=tokens,
        defer=defer if queued else None,
        **options,
    )
    with fault or contextlib.nullcontext(), watching, torch.no_grad():
        work()
    return seen


def repeating(op, dtype):
    weight = WEIGHT.to(dtype)
    return lambda: [OPS[op](torch.randn(1, 3, 128).to(dtype), weight) for _ in range(CALLS)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("op", OPS)
def test_correct_calls_pass_together(op, dtype, monkeypatch):
    alone = [verdict for verdict, _ in verdicts(repeating(op, dtype), queued=False)]
    monkeypatch.setattr(repeats, "check_alone", None)
    together = verdicts(repeating(op, dtype))
    assert [verdict for verdict, _ in together] == alone
    assert not any(verdict.wrong or verdict.not_checked for verdict in alone)
    assert any(waited for verdict, waited in together if verdict.op == f"aten.{op}")
    assert [verdict.measured.largest for verdict, _ in together] == [x.measured.largest for x in alone]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("op", OPS)
def test_an_error_of_any_size_gets_the_same_verdict_in_the_queue(op, dtype):
    caught = []
    for roundings in (2, 6, 20, 60, 200, 2000):
        change = enlarged(roundings * torch.finfo(torch.float16 if op == "_to_copy" else dtype).eps / 2)
        alone, together = (
            [verdict for verdict, _ in verdicts(repeating(op, dtype), at_call(op, 7, change), queued)]
            for queued in (False, True)
        )
        assert together == alone
        caught.append(any(verdict.wrong for verdict in together))
    assert caught[-1]


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (lambda result, x, _: x.view(-1)[5].add_(1), "stray_write"),
        (lambda result, *_: result.view(-1)[5].fill_(torch.nan), "not_finite"),
        (lambda result, *_: result.squeeze_(0), "wrong_shape"),
    ],
)
def test_other_errors_of_a_repeated_call_are_found(change, code):
    seen = verdicts(repeating("mul", torch.float32), at_call("mul", 7, change))
    assert [verdict.wrong.code for verdict, _ in seen if verdict.wrong] == [code]


@pytest.mark.parametrize("op", ["mm", "addmm", "silu", "mean", "cat"])
def test_queued_calls_keep_the_own_error_of_each_token(op):
    alone, together = (
        [(x.measured.by_token, waited) for x, waited in seen if x.op == f"aten.{op}"][-1]
        for seen in (verdicts(repeating(op, torch.float16), None, queued, 3) for queued in (False, True))
    )
    assert together[1]
    assert alone[0] is together[0] is None or together[0] == pytest.approx(alone[0], rel=0.2)


@pytest.mark.parametrize("wrong_call", [None, 4, 9])
def test_prefill_and_decode_of_a_parameter_are_one_product(wrong_call, monkeypatch):
    first, second = (torch.nn.Linear(128, 512).half() for _ in range(2))
    rows, own_errors = [], stacking.own_errors

    def counted(stacks, tokens):
        if stacks[0].op == "addmm" and stacks[0].args["mat2"].raw[0, 0] == second.weight[0, 0].item():
            rows.append(sum(stack.results[0].size for stack in stacks) // 512)
        return own_errors(stacks, tokens)

    def work():
        for tokens in (5, 3, 1, 1, 1):
            x = torch.randn(tokens, 128).half()
            first(x), second(x)

    monkeypatch.setattr(stacking, "own_errors", counted)
    fault = None if wrong_call is None else at_call("addmm", wrong_call, enlarged(0.006))
    seen = [verdict for verdict, _ in verdicts(work, fault) if verdict.op == "aten.addmm"]
    assert [number for number, x in enumerate(seen) if x.wrong] == [wrong_call] * (wrong_call is not None)
    assert wrong_call is not None or rows == [11]


def test_a_large_head_waits_too():
    head = torch.nn.Linear(32, 150_000, bias=False)
    seen = verdicts(lambda: [head(torch.ones(1, 32)) for _ in range(3)])
    assert [waited for verdict, waited in seen if verdict.op == "aten.mm"] == [False, True, True]


@pytest.mark.parametrize("owns_weights", [True, False])
def test_a_weight_from_a_file_waits_only_if_no_program_can_change_it(owns_weights, tmp_path):
    safetensors.torch.save_file({"w": WEIGHT}, path := tmp_path / "w.safetensors")
    weight = torch.nn.Parameter(safetensors.torch.load_file(path)["w"])
    seen = verdicts(
        lambda: [F.linear(torch.ones(1, 128), weight) for _ in range(3)], owns_weights=owns_weights
    )
    assert [waited for verdict, waited in seen if verdict.op == "aten.mm"] == [False, *[owns_weights] * 2]


@pytest.mark.parametrize("wrong_call", [1, 20])
@pytest.mark.parametrize("op", ["mm", "mul"])
def test_a_small_bias_in_one_call_gets_the_same_verdict_in_the_queue(op, wrong_call):
    weight, caught = torch.nn.Parameter(WEIGHT.half()), []
    function = torch.matmul if op == "mm" else torch.mul

    def work():
        for rows in [10] * 3 + [1] * 30:
            function(torch.randn(rows, 512).half(), weight if op == "mm" else torch.randn(512).half())

    for roundoffs in (1.2, 2.1, 2.4, 3.0):

        def biased(y, a, b, gain=1 + roundoffs * 2.0**-11):
            y.copy_(function(a.double(), b.double()) * gain)

        alone, together = (
            [verdict for verdict, _ in verdicts(work, at_call(op, wrong_call, biased), queued)]
            for queued in (False, True)
        )
        assert together == alone
        caught.append(any(verdict.wrong for verdict in together))
    assert (caught[0], caught[-1]) == (False, True)


def test_a_bias_in_the_last_columns_of_a_wide_product_is_found_in_the_queue():
    weight = torch.nn.Parameter(torch.randn(2048, 2048, generator=torch.Generator().manual_seed(0)).half())

    def biased(y, x, w):
        y[:, -256:] = x.double() @ w[:, -256:].double() * (1 + 2.6 * 2.0**-11)

    seen = verdicts(
        lambda: [torch.randn(1, 2048).half() @ weight.T for _ in range(4)], at_call("mm", 2, biased)
    )
    assert [bool(verdict.wrong) for verdict, _ in seen if verdict.op == "aten.mm"] == [
        False,
        False,
        True,
        False,
    ]


def changed_weight(change):
    weight, x = WEIGHT.clone(), torch.randn(1, 128)

    def work():
        for call in range(CALLS):
            F.linear(x, weight)
            if call % 4 == 3:
                change(weight)

    return [verdict for verdict, _ in verdicts(work) if verdict.op == "aten.mm"]


def once(change):
    calls = itertools.count()
    return lambda weight: next(calls) or change(weight)


def reallocate(weight):
    size = weight.untyped_storage().nbytes()
    weight.untyped_storage().resize_(0)
    weight.untyped_storage().resize_(size)
    weight.normal_()


@pytest.mark.parametrize(
    "change",
    [
        lambda w: w.mul_(2),
        lambda w: w.data[3].zero_(),
        lambda w: torch.randn(w.shape, out=w),
        lambda w: torch._foreach_mul_([torch.ones(1), w], 2),
        lambda w: w.numpy().__imul__(2),
        reallocate,
    ],
)
def test_products_are_checked_before_their_weight_changes(change):
    assert [(x.wrong, x.not_checked) for x in changed_weight(change)] == [(None, None)] * CALLS


def swap_two_rows(weight):
    rows = ctypes.string_at(weight.data_ptr(), 1024)
    ctypes.memmove(weight.data_ptr(), rows[512:] + rows[:512], 1024)


@pytest.mark.parametrize("change", [lambda w: ctypes.memset(w.data_ptr(), 0, 64), swap_two_rows])
def test_an_unseen_change_of_a_weight_is_no_alarm_and_no_pass(change):
    seen = changed_weight(once(change))
    assert {(x.wrong, x.not_checked) for x in seen} == {(None, None), (None, "weight_changed")}


def test_the_queue_lets_go_of_a_model_before_the_next_is_loaded():
    def work():
        layer = torch.nn.Linear(128, 512)
        storage = torch.multiprocessing.reductions.StorageWeakRef(layer.weight.untyped_storage())
        results = [weakref.ref(layer(torch.randn(1, 128))) for _ in range(3)]
        del layer
        held = not storage.expired()
        torch.nn.Linear(128, 512)
        work.seen = (held, storage.expired(), [result() for result in results])

    verdicts(work)
    assert work.seen == (True, True, [None] * 3)


def test_a_full_queue_is_checked_at_once(monkeypatch):
    monkeypatch.setattr(repeats, "_QUEUED_BYTES", 5 * stacking._BYTES_PER_CALL)
    reported, x = [], torch.randn(4)
    with capture.watching(lambda *_: None, defer=lambda *_: lambda verdict, _: reported.append(verdict)):
        for _ in range(100):
            -x  # noqa: B018
        assert len(reported) >= 95


def test_large_weights_make_the_queue_larger_until_it_is_checked(monkeypatch):
    monkeypatch.setattr(repeats, "_QUEUED_BYTES", 5 * stacking._BYTES_PER_CALL)
    monkeypatch.setattr(repeats, "_SHARE_OF_WEIGHTS", 1)
    reported, x, waiting = [], torch.ones(1, 128), []
    with capture.watching(lambda *_: None, defer=lambda *_: lambda verdict, _: reported.append(verdict)):
        for calls in range(200):
            F.linear(x, WEIGHT)
            waiting.append(calls - len(reported))
    assert 20 < max(waiting) < 5 + WEIGHT.nbytes / stacking._BYTES_PER_CALL
    assert max(waiting[100:]) == max(waiting[:100])


def test_a_queued_call_is_the_root_cause_of_a_later_one(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(128, 512), torch.nn.Linear(512, 128))
    faults = at_call("addmm", 7, enlarged(0.01)), at_call("cumsum", 0, enlarged(0.01))
    with faults[0], faults[1], harness.watch(tmp_path, repro=False), torch.no_grad():
        for _ in range(CALLS):
            y = model(torch.randn(1, 128))
        y.cumsum(1)
    (run,) = harness.load_results(tmp_path).runs
    assert [(x.op, x.site) for x in run.findings] == [("aten.addmm", "1"), ("aten.cumsum", None)]
    assert run.findings[0].location.startswith("tests/harness/capture/queue/test_repeats.py:")
    assert {row.status: row.cases for row in run.ops if row.op == "aten.addmm"} == {"right": 23, "wrong": 1}
    assert [(module.name, module.wrong_calls) for module in run.modules] == [("0", 0), ("1", 1)]


@pytest.mark.parametrize("op", ["addmm", "neg"])
def test_a_queued_call_is_saved_for_a_repro_as_any_other(op):
    saved_calls = []

    def keep(verdict, capture):
        if verdict.wrong:
            saved_calls.append(capture())

    for defer in (None, lambda *_: keep):
        torch.manual_seed(0)
        with at_call(op, 7, enlarged(0.01)), capture.watching(keep, defer=defer):
            repeating(op, torch.float32)()
    alone, queued = (
        (call.nodes, [(x.shape, x.strides, x.offset, x.view().tolist()) for x in call.inputs])
        for call in saved_calls
    )
    assert queued == alone
    assert WEIGHT.untyped_storage().resizable()


def test_the_queue_works_on_a_device(tmp_path):
    (tmp_path / "script.py").write_text(
        "import torch\n"
        "from harness.capture.queue import repeats\n"
        "queued, add = [], repeats.RepeatQueue.add\n"
        "repeats.RepeatQueue.add = lambda q, call, y: (queued.append(str(call.func)), add(q, call, y))\n"
        "layer = torch.nn.Linear(128, 512).to('sim').requires_grad_(False)\n"
        "for _ in range(5):\n"
        "    layer(torch.randn(1, 2, 128).to('sim')).tanh()\n"
        "print(len(queued), *sorted(set(queued)))\n"
    )
    done = crosscheck("watch", "--out", "out", "--strict", "--simulate-as", "mps", "script.py", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "8 aten.linear.default aten.tanh.default\n")
    run = next(run for run in saved(tmp_path / "out")["runs"] if run["device"] == "sim")
    assert [row["cases"] for row in run["ops"] if row["op"] == "aten.linear"] == [5]


def test_a_product_that_overwrites_its_weight_is_no_plain_pass(tmp_path):
    weight, fault = WEIGHT.clone(), at_call("mm", 7, lambda result, x, weight: weight[0].zero_())
    with fault, harness.watch(tmp_path, repro=False):
        for _ in range(CALLS):
            F.linear(torch.ones(1, 128), weight)
    (run,) = harness.load_results(tmp_path).runs
    assert ({row.reason for row in run.ops}, run.partly_checked) == (
        {None, "weight_changed", "outside_write"},
        True,
    )


def test_a_late_embedding_that_writes_to_its_table_is_an_error():
    table = WEIGHT.clone()
    fault = at_call("embedding", 7, lambda result, table, *_: table[100, 0].add_(1))
    seen = verdicts(lambda: [F.embedding(torch.tensor([3]), table) for _ in range(CALLS)], fault)
    assert [verdict.wrong.code for verdict, _ in seen if verdict.wrong] == ["stray_write"]


def test_the_sign_of_a_zero_makes_another_kind_of_call():
    x = torch.ones(4)
    seen = verdicts(lambda: [torch.copysign(x, zero) for zero in (0.0, 0.0, -0.0, -0.0)])
    assert [verdict.wrong for verdict, _ in seen] == [None] * 4


def test_temporary_matrices_are_not_kept_beyond_the_limit(monkeypatch):
    monkeypatch.setattr(repeats, "_QUEUED_BYTES", 8 * WEIGHT.nbytes)
    storages, most_alive, x = [], [], torch.ones(1, 128)

    def work():
        for _ in range(30):
            matrix = WEIGHT * 2
            storages.append(torch.multiprocessing.reductions.StorageWeakRef(matrix.untyped_storage()))
            F.linear(x, matrix), F.linear(x, matrix)
            most_alive.append(sum(not storage.expired() for storage in storages))

    verdicts(work)
    assert 2 < max(most_alive) <= 6


def test_a_models_weights_stay_in_the_queue_beyond_that_limit(monkeypatch):
    monkeypatch.setattr(repeats, "_QUEUED_BYTES", 4 * WEIGHT.nbytes)
    weights, reported, x = [WEIGHT.clone() for _ in range(8)], [], torch.ones(1, 128)
    with capture.watching(lambda *_: None, defer=lambda *_: lambda verdict, _: reported.append(verdict)):
        for weight in weights * 3:
            F.linear(x, weight)
        assert reported == []
    assert len(reported) == 16


@pytest.mark.parametrize("interrupted", ["checked_together", "_captured"])
def test_an_interrupted_check_of_the_queue_loses_nothing(tmp_path, monkeypatch, interrupted):
    def interrupt(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(repeats, interrupted, interrupt)
    with at_call("neg", 7, enlarged(1)), harness.watch(tmp_path, repro=False):
        repeating("neg", torch.float32)()
        with pytest.raises(KeyboardInterrupt):
            WEIGHT.clone().zero_()
    (run,) = harness.load_results(tmp_path).runs
    assert [finding.op for finding in run.findings] == ["aten.neg"]
    assert [row.cases for row in run.ops if (row.op, row.status) == ("aten.neg", "right")] == [CALLS - 1]


PRODUCTS = {
    "mm": ("mm", lambda x, w: x @ w.t()),
    "mm by rows": ("mm", lambda x, w: x @ w.view(128, 512)),
    "addmm": ("addmm", lambda x, w: F.linear(x, w, 20 * w[:, 0])),
    "scaled addmm": ("addmm", lambda x, w: torch.addmm(x[:, :1] * 9, x, w.t(), beta=0.5, alpha=-2)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_gross_error_in_a_product_is_found_at_once_and_right_products_wait(name, dtype):
    (op, product), weight, reported = PRODUCTS[name], WEIGHT.to(dtype), []

    def keep(verdict, _):
        if verdict.op == f"aten.{op}":
            reported.append(bool(verdict.wrong))

    torch.manual_seed(0)
    with at_call(op, 7, lambda y, *_: y.mul_(1.2)), capture.watching(keep, defer=lambda *_: keep):
        for _ in range(7):
            product(torch.randn(2, 128).to(dtype), weight)
        assert reported == [False]
        product(torch.randn(2, 128).to(dtype), weight)
        assert reported == [False] * 7 + [True]


def test_right_products_whose_terms_cancel_soon_wait_again(monkeypatch):
    alone, check = [], repeats.check_alone
    monkeypatch.setattr(repeats, "check_alone", lambda *args: alone.append(1) or check(*args))
    weight, x = torch.cat([WEIGHT, -1.0001 * WEIGHT], 1), torch.randn(1, 128).repeat(1, 2)
    seen = verdicts(lambda: [F.linear(x, weight) for _ in range(40)])
    assert not any(verdict.wrong or verdict.not_checked for verdict, _ in seen)
    assert 0 < len(alone) < 10


@pytest.mark.parametrize("number", [1, 7])
def test_a_wrong_product_fails_even_if_it_changes_its_weight_too(number):
    def triple_and_write(result, x, weight):
        result.mul_(3)
        weight[0, 0] += 1

    weight = WEIGHT.clone()
    seen = verdicts(
        lambda: [F.linear(torch.randn(1, 128), weight) for _ in range(CALLS)],
        at_call("mm", number, triple_and_write),
    )
    assert [verdict.wrong.code for verdict, _ in seen if verdict.wrong] == ["wrong_values"]


def test_a_weight_that_is_changed_unseen_and_restored_is_no_alarm():
    seen = changed_weight(swap_two_rows)
    assert {(x.wrong, x.not_checked) for x in seen} == {(None, None), (None, "weight_changed")}


def test_a_slight_unseen_change_of_a_weight_that_is_undone_is_no_alarm(tmp_path):
    """It is too small for the projection, so the products wait until after it is undone."""
    weight, x = WEIGHT.clone(), torch.ones(1, 128)
    element = ctypes.c_float.from_address(weight.data_ptr())
    with harness.watch(tmp_path, repro=False):
        for value in (element.value, element.value + 3e-3, element.value):
            element.value = value
            for _ in range(4):
                F.linear(x, weight)
    (run,) = harness.load_results(tmp_path).runs
    assert (run.verdict, run.partly_checked) == ("pass", True)
    assert "weight_changed" in {row.reason for row in run.ops}


def test_paired_changes_of_sign_in_a_weight_are_noticed():
    weight = WEIGHT.clone()
    fault = at_call("mm", CALLS - 1, lambda result, x, weight: weight[1::2].neg_())
    seen = verdicts(lambda: [F.linear(torch.ones(1, 128), weight) for _ in range(CALLS)], fault)
    assert "weight_changed" in {verdict.not_checked for verdict, _ in seen}


def test_paired_changes_of_sign_in_a_large_input_are_an_error():
    x = torch.ones(1024, 512)
    fault = at_call("abs", 0, lambda result, x: x.view(-1)[1::2].neg_())
    assert [verdict.wrong.code for verdict, _ in verdicts(x.abs, fault) if verdict.wrong] == ["stray_write"]
    assert [verdict.wrong for verdict, _ in verdicts(x.abs)] == [None]
