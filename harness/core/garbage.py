"""Saves the time that Python spends on looking for garbage where there is none."""

import contextlib
import gc
from collections.abc import Iterator

_NEW_OBJECTS = 100_000
"""Python's default is 700 to 2,000."""


@contextlib.contextmanager
def rare_collections() -> Iterator[None]:
    """For a block that makes many lasting objects, as imports do. Not for a user's own process."""
    before = gc.get_threshold()
    gc.set_threshold(_NEW_OBJECTS)
    try:
        yield
    finally:
        gc.set_threshold(*before)
