import threading

import pytest

from reference import in_threads, thread_count, threads

pytestmark = pytest.mark.usefixtures("three_threads")


def test_the_work_is_shared_and_no_thread_is_left():
    before, together = threading.enumerate(), threading.Barrier(3, timeout=60)
    assert in_threads(lambda n: (together.wait(), n * n)[1], range(9)) == [n * n for n in range(9)]
    assert threading.enumerate() == before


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

    monkeypatch.setattr(threads._Helper, "start", refuse)
    assert in_threads(str, range(3)) == ["0", "1", "2"]
    assert in_threads(str, []) == []
