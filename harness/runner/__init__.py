"""Runs what a command asks for: the matrix of models, devices and dtypes, `compare` and `selftest`."""
