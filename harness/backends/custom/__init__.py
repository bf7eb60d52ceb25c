"""A user's own engine, named as `module:Class`."""

from collections.abc import Callable

from harness.backends.base import Backend, Engine


def custom_backend(name: str, backend_for: Callable[[str], Backend]) -> Backend:
    """`backend_for` gives the built-in backend for a device, which measures that device's ceilings."""

    def make_engine() -> Engine:
        from harness.backends.custom.engine import CustomEngine

        return CustomEngine(name, backend_for)

    return Backend(name, make_engine)
