"""A note of the call that is under way, kept in a mapped file so that it outlives an abort."""

import contextlib
import mmap
import pickle
from collections.abc import Callable
from pathlib import Path

from harness.ops.op_call import OpCall

_SIZE = 1 << 16


class PendingCall:
    def __init__(self, path: Path) -> None:
        path.write_bytes(bytes(_SIZE))
        with path.open("r+b") as file:
            self._map = mmap.mmap(file.fileno(), _SIZE)

    def enter(self, outline: Callable[[], OpCall]) -> None:
        with contextlib.suppress(Exception):  # Not every tensor has a storage to describe.
            note = pickle.dumps(outline())
            self._map[: len(note)] = note

    def leave(self) -> None:
        self._map[0] = 0


def last_call(path: Path) -> OpCall | None:
    """Its layouts and arguments, with no values. None if no call was under way."""
    note = path.read_bytes() if path.exists() else b"\0"
    return pickle.loads(note) if note[0] else None
