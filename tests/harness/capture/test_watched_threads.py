"""The ops of every thread are checked, or the run says that they were not."""

import _thread
import inspect
import queue
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _get_current_dispatch_mode_stack,
    _pop_mode,
    _push_mode,
)

import harness
from harness.capture import checking, mode, watching
from harness.ops.verdicts import OpError


@pytest.fixture
def pool():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield pool


def watched(folder, work):
    with harness.watch(folder, repro=False):
        torch.ones(2)
        work()
    (run,) = harness.load_results(folder).runs
    return run


def exp():
    return torch.ones(2).exp()


def calls_of_exp(run):
    return {row.status: row.cases for row in run.ops if row.op == "aten.exp"}


def test_an_older_pool_is_watched_in_each_block_and_left_as_it_was(tmp_path, pool):
    for _ in range(3):
        run = watched(tmp_path, lambda: pool.submit(exp).result())
        assert (calls_of_exp(run), run.verdict, run.partly_checked) == ({"right": 1}, "pass", False)
    assert pool.submit(lambda: (_get_current_dispatch_mode_stack(), sys.getprofile())).result() == ([], None)
    assert sys.getprofile() is None


def test_a_wrong_op_in_an_older_thread_fails(tmp_path, pool, monkeypatch):
    def wrong_exp(call, _):
        return [OpError("wrong_values", "It is wrong.")] if call.op == "exp" else []

    monkeypatch.setattr(checking, "check_call", wrong_exp)
    run = watched(tmp_path, lambda: pool.submit(exp).result())
    assert (run.verdict, [finding.op for finding in run.findings]) == ("fail", ["aten.exp"])


@pytest.mark.skipif(not hasattr(torch.library.Library, "fallback"), reason="This torch is too old.")
def test_an_older_thread_runs_the_same_kernels(tmp_path, pool):
    x, results = torch.randn(40, 40), []
    watched(tmp_path, lambda: results.append(pool.submit(torch.linalg.svdvals, x).result()))
    assert torch.equal(*results, torch.linalg.svdvals(x))


def test_an_idle_older_thread_leaves_a_plain_pass(tmp_path, pool):
    run = watched(tmp_path, exp)
    assert (run.verdict, run.partly_checked) == ("pass", False)
    assert pool.submit(_get_current_dispatch_mode_stack).result() == []


def test_an_older_thread_may_end_in_the_block(tmp_path):
    go = threading.Event()
    thread = threading.Thread(target=lambda: go.wait() and exp())
    thread.start()
    assert calls_of_exp(watched(tmp_path, lambda: (go.set(), thread.join()))) == {"right": 1}


class Passing(TorchDispatchMode):
    def __init__(self, during=lambda: None):
        super().__init__()
        self.during = during

    def __enter__(self):
        """Torch's own sets global flags, which go wrong if threads leave modes in another order."""
        _push_mode(self)

    def __exit__(self, *_):
        _pop_mode()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.during()
        return func(*args, **(kwargs or {}))


def test_an_older_thread_can_leave_a_mode_of_its_own(tmp_path, pool):
    mode = Passing()
    pool.submit(mode.__enter__).result()

    def work():
        pool.submit(mode.__exit__, None, None, None).result()
        assert mode not in pool.submit(_get_current_dispatch_mode_stack).result()
        pool.submit(exp).result()

    assert calls_of_exp(watched(tmp_path, work)) == {"right": 1}


def test_a_thread_that_is_inside_an_op_makes_the_run_partly_checked(tmp_path, pool):
    inside, go = threading.Event(), threading.Event()

    def wait_in_an_op():
        with Passing(lambda: (inside.set(), go.wait())):
            torch.ones(2)

    waiting = pool.submit(wait_in_an_op)
    inside.wait()
    run = watched(tmp_path, lambda: (go.set(), waiting.result(), pool.submit(exp).result()))
    assert (run.partly_checked, calls_of_exp(run)) == (True, {"right": 1})


def test_under_a_profiler_an_older_thread_makes_the_run_partly_checked(tmp_path, pool):
    def profiler(*_):
        pass

    sys.setprofile(profiler)
    try:
        run = watched(tmp_path, lambda: pool.submit(exp).result())
        assert sys.getprofile() is profiler
    finally:
        sys.setprofile(None)
    assert (run.partly_checked, {row.reason for row in run.ops}) == (True, {None, "thread"})


def test_a_raw_thread_is_watched(tmp_path):
    done, start = queue.SimpleQueue(), _thread.start_new_thread

    def work(*, to):
        to.put(exp())

    run = watched(tmp_path, lambda: (_thread.start_new_thread(work, (), {"to": done}), done.get()))
    assert (calls_of_exp(run), _thread.start_new_thread) == ({"right": 1}, start)


def test_an_op_with_no_python_caller_is_checked(monkeypatch):
    """So it is in a GPU's backward pass, in the releases that do not wrap a dispatch mode's method."""
    unwrapped = inspect.unwrap(mode._CheckingMode.__torch_dispatch__)
    monkeypatch.setattr(mode._CheckingMode, "__torch_dispatch__", unwrapped)
    source = "def f(x):\n    return x * 3\ndef g(x):\n    return torch.jit.wait(torch.jit.fork(f, x))\n"
    forked, seen = torch.jit.CompilationUnit(source).g, []
    with watching(lambda verdict, _: seen.append((verdict.op, verdict.status))):
        forked(torch.ones(4))
    assert ("aten.mul", "right") in seen
