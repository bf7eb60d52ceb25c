import collections
import types

import pytest

from harness.process import load

Times = collections.namedtuple("Times", "user system idle guest")


def test_only_the_time_of_other_programs_counts(monkeypatch):
    clock = types.SimpleNamespace(now=0.0)

    def process(rate, *children):
        return types.SimpleNamespace(
            cpu_times=lambda: (rate * clock.now, 0, 0, 0), children=lambda recursive: children
        )

    monkeypatch.setattr(load, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(load.psutil, "cpu_times", lambda: Times(*(clock.now * n for n in (3, 1, 4, 2))))
    monkeypatch.setattr(load.psutil, "Process", lambda: process(0.5, process(2)))
    measured = load.measuring_load()
    clock.now = 10.0
    assert measured() == pytest.approx(1.5)
