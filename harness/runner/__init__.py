"""Runs what a command asks for: the matrix of models, devices and dtypes, `compare` and `selftest`."""

from harness.runner.export import export_model
from harness.runner.matrix import MatrixPlan, make_plan, probe_errors, probed_rows, repro_of, run_matrix
from harness.runner.request import ALL_CHECKS, OPS, Request, build_request, dtype_name
from harness.runner.run import SWEPT_OPS, PlannedRun, run_case
from harness.runner.selftest.command import SelfTestOptions, run_selftest, selftest_device
from harness.runner.selftest.results import SELFTEST_FILE, ScoredRun, SelfTest
from harness.runner.traces.commands import compare_trace, save_reference_trace
