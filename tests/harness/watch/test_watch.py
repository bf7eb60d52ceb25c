"""`harness.watch`, in this process."""

import gc
import re
import threading
import tracemalloc

import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import planted
from planting import Replacing

import harness
from harness.faults import products
from harness.faults.base import Intercepting
from harness.faults.catalogue import find_fault
from harness.watch import finish, session

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.fixture
def watched(tmp_path):
    def run(work):
        torch.manual_seed(0)
        with harness.watch(tmp_path, repro=False), torch.no_grad():
            run.result = work()
        (only,) = harness.load_results(tmp_path).runs
        return only

    return run


def not_checked(run):
    return {row.op: row.detail for row in run.ops if row.status == "unchecked"}


def gpt(dtype):
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=101, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config).to(dtype).eval()
    return lambda: model.generate(
        torch.tensor([[1, 2, 3]]), max_new_tokens=4, do_sample=True, top_p=0.9, pad_token_id=0
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_generate_passes_and_is_unchanged(watched, dtype):
    generate = gpt(dtype)
    torch.manual_seed(0)
    plain = (generate(), torch.rand(1))
    run = watched(lambda: (generate(), torch.rand(1)))
    assert (run.verdict, run.findings, not_checked(run), run.truth) == ("pass", (), {}, "torch fp64")
    assert all(map(torch.equal, plain, watched.result))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_resnet_passes_in_inference_mode(watched, dtype):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    model = transformers.ResNetForImageClassification(config).to(dtype).eval()
    run = watched(torch.inference_mode()(lambda: model(torch.randn(1, 3, 32, 32).to(dtype))))
    assert (run.verdict, run.findings, not_checked(run)) == ("pass", (), {})
    assert {"aten.convolution", "aten.addmm"} < {row.op for row in run.ops}


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize(
    ("op", "module"),
    [
        ("addmm", "transformer.h.0.attn.c_attn"),
        ("native_layer_norm", "transformer.h.0.ln_1"),
        ("_scaled_dot_product_flash_attention_for_cpu", "transformer.h.0.attn"),
        ("tanh", "transformer.h.0.mlp.act"),
    ],
)
def test_a_planted_gain_is_named_with_its_line_and_module(watched, dtype, op, module):
    generate = gpt(dtype)
    with planted(find_fault(f"op-gain:{op}").plant, None):
        (finding,) = watched(generate).findings
    assert (finding.kind, finding.op, finding.site) == ("mismatch", f"aten.{op}", module)
    assert finding.location.startswith("tests/harness/watch/test_watch.py:")


def test_one_faulty_op_is_one_finding_that_lists_its_other_places(watched):
    generate = gpt(torch.float32)
    with planted(find_fault("op-gain:native_layer_norm").plant, None):
        (finding,) = watched(generate).findings
    others = tuple(f"transformer.{name}" for name in ("h.0.ln_2", "h.1.ln_1", "h.1.ln_2", "ln_f"))
    assert (finding.site, finding.other_sites) == ("transformer.h.0.ln_1", others)
    assert finding.message.endswith(f"Also seen in 4 other places: {', '.join(others[:3])} and 1 more.")


def test_other_places_outside_modules_are_lines_and_are_limited(watched, monkeypatch):
    monkeypatch.setattr(session, "_MOST_PLACES", 2)
    program = compile("x.exp(), x.exp()\n" * 5, "program.py", "exec")
    with planted(find_fault("op-gain:exp").plant, None):
        (finding,) = watched(lambda: exec(program, {"x": torch.ones(4)})).findings
    assert (finding.location, finding.other_sites) == ("program.py:1", ("program.py:2", "program.py:3"))
    assert "Also seen in at least 2 other places" in finding.message


def test_the_repro_goes_to_a_finding_that_gained_other_places(tmp_path, monkeypatch):
    monkeypatch.setattr(
        finish, "with_repro", lambda run, finding, *_: run.with_changed(finding, repro="r.py")
    )
    with planted(find_fault("op-gain:exp").plant, None), harness.watch(tmp_path):
        for dtype in DTYPES[:2]:
            torch.ones(4, dtype=dtype).exp()
            torch.zeros(4, dtype=dtype).exp()
    findings = harness.load_results(tmp_path).runs[0].findings
    assert [(finding.repro, len(finding.other_sites)) for finding in findings] == [("r.py", 1), (None, 1)]


@pytest.mark.parametrize(
    ("change", "values"),
    [
        (lambda y: y * 1.5, "3 of 3 values are 1.5 times too large"),
        (lambda y: y * torch.tensor([1, 0.5, 0.5]), "2 of 3 values are 2 times too small"),
        (lambda y: y + 1, "3 of 3 values are wrong"),
    ],
)
def test_a_finding_says_where_what_and_how_large(watched, change, values):
    with Intercepting(lambda real, x: change(real(x)), "exp"):
        (finding,) = watched(lambda: torch.arange(3.0).exp()).findings
    assert re.match(rf"\S+\.py:\d+: aten.exp is wrong on cpu in fp32\. {values} \(expected ", finding.message)


@pytest.mark.parametrize(
    ("fault", "work", "code"),
    [
        (
            "op-gain:convolution",
            lambda: F.conv2d(torch.randn(1, 3, 8, 8), torch.randn(4, 3, 3, 3)),
            "wrong_values",
        ),
        ("op-gain:mul_", lambda: torch.ones(4, 4)[1].mul_(2), "wrong_values"),
        ("op-gain:add", lambda: torch.add(torch.ones(4), 1, out=torch.empty(4)), "wrong_values"),
        ("op-gain:sum", lambda: torch.rand(99).sum(), "wrong_values"),
        ("op-gain:rand", lambda: torch.rand(9999), "impossible_result"),
        ("fill-overruns", lambda: torch.ones(9)[2:4].zero_(), "stray_write"),
        ("abs-through-fp32", lambda: torch.tensor([-(2**24) - 1]).abs(), "wrong_values"),
        ("int64-min-token", lambda: torch.randn(9).argmax(), "impossible_result"),
        ("topk-past-16", lambda: torch.rand(99).topk(20), "wrong_values"),
        ("flattened-draws", lambda: torch.tensor([0.9, 0.1]).multinomial(9999, True), "biased_draws"),
        ("zero-probability-draw", lambda: torch.eye(2).repeat(999, 1).multinomial(1), "impossible_result"),
        ("tanh-by-exp", lambda: torch.full((3,), 50.0).tanh(), "not_finite"),
        (
            "embedding-accepts-bad-ids",
            lambda: F.embedding(torch.tensor([5]), torch.ones(2, 2)),
            "bad_call_accepted",
        ),
    ],
)
def test_each_kind_of_op_can_fail_and_can_pass(watched, fault, work, code):
    with planted(find_fault(fault).plant, None):
        run = watched(work)
    assert (run.verdict, run.findings[0].code) == ("fail", code)
    if code != "bad_call_accepted":
        assert watched(work).findings == ()


def test_unusual_but_correct_calls(watched):
    def work():
        torch.tensor([torch.inf, -torch.inf, torch.nan]).half().nan_to_num()
        F.interpolate(torch.randn(1, 1, 6), 74)
        F.interpolate(torch.randn(1, 1, 200, 200), 37, mode="bicubic")
        F.interpolate(torch.randn(1, 1, 500, 500), 7, mode="bilinear", align_corners=True)
        torch.rand(2000, 2000).norm()
        torch.randint(3, (9999,)).bincount(torch.rand(9999))
        torch.randn(999).bfloat16() % 0.3
        torch.var_mean(torch.randn(9, 99), 1)
        F.max_pool2d(torch.randn(1, 2, 9, 9), 2, return_indices=True)
        F.scaled_dot_product_attention(*torch.randn(3, 1, 1, 4, 8), torch.eye(4)[:1].t().expand(4, 4).bool())
        F.log_softmax(torch.tensor([0.0, -torch.inf]), 0)
        torch.rand(99).bernoulli().bernoulli_(0.3).unique(return_counts=True)
        with pytest.warns(UserWarning, match="resized"):
            torch.add(torch.ones(5), 1, out=torch.zeros(9)[:2])

    run = watched(work)
    assert (run.findings, not_checked(run)) == ((), {})


@pytest.mark.parametrize(
    ("op", "work", "change"),
    [
        ("var_mean", lambda: torch.var_mean(torch.randn(9)), lambda y: (y[0], y[1] + 1)),
        ("aminmax", lambda: torch.randn(9).aminmax(), lambda y: (y[0], y[1] + 1)),
        (
            "max_pool2d_with_indices",
            lambda: F.max_pool2d(torch.randn(1, 4, 4), 2),
            lambda y: (y[0], y[1] * 0),
        ),
        ("topk", lambda: torch.ones(9).topk(4), lambda y: (y[0], y[1] * 0)),
        ("bernoulli", lambda: torch.zeros(9).bernoulli(), lambda y: y + 1),
        ("mm", lambda: torch.eye(2) @ torch.eye(2), lambda y: y.bfloat16()),
        (
            "_log_softmax",
            lambda: torch.tensor([0, -torch.inf]).log_softmax(0),
            lambda y: y.nan_to_num(neginf=torch.nan),
        ),
    ],
)
def test_every_part_of_a_result_is_checked(watched, op, work, change):
    with Intercepting(lambda real, *args, **kwargs: change(real(*args, **kwargs)), op):
        assert watched(work).verdict == "fail"


def test_a_finding_stands_when_there_is_no_memory_for_its_repro(tmp_path, monkeypatch):
    def no_memory(*_):
        raise MemoryError

    monkeypatch.setattr(finish, "with_repro", no_memory)
    with planted(find_fault("op-gain:exp").plant, None), harness.watch(tmp_path):
        torch.ones(4).exp()
    (run,) = harness.load_results(tmp_path).runs
    assert (run.verdict, "too little memory" in run.findings[0].message) == ("fail", True)


def test_an_index_among_ties_is_correct_and_another_is_not(watched):
    x = torch.tensor([1.0, 3.0, 3.0])
    for index, verdict in ((2, "pass"), (0, "fail")):
        with Replacing(argmax=lambda *_, index=index: torch.tensor(index)):
            assert watched(x.argmax).verdict == verdict


def test_the_first_nan_is_flagged_and_later_ones_are_not(watched):
    run = watched(lambda: F.normalize(torch.zeros(2, 4).half()) * 2 + 1)
    assert [(finding.kind, finding.severity, finding.op) for finding in run.findings] == [
        ("non_finite", "warning", "aten.div")
    ]


def test_an_overflow_is_an_error_only_once_it_makes_nan(watched):
    x = torch.full((2,), 300.0).half()
    assert watched(lambda: (x * x).tanh()).findings == ()
    (finding,) = watched(lambda: (x * x).softmax(0)).findings
    assert (finding.kind, finding.severity, finding.op) == ("overflow", "error", "aten.mul")


def test_tf32_is_a_warning_only_if_allowed(watched, monkeypatch):
    monkeypatch.setattr("harness.torch_runtime.flags.has_tf32", lambda device: True)
    x = torch.randn(64, 64)
    with products.tf32(None, None):
        assert watched(lambda: x @ x).verdict == "fail"
        torch.set_float32_matmul_precision("high")
        run = watched(lambda: x @ x)
    assert (run.verdict, run.findings[0].kind) == ("pass", "precision")


def test_a_dtype_that_torch_refuses_everywhere_is_the_programs_mistake(watched):
    def work():
        with pytest.raises(RuntimeError):
            torch.softmax(torch.arange(4), 0)

    run = watched(work)
    assert (run.findings, {row.reason for row in run.ops}) == ((), {None, "invalid_call"})


def test_what_cannot_be_checked_does_not_pass(watched):
    x = torch.ones(3)
    run = watched(lambda: torch._sample_dirichlet(x))
    assert (run.verdict, [row.reason for row in run.ops]) == ("unsupported", ["unknown_distribution"])


def test_a_programs_own_mistake_is_no_finding(watched):
    def work():
        for wrong in (
            lambda: torch.ones(2, 3) @ torch.ones(2, 3),
            lambda: torch.ones(2, 2) @ torch.ones(2, 2).half(),
        ):
            with pytest.raises(RuntimeError):
                wrong()

    assert watched(work).findings == ()


def test_threads_are_watched_only_inside_the_block(watched):
    start = threading.Thread.start

    def work():
        thread = threading.Thread(target=lambda: torch.ones(2).exp())
        thread.start()
        thread.join()

    assert "aten.exp" in {row.op for row in watched(work).ops}
    assert threading.Thread.start is start


@pytest.mark.slow
def test_memory_does_not_grow_with_the_ops(watched):
    x = torch.ones(8)

    def held_after(count):
        for _ in range(count):
            x.add(1).mul_(2)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        watched(lambda: (held_after(200), held_after(2000)))
    finally:
        tracemalloc.stop()
    # Caches settle at a few kilobytes, and the smallest object kept for row op would take 32 bytes.
    assert watched.result[1] - watched.result[0] < 32 * 2 * 2000


@pytest.mark.parametrize(("change", "verdict"), [(None, "pass"), ("output", "fail"), ("input", "fail")])
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_a_compiled_graphs_outputs_and_inputs_are_checked(watched, change, verdict, dtype):
    def backend(graph, examples):
        def compiled(*args):
            outputs = graph(*args)
            if change:
                (outputs[0] if change == "output" else args[0])[0, 0] += 0.25
            return outputs

        return compiled

    def step(x, w):
        x[0] = x[1] * 2
        return F.layer_norm(x @ w, [8]).sigmoid(), x.argmax(-1)

    torch._dynamo.reset()
    x, w = torch.randn(2, 8, 8).to(dtype).unbind()
    run = watched(lambda: torch.compile(step, backend=backend)(x.clone(), w.clone()))
    assert (run.verdict, run.mode, not_checked(run)) == (verdict, "compile", {})
    assert all(f"In the graph's {change}" in finding.message for finding in run.findings)


def test_a_block_with_a_call_that_was_not_checked_is_not_printed_as_a_pass(tmp_path, capsys):
    for dtype, verdict in ((torch.float16, "pass"), (torch.float8_e8m0fnu, "partly checked")):
        with harness.watch(tmp_path, repro=False):
            torch.ones(2).to(dtype)
        assert f"crosscheck: cpu: {verdict}.\n" in capsys.readouterr().err
