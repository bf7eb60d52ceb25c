"""The pytest suites that test a device. The project's own tests are in `tests/`."""
