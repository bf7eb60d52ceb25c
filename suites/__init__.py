"""The pytest suites that test a device. The project's own tests are in `tests/`."""

NOT_CHECKED = ("crosscheck", "not checked")
"""The property of a test that failed only because what was asked for could not be checked."""
