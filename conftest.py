# Loaded here, and not by a pytest11 entry point: `--device` would clash in other projects.
pytest_plugins = ["suites._plugin"]
