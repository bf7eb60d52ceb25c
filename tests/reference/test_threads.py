import threading

import numpy as np
import pytest
import torch

from reference import by_rows, in_threads, one_blas_thread, thread_count, threads

pytestmark = pytest.mark.usefixtures("three_threads")


def test_the_work_is_shared_and_no_thread_is_left():
    together = threading.Barrier(3, timeout=60)
    assert in_threads(lambda n: (together.wait(), n * n)[1], range(9)) == [n * n for n in range(9)]
    for thread in [thread for thread in threading.enumerate() if thread.name == "crosscheck"]:
        thread.join(60)
        assert not thread.is_alive()
    assert in_threads(lambda n: (together.wait(), n)[1], range(3)) == [0, 1, 2]


def test_work_inside_work_stays_in_its_thread():
    assert in_threads(lambda _: thread_count(), range(4)) == [1] * 4
    assert thread_count() == 3


@pytest.mark.parametrize(("last", "expected"), [(1, [0, 1]), (9, KeyError)])
def test_it_ends_as_a_loop_would_though_later_items_finish_first(last, expected):
    third_failed = threading.Event()

    def work(n):
        if n == 2:
            third_failed.set()
            raise ValueError
        assert third_failed.wait(60)
        if n == 1 and last != 1:
            raise KeyError
        return n

    if expected is KeyError:
        with pytest.raises(KeyError):
            in_threads(work, range(9))
    else:
        assert in_threads(work, range(9), is_last=lambda n: n == last) == expected


def test_it_works_where_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threads, "_start", refuse)
    monkeypatch.setattr(threads, "_helpers", lambda *_: threads._Helpers())
    assert in_threads(str, range(3)) == ["0", "1", "2"]
    assert in_threads(str, []) == []


@pytest.mark.parametrize("shape", [(1, 1), (7, 50_000), (3, 200_000), (1000, 300)])
def test_rows_give_the_same_result_in_parts(shape):
    x = np.random.default_rng(0).normal(size=shape)
    np.testing.assert_array_equal(by_rows(lambda a, b: (a * b).max(1), x, -x), (x * -x).max(1))


def test_helpers_flush_subnormals_only_while_their_caller_does():
    together, tiny = threading.Barrier(3, timeout=60), np.full(4, 1e-310)

    def flushed():
        return in_threads(lambda _: (together.wait(), not (tiny * 1e300).any())[1], range(3))

    try:
        if not torch.set_flush_denormal(True):
            pytest.skip("This processor cannot flush subnormals.")
        assert any(flushed())
    finally:
        torch.set_flush_denormal(False)
    assert not any(flushed())


def test_blas_gets_its_threads_back_in_whatever_order_its_users_end():
    blas = threads._blas()[0]
    with blas.limit(limits=2):
        before = blas.info()
        (first := one_blas_thread()).__enter__()
        with one_blas_thread():
            first.__exit__(None, None, None)
            assert all(library["num_threads"] == 1 for library in blas.info())
        assert blas.info() == before
